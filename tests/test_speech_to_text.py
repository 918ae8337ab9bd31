"""Speech to text from a file, a pipe and HTTP, beside a direct call of Whisper."""

import io
import json
import socket
import wave

import numpy as np
import pytest

from .example_runs import EXAMPLES, python, serving, wait_for_stats
from .support import PATIENCE, require, unavailable

MODEL = "openai/whisper-tiny"
OPTIONS = ["--model", MODEL, "--language", "en", "--seconds", "3.5"]
SAMPLE = EXAMPLES / "speech.wav"
DIRECT = """
import json, sys, speech_model as speech
model = speech.Model(sys.argv[1], "en")
for frame in filter(speech.has_sound, speech.frames(iter([open(sys.argv[2], "rb").read()]), 3.5)):
    print(json.dumps(model.transcribe(model.features(frame))))
"""

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def direct():
    require("av", "fastapi", "httpx", "torch", "transformers")
    if (done := python("-c", DIRECT, MODEL, SAMPLE)).returncode:
        unavailable(f"cannot run the model: {done.stderr.splitlines()[-1]}")
    return list(map(json.loads, done.stdout.splitlines()))


@pytest.fixture(scope="module")
def server(direct):
    with serving("speech_to_text.py", *OPTIONS) as client:
        yield client


def transcribe(server, content):
    lines = server.post("/transcribe", content=content).raise_for_status().iter_lines()
    return [list(json.loads(line).values()) for line in lines]


def test_the_frames_cover_the_audio_to_its_last_word(direct):
    starts, ends, texts = zip(*direct, strict=True)
    with wave.open(str(SAMPLE)) as wav:
        assert ends[-1] == pytest.approx(wav.getnframes() / wav.getframerate(), abs=0.01)
    assert (starts, len(texts) > 2, "listening" in texts[-1]) == ((0, *ends[:-1]), True, True)


def test_a_pipe_matches_a_direct_call(direct):
    with SAMPLE.open("rb") as file:
        done = python("speech_to_text.py", "-", *OPTIONS, stdin=file)
    assert done.returncode == 0, done.stderr
    assert [line.split("] ", 1)[1] for line in done.stdout.splitlines()] == [f[2] for f in direct]


def test_an_upload_in_odd_pieces_matches_a_direct_call(server, direct):
    data = SAMPLE.read_bytes()
    assert transcribe(server, (data[i : i + 999] for i in range(0, len(data), 999))) == direct
    queues = server.get("/stats").json()["queues"]
    assert (queues["high"]["chunks"], bool(queues["low"]["chunks"])) == (len(direct), True)


def test_text_comes_while_the_upload_goes_on_and_leaving_ends_it(server, direct):
    data = SAMPLE.read_bytes()
    head = f"POST /transcribe HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", server.base_url.port), 4 * PATIENCE) as connection:
        connection.sendall(head + data[: len(data) * 3 // 4])
        with connection.makefile() as reply:
            first = next(line for line in reply if line.startswith("{"))
        assert list(json.loads(first).values()) == direct[0]
    wait_for_stats(server, lambda stats: not (stats["streams"] or stats["running"]))


def test_a_latin_1_title_changes_nothing(server, direct):
    data, title = SAMPLE.read_bytes(), b"INFOINAM\x06\0\0\0Caf\xe9\0\0"
    at = data.index(b"data")
    tagged = data[:at] + b"LIST" + len(title).to_bytes(4, "little") + title + data[at:]
    assert transcribe(server, tagged) == direct


def test_a_recording_that_is_cut_within_a_sample_keeps_the_rest(server):
    data = SAMPLE.read_bytes()
    end = data.index(b"data") + 8 + 2**15
    assert transcribe(server, data[: end + 1]) == transcribe(server, data[:end]) != []


def test_silence_in_stereo_gives_no_text(server):
    with wave.open(data := io.BytesIO(), "wb") as wav:
        wav.setparams((2, 2, 44_100, 0, "NONE", ""))
        wav.writeframes(np.zeros(2 * 44_100 * 5, np.int16))
    assert transcribe(server, data.getvalue()) == []


@pytest.mark.parametrize("content", [b"", b"ID3 is how an MP3 begins" * 99])
def test_what_is_not_wav_is_refused(server, content):
    reply = server.post("/transcribe", content=content)
    assert (reply.status_code, "ffmpeg" in reply.text) == (422, True)

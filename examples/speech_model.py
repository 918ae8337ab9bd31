"""Speech to text with Whisper, as three steps: frame a WAV stream, compute features, transcribe."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np
import transformers
from numpy.typing import NDArray

DEFAULT_MODEL = "openai/whisper-base"
RATE = 16_000
MAX_SECONDS = 30  # Whisper hears no more at once.
_PAUSE = RATE // 10  # samples, the length of the quiet spell that a frame is cut in
_SILENCE = 0.001  # of full scale: -60 dB


class BadAudio(ValueError):
    pass


class Frame(NamedTuple):
    start: float  # seconds
    end: float
    content: Any  # samples, then features, then text


class _ChunkFile:
    """The chunks of a stream, as the file that FFmpeg reads."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")
        self.has_ended = False

    def read(self, size: int) -> bytes:
        # Leaving the pipeline raises GeneratorExit here, which FFmpeg cannot pass on. It is raised
        # again at the next `yield`.
        with contextlib.suppress(StopIteration, GeneratorExit):
            while not self._rest:
                self._rest = memoryview(next(self._chunks))
        data, self._rest = self._rest[:size], self._rest[size:]
        self.has_ended = not data
        return bytes(data)


def _samples(chunks: Iterator[bytes]) -> Iterator[NDArray[np.float32]]:
    """Mono at `RATE`, whatever the WAV's encoding."""
    resampler = av.AudioResampler("flt", "mono", RATE)
    file, decoded = _ChunkFile(chunks), None
    try:
        with av.open(file, "r", "wav", {"probesize": "32"}, metadata_errors="ignore") as wav:
            for decoded in wav.decode(audio=0):
                yield from (piece.to_ndarray()[0] for piece in resampler.resample(decoded))
    except av.FFmpegError as error:
        if decoded is None or not file.has_ended:  # Else the recording was cut within a sample.
            raise BadAudio(
                f"the audio is not a WAV file that can be read ({error.strerror}). Send the file "
                "itself, not a form; or convert it, as with `ffmpeg -i INPUT -ac 1 -f wav -`."
            ) from error
    yield from (piece.to_ndarray()[0] for piece in resampler.resample(None))


def frames(chunks: Iterator[bytes], seconds: float) -> Iterator[Frame]:
    """At most ``seconds`` each, and cut at the quietest spot of the last third, between words."""
    size, start, count = int(seconds * RATE), 0, 0
    held: list[NDArray[np.float32]] = []
    for piece in _samples(chunks):
        held.append(piece)
        count += len(piece)
        while count >= size:
            audio, first = np.concatenate(held), 2 * size // 3
            energy = np.cumsum(audio[first:size] ** 2, dtype=np.float64)
            cut = first + int(np.argmin(energy[_PAUSE:] - energy[:-_PAUSE])) + _PAUSE // 2
            yield Frame(start / RATE, (start + cut) / RATE, audio[:cut])
            held, start, count = [audio[cut:]], start + cut, count - cut
    if count:  # The flush: what is left at the end of the stream.
        yield Frame(start / RATE, (start + count) / RATE, np.concatenate(held))


def has_sound(frame: Frame) -> bool:
    """Whisper invents words for silence."""
    return bool(np.abs(frame.content).max() > _SILENCE)


class Model:
    def __init__(self, name: str, language: str | None = None) -> None:
        self._processor = transformers.WhisperProcessor.from_pretrained(name)
        self._processor.tokenizer.set_prefix_tokens(language)  # It refuses an unknown one.
        self._model = transformers.WhisperForConditionalGeneration.from_pretrained(
            name, dtype="float32"
        )
        self._language = language

    def features(self, frame: Frame) -> Frame:
        extract = self._processor.feature_extractor
        inputs = extract(frame.content, sampling_rate=RATE, return_tensors="pt")
        return frame._replace(content=inputs.input_features)

    def transcribe(self, frame: Frame) -> Frame:
        (tokens,) = self._model.generate(frame.content, language=self._language)
        text = self._processor.tokenizer.decode(tokens, skip_special_tokens=True)
        return frame._replace(content=text.strip())

"""Transcribe a WAV file or stream while it arrives.

python examples/speech_to_text.py talk.wav
arecord -f cd | python examples/speech_to_text.py - --seconds 5
python examples/speech_to_text.py --port 8000    # curl -N -T talk.wav localhost:8000/transcribe
"""

import argparse
import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import Any

import transformers
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from speech_model import DEFAULT_MODEL, MAX_SECONDS, BadAudio, Frame, Model, frames, has_sound
from starlette.requests import ClientDisconnect

import aiocpu

SAMPLE = Path(__file__).with_name("speech.wav")  # spoken by eSpeak NG

runtime = aiocpu.Runtime(max_streams=32)


def transcription(
    chunks: Iterable[bytes] | AsyncIterable[bytes], model: Model, seconds: float
) -> aiocpu.Pipeline[Frame]:
    return (
        runtime.pipeline(chunks, buffer=4)
        .transform(partial(frames, seconds=seconds), mode="low")
        .filter(has_sound, mode="low")
        .map(model.features, mode="low")
        .map(model.transcribe, mode="high")
    )


async def print_transcript(file: BufferedReader, model: Model, seconds: float) -> None:
    chunks = iter(partial(file.read1, 1 << 16), b"")
    async with runtime, transcription(chunks, model, seconds) as texts:
        async for start, end, text in texts:
            print(f"[{start:7.2f} {end:7.2f}] {text}", flush=True)


def as_line(frame: Frame) -> str:
    return json.dumps({"start": frame.start, "end": frame.end, "text": frame.content}) + "\n"


async def upload_of(request: Request) -> AsyncIterator[bytes]:
    with contextlib.suppress(ClientDisconnect):  # The middleware cancels the request.
        async for chunk in request.stream():
            yield chunk


def create_app(model: Model, seconds: float) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with runtime:
            yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(aiocpu.asgi.PowerMiddleware, runtime=runtime, cancel_on_disconnect=True)
    app.add_exception_handler(BadAudio, lambda _, error: JSONResponse({"detail": str(error)}, 422))

    @app.api_route("/transcribe", methods=["POST", "PUT"])
    async def transcribe(request: Request) -> Response:
        texts = transcription(upload_of(request), model, seconds)
        return aiocpu.asgi.BlockResponse(texts, as_line, "application/x-ndjson")

    @app.get("/stats")
    async def stats() -> Any:
        return runtime.stats()

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Turn speech into text.")
    parser.add_argument("wav", nargs="?", type=argparse.FileType("rb"), help="a file, or -")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument("--language", help="such as en; by default it is detected")
    parser.add_argument("--seconds", type=float, default=MAX_SECONDS, help="in a frame, at most")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, help="serve HTTP here, and read no file")
    args = parser.parse_args()
    if not 1 <= args.seconds <= MAX_SECONDS:
        parser.error(f"--seconds {args.seconds:g} is out of range. Pass 1 to {MAX_SECONDS}.")
    transformers.logging.set_verbosity_error()
    try:
        whisper = Model(args.model, args.language)
    except ValueError as error:
        parser.error(str(error))
    if args.port is not None:
        uvicorn.run(create_app(whisper, args.seconds), host=args.host, port=args.port)
    else:
        try:
            asyncio.run(print_transcript(args.wav or SAMPLE.open("rb"), whisper, args.seconds))
        except BadAudio as error:
            sys.exit(str(error))

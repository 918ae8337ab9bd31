"""A text-generation server whose open chats all advance in one batch. Run `make chat`.

POST /chat  {"prompt": "...", "max_tokens": 64}      server-sent events, a token each    HIGH
POST /bulk  {"prompts": [...], "max_tokens": 64}     a list of texts                     LOW

    curl -N localhost:8000/chat --json '{"prompt": "Why is the sky blue?"}'
"""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from functools import partial
from typing import Annotated, Any

import uvicorn
from fastapi import Body, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field
from token_model import BadPrompt, Model

import aiocpu

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = {"/chat": "high", "/bulk": "low"}
MAX_BULK_JOBS = 8
BULK_PROMPTS_AT_ONCE = 16  # A new chat may have to wait for a step of these, so they are few.

Prompt = Annotated[str, Field(max_length=100_000)]
MaxTokens = Annotated[int, Body(ge=1)]


class Budget:
    """A bound on how many things are open, and on the tokens that their caches may come to hold."""

    def __init__(self, what: str, places: int, tokens: float = math.inf) -> None:
        self._what, self._places, self._tokens = what, places, tokens
        self._line, self._freed = asyncio.Lock(), asyncio.Event()
        self.open = self._held = 0

    def has_room(self, tokens: int) -> bool:
        return self.open < self._places and self._held + tokens <= self._tokens

    @contextlib.contextmanager
    def take(self, tokens: int = 0) -> Iterator[None]:
        if not self.has_room(tokens):
            raise aiocpu.Overloaded(
                f"{self.open} {self._what} are open, and there is no more room."
            )
        self.open, self._held = self.open + 1, self._held + tokens
        try:
            yield
        finally:
            self.open, self._held = self.open - 1, self._held - tokens
            self._freed.set()

    async def wait_for_room(self, tokens: int) -> None:
        async with self._line:  # First come, first served, or small ones would starve large ones.
            while not self.has_room(tokens):
                self._freed.clear()
                await self._freed.wait()


def as_event(text: str) -> str:
    return f"data: {json.dumps(text)}\n\n"


def refuse(request: Request, error: Exception) -> Response:
    """FastAPI's own answer repeats the input, which may be huge, or not even valid JSON."""
    faults = [str(error), *getattr(error, "__notes__", ())]
    if isinstance(error, RequestValidationError):
        faults = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
    return Response(json.dumps({"detail": faults[:5]}), 422, media_type="application/json")


def create_app(model: Model, max_streams: int, cache_bytes: int) -> FastAPI:
    runtime = aiocpu.Runtime(max_pending=max_streams + MAX_BULK_JOBS)
    cache_tokens = cache_bytes // model.token_bytes
    generations = Budget("generations", max_streams, cache_tokens)
    # Bulk work takes at most half, and waits for it. The rest is kept for chats.
    bulk_places = max(1, min(max_streams // 2, BULK_PROMPTS_AT_ONCE))
    bulk_share = Budget("bulk prompts", bulk_places, cache_tokens // 2)
    bulk_jobs = Budget("bulk jobs", MAX_BULK_JOBS)
    encode = partial(model.encode, limit=cache_tokens // 2)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # By `cost`, the batcher lets bulk work ride in the chats' steps where that is cheap.
        options = {"concurrency": 1, "cost": model.cost, "max_cost": math.inf}
        async with runtime, runtime.batcher(model.step, max_streams, **options) as app.state.step:
            await complete(encode("Warm up.", 2), 2)
            yield

    async def generate(prompt: list[int], max_tokens: int) -> AsyncGenerator[str]:
        """A chat joins the next step by calling, and leaves by not calling again."""
        with generations.take(len(prompt) + max_tokens):
            chat = model.begin(prompt, max_tokens)
            while chat.is_open():
                if (text := await app.state.step(chat)) is not None:
                    yield text

    async def complete(prompt: list[int], max_tokens: int) -> str:
        await bulk_share.wait_for_room(tokens := len(prompt) + max_tokens)
        with bulk_share.take(tokens):
            await generations.wait_for_room(tokens)
            return "".join([text async for text in generate(prompt, max_tokens)])

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(
        aiocpu.asgi.PowerMiddleware,
        runtime=runtime,
        choose=lambda scope: MODES.get(scope["path"]),
        cancel_on_disconnect=True,
    )
    app.add_exception_handler(BadPrompt, refuse)
    app.add_exception_handler(RequestValidationError, refuse)

    @app.post("/chat")
    async def chat(prompt: Annotated[Prompt, Body()], max_tokens: MaxTokens = 64) -> Response:
        texts = generate(await runtime.run(encode, prompt, max_tokens), max_tokens)
        return aiocpu.asgi.BlockResponse(texts, as_event, "text/event-stream", "data: [DONE]\n\n")

    @app.post("/bulk")
    async def bulk(
        prompts: Annotated[list[Prompt], Body(max_length=1000)], max_tokens: MaxTokens = 64
    ) -> list[str]:
        with bulk_jobs.take():
            encoded = await runtime.parallel_map(partial(encode, max_tokens=max_tokens), prompts)
            each = partial(complete, max_tokens=max_tokens)
            async with runtime.pipeline(encoded).map(each, concurrency=bulk_places) as texts:
                return [text async for text in texts]

    @app.get("/stats")
    async def stats() -> Any:
        return dataclasses.asdict(runtime.stats()) | {"generations": generations.open}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Stream a language model's tokens.")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-streams", type=int, default=64, help="generations before a 503")
    parser.add_argument("--cache-mb", type=int, default=2048, help="their caches before a 503")
    parser.add_argument("--no-pack", action="store_true", help="leave the weights as they load")
    args = parser.parse_args()
    if min(args.max_streams, args.cache_mb) < 1:
        parser.error("--max-streams and --cache-mb must each be 1 or more.")
    app = create_app(
        Model(args.model, pack=not args.no_pack), args.max_streams, args.cache_mb << 20
    )
    uvicorn.run(app, host=args.host, port=args.port, access_log=False)

"""A text-generation server that streams tokens. Run `python examples/token_server.py`.

POST /chat  {"prompt": "...", "max_tokens": 64}      server-sent events, a token each    HIGH
POST /bulk  {"prompts": [...], "max_tokens": 64}     a list of texts                     LOW

    curl -N localhost:8000/chat --json '{"prompt": "Why is the sky blue?"}'
"""

import argparse
import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Annotated, Any

import transformers
import uvicorn
from block_response import BlockResponse
from fastapi import Body, FastAPI, HTTPException, Response
from pydantic import Field

import aiocpu

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = {"/chat": "high", "/bulk": "low"}

Prompt = Annotated[str, Field(max_length=100_000)]
MaxTokens = Annotated[int, Body(ge=1)]


class Model:
    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def generate(self, prompt: str, max_tokens: int, streamer: transformers.TextStreamer) -> None:
        tokenizer = self.tokenizer
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        else:
            inputs = tokenizer(prompt or tokenizer.eos_token, return_tensors="pt", verbose=False)
        length, limit = inputs.input_ids.shape[1], self._model.config.max_position_embeddings
        if length + max_tokens > limit:
            raise HTTPException(
                422,
                f"the prompt's {length} tokens and max_tokens={max_tokens} exceed the model's "
                f"{limit}. Shorten the prompt, or lower max_tokens.",
            )
        self._model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
            streamer=streamer,
        )


class Emitter(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        # Once the reader has left, this raises, and that unwinds `generate`.
        aiocpu.current_worker().emit(text)


def as_event(text: str) -> str:
    return f"data: {json.dumps(text)}\n\n"


def create_app(model: Model, max_streams: int) -> FastAPI:
    runtime = aiocpu.Runtime(max_streams=max_streams)
    bulk_share = asyncio.Semaphore(max(1, max_streams // 2))  # The rest is kept for chats.

    def emit_tokens(prompt: str, max_tokens: int) -> None:
        streamer = Emitter(model.tokenizer, skip_prompt=True, skip_special_tokens=True)
        model.generate(prompt, max_tokens, streamer)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with runtime:
            yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(
        aiocpu.asgi.PowerMiddleware,
        runtime=runtime,
        choose=lambda scope: MODES.get(scope["path"]),
        cancel_on_disconnect=True,
    )

    @app.post("/chat")
    async def chat(prompt: Annotated[Prompt, Body()], max_tokens: MaxTokens = 64) -> Response:
        tokens = runtime.stream(emit_tokens, prompt, max_tokens)
        return BlockResponse(tokens, as_event, "text/event-stream", last="data: [DONE]\n\n")

    @app.post("/bulk")
    async def bulk(
        prompts: Annotated[list[Prompt], Body(max_length=1000)], max_tokens: MaxTokens = 64
    ) -> list[str]:
        async def complete(prompt: str) -> str:
            async with bulk_share, runtime.stream(emit_tokens, prompt, max_tokens) as tokens:
                return "".join([token async for token in tokens])

        pipeline = runtime.pipeline(prompts).map(complete, concurrency=runtime.plan.threads)
        async with pipeline as texts:
            return [text async for text in texts]

    @app.get("/stats")
    async def stats() -> Any:
        return runtime.stats()

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Stream a language model's tokens.")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-streams", type=int, default=64, help="generations before a 503")
    args = parser.parse_args()
    app = create_app(Model(args.model), args.max_streams)
    uvicorn.run(app, host=args.host, port=args.port, access_log=False)

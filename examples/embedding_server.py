"""An embedding service whose interactive requests stay fast under bulk load. Run `make serve`.

POST /embed   {"text": "..."}     one vector            HIGH, batched, on all its idle cores
POST /bulk    {"texts": [...]}    a list of vectors     LOW, parallel_map
POST /stream  {"texts": [...]}    a vector per line     LOW, pipeline
"""

import argparse
import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

import uvicorn
from embedding_model import BATCH_SIZE, Model, in_order, sorted_batches
from fastapi import Body, FastAPI, Response
from fastapi.responses import StreamingResponse

import aiocpu

MODES = {"/embed": "high", "/bulk": "low", "/stream": "low"}

Text = Annotated[str, Body(embed=True)]
Texts = Annotated[list[str], Body(embed=True, max_length=10_000)]


class ClosingStream(StreamingResponse):
    """Starlette leaves an interrupted generator to the garbage collector. This closes it now."""

    async def stream_response(self, send: Any) -> None:
        async with contextlib.aclosing(self.body_iterator):
            await super().stream_response(send)


def load_model(runtime: aiocpu.Runtime, cores: int) -> Model:
    # A session's threads keep the mask of the thread that makes it. Each session holds its own copy
    # of the weights, so there are few: for all the cores, half of them, a quarter, and so on.
    with runtime.confine():
        return Model(cores >> halvings for halvings in range(cores.bit_length()))


def create_app(max_pending: int) -> FastAPI:
    runtime = aiocpu.Runtime(max_pending=max_pending)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with runtime:
            with runtime.power("high") as plan:
                model = await asyncio.to_thread(load_model, runtime, plan.threads)

            def embed_many(texts: list[str]) -> list[bytes]:
                return model.embed_as_json(texts, aiocpu.current_worker().native_threads)

            async with runtime.batcher(
                embed_many, BATCH_SIZE, max_wait=0, sort_key=len, mode="high"
            ) as embed_one:
                app.state.embed_many, app.state.embed_one = embed_many, embed_one
                yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(
        aiocpu.asgi.PowerMiddleware,
        runtime=runtime,
        choose=lambda scope: MODES.get(scope["path"]),
        cancel_on_disconnect=True,
    )

    @app.post("/embed")
    async def embed(text: Text) -> Response:
        return Response(await app.state.embed_one(text), media_type="application/json")

    @app.post("/bulk")
    async def bulk(texts: Texts) -> Response:
        batches = sorted_batches(texts)
        vectors = await runtime.parallel_map(app.state.embed_many, batches)
        return Response(in_order(texts, batches, vectors), media_type="application/json")

    @app.post("/stream")
    async def stream(texts: Texts) -> Response:
        pipeline = (
            runtime.pipeline(texts, buffer=BATCH_SIZE)
            .batch(BATCH_SIZE)
            .map(app.state.embed_many, concurrency=runtime.plan.threads)
            .unbatch()
        )

        async def lines() -> AsyncIterator[bytes]:
            async with pipeline as vectors:
                async for vector in vectors:
                    yield vector + b"\n"

        return ClosingStream(lines(), media_type="application/x-ndjson")

    @app.get("/stats")
    async def stats() -> aiocpu.Stats:
        return runtime.stats()

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve sentence embeddings.")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-pending", type=int, default=256, help="waiting work before a 503")
    args = parser.parse_args()
    app = create_app(args.max_pending)
    uvicorn.run(app, host=args.host, port=args.port, access_log=False)

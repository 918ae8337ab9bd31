"""An embedding service whose interactive requests stay fast under bulk load. Run `make serve`.

POST /embed   {"text": "..."}     one vector            HIGH
POST /bulk    {"texts": [...]}    a list of vectors     LOW
POST /stream  {"texts": [...]}    a vector per line     LOW

Every text goes through one batcher, at its request's priority.
"""

import argparse
import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

import uvicorn
from embedding_model import BATCH_SIZE, Model, in_order, longest_first
from fastapi import Body, FastAPI, Response

import aiocpu

MODES = {"/embed": "high", "/bulk": "low", "/stream": "low"}

Text = Annotated[str, Body(embed=True)]
Texts = Annotated[list[str], Body(embed=True, max_length=10_000)]


def load_model(runtime: aiocpu.Runtime, cores: int) -> Model:
    # A session's threads keep the mask of the thread that makes it. Each session holds its own copy
    # of the weights, so there are few: for all the cores, half of them, a quarter, and so on.
    with runtime.confine():
        return Model(cores >> halvings for halvings in range(cores.bit_length()))


def create_app(max_pending: int) -> FastAPI:
    runtime = aiocpu.Runtime(max_pending=max_pending)
    open_bulk_texts = 0

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with runtime:
            with runtime.power("high") as plan:
                model = await asyncio.to_thread(load_model, runtime, plan.threads)

            def embed_many(texts: list[str]) -> list[bytes]:
                # A wide session's threads cannot be placed or lowered. When bulk work fills the
                # cores, the kernel often wakes them on their caller's, and one thread is quicker.
                threads = 1 if open_bulk_texts else aiocpu.current_worker().native_threads
                return model.embed_as_json(texts, threads)

            async with runtime.batcher(embed_many, BATCH_SIZE, sort_key=len) as app.state.embed:
                yield

    # Bulk texts wait here for a place in the batcher, and so a large job is never refused halfway.
    bulk_places = asyncio.Semaphore(max(1, max_pending // 2))

    async def embed_in_bulk(text: str) -> bytes:
        nonlocal open_bulk_texts
        open_bulk_texts += 1
        try:
            async with bulk_places:
                while True:
                    with contextlib.suppress(aiocpu.Overloaded):
                        return await app.state.embed(text)
                    await asyncio.sleep(0.05)  # Interactive texts have filled the batcher.
        finally:
            open_bulk_texts -= 1

    def vectors_of(texts: list[str]) -> aiocpu.Pipeline[bytes]:
        # For each core, one batch runs and the next is ready.
        at_once = 2 * BATCH_SIZE * runtime.plan.threads
        return runtime.pipeline(texts).map(embed_in_bulk, concurrency=at_once)

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(
        aiocpu.asgi.PowerMiddleware,
        runtime=runtime,
        choose=lambda scope: MODES.get(scope["path"]),
        cancel_on_disconnect=True,
    )

    @app.post("/embed")
    async def embed(text: Text) -> Response:
        return Response(await app.state.embed(text), media_type="application/json")

    @app.post("/bulk")
    async def bulk(texts: Texts) -> Response:
        distinct = longest_first(texts)
        async with vectors_of(distinct) as results:
            vectors = [vector async for vector in results]
        return Response(in_order(texts, distinct, vectors), media_type="application/json")

    @app.post("/stream")
    async def stream(texts: Texts) -> Response:
        return aiocpu.asgi.BlockResponse(
            vectors_of(texts), lambda vector: vector + b"\n", "application/x-ndjson"
        )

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

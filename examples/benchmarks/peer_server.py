"""The embedding server's endpoints on standard pools, with the same model and the same batches."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import chain
from typing import Any

import threadpoolctl
import uvicorn
from embedding_model import BATCH_SIZE, Model, in_order, longest_first
from embedding_server import Text, Texts
from fastapi import FastAPI, Response
from harness import CORES

from aiocpu._system._linux import NICE_INCREMENT

Offload = Callable[..., Awaitable[Any]]


def on(pool: Executor) -> Offload:
    return lambda *call: asyncio.get_running_loop().run_in_executor(pool, *call)


def offloads(kind: str) -> tuple[Offload, Offload]:
    """Where interactive calls go, and where bulk batches go."""
    if kind == "to_thread":
        return asyncio.to_thread, asyncio.to_thread
    first = on(ThreadPoolExecutor(CORES))
    if kind == "FIFO pool":
        return first, first
    return first, on(ThreadPoolExecutor(CORES, initializer=os.nice, initargs=(NICE_INCREMENT,)))


def create_app(kind: str) -> FastAPI:
    app, model = FastAPI(), Model()
    interactive, background = offloads(kind)
    threadpoolctl.threadpool_limits(1)

    @app.post("/embed")
    async def embed(text: Text) -> Response:
        (vector,) = await interactive(model.embed_as_json, [text])
        return Response(vector, media_type="application/json")

    @app.post("/bulk")
    async def bulk(texts: Texts) -> Response:
        distinct = longest_first(texts)
        batches = [distinct[at : at + BATCH_SIZE] for at in range(0, len(distinct), BATCH_SIZE)]
        vectors = await asyncio.gather(*(background(model.embed_as_json, b) for b in batches))
        return Response(in_order(texts, distinct, chain(*vectors)), media_type="application/json")

    return app


if __name__ == "__main__":
    uvicorn.run(create_app(sys.argv[1]), port=int(sys.argv[-1]), access_log=False)

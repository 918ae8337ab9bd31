"""A FastAPI app with `def` handlers, as it is and with `aiocpu.install()` in its lifespan.

Each contender has a process of its own, and they take turns. Requests go straight to the ASGI app,
since a client on the same cores would cost more than the handlers do. Modes come from
`PowerMiddleware`, wrapped around the app.
"""

import asyncio
import contextlib
import json
import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any

from fastapi import FastAPI
from harness import percentile, report, run, sized
from inference import COOLING_SECONDS, transformer

import aiocpu

CONTENDERS = ("aiocpu", "as it is", "control")
MODES = {"/urgent": "high", "/bulk": "low"}


def make_app(contender: str) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with aiocpu.install() if contender == "aiocpu" else contextlib.nullcontext():
            yield

    app, infer = FastAPI(lifespan=lifespan), transformer(contender)

    @app.get("/trivial")
    def trivial():
        return 1

    @app.get("/sleep")
    def sleep():
        time.sleep(0.02)
        return 1

    @app.get("/model")
    @app.get("/urgent")
    @app.get("/bulk")
    def model():
        return round(float(abs(infer()).mean()), 2)

    return app


async def get(app: Any, path: str) -> Any:
    async def receive() -> dict[str, Any]:
        return {"type": "http.request"}

    async def send(message: dict[str, Any]) -> None:
        sent.append(message)

    sent: list[dict[str, Any]] = []
    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}
    await app(scope, receive, send)
    assert sent[0]["status"] == 200
    return json.loads(sent[1]["body"])


async def clients(app: Any, path: str, count: int, each: int) -> tuple[float, set[Any]]:
    """Seconds per request, and the answers."""

    async def client() -> set[Any]:
        return {await get(app, path) for _ in range(each)}

    start = perf_counter()
    answers = await asyncio.gather(*(client() for _ in range(count)))
    return (perf_counter() - start) / (count * each), set().union(*answers)


async def urgent_under_bulk(app: Any, count: int) -> tuple[float, set[Any]]:
    """The p95 of one client's requests, while eight others send theirs without a pause."""

    async def bulk() -> None:
        while len(seconds) < count:
            await get(app, "/bulk")

    seconds: list[float] = []
    answers, load = set(), asyncio.gather(*(bulk() for _ in range(8)))
    for _ in range(count):
        await asyncio.sleep(0.03)
        start = perf_counter()
        answers.add(await get(app, "/urgent"))
        seconds.append(perf_counter() - start)
    await load
    return percentile(seconds, 0.95), answers


async def obey(orders: Connection, contender: str) -> None:
    app = make_app(contender)
    in_modes = aiocpu.asgi.PowerMiddleware(app, choose=lambda scope: MODES[scope["path"]])
    async with app.router.lifespan_context(app):
        while order := orders.recv():
            has_modes = contender == "aiocpu" and order[0] is urgent_under_bulk
            orders.send(await order[0](in_modes if has_modes else app, *order[1:]))


def serve(orders: Connection, contender: str) -> None:
    run(obey(orders, contender))


def compare(links: dict[str, Connection], title: str, rounds: int, *order: Any) -> None:
    times, answers = defaultdict(list), set()
    for turn in range(sized(rounds, 1) + 1):  # The first only warms up.
        for name in (CONTENDERS * 2)[turn % len(CONTENDERS) :][: len(CONTENDERS)]:
            time.sleep(COOLING_SECONDS)
            links[name].send(order)
            seconds, found = links[name].recv()
            times[name].append(seconds)
            answers |= found
    assert len(answers) == 1, answers
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    control = medians.pop("control")
    report(f"installed: {title}", medians)
    print(f"    control, the app against itself: {medians['as it is'] / control:.2f}x")


def main() -> None:
    context, links, processes = multiprocessing.get_context("spawn"), {}, []
    for name in CONTENDERS:
        links[name], theirs = context.Pipe()
        processes.append(context.Process(target=serve, args=(theirs, name), daemon=True))
        processes[-1].start()
        theirs.close()
    compare(links, "a handler that sleeps, 40 at once", 9, clients, "/sleep", 40, sized(5, 1))
    compare(links, "a trivial handler", 9, clients, "/trivial", 1, sized(300, 5))
    compare(links, "a trivial handler, 40 at once", 9, clients, "/trivial", 40, sized(15, 1))
    compare(links, "a model, 8 clients", 9, clients, "/model", 8, sized(4, 1))
    compare(links, "an urgent p95 under bulk requests", 3, urgent_under_bulk, sized(20, 1))
    for link, process in zip(links.values(), processes, strict=True):
        link.send(None)
        process.join()


if __name__ == "__main__":
    main()

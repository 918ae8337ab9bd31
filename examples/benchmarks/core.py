"""Calls and maps, against the thread pools that people use today."""

import asyncio
import statistics
import threading
import tracemalloc
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import anyio.to_thread
import joblib
import numpy as np
import threadpoolctl
from harness import (
    CORES,
    LOOPS,
    Contender,
    block_taking,
    digest,
    hand_cut,
    no_op,
    race,
    report,
    run,
    sized,
)

import aiocpu

Offload = Callable[..., Awaitable[Any]]


def offloads(runtime: aiocpu.Runtime, pool: ThreadPoolExecutor) -> dict[str, Offload]:
    return {
        "aiocpu": runtime.run,
        "to_thread": asyncio.to_thread,
        "run_in_executor": partial(asyncio.get_running_loop().run_in_executor, pool),
        "anyio": anyio.to_thread.run_sync,
    }


async def callers(offload: Offload, count: int, calls_each: int) -> int:
    async def caller() -> int:
        total = 0
        for _ in range(calls_each):
            total += await offload(no_op, 1)
        return total

    return sum(await asyncio.gather(*(caller() for _ in range(count))))


def bare_hand_off(count: int) -> float:
    """Seconds to wake a thread and be woken by it, with no loop or pool: the machine's floor."""
    there: SimpleQueue[bool] = SimpleQueue()
    back: SimpleQueue[None] = SimpleQueue()

    def answer() -> None:
        while there.get():
            back.put(None)

    threading.Thread(target=answer).start()
    start = perf_counter()
    for _ in range(count):
        there.put(True)
        back.get()
    there.put(False)
    return (perf_counter() - start) / count


async def calls(runtime: aiocpu.Runtime, pool: ThreadPoolExecutor, loop: str) -> None:
    for title, count, each in (
        ("one no-op call at a time", 1, sized(1000, 20)),
        ("64 concurrent callers", 64, sized(40, 2)),
    ):
        peers = offloads(runtime, pool)
        contenders = {name: partial(callers, peer, count, each) for name, peer in peers.items()}
        report(f"{title} ({loop})", await race(contenders, count * each, 21), count * each, "µs")
    floor = statistics.median(bare_hand_off(sized(1000, 20)) for _ in range(11))
    print(f"    a bare hand-off between two threads: {floor * 1e6:.3g} µs")


async def entering_a_mode(runtime: aiocpu.Runtime, loop: str) -> None:
    async def plain(calls: int) -> int:
        total = 0
        for _ in range(calls):
            total += await runtime.run(no_op, 1)
        return total

    async def in_a_mode(calls: int) -> int:
        total = 0
        for _ in range(calls):
            async with runtime.power("high"):
                total += await runtime.run(no_op, 1)
        return total

    async def together(caller: Callable[[int], Awaitable[int]], count: int, each: int) -> int:
        return sum(await asyncio.gather(*(caller(each) for _ in range(count))))

    for count, each in ((1, sized(1000, 20)), (64, sized(40, 2))):
        contenders: dict[str, Contender] = {
            "aiocpu": partial(together, in_a_mode, count, each),
            "no mode": partial(together, plain, count, each),
        }
        seconds = await race(contenders, count * each, 21)
        report(f"a mode around each call, {count} at once ({loop})", seconds, count * each, "µs")


def mappers(
    runtime: aiocpu.Runtime,
    pool: ThreadPoolExecutor,
    fn: Callable[[Any], Any],
    items: Sequence[Any],
) -> dict[str, Contender]:
    async def each(offload: Offload) -> list[Any]:
        return await asyncio.gather(*(offload(fn, item) for item in items))

    def with_joblib() -> Any:
        return joblib.Parallel(CORES, prefer="threads")(map(joblib.delayed(fn), items))

    contenders: dict[str, Contender] = {
        "aiocpu": lambda: runtime.parallel_map(fn, items),
        "hand-cut slices": lambda: hand_cut(pool, fn, items),
    }
    if len(items) <= 10_000:  # A future per item takes seconds beyond that.
        peers = offloads(runtime, pool)
        contenders |= {name: partial(each, peers[name]) for name in peers if name != "aiocpu"}
        contenders["joblib"] = lambda: asyncio.to_thread(with_joblib)
    return contenders


async def maps(runtime: aiocpu.Runtime, pool: ThreadPoolExecutor, loop: str) -> None:
    numbers = list(range(sized(200_000, 20_000)))
    seconds = await race(mappers(runtime, pool, no_op, numbers), numbers, 31)
    report(f"map of 200,000 no-ops ({loop})", seconds, len(numbers), "ns")

    light, count = block_taking(100e-6), sized(800, 40)
    for title, items in (
        ("map of even 100 µs items", [light] * count),
        ("map with a heavy last quarter", [light] * (count * 3 // 4) + [light * 10] * (count // 4)),
    ):
        seconds = await race(mappers(runtime, pool, digest, items), list(map(digest, items)), 11)
        report(f"{title} ({loop})", seconds)

    rng = np.random.default_rng(0)
    matrices = [rng.random((256, 256)) for _ in range(sized(80, 4))]

    def product(matrix: Any) -> float:
        return float((matrix @ matrix)[0, 0])

    with threadpoolctl.threadpool_limits(1):  # as anyone would cap BLAS under a pool
        contenders = mappers(runtime, pool, product, matrices)
        seconds = await race(contenders, list(map(product, matrices)), 11, np.allclose)
    report(f"256×256 matrix products ({loop})", seconds)


async def slow_core(runtime: aiocpu.Runtime, pool: ThreadPoolExecutor, loop: str) -> None:
    """The first thread to arrive in a run does every item three times."""
    items = [block_taking(100e-6)] * sized(1000, 40)
    first: dict[str, int] = {}

    def uneven(block: bytes) -> bytes:
        if first.setdefault("thread", threading.get_ident()) == threading.get_ident():
            digest(block)
            digest(block)
        return digest(block)

    async def afresh(contender: Contender) -> Any:
        first.clear()
        return await contender()

    contenders: dict[str, Contender] = {
        name: partial(afresh, contender)
        for name, contender in mappers(runtime, pool, uneven, items).items()
    }
    contenders["serial"] = lambda: asyncio.to_thread(lambda: list(map(digest, items)))
    seconds = await race(contenders, list(map(digest, items)), 11)
    ideal = seconds.pop("serial") / (CORES - 1 + 1 / 3)
    report(f"one core three times slower ({loop})", seconds)
    print(f"    {ideal / seconds['aiocpu']:.0%} of the ideal {ideal * 1e3:.4g} ms")


async def scaling(runtime: aiocpu.Runtime) -> None:
    for count in (sized(100_000, 1000), sized(1_000_000, 10_000)):
        items = list(range(count))
        seconds = await race({"aiocpu": partial(runtime.parallel_map, no_op, items)}, items)
        tracemalloc.start()
        await runtime.parallel_map(no_op, items)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        each = seconds["aiocpu"] / count * 1e9
        print(f"map of {count:,}: {each:.0f} ns an item, peak {peak / (8 * count):.2f}x the result")


async def main(loop: str) -> None:
    with ThreadPoolExecutor(CORES) as pool:
        async with aiocpu.Runtime() as runtime:
            await calls(runtime, pool, loop)
            await entering_a_mode(runtime, loop)
            await maps(runtime, pool, loop)
            await slow_core(runtime, pool, loop)
            if loop == LOOPS[0]:
                await scaling(runtime)


if __name__ == "__main__":
    for name in LOOPS:
        run(main(name), name)

"""Items that hold the GIL: in companion processes, or on threads where Python has no GIL."""

import asyncio
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from harness import CORES, Contender, loop_lag, percentile, race, report, run, sized

import aiocpu


def collatz_steps(first: int) -> int:
    steps = 0
    for number in range(first, first + 20):
        while number != 1:
            number = 3 * number + 1 if number & 1 else number >> 1
            steps += 1
    return steps


ITEMS = list(range(10_000, 10_000 + sized(2000, 20)))


async def with_a_gil(runtime: aiocpu.Runtime, expected: list[int]) -> None:
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:

        def chunked(size: int) -> list[int]:
            return list(pool.map(collatz_steps, ITEMS, chunksize=size))

        isolated = partial(runtime.parallel_map, collatz_steps, ITEMS, isolate=True)
        contenders: dict[str, Contender] = {"aiocpu": isolated}
        for size in (25, 100, len(ITEMS) // CORES):
            contenders[f"process pool, chunksize {size}"] = partial(
                asyncio.to_thread, chunked, size
            )
        report("pure Python with isolate=True", await race(contenders, expected, 21))

    lags: dict[bool, list[float]] = {True: [], False: []}
    for isolate in [True, False] * sized(5, 1):
        async with loop_lag() as lag:
            assert await isolated(isolate=isolate) == expected
        lags[isolate] += lag
    for isolate, lag in lags.items():
        p50, p99 = (percentile(lag, share) * 1e3 for share in (0.5, 0.99))
        print(f"    loop lag with isolate={isolate}: p50 {p50:.2f} ms, p99 {p99:.2f} ms")


async def without_a_gil(runtime: aiocpu.Runtime, expected: list[int]) -> None:
    contenders: dict[str, Contender] = {
        "aiocpu": partial(runtime.parallel_map, collatz_steps, ITEMS),
        "serial": partial(asyncio.to_thread, list_of_steps),
    }
    report("pure Python, free-threaded", await race(contenders, expected, 21))


def list_of_steps() -> list[int]:
    return list(map(collatz_steps, ITEMS))


async def main() -> None:
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    async with aiocpu.Runtime() as runtime:
        await (with_a_gil if has_gil else without_a_gil)(runtime, list_of_steps())


if __name__ == "__main__":
    run(main())

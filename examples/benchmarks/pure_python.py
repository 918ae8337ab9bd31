"""Items that hold the GIL: in companion processes, or on threads where Python has no GIL."""

import asyncio
import multiprocessing
import sys
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from functools import partial
from typing import Any

from harness import CORES, Contender, loop_lag, percentile, race, report, run, sized

import aiocpu


def collatz_steps(first: int) -> int:
    steps = 0
    for number in range(first, first + 20):
        while number != 1:
            number = 3 * number + 1 if number & 1 else number >> 1
            steps += 1
    return steps


def add_up(count: int) -> int:
    total = 0
    for number in range(count):
        total += number * number % 7
    return total


def as_fraction(count: int) -> Fraction:
    return Fraction(add_up(count))


def count_taking(seconds: float) -> int:
    fastest = min(timeit.repeat(partial(add_up, 1000), number=10, repeat=20)) / 10
    return round(1000 * seconds / fastest)


ITEMS = list(range(10_000, 10_000 + sized(2000, 20)))


async def against_a_pool(
    title: str, runtime: aiocpu.Runtime, fn: Callable[[int], int], items: list[int], **options: Any
) -> None:
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:

        def chunked(size: int) -> list[int]:
            return list(pool.map(fn, items, chunksize=size))

        contenders: dict[str, Contender] = {
            "aiocpu": partial(runtime.parallel_map, fn, items, isolate=True, **options)
        }
        for chunks in (80, 20, CORES):
            size = -(-len(items) // chunks)
            contenders[f"process pool, chunksize {size}"] = partial(
                asyncio.to_thread, chunked, size
            )
        report(title, await race(contenders, list(map(fn, items)), 21))


async def with_a_gil(runtime: aiocpu.Runtime, expected: list[int]) -> None:
    short = [count_taking(20e-6)] * sized(20_000, 20)
    long = [count_taking(1e-3)] * sized(500, 4)
    await against_a_pool("pure Python with isolate=True", runtime, collatz_steps, ITEMS)
    await against_a_pool("isolated items of 1 ms", runtime, add_up, long)
    await against_a_pool("isolated items of 20 µs", runtime, add_up, short)
    await against_a_pool("the same with a timeout", runtime, add_up, short, timeout=10)
    await against_a_pool("the same, giving objects", runtime, as_fraction, short)
    await against_a_pool("isolated items that do nothing", runtime, abs, short * 10)

    isolated = partial(runtime.parallel_map, collatz_steps, ITEMS)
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

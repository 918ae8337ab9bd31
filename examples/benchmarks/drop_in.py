"""`aiocpu.to_thread` against `asyncio.to_thread`, in search of any case where switching hurts.

Words on the command line pick the cases whose titles have them.
"""

import asyncio
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import Any

import numpy as np
from harness import CORES, LOOPS, block_taking, digest, no_op, percentile, race, report, run, sized

import aiocpu

Offload = Callable[..., Awaitable[Any]]
PEERS: dict[str, Offload] = {"aiocpu": aiocpu.to_thread, "to_thread": asyncio.to_thread}
if "--control" in sys.argv:  # The same against the same shows how much of a ratio is noise.
    PEERS["aiocpu"] = asyncio.to_thread

# A program that starts a thread for each CPU that it is allowed, and says how many that is.
ON_EVERY_CORE = """
import concurrent.futures, hashlib, os
cpus, block = len(os.sched_getaffinity(0)), bytes(8 << 20)
with concurrent.futures.ThreadPoolExecutor(cpus) as pool:
    list(pool.map(hashlib.sha256, [block] * {blocks}))
print(cpus)
"""


def is_wanted(title: str) -> bool:
    words = [word for word in sys.argv[1:] if not word.startswith("--")]
    return not words or any(word in title for word in words)


async def callers(offload: Offload, count: int, each: int, fn: Any, *args: Any) -> list[Any]:
    async def caller() -> Any:
        for _ in range(each):
            result = await offload(fn, *args)
        return result

    return await asyncio.gather(*(caller() for _ in range(count)))


async def compare(
    title: str, count: int, each: int, fn: Any, *args: Any, rounds: int = 9, unit: str = "ms"
) -> None:
    """``count`` tasks each make ``each`` calls, one after another."""
    if not is_wanted(title):
        return
    count, each = sized(count, min(count, 4)), sized(each, 1)
    contenders = {name: partial(callers, p, count, each, fn, *args) for name, p in PEERS.items()}
    seconds = await race(contenders, [fn(*args)] * count, rounds)
    report(f"drop-in: {title}", seconds, count * each if unit == "µs" else 1, unit)


async def beside(
    title: str,
    long_call: Callable[[Event], Any],
    count: int,
    timed: Callable[[Offload], Any],
    *,
    share: float = 0.5,
    tries: int = 5,
    per: int = 1,
) -> None:
    """Time ``timed`` while ``count`` long calls run, and report the percentile at ``share``."""
    if not is_wanted(title):
        return
    seconds: dict[str, list[float]] = {name: [] for name in PEERS}
    for turn in range(sized(25, 1)):
        for name in sorted(PEERS, reverse=turn % 2 == 1):
            offload, stop = PEERS[name], Event()
            long_calls = asyncio.gather(*(offload(long_call, stop) for _ in range(count)))
            await asyncio.sleep(0.05 if count < 10 else 0.15)
            for _ in range(sized(tries, 1)):
                start = time.perf_counter()
                await timed(offload)
                seconds[name].append(time.perf_counter() - start)
                await asyncio.sleep(random.uniform(0.003, 0.008))  # out of step with the kernel
            stop.set()
            await long_calls
    found = {name: percentile(each, share) for name, each in seconds.items()}
    report(f"drop-in: {title}", found, per, "ms" if per == 1 else "µs")


def spin(count: int) -> int:
    return sum(number * number for number in range(count))


def read_and_hash(block: bytes) -> bytes:
    time.sleep(0.005)
    return digest(block)


def product(matrix: Any) -> int:
    return round(float((matrix @ matrix).sum()))


async def first_calls(compute: Callable[[Event], None], hash_it: Offload) -> None:
    first = []
    for _ in range(sized(15, 1)):  # A new runtime has no relief thread yet.
        times = []
        for mode in ("high", None):
            await aiocpu.default_runtime().aclose()
            stop = Event()
            long_calls = asyncio.gather(*(aiocpu.to_thread(compute, stop) for _ in range(CORES)))
            await asyncio.sleep(0.1)
            start = time.perf_counter()
            await hash_it(aiocpu.to_thread, mode)
            times.append(time.perf_counter() - start)
            stop.set()
            await long_calls
        first.append(times)
    high, normal = (statistics.median(column) * 1e3 for column in zip(*first, strict=True))
    print(f"    the first such call of a runtime: {high:.3g} ms at HIGH, {normal:.3g} ms at normal")


async def behind_long_calls() -> None:
    tiny, short, long = block_taking(0.0008), block_taking(0.002), block_taking(0.02)
    expected = {tiny: digest(tiny), short: digest(short)}

    def compute(stop: Event) -> None:
        while not stop.is_set():
            digest(long)

    async def hash_it(offload: Offload, mode: str | None = None, block: bytes = short) -> None:
        async with aiocpu.default_runtime().power(mode):
            assert await offload(digest, block) == expected[block]

    await beside(
        "p90 of a 0.8 ms HIGH call behind one long call per core",
        *(compute, CORES, partial(hash_it, mode="high", block=tiny)),
        share=0.9,
        tries=12,
    )
    await beside(
        "a 2 ms HIGH call behind one long call per core",
        compute,
        CORES,
        partial(hash_it, mode="high"),
    )
    await beside("the same at normal priority", compute, CORES, hash_it)
    if is_wanted("the first such call"):
        await first_calls(compute, hash_it)
    await beside("the same behind one long call more", compute, CORES + 1, hash_it)
    await beside("the same behind one long sleep per core", Event.wait, CORES, hash_it)
    sleepers = partial(callers, count=6, each=10, fn=partial(time.sleep, 0.003))
    await beside("six callers of 3 ms sleeps, beside one long call", compute, 1, sleepers, tries=1)


async def first_burst() -> None:
    """Blocking calls, on a runtime that has seen none."""

    async def burst(offload: Offload, count: int, seconds: float) -> list[None]:
        return await callers(offload, count, 1, time.sleep, seconds)

    for count, nap in ((16, sized(200, 20)), (6, 20)):
        if not is_wanted(title := f"the first {count} calls that sleep {nap} ms"):
            continue
        seconds: dict[str, list[float]] = {name: [] for name in PEERS}
        for _ in range(sized(7, 1)):
            await aiocpu.default_runtime().aclose()
            for name, offload in PEERS.items():
                await offload(no_op, None)
                start = time.perf_counter()
                await burst(offload, count, nap / 1000)
                seconds[name].append(time.perf_counter() - start)
        medians = {name: statistics.median(each) for name, each in seconds.items()}
        report(f"drop-in: {title}", medians)


async def beside_blocked_calls() -> None:
    """It comes last, since it gives asyncio more threads than it has by default."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(40))
    no_ops = partial(callers, count=1, each=100, fn=int)
    for count in (4, 30):
        await beside(f"a no-op beside {count} blocked calls", Event.wait, count, no_ops, per=100)
    if is_wanted(title := "100 blocked calls"):
        stop = Event()
        blocked = asyncio.gather(*(aiocpu.to_thread(stop.wait) for _ in range(100)))
        await asyncio.sleep(sized(1000, 50) / 1000)
        used, start = time.process_time(), time.perf_counter()
        await asyncio.sleep(sized(4000, 50) / 1000)
        share = (time.process_time() - used) / (time.perf_counter() - start)
        print(f"drop-in: with {title}, the process uses {share:.2%} of a core")
        stop.set()
        await blocked


async def main() -> None:
    await compare("one no-op call at a time", 1, 1000, no_op, 1, rounds=21, unit="µs")
    for count in (2, 4, 64):
        await compare(f"no-ops from {count} tasks", count, 2000 // count, no_op, 1, unit="µs")
    for count in (10_000, 100_000):
        await compare(f"a no-op each from {count:,} tasks", count, 1, no_op, 1, rounds=3, unit="µs")
    await behind_long_calls()
    await first_burst()
    await compare("six callers of 3 ms sleeps", 6, 30, time.sleep, 0.003)
    await compare(
        "16 callers that sleep 5 ms and hash 5 ms", 16, 5, read_and_hash, block_taking(0.005)
    )
    program = [sys.executable, "-c", ON_EVERY_CORE.format(blocks=sized(12, 2))]
    await compare("a subprocess that uses every core", 1, 1, subprocess.check_output, program)
    await compare("eight of those at once", 8, 1, subprocess.check_output, program, rounds=5)
    await compare(
        "saturated with 25 ms CPU-bound calls", 16, 3, digest, block_taking(0.025), rounds=15
    )
    await compare("saturated with pure Python", 16, 2, spin, 150_000)
    matrix = np.ones((sized(768, 64),) * 2, np.float32)
    await compare("one matrix product at a time", 1, 10, product, matrix)
    await compare("matrix products from 8 tasks", 8, 3, product, matrix)
    await beside(
        "a matrix product beside one long sleep",
        Event.wait,
        1,
        lambda offload: offload(product, matrix),
        tries=1,
    )
    await beside_blocked_calls()


if __name__ == "__main__":
    run(main(), "asyncio" if "--asyncio" in sys.argv else LOOPS[0])

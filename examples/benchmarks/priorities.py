"""How long a 1 ms request takes while 20 ms bulk items fill every core."""

import asyncio
import contextlib
import random
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import Any

from harness import CORES, block_taking, digest, percentile, run, sized

import aiocpu

ITEMS_PER_JOB = 4 * CORES


async def latencies(
    request: Callable[[], Awaitable[Any]], expected: Any, seconds: float
) -> list[float]:
    rng, times = random.Random(0), []
    end = perf_counter() + seconds
    while perf_counter() < end:
        await asyncio.sleep(rng.uniform(0.002, 0.008))
        start = perf_counter()
        answer = await request()
        times.append(perf_counter() - start)
        assert answer == expected
    return times


@contextlib.asynccontextmanager
async def under_load(job: Callable[[], Awaitable[list[Any]]]) -> AsyncIterator[list[float]]:
    """Keep two bulk jobs in flight. Afterwards, the list holds their items per second."""
    rate: list[float] = []
    done, stopping = 0, False

    async def repeat() -> None:
        nonlocal done
        while not stopping:
            results = await job()
            done += len(results)

    start = perf_counter()
    both = asyncio.gather(repeat(), repeat())
    yield rate
    stopping = True
    await both
    rate.append(done / (perf_counter() - start))


async def main() -> None:
    small, items = block_taking(0.001), [block_taking(0.02)] * ITEMS_PER_JOB
    seconds = sized(1000, 50) / 1000

    async def each(offload: Callable[..., Awaitable[Any]]) -> list[Any]:
        return await asyncio.gather(*(offload(digest, item) for item in items))

    with ThreadPoolExecutor(CORES) as pool:
        async with aiocpu.Runtime() as runtime, aiocpu.Runtime(spill_after=0) as spilling:
            fifo = partial(asyncio.get_running_loop().run_in_executor, pool)
            servers = {
                "aiocpu": (
                    partial(runtime.run, mode="high"),
                    partial(runtime.parallel_map, digest, items, mode="low"),
                ),
                "with spill_after": (
                    partial(spilling.run, mode="high"),
                    partial(spilling.parallel_map, digest, items, mode="low"),
                ),
                "FIFO pool": (fifo, partial(each, fifo)),
                "to_thread": (asyncio.to_thread, partial(each, asyncio.to_thread)),
            }
            idle, loaded, rates = ({name: [] for name in servers} for _ in range(3))
            for _ in range(sized(7, 1)):
                for name, (offload, job) in servers.items():
                    request = partial(offload, digest, small)
                    idle[name] += await latencies(request, digest(small), seconds)
                    async with under_load(job) as rate:
                        loaded[name] += await latencies(request, digest(small), 2 * seconds)
                    rates[name] += rate
    for name in servers:
        calm, busy = percentile(idle[name], 0.95), percentile(loaded[name], 0.95)
        print(
            f"{name}: p95 {calm * 1e3:.2f} ms idle, {busy * 1e3:.2f} loaded ({busy / calm:.2f}x, "
            f"{len(loaded[name])} requests); bulk {statistics.median(rates[name]):.1f} items/s"
        )


if __name__ == "__main__":
    run(main())

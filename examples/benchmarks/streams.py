"""A generator of trivial items: what a stream costs per item, in memory, and while stalled."""

import asyncio
import contextlib
import itertools
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import process_time

from harness import CORES, no_op, race, report, run, sized

import aiocpu


def numbers(count: int) -> Iterator[int]:
    yield from range(count)


async def streamed(runtime: aiocpu.Runtime, count: int, buffer: int = 8) -> int:
    total = 0
    async with runtime.stream(numbers, count, buffer=buffer) as items:
        async for item in items:
            total += item
    return total


async def stepped(count: int) -> int:
    items, total = numbers(count), 0
    while (item := await asyncio.to_thread(next, items, None)) is not None:
        total += item
    return total


async def completed(runtime: aiocpu.Runtime, count: int) -> int:
    async with runtime.as_completed(no_op, range(count)) as results:
        return sum([result async for _, result in results])


async def completed_by_asyncio(pool: ThreadPoolExecutor, count: int) -> int:
    loop = asyncio.get_running_loop()
    calls = [loop.run_in_executor(pool, no_op, item) for item in range(count)]
    return sum([await call for call in asyncio.as_completed(calls)])


async def stalled(runtime: aiocpu.Runtime, streams: int, seconds: float) -> float:
    """The process's CPU time over ``seconds``, while nobody reads these endless streams."""
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(streams):
            await anext(await stack.enter_async_context(runtime.stream(itertools.count)))
        await asyncio.sleep(seconds)
        start = process_time()
        await asyncio.sleep(seconds)
        return process_time() - start


async def main() -> None:
    count = sized(5000, 50)
    async with aiocpu.Runtime() as runtime:
        for size, buffer in ((count, 8), (count, 64), (count, 1), (1, 8)):
            contenders = {
                "aiocpu": partial(streamed, runtime, size, buffer),
                "to_thread(next)": partial(stepped, size),
            }
            seconds = await race(contenders, sum(range(size)))
            report(f"a stream of {size}, buffer={buffer}", seconds, size, "µs")
        with ThreadPoolExecutor(CORES) as pool:
            contenders = {
                "aiocpu": partial(completed, runtime, count),
                "asyncio.as_completed": partial(completed_by_asyncio, pool, count),
            }
            report("as_completed", await race(contenders, sum(range(count))), count, "µs")
        for length in (sized(100_000, 100), sized(1_000_000, 1000)):
            tracemalloc.start()
            assert await streamed(runtime, length) == sum(range(length))
            print(f"peak over {length:,} items: {tracemalloc.get_traced_memory()[1] >> 10} KB")
            tracemalloc.stop()
        used = await stalled(runtime, 200, sized(2000, 10) / 1000)
        print(f"200 stalled streams: {used * 1e3:.2f} ms of CPU")


if __name__ == "__main__":
    run(main())

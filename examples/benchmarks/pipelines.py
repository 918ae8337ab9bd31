"""What a pipeline costs for each item, and how much memory it takes for large ones."""

import asyncio
import tracemalloc
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from aiostream import stream
from harness import CORES, no_op, race, report, run, sized
from numpy.typing import NDArray
from spdl.pipeline import PipelineBuilder

import aiocpu

STAGES, BUFFER = 3, 64


async def ours(runtime: aiocpu.Runtime, source: Iterable[int]) -> int:
    pipeline, total = runtime.pipeline(source), 0
    for _ in range(STAGES):
        pipeline = pipeline.map(no_op)
    async with pipeline as results:
        async for item in results:
            total += item
    return total


async def by_hand(pool: ThreadPoolExecutor, count: int) -> int:
    loop = asyncio.get_running_loop()
    queues: list[asyncio.Queue[Any]] = [asyncio.Queue(BUFFER) for _ in range(STAGES + 1)]

    async def produce() -> None:
        for item in range(count):
            await queues[0].put(item)

    async def stage(number: int) -> None:
        for _ in range(count):
            item = await loop.run_in_executor(pool, no_op, await queues[number].get())
            await queues[number + 1].put(item)

    async def consume() -> int:
        return sum([await queues[-1].get() for _ in range(count)])

    return (await asyncio.gather(consume(), produce(), *map(stage, range(STAGES))))[0]


async def with_aiostream(pool: ThreadPoolExecutor, count: int) -> int:
    async def offloaded(item: int) -> int:
        return await asyncio.get_running_loop().run_in_executor(pool, no_op, item)

    items = stream.iterate(range(count))
    for _ in range(STAGES):
        items = stream.map(items, offloaded, task_limit=1)
    async with items.stream() as results:
        return sum([item async for item in results])


def with_spdl(count: int) -> int:
    builder = PipelineBuilder().add_source(range(count))
    for _ in range(STAGES):
        builder = builder.pipe(no_op)
    pipeline = builder.add_sink(BUFFER).build(num_threads=CORES)
    with pipeline.auto_stop():
        return sum(pipeline)


def full_hd(count: int) -> Iterator[NDArray[np.uint8]]:
    return (np.full((1080, 1920, 3), number % 256, np.uint8) for number in range(count))


def blur(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The slow last stage, behind which the others fill their buffers."""
    for _ in range(4):
        frame = frame // 2 + np.roll(frame, 1, 0) // 2
    return frame


async def large_frames(runtime: aiocpu.Runtime, count: int, buffer: int | None) -> int:
    pipeline = runtime.pipeline(full_hd(count), buffer).map(np.invert).map(np.invert).map(np.copy)
    async with pipeline.map(blur) as frames:
        return sum([int(frame[0, 0, 0]) async for frame in frames])


async def compare_bounds(runtime: aiocpu.Runtime) -> None:
    count = sized(400, 4)
    contenders = {
        name: partial(large_frames, runtime, count, buffer)
        for name, buffer in {"aiocpu": None, "buffer=64": 64, "again": None}.items()
    }
    seconds = await race(contenders, sum(n % 256 // 2 * 2 for n in range(count)), 5)
    control = seconds.pop("again") / seconds["aiocpu"]
    report("1080p frames through four stages", seconds, count)
    print(f"    aiocpu against itself: {control:.2f}x")
    for name in seconds:
        tracemalloc.start()
        await contenders[name]()
        print(f"    {name}: peak {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
        tracemalloc.stop()


def in_a_script(runtime: aiocpu.Runtime, count: int) -> int:
    pipeline = runtime.pipeline(iter(range(count))).map(no_op).map(no_op).map(no_op)
    with runtime.blocking.iterate(pipeline) as items:
        return sum(items)


async def main() -> None:
    count = sized(3000, 50)
    with ThreadPoolExecutor(CORES) as pool:
        async with aiocpu.Runtime() as runtime:
            contenders = {
                "aiocpu": lambda: ours(runtime, (item for item in range(count))),
                "queues by hand": partial(by_hand, pool, count),
                "aiostream": partial(with_aiostream, pool, count),
                "SPDL": partial(asyncio.to_thread, with_spdl, count),
            }
            report("three no-op stages", await race(contenders, sum(range(count)), 7), count, "µs")
            for length in (sized(100_000, 100), sized(1_000_000, 1000)):
                tracemalloc.start()
                assert await ours(runtime, iter(range(length))) == sum(range(length))
                print(f"peak over {length:,} items: {tracemalloc.get_traced_memory()[1] >> 10} KB")
                tracemalloc.stop()
            contenders = {
                "aiocpu": partial(asyncio.to_thread, in_a_script, runtime, count),
                "SPDL": contenders["SPDL"],
            }
            report(
                "the same in a script", await race(contenders, sum(range(count)), 7), count, "µs"
            )
            await compare_bounds(runtime)


if __name__ == "__main__":
    run(main())

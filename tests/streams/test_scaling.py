"""The loop's work grows no faster than the items. It is counted, not timed."""

import asyncio
import contextlib
import itertools
import sys

import pytest

from ..support import PACKAGE, same, started, turns, until
from .helpers import collect, same_async

FOREVER = 1e6


class Work:
    """The lines of aiocpu that run on this thread, and the items that `cost` is shown."""

    def __init__(self):
        self.amount = 0

    def cost(self, batch):
        self.amount += len(batch)
        return len(batch)

    def _trace(self, frame, event, arg):
        self.amount += 1
        return self._trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    @contextlib.contextmanager
    def counted(self):
        before = sys.gettrace()
        sys.settrace(self._trace)
        try:
            yield
        finally:
            sys.settrace(before)


async def batching_with_a_large_buffer(runtime, count, work):
    await collect(runtime.pipeline(range(count), count).batch(2))


async def one_large_batch_by_cost(runtime, count, work):
    pipeline = runtime.pipeline(range(count), 2).batch(count, max_cost=count - 3, cost=work.cost)
    assert list(map(len, await collect(pipeline))) == [count - 3, 3]


async def small_batches_by_cost(runtime, count, work):
    await collect(runtime.pipeline(range(count), count).batch(count, max_cost=3, cost=work.cost))


async def unbatching(runtime, count, work):
    await collect(runtime.pipeline([range(count)], 4).unbatch())


async def a_wide_async_stage(runtime, count, work):
    await collect(runtime.pipeline(range(count), count).map(same_async, concurrency=count))


async def a_wide_async_flat_map(runtime, count, work):
    async def twice(item):
        yield await same_async(item)
        yield item

    await collect(runtime.pipeline(range(count), count).flat_map(twice, concurrency=count))


async def leaving_a_wide_async_flat_map(runtime, count, work):
    waiting = []

    async def stall(item):
        waiting.append(item)
        yield await asyncio.Event().wait()

    async with runtime.pipeline(range(count), count).flat_map(stall, concurrency=count):
        while len(waiting) < count:
            await turns(1)


async def many_readers(runtime, count, work):
    async with runtime.pipeline(range(count), 1).map(same_async) as results:
        await asyncio.gather(*(anext(results) for _ in range(count)))


async def cancelled_readers(runtime, count, work):
    async with runtime.pipeline([1]).map(lambda _: 1).batch(2).map(stall_for_ever) as results:
        await cancel_all([asyncio.ensure_future(anext(results)) for _ in range(count)])


async def stall_for_ever(_):
    await asyncio.Event().wait()


async def cancel_all(tasks):
    await turns(2)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def a_batchers_backlog(runtime, count, work):
    async with runtime.batcher(same, 4, max_pending=count, sort_key=same) as infer:
        await asyncio.gather(*map(infer, range(count)))


async def a_batchers_backlog_by_cost(runtime, count, work):
    options = {"max_cost": 20, "cost": work.cost, "sort_key": same}
    async with runtime.batcher(same, sys.maxsize, **options) as infer:
        await asyncio.gather(*map(infer, range(count)))


async def a_batchers_large_batch_by_cost(runtime, count, work):
    async with runtime.batcher(same, 2 * count, FOREVER, max_cost=count, cost=work.cost) as infer:
        await asyncio.gather(*map(infer, range(count)))


async def cancelling_a_batchers_waiting_items(runtime, count, work):
    async with runtime.batcher(same, 2 * count, FOREVER) as infer:
        await cancel_all([asyncio.create_task(infer(i)) for i in range(count)])


@pytest.mark.parametrize(
    "operation",
    [
        batching_with_a_large_buffer,
        one_large_batch_by_cost,
        small_batches_by_cost,
        unbatching,
        a_wide_async_stage,
        a_wide_async_flat_map,
        leaving_a_wide_async_flat_map,
        many_readers,
        cancelled_readers,
        a_batchers_backlog,
        a_batchers_backlog_by_cost,
        a_batchers_large_batch_by_cost,
        cancelling_a_batchers_waiting_items,
    ],
)
async def test_ten_times_the_items_take_about_ten_times_the_work(solo, operation, monkeypatch):
    # Sorting looks a fixed way down the queue, and both sizes must be past that.
    monkeypatch.setattr("aiocpu.streams._batchers.waiting_room._BATCHES_SORTED", 1)
    # A large batch is also tried on a timer. Counting lines is so slow that it would keep firing.
    for module in ("_batchers.waiting_room", "_pipelines.stages.batch"):
        monkeypatch.setattr(f"aiocpu.streams.{module}.look_delay", lambda size: 0.25)
    amounts = []
    for count in (200, 2000):
        with (work := Work()).counted():
            await operation(solo, count, work)
        amounts.append(work.amount)
    assert amounts[1] < 20 * amounts[0]


async def test_cancelling_a_queued_batch_is_linear_too(solo, gate):
    blocker, amounts = await started(solo.run(gate)), []
    for count in (200, 2000):
        async with solo.batcher(same, count, FOREVER, max_pending=2 * count) as infer:
            with (work := Work()).counted():
                await cancel_all([asyncio.create_task(infer(i)) for i in range(2 * count)])
        amounts.append(work.amount)
    gate.open()
    await blocker
    assert amounts[1] < 20 * amounts[0]


async def test_a_long_stream_keeps_nothing_per_item(solo):
    async with solo.stream(itertools.count, buffer=64) as items:
        blocks = []
        for _ in range(2):
            for _ in range(20_000):
                await anext(items)
            await until(lambda: not solo.stats().running)
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 2000

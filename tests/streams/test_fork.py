import asyncio
import os
import random
import threading

import pytest

import aiocpu

from ..support import PATIENCE, cancelled, same, started, until
from .helpers import Counting, collect, same_async


async def test_the_branches_have_an_item_at_the_same_time_and_each_is_a_stage(runtime):
    def meet(item):
        barrier.wait(PATIENCE)
        return -item

    barrier = threading.Barrier(2)
    pipeline = runtime.pipeline(range(100)).fork(meet, meet, same_async)
    assert await collect(pipeline) == [(-n, -n, n) for n in range(100)]
    stages = [(stage.name.rpartition(".")[2], stage.items) for stage in pipeline.stats().stages]
    assert stages == [("source", 100), ("meet", 100), ("meet #2", 100), ("same_async", 100)]


async def test_a_quick_branch_runs_only_so_far_ahead_of_a_slow_one(runtime, gate):
    pipeline = runtime.pipeline(Counting()(), buffer=2).fork(gate, same)
    async with pipeline as results:
        await until(lambda: pipeline.stats().stages[0].items >= 7)
        await asyncio.sleep(0.02)
        assert [stage.items for stage in pipeline.stats().stages] == [7, 0, 3]
        gate.open()
        assert await anext(results) == (0, 0)


@pytest.mark.parametrize("seed", range(12))
async def test_the_first_error_comes_after_the_items_before_it(runtime, seed):
    def failing_at(bad):
        def fn(item):
            if item == bad:
                raise KeyError(bad)
            return item

        async def on_the_loop(item):
            return fn(await same_async(item))

        return rng.choice([fn, on_the_loop])

    rng, source, seen = random.Random(seed), Counting(), []
    first, *places = rng.sample(range(60), 4)
    options = {"buffer": rng.choice([None, 1, 3]), "concurrency": rng.choice([1, 2])}
    pipeline = runtime.pipeline(source()).map(failing_at(first))
    with pytest.raises(KeyError) as caught:
        async with pipeline.fork(*map(failing_at, places), **options) as results:
            async for row in results:
                seen.append(row)
    assert caught.value.args == (bad := min(first, *places),)
    assert seen == [(n, n, n) for n in range(bad)]
    assert source.closed_on is not None


async def test_an_item_that_one_branch_skips_is_left_out(runtime):
    pipeline = runtime.pipeline([1, 0, 2, "3"]).fork(lambda n: 2 // n, str, on_error="skip")
    assert await collect(pipeline) == [(2, "1"), (1, "2")]
    assert [stage.errors for stage in pipeline.stats().stages] == [0, 2, 0]


async def test_cancelling_waits_for_every_branch_and_closes_the_source(runtime, gate):
    source = Counting()
    task = await started(runtime.pipeline(source()).fork(gate, gate).run())
    await gate.reached(2)
    task.cancel()
    await until(lambda: source.closed_on)
    assert not task.done()
    gate.open()
    await cancelled(task)
    assert gate.passed == [0, 0]


async def test_closing_the_runtime_fails_it(pair):
    async with aiocpu.Runtime(topology=pair) as runtime:
        task = await started(runtime.pipeline(Counting()()).fork(same, same_async).run())
    with pytest.raises(aiocpu.RuntimeClosed):
        await task


async def test_branches_can_be_isolated(runtime):
    pipeline = runtime.pipeline(range(3)).fork(lambda _: os.getpid(), abs, isolate=True)
    pids, numbers = zip(*await collect(pipeline), strict=True)
    assert numbers == (0, 1, 2) and os.getpid() not in pids


async def test_what_it_cannot_do_is_refused(runtime):
    with pytest.raises(TypeError, match="no function"):
        runtime.pipeline([]).fork()
    with pytest.raises(TypeError, match="ordered"):
        runtime.pipeline([]).fork(same, same, ordered=False)

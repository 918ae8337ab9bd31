import asyncio
import math
import os
import random
import threading
import traceback

import numpy as np
import pytest

import aiocpu

from ..support import cancelled, cpu, same, started, turns

FOREVER = 1e6


async def call_all(infer, items):
    tasks = [asyncio.create_task(infer(item)) for item in items]
    await turns(2)
    return tasks


async def test_full_batches_start_at_once_and_leaving_runs_the_rest(solo, gate):
    gate.open()
    async with solo.batcher(gate, max_size=4, max_wait=FOREVER) as infer:
        tasks = await call_all(infer, range(10))
        assert await asyncio.gather(*tasks[:8]) == list(range(8))
        assert not tasks[8].done()
    assert await asyncio.gather(*tasks[8:]) == [8, 9]
    assert gate.arrived == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    with pytest.raises(aiocpu.RuntimeClosed, match="async with"):
        await infer(1)


@pytest.mark.parametrize("max_wait", [0, 0.0004, 0.01])
async def test_a_lone_item_leaves_at_the_deadline_in_the_batchers_mode(duo, max_wait):
    async with duo.batcher(lambda items: [cpu()], max_wait=max_wait, mode="low") as infer:
        assert {await infer(i) for i in range(3)} == set(duo.topology.little)


async def test_a_batch_starts_before_a_timer_of_twice_its_max_wait(solo):
    async with solo.batcher(same, max_wait=0.02) as infer:
        task = await started(infer(1))
        await asyncio.sleep(0.04)  # Timers fire in order, however late.
        assert solo.stats().queues["normal"].chunks == 1
        await task


async def test_batches_run_side_by_side_and_grow_while_workers_are_busy(runtime, gate):
    async with runtime.batcher(gate, max_wait=0) as infer:
        tasks = await call_all(infer, range(9))
        await gate.reached(2)
        gate.open()
        assert await asyncio.gather(*tasks) == list(range(9))
    assert sorted(gate.arrived) == [[0], [1], [2, 3, 4, 5, 6, 7, 8]]


async def test_cost_closes_a_batch_and_an_item_over_the_limit_runs_alone(solo, gate):
    gate.open()
    async with solo.batcher(gate, max_wait=FOREVER, max_cost=5, cost=sum) as infer:
        await asyncio.gather(*await call_all(infer, [2, 2, 3, 9, 1, 4]))
    assert gate.arrived == [[2, 2], [3], [9], [1, 4]]


@pytest.mark.parametrize("key", [same, "{:03}".format])
async def test_sort_key_groups_like_items_and_the_oldest_always_goes(solo, gate, key):
    async with solo.batcher(gate, max_size=2, max_wait=0, sort_key=key) as infer:
        items = [0, 900, 10, 500, 11, 899, 501]
        tasks = await call_all(infer, items)
        gate.open()
        assert await asyncio.gather(*tasks) == items
    assert gate.arrived == [[0], [899, 900], [10, 11], [500, 501]]


async def test_cancelled_queued_items_never_run(solo, gate):
    ran = []
    blocker = await started(solo.run(gate))
    async with solo.batcher(lambda items: ran.extend(items) or items, 4, 0.001) as infer:
        tasks = await call_all(infer, range(12))  # The first four are in a batch already.
        for task in tasks[::2]:
            task.cancel()
        for task in tasks[::2]:
            await cancelled(task)
        gate.open()
        assert await asyncio.gather(*tasks[1::2]) == ran == [1, 3, 5, 7, 9, 11]
        assert await infer("later") == "later"
    await blocker


@pytest.mark.parametrize("abandon", [False, True])
async def test_cancelling_half_of_a_running_batch_spares_the_rest(solo, gate, abandon):
    async with solo.batcher(gate, 4, FOREVER, abandon_on_cancel=abandon) as infer:
        tasks = await call_all(infer, range(4))
        await gate.reached()
        for task in tasks[::2]:
            task.cancel()
        await turns()
        assert [task.done() for task in tasks] == [abandon, False] * 2
        gate.open()
        assert await asyncio.gather(*tasks[1::2]) == [1, 3]
        for task in tasks[::2]:
            await cancelled(task)
        assert await asyncio.gather(*map(infer, "abcd")) == list("abcd")


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (lambda x: 1 / 0, "division"),
        (lambda x: x[:1], "1 results for a batch of 2"),
        (lambda x: None, "NoneType"),
        (lambda x: next(iter(())), "StopIteration"),
    ],
)
async def test_an_error_or_a_wrong_length_fails_that_batch_alone(runtime, bad, words):
    async with runtime.batcher(
        lambda items: bad(items) if 2 in items else items, 2, FOREVER
    ) as infer:
        results = await asyncio.gather(*map(infer, range(6)), return_exceptions=True)
    assert results[:2] + results[4:] == [0, 1, 4, 5]
    assert all(words in str(error) for error in results[2:4])


async def test_a_failing_cost_or_key_fails_only_the_items_concerned(runtime):
    async with runtime.batcher(
        same, 2, FOREVER, max_cost=9, cost=sum, sort_key=lambda x: 1 / len(str(x))
    ) as infer:
        for item, kind in (("text", TypeError), ("", ZeroDivisionError)):
            with pytest.raises(kind):
                await infer(item)
        assert await asyncio.gather(infer(1), infer(2)) == [1, 2]


async def test_max_pending_bounds_the_waiting_items(solo, gate):
    async with solo.batcher(gate, 1, max_pending=2) as infer:
        tasks = await call_all(infer, range(3))
        with pytest.raises(aiocpu.Overloaded, match="max_pending=2"):
            await infer(3)
        gate.open()
        assert await asyncio.gather(*tasks) == [0, 1, 2]
        assert await infer(4) == 4


async def test_closing_the_runtime_runs_accepted_items(runtime):
    async with runtime.batcher(same, max_wait=FOREVER) as infer:
        tasks = await call_all(infer, range(3))
        await runtime.aclose()
        assert await asyncio.gather(*tasks) == [0, 1, 2]
        with pytest.raises(aiocpu.RuntimeClosed):
            await infer(4)


async def test_a_cancelled_block_fails_its_callers_after_the_running_batch(solo, gate):
    async def serve():
        async with solo.batcher(gate, 1) as infer:
            tasks.extend(await call_all(infer, range(3)))
            await asyncio.Event().wait()

    tasks = []
    server = await started(serve())
    await gate.reached()
    await turns()
    server.cancel()
    await turns()
    assert not server.done()
    gate.open()
    await cancelled(server)
    errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert list(map(type, errors)) == [aiocpu.RuntimeClosed] * 3
    assert gate.arrived == [[0]]


async def test_many_callers_with_random_cancels_get_their_own_results(runtime):
    rng, tasks = random.Random(1), {}
    async with runtime.batcher(
        lambda items: [-i for i in items], 8, 0.001, sort_key=lambda i: i % 5
    ) as infer:
        for item in range(3000):
            tasks[item] = asyncio.create_task(infer(item))
            if rng.random() < 0.3:
                await asyncio.sleep(0)
                tasks[rng.randint(max(0, item - 9), item)].cancel()
        await asyncio.wait(tasks.values())
    assert all(task.cancelled() or task.result() == -item for item, task in tasks.items())
    assert 2000 < sum(not task.cancelled() for task in tasks.values()) < 3000


@pytest.mark.parametrize(
    ("options", "bad", "words"),
    [
        ({"sort_key": same}, None, "gave None for the item None"),
        ({"sort_key": same}, np.zeros(2), "has no order"),
        ({"sort_key": abs}, "a", "abs"),
        ({"max_cost": 99, "cost": sum}, "a", "unsupported operand"),
        ({"max_cost": 99, "cost": lambda batch: batch[-1]}, None, "return a number"),
    ],
)
async def test_a_bad_key_or_cost_fails_its_own_caller(solo, options, bad, words):
    items = [i % 7 for i in range(200)]
    async with solo.batcher(same, 8, **options) as infer:
        results = await asyncio.gather(*map(infer, [*items, bad, *items]), return_exceptions=True)
    assert words in str(results.pop(200))
    assert results == items * 2


@pytest.mark.parametrize("at", [0, 30])
@pytest.mark.parametrize(
    ("options", "odd", "logs"),
    [
        ({"sort_key": same}, "a", 1),
        ({"sort_key": same}, math.nan, 0),
        ({"max_cost": 99, "cost": lambda batch: len(sorted(batch))}, "a", 1),
    ],
)
async def test_items_that_only_clash_fail_nobody(solo, options, odd, logs, at, caplog):
    items = [*range(at), odd, *range(50)]
    async with solo.batcher(same, 8, 0.01, **options) as infer:
        assert await asyncio.gather(*map(infer, items)) == items
    assert len(caplog.records) == logs


async def test_a_large_batch_closes_exactly_at_its_cost(solo, gate):
    gate.open()
    async with solo.batcher(gate, 9999, FOREVER, max_cost=301, cost=len) as infer:
        await asyncio.gather(*map(infer, range(602)))
    assert list(map(len, gate.arrived)) == [301, 301]


@pytest.mark.parametrize("isolate", [False, True])
async def test_with_item_errors_an_exception_fails_its_own_caller(runtime, isolate):
    class Odd(Exception):
        def __init__(self, item, reason):
            super().__init__(f"{item} {reason}")

    def check(items):
        return [Odd(item, "is odd") if item % 2 else item for item in items]

    async with runtime.batcher(check, 4, FOREVER, item_errors=True, isolate=isolate) as infer:
        tasks = await call_all(infer, range(4))
        await asyncio.wait(tasks)
    assert [task.result() for task in tasks[::2]] == [0, 2]
    errors = [task.exception() for task in tasks[1::2]]
    assert [(type(e), str(e)) for e in errors] == [(Odd, "1 is odd"), (Odd, "3 is odd")]


async def test_without_item_errors_an_exception_is_a_result(runtime):
    async with runtime.batcher(same) as infer:
        assert await infer(error := OSError()) is error


async def test_one_error_for_many_callers_does_not_gather_their_frames(solo):
    async with solo.batcher(lambda items: 1 / 0, 500, FOREVER) as infer:
        errors = await asyncio.gather(*map(infer, range(500)), return_exceptions=True)
    assert len(traceback.extract_tb(errors[-1].__traceback__)) < 20


async def test_isolated_batches_keep_their_function_and_survive_bad_items_and_crashes(solo):
    calls = []

    def count(items):
        calls.append(items)
        return [(os._exit(3) if item == "crash" else os.getpid(), len(calls)) for item in items]

    async with solo.batcher(count, 2, 0.01, isolate=True) as infer:
        pid, _ = await infer(1)
        bad, good = await asyncio.gather(infer(threading.Lock()), infer(2), return_exceptions=True)
        assert ("cannot be pickled" in str(bad), good) == (True, (pid, 2))
        with pytest.raises(aiocpu.WorkerCrashed, match="count"):
            await infer("crash")
        assert (await infer(3))[1] == 1
    assert (calls, pid == os.getpid()) == ([], False)


async def test_waiting_and_refused_items_are_in_the_runtimes_stats(solo, gate):
    blocker = await started(solo.run(gate))
    async with solo.batcher(same, 4, max_pending=10) as infer:
        tasks = await call_all(infer, range(13))  # The first four are in a batch already.
        for stats in (solo.stats(), infer.stats()):
            assert (stats.pending, stats.rejected) == (10, 3)
        gate.open()
        await asyncio.gather(blocker, *tasks, return_exceptions=True)
        assert (infer.stats().batches, infer.stats().items) == (3, 10)
    assert (solo.stats().pending, solo.stats().queues["normal"].rejected) == (0, 3)


async def test_items_that_wait_too_long_are_each_counted_once(solo, gate):
    blocker = await started(solo.run(gate))
    async with solo.power(max_queue_wait=0.005), solo.batcher(same, 4) as infer:
        errors = await asyncio.gather(*map(infer, range(10)), return_exceptions=True)
        assert set(map(type, errors)) == {aiocpu.Overloaded}
        assert solo.stats().rejected == infer.stats().rejected == 10
    gate.open()
    await blocker

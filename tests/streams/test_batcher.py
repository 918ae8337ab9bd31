import asyncio
import random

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

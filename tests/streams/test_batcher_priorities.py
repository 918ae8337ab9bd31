"""Each item of a batcher has its caller's priority and deadline."""

import asyncio
import gc
import itertools
import math
import random
import threading

import pytest

import aiocpu

from ..support import cpu, same, started, turns, until

PRIORITIES = ("high", "normal", "low")


async def send(runtime, infer, priority, items, **power):
    with runtime.power(priority=priority, **power):
        tasks = [asyncio.create_task(infer(item)) for item in items]
    await turns()
    return tasks


def chunks(runtime):
    return [runtime.stats().queues[name].chunks for name in PRIORITIES]


@pytest.mark.parametrize("max_wait", ["auto", 0, 0.002])
@pytest.mark.parametrize("priority", ["high", "normal"])
async def test_an_urgent_item_starts_while_low_batches_fill_the_cores(
    runtime, gate, max_wait, priority
):
    async with runtime.batcher(gate, 4, max_wait) as infer:
        low = await send(runtime, infer, "low", range(400))
        await gate.reached(2)
        urgent = await send(runtime, infer, priority, ["urgent"])
        await gate.reached(3)
        assert gate.arrived[2] == ["urgent"]
        gate.open()
        assert await asyncio.gather(*urgent, *low) == ["urgent", *range(400)]


@pytest.mark.parametrize("options", [{}, {"sort_key": len}, {"max_wait": 0}])
async def test_with_one_allowance_the_most_urgent_go_first_and_normal_ones_ride_along(
    solo, gate, options
):
    async with solo.batcher(gate, 3, concurrency=1, **options) as infer:
        tasks = await send(solo, infer, "low", ["first"])
        await gate.reached()
        tasks += await send(solo, infer, "low", ["l1", "l2"])
        tasks += await send(solo, infer, "normal", ["n1", "n2", "n3"])
        tasks += await send(solo, infer, "high", ["h1"])
        gate.open()
        await asyncio.gather(*tasks)
    assert gate.arrived == [["first"], ["h1", "n1", "n2"], ["n3"], ["l1", "l2"]]
    assert chunks(solo) == [1, 1, 2]


async def test_low_items_ride_along_only_while_cost_says_that_they_add_little(solo, gate):
    async with solo.batcher(gate, concurrency=1, cost=sum, max_cost=math.inf) as infer:
        tasks = await send(solo, infer, "low", [0])
        await gate.reached()
        tasks += await send(solo, infer, "low", [50, 10, 10, 10])
        tasks += await send(solo, infer, "high", [100])
        gate.open()
        await asyncio.gather(*tasks)
    assert gate.arrived == [[0], [100, 10, 10], [50, 10]]


async def test_a_batch_that_only_waits_for_a_worker_makes_way(solo, gate):
    ran, blocker = [], await started(solo.run(gate))
    async with solo.batcher(lambda items: ran.append(items) or items, 2, concurrency=1) as infer:
        tasks = await send(solo, infer, "normal", ["n1", "n2", "n3"])
        tasks += await send(solo, infer, "high", ["h1", "h2"])
        gate.open()
        assert await asyncio.gather(*tasks) == ["n1", "n2", "n3", "h1", "h2"]
        assert infer.stats().batches == 3
    assert ran == [["h1", "h2"], ["n1", "n2"], ["n3"]]
    await blocker


@pytest.mark.parametrize("priority", ["normal", "low"])
async def test_urgent_callers_that_loop_starve_nobody(solo, priority):
    async with solo.batcher(same, 1, concurrency=1) as infer:
        with solo.power(priority=priority):
            other = asyncio.create_task(infer("other"))
        with solo.power(priority="high"):
            while not other.done():
                await asyncio.gather(infer(1), infer(2), infer(3))
        assert await other == "other"


async def test_an_item_runs_in_its_callers_mode(duo):
    async with duo.batcher(lambda items: [cpu()] * len(items)) as infer:
        for mode, cpus in (("low", duo.topology.little), ("high", duo.topology.big)):
            with duo.power(mode):
                assert await infer(1) in cpus
    assert chunks(duo) == [1, 0, 1]


@pytest.mark.parametrize("option", ["mode", "priority"])
async def test_a_batchers_own_option_overrides_its_callers(runtime, option):
    async with runtime.batcher(same, **{option: "low"}) as infer:
        with runtime.power("high"):
            await infer(1)
    assert chunks(runtime) == [0, 0, 1]


@pytest.mark.parametrize("concurrency", [None, 1])
async def test_a_backlog_sheds_only_its_own_priority_and_lower_ones(solo, gate, concurrency):
    async with solo.batcher(gate, 2, max_pending=3, concurrency=concurrency) as infer:
        (running,) = await send(solo, infer, "low", ["running"])
        await gate.reached()
        blocker = await started(solo.run(gate, priority="high"))
        low = await send(solo, infer, "low", range(20))
        high = await send(solo, infer, "high", range(4))
        normal = await send(solo, infer, "normal", range(1))
        gate.open()
        outcomes = await asyncio.gather(*low, *high, *normal, return_exceptions=True)
    refused = [isinstance(outcome, aiocpu.Overloaded) for outcome in outcomes]
    assert refused == [False] * 3 + [True] * 17 + [False] * 3 + [True] * 2
    assert [solo.stats().queues[name].rejected for name in PRIORITIES] == [1, 1, 17]
    await asyncio.gather(running, blocker)


@pytest.mark.parametrize("ahead", [0, 2], ids=["in a batch", "behind one"])
async def test_an_item_is_dropped_at_its_own_deadline_and_its_neighbours_run(solo, gate, ahead):
    ran, blocker = [], await started(solo.run(gate))
    async with solo.batcher(lambda items: ran.extend(items) or items, 2, 0.001) as infer:
        tasks = await send(solo, infer, "normal", range(ahead))
        with solo.power(max_queue_wait=0.02):
            hasty = asyncio.create_task(infer("hasty"))
        tasks.append(asyncio.create_task(infer("patient")))
        with pytest.raises(aiocpu.Overloaded, match=r"max_queue_wait=0\.02"):
            await hasty
        gate.open()
        assert await asyncio.gather(*tasks) == ran == [*range(ahead), "patient"]
    assert (infer.stats().rejected, solo.stats().rejected) == (1, 1)
    await blocker


async def test_a_caller_can_lift_the_blocks_deadline(solo, gate):
    blocker = await started(solo.run(gate))
    async with solo.power(max_queue_wait=0.02), solo.batcher(same) as infer:
        (patient,) = await send(solo, infer, "normal", ["patient"], max_queue_wait=math.inf)
        with pytest.raises(aiocpu.Overloaded):
            await infer("hasty")
        gate.open()
        assert await patient == "patient"
    await blocker


async def test_with_a_concurrency_of_one_each_batch_has_the_idle_cores(runtime, gate):
    def widths(items):
        return [aiocpu.current_worker().native_threads] * len(gate(items))

    async with runtime.batcher(widths, 2, concurrency=1) as infer:
        tasks = await send(runtime, infer, "normal", range(6))
        await gate.reached()
        assert (runtime.stats().running, infer.stats().pending) == (1, 4)
        gate.open()
        assert await asyncio.gather(*tasks) == [2] * 6


async def test_the_stats_have_the_name_and_the_time_spent_waiting(solo, gate):
    async with solo.batcher(gate, 2, name="ranker") as infer:
        tasks = await send(solo, infer, "normal", range(4))
        await gate.reached()
        await asyncio.sleep(0.05)
        gate.open()
        await asyncio.gather(*tasks)
        (stats,) = solo.stats().batchers
    assert stats.name == "ranker"
    assert 0.04 < stats.max_wait_seconds < stats.wait_seconds <= 4 * stats.max_wait_seconds


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"concurrency": 0}, ValueError),
        ({"concurrency": "2"}, TypeError),
        ({"max_wait": "0.01"}, TypeError),
        ({"name": 3}, TypeError),
    ],
)
async def test_a_bad_option_is_named(solo, options, kind):
    with pytest.raises(kind, match=next(iter(options))):
        solo.batcher(same, **options)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("max_wait", ["auto", 0.001])
@pytest.mark.parametrize("concurrency", [None, 1, 2])
async def test_any_mix_gets_its_own_answers_and_a_refused_item_never_runs(
    runtime, seed, max_wait, concurrency
):
    rng, numbers, ran, refused = random.Random(seed), itertools.count(), [], []
    places = threading.Semaphore(concurrency or 6)

    def negate(items):
        assert places.acquire(blocking=False) and len(items) <= 5
        ran.extend(items)
        threading.Event().wait(0.0005)
        places.release()
        return [-item for item in items]

    async def caller():
        for _ in range(12):
            item, limit = next(numbers), rng.choice([None, None, 0.0, 0.002])
            try:
                with runtime.power(priority=rng.choice(PRIORITIES), max_queue_wait=limit):
                    async with asyncio.timeout(rng.choice([None, None, 0, 0.001])):
                        assert await infer(item) == -item
            except aiocpu.Overloaded:
                refused.append(item)
            except TimeoutError:
                pass

    async with runtime.batcher(negate, 5, max_wait, concurrency=concurrency) as infer:
        await asyncio.gather(*(caller() for _ in range(20)))
    await until(lambda: not runtime.stats().running)
    assert len(set(ran)) == len(ran) == infer.stats().items > 0
    assert not set(ran) & set(refused)
    assert infer.stats().pending == runtime.stats().pending == 0


async def test_an_owed_batch_does_not_hold_urgent_items_behind_other_low_work(solo, gate):
    blocker = await started(solo.run(gate, priority="low"))
    async with solo.batcher(same, 1, concurrency=1) as infer:
        (low,) = await send(solo, infer, "low", ["low"])
        with solo.power(priority="high"):
            while not low.done():
                await asyncio.gather(infer(1), infer(2))
        assert not blocker.done()
    gate.open()
    await blocker


async def test_gathering_without_a_limit_does_not_use_up_a_deadline(solo):
    async with solo.batcher(same, 2, None) as infer:
        (first,) = await send(solo, infer, "normal", [1], max_queue_wait=0.2)
        await asyncio.sleep(0.25)
        assert not first.done()
        assert (await infer(2), await first) == (2, 1)


async def test_waiting_items_follow_a_reconfiguration(pair, gate):
    async with (
        aiocpu.Runtime(threads=1, topology=pair) as runtime,
        runtime.batcher(gate, 1) as infer,
    ):
        tasks = await send(runtime, infer, "normal", range(3))
        await runtime.reconfigure(threads=2)
        tasks += await send(runtime, infer, "normal", [3])
        await gate.reached(2)
        gate.open()
        await asyncio.gather(*tasks)


async def test_an_abandoned_items_task_may_be_gone_when_its_batch_ends(solo, gate, caplog):
    async with solo.batcher(gate, abandon_on_cancel=True) as infer:
        task = await started(infer(1))
        await gate.reached()
        task.cancel()
        await asyncio.wait([task])
        del task
        await turns()
        gc.collect()
        gate.open()
    assert not caplog.records


@pytest.mark.parametrize(("own", "expected"), [(None, 1), (2, 2)])
async def test_an_item_has_its_callers_cores_unless_the_batcher_says(runtime, own, expected):
    def width(items):
        return [aiocpu.current_worker().native_threads]

    async with runtime.batcher(width, native_threads=own) as infer:
        with runtime.power(native_threads=1):
            assert await infer(1) == expected

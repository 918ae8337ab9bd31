import asyncio
import threading

import pytest

import aiocpu

from ..support import (
    Gate,
    cancelled,
    needs_pins,
    os_priority,
    own_threads,
    same,
    started,
    until,
)


def lane():
    return "low" if threading.current_thread().name.endswith("low") else "main"


async def priority_of(runtime, **options):
    before = runtime.stats().queues
    await runtime.run(int, **options)
    (used,) = [name for name, queue in runtime.stats().queues.items() if queue != before[name]]
    return used


async def test_priority_is_explicit_else_implied_else_inherited(runtime):
    assert await priority_of(runtime) == "normal"
    for mode, implied in (
        ("high", "high"),
        ("rand_high", "high"),
        ("low", "low"),
        ("rand_low", "low"),
    ):
        assert await priority_of(runtime, mode=mode) == implied
        async with runtime.power(mode):
            assert await priority_of(runtime, mode="full") == implied
            assert await priority_of(runtime, mode=mode, priority="normal") == "normal"


async def test_the_constructors_mode_implies_no_priority(mixed):
    async with aiocpu.Runtime("low", topology=mixed) as runtime:
        assert await priority_of(runtime) == "normal"


async def test_higher_goes_first_and_equals_keep_their_order(solo, gate):
    order = []
    tasks = [await started(solo.run(gate))]
    for name in ("normal 1", "high 1", "normal 2", "high 2"):
        tasks.append(await started(solo.run(order.append, name, priority=name.split()[0])))
    gate.open()
    await asyncio.gather(*tasks)
    assert order == ["high 1", "high 2", "normal 1", "normal 2"]


async def test_equal_jobs_take_turns_at_chunk_boundaries(solo, gate):
    order = []
    tasks = [await started(solo.run(gate))]
    for name, mode in zip("abc", ("full", "no_bind", "full"), strict=True):
        tasks.append(
            await started(solo.parallel_map(order.append, name * 3, chunk_size=1, mode=mode))
        )
    gate.open()
    await asyncio.gather(*tasks)
    assert "".join(order) == "abcabcabc"


async def test_high_work_gets_in_when_a_long_chunks_items_turn_slow(solo):
    high_ran, slow_items = threading.Event(), []

    def work(i):
        if i >= 50_000 and not high_ran.wait(0.002):
            slow_items.append(i)

    task = await started(solo.parallel_map(work, range(1_000_000)))
    await until(lambda: slow_items)
    await solo.run(high_ran.set, priority="high")
    task.cancel()
    await cancelled(task)
    assert len(slow_items) < 1000  # The chunk that was running held several thousand.


@pytest.mark.parametrize("priority", ["normal", "low"])
async def test_a_flood_of_high_work_starves_nothing(solo, priority):
    flood = await started(
        solo.parallel_map(lambda _: threading.Event().wait(0.001), range(10**6), priority="high")
    )
    assert await solo.parallel_map(same, range(3), priority=priority) == [0, 1, 2]
    flood.cancel()
    await cancelled(flood)


async def test_a_running_low_chunk_never_makes_higher_work_wait(runtime, gate):
    assert not any(name.endswith("low") for name in own_threads())
    bulk = await started(runtime.parallel_map(gate, range(10), mode="low"))
    await gate.reached(2)
    assert (
        await runtime.broadcast(lane, mode="high") == await runtime.broadcast(lane) == ["main"] * 2
    )
    gate.open()
    await bulk
    assert await runtime.broadcast(lane, mode="low") == ["low"] * 2


@needs_pins
async def test_only_low_lanes_give_way(runtime):
    own = os_priority()
    assert max(await runtime.broadcast(os_priority, priority="low")) < max(own, -18)
    assert await runtime.broadcast(os_priority) == [own, own] == [os_priority()] * 2


async def test_each_lane_has_its_own_scratch_space(solo):
    def address():
        return aiocpu.current_worker().scratch(8, "u1").ctypes.data

    assert await solo.run(address) == await solo.run(address, priority="high")
    assert await solo.run(address) != await solo.run(address, priority="low")


async def test_low_work_runs_while_the_main_lanes_are_busy(solo):
    gate = Gate()
    blocker = await started(solo.run(gate))
    await solo.run(gate.open, priority="low")
    await blocker
    assert gate.passed == [None]

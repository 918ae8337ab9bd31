"""Who gets which cores, and when, once some work takes several."""

import itertools

import pytest

from ..support import interrupted_at
from .simulation import World, machine


def keep_calling(world, routes, seconds, until, cost=0.003):
    """One caller per route calls again as soon as it is answered. They end out of step."""
    calls = [world.call(cost * (1 + i / 7), route) for i, route in enumerate(routes)]
    end = world.now + seconds
    while world.now < end and not until():
        world.step()
        world.check()
        for i, caller in enumerate(calls):
            if caller.is_done:
                world.callers.remove(caller)
                calls[i] = world.call(caller.cost, routes[i])
        world.check()


@pytest.mark.parametrize("quota", [None, 2, 3])
@pytest.mark.parametrize("callers", [2, 3, 9])
@pytest.mark.parametrize(
    ("stream", "lone"),
    [
        (("normal", None, None, 1), ("normal", None, None, 4)),
        (("normal", None, None, 4), ("normal", None, None, 1)),
        (("normal", None, None, 2), ("normal", None, None, 3)),
        (("high", None, None, 1), ("normal", None, None, 4)),
        (("high", None, None, 3), ("normal", None, None, 1)),
        (("high", None, None, 3), ("normal", None, None, 4)),
        (("normal", "low", None, 1), ("normal", "high", None, 2)),
        (("high", "low", None, 1), ("normal", "high", None, 2)),
        (("low", None, None, 1), ("low", None, None, 4)),
    ],
)
def test_neither_wide_nor_narrow_work_starves(stream, lone, callers, quota):
    world = World(machine(2, 2, quota))
    late = []

    def has_been_served():
        if world.now > 0.02 and not late:
            late.append(world.call(route=world.route(*lone)))
        return late and late[0].is_done

    keep_calling(world, [world.route(*stream)] * callers, 0.2, has_been_served)
    assert late[0].is_done


def test_high_work_does_not_wait_behind_a_wide_call_that_waits_for_normal_work():
    world = World(machine(2))
    world.call(10.0)
    wide = world.call(route=world.route(native_threads=2))
    keep_calling(world, [world.route("high")], 1, lambda: False)
    assert not wide.is_done
    assert world.now < 1.01
    assert world.scheduler.census().levels["high"].max_wait_seconds == 0


def test_a_waiting_wide_call_leaves_other_cores_alone_and_frees_its_own_when_cancelled():
    world = World(machine(2, 2))
    world.call(10.0, world.route(mode="high"))
    wide = world.call(route=world.route(mode="high", native_threads=2))
    behind, elsewhere = (world.call(route=world.route(mode=mode)) for mode in ("high", "low"))
    assert (behind.job.running, elsewhere.job.running) == (0, 1)
    world.cancel(wide)
    assert behind.job.running


def test_a_wide_map_runs_as_many_items_at_once_as_fit():
    world = World(machine(7))
    caller = world.map(100, route=world.route(native_threads=3))
    world.run(0.01)
    assert (world.scheduler.census().running, len(world.busy())) == (2, 6)
    world.run()
    assert {len(grant) for grant in caller.grants} == {3}


def test_a_wide_map_and_a_narrow_one_both_get_time():
    world = World(machine(4))
    wide = world.map(10**9, 0.002, world.route(native_threads=4))
    narrow = world.map(10**9, 0.002)
    world.run(3)
    shares = [wide.seconds / world.now, narrow.seconds / 4 / world.now]
    assert min(shares) > 0.3
    assert sum(shares) > 0.9


def test_cores_that_have_gone_do_not_keep_work_from_a_new_one():
    world = World(machine(5))
    world.configure(machine(5), cpus=(0, 1, 2, 3))
    world.call(1.0, world.route(native_threads=4))
    world.configure(machine(5), cpus=(4,))
    assert world.call().job.running


def test_a_waiting_call_is_cut_to_the_cores_that_are_left():
    world = World(machine(4))
    world.call(1.0)
    wide = world.call(route=world.route(native_threads=4))
    world.configure(machine(4), cpus=(2, 3))
    world.run()
    assert wide.grants == [[2, 3]]


@pytest.mark.parametrize(
    ("quota", "threads", "grants"),
    [(None, None, [4, 1]), (None, 2, [2, 2]), (3, None, [3, 1]), (3, 2, [2, 1])],
)
def test_auto_takes_what_is_idle_and_later_calls_do_not_wait_for_it(quota, threads, grants):
    world = World(machine(4, quota=quota))
    world.configure(machine(4, quota=quota), pin="core")
    calls = []
    for _ in grants:
        calls.append(world.call(1.0, world.route(threads=threads, native_threads="auto")))
        assert calls[-1].job.running
        world.run(until=lambda: calls[-1].grants)
    assert [len(caller.grants[0]) for caller in calls] == grants
    assert world.now == 0
    if threads:
        assert set(calls[0].grants[0]).isdisjoint(calls[1].grants[0])


def test_auto_takes_one_core_while_others_wait():
    world = World(machine(4))
    calls = [world.call(route=world.route(native_threads="auto")) for _ in range(12)]
    world.run()
    assert {len(caller.grants[0]) for caller in calls[:8]} == {1}


def test_the_items_of_a_short_auto_map_share_the_cores_evenly():
    world = World(machine(6))
    caller = world.map(2, route=world.route(native_threads="auto"))
    world.run()
    assert sorted(map(len, caller.grants)) == [3, 3]


def test_low_auto_work_leaves_out_the_cores_of_other_work():
    world = World(machine(4))
    world.call(1.0, world.route(native_threads=3))
    low = world.call(route=world.route("low", native_threads="auto"))
    world.run()
    assert set(low.grants[0]).isdisjoint({1, 2})


def test_wide_work_on_other_cores_does_not_use_up_a_normal_calls_turn():
    world = World(machine(2, 2))
    world.map(10**9, 0.001, world.route("high", "high"), chunk_size=1)
    world.map(10**9, 0.001, world.route("normal", "low", native_threads=2), chunk_size=1)
    normal = world.call(route=world.route("normal", "high"))
    world.run(1, until=lambda: normal.is_done)
    assert world.now < 0.03


@pytest.mark.parametrize("kind", ["call", "map"])
def test_an_interrupt_loses_no_job_that_was_waiting_behind_a_wide_one(kind):
    for point in itertools.count():
        world = World(machine(2))
        world.call()
        wide = world.call(route=world.route(native_threads=2))
        behind = world.call() if kind == "call" else world.map(3)
        with interrupted_at(point) as interrupt:
            world.cancel(wide)
        world.cancel(wide)
        world.run()
        world.check_outcomes()
        assert len(behind.ran) == behind.total or "interrupted" in str(behind.job.error)
        if not interrupt.happened:
            break


def test_a_new_call_prefers_a_core_that_is_not_on_loan():
    world = World(machine(3))
    first = world.call()
    borrower = world.call(1.0, world.route(threads=2, native_threads="auto"))
    while not first.is_done:
        world.holders[world.route().permits[0]].step()
    world.run(until=lambda: borrower.grants)
    assert borrower.grants == [[0, 1]]
    assert world.call().job is world.route().permits[2].slot

"""The rule for extra threads, the deadlock breaker and the monitor's pace, on a fake clock."""

import gc
import math

import pytest

from aiocpu import Overloaded

from .simulation import World, machine

AFTER = 0.01
LONG = 1000.0


def run(world, seconds=None, until=lambda: False):
    """Return the most relief chunks that ran at once."""
    most = 0

    def look():
        nonlocal most
        world.check()
        most = max(most, len(world.relieved()))
        return until()

    world.run(seconds, look)
    return most


def busy_world(cores=2, spill_after=AFTER, load=1.0, **options):
    world = World(machine(cores), spill_after=spill_after, **options)
    for _ in range(cores):
        world.call(LONG, load=load)
    run(world, until=lambda: all(caller.ran for caller in world.callers))
    return world


def waited(caller):
    return caller.started_at - caller.submitted_at


@pytest.mark.parametrize(("priority", "wait"), [("high", 0), ("normal", AFTER)])
def test_a_call_behind_long_ones_waits_no_longer_than_spill_after(priority, wait):
    world = busy_world()
    call = world.call(route=world.route(priority))
    run(world, until=lambda: call.is_done)
    assert waited(call) == pytest.approx(wait, abs=1e-9)


def test_later_calls_do_not_wait_again():
    world, waits = busy_world(), []
    for _ in range(3):
        call = world.call()
        run(world, until=lambda: call.is_done)
        waits.append(waited(call))
    assert waits == pytest.approx([AFTER, 0, 0], abs=1e-9)


@pytest.mark.parametrize("cores", [1, 2, 8])
@pytest.mark.parametrize(("priority", "most"), [("high", 4), ("normal", 4), ("low", 0)])
def test_computing_work_gets_as_many_threads_as_asyncio_has_unless_it_is_low(cores, priority, most):
    world = World(machine(cores), spill_after=0)
    for _ in range(10 * cores + 10):
        world.call(0.15, world.route(priority))
    assert run(world) == most
    world.check_outcomes()


def test_the_first_calls_have_their_threads_at_once():
    world = World(machine(2), spill_after=0)
    calls = [world.call(0.02, load=0) for _ in range(6)]
    run(world)
    assert list(map(waited, calls)) == [0] * 6


def flood(world, seconds):
    """Eight callers of tiny calls. Return the most relief chunks that ran at once."""
    calls, most, end = [world.call(5e-6) for _ in range(8)], 0, world.now + seconds
    while world.now < end:
        most = max(most, run(world, until=lambda: calls[0].is_done))
        world.callers.remove(calls.pop(0))
        calls.append(world.call(5e-6))
    return most


def test_tiny_calls_need_no_threads_and_slow_ones_after_them_soon_get_some():
    world = World(machine(2), spill_after=0)
    flood(world, 0.002)
    run(world)
    assert flood(world, 0.005) == 0
    assert world.route().line, "the looks have moved the line into the queue"
    calls = [world.call(LONG) for _ in range(6)]
    run(world, until=lambda: all(call.ran for call in calls))
    assert max(map(waited, calls)) <= 0.0201


def test_tiny_calls_need_no_threads_where_threads_are_slow_to_wake():
    world = World(machine(2), spill_after=0)
    world.waking_seconds = 200e-6
    flood(world, 0.05)
    assert flood(world, 0.05) == 0


@pytest.mark.parametrize(
    ("priority", "load", "count", "most"),
    [
        ("normal", 0, 16, 14),
        ("normal", 0, 60, 40),
        ("low", 0, 16, 14),
        ("normal", 0.1, 16, 4),  # It may be waiting for a subprocess.
        ("low", 0.1, 16, 0),
    ],
)
def test_each_chunk_that_surely_sleeps_earns_a_thread_up_to_a_bound(priority, load, count, most):
    world = World(machine(2), spill_after=0)
    for _ in range(count):
        world.call(0.5, world.route(priority), load=load)
    assert run(world) == most
    world.check_outcomes()


def test_a_steady_flow_of_sleepers_keeps_the_threads_that_it_has_earned():
    world = World(machine(2), spill_after=0)
    for number in range(900):
        world.call(0.015 + number % 7 * 0.001, load=0)
    world.run(0.2)
    counts = []
    world.run(0.1, lambda: counts.append(len(world.relieved())))
    assert min(counts) >= 35


def test_a_job_may_outlive_the_one_that_submitted_it():
    world = World(machine(2), spill_after=0)
    gone = world.call()
    run(world)
    world.submit(submitted_by(world, gone, cost=LONG))
    world.callers.remove(gone)
    del gone
    outer = world.call(LONG, load=0)
    run(world, 0.1)
    gc.collect()
    inner = [world.submit(submitted_by(world, outer)) for _ in range(20)]
    run(world, 0.1)
    assert all(each.is_done for each in inner)


def test_sleepers_earn_nothing_while_the_cores_are_full():
    world = World(machine(2), spill_after=0)
    world.other_load = 2
    for _ in range(16):
        world.call(2.0, load=0)
    assert run(world) == 4


def test_the_threads_that_sleepers_earned_lapse_with_them():
    world = World(machine(2), spill_after=0)
    calls = [world.call(0.5, load=0) for _ in range(30)]
    run(world, until=lambda: all(call.is_done for call in calls))
    for _ in range(30):
        world.call(0.1)
    assert run(world) <= 4 + 2


def test_high_work_gets_one_for_each_core_however_many_threads_lesser_work_has():
    world = busy_world(4, spill_after=0)
    for _ in range(9):
        world.call(LONG)
    assert run(world, 0.1) == 4
    calls = [world.call(0.002, world.route("high")) for _ in range(9)]
    assert run(world, until=lambda: all(call.is_done for call in calls)) == 4 + 4


def test_a_queue_that_moves_gets_no_threads_while_urgent_work_is_about():
    world = World(machine(2), spill_after=0)
    for _ in range(80):
        world.call(0.05)
    assert run(world, 0.06) == 4
    world.call(route=world.route("high"))
    run(world, 0.1)
    assert run(world, 0.5) == 0
    assert run(world, 0.7) == 4


def submitted_by(world, outer, **options):
    return outer.job.context.copy().run(world.new_call, **options)


def test_what_a_sleeping_call_has_submitted_does_not_wait_for_the_cap():
    world = World(machine(2), spill_after=0)
    outers = [world.call(load=0, waits_for=world.new_call()) for _ in range(100)]

    def submit_inner_calls():
        for outer in outers:
            if outer.ran and outer.waits_for.submitted_at is None and len(outers[41].ran):
                outer.waits_for = world.submit(submitted_by(world, outer))

    run(world, 0.9, until=submit_inner_calls)
    assert all(outer.is_done for outer in outers)
    assert not world.deadlocks


@pytest.mark.parametrize(("load", "extra"), [(0, 6), (1, 0)])
def test_it_has_as_many_threads_as_a_loop_of_its_own_would_and_only_while_it_sleeps(load, extra):
    world = World(machine(2), spill_after=0)
    outer, *_ = [world.call(LONG, load=each) for each in (load, 1, 1, 1, 1, 1)]
    run(world, until=lambda: outer.ran)
    for _ in range(20):
        world.submit(submitted_by(world, outer, cost=0.1))
    assert run(world, 2) == 4 + extra


@pytest.mark.parametrize("priority", ["high", "normal", "low"])
@pytest.mark.parametrize("consumers", [1, 3])
def test_a_plain_runtime_ends_a_deadlock_with_one_thread_a_second(priority, consumers):
    world = World(machine())
    producer = world.new_call(route=world.route(priority))
    for _ in range(consumers):
        world.call(route=world.route(priority), load=0, waits_for=producer)
    world.submit(producer)
    assert run(world, 10) == consumers
    world.check_outcomes()
    assert consumers <= waited(producer) <= consumers * 1.3


def test_the_cap_is_no_deadlock_either():
    world = World(machine(2), spill_after=0)
    producer = world.new_call()
    for _ in range(43):
        world.call(load=0, waits_for=producer)
    world.submit(producer)
    assert run(world, 10) == 42
    world.check_outcomes()


def test_the_thread_that_ended_a_deadlock_goes_on_with_the_queue():
    world = busy_world(spill_after=None, load=0)
    calls = [world.call(0.05) for _ in range(20)]
    assert run(world, 5) == 1
    assert waited(calls[-1]) - waited(calls[0]) == pytest.approx(19 * 0.05)


@pytest.mark.parametrize("why", ["forbidden", "one computes", "a library computes", "they end"])
def test_what_is_no_deadlock_gets_no_thread(why):
    world = World(machine(2), spill_after=math.inf if why == "forbidden" else None)
    world.other_load = why == "a library computes"
    world.call(LONG, load=why == "one computes")
    for _ in range(12):
        world.call(0.9 if why == "they end" else LONG, load=0)
    world.check()
    world.call(route=world.route("high"))
    assert (run(world, 5), world.deadlocks) == (0, 0)


@pytest.mark.parametrize("spill_after", [None, math.inf])
@pytest.mark.parametrize(("load", "is_done"), [(0, True), (1, False)])
def test_a_stream_that_has_begun_passes_chunks_that_sleep(spill_after, load, is_done):
    world = World(machine(), spill_after=spill_after)
    stream = world.submit(world.new_stream(20))
    run(world, until=lambda: stream.ran)
    world.call(LONG, load=load)
    run(world, 0.1)
    assert stream.is_done == is_done


@pytest.mark.parametrize("count", [1, 100])
def test_looks_grow_rare_while_nothing_changes_and_come_soon_when_something_does(count):
    world = World(machine(2), spill_after=0)
    for _ in range(count):
        world.call(LONG, load=0.1 if count == 1 else 1)
    world.run(1)
    before = world.looks
    world.run(10)
    assert world.looks - before <= 41
    world.call()
    world.check()
    assert world._next_look <= world.now + 0.01


def test_relief_goes_to_the_core_whose_chunk_is_blocked():
    world = World(machine(3), spill_after=AFTER)
    _, blocked, _ = (world.call(LONG, load=load) for load in (1, 0, 1))
    run(world, 0.05)
    call = world.call()
    run(world, until=lambda: call.is_done)
    assert call.grants == blocked.grants


@pytest.mark.parametrize("cpu", [0, 1, 2])
def test_high_work_on_full_cores_goes_to_its_callers(cpu):
    world = busy_world(3)
    world.callers_cpu = cpu
    call = world.call(route=world.route("high"))
    run(world, until=lambda: call.is_done)
    assert call.grants == [[cpu]]


def test_narrow_calls_behind_a_wide_one_that_waits_for_relief_are_bounded():
    world = busy_world(max_pending=2)
    for _ in range(2):
        world.call(LONG, world.route("high", native_threads=2))
    world.call(route=world.route("high"))
    with pytest.raises(Overloaded):
        world.call(route=world.route("high"))


def test_calls_whose_threads_cannot_start_keep_their_place_and_their_limits():
    world = busy_world(max_pending=2)
    world.failing_hires = 1000
    calls = [world.call(route=world.route("high", wait=0.3)) for _ in range(2)]
    run(world, 0.25)
    with pytest.raises(Overloaded):
        world.call(route=world.route("high"))
    run(world, 0.1)
    assert [type(call.job.error) for call in calls] == [Overloaded] * 2


def test_an_idle_runtime_is_not_looked_at():
    world = World(machine(2), spill_after=AFTER)
    for _ in range(9):
        world.call(0.05, load=0)
    run(world)
    for _ in range(2):
        world._look()
    assert world._next_look == math.inf


@pytest.mark.parametrize(("limit", "runs"), [(0.049, False), (0.051, True)])
def test_a_deadline_is_exact_although_patrols_are_not(limit, runs):
    world = World(machine())
    world.call(0.05)
    call = world.call(route=world.route(wait=limit))
    run(world)
    assert (bool(call.ran), isinstance(call.job.error, Overloaded)) == (runs, not runs)

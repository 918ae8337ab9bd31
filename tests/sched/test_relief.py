"""How many relief chunks there are, and when; and when waiting work is refused."""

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


def busy_world(cores=2, **options):
    world = World(machine(cores), spill_after=AFTER, **options)
    for _ in range(cores):
        world.call(LONG)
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
@pytest.mark.parametrize("cost", [0.001, 0.025])
def test_saturation_gets_at_most_one_relief_chunk(cores, cost):
    world = World(machine(cores), spill_after=AFTER)
    for _ in range(20 * cores):
        world.call(cost)
    assert run(world) <= 1
    world.check_outcomes()


def test_steady_saturation_is_reviewed_rarely_but_a_new_queue_at_once():
    world = World(machine(2), spill_after=AFTER)
    for _ in range(100):
        world.call(0.025)
    run(world, 0.5)
    assert world.reviews < 20
    low = [world.call(LONG, world.route("low")) for _ in range(3)][-1]
    run(world, until=lambda: low.ran)
    assert waited(low) == pytest.approx(AFTER)


def test_three_more_busy_chunks_each_take_ten_times_the_wait():
    world = busy_world()
    calls = [world.call(LONG) for _ in range(5)]
    world.run(60)
    starts = [call.started_at for call in calls if call.ran]
    assert starts == pytest.approx([0.01, 0.11, 0.21, 0.31], abs=0.045)


@pytest.mark.parametrize(("load", "count", "most"), [(0, 16, 14), (0, 60, 40), (0.1, 16, 4)])
def test_chunks_that_sleep_get_more_up_to_a_bound(load, count, most):
    world = World(machine(2), spill_after=AFTER)
    for _ in range(count):
        world.call(0.2, load=load)
    assert run(world) == most
    world.check_outcomes()


def test_chunks_that_were_seen_to_nap_keep_their_threads_on_full_cores():
    world = World(machine(2), spill_after=AFTER)
    calls = [world.call(0.01, load=0.5) for _ in range(200)]
    run(world, 0.05)
    for call in calls:
        call.load = 1.0
    run(world, 0.1)
    assert len(world.relieved()) == 4


def test_high_work_gets_one_for_each_core_that_lesser_work_has():
    world = busy_world(4)
    calls = [world.call(0.002, world.route("high")) for _ in range(9)]
    assert run(world, until=lambda: all(call.is_done for call in calls)) == 4


def test_relief_goes_to_the_core_whose_chunk_is_blocked():
    world = World(machine(3), spill_after=AFTER)
    _, blocked, _ = (world.call(LONG, load=load) for load in (1, 0, 1))
    call = world.call()
    run(world, until=lambda: call.is_done)
    assert call.grants == blocked.grants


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


def test_an_idle_runtime_is_not_reviewed():
    world = World(machine(2), spill_after=AFTER)
    for _ in range(9):
        world.call(0.05, load=0)
    run(world)
    assert world.scheduler.review({}) is None


@pytest.mark.parametrize(("limit", "runs"), [(0.049, False), (0.051, True)])
def test_a_deadline_is_exact_although_patrols_are_not(limit, runs):
    world = World(machine())
    world.call(0.05)
    call = world.call(route=world.route(wait=limit))
    run(world)
    assert (bool(call.ran), isinstance(call.job.error, Overloaded)) == (runs, not runs)

"""Fork jobs and slow cores, on the simulated clock."""

import itertools

import pytest

import aiocpu

from .simulation import Chain, World, machine


def holders_of(world, caller):
    return [h for p, h in world.holders.items() if p.slot is not None and p.slot.job is caller.job]


def seconds_for(world, caller):
    began = world.now
    world.run(until=lambda: caller.is_done)
    assert len(caller.ran) == caller.total
    return world.now - began


@pytest.mark.parametrize("priority", ["high", "normal", "low"])
def test_a_job_that_one_worker_ends_at_once_wakes_few(priority):
    world = World(machine(64))
    caller = world.fork(256, cost=1e-7, route=world.route(priority))
    first = holders_of(world, caller)[0]
    while not caller.is_done:
        first.step()
    world.run()
    world.check_outcomes()
    assert world.wakes <= 4
    assert sum(p.chunks for p in world.scheduler.census().permits.values()) == world.wakes


@pytest.mark.parametrize("counts", [(64,), (1, 64), (64, 1, 64)])
def test_a_job_that_lasts_gets_every_worker(counts):
    world = World(machine(64))
    assert seconds_for(world, world.fork(*counts, cost=1e-4)) == pytest.approx(1e-4 * len(counts))


def test_pieces_make_no_trip_through_the_scheduler():
    world = World(machine(2))
    seconds_for(world, world.fork(100, cost=1e-5))
    assert sum(p.chunks for p in world.scheduler.census().permits.values()) == 2


@pytest.mark.parametrize("max_pending", [None, 0])
def test_a_late_worker_holds_nobody_up(max_pending):
    world = World(machine(2), max_pending)
    caller = world.fork(4, 4, cost=1e-4)
    prompt, late = holders_of(world, caller)
    while not caller.is_done:
        prompt.step()
    assert (late.permit.slot.job, world.scheduler.census().running) == (caller.job, 0)
    world.call(), world.call()  # Its permit is about to be free, so neither is refused.
    world.run()
    world.check()
    world.check_outcomes()


def test_normal_calls_do_not_take_the_cores_that_a_high_job_has_yet_to_recruit():
    world = World(machine(8))
    high = world.fork(8, cost=0.01, route=world.route("high"))
    for _ in range(8):
        world.call(5.0)
    assert seconds_for(world, high) == pytest.approx(0.01)


def test_a_high_job_gets_each_core_that_comes_free():
    world = World(machine(8))
    for number in range(16):
        world.call(1.0 + number * 1e-6)
    high = world.fork(8, cost=0.01, route=world.route("high"))
    assert all(slot.entry is not None for slot in high.job.slots)
    assert seconds_for(world, high) == pytest.approx(1.01, abs=1e-4)


@pytest.mark.parametrize(("priority", "wait"), [("high", 1e-4), ("normal", 0.002)])
def test_other_work_gets_in_between_pieces(priority, wait):
    world = World(machine())
    world.fork(1000, cost=1e-4)
    world.run(1e-4)
    call = world.call(0.0, world.route(priority))
    assert 0 < seconds_for(world, call) <= wait * 1.001


def test_the_next_chain_takes_over_workers_that_stand_by():
    world = World(machine(4))
    first = world.fork(4, kind=Chain)
    world.run(until=lambda: len(first.ended) == 4)
    world.collect(first)
    wakes, second = world.wakes, world.fork(4, kind=Chain)
    assert (first.is_done, len(holders_of(world, second)), world.wakes) == (True, 4, wakes)
    world.run()
    world.check()
    world.check_outcomes()


def test_a_worker_that_stands_by_for_another_route_is_not_taken_over():
    world = World(machine(2))
    first = world.fork(2, kind=Chain)
    world.run(until=lambda: len(first.ended) == 2)
    world.collect(first)
    assert not holders_of(world, world.fork(2, kind=Chain, route=world.route(mode="no_bind")))
    world.run()
    world.check_outcomes()


def test_an_auto_call_borrows_the_core_of_a_late_worker():
    world = World(machine(2))
    caller = world.fork(2, cost=1e-4)
    prompt, _ = holders_of(world, caller)
    while not caller.is_done:
        prompt.step()
    call = world.call(route=world.route(native_threads="auto"))
    while not call.grants:
        prompt.step()
    assert call.grants == [[0, 1]]


def start(world, kind, count, mode):
    route = world.route(mode=mode)
    if kind == "fork":
        return world.fork(count, cost=0.01, route=route)
    if kind == "phases":
        return world.fork(count, count, cost=0.01, route=route)
    size = 3 if kind == "chunks" else None
    return world.map(count * (size or 1), 0.01, route, chunk_size=size)


@pytest.mark.parametrize("kind", ["fork", "phases", "map", "chunks"])
@pytest.mark.parametrize("slowness", [1.1, 1.9, 2.5, 4])
def test_slow_cores_never_make_a_job_slower(kind, slowness):
    for (big, little), count in itertools.product(
        [(1, 3), (2, 2), (4, 1), (4, 4)], [1, 2, 3, 4, 5, 7, 8, 10, 13, 16, 23, 32]
    ):
        worlds = [World(machine(big, little, slowness=slowness)) for _ in range(2)]
        full, high = (
            seconds_for(world, start(world, kind, count, mode))
            for world, mode in zip(worlds, ("full", "high"), strict=True)
        )
        assert full <= high * 1.001, (big, little, count)


@pytest.mark.parametrize("kind", ["fork", "map"])
@pytest.mark.parametrize(
    ("slowness", "count", "turns"), [(1.1, 8, 1.1), (1.1, 16, 2.2), (4, 20, 4), (4, 100, 21)]
)
def test_slow_cores_still_help_where_they_can(kind, slowness, count, turns):
    world = World(machine(4, 4, slowness=slowness))
    assert seconds_for(world, start(world, kind, count, "full")) <= 0.01 * turns * 1.001


@pytest.mark.parametrize("kind", ["fork", "map"])
def test_a_slow_core_works_while_the_fast_ones_are_taken(kind):
    world = World(machine(1, 1, slowness=4))
    world.call(9.0)
    assert seconds_for(world, start(world, kind, 2, "full")) == pytest.approx(0.08)


@pytest.mark.parametrize("kind", ["fork", "map"])
def test_a_held_back_piece_goes_to_a_fast_core_that_comes_free(kind):
    world = World(machine(2, 2, slowness=4))
    world.call(0.001)
    assert seconds_for(world, start(world, kind, 2, "full")) == pytest.approx(0.011)


@pytest.mark.parametrize("kind", ["fork", "map"])
def test_a_slow_core_takes_over_from_a_fast_one_that_is_called_away(kind):
    world = World(machine(1, 1, slowness=4))
    caller = start(world, kind, 2, "full")
    world.step()
    world.call(9.0, world.route("high", aiocpu.PowerMode.HIGH))
    assert seconds_for(world, caller) == pytest.approx(0.05)


@pytest.mark.parametrize(("computes", "cpus"), [(True, [[0]]), (False, [[0], [1]])])
def test_slow_cores_join_a_job_only_if_it_is_blocked(computes, cpus):
    world = World(machine(1, 1, slowness=4))
    caller = world.fork(2, cost=5.0)
    caller.load = computes
    world.run(3)
    assert caller.grants == cpus


def test_a_running_chunk_hears_of_waiting_work_whatever_came_before():
    world = World(machine(2))
    world.fork(2), world.call(), world.call(), world.call()
    world.run()
    world.call(9.0)
    chain = world.fork(100, kind=Chain)
    assert [slot.allowance for slot in chain.job.slots[:1]] == [0.002]


def test_a_job_that_was_held_back_stops_counting_against_max_pending():
    world = World(machine(1, 1, slowness=4), max_pending=1)
    first = world.fork(1, cost=1e-5, kind=Chain)
    world.run(until=lambda: first.ended)
    world.collect(first)
    (fast,), (slow,) = holders_of(world, first), holders_of(world, world.call())
    second = world.fork(1)
    while slow.permit.slot is not None:
        slow.step()
    assert (second.job.running, fast.permit.slot.job) == (0, first.job)
    world.run()
    world.call(), world.call(), world.call()
    world.run()
    world.check_outcomes()

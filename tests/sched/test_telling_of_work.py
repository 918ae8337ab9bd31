"""`tell_of_work`, on the simulated clock."""

import pytest

from .simulation import World, machine

WAYS = {
    "call": lambda world: world.call(),
    "low call": lambda world: world.call(route=world.route("low")),
    "map": lambda world: world.map(100),
    "fork": lambda world: world.fork(4),
    "stream": lambda world: world.submit(world.new_stream(3)),
}


@pytest.mark.parametrize("begin", WAYS.values(), ids=WAYS)
def test_the_next_chunk_of_any_kind_tells_once_and_the_short_cuts_open_again(begin):
    world, told = World(machine(2)), []
    assert world.scheduler.tell_of_work(lambda: told.append(True))
    world.configure(machine(3))
    world.run()
    assert not told
    for _ in range(2):
        begin(world)
        world.run()
        assert told == [True]
    world.check_outcomes()
    assert world.route().lane.open_to is world.scheduler.router


def test_it_is_refused_while_a_chunk_runs():
    world, told = World(machine(2)), []
    world.call()
    assert not world.scheduler.tell_of_work(lambda: told.append(True))
    world.call()
    world.run()
    assert not told

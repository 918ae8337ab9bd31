"""Plans, wide calls, narrow jobs and "auto" keep to one cache, node or package."""

import asyncio
import dataclasses
import random
import subprocess

import pytest

import aiocpu
from aiocpu._placement.layout import Layout
from aiocpu._placement.settings import Settings

from ..sched.simulation import World, machine
from ..support import child, linux_only, mask, script, server

TWO_NODES = server([0, 1] * 8, [0, 1] * 4 + [2, 3] * 4)


def groupings(topology):
    packages = {}
    for cpu in topology.cpus.values():
        packages.setdefault(cpu.package, []).append(cpu.id)
    packages.pop(None, None)
    return {"cache": topology.cache_groups, "node": topology.nodes, "package": packages.values()}


def straddled(topology, team, among):
    """The kinds of group in which a team of that size would fit, though this one lies in none."""
    return [
        kind
        for kind, groups in groupings(topology).items()
        if any(len(set(among) & set(group)) >= len(team) for group in groups)
        if not any(set(team) <= set(group) for group in groups)
    ]


def fastest_cores(topology, mode="full"):
    cpus = aiocpu.plan(topology, mode).cpus
    return [cpu for cpu in cpus if any({cpu, cpus[0]} <= set(tier) for tier in topology.tiers)]


def world_on(topology, seed=0, **settings):
    """As on a host whose name has had it wake its cores in any order."""
    world, cpus = World(topology), list(topology.cpus)
    random.Random(seed).shuffle(cpus)
    world.configure(topology, ranks={cpu: rank for rank, cpu in enumerate(cpus)}, **settings)
    return world


def cores_of(world, caller):
    world.run(until=lambda: caller.grants)
    return caller.grants[0]


def map_cores(world, caller):
    world.run(until=lambda: len(caller.grants) >= caller.job.route.at_once)
    return sorted({grant[0] for grant in caller.grants})


def check_every_size(topology, seed):
    equal, world = fastest_cores(topology), world_on(topology, seed)
    fits = {len(set(equal) & set(g)) for groups in groupings(topology).values() for g in groups}
    for size in sorted({2, 3, *fits} & set(range(2, len(equal) + 1))):
        plan = aiocpu.plan(topology, "full", size)
        assert not straddled(topology, plan.cpus[:size], equal), f"a plan of {size}"
        wide = cores_of(world, world.call(route=world.route(native_threads=size)))
        assert len(wide) == size
        assert not straddled(topology, wide, equal), f"a call of {size}"
        world.run()
        narrow = map_cores(world, world.map(size, route=world.route(threads=size), chunk_size=1))
        assert not straddled(topology, narrow, equal), f"a map of {size}"
        world.run()
    auto = cores_of(world, world.call(route=world.route(native_threads="auto")))
    assert len({topology.cpus[cpu].numa_node for cpu in auto}) == 1


def test_on_every_real_machine(dumps):
    for seed, (name, (root, _)) in enumerate(dumps.items()):
        topology = dataclasses.replace(aiocpu.Topology.read(root), quota=None)
        try:
            check_every_size(topology, seed)
        except AssertionError as error:
            raise AssertionError(name) from error


@pytest.mark.parametrize("seed", range(40))
def test_on_machines_whose_groups_are_uneven_and_nest_in_any_order(seed):
    rng = random.Random(seed)
    finest = [rng.randrange(8) for _ in range(rng.randint(3, 24))]
    kinds = [[number >> shift for number in finest] for shift in range(3)]
    rng.shuffle(kinds)
    check_every_size(server(*kinds), seed)


def test_a_plan_lists_equal_cores_group_by_group():
    assert aiocpu.plan(TWO_NODES, "full").cpus == (*range(0, 16, 2), *range(1, 16, 2))


def test_faster_cores_still_come_first_and_slower_ones_join_their_node():
    mixed = server([0, 0, 0, 1, 1, 1, 1]).override(little=[0, 1, 2, 5, 6])
    assert aiocpu.plan(mixed, "full", 4).cpus == (3, 4, 5, 6, 0, 1, 2)


@pytest.mark.parametrize("threads", [1, 3, 6, 12])
def test_the_rand_modes_rotate_through_every_core_and_keep_together(threads):
    plans = [aiocpu.plan(TWO_NODES, "rand_high", threads, shift=i).cpus for i in range(16)]
    assert sorted(cpus[0] for cpus in plans) == [*range(16)]
    assert {len(set(cpus)) for cpus in plans} == {threads}
    assert not any(straddled(TWO_NODES, cpus, range(16)) for cpus in plans)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("size", [3, 4, 7, 8])
def test_wide_calls_take_a_group_each(seed, size):
    world = world_on(TWO_NODES, seed)
    route = world.route(native_threads=size)
    callers = [world.call(1.0, route) for _ in range(4 if size <= 4 else 2)]
    assert not any(straddled(TWO_NODES, cores_of(world, each), range(16)) for each in callers)


@pytest.mark.parametrize("kind", ["call", "map", "fork"])
def test_a_team_passes_over_a_group_in_which_a_core_is_busy(kind):
    world = world_on(TWO_NODES)
    world.call(1.0, world.route(native_threads=1))
    route = world.route(threads=8, native_threads=8 if kind == "call" else 1)
    if kind == "call":
        cores = cores_of(world, world.call(route=route))
    else:
        cores = map_cores(world, getattr(world, kind)(8, cost=0.1, route=route))
    assert tuple(cores) in TWO_NODES.nodes


@pytest.mark.parametrize(("busy", "threads", "cores"), [(3, 2, 1), (0, 5, 4)])
def test_no_team_passes_over_a_faster_core_to_be_closer(busy, threads, cores):
    world = world_on(server([0] * 10, [0] * 4 + [1] * 6).override(little=range(4, 10)))
    for _ in range(busy):
        world.call(1.0, world.route(native_threads=1))
    team = map_cores(world, world.map(threads, 0.1, world.route(threads=threads), chunk_size=1))
    assert sum(cpu < 4 for cpu in team) == cores


def test_nor_does_a_rand_mode_take_one_core_twice():
    twins = server([0] * 16, [0, 0, 0, 0, 1, 1, 1, 1] * 2)
    cpus = {i: dataclasses.replace(c, siblings=(i % 8, i % 8 + 8)) for i, c in twins.cpus.items()}
    plan = aiocpu.plan(dataclasses.replace(twins, cpus=cpus), "rand_high", 8, smt=True)
    assert plan.cpus == tuple(range(8))


def test_a_wide_call_does_not_wait_for_a_group():
    world = world_on(server([0, 0, 0, 1, 1, 1]))
    for _ in range(2):
        world.call(1.0, world.route(native_threads=2))
    assert len(cores_of(world, world.call(route=world.route(native_threads=2)))) == 2
    assert world.now < 1.0


def auto_calls(topology, count=1, **settings):
    world = world_on(topology, **settings)
    route = world.route(native_threads="auto")
    return [tuple(cores_of(world, world.call(1.0, route))) for _ in range(count)]


def test_auto_calls_take_a_node_each():
    assert sorted(auto_calls(TWO_NODES, 2)) == [*TWO_NODES.nodes]
    assert sorted(auto_calls(TWO_NODES, 4, threads=4)) == sorted(TWO_NODES.cache_groups)


@pytest.mark.parametrize("seed", range(4))
def test_a_lone_auto_call_avoids_a_node_of_which_the_process_has_little(seed):
    assert auto_calls(server([0, 1, 1, 1, 1, 2]), seed=seed) == [(1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("big", "little", "slowness", "threads", "cores"),
    [(2, 6, 5, 0, 2), (2, 6, 4, 0, 2), (2, 6, 3, 0, 8), (2, 6, 3, 4, 2), (2, 6, None, 0, 8)],
)
def test_auto_takes_slower_cores_only_if_the_team_gains(big, little, slowness, threads, cores):
    phone = machine(big, little, slowness=slowness)
    (team,) = auto_calls(phone, threads=threads)
    assert team == tuple(range(cores))


@pytest.mark.parametrize("seed", range(6))
def test_auto_does_not_leave_its_cache_for_favoured_cores(seed):
    chip = server([0] * 8, [0] * 4 + [1] * 4)
    cpus = {i: dataclasses.replace(c, max_khz=5000 + 400 * (i % 2)) for i, c in chip.cpus.items()}
    (team,) = auto_calls(dataclasses.replace(chip, cpus=cpus), seed=seed, threads=4)
    assert team in chip.cache_groups


def test_a_call_that_is_on_a_slow_core_takes_the_other_slow_ones():
    assert auto_calls(machine(2, 6, slowness=5), 2) == [(0, 1), (2, 3, 4, 5, 6, 7)]


# Masks


def mask_of(topology, cores, *, is_whole=True, **settings):
    layout = Layout(topology, Settings(**settings), None, can_pin=True)
    plan = layout.plan(None, None, None, 0)
    places = layout.places(plan, None, is_split=False)
    return sorted(layout.joined(plan, [places[i] for i in cores], is_whole=is_whole).mask)


def test_a_team_is_held_to_its_group_and_a_single_core_is_not():
    assert mask_of(TWO_NODES, [0, 2]) == [0, 2, 4, 6]
    assert mask_of(TWO_NODES, [0, 8]) == mask_of(TWO_NODES, [0, 2], is_whole=False)
    assert mask_of(TWO_NODES, [0, 8]) == [*range(0, 16, 2)]
    assert mask_of(TWO_NODES, [0, 1]) == mask_of(TWO_NODES, [0]) == [*range(16)]


def test_a_runtime_whose_threads_fit_a_node_keeps_each_call_to_one():
    assert mask_of(TWO_NODES, [1], threads=8) == [*range(1, 16, 2)]
    assert mask_of(TWO_NODES, [1], threads=9) == [*range(16)]


def test_a_pin_that_was_asked_for_or_a_quota_stands():
    assert mask_of(TWO_NODES, [0, 2], pin="core") == [0, 2]
    assert mask_of(TWO_NODES, [0, 2], pin="cluster", threads=2) == [*range(16)]
    limited = dataclasses.replace(TWO_NODES, quota=4)
    assert mask_of(limited, [0, 2]) == [*range(16)]


# On a real machine with several nodes


@pytest.fixture
def nodes():
    topology = aiocpu.Topology.read()
    found = [set(node) & set(topology.allowed) for node in topology.nodes]
    if len(found) != 2 or len(aiocpu.plan(topology, "full").cpus) != 8 or topology.quota:
        pytest.skip("needs a machine with two NUMA nodes of four cores")
    return found


@linux_only
@pytest.mark.parametrize("native_threads", [4, "auto"])
async def test_two_calls_take_a_real_node_each(nodes, native_threads, gate):
    def where():
        return gate(mask())

    async with aiocpu.Runtime() as runtime:
        calls = []
        for count in (1, 2):
            calls.append(asyncio.create_task(runtime.run(where, native_threads=native_threads)))
            await gate.reached(count)
        gate.open()
        assert sorted(await asyncio.gather(*calls), key=min) == nodes


@linux_only
def test_two_processes_take_a_real_node_each(nodes):
    source = """
        import os, sys, threading, aiocpu

        def where(_=None):
            return os.sched_getaffinity(0)

        def together(_):
            return meeting.wait(60), where()

        meeting = threading.Barrier(4)
        with aiocpu.Runtime(threads=4) as runtime:
            masks = [mask for _, mask in runtime.blocking.parallel_map(together, range(4))]
            assert set().union(*masks) == runtime.blocking.run(where), masks
            assert set().union(*masks) == runtime.blocking.run(where, native_threads=1)
            print(*set().union(*masks), flush=True)
            sys.stdin.read()
    """
    with (
        child(script(source), stdin=subprocess.PIPE) as one,
        child(script(source), stdin=subprocess.PIPE) as other,
    ):
        found = [set(map(int, each.stdout.readline().split())) for each in (one, other)]
    assert found in (nodes, nodes[::-1])

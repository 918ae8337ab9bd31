"""Runtimes on one host keep to different cores. The CPUs are made up, so no other claims them."""

import collections
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import threading

import pytest

import aiocpu
from aiocpu._system import claims

from ..support import PATIENCE, child, cpu, keeps_the_gil, linux_only, run_script, script, server

pytestmark = [
    pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="needs names to claim"),
    pytest.mark.filterwarnings("ignore:cannot pin"),
]

FIRST = 10_000 + os.getpid() % 190 * 256


def ids(*span):
    return [FIRST + i for i in range(*span)]


def machine(count=8):
    return aiocpu.Topology.synthetic(big=ids(count))


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda topology=None, **options: stack.enter_context(
            aiocpu.Runtime(topology=topology or machine(), **options)
        )


def cores_of(runtime, **options):
    """Those on which one job runs at its full width."""
    with runtime.power(**options) as plan:
        together = threading.Barrier(plan.threads)
        found = runtime.blocking.parallel_map(
            lambda _: (together.wait(PATIENCE), cpu())[1], range(plan.threads)
        )
    return sorted(found)


def loads(*runtimes, **options):
    """How many of the runtimes use each core that any does."""
    used = (core for runtime in runtimes for core in cores_of(runtime, **options))
    return sorted(collections.Counter(used).values())


@pytest.mark.parametrize(
    "sizes", [(4, 4), (2, 2, 4), (4, 2, 2), (1, 7), (3, 2, 3), (1,) * 8, (4,) * 4, (3,) * 5, (7, 7)]
)
def test_they_spread_evenly(start, sizes):
    each, over = divmod(sum(sizes), 8)
    assert loads(*(start(threads=n) for n in sizes)) == [each] * (8 - over) + [each + 1] * over


def test_so_do_those_that_the_environment_or_a_quota_narrows(start, monkeypatch):
    limited = start(dataclasses.replace(machine(), quota=3), pin="core")
    monkeypatch.setenv("AIOCPU_NUM_THREADS", "5")
    assert loads(limited, start()) == [1] * 8


def test_workers_that_float_under_a_quota_keep_nobody_from_a_core(start):
    for _ in range(2):
        start(dataclasses.replace(machine(), quota=4))
    assert loads(start(threads=4), start(threads=4)) == [1] * 8


def test_one_that_uses_every_core_does_not_push_the_others_together(start):
    first, _, second = start(threads=4), start(), start(threads=4)
    assert loads(first, second) == [1] * 8


@pytest.mark.parametrize("sizes", [(0,) * 8, (4,) * 8, (0, 1, 0, 1), (0, 4, 4, 0)])
def test_lone_calls_start_on_different_cores(start, sizes):
    runtimes = [start(threads=n) for n in sizes]
    assert len({runtime.blocking.run(cpu) for runtime in runtimes}) == len(sizes)


@pytest.mark.parametrize(("count", "threads"), [(2, 4), (4, 2)])
def test_narrow_jobs_of_wide_runtimes_keep_apart(start, count, threads):
    assert loads(*(start() for _ in range(count)), threads=threads) == [1] * 8


@pytest.mark.parametrize("taken", [(0, 4), (2, 6), (4, 8)])
def test_cpus_that_overlap(start, taken):
    assert loads(start(cpus=ids(*taken)), start(threads=4)) == [1] * 8


async def test_refresh_makes_way_for_one_that_has_no_choice(start):
    first = start(threads=4)
    second = start(cpus=cores_of(first))
    await first.refresh()
    assert loads(first, second) == [1] * 8


async def test_reconfiguring_takes_and_frees_cores(start):
    first, second = start(threads=2), start(threads=2)
    kept = cores_of(first)
    await first.reconfigure(threads=6)
    assert loads(first, second) == [1] * 8
    await first.reconfigure(threads=2)
    assert cores_of(first) == kept
    assert loads(first, second, start(threads=4)) == [1] * 8


@pytest.mark.parametrize("survivor", range(4))
async def test_a_newcomer_avoids_whichever_is_left(start, survivor):
    others = [start(threads=4) for _ in range(4)]
    left = others.pop(survivor)
    for runtime in others:
        await runtime.aclose()
    assert loads(left, start(threads=4)) == [1] * 8


def test_each_kind_of_core_is_shared_out_and_the_faster_still_come_first(start):
    phone = aiocpu.Topology.synthetic(big=ids(4, 9), little=ids(4))
    prime, big, little = ids(8, 9), ids(4, 8), ids(4)
    phone = dataclasses.replace(phone, tiers=(tuple(prime), tuple(big), tuple(little)))
    both = start(phone, threads=3), start(phone, threads=3)
    assert sorted(cores_of(both[0]) + cores_of(both[1])) == big + prime * 2
    assert loads(*both, mode="low", threads=2) == [1] * 4
    assert loads(*(start(phone, mode="low", threads=n) for n in (1, 3))) == [1] * 4


def test_siblings_are_one_core(start):
    pairs = {i: (i - i % 2, i - i % 2 + 1) for i in ids(8)}
    cpus = {i: dataclasses.replace(c, siblings=pairs[i]) for i, c in machine().cpus.items()}
    smt = dataclasses.replace(machine(), cpus=cpus)
    odd, even = start(smt, cpus=ids(1, 8, 2), threads=2), start(smt, threads=2)
    assert len({pairs[i] for i in cores_of(odd) + cores_of(even)}) == 4


SERVERS = {
    "consecutive": [0] * 4 + [1] * 4 + [2] * 4,
    "alternating": [0, 1, 2] * 4,
}


def nodes_of(runtime, cpus):
    return {runtime.topology.cpus[each].numa_node for each in cpus}


def team(runtime, **options):
    return runtime.blocking.run(lambda: aiocpu.current_worker().cpus, **options)


@pytest.mark.parametrize("nodes", SERVERS.values(), ids=SERVERS)
@pytest.mark.parametrize("threads", [0, 2, 3, 4])
@pytest.mark.parametrize("host", ["a", "b", "c"])
def test_each_takes_a_node_of_its_own(start, monkeypatch, nodes, threads, host):
    monkeypatch.setattr("socket.gethostname", lambda: host)
    runtimes = [start(server(nodes, first=FIRST), threads=threads) for _ in range(3)]
    for cores in (team, lambda each: cores_of(each, threads=threads or 4)):
        assert sorted(tuple(nodes_of(each, cores(each))) for each in runtimes) == [(0,), (1,), (2,)]


@pytest.mark.parametrize("host", "abcd")
@pytest.mark.parametrize("nodes", [[0] * 4 + [1] * 4, [0] * 3 + [1] * 4], ids=str)
def test_a_team_keeps_to_a_node_in_a_runtime_that_is_wider(start, monkeypatch, nodes, host):
    monkeypatch.setattr("socket.gethostname", lambda: host)
    runtime = start(server(nodes, first=FIRST), threads=5)
    assert len(nodes_of(runtime, team(runtime, native_threads=4))) == 1
    assert len(nodes_of(runtime, cores_of(runtime, threads=4))) == 1


@pytest.mark.parametrize("host", "abcd")
def test_a_reserved_core_does_not_send_both_to_one_node(start, monkeypatch, host):
    monkeypatch.setattr("socket.gethostname", lambda: host)
    both = [start(server([0] * 4 + [1] * 4, first=FIRST), reserve=1) for _ in range(2)]
    assert nodes_of(both[0], team(both[0])) != nodes_of(both[1], team(both[1]))


def test_one_spans_nodes_rather_than_share_a_core(start):
    machine = server([0] * 4 + [1] * 4, first=FIRST)
    assert loads(*(start(machine, threads=n) for n in (3, 3, 2))) == [1] * 8


def test_they_take_a_cache_each_and_spread_over_the_nodes(start):
    machine = server([0] * 8 + [1] * 8, [i // 4 for i in range(16)], first=FIRST)
    used = [cores_of(start(machine, threads=4)) for _ in range(4)]
    assert sorted(map(tuple, used)) == sorted(machine.cache_groups)
    assert len({machine.cpus[cores[0]].numa_node for cores in used[:2]}) == 2


def test_large_shares_keep_apart_too(start):
    assert loads(*(start(machine(40), threads=n) for n in (21, 2, 17))) == [1] * 40


@linux_only
@pytest.mark.parametrize(
    ("options", "most"), [({}, 1), ({"reserve": 1}, 32), ({"threads": 99}, 27)]
)
def test_a_large_machine_costs_few_descriptors(start, options, most):
    before = len(os.listdir("/proc/self/fd"))
    start(machine(200), **options)
    assert len(os.listdir("/proc/self/fd")) - before <= most


def test_a_stopped_process_does_not_keep_others_from_starting(start, monkeypatch):
    monkeypatch.setattr(claims, "_PATIENCE_SECONDS", 0.01)
    with claims.counting_alone():
        assert loads(start(threads=4), start(threads=4)) == [1] * 8


def test_counting_keeps_the_gil_so_that_a_busy_process_does_not_keep_the_turn():
    with contextlib.closing(claims.Claims()) as own:
        own.take([thing := f"core-{FIRST}"])
        assert keeps_the_gil(lambda: claims.holders_of(thing))


def test_running_out_of_descriptors_midway_is_not_taken_for_other_holders(start, monkeypatch):
    def claim_unless_two_are_held(name):
        tries.append(name)
        return claim_name(name) if len(claims._held) < limit else None

    tries, claim_name, limit = [], claims.claim_name, len(claims._held) + 2
    monkeypatch.setattr(claims, "claim_name", claim_unless_two_are_held)
    assert loads(start(threads=4)) == [1] * 4
    assert len(tries) < 100


def test_where_nothing_can_be_claimed_the_choice_is_random(monkeypatch):
    monkeypatch.setattr(claims, "claim_name", lambda name: None)
    seen = set()
    while len(seen) < 2:
        with aiocpu.Runtime(topology=machine(), threads=2) as runtime:
            seen.add(tuple(cores_of(runtime)))


def test_processes_that_start_at_once():
    source = f"""
        import sys, threading, aiocpu

        def where(_):
            together.wait(30)
            return aiocpu.current_worker().cpu.id

        together = threading.Barrier(threads := int(sys.argv[1]))
        topology = aiocpu.Topology.synthetic(big={ids(8)})
        print(flush=True)
        while sys.stdin.readline():
            with aiocpu.Runtime(topology=topology, threads=threads, pin="none") as runtime:
                print(runtime.blocking.parallel_map(where, range(threads)), flush=True)
                sys.stdin.readline()
            print(flush=True)
    """

    def ask():
        for process in processes:
            print(file=process.stdin, flush=True)
        return [process.stdout.readline() for process in processes]

    with contextlib.ExitStack() as stack:
        commands = [script(source, threads) for threads in (2, 2, 4)]
        processes = [stack.enter_context(child(c, stdin=subprocess.PIPE)) for c in commands]
        for process in processes:
            process.stdout.readline()
        for _ in range(10):
            assert sorted(core for line in ask() for core in json.loads(line)) == ids(8)
            ask()


@linux_only
def test_a_forked_child_keeps_none_of_its_parents_claims():
    source = f"""
        import os, warnings, aiocpu
        from aiocpu._system.claims import holders_of
        warnings.simplefilter("ignore", DeprecationWarning)

        def held():
            return sum(holders_of(f"core-{{i}}") for i in {ids(8)})

        (ready, is_ready), (end, may_end) = os.pipe(), os.pipe()
        topology = aiocpu.Topology.synthetic(big={ids(8)})
        with aiocpu.Runtime(topology=topology, threads=4, pin="none"):
            if not os.fork():
                os.close(may_end), os.write(is_ready, b"!"), os.read(end, 1), os._exit(0)
            os.read(ready, 1)
            print(held())
        print(held())
    """
    assert run_script(source).split() == ["4", "0"]

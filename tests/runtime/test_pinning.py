import asyncio
import dataclasses
import os
import subprocess
import sys
import threading

import pytest

import aiocpu
from aiocpu._system import get_mask, set_mask

from ..support import cpu, linux_only, mask, needs_pins, same, started, turns

pytestmark = needs_pins


def worker_masks():
    threads = [t for t in threading.enumerate() if t.name[:7] == "aiocpu-" and t.name[7].isdigit()]
    return [get_mask(t.native_id) for t in sorted(threads, key=lambda t: t.name)]


def pinned():
    return aiocpu.current_worker().pinned


async def test_workers_are_pinned_before_start_returns_and_the_loop_is_not():
    before = mask()
    async with aiocpu.Runtime(pin="core") as runtime:
        assert sorted(worker_masks(), key=min) == [{i} for i in sorted(runtime.plan.cpus)]
        assert len(runtime.plan.cpus) <= runtime.topology.physical_cores
        assert all(await runtime.broadcast(pinned))
        assert mask() == before


async def test_cluster_floats_over_one_kind_and_none_over_all(pair, mixed):
    both, (big, little) = set(pair.allowed), pair.allowed
    for topology, pin, expected in (
        (pair, "cluster", [both, both]),
        (mixed, "cluster", [{big}, {little}]),
        (mixed, "none", [both, both]),
    ):
        async with aiocpu.Runtime(topology=topology, pin=pin, native_threads=1) as runtime:
            assert await runtime.broadcast(mask) == expected
            assert await runtime.run(pinned) == (pin != "none")
            assert [(w.pin, set(w.mask)) for w in runtime.stats().workers] == [
                (pin, m) for m in expected
            ]


async def test_no_bind_widens_the_mask_and_the_next_bound_chunk_narrows_it(runtime):
    cpus = runtime.plan.cpus
    assert await runtime.broadcast(mask, mode="no_bind") == [set(cpus)] * 2
    assert not await runtime.run(pinned, mode="no_bind")
    assert await runtime.broadcast(mask) == [{i} for i in cpus]


@linux_only
async def test_children_inherit_the_pin_unless_it_is_lifted(narrow):
    def child_cpus():
        command = [sys.executable, "-c", "import os; print(len(os.sched_getaffinity(0)))"]
        return int(subprocess.check_output(command))

    def work():
        inherited = child_cpus()
        with pytest.raises(KeyError), aiocpu.unpinned():
            with aiocpu.unpinned():
                pass
            lifted = child_cpus(), pinned()
            raise KeyError
        return inherited, lifted, len(mask()), pinned()

    assert await narrow.run(work) == (1, (2, False), 1, True)


async def test_the_initializer_runs_in_each_worker_thread_before_it_is_pinned(pair):
    seen = {}

    def initializer():
        seen[threading.get_ident()] = mask()

    async with aiocpu.Runtime(topology=pair, initializer=initializer) as runtime:
        assert set(await runtime.broadcast(threading.get_ident)) == set(seen)
        await runtime.broadcast(int, priority="low")
    assert list(seen.values()) == [mask()] * 4


@linux_only
@pytest.mark.parametrize("trouble", ["refused", "missing"])
async def test_a_pin_that_fails_gives_one_warning_and_right_results(pair, monkeypatch, trouble):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    if trouble == "refused":
        monkeypatch.setattr(os, "sched_setaffinity", refuse)
    else:
        for name in ("sched_setaffinity", "sched_getaffinity", "eventfd"):
            monkeypatch.delattr(os, name)
    done = threading.Event()
    with pytest.warns(aiocpu.AiocpuWarning, match="cannot pin") as caught:
        async with aiocpu.Runtime(topology=pair) as runtime:
            # Closing looks at the mask of a thread that a call has left behind.
            await runtime.run(lambda: threading.Thread(target=done.wait, daemon=True).start())
            for mode in aiocpu.PowerMode:
                assert await runtime.parallel_map(same, range(99), mode=mode) == list(range(99))
            await runtime.refresh()
            with runtime.confine():
                assert await runtime.broadcast(pinned) == [False, False]
    done.set()
    assert len(caught) == 1


async def test_refresh_restores_a_lost_pin(runtime):
    await runtime.broadcast(set_mask, runtime.plan.cpus)
    await runtime.refresh()
    assert sorted(worker_masks(), key=min) == [{i} for i in runtime.plan.cpus]


async def test_confine_holds_the_calling_thread_and_restores_it(duo):
    before, (big, little) = mask(), duo.topology.allowed
    with duo.power("low"), duo.confine():
        assert mask() == {little}
        with duo.power("high"), duo.confine():
            assert mask() == {big}
        assert mask() == {little}
        assert await duo.run(mask, mode="no_bind") == {big, little}
        assert set((await aiocpu.probe()).allowed) == before
    assert mask() == before


async def test_tasks_may_leave_confine_in_any_order(duo):
    async def hold(mode, leave):
        with duo.power(mode), duo.confine():
            await leave.wait()

    before, first, second = mask(), asyncio.Event(), asyncio.Event()
    tasks = [await started(hold("high", first)), await started(hold("low", second))]
    first.set()
    await turns()
    assert mask() == set(duo.topology.little)
    second.set()
    await asyncio.gather(*tasks)
    assert mask() == before


async def test_reserve_leaves_the_last_cores_to_the_loop(pair):
    async with aiocpu.Runtime(topology=pair, reserve=1) as runtime:
        assert await runtime.broadcast(mask, mode="no_bind") == [{pair.allowed[0]}]
    with pytest.raises(ValueError, match="reserve=2 leaves no core"):
        await aiocpu.Runtime(topology=pair, reserve=2).start()


async def test_smt_decides_whether_siblings_get_workers(pair):
    cpus = {i: dataclasses.replace(one, siblings=pair.allowed) for i, one in pair.cpus.items()}
    async with aiocpu.Runtime(topology=dataclasses.replace(pair, cpus=cpus)) as runtime:
        assert await runtime.broadcast(cpu) == [pair.allowed[0]]
        async with runtime.power(cpus=pair.allowed[1:]):
            assert await runtime.broadcast(mask) == [{pair.allowed[1]}]
        await runtime.reconfigure(smt=True)
        assert await runtime.broadcast(cpu) == list(pair.allowed)

"""On a real or emulated machine with little cores 0-3, big 4-6 and prime 7.

The tests that unplug CPUs and make cgroups need root, and run only with AIOCPU_TEST_HOTPLUG=1.
"""

import asyncio
import contextlib
import os
import threading
import time
from pathlib import Path

import pytest
import threadpoolctl

import aiocpu

from ..native.watching import in_fresh_process, same_as, team_masks, working_masks
from ..support import PATIENCE, mask, started, until

pytestmark = pytest.mark.skipif(
    aiocpu.Topology.read().tiers != ((7,), (4, 5, 6), (0, 1, 2, 3)),
    reason="needs an 8-core big.LITTLE machine",
)
disruptive = pytest.mark.skipif(
    not os.environ.get("AIOCPU_TEST_HOTPLUG"),
    reason="changes the machine; set AIOCPU_TEST_HOTPLUG=1",
)
CGROUPS = Path("/sys/fs/cgroup")


@contextlib.asynccontextmanager
async def long_map(runtime):
    """Keep a map in flight for the whole block, then check that it lost and repeated nothing."""
    seen, hurry = [], []

    def work(i):
        if not hurry:
            time.sleep(0.02)
        seen.append(i)
        return i

    task = await started(runtime.parallel_map(work, range(50_000)))
    await until(lambda: seen)
    try:
        yield
        assert not task.done()
    finally:
        hurry.append(True)
    assert await task == sorted(seen) == list(range(50_000))


def openmp_team(both_running=None):
    """Each thread's mask in a parallel region of scikit-learn's GNU OpenMP."""
    import sklearn.utils._openmp_helpers  # noqa: F401

    (gomp,) = threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers
    if both_running:
        both_running.wait(PATIENCE)
    masks = team_masks(gomp.dynlib)
    if both_running:
        both_running.wait(PATIENCE)
    return masks


@in_fresh_process(needs=["sklearn"])
async def test_wide_teams_stay_on_their_modes_cores_and_rotate():
    import numpy

    os.environ["LOKY_MAX_CPU_COUNT"] = "4"  # Else scikit-learn warns where there is no lscpu.
    both_running = threading.Barrier(2)
    async with aiocpu.Runtime(native_threads=4, rotate_every=1) as runtime:
        for _ in range(2):
            calls = [runtime.run(openmp_team, both_running, mode=m) for m in ("high", "low")]
            same_as(await asyncio.gather(*calls), [[{4, 5, 6, 7}] * 4, [{0, 1, 2, 3}] * 4])
        rotated = [await runtime.run(openmp_team, mode="rand_high", threads=2) for _ in range(5)]
        same_as(rotated, [[pair] * 2 for pair in ({7, 4}, {4, 5}, {5, 6}, {6, 7}, {7, 4})])
        a = numpy.ones((700, 700))
        for mode, cpus in (("high", {4, 5, 6, 7}), ("low", {0, 1, 2, 3})):
            same_as(await runtime.run(working_masks, lambda: a @ a, mode=mode), [cpus] * 4)
        same_as(await runtime.run(openmp_team, native_threads="auto"), [set(range(8))] * 8)


async def test_high_uses_the_big_cores_and_low_the_little_ones():
    async with aiocpu.Runtime() as runtime:
        high, low = await asyncio.gather(
            *(runtime.broadcast(mask, mode=m) for m in ("high", "low"))
        )
        assert (high, low) == ([{7}, {4}, {5}, {6}], [{0}, {1}, {2}, {3}])
        assert await runtime.run(mask, mode="high") == {4, 5, 6, 7}
        narrow = [await runtime.run(mask, mode="high", native_threads=1) for _ in range(10)]
        assert narrow == [{7}] * 10
        assert set().union(*await runtime.parallel_map(mask, range(999), mode="low")) <= {
            0,
            1,
            2,
            3,
        }


@disruptive
@pytest.mark.parametrize("unplugged", [7, 2])
async def test_a_core_goes_offline_mid_map_and_comes_back(unplugged):
    switch = Path(f"/sys/devices/system/cpu/cpu{unplugged}/online")
    everything = (7, 4, 5, 6, 0, 1, 2, 3)
    async with aiocpu.Runtime(watch=False) as runtime, long_map(runtime):
        switch.write_text("0")
        try:
            remaining = tuple(i for i in everything if i != unplugged)
            assert sorted((await runtime.refresh()).cpus) == sorted(remaining)
            assert runtime.topology.little == (0, 1, 2, 3)
            assert await runtime.broadcast(mask) == [{i} for i in runtime.plan.cpus]
        finally:
            switch.write_text("1")
        assert (await runtime.refresh()).cpus == everything
        assert await runtime.broadcast(mask) == [{i} for i in everything]


@pytest.fixture
def cgroup():
    parent = CGROUPS / "aiocpu-test"
    (parent / "leaf").mkdir(parents=True)
    (parent / "cgroup.subtree_control").write_text("+cpu +cpuset")
    (parent / "leaf" / "cgroup.procs").write_text(str(os.getpid()))
    yield parent / "leaf"
    (CGROUPS / "cgroup.procs").write_text(str(os.getpid()))
    (parent / "leaf").rmdir()
    parent.rmdir()


@disruptive
async def test_a_cpuset_and_a_parents_quota_arrive_while_running(cgroup):
    async with aiocpu.Runtime(watch=False) as runtime, long_map(runtime):
        (cgroup / "cpuset.cpus").write_text("2-5")
        assert (await runtime.refresh()).cpus == (4, 5, 2, 3)
        assert await runtime.broadcast(mask, mode="high") == [{4}, {5}]

        (cgroup.parent / "cpu.max").write_text("250000 100000")
        (cgroup / "cpu.max").write_text("600000 100000")
        plan = await runtime.refresh()
        assert (runtime.topology.quota, plan.threads, plan.pin) == (2.5, 2, "cluster")
        assert await runtime.broadcast(mask, mode="low") == [{2, 3}] * 2
        await until(lambda: runtime.stats().running <= 2)

        (cgroup / "cpuset.cpus").write_text("0-7")
        (cgroup.parent / "cpu.max").write_text("max")
        plan = await runtime.refresh()
        assert (len(plan.cpus), plan.threads) == (8, 6)


# With no call to refresh()

EVERYTHING = (7, 4, 5, 6, 0, 1, 2, 3)


async def settles_on(runtime, cpus):
    """Wait until these are the plan's CPUs, and each has a worker that is pinned to it."""
    await until(lambda: sorted(runtime.plan.cpus) == sorted(cpus))
    async with asyncio.timeout(PATIENCE):
        while await runtime.broadcast(mask) != [{i} for i in runtime.plan.cpus]:
            await asyncio.sleep(0.05)


@disruptive
@pytest.mark.parametrize("unplugged", [7, 2])
async def test_hotplug_is_noticed(unplugged):
    switch = Path(f"/sys/devices/system/cpu/cpu{unplugged}/online")
    async with aiocpu.Runtime() as runtime, long_map(runtime):
        switch.write_text("0")
        try:
            await settles_on(runtime, set(EVERYTHING) - {unplugged})
        finally:
            switch.write_text("1")
        await settles_on(runtime, EVERYTHING)
        assert runtime.plan.cpus == EVERYTHING


@disruptive
async def test_a_cpuset_and_a_quota_are_noticed_as_they_come_and_go(cgroup):
    async with aiocpu.Runtime() as runtime, long_map(runtime):
        (cgroup / "cpuset.cpus").write_text("2-5")
        await settles_on(runtime, range(2, 6))
        (cgroup.parent / "cpu.max").write_text("250000 100000")
        await until(lambda: (runtime.plan.threads, runtime.plan.pin) == (2, "cluster"))
        assert await runtime.broadcast(mask, mode="low") == [{2, 3}] * 2
        (cgroup.parent / "cpu.max").write_text("max")
        await until(lambda: runtime.plan.threads == 4)
        (cgroup / "cpuset.cpus").write_text("0-7")
        await settles_on(runtime, EVERYTHING)
        assert await runtime.run(mask, mode="no_bind") == set(EVERYTHING)


@disruptive
async def test_one_short_call_is_enough_to_notice_a_quota(cgroup):
    async with aiocpu.Runtime() as runtime:
        (cgroup / "cpu.max").write_text("300000 100000")
        await runtime.run(int)
        await until(lambda: runtime.plan.threads == 3)


@disruptive
async def test_a_pin_that_a_brief_hotplug_broke_is_set_again():
    def spin_until_moved():
        spinning.set()
        while not is_back.is_set():
            pass
        return mask()

    switch = Path("/sys/devices/system/cpu/cpu7/online")
    spinning, is_back = threading.Event(), threading.Event()
    async with aiocpu.Runtime(pin="core", native_threads=1) as runtime:
        call = await started(runtime.run(spin_until_moved))
        await until(spinning.is_set)
        try:
            switch.write_text("0")
            time.sleep(0.02)  # The kernel moves the worker as it next runs.
        finally:
            switch.write_text("1")
            is_back.set()
        assert await call != {7}
        async with long_map(runtime):
            await settles_on(runtime, EVERYTHING)

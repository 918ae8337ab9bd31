import asyncio
import contextlib

import pytest

import aiocpu
from aiocpu import PowerMode, Topology

from ..support import cpu, mask, needs_pins, same, started, until

PHONE = Topology.synthetic(big=[6, 7], little=range(6))


@needs_pins
async def test_concurrent_requests_each_stay_on_their_own_cores(duo):
    async def request(mode):
        async with duo.power(mode):
            masks = [await duo.run(mask), *await duo.parallel_map(mask, range(200))]
        return set(map(frozenset, masks))

    big, little = ({frozenset([i])} for i in duo.topology.allowed)
    assert await asyncio.gather(*map(request, ["high", "low"] * 10)) == [big, little] * 10


async def test_blocks_nest_and_omitted_arguments_inherit(duo):
    big, little = duo.topology.allowed
    async with duo.power("no_bind", threads=1) as outer:
        assert duo.plan == outer
        with duo.power("full") as inner:
            assert (inner.mode, inner.threads) == (PowerMode.FULL, 1)
            with duo.power(threads=0) as widest:
                assert (widest.mode, widest.threads) == (PowerMode.FULL, 2)
            with duo.power(cpus=[little]), duo.power("high") as fallen:
                assert (fallen.mode, fallen.cpus) == (PowerMode.LOW, (little,))
        assert duo.plan == outer
        assert await duo.run(cpu, mode="high") == big
    assert (duo.plan.mode, duo.plan.threads) == (PowerMode.FULL, 2)


async def test_a_block_reaches_child_tasks_but_no_other_task_or_runtime(duo, runtime):
    async def mode_when(event):
        await event.wait()
        return duo.plan.requested

    event = asyncio.Event()
    other = asyncio.create_task(mode_when(event))
    async with duo.power("low"):
        own_child = asyncio.create_task(mode_when(event))
        assert runtime.plan.requested is PowerMode.FULL
        event.set()
        assert await other is PowerMode.FULL
    assert await own_child is PowerMode.LOW


async def in_blocks(runtime, *modes):
    with contextlib.ExitStack() as blocks:
        for mode in modes:
            blocks.enter_context(runtime.power(mode))
        yield


@pytest.mark.parametrize("outer", [None, "high"])
@pytest.mark.parametrize("modes", [["low"], ["no_bind", "low"]])
async def test_an_abandoned_generator_leaves_no_mode_behind(duo, outer, modes):
    async with duo.power(outer) as plan:
        generator = in_blocks(duo, *modes)
        await anext(generator)
        assert await duo.run(cpu) == duo.topology.little[0]
        await asyncio.ensure_future(generator.aclose())  # in another task, as asyncio does it
        assert duo.plan == plan
        assert await duo.run(cpu) == (await duo.parallel_map(cpu, [0]))[0] == plan.cpus[0]
    assert duo.plan.requested is PowerMode.FULL


async def test_a_generators_block_and_its_readers_may_end_in_either_order(duo):
    first, second = in_blocks(duo, "low"), in_blocks(duo, "low")
    await anext(first)
    async with duo.power("high"):
        await first.aclose()
        assert duo.plan.requested is PowerMode.HIGH
        await anext(second)
    assert duo.plan.requested is PowerMode.FULL
    await second.aclose()
    assert duo.plan.requested is PowerMode.FULL


async def test_abandoned_generators_do_not_pile_up(duo):
    for _ in range(100):
        await anext(generator := in_blocks(duo, "low"))
        await asyncio.ensure_future(generator.aclose())
    assert duo._modes.entered.get().outer is None


async def test_cpus_outside_the_pool_are_refused(duo):
    with pytest.raises(ValueError, match=r"cpus=\[999\]"), duo.power(cpus=[999]):
        pass


@needs_pins
async def test_entering_a_mode_makes_no_affinity_call(duo, monkeypatch):
    for priority in ("normal", "low"):  # A worker's first call lifts its pin to meet libraries.
        await duo.broadcast(int, priority=priority)
    calls = []
    monkeypatch.setattr("aiocpu._workers.cores.pinning.set_mask", lambda *args: calls.append(args))
    for mode in ("high", "low", "full", "rand_high", "rand_low") * 3:
        async with duo.power(mode, native_threads=1):
            await duo.run(int)
    assert not calls


async def test_threads_caps_one_job_and_narrow_jobs_spread_out(runtime, gate):
    async with runtime.power(threads=1):
        first = await started(runtime.parallel_map(lambda i: gate(cpu()), range(5)))
        await gate.reached()
        assert runtime.stats().running == 1
        second = await started(runtime.parallel_map(lambda i: gate(cpu()), range(5)))
    await gate.reached(2)
    assert set(gate.arrived) == set(runtime.plan.cpus)
    gate.open()
    await asyncio.gather(first, second)


async def test_a_lone_call_takes_the_fastest_idle_core(duo, gate):
    big, little = duo.topology.allowed
    assert {await duo.run(cpu) for _ in range(20)} == {big}
    blocker = await started(duo.run(gate))
    assert await duo.run(cpu) == little
    gate.open()
    await blocker


async def test_each_rand_mode_counts_its_entries_and_a_block_keeps_its_shift():
    async with aiocpu.Runtime(topology=PHONE, pin="none", rotate_every=2) as runtime:
        seen = []
        for _ in range(14):
            async with runtime.power("rand_low", threads=1) as plan:
                with runtime.power(priority="high"):
                    assert {await runtime.run(cpu) for _ in range(3)} == set(plan.cpus)
                assert runtime.plan == plan
            seen += plan.cpus
        assert seen == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 0, 0]
        assert [await runtime.run(cpu, mode="rand_high", threads=1) for _ in range(4)] == [
            6,
            6,
            7,
            7,
        ]


async def test_a_default_rand_mode_rotates_by_job_and_not_by_looking():
    async with aiocpu.Runtime(
        "rand_high", 1, topology=PHONE, pin="none", rotate_every=1
    ) as runtime:
        for expected in (6, 7, 6):
            assert runtime.plan.cpus == runtime.plan.cpus == (expected,)
            assert await runtime.run(cpu) == expected


@needs_pins
async def test_the_environment_ranks_below_arguments(monkeypatch):
    variables = {"MODE": "Low", "CPUS": "0-3, 7,", "PIN": "none", "NUM_THREADS": "3"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AIOCPU_{name}", value)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    async with aiocpu.Runtime(topology=PHONE) as runtime:
        plan = runtime.plan
    assert (plan.mode, plan.cpus, plan.pin, plan.threads) == ("low", (0, 1, 2, 3), "none", 3)
    assert all(any(f"AIOCPU_{name}" in note for note in plan.notes) for name in variables)
    async with aiocpu.Runtime("high", 1, cpus=[6], pin="none", topology=PHONE) as runtime:
        assert (runtime.plan.mode, runtime.plan.cpus, runtime.plan.notes) == ("high", (6,), ())


@pytest.mark.parametrize(
    ("value", "threads"), [("1", 8), ("3", 3), ("4,2", 4), ("many", 8), ("", 8)]
)
async def test_omp_num_threads_counts_only_above_one(monkeypatch, value, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    async with aiocpu.Runtime(topology=PHONE, pin="none") as runtime:
        assert runtime.plan.threads == threads


@pytest.mark.parametrize("name", ["AIOCPU_MODE", "AIOCPU_CPUS", "AIOCPU_PIN", "AIOCPU_NUM_THREADS"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "lots")
    with pytest.raises(ValueError, match=f"{name}='lots'"):
        aiocpu.Runtime()


async def test_a_blocked_mode_does_not_hold_up_another(duo, gate):
    blocked = [await started(duo.run(gate, mode="high")) for _ in range(3)]
    await until(lambda: duo.stats().queues["high"].depth == 2)
    assert await duo.parallel_map(same, range(99)) == list(range(99))
    gate.open()
    await asyncio.gather(*blocked)

import asyncio
import dataclasses
import random

import pytest

import aiocpu
from aiocpu import Topology

from ..support import (
    Gate,
    cores,
    cpu,
    give_process,
    mask,
    needs_pins,
    own_threads,
    same,
    started,
    until,
)


def under_quota(topology, quota):
    return dataclasses.replace(topology, quota=quota)


@needs_pins
async def test_omitted_settings_are_kept_and_none_restores_the_default(mixed):
    async with aiocpu.Runtime("no_bind", 1, topology=mixed) as runtime:
        plan = await runtime.reconfigure(mode="full")
        assert (plan.mode, plan.threads) == ("full", 1)
        plan = await runtime.reconfigure(threads=None, pin="cluster")
        assert (plan.mode, plan.threads, plan.pin) == ("full", 2, "cluster")
        assert runtime.plan == plan


@pytest.mark.parametrize("change", [{"cpus": [999]}, {"mode": "x"}, {"pin": "x"}, {"threads": -1}])
async def test_a_refused_change_changes_nothing(runtime, change):
    before = runtime.plan
    with pytest.raises(ValueError, match=next(iter(change))):
        await runtime.reconfigure(**change)
    assert await runtime.refresh() == before


async def test_a_new_worker_that_cannot_start_changes_nothing(pair):
    outcomes = [0, 1]
    options = {"cpus": pair.allowed[:1], "initializer": lambda: 1 / outcomes.pop()}
    async with aiocpu.Runtime(topology=pair, **options) as runtime:
        with pytest.raises(ZeroDivisionError):
            await runtime.reconfigure(cpus=None)
        assert await runtime.broadcast(cpu) == [pair.allowed[0]]


@needs_pins
@pytest.mark.parametrize("priority", ["normal", "low"])
async def test_work_moves_off_a_retired_worker(pair, gate, priority):
    old, new = pair.allowed
    async with aiocpu.Runtime(topology=pair, cpus=[old]) as runtime:
        async with runtime.power(cpus=[old], priority=priority):
            running = await started(runtime.parallel_map(lambda i: gate(mask()), range(3)))
            queued = await started(runtime.broadcast(mask))
            await gate.reached()
            await runtime.reconfigure(cpus=[new])
            assert await queued == [{new}]
            assert runtime.plan.cpus == (new,)
        gate.open()
        assert await running == [{old}, {new}, {new}]
        await until(lambda: not any(name.startswith(f"aiocpu-{old}") for name in own_threads()))


async def test_an_open_block_follows_a_new_default_mode(pair):
    async with aiocpu.Runtime(topology=pair, rotate_every=1) as runtime, runtime.power(threads=1):
        await runtime.reconfigure("rand_high")
        assert [await runtime.run(cpu) for _ in range(4)] == list(pair.allowed) * 2


async def test_fewer_threads_apply_to_a_map_in_flight(runtime, gate):
    def work(i):
        return gate(aiocpu.current_worker().index)

    task = await started(runtime.parallel_map(work, range(50)))
    await gate.reached(2)
    await runtime.reconfigure(threads=1)
    gate.open()
    assert (await task).count(1) == 1


async def test_a_map_that_was_narrowed_widens_again(runtime):
    gates = [Gate(), Gate()]
    task = await started(runtime.parallel_map(lambda i: gates[i >= 2](i), range(9), chunk_size=1))
    await gates[0].reached(2)
    await runtime.reconfigure(threads=1)
    gates[0].open()
    await until(lambda: gates[1].arrived and runtime.stats().running == 1)
    await runtime.reconfigure(threads=None)
    await gates[1].reached(2)
    gates[1].open()
    assert await task == list(range(9))


async def test_every_item_runs_once_under_constant_reconfiguring():
    rng, seen = random.Random(3), []
    machine = Topology.synthetic(big=range(3), little=range(3, 6))

    def note(item):
        seen.append(item)
        return item

    async def load(name, mode):
        for turn in range(12):
            items = [(name, turn, i) for i in range(300)]
            assert await runtime.parallel_map(note, items, mode=mode, chunk_size=7) == items
            static = {"strategy": "static", "chunk_size": 1, "mode": mode}
            assert len(await runtime.parallel_for(same, 20, **static)) == 20
            assert await runtime.run(same, turn, mode=mode) == turn

    async with aiocpu.Runtime(topology=machine, pin="none") as runtime:
        loads = asyncio.gather(*(load(i, mode) for i, mode in enumerate([None, *aiocpu.PowerMode])))
        while not loads.done():
            await runtime.reconfigure(
                mode=rng.choice(list(aiocpu.PowerMode)),
                threads=rng.randrange(4),
                cpus=rng.sample(range(6), rng.randint(1, 6)),
                topology=under_quota(machine, rng.choice([None, 1, 2.5])),
            )
        await loads
    assert len(seen) == len(set(seen)) == 7 * 12 * 300
    assert not own_threads()


@pytest.mark.parametrize(("quota", "at_once"), [(7.65, 7), (0.5, 1)])
async def test_a_quota_bounds_the_chunks_of_all_jobs_in_each_lane(gate, quota, at_once):
    machine = under_quota(Topology.synthetic(big=range(8), little=range(8, 16)), quota)
    async with aiocpu.Runtime(topology=machine, pin="none") as runtime:
        tasks = [await started(runtime.parallel_map(gate, range(20))) for _ in range(3)]
        await gate.reached(at_once)
        assert runtime.stats().running == at_once
        tasks.append(await started(runtime.parallel_map(gate, range(20), mode="low")))
        await gate.reached(2 * at_once)
        assert runtime.stats().running == 2 * at_once
        gate.open()
        assert await asyncio.gather(*tasks) == [list(range(20))] * 4


@needs_pins
async def test_under_a_quota_workers_float_rather_than_take_the_first_cores(pair):
    async with aiocpu.Runtime(topology=under_quota(pair, 1.5)) as runtime:
        assert runtime.plan.pin == "cluster"
        assert await runtime.broadcast(mask) == [set(pair.allowed)]
        async with runtime.power(cpus=pair.allowed[1:]):
            assert await runtime.run(mask) == {pair.allowed[1]}


async def test_under_a_quota_high_work_gets_the_permit_that_another_core_frees(mixed, gate):
    order = []
    async with aiocpu.Runtime(topology=under_quota(mixed, 1)) as runtime:
        with runtime.power("low", priority="normal"):
            tasks = [await started(runtime.run(gate)), await started(runtime.run(order.append, 2))]
        tasks.append(await started(runtime.run(order.append, 1, mode="high")))
        gate.open()
        await asyncio.gather(*tasks)
    assert order == [1, 2]


@needs_pins
async def test_refresh_follows_the_process_mask_and_keeps_overrides():
    big, little = cores(2)
    before = mask()
    topology = (await aiocpu.probe()).override(little=[little], l2=12345)
    async with aiocpu.Runtime(topology=topology, cpus=[big, little]) as runtime:
        give_process([little])
        try:
            assert (await runtime.refresh()).cpus == (little,)
            assert await runtime.run(mask, mode="high") == {little}
        finally:
            give_process(before)
        assert (await runtime.refresh()).cpus == (big, little)
        assert (runtime.topology.little, runtime.topology.cpus[big].l2) == ((little,), 12345)

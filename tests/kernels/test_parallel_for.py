import asyncio
import threading
import tracemalloc

import numpy as np
import pytest

import aiocpu
from aiocpu import Window

from ..support import (
    PATIENCE,
    cancelled,
    cpu,
    same,
    started,
    turns,
    with_capacities,
)


@pytest.mark.parametrize(
    ("window", "options", "expected"),
    [
        (100, {}, Window(100).split(8)),
        (100, {"threads": 1}, Window(100).split(4)),
        (3, {}, Window(3).split(3)),
        (range(5, 50, 5), {"strategy": "static"}, Window(range(5, 50, 5)).split(2)),
        ((3, 20), {"axis": -1}, Window(3, 20).split(8, axis=1)),
        ((3, 20), {"axis": 1, "chunk_size": 6}, Window(3, 20).tiles((3, 6))),
        (Window(300, 200), {"tile": (2, 3)}, Window(300, 200).tiles((2, 3))),
        ((300, 200), {"tile": (2, 3), "strategy": "static"}, Window(300, 200).tiles((2, 3))),
        (0, {}, []),
        ((4, 0), {"chunk_size": 2}, []),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_the_partition_is_fixed_and_results_are_in_window_order(
    runtime, window, options, expected
):
    assert await runtime.parallel_for(same, window, **options) == expected
    async with runtime.schedule(same, window, **options) as job:
        assert [chunk.window for chunk in job.chunks] == await job == expected
        assert len([chunk async for chunk in job]) == len(expected)


async def test_static_chunks_belong_to_the_plans_cores(runtime):
    cpus = await runtime.parallel_for(cpu, 1001, strategy="static", chunk_size=1)
    assert cpus == [runtime.plan.cpus[i % 2] for i in range(1001)]
    assert await runtime.broadcast(cpu) == list(runtime.plan.cpus)
    assert await runtime.broadcast(cpu, threads=1) == [runtime.plan.cpus[0]]


async def test_a_broadcast_waits_for_a_busy_worker_and_not_in_lockstep(duo, gate):
    blocker = await started(duo.run(gate, mode="high"))
    other_ran = threading.Event()
    task = await started(duo.broadcast(lambda: other_ran.set() or cpu()))
    await asyncio.to_thread(other_ran.wait)
    assert not task.done()
    gate.open()
    assert await task == list(duo.plan.cpus)
    await blocker


async def test_an_error_names_its_window(runtime):
    with pytest.raises(ZeroDivisionError) as caught:
        await runtime.parallel_for(lambda w: 1 / (w.ranges[0].start - 30), 80)
    assert "range(30, 40)" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tile": 2, "chunk_size": 2}, "only one"),
        ({"strategy": "guided"}, "guided"),
        ({"axis": 1}, "axis=1"),
        ({"isolate": True}, "copies"),
    ],
)
async def test_bad_options_are_refused(runtime, options, words):
    with pytest.raises(ValueError, match=words):
        await runtime.parallel_for(same, 8, **options)
    with pytest.raises(ValueError, match=words):
        runtime.schedule(same, 8, **options)


def start_of(window):
    return window.ranges[0].start


async def test_chunks_arrive_as_they_finish_and_a_cancelled_waiter_spares_the_job(runtime, gate):
    async with runtime.schedule(lambda w: start_of(w) or gate(0), 5, chunk_size=1) as job:
        waiter = await started(job.chunks[0])
        assert await job.chunks[4] == 4
        with pytest.raises(asyncio.InvalidStateError):
            job.chunks[0].result()
        waiter.cancel()
        await cancelled(waiter)
        gate.open()
        finished = [chunk async for chunk in job]
        assert [chunk.result() for chunk in finished] == [1, 2, 3, 4, 0]
        assert finished[-1] is job.chunks[0]
    assert await job == [0, 1, 2, 3, 4]


async def test_leaving_the_block_cancels_the_rest_and_waits(solo, gate):
    async def leave_early():
        async with solo.schedule(lambda w: start_of(w) and gate(1), 9, chunk_size=1) as job:
            await job.chunks[0]
            await gate.reached()
            leaving.set()
        return job

    leaving = asyncio.Event()
    task = await started(leave_early())
    await leaving.wait()
    await turns()
    assert not task.done()
    gate.open()
    job = await task
    assert (gate.arrived, job.chunks[1].result()) == ([1], 1)
    with pytest.raises(RuntimeError, match="cancelled"):
        await job.chunks[2]


async def test_an_error_reaches_every_way_of_waiting(solo):
    async with solo.schedule(lambda w: 1 / (2 - start_of(w)), 5, chunk_size=1) as job:
        finished = []
        with pytest.raises(ZeroDivisionError):
            async for chunk in job:
                finished.append(chunk.result())
        assert finished == [0.5, 1]
        for awaitable in (job, job.chunks[2], job.chunks[4]):
            with pytest.raises(ZeroDivisionError):
                await awaitable


async def test_an_error_that_nobody_awaited_is_raised_on_leaving(solo):
    with pytest.raises(ZeroDivisionError):
        async with solo.schedule(lambda w: 1 / 0, 1):
            await solo.run(int)


async def test_a_job_needs_its_block(runtime):
    with pytest.raises(RuntimeError, match="async with"):
        await runtime.schedule(same, 4)


async def test_a_million_tiles_cost_no_futures_up_front(solo, gate):
    tracemalloc.start()
    try:
        async with solo.schedule(gate, (1000, 1000), tile=(1, 1)):
            peak = tracemalloc.get_traced_memory()[1]
            gate.open()
    finally:
        tracemalloc.stop()
    assert peak < 12 * 1_000_000  # A result pointer and a flag each.


async def test_the_worker_describes_its_cpu(pair):
    async with aiocpu.Runtime(topology=pair.override(uarch="cortex-a55", l2=4096)) as runtime:
        workers = await runtime.broadcast(aiocpu.current_worker)
    assert [(w.index, w.count, w.cpu.uarch, w.cpu.l2) for w in workers] == [
        (i, 2, "cortex-a55", 4096) for i in (0, 1)
    ]


async def test_scratch_is_aligned_reused_grown_and_private(runtime):
    def work():
        scratch = aiocpu.current_worker().scratch
        small, other = scratch((3, 5), np.float32), scratch(7, "i8", key="other")
        assert (small.shape, small.dtype, other.shape) == ((3, 5), np.float32, (7,))
        assert not np.shares_memory(small, other)
        assert np.shares_memory(small, scratch(1000, "f8"))
        small[...] = 1
        large = scratch(3_000_000, "u1")
        large[...] = 0
        assert small.sum() == 15
        assert [array.ctypes.data % 64 for array in (small, other, large)] == [0, 0, 0]
        assert scratch((0, 2), "f4").shape == (0, 2)
        with pytest.raises(TypeError, match="references"):
            scratch(1, object)
        return large.ctypes.data

    addresses = await runtime.broadcast(work)
    assert len(set(addresses)) == 2
    assert (
        await runtime.broadcast(lambda: aiocpu.current_worker().scratch(9, "u1").ctypes.data)
        == addresses
    )


async def test_pieces_that_wait_for_each_other_get_every_worker():
    barrier = threading.Barrier(9, timeout=PATIENCE)
    machine = aiocpu.Topology.synthetic(big=range(9))
    async with aiocpu.Runtime(topology=machine, pin="none") as runtime:
        assert sorted(await runtime.parallel_for(lambda _: barrier.wait(), 9)) == [*range(9)]


async def test_a_few_pieces_all_go_to_a_much_faster_core(mixed):
    async with aiocpu.Runtime(topology=with_capacities(mixed, 4)) as runtime:
        assert await runtime.parallel_for(cpu, 3) == [*mixed.big] * 3
        assert await runtime.parallel_map(cpu, "abc", chunk_size=1) == [*mixed.big] * 3
        assert await runtime.broadcast(cpu) == [*runtime.plan.cpus]


async def test_a_slow_core_joins_in_when_pieces_wait_for_each_other(mixed):
    barrier = threading.Barrier(2, timeout=PATIENCE)
    async with aiocpu.Runtime(topology=with_capacities(mixed, 4)) as runtime:
        assert sorted(await runtime.parallel_for(lambda _: barrier.wait(), 2)) == [0, 1]

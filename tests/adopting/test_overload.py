"""`max_queue_wait`, and `max_pending` among priorities."""

import asyncio
import math
import threading

import pytest

import aiocpu

from ..support import PATIENCE, Gate, cancelled, cores, own_threads, same, started, until


def one_core(**settings):
    return aiocpu.Runtime(topology=aiocpu.Topology.synthetic(big=cores(1)), **settings)


async def through_a_batcher(runtime, fn):
    async with runtime.batcher(fn, max_wait=0) as call:
        return await call(1)


async def through_a_schedule(runtime, fn):
    async with runtime.schedule(fn, 4) as job:
        return await job


USES = {
    "run": lambda runtime, fn: runtime.run(fn, 1),
    "small map": lambda runtime, fn: runtime.parallel_map(fn, range(2)),
    "large map": lambda runtime, fn: runtime.parallel_map(fn, range(2000)),
    "broadcast": lambda runtime, fn: runtime.broadcast(fn, 1),
    "kernel": lambda runtime, fn: runtime.parallel_for(fn, 4),
    "array": lambda runtime, fn: runtime.map_array(fn, [1, 2]),
    "steps": lambda runtime, fn: runtime.run_steps(aiocpu.Step(fn, 4)),
    "executor": lambda runtime, fn: asyncio.wrap_future(runtime.executor().submit(fn, 1)),
    "blocking": lambda runtime, fn: asyncio.to_thread(runtime.blocking.run, fn, 1),
    "schedule": through_a_schedule,
    "batcher": through_a_batcher,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
async def test_a_job_that_waits_too_long_is_refused_and_never_runs(use, gate):
    ran = []
    async with one_core(max_queue_wait=0.001) as runtime:
        busy = await started(runtime.run(gate))
        with pytest.raises(aiocpu.Overloaded, match=r"max_queue_wait=0\.001"):
            await use(runtime, lambda *args: ran.append(args))
        stats = runtime.stats()
        assert (stats.pending, stats.rejected, stats.queues["normal"].rejected) == (0, 1, 1)
        gate.open()
        await busy
    assert not ran


async def test_a_block_sets_the_limit_or_lifts_it(gate):
    async with one_core() as runtime:
        busy = await started(runtime.run(gate))
        async with runtime.power(max_queue_wait=0.001):
            async with runtime.power(max_queue_wait=math.inf):
                patient = await started(runtime.run(same, 1))
            with pytest.raises(aiocpu.Overloaded):
                async with runtime.power("high"):  # It is inherited.
                    await runtime.run(int)
        gate.open()
        assert await asyncio.gather(busy, patient) == [None, 1]


async def test_a_map_that_has_started_and_a_pipeline_are_not_cut_short(gate):
    async def drain():
        async with runtime.pipeline(range(3)).map(same) as items:
            return [item async for item in items]

    async with one_core(max_queue_wait=0) as runtime:
        mapped = await started(runtime.parallel_map(gate, range(300), chunk_size=1))
        await gate.reached()
        piped = await started(drain())
        with pytest.raises(aiocpu.Overloaded):
            await runtime.run(int)
        gate.open()
        assert await asyncio.gather(mapped, piped) == [[*range(300)], [0, 1, 2]]


async def test_a_refused_futures_callback_may_wait_and_holds_up_no_other_refusal(gate):
    def wait(future):
        if threading.current_thread() is not threading.main_thread():  # Else it was added late.
            gate()
        told.append(future)

    told = []
    async with one_core(max_queue_wait=0.02) as runtime:
        busy, executor = await started(runtime.run(gate)), runtime.executor()
        waiting = [executor.submit(int) for _ in range(2)]
        for future in waiting:
            future.add_done_callback(wait)
        await until(lambda: all(future.done() for future in waiting))
        with pytest.raises(aiocpu.Overloaded):
            await asyncio.wait_for(runtime.run(int), PATIENCE / 2)
        gate.open()
        await busy
    assert len(told) == 2
    assert not own_threads()


async def test_shutdown_waits_for_a_refused_futures_callback_which_cannot_close(gate):
    def tidy_up(_):
        executor.shutdown()
        may_end()
        with pytest.raises(RuntimeError, match="cannot close"):
            runtime.__exit__(None, None, None)
        told.append(True)

    may_end, told = Gate(), []
    async with one_core(max_queue_wait=0) as runtime:
        busy, executor = await started(runtime.run(gate)), runtime.executor()
        with runtime._session.pool().scheduler._guard.lock:  # No refusal precedes the callback.
            executor.submit(int).add_done_callback(tidy_up)
        await may_end.reached()
        shutdown = await started(asyncio.to_thread(lambda: (executor.shutdown(), told.copy())))
        await asyncio.wait([shutdown], timeout=0.01)
        may_end.open()
        assert await shutdown == (None, [True])
        gate.open()
        await busy


async def test_a_cancelled_call_is_not_counted_as_refused(gate):
    async with one_core(max_queue_wait=60) as runtime:
        busy = await started(runtime.run(gate))
        waiting = await started(runtime.run(int))
        waiting.cancel()
        await cancelled(waiting)
        gate.open()
        await busy
        assert runtime.stats().rejected == 0


async def test_a_backlog_never_sheds_work_of_a_higher_priority(gate):
    async with one_core(max_pending=2) as runtime:
        calls = [await started(runtime.run(gate, priority=p)) for p in ("low", "normal")]
        await gate.reached(2)
        for priority in ("low", "normal", "high"):
            calls += [await started(runtime.run(int, priority=priority)) for _ in range(2)]
            with pytest.raises(aiocpu.Overloaded, match="max_pending=2"):
                await runtime.run(int, priority=priority)
        assert [queue.rejected for queue in runtime.stats().queues.values()] == [1, 1, 1]
        gate.open()
        await asyncio.gather(*calls)


async def test_a_higher_backlog_counts_against_lower_work(gate):
    async with one_core(max_pending=1) as runtime:
        calls = [await started(runtime.run(gate, priority="high")) for _ in range(2)]
        with pytest.raises(aiocpu.Overloaded):
            await runtime.run(int)
        gate.open()
        await asyncio.gather(*calls)


async def test_high_work_that_relief_can_take_is_not_refused(gate):
    async with one_core(max_pending=0, max_queue_wait=0, spill_after=60) as runtime:
        busy = await started(runtime.run(gate))
        await until(lambda: gate.arrived)
        assert await runtime.run(same, 1, priority="high") == 1
        gate.open()
        await busy

import asyncio
import contextlib
import gc
import random
import threading
import time

import anyio
import numpy as np
import pytest

import aiocpu
from aiocpu._sched import Job

from ..support import PATIENCE, cancelled, same, started, turns, until


async def through_schedule(runtime, fn, **options):
    async with runtime.schedule(fn, 100, **options) as job:
        await job


async def through_pipeline(runtime, fn):
    async with runtime.pipeline(range(100)).map(fn) as results:
        async for _ in results:
            pass


async def through_batcher(runtime, fn, **options):
    async with runtime.batcher(fn, max_wait=0, **options) as infer:
        await infer(0)


JOBS = {
    "run": lambda runtime, fn, **options: runtime.run(fn, 0, **options),
    "map": lambda runtime, fn, **options: runtime.parallel_map(fn, range(100), **options),
    "chunked": lambda runtime, fn, **o: runtime.parallel_map(fn, range(100), chunk_size=50, **o),
    "for": lambda runtime, fn, **options: runtime.parallel_for(fn, 100, **options),
    "array": lambda runtime, fn, **o: runtime.map_array(fn, np.ones(9), chunk_size=1, **o),
    "schedule": through_schedule,
}
WORK = JOBS | {"pipeline": through_pipeline, "batcher": through_batcher}
every_job = pytest.mark.parametrize("work", JOBS.values(), ids=JOBS)
all_work = pytest.mark.parametrize("work", WORK.values(), ids=WORK)


@all_work
@pytest.mark.parametrize("times", [1, 2, 5])
async def test_cancelling_waits_for_the_running_call_and_starts_no_other(solo, gate, work, times):
    task = await started(work(solo, gate))
    await gate.reached()
    for _ in range(times):
        task.cancel()
        await turns()
        assert not task.done()
    gate.open()
    await cancelled(task)
    assert len(gate.passed) == 1
    await solo.run(same, 0)
    assert len(gate.arrived) == 1


@pytest.mark.parametrize("name", ["map", "chunked", "for"])
async def test_cancel_takes_effect_before_the_task_runs_again(solo, gate, name):
    task = await started(JOBS[name](solo, gate))
    await gate.reached()
    task.cancel()
    gate.open()
    solo.executor().submit(same, 0).result(PATIENCE)  # The loop is blocked meanwhile.
    await cancelled(task)
    assert len(gate.arrived) == 1


@all_work
async def test_a_timeout_waits_too(solo, gate, work):
    async def with_timeout():
        async with asyncio.timeout(None) as timeouts[0]:
            await work(solo, gate)

    timeouts = [None]
    task = await started(with_timeout())
    await gate.reached()
    timeouts[0].reschedule(0)
    await turns()
    assert not task.done()
    gate.open()
    with pytest.raises(TimeoutError):
        await task
    assert len(gate.arrived) == len(gate.passed) == 1


@all_work
async def test_an_anyio_scope_waits_without_spinning(solo, gate, work):
    async def in_scope():
        with scope:
            await work(solo, gate)

    scope = anyio.CancelScope()
    task = await started(in_scope())
    await gate.reached()
    scope.cancel()
    await turns()
    requests = task.cancelling()
    await turns(100)
    assert task.cancelling() == requests  # A spinning wait is cancelled anew on every turn.
    assert not task.done()
    gate.open()
    await task
    assert scope.cancelled_caught
    assert len(gate.passed) == 1


@all_work
async def test_queued_work_is_cancelled_at_once_and_never_runs(solo, gate, work):
    blocker = await started(solo.run(gate))
    ran = []
    task = await started(work(solo, ran.append))
    await until(lambda: solo.stats().queues["normal"].depth == 1)
    task.cancel()
    await cancelled(task)
    assert solo.stats().pending == 0
    gate.open()
    await blocker
    await solo.run(same, 0)
    assert not ran


@pytest.mark.parametrize("name", ["run", "map", "for", "batcher"])
async def test_cancelled_work_never_starts_even_before_its_task_runs_again(solo, gate, name):
    blocker = await started(solo.run(gate))
    ran = []
    task = await started(WORK[name](solo, ran.append))
    await until(lambda: solo.stats().pending)
    task.cancel()
    gate.open()
    solo.executor().submit(same, 0).result(PATIENCE)  # The loop is blocked meanwhile.
    await cancelled(task)
    await blocker
    assert not ran


@all_work
@pytest.mark.parametrize("nested", [False, True])
async def test_nothing_starts_in_a_scope_that_is_already_cancelled(solo, work, nested):
    ran = []
    with anyio.CancelScope() as scope:
        scope.cancel()
        with anyio.CancelScope() if nested else contextlib.nullcontext():
            await work(solo, ran.append)
    assert scope.cancelled_caught
    assert (ran, solo.stats().queues["normal"].chunks) == ([], 0)


async def test_a_shield_within_a_cancelled_scope_lets_work_run(solo):
    with anyio.CancelScope() as scope:
        scope.cancel()
        with anyio.CancelScope(shield=True):
            result = await solo.run(same, 1)
    assert result == 1


@pytest.mark.parametrize("call", [aiocpu.Runtime.run, aiocpu.Runtime.parallel_map])
async def test_cancelled_jobs_leave_nothing_behind_in_the_queue(solo, gate, call):
    def jobs():
        gc.collect()
        return sum(isinstance(thing, Job) for thing in gc.get_objects())

    kept = [await started(solo.run(gate)), await started(call(solo, len, ["a"]))]
    before = jobs()
    for _ in range(100):
        task = await started(call(solo, len, ["a"]))
        task.cancel()
        await asyncio.wait([task])
    assert jobs() <= before + 1
    gate.open()
    await asyncio.gather(*kept)


@every_job
async def test_abandoning_returns_at_once_and_the_core_stays_busy(solo, gate, work):
    task = await started(work(solo, gate, abandon_on_cancel=True))
    await gate.reached()
    task.cancel()
    await cancelled(task)
    assert (solo.stats().running, gate.passed) == (1, [])
    gate.open()
    await solo.run(same, 0)
    assert len(gate.arrived) == len(gate.passed) == 1


async def test_a_huge_map_whose_items_turn_slow_stops_at_the_running_items(runtime, gate):
    task = await started(runtime.parallel_map(lambda i: i < 200_000 or gate(i), range(5_000_000)))
    await gate.reached(2)
    task.cancel()
    gate.open()
    await cancelled(task)
    assert len(gate.arrived) == 2


@every_job
async def test_on_cancel_and_cancelled_let_a_call_end_early(solo, work, caplog):
    listening, aborted, seen = threading.Event(), threading.Event(), []

    def native_call(_):
        worker = aiocpu.current_worker()
        seen.append(worker.cancelled)
        worker.on_cancel(aborted.set)
        listening.set()
        assert aborted.wait(PATIENCE)
        seen.append(worker.cancelled)
        worker.on_cancel(lambda: seen.append("at once"))
        raise OSError("aborted")

    task = await started(work(solo, native_call))
    await until(listening.is_set)
    task.cancel()
    await cancelled(task)
    assert seen == [False, True, "at once"]
    assert not caplog.records


@pytest.mark.parametrize("first", [0, 50_000])
async def test_on_cancel_belongs_to_one_call_even_among_tiny_items(solo, gate, first):
    fired = []

    def work(i):
        if i >= first:
            aiocpu.current_worker().on_cancel(lambda: fired.append(i))
            if i == first + 500:
                gate()

    task = await started(solo.parallel_map(work, range(100_000)))
    await gate.reached()
    task.cancel()
    await turns()
    gate.open()
    await cancelled(task)
    assert fired == [first + 500]


async def test_a_failing_callback_is_logged_and_the_others_run(solo, gate, caplog):
    def work():
        aiocpu.current_worker().on_cancel(lambda: 1 / 0)
        aiocpu.current_worker().on_cancel(gate.open)
        gate()

    task = await started(solo.run(work))
    await gate.reached()
    task.cancel()
    await cancelled(task)
    assert caplog.records[0].exc_info[0] is ZeroDivisionError


async def test_thousands_of_callers_with_random_cancels_and_errors(duo):
    rng = random.Random(7)
    ended, late = set(), []

    def work(caller, item, fails):
        if caller % 50 == 0:
            time.sleep(0)
        if caller in ended:
            late.append(caller)
        if fails:
            raise LookupError(caller)
        return caller, item

    async def call(caller, size, fails, mode):
        try:
            if not size:
                assert await duo.run(work, caller, 0, fails, mode=mode) == (caller, 0)
            else:
                results = await duo.parallel_map(
                    lambda i: work(caller, i, fails and i == size - 1), range(size), mode=mode
                )
                assert results == [(caller, i) for i in range(size)]
            assert not fails
        except LookupError as error:
            assert fails
            assert error.args == (caller,)
        finally:
            ended.add(caller)

    tasks, doomed = [], set()
    for caller in range(4000):
        size, mode = rng.choice([0, 0, 3, 40]), rng.choice([None, "high", "low", "no_bind"])
        tasks.append(asyncio.create_task(call(caller, size, rng.random() < 0.1, mode)))
        if rng.random() < 0.3:
            await asyncio.sleep(0)
            doomed.add(victim := rng.choice(tasks[-8:]))
            victim.cancel()
    for task in tasks:
        with contextlib.suppress(*[asyncio.CancelledError] * (task in doomed)):
            await task
    assert not late
    assert any(task.cancelled() for task in tasks)
    stats = duo.stats()
    assert (stats.running, stats.pending) == (0, 0)

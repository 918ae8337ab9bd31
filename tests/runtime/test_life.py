import asyncio
import contextlib
import gc
import os
import sysconfig
import threading
import weakref
from pathlib import Path

import pytest

import aiocpu

from ..support import Gate, cancelled, linux_only, own_threads, same, started, turns, until


class Payload:
    pass


def test_constructing_starts_nothing():
    before = threading.enumerate()
    aiocpu.Runtime()
    assert threading.enumerate() == before


async def enter(manager):
    async with manager:
        pass


@pytest.mark.parametrize(
    "use",
    [
        lambda runtime: runtime.run(same, 1),
        lambda runtime: runtime.parallel_map(same, []),
        lambda runtime: runtime.parallel_for(same, 4),
        lambda runtime: runtime.map_array(same, [1]),
        lambda runtime: runtime.broadcast(same, 1),
        lambda runtime: runtime.reconfigure(threads=1),
        lambda runtime: runtime.refresh(),
        lambda runtime: runtime.executor().submit(same, 1),
        lambda runtime: enter(runtime.power("high")),
        lambda runtime: enter(runtime.schedule(same, 4)),
        lambda runtime: enter(runtime.pipeline([1])),
        lambda runtime: enter(runtime.batcher(same)),
    ],
)
async def test_an_unstarted_or_closed_runtime_refuses(pair, use):
    runtime = aiocpu.Runtime(topology=pair)
    with pytest.raises(aiocpu.RuntimeClosed, match="not started"):
        await use(runtime)
    await runtime.start()
    await runtime.run(same, 1)
    await runtime.aclose()
    with pytest.raises(aiocpu.RuntimeClosed, match="closed"):
        await use(runtime)


async def test_start_and_close_are_idempotent(pair):
    runtime = aiocpu.Runtime(topology=pair)
    await asyncio.gather(runtime.start(), runtime.start())
    assert len(own_threads()) == 3
    await asyncio.gather(runtime.aclose(), runtime.aclose())
    await runtime.aclose()
    assert not own_threads()


async def test_closing_refuses_new_calls_and_drains_accepted_ones(solo, gate):
    accepted = [
        await started(solo.parallel_map(gate, range(5))),
        await started(solo.run(same, "queued")),
        await started(solo.run(gate, "low", priority="low")),
    ]
    closing = await started(solo.aclose())
    with pytest.raises(aiocpu.RuntimeClosed):
        await solo.run(same, 1)
    assert not closing.done()
    gate.open()
    await closing
    assert await asyncio.gather(*accepted) == [[0, 1, 2, 3, 4], "queued", "low"]


async def test_a_cancelled_close_fails_accepted_calls_after_their_running_chunks(solo, gate):
    running = await started(solo.parallel_map(gate, range(5)))
    queued = await started(solo.run(gate, "queued"))
    await gate.reached()
    closing = await started(solo.aclose())
    closing.cancel()
    with pytest.raises(aiocpu.RuntimeClosed):
        await queued
    await turns()
    assert not running.done()
    assert not closing.done()
    gate.open()
    await cancelled(closing)
    with pytest.raises(aiocpu.RuntimeClosed):
        await running
    assert gate.arrived == [0]
    assert not own_threads()


async def test_a_cancelled_start_leaves_no_thread(pair, gate):
    starting = await started(aiocpu.Runtime(topology=pair, initializer=gate).start())
    await gate.reached()
    starting.cancel()
    await turns()
    gate.open()
    await cancelled(starting)
    assert not own_threads()


@pytest.mark.parametrize("failing", [1, 2])
async def test_a_failing_initializer_fails_start_and_leaves_no_thread(pair, failing):
    errors = [OSError("no model")] * failing + [None] * (2 - failing)

    def initializer():
        if error := errors.pop():
            raise error

    with pytest.raises(OSError, match="no model"):
        await aiocpu.Runtime(topology=pair, initializer=initializer).start()
    assert not own_threads()


async def test_a_failing_initializer_of_a_low_lane_fails_that_call_only(pair):
    errors = []

    def initializer():
        if errors:
            raise errors.pop()

    async with aiocpu.Runtime(topology=pair, initializer=initializer) as runtime:
        errors += [OSError("no model"), OSError("no model")]
        with pytest.raises(OSError, match="no model"):
            await runtime.run(same, 1, priority="low")
        with pytest.raises(OSError, match="no model"):
            await runtime.parallel_map(same, range(9), priority="low")
        assert await runtime.broadcast(same, 1, priority="low") == [1, 1]


async def test_each_call_completes_on_its_callers_loop(runtime):
    async def many(base):
        calls = (runtime.run(same, base + i) for i in range(300))
        return sum(await asyncio.gather(*calls)) + sum(await runtime.parallel_map(same, [base] * 9))

    elsewhere = [asyncio.to_thread(asyncio.run, many(base)) for base in (1, 2, 3)]
    totals = await asyncio.gather(many(0), *elsewhere)
    assert totals == [sum(range(300)) + 309 * base for base in range(4)]


@pytest.mark.parametrize(
    "use",
    [
        lambda runtime: asyncio.run(runtime.run(same, 1)),
        lambda runtime: asyncio.run(runtime.parallel_map(same, [1])),
        lambda runtime: asyncio.run(runtime.aclose()),
        lambda runtime: asyncio.run(runtime.refresh()),
        lambda runtime: runtime.executor().submit(same, 1),
    ],
)
async def test_a_worker_may_not_wait_for_its_own_runtime(runtime, use):
    with pytest.raises(RuntimeError, match="own workers"):
        await runtime.run(use, runtime)
    assert await runtime.run(same, 1) == 1


async def test_max_pending_refuses_at_once_and_recovers(pair, gate):
    async with aiocpu.Runtime(topology=pair, max_pending=2) as runtime:
        busy = await started(runtime.parallel_map(gate, range(10)))
        waiting = [
            await started(runtime.run(same, 1)),
            await started(runtime.parallel_map(same, [2])),
        ]
        for call in (runtime.run(same, 3), runtime.parallel_map(same, [3])):
            with pytest.raises(aiocpu.Overloaded, match="max_pending=2"):
                await call
        stats = runtime.stats()
        assert (stats.running, stats.pending, stats.rejected) == (2, 2, 2)
        waiting[0].cancel()
        await cancelled(waiting[0])
        admitted = await started(runtime.run(same, 4))
        gate.open()
        assert await asyncio.gather(waiting[1], admitted, busy) == [[2], 4, list(range(10))]


async def test_max_pending_zero_admits_what_can_start(pair):
    async with aiocpu.Runtime(topology=pair, max_pending=0) as runtime:
        for priority in ("normal", "low") * 50:
            assert await runtime.run(same, 1, priority=priority) == 1


async def until_freed(runtime, condition):
    """Without a GIL, CPython frees what a thread made only when that thread next runs."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        for _ in range(5):
            await runtime.broadcast(int)
    await until(condition)


@pytest.fixture
def no_cycle_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda runtime, fn, arg: runtime.run(fn, arg),
        lambda runtime, fn, arg: runtime.parallel_map(fn, [arg] * 50),
        lambda runtime, fn, arg: runtime.parallel_map(fn, (arg,) * 50, progress=same),
        lambda runtime, fn, arg: runtime.broadcast(fn, arg),
        lambda runtime, fn, arg: runtime.parallel_for(lambda window: fn(arg), 8),
    ],
)
async def test_arguments_and_results_are_freed(runtime, no_cycle_collection, call, fails):
    alive = weakref.WeakSet()

    def tracked():
        alive.add(payload := Payload())
        return payload

    def make_fn(captured):
        return lambda arg: 1 / 0 if fails else captured and tracked()

    try:
        await call(runtime, make_fn(tracked()), tracked())
    except ZeroDivisionError:
        assert fails
    await until_freed(runtime, lambda: not alive)


@pytest.mark.parametrize("call", [aiocpu.Runtime.run, aiocpu.Runtime.parallel_map])
async def test_an_abandoned_call_is_freed_when_it_ends(solo, gate, no_cycle_collection, call):
    async def abandon(payload):
        with contextlib.suppress(asyncio.CancelledError):
            await call(solo, lambda _: gate(), [payload] * 9, abandon_on_cancel=True)

    payload = Payload()
    task, reference = await started(abandon(payload)), weakref.ref(payload)
    del payload
    await gate.reached()
    task.cancel()
    await task
    gate.open()
    await until_freed(solo, lambda: reference() is None)


async def test_a_cancelled_call_is_freed_while_still_queued(solo, gate):
    blocker = await started(solo.run(gate))
    payload = Payload()
    task, reference = await started(solo.run(same, payload)), weakref.ref(payload)
    task.cancel()
    await cancelled(task)
    del payload, task
    await turns()
    gc.collect()
    assert reference() is None
    gate.open()
    await blocker


@linux_only
async def test_opening_and_closing_leaks_no_thread_or_descriptor():
    async def cycle():
        async with aiocpu.Runtime() as runtime:
            await runtime.parallel_map(same, range(100))
            await runtime.run(same, 1, priority="low")
        return runtime

    await cycle()
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    kept = [await cycle() for _ in range(20)]
    assert (len(os.listdir("/proc/self/fd")), own_threads(), len(kept)) == (before, [], 20)


async def test_a_runtime_that_is_dropped_unclosed_ends_its_threads(pair):
    runtime = await aiocpu.Runtime(topology=pair).start()
    await runtime.run(same, 1)
    del runtime
    gc.collect()
    await until(lambda: not own_threads())


@linux_only
async def test_an_idle_runtime_never_wakes(runtime):
    def switches():
        ids = [t.native_id for t in threading.enumerate() if t.name.startswith("aiocpu")]
        files = [Path(f"/proc/self/task/{i}/status").read_text() for i in ids]
        return [line for text in files for line in text.splitlines() if "ctxt_switches" in line]

    await runtime.parallel_map(same, range(10_000), priority="low")
    await runtime.parallel_map(same, range(10_000))
    for _ in range(20):  # The workers may still be on their way to sleep.
        before = switches()
        await asyncio.sleep(0.15)
        if switches() == before:
            break
    assert switches() == before


async def test_stats_show_workers_and_queues(runtime):
    gate = Gate()
    tasks = [await started(runtime.run(gate, priority=p)) for p in ("normal",) * 3 + ("high",) * 2]
    await gate.reached(2)
    during = runtime.stats()
    gate.open()
    await asyncio.gather(*tasks)
    after = runtime.stats()
    assert {p: queue.depth for p, queue in during.queues.items()} == {
        "high": 2,
        "normal": 1,
        "low": 0,
    }
    assert [(w.cpu, w.lane, w.busy) for w in during.workers] == [
        (cpu, "main", True) for cpu in runtime.plan.cpus
    ]
    assert sum(worker.items for worker in after.workers) == 5
    assert all(worker.busy_seconds > 0 and not worker.busy for worker in after.workers)
    high = after.queues["high"]
    assert high.chunks == 2
    assert high.wait_seconds >= high.max_wait_seconds > 0

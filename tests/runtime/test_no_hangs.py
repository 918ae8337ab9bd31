"""Work that waits for other work, and threads that are lost or held up, on real threads."""

import asyncio
import contextlib
import itertools
import math
import queue
import sys
import threading
import time

import pytest

import aiocpu
from aiocpu._workers.control import start_thread

from ..support import (
    PACKAGE,
    PATIENCE,
    cores,
    needs_thread_clocks,
    own_threads,
    run_script,
    same,
    started,
    until,
)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("mode", ["high", None, "low"])
@pytest.mark.parametrize("kind", ["call", "map", "stream"])
async def test_consumers_that_have_the_only_core_get_their_producer(solo, caplog, mode, kind):
    async def produce():
        if kind == "call":
            await solo.run(lambda: [items.put(i) for i in range(3)], mode=mode)
        elif kind == "map":
            await solo.parallel_map(items.put, range(3), mode=mode)
        else:
            async with solo.stream(map, items.put, range(3), mode=mode) as results:
                assert len([each async for each in results]) == 3

    def consume():
        return items.get(timeout=PATIENCE)

    items = queue.Queue()
    consumers = [await started(solo.run(consume, mode=mode)) for _ in range(3)]
    await produce()
    assert sorted(await asyncio.gather(*consumers)) == [0, 1, 2]
    assert caplog.text.count("extra thread") == 1
    assert "(consume)" in caplog.text


@pytest.mark.usefixtures("impatient")
async def test_an_endless_spill_after_forbids_that(gate, looks, caplog):
    topology = aiocpu.Topology.synthetic(big=cores(1))
    async with aiocpu.Runtime(topology=topology, spill_after=math.inf) as runtime:
        blocked = await started(runtime.run(gate))
        waiting = [await started(runtime.run(int, priority=each)) for each in ("high", "normal")]
        await until(lambda: sum(bool(look.asleep) for look in looks) >= 3)
        assert (runtime.stats().pending, caplog.text) == (2, "")
        gate.open()
        await asyncio.gather(blocked, *waiting)


@pytest.mark.parametrize("through", ["its own loop", "the caller's loop", "an executor"])
async def test_more_calls_than_the_cap_may_each_wait_for_one_of_their_own(default, caplog, through):
    def outer(number):
        arrived.append(number)
        assert is_full.wait(PATIENCE)
        if through == "its own loop":
            return asyncio.run(aiocpu.to_thread(same, number))
        if through == "an executor":
            return default.executor().submit(same, number).result(PATIENCE)
        inner = asyncio.run_coroutine_threadsafe(aiocpu.to_thread(same, number), loop)
        return inner.result(PATIENCE)

    arrived, is_full, loop = [], threading.Event(), asyncio.get_running_loop()
    await default.start()
    count = default.plan.threads + 40
    calls = asyncio.gather(*(aiocpu.to_thread(outer, i) for i in range(2 * count)))
    await until(lambda: len(arrived) >= count)
    is_full.set()
    assert await calls == [*range(2 * count)]
    assert "extra thread" not in caplog.text


class Quit(Exception):
    pass


def quit_at_line(point, hits, runtime):
    """As a debugger does that has stepped out of the function, and is then told to quit."""

    def trace(frame, event, arg):
        if scheduler.refusal or not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) == point:
            hits.append(point)
            raise Quit
        return trace

    scheduler = runtime._session.pool().scheduler
    lines, frame = itertools.count(), sys._getframe()
    while frame := frame.f_back:
        frame.f_trace = trace
    sys.settrace(trace)


@pytest.mark.parametrize(
    "thread", ["worker", "worker with a line", "worker with a map", "wide", "relief"]
)
async def test_a_debugger_that_quits_in_a_workers_own_code_strands_nobody(thread):
    def step_out(point):
        assert may_go.wait(PATIENCE)
        quit_at_line(point, hits, runtime)

    hits, topology = [], aiocpu.Topology.synthetic(big=cores(2 if thread == "wide" else 1))
    for point in range(260 if thread in ("worker with a map", "wide") else 80):
        may_go, spill_after = threading.Event(), 0 if thread == "relief" else math.inf
        async with (
            asyncio.timeout(PATIENCE),
            aiocpu.Runtime(topology=topology, spill_after=spill_after, watch=False) as runtime,
        ):
            may_end = threading.Event()
            others = [await started(runtime.run(may_end.wait))] if thread == "relief" else []
            victim = await started(runtime.run(step_out, point, native_threads=2))
            if thread in ("worker with a line", "wide"):
                others += [await started(runtime.run(same, i)) for i in range(2)]
            elif thread == "worker with a map":
                others += [await started(runtime.parallel_map(same, range(99)))]
            may_go.set()
            await asyncio.wait([victim])
            may_end.set()
            outcomes = await asyncio.gather(victim, *others, return_exceptions=True)
            assert sum(isinstance(each, Exception) for each in outcomes) <= 1 + (
                thread in ("worker with a map", "wide")
            )
    assert len(hits) > 15
    assert not own_threads()


async def test_one_that_quits_in_a_streams_thread_strands_no_stream_either():
    def step_out(point):
        yield point
        quit_at_line(point, hits, runtime)

    hits, topology = [], aiocpu.Topology.synthetic(big=cores(1))
    for point in range(130):
        async with asyncio.timeout(PATIENCE), aiocpu.Runtime(topology=topology) as runtime:
            for fn in (step_out, range, range):
                with contextlib.suppress(Quit, RuntimeError):
                    async with runtime.stream(fn, point) as items:
                        [item async for item in items]
            assert await runtime.run(same, 1) == 1
    assert len(hits) > 50


@pytest.mark.usefixtures("impatient")
@needs_thread_clocks
async def test_calls_that_poll_for_work_behind_them_get_it(runtime):
    def poll():
        while not is_done:
            time.sleep(0.0005)

    is_done = []
    pollers = [await started(runtime.run(poll)) for _ in range(2)]
    try:
        await asyncio.wait_for(runtime.run(is_done.append, 1), PATIENCE)
    finally:
        is_done.append(1)
    await asyncio.gather(*pollers)


@pytest.mark.parametrize("work", ["stream", "low call", "relief"])
async def test_a_new_workers_slow_initializer_holds_up_no_other_work(pair, gate, work):
    def initializer():
        if threading.current_thread().name == f"aiocpu-{second}":
            gate()

    first, second = pair.allowed
    options = {"topology": pair, "cpus": [first], "initializer": initializer, "spill_after": 0}
    async with aiocpu.Runtime(**options) as runtime:
        growing = await started(runtime.reconfigure(cpus=None))
        await gate.reached()
        later = await started(runtime.reconfigure(threads=1))
        async with asyncio.timeout(PATIENCE / 2):
            if work == "stream":
                async with runtime.stream(range, 3) as items:
                    assert [item async for item in items] == [0, 1, 2]
            elif work == "low call":
                assert await runtime.run(same, 1, mode="low") == 1
            else:
                meeting = threading.Barrier(3)
                await asyncio.gather(*(runtime.run(meeting.wait, PATIENCE) for _ in range(3)))
        assert not (growing.done() or later.done())
        gate.open()
        await asyncio.gather(growing, later)
        assert (runtime.plan.threads, len(runtime.plan.cpus)) == (1, 2)


@pytest.mark.parametrize("error", [RuntimeError, MemoryError])
async def test_a_low_worker_that_cannot_start_fails_one_call(solo, monkeypatch, error):
    def refuse(self):
        monkeypatch.undo()
        raise error("no thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(error, match="no thread"):
        await solo.run(int, mode="low")
    assert await solo.run(same, 1, mode="low") == 1


@pytest.mark.parametrize("imported", ["before", "while frozen"])
def test_a_frozen_clock_stops_nothing_then_or_later(imported):
    pytest.importorskip("freezegun")
    source = """
        import asyncio, sys, threading, freezegun
        if sys.argv[1] == "before":
            import aiocpu

        async def meet():
            count = (await aiocpu.default_runtime().start()).plan.threads + 12
            meeting = threading.Barrier(count)
            await asyncio.gather(*(aiocpu.to_thread(meeting.wait, 20) for _ in range(count)))

        with freezegun.freeze_time("2124-01-01"):
            import aiocpu
            asyncio.run(meet())
        asyncio.run(meet())
        print("met")
    """
    assert run_script(source, imported) == "met"


async def test_streams_reuse_a_thread_which_leaves_when_it_has_been_idle(solo, monkeypatch):
    async def thread_of_a_stream():
        async with solo.stream(lambda: [threading.current_thread()]) as items:
            (thread,) = [item async for item in items]
        return thread

    first = await thread_of_a_stream()
    assert await thread_of_a_stream() is first
    monkeypatch.setattr("aiocpu._workers.threads.stream.IDLE_SECONDS", 1e-4)
    for _ in range(200):  # Some of these meet their thread just as it is leaving.
        last = await thread_of_a_stream()
        time.sleep(1e-4)
    await until(lambda: not (first.is_alive() or last.is_alive()))


async def test_a_new_thread_has_its_stream_however_slow_its_starter_is(solo, monkeypatch):
    def start_and_outwait(*args):
        thread = start_thread(*args)
        thread.join(PATIENCE)
        return thread

    monkeypatch.setattr("aiocpu._workers.threads.stream.IDLE_SECONDS", 1e-4)
    monkeypatch.setattr("aiocpu._workers.threads.stream_pool.start_thread", start_and_outwait)
    async with solo.stream(range, 3) as items:
        assert [item async for item in items] == [0, 1, 2]

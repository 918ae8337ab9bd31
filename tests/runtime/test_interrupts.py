"""Ctrl-C, signal handlers and finalizers can land anywhere in aiocpu's code."""

import asyncio
import contextlib
import dis
import gc
import itertools
import math
import os
import sysconfig
import threading
import time
import weakref

import numpy as np
import pytest

import aiocpu
from aiocpu._loop.outbox import Outbox
from aiocpu._sched.express.calls import CallPath
from aiocpu._sched.guard import Guard

from ..support import (
    PATIENCE,
    Gate,
    at_signal_point,
    cores,
    interrupted_at,
    own_threads,
    posix_only,
    run_script,
    same,
    started,
    turns,
)


async def call(runtime):
    assert await runtime.run(same, 1) == 1


async def calls_in_line(runtime):
    tasks = [asyncio.ensure_future(runtime.run(same, 1)) for _ in range(3)]
    await asyncio.wait(tasks)


async def cancel_queued(runtime):
    tasks = [await started(runtime.run(gate := Gate())), await started(runtime.run(int))]
    tasks[1].cancel()
    gate.open()
    await asyncio.wait(tasks)


async def low_map(runtime):
    assert await runtime.parallel_map(same, [1, 2], progress=same, priority="low") == [1, 2]


async def schedule(runtime):
    async with runtime.schedule(same, 1) as job:
        await job.chunks[0]


async def pipeline(runtime):
    async with runtime.pipeline(iter([1])).map(same) as results:
        assert [item async for item in results] == [1]


async def batcher(runtime):
    async with runtime.batcher(same, max_size=1) as infer:
        assert await infer(1) == 1


async def executor(runtime):
    with runtime.executor() as pool:
        pool.submit(int)
        pool.submit(int).cancel()


async def reconfigure(runtime):
    runtime.stats()
    await runtime.reconfigure(threads=1)


USES = [call, calls_in_line, low_map, schedule, pipeline, batcher, executor, reconfigure]


@pytest.fixture
def loop(new_loop):
    with contextlib.closing(new_loop()) as loop:
        loop.set_exception_handler(lambda *_: None)
        yield loop


def complete(loop, awaitable):
    """Like a prompt, which goes on after Ctrl-C. Other tasks may pass one on later."""
    task = asyncio.ensure_future(awaitable, loop=loop)
    deadline = time.monotonic() + PATIENCE
    while not task.done():
        assert time.monotonic() < deadline
        with contextlib.suppress(KeyboardInterrupt):
            loop.call_soon(loop.stop)
            loop.run_forever()
        time.sleep(1e-6)  # Else this thread has the GIL back before one on an idle core wakes.
    return task


def solo_runtime():
    return aiocpu.Runtime(topology=aiocpu.Topology.synthetic(big=cores(1)), native_threads=None)


def end_tasks(loop):
    """As asyncio.run does."""
    for task in (tasks := asyncio.all_tasks(loop)):
        task.cancel()
    for task in tasks:
        complete(loop, task)


# An interrupt can come between making a coroutine and awaiting it, in any program.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("has_bell", [True, False] if os.name == "posix" else [False])
def test_after_an_interrupt_anywhere_calls_and_closing_still_work(loop, use, has_bell, monkeypatch):
    if not has_bell:
        monkeypatch.setattr("aiocpu._loop.outbox.open_bell", lambda: None)
    runtime = loop.run_until_complete(solo_runtime().start())
    for point in itertools.count():
        with interrupted_at(point) as interrupt:
            complete(loop, use(runtime))
        end_tasks(loop)
        complete(loop, use(runtime)).result()
        if not interrupt.happened:
            break
    assert point > 20
    complete(loop, runtime.aclose()).result()
    assert (runtime.stats().running, runtime.stats().pending) == (0, 0)
    gc.collect()


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_after_an_interrupt_anywhere_in_starting_or_closing_it_can_be_closed(loop):
    async def live(runtime):
        async with runtime:
            pass

    for point in itertools.count():
        runtime = solo_runtime()
        with interrupted_at(point) as interrupt:
            complete(loop, live(runtime))
        end_tasks(loop)
        complete(loop, runtime.aclose()).result()
        assert not own_threads()
        if not interrupt.happened:
            break
    gc.collect()


def test_an_interrupted_drain_still_delivers_the_other_results(loop):
    runtime = loop.run_until_complete(solo_runtime().start())
    for point in itertools.count():
        gate = Gate()
        tasks = [loop.create_task(runtime.run(gate, i)) for i in range(3)]
        tasks.append(loop.create_task(runtime.parallel_map(same, [3], progress=same)))
        complete(loop, turns(2))
        gate.open()
        runtime.executor().submit(int).result(PATIENCE)  # Now the outbox holds all four.
        with interrupted_at(point) as interrupt:
            complete(loop, asyncio.wait(tasks))
        failed = [task for task in tasks if complete(loop, task).exception()]
        assert len(failed) <= 1
        if not interrupt.happened:
            break
    complete(loop, runtime.aclose()).result()


@pytest.mark.parametrize("use", [call, cancel_queued, low_map, batcher, executor])
def test_a_handler_anywhere_may_look_cancel_and_submit(loop, use):
    def handler():
        assert runtime.stats().running >= 1
        assert doomed.cancel()
        added.append(other.submit(same, 1))

    topology = aiocpu.Topology.synthetic(big=[0], little=[1])
    runtime = aiocpu.Runtime("high", topology=topology, pin="none", spill_after=math.inf)
    loop.run_until_complete(runtime.start())
    with runtime.power("low", priority="normal"):
        runtime.executor().submit(gate := Gate())
    other = runtime.executor("high")
    for point in itertools.count():
        with runtime.power("low", priority="normal"):
            doomed, added = runtime.executor().submit(int), []
        with at_signal_point(point, handler) as intrusion:
            task = complete(loop, use(runtime))
        task.result()
        if not intrusion.happened:
            break
        assert added[0].result(PATIENCE) == 1
    doomed.cancel()
    other.submit(int).result(PATIENCE)
    assert runtime.stats().pending == 0
    gate.open()
    complete(loop, runtime.aclose()).result()


def test_a_handler_anywhere_may_cancel_the_calling_task_exactly_once(loop):
    async def careful():
        inside.append(asyncio.current_task())
        with contextlib.suppress(asyncio.CancelledError):
            await runtime.run(same, 1)
            await runtime.parallel_map(same, [1], progress=same)
            await turns(1)
        inside.clear()
        await turns(3)

    def cancel():
        if inside:  # A worker's late wake-up can run aiocpu's code before or after the block.
            inside[0].cancel()

    inside = []
    runtime, logged = loop.run_until_complete(solo_runtime().start()), []
    loop.set_exception_handler(lambda _, context: logged.append(context))
    for point in itertools.count():
        task = loop.create_task(careful())
        with at_signal_point(point, cancel) as intrusion:
            complete(loop, task)
        assert not task.cancelled()
        if not intrusion.happened:
            break
    assert not logged
    complete(loop, runtime.aclose()).result()


def test_a_handler_anywhere_may_shut_an_executor_down_without_hanging(loop):
    def handler():
        try:
            pool.shutdown()
            assert earlier.done()
        except RuntimeError as error:
            refusals.append(str(error))

    runtime, refusals = loop.run_until_complete(solo_runtime().start()), []
    for point in itertools.count():
        pool, gate = runtime.executor(), Gate()
        earlier = pool.submit(gate)
        with (
            at_signal_point(point, lambda: (gate.open(), handler())) as intrusion,
            contextlib.suppress(RuntimeError),
        ):
            pool.submit(int)
        gate.open()
        pool.shutdown()
        if not intrusion.happened:
            break
    assert all("wait=False" in refusal for refusal in refusals)
    complete(loop, runtime.aclose()).result()


@posix_only
def test_a_storm_of_real_signals_hangs_neither_calls_nor_the_exit():
    assert (
        run_script("""
        import asyncio, signal, aiocpu
        runtime = asyncio.run(aiocpu.Runtime().start())
        executor, root, count = runtime.executor(), aiocpu.__path__[0], 0

        def interrupt(number, frame):
            if frame.f_code.co_filename.startswith(root) and frame.f_code.co_name != "__del__":
                runtime.stats()
                raise KeyboardInterrupt
            signal.setitimer(signal.ITIMER_REAL, 7e-5)

        signal.signal(signal.SIGALRM, interrupt)
        for _ in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    executor.submit(int).cancel()
                    executor.submit(int).result()
            except KeyboardInterrupt:
                count += 1
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print(count, asyncio.run(runtime.run(int)))
    """)
        == "500 0"
    )


@pytest.mark.parametrize("function", [Guard.run, CallPath.submit, Outbox._drain])
def test_no_handler_has_a_hole_where_a_loop_turns(function):
    """Some CPythons leave the backward jump after an ``if`` out of the ``try`` around it.

    They look for signals there, so Ctrl-C would skip even a ``finally``.
    """
    code = dis.Bytecode(function)
    jumps = [instruction.offset for instruction in code if instruction.opname == "JUMP_BACKWARD"]
    spans = [range(entry.start, entry.end) for entry in code.exception_entries]
    assert not [jump for jump in jumps if not any(jump in span for span in spans)]


class Page:
    pass


@pytest.mark.skipif(
    sysconfig.get_config_var("Py_GIL_DISABLED") == 1,
    reason="without a GIL, CPython frees what other threads dropped at any point of its owner's",
)
async def test_no_object_is_freed_under_the_schedulers_lock(runtime):
    scheduler, go_on = runtime._session.pool().scheduler, threading.Event()
    freed_under_lock = []

    def tracked(_=None):
        weakref.finalize(page := Page(), lambda: freed_under_lock.append(scheduler.is_held_here()))
        return page

    def load(pair):
        if pair[0] == 3030:  # Its chunk is split, so its earlier items are passed on and dropped.
            assert go_on.wait(PATIENCE)
        return tracked()

    source = ((i, tracked()) for i in range(3100))
    async with runtime.pipeline(source).map(load, concurrency=2, ordered=False) as pages:
        for _ in range(3099):
            await anext(pages)
        go_on.set()
        await anext(pages)

    class Rows(np.ndarray):  # A chunk's rows exist only in its list, which splitting it clears.
        def __del__(self):
            freed_under_lock.append(scheduler.is_held_here())

    def stall(row):
        seen.append(int(row[0]))
        if len(seen) == 3000:
            rest_ran.set()
        assert row[0] != 1000 or rest_ran.wait(PATIENCE)

    rest_ran, seen = threading.Event(), []
    await runtime.parallel_map(stall, np.arange(3000).reshape(-1, 1).view(Rows), threads=2)
    for _ in range(20):
        runtime.executor().submit(tracked, tracked())
        task = await started(runtime.run(tracked, tracked(), abandon_on_cancel=True))
        task.cancel()
    await runtime.aclose()
    gc.collect()
    assert len(freed_under_lock) > 6200
    assert not any(freed_under_lock)

"""Accepted work is done, however its block, its loop or its program ends."""

import asyncio
import concurrent.futures
import contextlib
import gc
import itertools
import os
import queue
import signal
import subprocess
import sys
import threading

import pytest

import aiocpu

from ..support import (
    PATIENCE,
    cancelled,
    child,
    cores,
    own_threads,
    posix_only,
    run_script,
    same,
    script,
    started,
    until,
)

ASYNCIOS_THREADS = min(32, os.cpu_count() + 4)

# Blocks


async def test_a_runtime_stays_open_until_its_last_block_is_left(pair):
    runtime = aiocpu.Runtime(topology=pair)
    async with runtime:
        async with runtime:
            pass
        with contextlib.suppress(KeyboardInterrupt), runtime:
            raise KeyboardInterrupt
        assert await runtime.run(same, 1) == 1
        await runtime.aclose()
        assert not own_threads()
    async with runtime:
        assert await runtime.run(same, 1) == 1
    assert not own_threads()


async def test_a_block_may_begin_while_the_last_one_is_still_closing(pair, gate):
    async def use(fn):
        async with runtime:
            return await runtime.run(fn)

    async def leave_a_call():
        async with runtime:
            calls.append(await started(runtime.run(gate, 1)))

    runtime, calls = aiocpu.Runtime(topology=pair), []
    first = await started(leave_a_call())
    await gate.reached()
    await until(lambda: runtime._session._closed)
    second = await started(use(int))
    gate.open()
    assert await asyncio.gather(first, second, *calls) == [None, 0, 1]
    assert not own_threads()


@pytest.mark.parametrize("count", [1, 2])
async def test_cancelling_one_entry_leaves_the_start_to_the_other(pair, gate, count):
    async def use():
        async with runtime:
            return await runtime.run(same, 1)

    runtime = aiocpu.Runtime(topology=pair, initializer=gate)
    tasks = [await started(use()) for _ in range(2)]
    await gate.reached()
    for task in tasks[:count]:
        task.cancel()
        await asyncio.sleep(0)
    gate.open()
    await cancelled(tasks[0])
    assert await tasks[1] == 1 if count == 1 else await cancelled(tasks[1]) is None
    assert not own_threads()


async def test_a_block_that_is_cancelled_as_it_enters_closes_for_one_that_has_left(pair):
    async def use(fn):
        async with runtime:
            fn()

    runtime = aiocpu.Runtime(topology=pair)
    first = asyncio.create_task(use(lambda: second.cancel()))
    second = asyncio.create_task(use(int))
    await first
    await cancelled(second)
    assert not own_threads()


async def test_a_cancelled_start_is_left_to_a_block_that_is_entering(pair, gate):
    async def use():
        async with runtime:
            return await runtime.run(same, 1)

    runtime = aiocpu.Runtime(topology=pair, initializer=gate)
    start, block = await started(runtime.start()), await started(use())
    await gate.reached()
    start.cancel()
    await asyncio.sleep(0)
    gate.open()
    await cancelled(start)
    assert await block == 1


async def test_a_workers_own_block_may_be_the_last(pair, gate):
    def use():
        with runtime:
            return gate(1)

    async with aiocpu.Runtime(topology=pair) as runtime:
        call = await started(runtime.run(use))
        await gate.reached()
    gate.open()
    assert await call == 1
    await until(lambda: not own_threads())


BLOCKS = {
    "stream": lambda runtime: runtime.stream(itertools.count),
    "pipeline": lambda runtime: runtime.pipeline(itertools.count()).map(abs).transform(iter),
    "as_completed": lambda runtime: runtime.as_completed(abs, range(9999)),
    "schedule": lambda runtime: runtime.schedule(id, 9999, chunk_size=1),
    "batcher": lambda runtime: runtime.batcher(same),
    "runtime": lambda runtime: aiocpu.Runtime(threads=1),
}


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
async def test_a_generator_that_the_collector_finds_runs_its_clean_up(solo, block, caplog):
    async def lines():
        try:
            async with block(solo) as entered:
                yield await anext(aiter(entered)) if hasattr(entered, "__aiter__") else None
        finally:
            is_clean.set()

    is_clean, cycle = asyncio.Event(), [lines()]
    cycle.append(cycle)
    await anext(cycle[0])
    await until(lambda: not solo.stats().running)
    del cycle
    gc.collect()
    await asyncio.wait_for(is_clean.wait(), PATIENCE)
    assert (solo.stats().streams, caplog.text) == (0, "")


# Loops


@pytest.mark.parametrize("is_warm", [False, True], ids=["first use", "later"])
def test_the_end_of_a_loop_runs_the_calls_that_asyncio_would_have_started(new_loop, is_warm):
    def save(number):
        assert is_ending.wait(PATIENCE)
        saved[number] = aiocpu.current_worker().cancelled

    async def notice_the_end():
        try:
            yield
        finally:
            is_ending.set()

    async def main():
        await anext(kept[0])
        kept.extend(asyncio.create_task(aiocpu.to_thread(save, n)) for n in range(100))
        await asyncio.sleep(0)

    is_ending, saved, kept = threading.Event(), {}, [notice_the_end()]
    one_core = aiocpu.Topology.synthetic(big=cores(1))
    runtime = aiocpu.Runtime(topology=one_core, initializer=None if is_warm else is_ending.wait)
    aiocpu.set_default_runtime(runtime)
    with runtime if is_warm else contextlib.nullcontext():
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(main())
        assert saved == dict.fromkeys(range(ASYNCIOS_THREADS), True)
    with runtime:
        aiocpu.set_default_runtime(None)


@pytest.mark.parametrize("is_cancelled", [False, True], ids=["left running", "cancelled"])
def test_the_end_of_a_loop_waits_for_an_abandoned_call(new_loop, default, gate, is_cancelled):
    """The call is held until a thread of the default executor goes to sleep on an empty queue.

    The end of the loop joins that thread. If there is none, the loop ends with the call still held.
    """

    class Watched(concurrent.futures.ThreadPoolExecutor):
        def submit(self, fn, *args):
            def watched():
                sys.setprofile(notice_a_wait)
                try:
                    fn(*args)
                finally:
                    sys.setprofile(None)
                    if not gate.passed:
                        left_early.append(fn)

            return super().submit(watched)

    def notice_a_wait(frame, event, function):
        waits_on = getattr(function, "__self__", None)
        if event == "c_call" and isinstance(waits_on, queue.SimpleQueue) and waits_on.empty():
            gate.open()

    async def main():
        asyncio.get_running_loop().set_default_executor(Watched())
        tasks.append(asyncio.create_task(aiocpu.to_thread(gate)))
        await gate.reached()
        if is_cancelled:
            tasks[0].cancel()
            await cancelled(tasks[0])

    tasks, left_early = [], []
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())
    assert (len(gate.passed), left_early) == (1, [])


async def test_a_call_that_is_cancelled_before_it_starts_still_never_runs(solo, default, gate):
    aiocpu.set_default_runtime(solo)
    running, waiting = [await started(aiocpu.to_thread(gate, n)) for n in range(2)]
    waiting.cancel()
    gate.open()
    await cancelled(waiting)
    await running
    await solo.run(int)
    assert gate.arrived == [0]


# Programs

START = """
import asyncio, atexit, multiprocessing, os, threading, time, warnings
def submit(fn=lambda: save()):
    aiocpu.default_runtime().executor().submit(fn)
def save(file=None):
    time.sleep(0.1)
    print("saved", file=file, flush=True)
def in_a_child(fn):
    warnings.filterwarnings("ignore", ".*multi-threaded")
    (child := multiprocessing.get_context("fork").Process(target=fn)).start()
    child.join()
def after_the_main_thread():
    threading.Thread(target=lambda: (threading.main_thread().join(), submit())).start()
"""
ENDINGS = {
    "a future, before exit handlers": """
import aiocpu
atexit.register((file := open(os.dup(1), "w")).close)
submit(lambda: save(file))
""",
    "a future from an exit handler that comes after ours": """
atexit.register(submit)
import aiocpu
""",
    "a first call on a loop that is only stopped": """
import aiocpu
loop = asyncio.new_event_loop()
task = loop.create_task(aiocpu.to_thread(save))
loop.run_until_complete(asyncio.sleep(0))
atexit.register(os._exit, 0)
""",
    "the error of a call whose loop pauses on another thread": """
import aiocpu
def fail():
    has_begun.set()
    threading.main_thread().join(0.3)
    raise KeyError
def serve():
    loop = asyncio.new_event_loop()
    task = loop.create_task(aiocpu.to_thread(fail))
    loop.run_until_complete(asyncio.to_thread(has_begun.wait))
    has_paused.set()
    threading.main_thread().join()
    try:
        loop.run_until_complete(task)
    except KeyError:
        save()
    loop.close()
has_begun, has_paused = threading.Event(), threading.Event()
threading.Thread(target=serve).start()
has_paused.wait()
""",
    "a thread that a call starts": """
import aiocpu
with aiocpu.Runtime() as runtime:
    runtime.blocking.run(lambda: threading.Thread(target=save).start())
""",
}
FORKED_ENDINGS = {
    "a future in a child": "import aiocpu; in_a_child(submit)",
    "a late future in a child": """
import aiocpu
in_a_child(lambda: (aiocpu.default_runtime().blocking.run(int), after_the_main_thread()))
""",
}


@pytest.mark.parametrize(
    "ending",
    [
        *ENDINGS.values(),
        *(pytest.param(each, marks=posix_only) for each in FORKED_ENDINGS.values()),
    ],
    ids=[*ENDINGS, *FORKED_ENDINGS],
)
def test_a_program_ends_after(ending):
    assert run_script(START + ending) == "saved"


INTERRUPTED = """
import asyncio, signal, sys, threading
import aiocpu

def read_late(*args, read=aiocpu.Topology.read):
    is_reading.set()
    is_exiting.wait()
    if threading.current_thread().name == "aiocpu-probe":  # No exit hook waits for this one.
        threading.main_thread().join()
    eval("0")  # as does importing any module that has a dataclass or a named tuple
    print("read", flush=True)
    return read(*args)

async def main():
    task = asyncio.create_task({call})
    await asyncio.to_thread(is_reading.wait)
    signal.raise_signal(signal.SIGINT)
    await task

is_reading, is_exiting, aiocpu.Topology.read = threading.Event(), threading.Event(), read_late
threading._register_atexit(is_exiting.set)
signal.signal(signal.SIGINT, signal.default_int_handler)
asyncio.run(main())
"""


@posix_only
@pytest.mark.parametrize("call", ["aiocpu.to_thread(int)", "aiocpu.probe()"])
def test_ctrl_c_during_a_start_ends_the_program_by_sigint(call):
    with child(script(INTERRUPTED.format(call=call))) as process:
        output, errors = process.communicate(timeout=3 * PATIENCE)
    assert (process.returncode, output) == (-signal.SIGINT, "read\n"), errors


@pytest.mark.parametrize(
    ("flags", "typed"),
    [
        (["-i"], "import aiocpu\nraise KeyboardInterrupt\npass\n"),
        (["-"], "import aiocpu, code\ncode.InteractiveInterpreter().runsource(PRESS)\n"),
    ],
    ids=["prompt", "embedded"],
)
def test_a_ctrl_c_that_a_prompt_has_outlived_leaves_the_status_alone(flags, typed):
    def status(typed):
        typed = f"PRESS = 'raise KeyboardInterrupt'\n{typed}"
        with child([sys.executable, *flags], stdin=subprocess.PIPE) as process:
            _, errors = process.communicate(typed, timeout=3 * PATIENCE)
        assert "KeyboardInterrupt" in errors
        return process.returncode

    # That is 0, except that Python 3.14's own prompt dies by SIGINT afterwards.
    assert status(typed) == status(typed.replace("aiocpu", "os"))


async def test_no_thread_that_users_code_starts_is_a_daemon_by_default(pair):
    def note(*_):
        daemons.append(threading.Thread().daemon)
        return ()

    daemons = []
    async with aiocpu.Runtime(topology=pair, initializer=note) as runtime:
        await runtime.parallel_map(note, map(note, [0]))
        async with runtime.pipeline(map(note, [0])).flat_map(note) as results:
            assert [item async for item in results] == []
    assert len(daemons) >= 6 and not any(daemons)

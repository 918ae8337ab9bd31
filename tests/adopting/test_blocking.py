"""`with Runtime()` and `runtime.blocking`, from outside the pool and from its own workers."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import signal
import subprocess
import threading

import numpy as np
import pytest

import aiocpu
from aiocpu._sched.express import calls as call_path

from .. import support
from ..support import (
    PATIENCE,
    Gate,
    cancelled,
    child,
    interrupted_at,
    own_threads,
    posix_only,
    same,
    script,
    started,
    until,
)


def fill(start, stop, out):
    out[start:stop] += 1


def by_steps(runtime, **options):
    out = np.zeros(6, int)
    runtime.blocking.run_steps(*[aiocpu.Step(fill, 6, out)] * 3, **options)
    return out.sum()


USES = {
    "run": lambda r, **o: r.blocking.run(pow, 18, 1, **o),
    "small map": lambda r, **o: sum(r.blocking.parallel_map(abs, [-9, 9], **o)),
    "large map": lambda r, **o: (
        sum(r.blocking.parallel_map(bool, range(-18, 0), **o))
        + sum(r.blocking.parallel_map(int, [0] * 5000, **o))
    ),
    "fixed chunks": lambda r, **o: sum(r.blocking.parallel_map(abs, [-1] * 18, chunk_size=4, **o)),
    "empty map": lambda r, **o: 18 + len(r.blocking.parallel_map(abs, [], **o)),
    "kernel": lambda r, **o: sum(r.blocking.parallel_for(lambda w: w.size, 18, **o)),
    "static": lambda r, **o: sum(
        r.blocking.parallel_for(lambda w: w.size, 18, strategy="static", **o)
    ),
    "array": lambda r, **o: r.blocking.map_array(np.abs, -np.ones(18), chunk_size=2, **o).sum(),
    "steps": by_steps,
}
each_use = pytest.mark.parametrize("use", USES.values(), ids=USES)


def thread_name(*_):
    return threading.current_thread().name


@each_use
def test_it_needs_no_loop(pair, use):
    with aiocpu.Runtime(topology=pair) as runtime:
        assert use(runtime) == 18
    assert not own_threads()
    with pytest.raises(aiocpu.RuntimeClosed):
        use(runtime)


async def test_it_works_on_a_thread_whose_loop_is_running(pair):
    with aiocpu.Runtime(topology=pair) as runtime, runtime.power("low"):
        assert runtime.blocking.run(thread_name).endswith("-low")
        assert await runtime.run(same, 1) == 1


@pytest.mark.parametrize("name", ["run", "parallel_map", "parallel_for", "map_array", "run_steps"])
def test_it_has_the_async_methods_arguments(name):
    runtime = aiocpu.Runtime()
    blocking, awaited = (inspect.signature(getattr(r, name)) for r in (runtime.blocking, runtime))
    assert str(blocking) == str(awaited).replace("features.", "")


async def test_errors_and_progress_reach_the_calling_thread(runtime):
    heard = []

    def hear(count):
        heard.append((count, threading.current_thread()))

    for items in (range(3), range(5000)):
        heard.clear()
        runtime.blocking.parallel_map(abs, items, progress=hear)
        assert sum(count for count, _ in heard) == len(items)
        assert {thread for _, thread in heard} == {threading.current_thread()}
    heard.clear()
    runtime.blocking.map_array(np.abs, np.ones(9), chunk_size=2, progress=hear)
    assert sum(count for count, _ in heard) == 9
    with pytest.raises(ZeroDivisionError):
        runtime.blocking.parallel_map(abs, range(5000), progress=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runtime.blocking.parallel_map(divmod, [1, 1], [1, 0])
    found = runtime.blocking.parallel_map(int, ["1", "x"], return_exceptions=True)
    assert list(map(type, found)) == [int, ValueError]
    with pytest.raises(TypeError, match="abandon_on_cancel"):
        runtime.blocking.run(int, abandon_on_cancel=True)


def test_leaving_the_block_waits_for_accepted_work(pair):
    with aiocpu.Runtime(topology=pair) as runtime:
        futures = [runtime.executor().submit(same, i) for i in range(50)]
    assert [future.result(0) for future in futures] == [*range(50)]


@posix_only
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_starts_no_further_item_and_a_second_does_not_wait(presses):
    source = """
        import signal, sys, time, aiocpu

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        ran = []

        def work(item):
            ran.append(item)
            print("running", flush=True)
            while not aiocpu.current_worker().cancelled:
                time.sleep(0.001)
            print("cancelled", flush=True)
            sys.stdin.readline()
            ran.append("ended")

        with aiocpu.Runtime(threads=1) as runtime:
            try:
                runtime.blocking.parallel_map(work, range(9))
            except KeyboardInterrupt:
                print(ran, flush=True)
    """
    with child(script(source), stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "cancelled\n"
        if presses == 2:
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "[0]\n"
        rest = "" if presses == 2 else "[0, 'ended']\n"
        assert process.communicate("\n", PATIENCE) == (rest, "")


@pytest.mark.parametrize("name", ["run", "small map", "fixed chunks", "steps"])
def test_ctrl_c_at_any_point_leaves_the_runtime_sound(pair, name):
    with aiocpu.Runtime(topology=pair) as runtime:
        for point in range(1000):
            with interrupted_at(point) as intrusion:
                USES[name](runtime)
            assert USES[name](runtime) == 18
            if not intrusion.happened:
                break
        assert 10 < point < 999
    assert not own_threads()


@pytest.mark.parametrize("step", ["start", "close"])
def test_ctrl_c_at_any_point_of_starting_or_closing_leaves_it_usable(pair, step, monkeypatch):
    def wait_for_work():
        while True:
            with contextlib.suppress(aiocpu.RuntimeClosed):  # It may still be closing.
                return runtime.blocking.run(abs, -1)

    # A Future's methods count too: Ctrl-C can leave its lock held.
    monkeypatch.setattr(support, "PACKAGE", (support.PACKAGE, concurrent.futures._base.__file__))
    monkeypatch.setattr(aiocpu._default, "_default", {})
    aiocpu.set_default_runtime(runtime := aiocpu.Runtime(topology=pair))
    for point in range(1000):
        if step == "close":
            runtime.__enter__()
        with interrupted_at(point) as intrusion:
            runtime.__enter__() if step == "start" else runtime.__exit__(None, None, None)
        assert wait_for_work() == 1
        runtime.__exit__(None, None, None)
        if not intrusion.happened:
            break
    assert 10 < point < 999
    assert not own_threads()


# From the runtime's own workers


@each_use
@pytest.mark.parametrize("options", [{}, {"mode": "low"}, {"priority": "high"}], ids=str)
async def test_every_worker_may_nest_at_once(runtime, use, options):
    all_are_inside = threading.Barrier(2)

    def outer():
        all_are_inside.wait(PATIENCE)
        return use(runtime, **options)

    assert await runtime.broadcast(outer) == [18, 18]


@each_use
async def test_a_nested_job_needs_no_other_worker(runtime, gate, use):
    other = await started(runtime.run(gate))
    await gate.reached()
    assert await runtime.run(use, runtime) == 18
    gate.open()
    await other


@pytest.mark.parametrize("outer", [1, 2, "auto"])
@pytest.mark.parametrize("inner", [1, 2, "auto"])
async def test_wide_calls_nest(runtime, outer, inner):
    def call():
        own = aiocpu.current_worker()
        nested = runtime.blocking.parallel_map(
            lambda _: aiocpu.current_worker().native_threads, range(4), native_threads=inner
        )
        assert aiocpu.current_worker().cpus == own.cpus
        return len(nested)

    calls = [runtime.run(call, native_threads=outer) for _ in range(4)]
    assert await asyncio.gather(*calls) == [4] * 4


async def test_nesting_goes_to_any_depth(runtime):
    def fibonacci(n):
        return n if n < 2 else sum(runtime.blocking.parallel_map(fibonacci, [n - 1, n - 2]))

    assert await runtime.run(fibonacci, 12) == 144


async def test_endless_nesting_is_a_recursion_error_and_no_more(solo):
    def descend():
        solo.blocking.run(descend)

    with pytest.raises(RecursionError):
        await solo.run(descend)
    assert await solo.run(same, 1) == 1
    assert solo.stats().pending == 0


async def test_an_idle_worker_helps(runtime):
    both = threading.Barrier(2)

    def meet(_):
        both.wait(PATIENCE)
        return thread_name()

    assert len(set(await runtime.run(runtime.blocking.parallel_map, meet, range(2)))) == 2


async def test_the_waiting_worker_runs_nothing_else(solo, gate):
    order = []

    def outer():
        gate()
        solo.blocking.parallel_map(order.append, range(300), chunk_size=1)

    first = await started(solo.run(outer))
    await gate.reached()
    second = await started(solo.run(order.append, "other", priority="high"))
    gate.open()
    await asyncio.gather(first, second)
    assert order == [*range(300), "other"]


async def test_the_outer_call_keeps_its_scratch_its_context_and_its_worker(solo):
    variable = contextvars.ContextVar("variable")

    def scribble(value):
        aiocpu.current_worker().scratch(8, np.uint8)[:] = value
        seen = variable.get(None)
        variable.set(value)
        return seen

    def outer():
        scratch = aiocpu.current_worker().scratch(8, np.uint8)
        scratch[:] = 1
        variable.set(1)
        return solo.blocking.run(scribble, 2), set(scratch), variable.get()

    assert await solo.run(outer) == (1, {1}, 1)


async def test_a_nested_job_has_the_outer_calls_priority(solo):
    chunks = []
    with solo.observe(chunks.append):
        await solo.run(solo.blocking.run, int, priority="high")
        await until(lambda: len(chunks) == 2)
    assert [chunk.priority for chunk in chunks] == ["high", "high"]


async def test_a_nested_job_can_be_isolated(solo):
    def outer():
        return solo.blocking.run(os.getpid, isolate=True)

    assert await solo.run(outer) == await solo.run(os.getpid, isolate=True) != os.getpid()


async def test_cancelling_the_outer_call_cancels_the_nested_one(solo, gate):
    raised = []

    def outer():
        try:
            solo.blocking.run(solo.blocking.parallel_map, gate, range(9))
        except concurrent.futures.CancelledError as error:
            raised.append(error)
            raise

    task = await started(solo.run(outer))
    await gate.reached()
    task.cancel()
    await asyncio.sleep(0)
    gate.open()
    await cancelled(task)
    assert (gate.arrived, len(raised)) == ([0], 1)


async def test_neither_closing_nor_overload_refuses_a_nested_job(pair):
    gate = Gate()

    def outer():
        gate()
        with runtime.power("high"):
            return runtime.blocking.parallel_map(abs, [-1, -2])

    async with aiocpu.Runtime(topology=pair, max_pending=0, max_queue_wait=0) as runtime:
        calls = [await started(runtime.run(outer)) for _ in range(2)]
        await gate.reached(2)
        closing = await started(runtime.aclose())
        gate.open()
        assert await asyncio.gather(*calls, closing) == [[1, 2], [1, 2], None]


async def test_a_nested_job_outlasts_its_workers_retirement(runtime, gate):
    def outer():
        return runtime.blocking.parallel_map(gate, range(6), chunk_size=1)

    calls = await started(runtime.broadcast(outer))
    await gate.reached(2)
    await runtime.reconfigure(cpus=runtime.plan.cpus[:1])
    gate.open()
    assert await calls == [[*range(6)]] * 2


async def test_a_worker_that_waits_for_another_runtime_just_blocks(solo, runtime):
    inner = await solo.run(runtime.blocking.run, threading.current_thread)
    assert inner in await runtime.broadcast(threading.current_thread)


async def test_a_nested_jobs_progress_is_still_inside_the_outer_call(solo):
    def report(_):
        solo.executor().submit(int)

    with pytest.raises(RuntimeError, match="own workers"):
        await solo.run(lambda: solo.blocking.parallel_map(abs, [1], progress=report))


async def test_a_finalizer_on_an_idle_worker_is_refused(runtime, monkeypatch):
    class Result:
        def __del__(self):
            try:
                outcomes.append(runtime.blocking.parallel_map(abs, range(900)))
            except RuntimeError as error:
                outcomes.append(str(error))

    def leave_a_finalizer():  # for just after this worker's boundary
        finish = call_path.become_idle
        monkeypatch.setattr(call_path, "become_idle", lambda *args: (finish(*args), Result())[0])

    outcomes = []
    await runtime.run(leave_a_finalizer)
    assert "finalizer" in outcomes[0]


def test_an_initializer_is_refused(pair):
    runtime = aiocpu.Runtime(topology=pair, initializer=lambda: runtime.blocking.run(int))
    with pytest.raises(RuntimeError, match="own workers"), runtime:
        pass
    assert not own_threads()

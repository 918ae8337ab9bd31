"""`install` moves a loop's offloading to a runtime, and each way of offloading keeps its rules."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import gc
import importlib
import math
import threading
import weakref

import anyio
import anyio.from_thread
import anyio.to_thread
import pytest

import aiocpu
from aiocpu._loop.abandoned import ASYNCIOS_THREADS

from ..support import PATIENCE, Gate, cancelled, cpu, run_script, started, turns, until

BACKEND = importlib.import_module("anyio._backends._asyncio")


async def in_executor(fn, *args):
    return await asyncio.get_running_loop().run_in_executor(None, fn, *args)


WAYS = {"asyncio": asyncio.to_thread, "executor": in_executor, "anyio": anyio.to_thread.run_sync}
each_way = pytest.mark.parametrize("offload", WAYS.values(), ids=WAYS.keys())


def is_ours():
    return threading.current_thread().name.startswith("aiocpu")


@pytest.fixture(params=[None, 0], ids=["plain", "spilling"])
async def installed(request, pair):
    async with aiocpu.Runtime(topology=pair, spill_after=request.param) as runtime:
        with aiocpu.install(runtime):
            yield runtime


@each_way
async def test_calls_run_here_while_it_is_open(default, offload):
    loop, anyios = asyncio.get_running_loop(), dict(vars(BACKEND))
    before = dict(vars(loop)).keys()
    assert not await offload(is_ours)
    async with aiocpu.install() as installation:
        assert await offload(is_ours)
    installation.close()
    assert not await offload(is_ours)
    assert {name: getattr(BACKEND, name) for name in anyios} == anyios
    assert vars(loop).keys() == before


@each_way
async def test_they_run_in_the_callers_mode_and_context(duo, offload):
    user, (big, little) = contextvars.ContextVar("user"), duo.topology.allowed
    user.set("someone")
    with aiocpu.install(duo):
        for mode, expected in (("high", big), ("low", little)):
            with duo.power(mode):
                assert await offload(cpu) == expected
        assert await offload(user.get) == "someone"


class Falsy(Exception):
    def __bool__(self):
        return False


@each_way
@pytest.mark.parametrize("error", [ValueError("bad"), Falsy(), SystemExit(3), TimeoutError()])
async def test_errors_arrive_as_they_are(installed, offload, error):
    def fail():
        raise error

    with pytest.raises(type(error)):
        await offload(fail)
    with pytest.raises(RuntimeError, match="StopIteration"):
        await offload(next, iter(()))


@pytest.mark.parametrize("mode", ["high", "full", "low"])
@pytest.mark.parametrize(
    ("offload", "threads"),
    [(asyncio.to_thread, ASYNCIOS_THREADS), (anyio.to_thread.run_sync, 60)],
    ids=["asyncio", "anyio"],
)
async def test_as_many_calls_have_threads_as_in_the_replaced_pool(
    installed, offload, threads, mode
):
    anyio.to_thread.current_default_thread_limiter().total_tokens = threads
    everyone = threading.Barrier(threads)
    with installed.power(mode):
        await asyncio.gather(*(offload(everyone.wait, PATIENCE) for _ in range(threads)))


@pytest.mark.parametrize("mode", ["full", "low"])
async def test_even_if_they_compute_and_other_work_is_ahead(installed, mode):
    def compute_until(is_over):
        while not is_over():
            pass

    arrived, count = [], 8
    with installed.power(mode):
        ahead = [
            await started(installed.run(compute_until, lambda: len(arrived) == count))
            for _ in range(8)
        ]
        meet = functools.partial(compute_until, lambda: len(arrived) == count)
        calls = (
            anyio.to_thread.run_sync(lambda: (arrived.append(1), meet())) for _ in range(count)
        )
        try:
            async with asyncio.timeout(PATIENCE):
                await asyncio.shield(asyncio.gather(*calls, *ahead))
        finally:
            count = len(arrived)


async def test_a_larger_default_executor_is_matched_and_is_back_afterwards(runtime):
    loop, everyone = asyncio.get_running_loop(), threading.Barrier(45)
    loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(45, "own"))
    with aiocpu.install(runtime):
        await asyncio.gather(*(asyncio.to_thread(everyone.wait, PATIENCE) for _ in range(45)))
    assert (await asyncio.to_thread(threading.current_thread)).name.startswith("own")


@pytest.mark.parametrize("options", [{"max_workers": 1}, {"initializer": int}])
async def test_one_that_keeps_calls_apart_or_prepares_threads_keeps_its_calls(runtime, options):
    executor = concurrent.futures.ThreadPoolExecutor(**options)
    asyncio.get_running_loop().set_default_executor(executor)
    with aiocpu.install(runtime):
        assert [await WAYS[way](is_ours) for way in ("asyncio", "anyio")] == [False, True]


@each_way
async def test_a_thread_that_a_call_starts_is_a_daemon_if_it_would_have_been(solo, offload):
    def is_daemon():
        return threading.Thread().daemon

    expected = await offload(is_daemon)
    with aiocpu.install(solo):
        assert [await offload(is_daemon), await solo.run(is_daemon)] == [expected, False]


async def test_asyncios_excess_calls_wait_and_can_be_cancelled(runtime, gate):
    with aiocpu.install(runtime):
        calls = [await started(asyncio.to_thread(gate, i)) for i in range(ASYNCIOS_THREADS + 2)]
        await gate.reached(ASYNCIOS_THREADS)
        for task in (calls.pop(0), calls.pop()):
            task.cancel()
            await cancelled(task)  # at once, though the first is still running
        gate.open()
        await asyncio.gather(*calls)
    await runtime.aclose()
    assert sorted(gate.passed) == [*range(ASYNCIOS_THREADS + 1)]


async def test_sleeping_handlers_leave_threads_for_the_drop_in(default, gate):
    with aiocpu.install():
        anyio.to_thread.current_default_thread_limiter().total_tokens = 50
        calls = asyncio.gather(*(anyio.to_thread.run_sync(gate) for _ in range(50)))
        await gate.reached(50)
        async with asyncio.timeout(5):  # The deadlock breaker would take 10 s here.
            await aiocpu.to_thread(gate.open)
        await calls


async def test_anyios_limiter_still_limits(installed, gate):
    limiter = anyio.CapacityLimiter(1)
    calls = [await started(anyio.to_thread.run_sync(gate, i, limiter=limiter)) for i in range(2)]
    await gate.reached()
    await until(lambda: limiter.statistics().tasks_waiting == 1)
    assert installed.stats().running == 1
    gate.open()
    assert await asyncio.gather(*calls) == [0, 1]


@pytest.mark.parametrize("abandons", [False, True])
async def test_anyios_cancellation_waits_unless_it_abandons(installed, gate, abandons):
    async def call():
        with scope:
            await anyio.to_thread.run_sync(gate, abandon_on_cancel=abandons)

    scope = anyio.CancelScope()
    task = await started(call())
    await gate.reached()
    scope.cancel()
    await turns()
    assert task.done() == abandons
    gate.open()
    await task


async def test_from_thread_finds_its_loop_and_its_scope_only_during_the_call(installed):
    def call_back():
        anyio.from_thread.run_sync(scope.cancel)
        with pytest.raises(asyncio.CancelledError):
            anyio.from_thread.check_cancelled()
        return is_ours()

    nested = functools.partial(anyio.from_thread.run, anyio.to_thread.run_sync, is_ours)
    assert await asyncio.gather(*(anyio.to_thread.run_sync(nested) for _ in range(8))) == [True] * 8
    with anyio.CancelScope() as scope:
        answer = await anyio.to_thread.run_sync(call_back)
    assert answer
    with pytest.raises(RuntimeError, match="AnyIO worker"):
        await installed.broadcast(anyio.from_thread.run_sync, int)


@each_way
async def test_the_runtimes_limits_refuse_none_of_them(pair, offload, gate):
    async with aiocpu.Runtime(topology=pair, max_pending=0, max_queue_wait=0) as runtime:
        with aiocpu.install(runtime), runtime.power("low"):
            calls = [await started(offload(gate, i)) for i in range(12)]
            gate.open()
            assert await asyncio.gather(*calls) == [*range(12)]


@each_way
async def test_after_the_runtime_closes_they_go_where_they_went_before(runtime, offload):
    with aiocpu.install(runtime):
        await runtime.aclose()
        assert not await offload(is_ours)
        await runtime.start()
        assert await offload(is_ours)


@each_way
async def test_the_newest_is_in_force_and_any_may_close_first(duo, solo, offload):
    older, newer = aiocpu.install(solo), aiocpu.install(duo)
    with duo.power("low"):
        assert await offload(cpu) == duo.topology.allowed[1]
        older.close()
        assert await offload(cpu) == duo.topology.allowed[1]
    newer.close()
    assert not await offload(is_ours)


@each_way
async def test_other_loops_are_left_alone(installed, offload):
    with concurrent.futures.ThreadPoolExecutor(1) as own:
        loop = asyncio.get_running_loop()
        assert not await loop.run_in_executor(own, is_ours)
        assert not await loop.run_in_executor(own, asyncio.run, offload(is_ours))


async def test_a_default_executor_that_is_set_later_is_used(installed):
    asyncio.get_running_loop().set_default_executor(concurrent.futures.ThreadPoolExecutor(1))
    assert not await asyncio.to_thread(is_ours)


@each_way
async def test_stats_name_the_function_and_nothing_is_kept(installed, offload):
    def handle(argument):
        return gate(argument)

    gate, argument = Gate(), Gate()
    task = await started(offload(handle, argument))
    await gate.reached()
    if offload is not asyncio.to_thread:  # It hands over `Context.run`.
        assert "handle" in [w.function for w in installed.stats().workers]
    gate.open()
    await task
    reference = weakref.ref(argument)
    gate = task = argument = None
    await until(lambda: (gc.collect(), reference() is None)[1])


@pytest.mark.parametrize("closes", [False, True])
def test_the_loops_end_waits_for_background_calls_and_refuses_more(new_loop, closes):
    async def main():
        installation = aiocpu.install(runtime)
        loop.run_in_executor(None, gate, "never awaited")
        tasks.append(asyncio.create_task(asyncio.to_thread(gate, "cancelled")))
        await asyncio.sleep(0)
        if closes:
            installation.close()

    async def open_once_shutdown_waits():
        shutdown = await started(loop.shutdown_default_executor())
        await turns()
        assert not shutdown.done()
        gate.open()
        await shutdown
        with pytest.raises(RuntimeError, match="shutdown"):
            await asyncio.to_thread(int)

    gate, tasks = Gate(), []
    with aiocpu.Runtime() as runtime, contextlib.closing(new_loop()) as loop:
        loop.run_until_complete(main())
        tasks[0].cancel()  # as `asyncio.run` does, while the loop is stopped
        loop.run_until_complete(open_once_shutdown_waits())
        assert sorted(gate.passed) == ["cancelled", "never awaited"]


def test_calls_finish_at_exit_though_their_loop_was_only_closed():
    assert run_script("""
        import asyncio, atexit, threading, aiocpu

        async def main():
            aiocpu.install()
            ending = lambda: (threading.main_thread().join(0.2), print("call"))
            asyncio.get_running_loop().run_in_executor(None, ending)

        atexit.register(print, "handler")
        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
        loop.close()
    """).split() == ["call", "handler"]


def test_an_abandoned_anyio_call_holds_up_the_exit_only_if_it_would_have():
    source = """
        import asyncio, contextlib, sys, threading, anyio, aiocpu
        from aiocpu._install.anyio_pool import has_daemon_threads

        def block():
            has_begun.set()
            threading.Event().wait(None if has_daemon_threads() else 0)

        async def main():
            with aiocpu.install() if sys.argv[1] == "installed" else contextlib.nullcontext():
                call = anyio.to_thread.run_sync(block, abandon_on_cancel=True)
                task = asyncio.create_task(call)
                await asyncio.to_thread(has_begun.wait)
                task.cancel()

        has_begun = threading.Event()
        asyncio.run(main())
        print("ended")
    """
    assert [run_script(source, way) for way in ("plain", "installed")] == ["ended"] * 2


async def test_mistakes_are_named(pair):
    with pytest.raises(TypeError, match="not a Runtime"):
        aiocpu.install("low")
    with pytest.raises(aiocpu.RuntimeClosed, match="not started"):
        aiocpu.install(aiocpu.Runtime())
    with pytest.raises(RuntimeError, match="lifespan"):
        await asyncio.to_thread(aiocpu.install)
    async with aiocpu.Runtime(topology=pair, spill_after=math.inf) as runtime:
        with pytest.raises(ValueError, match="spill_after"):
            aiocpu.install(runtime)


@pytest.mark.parametrize("name", ["claim_worker_thread", "threadlocals"])
async def test_an_anyio_with_other_internals_is_refused_whole(runtime, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.delattr(BACKEND, name)
        with pytest.raises(RuntimeError, match=f"anyio .*{name}.*Upgrade aiocpu"):
            aiocpu.install(runtime)
    assert not await asyncio.to_thread(is_ours)


def test_the_runtimes_executor_can_be_a_loops_default(new_loop):
    async def main():
        asyncio.get_running_loop().set_default_executor(runtime.executor())
        asyncio.get_running_loop().run_in_executor(None, done.append, "in the background")
        return await asyncio.to_thread(is_ours)

    done = []
    with aiocpu.Runtime() as runtime:
        with asyncio.Runner(loop_factory=new_loop) as runner:
            assert runner.run(main())
        assert (done, runtime.blocking.run(abs, -1)) == (["in the background"], 1)

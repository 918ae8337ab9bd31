"""`to_thread`, `offload` and the runtime behind them."""

import asyncio
import concurrent.futures
import contextvars
import functools
import gc
import inspect
import os
import threading

import pytest

import aiocpu

from ..support import (
    PATIENCE,
    cancelled,
    own_threads,
    posix_only,
    run_script,
    same,
    started,
    turns,
    until,
)

pytestmark = pytest.mark.usefixtures("default")
both = pytest.mark.parametrize("to_thread", [asyncio.to_thread, aiocpu.to_thread])


def thread_name():
    return threading.current_thread().name


@both
async def test_every_keyword_goes_to_the_function(to_thread):
    keywords = {"fn": 1, "func": 2, "mode": 3, "isolate": 4, "abandon_on_cancel": 5, "self": 6}
    assert await to_thread(lambda *a, **k: (a, k), 0, **keywords) == ((0,), keywords)


@both
async def test_the_function_sees_a_copy_of_the_context(to_thread):
    variable = contextvars.ContextVar("variable")
    variable.set("caller's")
    assert await to_thread(lambda: (variable.get(), variable.set("its own"))[0]) == "caller's"
    assert variable.get() == "caller's"


@both
async def test_a_cancelled_await_ends_at_once_and_the_call_goes_on(to_thread, gate):
    task = await started(to_thread(gate, 1))
    await gate.reached()
    task.cancel()
    await cancelled(task)
    assert not gate.passed
    gate.open()
    await until(lambda: gate.passed)


@both
async def test_a_worker_may_call_back_into_the_loop(to_thread, default):
    loop, callers = asyncio.get_running_loop(), len(default.plan.cpus)
    all_are_inside = threading.Barrier(callers)

    def outer(i):
        all_are_inside.wait(PATIENCE)
        return asyncio.run_coroutine_threadsafe(to_thread(same, i), loop).result(PATIENCE)

    if to_thread is asyncio.to_thread and callers >= 32:
        pytest.skip("asyncio's own pool would deadlock")
    assert await asyncio.gather(*(to_thread(outer, i) for i in range(callers))) == [*range(callers)]


@both
async def test_a_worker_may_run_a_loop_of_its_own(to_thread):
    def descend(depth):
        return depth and 1 + asyncio.run(to_thread(descend, depth - 1))

    assert await to_thread(descend, 4) == 4


@both
async def test_a_thread_that_the_function_starts_is_no_daemon(to_thread, solo):
    assert not (await to_thread(threading.Thread)).daemon
    assert not (await solo.run(threading.Thread)).daemon


async def test_to_other_threads_a_busy_worker_is_still_a_daemon(gate):
    task = await started(aiocpu.to_thread(gate))
    await gate.reached()
    assert all(thread.daemon for thread in threading.enumerate() if thread.name in own_threads())
    gate.open()
    await task


async def test_abandoned_calls_leave_the_loops_executor_free(gate):
    asyncio.get_running_loop().set_default_executor(concurrent.futures.ThreadPoolExecutor(2))
    calls = asyncio.gather(*(aiocpu.to_thread(gate) for _ in range(4)), return_exceptions=True)
    await gate.reached(4)
    calls.cancel()
    await cancelled(calls)
    assert await asyncio.wait_for(asyncio.to_thread(same, 1), PATIENCE / 2) == 1
    gate.open()


async def test_an_error_that_meets_a_cancellation_is_logged_at_debug_level(default, caplog):
    caplog.set_level("DEBUG", "aiocpu")
    await default.start()
    task = asyncio.ensure_future(aiocpu.to_thread(divmod, 1, 0))
    await asyncio.sleep(0)
    while default.stats().running:  # The loop must not hear of it first.
        pass
    task.cancel()
    await cancelled(task)
    assert [(r.levelname, r.exc_info[0]) for r in caplog.records] == [("DEBUG", ZeroDivisionError)]


def test_it_works_while_a_test_has_mocked_open():
    source = """
        import asyncio, aiocpu
        from unittest import mock

        def read():
            import sqlite3  # A new library, which is searched for.
            with open("settings.txt") as file:
                return file.read()

        with mock.patch("builtins.open", mock.mock_open(read_data="text")) as mocked:
            print(asyncio.run(aiocpu.to_thread(read)), mocked.call_count)
    """
    assert run_script(source) == "text 1"


@both
async def test_an_error_after_a_cancellation_is_no_warning(to_thread, default, gate, caplog):
    task = await started(to_thread(lambda: gate() / 0))
    await gate.reached()
    task.cancel()
    gate.open()
    await cancelled(task)
    await default.aclose()
    assert not caplog.records


@both
async def test_the_loop_ends_after_the_calls_that_it_has_abandoned(to_thread, new_loop):
    def save():
        has_begun.set()
        assert loop_is_ending.wait(PATIENCE)
        # That needs a loop, and one that has several turns left.
        saved.append(asyncio.run_coroutine_threadsafe(turns(), loops[0]).result(PATIENCE))

    async def notice_the_end():
        try:
            yield
        finally:
            loop_is_ending.set()

    async def main():
        loops.extend([asyncio.get_running_loop(), notice_the_end(), await started(to_thread(save))])
        await anext(loops[1])
        await until(has_begun.is_set)

    def run():
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.run(main())
        return saved.copy()

    has_begun, loop_is_ending, loops, saved = threading.Event(), threading.Event(), [], []
    assert await asyncio.to_thread(run) == [None]


@pytest.mark.parametrize("keywords", [{}, {"x": 1}])
async def test_what_cannot_run_on_a_thread_is_refused(keywords):
    async def coroutine(**_):
        pass

    with pytest.raises(TypeError, match="coroutine"):
        await aiocpu.to_thread(coroutine, **keywords)
    with pytest.raises(TypeError, match="callable"):
        await aiocpu.to_thread(3, **keywords)


async def test_it_starts_at_first_use_and_not_before(default):
    assert aiocpu.default_runtime() is default
    assert not own_threads()
    assert (await aiocpu.to_thread(thread_name)).startswith("aiocpu-")


async def test_its_modes_can_be_entered_before_it_has_started(default):
    async with default.power("low"):
        assert (await aiocpu.to_thread(thread_name)).endswith("-low")
    await default.aclose()
    with default.power("low"):
        assert (await aiocpu.to_thread(thread_name)).endswith("-low")


async def test_a_mode_outlasts_a_restart(default):
    async with default.power("low"):
        await default.aclose()
        assert (await aiocpu.to_thread(thread_name)).endswith("-low")


async def each_piece(runtime):
    async with runtime.schedule(lambda window: window.size, 1) as job:
        return await job


async def through_a_pipeline(runtime):
    async with runtime.pipeline([-1]).map(abs) as items:
        return [item async for item in items]


async def through_a_batcher(runtime):
    async with runtime.batcher(same) as call:
        return [await call(1)]


@pytest.mark.parametrize(
    "use",
    [
        lambda runtime: runtime.parallel_map(abs, [-1]),
        lambda runtime: runtime.broadcast(abs, -1, threads=1),
        lambda runtime: runtime.parallel_for(lambda window: window.size, 1),
        lambda runtime: runtime.map_array(abs, [-1]),
        lambda runtime: asyncio.wrap_future(runtime.executor().submit(list, [1])),
        each_piece,
        through_a_pipeline,
        through_a_batcher,
    ],
)
async def test_any_use_starts_it_and_starts_it_again(default, use):
    for _ in range(2):
        assert list(await use(default)) == [1]
        await default.aclose()
        assert not own_threads()


async def test_cancelling_the_first_call_does_not_fail_the_second():
    first, second = (asyncio.ensure_future(aiocpu.to_thread(same, i)) for i in range(2))
    await asyncio.sleep(0)
    first.cancel()
    assert await second == 1


async def test_it_serves_loops_in_turn_and_side_by_side(default, new_loop):
    together = threading.Barrier(4)

    def use(i):
        with asyncio.Runner(loop_factory=new_loop) as runner:
            together.wait(PATIENCE)
            return runner.run(aiocpu.to_thread(same, i))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(use, range(12))) == [*range(12)]
    assert sum(queue.chunks for queue in default.stats().queues.values()) == 12


async def test_a_failed_start_is_raised_and_the_next_use_tries_again(monkeypatch):
    failures = [OSError("no model")]

    def load():
        if failures:
            raise failures.pop()

    aiocpu.set_default_runtime(runtime := aiocpu.Runtime(initializer=load))
    with pytest.raises(OSError, match="no model"):
        await aiocpu.to_thread(int)
    assert await aiocpu.to_thread(int) == 0
    await runtime.aclose()


async def test_another_runtime_can_take_its_place(solo, default):
    aiocpu.set_default_runtime(solo)
    assert aiocpu.default_runtime() is solo
    await aiocpu.to_thread(int)
    assert solo.stats().queues["normal"].chunks == 1
    aiocpu.set_default_runtime(None)
    assert aiocpu.default_runtime() not in (solo, default)
    await solo.aclose()
    with pytest.raises(aiocpu.RuntimeClosed):  # It no longer starts on demand.
        await solo.run(int)
    with pytest.raises(TypeError, match="not a Runtime"):
        aiocpu.set_default_runtime(aiocpu.Runtime)


async def test_a_replaced_one_finishes_its_calls_and_ends_with_its_last_reference(gate):
    aiocpu.set_default_runtime(None)
    task = await started(aiocpu.to_thread(gate, 1))
    await gate.reached()
    aiocpu.set_default_runtime(None)
    gate.open()
    assert await task == 1
    await until(lambda: gc.collect() >= 0 and not own_threads())


def test_exit_waits_for_a_running_call_and_says_nothing():
    source = """
        import asyncio, atexit, threading, aiocpu

        has_begun, is_exiting = threading.Event(), threading.Event()

        def work():
            has_begun.set()
            is_exiting.wait()
            print("finished")

        async def main():
            task = asyncio.create_task(aiocpu.offload(work, abandon_on_cancel=True)())
            await aiocpu.to_thread(has_begun.wait)

        asyncio.run(main())
        atexit.register(is_exiting.set)  # It runs before aiocpu's handler.
    """
    assert run_script(source) == "finished"


@posix_only
def test_a_forked_child_has_a_new_one_with_the_same_settings():
    source = """
        import asyncio, os, warnings, aiocpu

        warnings.filterwarnings("ignore", ".*multi-threaded")
        aiocpu.set_default_runtime(before := aiocpu.Runtime(threads=1))
        assert asyncio.run(aiocpu.to_thread(os.getpid)) == os.getpid()
        if not (child := os.fork()):
            after = aiocpu.default_runtime()
            assert asyncio.run(aiocpu.to_thread(os.getpid)) == os.getpid()
            before.blocking.run(int)
            print(after is before, after.plan.threads, after.stats().queues["normal"].chunks)
        else:
            assert os.waitpid(child, 0)[1] == 0
            asyncio.run(aiocpu.to_thread(int))
            print(aiocpu.default_runtime() is before, before.stats().queues["normal"].chunks)
    """
    assert run_script(source).splitlines() == ["False 1 2", "True 2"]


@posix_only
def test_a_fork_while_it_first_starts_leaves_the_child_no_lock():
    source = """
        import asyncio, faulthandler, os, sys, threading, warnings, aiocpu
        import numpy  # so that there is a library to look for

        warnings.filterwarnings("ignore", ".*multi-threaded")
        is_importing, is_forking, parent = threading.Event(), threading.Event(), os.getpid()
        os.register_at_fork(before=is_forking.set)  # It runs before aiocpu's handlers.

        def hold_the_import(event, args):
            if event == "exec" and sys.argv[1] in getattr(args[0], "co_filename", ""):
                is_importing.set()
                is_forking.wait()

        async def main():
            first = asyncio.create_task(aiocpu.to_thread(int))
            await asyncio.sleep(0)
            is_importing.wait()
            if not (child := os.fork()):
                faulthandler.dump_traceback_later(20, exit=True)
                os._exit(aiocpu.default_runtime().blocking.run(int))
            print(await first, os.waitpid(child, 0)[1])

        sys.addaudithook(hold_the_import)
        asyncio.run(main())
    """
    assert [run_script(source, name) for name in ("sysfs.py", "threadpoolctl.py")] == ["0 0"] * 2


@posix_only
def test_a_fork_that_waits_for_a_lock_does_not_hold_up_its_holders_import():
    source = """
        import os, threading, warnings

        lock, is_held, is_forking = threading.Lock(), threading.Event(), threading.Event()
        os.register_at_fork(before=lambda: (is_forking.set(), lock.acquire()))  # as logging does
        import aiocpu

        def work():
            with lock:
                is_held.set()
                is_forking.wait()
                import colorsys

        warnings.filterwarnings("ignore", ".*multi-threaded")
        aiocpu.default_runtime().executor().submit(work)
        is_held.wait()
        if not (child := os.fork()):
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(source) == "0"


@posix_only
def test_an_executor_in_a_forked_child_does_not_wait_for_the_parents_calls():
    source = """
        import faulthandler, os, threading, warnings, aiocpu

        warnings.filterwarnings("ignore", ".*multi-threaded")
        executor, may_end = aiocpu.default_runtime().executor(), threading.Event()
        executor.submit(may_end.wait)
        if not (child := os.fork()):
            faulthandler.dump_traceback_later(20, exit=True)
            with executor:
                future = executor.submit(int)
            os._exit(future.result(0))
        print(os.waitpid(child, 0)[1])
        may_end.set()
    """
    assert run_script(source) == "0"


# offload


async def test_offload_keeps_the_signature_and_passes_every_keyword():
    def scale(x: int, *, mode: str = "a") -> tuple:
        """Its text."""
        return x, mode, thread_name()[:6]

    for offloaded in (aiocpu.offload(scale), aiocpu.offload()(scale)):
        assert inspect.iscoroutinefunction(offloaded)
        assert inspect.signature(offloaded) == inspect.signature(scale)
        assert (offloaded.__doc__, offloaded.__wrapped__) == ("Its text.", scale)
        assert await offloaded(1, mode="b") == (1, "b", "aiocpu")


async def test_offload_suits_each_kind_of_method():
    class Model:
        @aiocpu.offload(mode="low")
        def plain(self):
            return self, thread_name()[-4:]

        @aiocpu.offload
        @classmethod
        def of_class(cls):
            return cls

        @aiocpu.offload
        @staticmethod
        def static(x):
            return x

    model = Model()
    assert await model.plain() == (model, "-low")
    assert (await model.of_class(), await model.static(1)) == (Model, 1)
    assert await aiocpu.offload(functools.partial(pow, 2))(3) == 8


@aiocpu.offload(isolate=True)
def process_id():
    return os.getpid()


async def test_offload_can_isolate_a_function_that_it_has_replaced_in_its_module():
    assert await process_id() != os.getpid()


async def test_a_cancelled_offload_waits_for_its_call(gate):
    task = await started(aiocpu.offload(gate)())
    await gate.reached()
    task.cancel()
    assert not (await asyncio.wait([task], timeout=0.01))[0]
    gate.open()
    await cancelled(task)


def generator():
    yield


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        ((each_piece,), {}, "async"),
        ((generator,), {}, "generator function"),
        (("high",), {}, "mode='high'"),
        ((), {"mod": "high"}, "mod"),
        ((), {"mode": "fast"}, "fast"),
    ],
)
def test_offload_refuses_mistakes_where_they_are_made(args, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        aiocpu.offload(*args, **options)

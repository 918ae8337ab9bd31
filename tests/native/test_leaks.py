"""A worker's pin, nice value and sizes end with its call."""

import _imp
import asyncio
import importlib
import io
import logging
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl

import aiocpu
from aiocpu._workers.cores.strays import SWEEPER

from ..support import PATIENCE, Gate, cores, linux_only, mask, started, until
from .watching import in_fresh_process, same_as, team_masks

pytestmark = linux_only


@pytest.fixture
def new_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def write(source):
        names.append(f"fresh_{tmp_path.name}_{len(names)}")
        (tmp_path / f"{names[-1]}.py").write_text(source)
        importlib.invalidate_caches()
        return names[-1]

    yield write
    for name in names:
        sys.modules.pop(name, None)


async def test_an_import_runs_with_the_pin_lifted(narrow, new_module):
    inner = new_module("import os; seen = os.sched_getaffinity(0)")
    outer = new_module(f"import os, {inner} as inner; seen = os.sched_getaffinity(0)")
    module, after = await narrow.run(lambda: (importlib.import_module(outer), mask()))
    assert (module.seen, module.inner.seen, len(after)) == (mask(), mask(), 1)


async def test_the_pin_returns_after_an_import_that_fails_or_moves_the_thread(narrow, new_module):
    failing = new_module("1 / 0")
    moving = new_module(f"import os; os.sched_setaffinity(0, {cores(2)})")

    def attempt():
        before = mask()
        with pytest.raises(ZeroDivisionError):
            importlib.import_module(failing)
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(f"{failing}_missing")
        importlib.import_module(moving)
        return mask() == before, aiocpu.current_worker().pinned

    assert await narrow.run(attempt) == (True, True)


@in_fresh_process()
async def test_libraries_are_sought_once_and_only_after_native_code_is_loaded():
    searches, real = [], threadpoolctl.ThreadpoolController
    threadpoolctl.ThreadpoolController = lambda: searches.append(1) or real()
    async with aiocpu.Runtime() as runtime:
        await runtime.broadcast(int)
        searches.clear()
        for name in ("colorsys", "sched", "quopri"):
            await runtime.run(importlib.import_module, name)
            await runtime.broadcast(int)
        same_as(searches, [])
        import numpy  # noqa: F401

        await runtime.broadcast(int)
        await runtime.broadcast(int, priority="low")
        same_as(searches, [1])


@pytest.mark.parametrize("native_threads", [1, None, "auto"])
@in_fresh_process(needs=["sklearn", "numba", "cv2"])
async def test_libraries_first_imported_on_a_worker_count_every_core(native_threads):
    source = (
        "import cv2, numba, scipy.linalg, sklearn.utils._openmp_helpers\n"
        "from threadpoolctl import threadpool_info\n"
        "pools = sorted((p['filepath'], p['num_threads']) for p in threadpool_info())\n"
        "print(cv2.getNumThreads(), numba.config.NUMBA_NUM_THREADS, pools, file=out)"
    )
    plain = [sys.executable, "-c", f"from sys import stdout as out\n{source}"]
    expected = subprocess.check_output(plain, text=True)
    async with aiocpu.Runtime(native_threads=native_threads, pin="core") as runtime:
        await runtime.run(exec, source, {"out": io.StringIO()})
    exec(source, {"out": (out := io.StringIO())})
    same_as(out.getvalue(), expected)


@in_fresh_process(needs=["tokenizers"])
async def test_rayon_is_told_its_size_while_a_runtime_is_open():
    def told():
        import tokenizers  # noqa: F401

        return os.environ.get("RAYON_NUM_THREADS")

    async with aiocpu.Runtime() as runtime:
        assert int((await runtime.broadcast(told))[0]) > 1
    same_as(told(), None)


def may_lower_nice():
    def attempt():
        os.nice(1)
        os.nice(-1)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(attempt).exception() is None


@pytest.mark.parametrize("priority", ["normal", "low"])
@pytest.mark.parametrize("closes", [False, True])
async def test_a_pool_that_a_call_starts_is_freed(pair, priority, closes):
    if priority == "low" and not may_lower_nice():
        pytest.skip("needs the right to lower a nice value")
    own = mask(), os.nice(0)
    with ThreadPoolExecutor(1) as pool:

        def look():
            return pool.submit(lambda: (mask(), os.nice(0))).result()

        async with aiocpu.Runtime(topology=pair, pin="core", native_threads=1) as runtime:
            assert len((await runtime.run(look, priority=priority))[0]) == 1
            if not closes:
                await until(lambda: look() == own)
        assert look() == own


async def test_a_pool_is_freed_while_its_worker_stays_busy(solo):
    cores(2)
    free = mask()
    with ThreadPoolExecutor(1) as pool:

        def look(_):
            if pool.submit(mask).result() == free:
                raise LookupError

        async with asyncio.timeout(PATIENCE):
            with pytest.raises(LookupError):
                await solo.parallel_map(look, range(10**7))


async def test_a_process_that_a_call_leaves_is_freed_but_a_companion_is_not(narrow):
    command = [sys.executable, "-c", "input()"]
    companion = await narrow.run(os.getpid, isolate=True)
    with await narrow.run(lambda: subprocess.Popen(command, stdin=subprocess.PIPE)) as child:
        try:
            await until(lambda: os.sched_getaffinity(child.pid) == mask())
        finally:
            child.communicate(b"\n")
    await until(lambda: not SWEEPER.footprints)
    assert len(os.sched_getaffinity(companion)) == 1


async def test_a_running_calls_threads_and_those_placed_by_others_are_left_alone(narrow, gate):
    with ThreadPoolExecutor(1) as inside, ThreadPoolExecutor(1) as outside:
        call = await started(narrow.run(lambda: gate(inside.submit(mask).result())))
        await gate.reached()
        (pinned,) = gate.arrived
        outside.submit(os.sched_setaffinity, 0, pinned).result()
        for _ in range(3):
            SWEEPER.sweep()
        assert inside.submit(mask).result() == pinned
        (other,) = set(cores(2)) - pinned
        inside.submit(os.sched_setaffinity, 0, [other]).result()
        gate.open()
        await call
        await until(lambda: not SWEEPER.footprints)
        assert [pool.submit(mask).result() for pool in (inside, outside)] == [{other}, pinned]


@in_fresh_process()
async def test_a_nice_value_that_cannot_be_undone_is_logged_once_with_its_function():
    import resource

    messages, pools = [], [ThreadPoolExecutor(1) for _ in range(2)]
    logging.getLogger("aiocpu").addFilter(lambda record: messages.append(record.getMessage()))

    def tokenize(pool):
        return pool.submit(int).result()

    async with aiocpu.Runtime() as runtime:
        resource.setrlimit(resource.RLIMIT_NICE, (0, 0))
        if not os.getuid():
            os.setuid(65534)
        for pool in pools:
            await runtime.run(tokenize, pool, priority="low")
            await until(lambda: pool.submit(mask).result() == mask())
    (message,) = messages
    assert message.startswith("tokenize, at low priority") and "normal priority" in message


def state(openmp):
    sizes = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return mask(), sizes, blocked, openmp and openmp.omp_get_max_threads()


@pytest.mark.parametrize("where", ["loop", "narrow", "wide"])
@pytest.mark.parametrize("with_openmp", [False, True])
@in_fresh_process(needs=["sklearn"])
async def test_a_forked_child_has_the_processs_mask_and_sizes(where, with_openmp):
    import numpy

    from .test_libraries import load_openmp

    warnings.filterwarnings("ignore", ".*fork")
    openmp = with_openmp and load_openmp("GNU")
    own, a = state(openmp), numpy.ones((300, 300))

    def fork():
        if openmp and where != "loop":
            team_masks(openmp)
        if not (child := os.fork()):
            signal.alarm(PATIENCE)
            works = (a @ a).sum() == 300**3 and (not openmp or team_masks(openmp))
            os._exit(0 if works and state(openmp) == own else 1)
        return os.waitpid(child, 0)[1], (a @ a).sum()

    async with aiocpu.Runtime() as runtime:
        count = 2 if where == "wide" else 1
        found = fork() if where == "loop" else await runtime.run(fork, native_threads=count)
        same_as(found, (0, 300**3))
    same_as(state(openmp), own)


@in_fresh_process()
async def test_without_pins_or_sizes_nothing_is_touched():
    import numpy  # noqa: F401

    lock = importlib._bootstrap._ModuleLock
    before = lock.acquire, threading.active_count()
    del sys.modules["threadpoolctl"]
    async with aiocpu.Runtime(pin="none", native_threads=None) as runtime:
        await runtime.broadcast(importlib.import_module, "colorsys")
        same_as(SWEEPER.footprints, set())
    same_as((lock.acquire, threading.active_count()), before)
    assert "threadpoolctl" not in sys.modules


@in_fresh_process(needs=["sklearn"])
async def test_a_call_that_waits_for_anothers_import_is_sized_too():
    from .test_libraries import sizes_after_import

    both = threading.Barrier(2)
    async with aiocpu.Runtime(threads=2) as runtime:
        found = await runtime.broadcast(lambda: (both.wait(PATIENCE), sizes_after_import())[1])
    same_as(found, [{1}, {1}])


async def test_an_older_thread_that_blocks_every_signal_keeps_its_pin(pair):
    with ThreadPoolExecutor(1) as older:
        older.submit(signal.pthread_sigmask, signal.SIG_BLOCK, signal.valid_signals()).result()
        older.submit(os.sched_setaffinity, 0, cores(1)).result()
        async with aiocpu.Runtime(topology=pair) as runtime:
            await runtime.broadcast(int)
        assert older.submit(mask).result() == set(cores(1))


@in_fresh_process()
async def test_a_fork_does_not_deadlock_with_a_worker_that_holds_what_it_waits_for():
    warnings.filterwarnings("ignore", ".*fork")
    holding, forking = threading.Event(), threading.Event()

    def import_under_the_import_lock():
        _imp.acquire_lock()
        holding.set()
        assert forking.wait(PATIENCE)
        import numpy  # noqa: F401

        _imp.release_lock()

    async with aiocpu.Runtime() as runtime:
        call = await started(runtime.run(import_under_the_import_lock))
        assert holding.wait(PATIENCE)
        os.register_at_fork(before=forking.set)
        if not (child := os.fork()):
            os._exit(0)
        await call
    same_as(os.waitpid(child, 0)[1], 0)


@in_fresh_process(needs=["scipy"])
async def test_a_low_call_goes_on_while_the_control_thread_waits_for_an_initializer():
    import numpy  # noqa: F401

    gate = Gate()

    def initializer():
        if threading.current_thread().name == f"aiocpu-{cores(2)[1]}":
            gate()

    async with aiocpu.Runtime(cpus=cores(1), initializer=initializer) as runtime:
        await runtime.run(int, priority="low")
        growing = await started(runtime.reconfigure(cpus=cores(2)))
        await gate.reached()
        await runtime.run(importlib.import_module, "scipy.linalg", priority="low")
        gate.open()
        await growing
    same_as(gate.passed, [None])

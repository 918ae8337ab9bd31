"""The default suits models as they are really served, and leaves the process as it found it."""

import asyncio
import ctypes
import functools
import importlib
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
import warnings
from pathlib import Path

import pytest

import aiocpu
from aiocpu._native import blas as openblas
from aiocpu._native.pools import POOLS
from aiocpu._native.symbols import find_ints

from ..support import PATIENCE, Gate, linux_only, mask, needs_pins, started, until
from .watching import in_fresh_process, masks_of, same_as, thread_ids


def blas():
    import numpy  # noqa: F401
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas").info()[0]["num_threads"]


def grant(*_):
    return aiocpu.current_worker().cpus, mask()


@needs_pins
@pytest.mark.parametrize("native_threads", ["auto", 1, None])
async def test_only_split_work_is_held_to_its_cores(pair, native_threads):
    both = set(pair.allowed)
    async with aiocpu.Runtime(topology=pair, native_threads=native_threads) as runtime:
        async with runtime.as_completed(grant, range(99)) as completions:
            split = [result async for _, result in completions]
        split += await runtime.broadcast(grant) + await runtime.parallel_for(grant, 4)
        split += await runtime.parallel_map(grant, range(3))
        split += await runtime.parallel_map(grant, range(999))
        assert all(set(cpus) == held for cpus, held in split)

        whole = await asyncio.gather(*(runtime.run(mask) for _ in range(9)))
        async with runtime.stream(lambda: [mask()]) as items:
            whole += [item async for item in items]
        async with runtime.pipeline(range(9)).map(mask) as items:
            whole += [item async for item in items]
        async with runtime.batcher(lambda _: [mask()]) as batch:
            whole.append(await batch(0))
        assert whole == [both] * 20


@needs_pins
async def test_a_single_call_keeps_to_its_kind_of_core(duo):
    big, little = duo.topology.allowed
    assert [await duo.run(mask, mode=mode) for mode in ("high", "low")] == [{big}, {little}]


async def test_a_lone_call_has_every_core(runtime):
    assert (await runtime.run(grant))[0] == runtime.topology.allowed


@linux_only
@pytest.mark.parametrize("spill_after", [None, 0])
async def test_a_model_behind_a_lock_keeps_the_cores(pair, spill_after):
    def infer():
        with lock:
            time.sleep(0.002)
            widths.append(aiocpu.current_worker().native_threads)

    async def client():
        while widths[-10:] != [2] * 10:
            await runtime.run(infer)

    lock, widths = threading.Lock(), []
    async with aiocpu.Runtime(topology=pair, spill_after=spill_after) as runtime:
        async with asyncio.timeout(PATIENCE):
            await asyncio.gather(*(client() for _ in range(12)))


@pytest.mark.parametrize("how", ["calls", "map", "factory"])
@in_fresh_process(needs=["torch"])
async def test_a_warm_compiled_model_never_compiles_again(how):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    import torch
    import torch._dynamo

    def backend(graph, _):
        compilations.append(torch.get_num_threads())
        return graph.forward

    def infer(_=None):
        model()(torch.ones(9))
        return mask()

    compilations, loaded = [], functools.cache(lambda: torch.compile(torch.exp, backend=backend))
    model = aiocpu.per_worker(loaded)
    async with aiocpu.Runtime() as runtime:
        same_as(await runtime.run(torch.get_num_threads, threads=1), 1)
        if how != "factory":
            loaded()
        await runtime.run(infer, threads=1)  # The warm-up has one core.
        await runtime.run(infer)
        if how == "map":
            masks = await runtime.parallel_map(infer, range(50))
        else:
            masks = await asyncio.gather(*(runtime.run(infer) for _ in range(16)))
        same_as((len(compilations), masks), (1, [mask()] * len(masks)))


@pytest.mark.parametrize("block_ends", ["first", "last", "after closing"])
@in_fresh_process()
async def test_a_limits_block_that_begins_beside_a_narrow_call_restores_the_own_size(block_ends):
    import threadpoolctl

    own, gate = blas(), Gate()
    async with aiocpu.Runtime() as runtime:
        call = await started(runtime.run(gate, native_threads=1))
        await gate.reached()
        limit = threadpoolctl.threadpool_limits(1)
        if block_ends == "first":
            limit.restore_original_limits()
        same_as(blas(), 1)
        gate.open()
        await call
        same_as(blas(), own if block_ends == "first" else 1)
        if block_ends == "last":
            limit.restore_original_limits()
    if block_ends == "after closing":
        limit.restore_original_limits()
    same_as(blas(), own)


@pytest.mark.parametrize("variable", [None, "20"])
@in_fresh_process()
async def test_openblas_spins_briefly_beside_narrow_calls_unless_the_user_has_chosen(variable):
    os.environ.update({"OPENBLAS_THREAD_TIMEOUT": variable} if variable else {})
    import threadpoolctl

    blas()
    (library,) = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    names = ["thread_timeout", "blas_cpu_number", "no_such_variable"]
    found = find_ints(library.filepath, library.dynlib, "openblas_setaffinity", names)
    same_as((list(found), found["blas_cpu_number"].value), (names[:2], blas()))
    usual = (spin := found["thread_timeout"]).value
    async with aiocpu.Runtime() as runtime:
        same_as(await runtime.run(lambda: spin.value, threads=1), usual if variable else 2**18)
    same_as(spin.value, usual)


@linux_only
def test_a_file_that_is_not_the_loaded_library_gives_no_variables(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_bytes(b"\x7fELF\x02\x01" + b"\xff" * 99)
    for path in (tmp_path / "empty", tmp_path / "cut", tmp_path / "none", sys.executable, __file__):
        assert find_ints(str(path), ctypes.CDLL(None), "getpid", ["errno"]) == {}


@pytest.mark.parametrize(
    ("system", "version", "is_unsafe"),
    [
        ("win32", "0.3.26.dev", True),
        ("win32", "0.3.27", True),
        ("win32", "0.3.28", False),
        ("win32", None, False),
        ("linux", "0.3.27", False),
    ],
)
def test_the_openblas_that_hangs_as_it_shrinks_is_known(monkeypatch, system, version, is_unsafe):
    monkeypatch.setattr(openblas, "sys", types.SimpleNamespace(platform=system))
    assert openblas.is_unsafe_to_resize(version) == is_unsafe


@in_fresh_process(needs=["sklearn"])
async def test_low_work_parks_an_openmp_team_until_closing():
    from .test_libraries import load_openmp

    load_openmp("GNU")
    async with aiocpu.Runtime() as runtime:
        await runtime.run(int)
        before = thread_ids()
        await runtime.run(int, priority="low", native_threads=1)
        parked = thread_ids() - before - {thread.native_id for thread in threading.enumerate()}
        assert len(parked) >= len(mask()) - 1
    await until(lambda: len(masks_of(parked)) <= len(parked) - (len(mask()) - 1))


@in_fresh_process(needs=["sklearn"])
async def test_no_openmp_region_is_started_where_threads_cannot_be_placed():
    from aiocpu._native import openmp

    from .test_libraries import load_openmp

    openmp.CAN_PIN = False
    library = openmp.OpenMP("a second copy", load_openmp("GNU"))
    library._pause, library._places_threads, before = None, True, thread_ids()
    library.greet()
    same_as((library.muster(2), library.lacks_threads(2), thread_ids()), ([], False, before))


@in_fresh_process(needs=["pyarrow"])
async def test_arrow_counts_every_core_though_a_pinned_chunk_asks_first():
    count = [sys.executable, "-c", "import pyarrow; print(pyarrow.cpu_count())"]
    import pyarrow

    async with aiocpu.Runtime() as runtime:
        same_as(
            set(await runtime.broadcast(pyarrow.cpu_count)), {int(subprocess.check_output(count))}
        )


@pytest.mark.parametrize("is_warm", [False, True])
@in_fresh_process(needs=["numba"])
async def test_parallel_loops_take_turns_on_numbas_workqueue(is_warm):
    os.environ["NUMBA_THREADING_LAYER"] = "workqueue"
    import numba

    @numba.njit(parallel=True, nogil=True)
    def total(count):
        result = 0.0
        for i in numba.prange(count):
            result += i**0.3
        return result

    indirect = numba.njit(nogil=True)(lambda count: total(count))
    expected = indirect(10**6) if is_warm else None
    async with aiocpu.Runtime() as runtime:
        for fn in (indirect, total):
            found = await runtime.parallel_map(fn, [10**6] * 40)
            assert found == pytest.approx([expected or found[0]] * 40)
    assert "__call__" not in vars(type(total))


def changes():
    lock = importlib._bootstrap._ModuleLock
    return lock.acquire, lock.release, signal.pthread_sigmask(signal.SIG_BLOCK, []), {**os.environ}


@pytest.mark.parametrize("with_numpy", [False, True])
@in_fresh_process()
async def test_the_process_is_changed_only_while_something_needs_it(with_numpy):
    os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
    if with_numpy:
        import numpy  # noqa: F401
    before = changes()
    async with aiocpu.Runtime() as runtime:
        same_as(await runtime.run(changes), before)
        same_as("threadpoolctl" in sys.modules, with_numpy)
        for found in await runtime.broadcast(changes):
            same_as([a == b for a, b in zip(found, before, strict=True)], [False] * 3 + [True])
        same_as((await runtime.run(changes))[2], before[2])
    same_as(changes(), before)


@in_fresh_process()
async def test_a_child_forked_beside_a_narrow_call_starts_no_blas_threads():
    def threads_in_a_child():
        if not (child := os.fork()):
            os._exit(len(thread_ids()) + 10 * (blas() != own))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    warnings.filterwarnings("ignore", ".*fork")
    own = blas()
    async with aiocpu.Runtime() as runtime:
        same_as(await runtime.run(threads_in_a_child, native_threads=1), 1)


@in_fresh_process()
async def test_closing_a_runtime_during_anothers_import_leaves_that_ones_pins_working():
    gate = sys.modules["the_gate"] = Gate()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "slow.py").write_text("import sys; sys.modules['the_gate']()")
        sys.path.append(folder)
        async with aiocpu.Runtime() as staying:
            async with aiocpu.Runtime() as leaving:
                await leaving.broadcast(int)
                importing = await started(staying.run(importlib.import_module, "slow"))
                await gate.reached()
            gate.open()
            await importing
            same_as([len(each) for each in await staying.broadcast(mask)][:2], [1, 1])


@in_fresh_process()
async def test_a_limits_block_that_begins_during_a_fork_sees_the_own_size():
    import threadpoolctl

    own, gate, limits = blas(), Gate(), []
    async with aiocpu.Runtime() as runtime:
        call = await started(runtime.run(gate, native_threads=1))
        await gate.reached()
        POOLS._before_fork()
        limiter = threading.Thread(target=lambda: limits.append(threadpoolctl.threadpool_limits(1)))
        limiter.start()
        await until(lambda: limits or POOLS._forked._waiters)
        POOLS._after_fork_in_parent()
        limiter.join()
        gate.open()
        await call
    same_as(limits[0].get_original_num_threads()["blas"], own)

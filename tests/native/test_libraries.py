"""Real libraries use the granted number of threads, on the granted cores."""

import asyncio
import ctypes
import ctypes.util
import functools
import os
import platform
import sys
import threading
import warnings
from pathlib import Path

import pytest
import threadpoolctl

import aiocpu

from ..support import Gate, mask, started, unavailable, until
from .watching import (
    doubled_cores,
    in_fresh_process,
    masks_of,
    same_as,
    team_masks,
    thread_ids,
    working_masks,
)

BINDING = [{}, {"OMP_PROC_BIND": "true"}]


def load_openmp(kind):
    if kind != "GNU":
        return ctypes.CDLL(path_of(kind))
    import sklearn.utils._openmp_helpers  # noqa: F401

    return threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers[0].dynlib


def path_of(kind):
    if kind == "LLVM":
        return ctypes.util.find_library("omp") or pytest.skip("needs LLVM's libomp")
    if platform.machine() != "x86_64":
        pytest.skip("needs x86-64")
    pattern = {"Intel": "libiomp5.so", "MKL": "libmkl_rt.so*"}[kind]
    found = sorted(Path(sys.prefix, "lib").glob(pattern))
    return str(found[0]) if found else unavailable("needs mkl, from the `libraries` extra")


@pytest.fixture(autouse=True)
def _skip_without_the_library(request):
    kind = getattr(request.node, "callspec", None) and request.node.callspec.params.get("kind")
    if kind in ("LLVM", "Intel", "MKL"):
        path_of(kind)


def matrix_product():
    import numpy

    a = numpy.ones((400, 400))
    return lambda: a @ a


def torch_layer():
    import torch

    a = torch.ones(400, 400)
    return lambda: (a @ a).exp().sum()


def k_means():
    import numpy
    from sklearn.cluster import KMeans

    points = numpy.random.default_rng(0).random((20_000, 8))
    return lambda: KMeans(20, init=points[:20], max_iter=30).fit(points)


@functools.cache
def numba_loop():
    import numba

    @numba.njit(parallel=True)
    def total(count):
        result = 0.0
        for i in numba.prange(count):
            result += i**0.3
        return result

    return lambda: total(1_000_000)


def mkl_product():
    import array

    mkl, n, one = ctypes.CDLL(path_of("MKL")), 400, ctypes.c_double(1)
    a, c = ((ctypes.c_double * n**2).from_buffer(array.array("d", bytes(8 * n**2))) for _ in "ac")
    return lambda: mkl.cblas_dgemm(101, 111, 111, n, n, n, one, a, n, a, n, one, c, n)


async def check_every_width(work, limit=2):
    runtime, big, little = doubled_cores()
    async with runtime:
        for mode, asked, expected in [
            ("high", 2, [big] * 2),
            ("high", 1, [big]),
            ("low", 2, [little] * 2),
            ("high", "auto", [big] * limit),
        ]:
            found = await runtime.run(working_masks, work, mode=mode, native_threads=asked)
            same_as((mode, asked, found), (mode, asked, expected))
    await until(lambda: all(each == mask() for each in masks_of(thread_ids())))


@in_fresh_process()
async def test_numpy():
    await check_every_width(matrix_product())


@pytest.mark.parametrize("meddling", ["", "set_num_threads", "MKL_NUM_THREADS", "OMP_NUM_THREADS"])
@in_fresh_process(needs=["torch"])
async def test_pytorch(meddling):
    os.environ.update({meddling: "1" if "OMP" in meddling else "2"} if meddling.isupper() else {})
    import torch

    if meddling == "set_num_threads":
        torch.set_num_threads(2)
    own = torch.get_num_threads()
    await check_every_width(torch_layer(), min(own, 2))
    same_as([torch.get_num_threads(), await asyncio.to_thread(torch.get_num_threads)], [own] * 2)


@in_fresh_process(needs=["torch"])
async def test_a_call_that_resizes_pytorch_does_not_resize_the_next():
    import torch

    async with aiocpu.Runtime() as runtime:
        for _ in range(3):
            await runtime.broadcast(torch.set_num_threads, 2)
            same_as(set(await runtime.broadcast(torch.get_num_threads)), {1})


@in_fresh_process(needs=["sklearn"])
async def test_scikit_learn():
    work = k_means()
    async with aiocpu.Runtime() as runtime:
        await runtime.run(work)  # It counts the cores at its first use.
    await check_every_width(work)


@in_fresh_process(needs=["numba"])
async def test_numba_from_its_very_first_loop():
    import multiprocessing

    import numba

    runtime, big, _ = doubled_cores(native_threads=1)
    async with runtime:
        await runtime.run(int, mode="high")
        same_as(multiprocessing.get_start_method(allow_none=True), None)
        same_as(await runtime.run(numba.get_num_threads, mode="high"), 1)
        same_as(await runtime.run(working_masks, numba_loop(), mode="high"), [big])
        found = await runtime.run(working_masks, numba_loop(), mode="high", native_threads=2)
        if numba.threading_layer() == "omp":  # The others have one pool for the process.
            same_as(found, [big] * 2)
        same_as(await runtime.run(numba.get_num_threads, mode="high", native_threads=2), 2)
    same_as(numba.get_num_threads(), len(mask()))


@pytest.mark.parametrize("kind", ["MKL"])
@in_fresh_process()
async def test_mkl(kind):
    os.environ.update(MKL_NUM_THREADS="2", MKL_DYNAMIC="false", KMP_BLOCKTIME="1")
    await check_every_width(mkl_product())


@pytest.mark.parametrize("binding", BINDING, ids=["free", "OMP_PROC_BIND"])
@pytest.mark.parametrize("kind", ["GNU", "LLVM", "Intel"])
@in_fresh_process(needs=["sklearn"])
async def test_an_openmp_team_moves_with_its_calls(kind, binding):
    os.environ.update(binding)
    given, (runtime, big, little) = mask(), doubled_cores()
    openmp = load_openmp(kind)
    own = len(team_masks(openmp))
    same_as(set((await aiocpu.probe()).allowed), given)
    async with runtime:
        for mode, cpus in [("high", big), ("low", little)] * 2:
            with runtime.power(mode, priority="normal"):
                for count in (1, 2, 1):
                    found = await runtime.run(team_masks, openmp, native_threads=count)
                    same_as(found, [cpus] * count)
        # The same worker and team, with another mask.
        with runtime.power(cpus=[*big, *little], native_threads=2):
            same_as(await runtime.run(team_masks, openmp), [big | little] * 2)
        same_as(await runtime.run(team_masks, openmp, mode="high", native_threads=2), [big] * 2)
    same_as(len(team_masks(openmp)), own)


@pytest.mark.parametrize("kind", ["LLVM"])
@in_fresh_process()
async def test_a_second_copy_of_llvms_openmp_is_left_alone(kind):
    warnings.filterwarnings("ignore", r"\s*Found Intel OpenMP")
    in_force = ctypes.CDLL(path_of(kind), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(path_of("Intel"))
    async with aiocpu.Runtime() as runtime:
        same_as(len(await runtime.run(team_masks, in_force, native_threads=2)), 2)


def sizes_after_import():
    import sklearn.utils._openmp_helpers  # noqa: F401

    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("first", [1, 2])
@in_fresh_process(needs=["sklearn"])
async def test_a_library_is_sized_in_the_very_call_that_imports_it(first, isolate):
    async with aiocpu.Runtime() as runtime:
        for count in (first, 2, 1):
            found = await runtime.run(sizes_after_import, native_threads=count, isolate=isolate)
            same_as(found, {count})


@in_fresh_process(needs=["sklearn"])
async def test_none_gives_the_libraries_their_own_sizes_back():
    own = sizes_after_import()
    async with aiocpu.Runtime(native_threads=None) as runtime:
        for asked, sizes in [(None, own), (1, {1}), (None, own)]:
            same_as(await runtime.run(sizes_after_import, native_threads=asked), sizes)


def blas():
    import numpy  # noqa: F401

    return threadpoolctl.ThreadpoolController().select(user_api="blas").info()[0]["num_threads"]


@pytest.mark.parametrize("default", [1, "auto"])
@pytest.mark.parametrize("narrow_first", [False, True])
@in_fresh_process()
async def test_openblas_has_the_narrowest_running_calls_size(default, narrow_first):
    resting, (runtime, _, _) = blas(), doubled_cores(native_threads=default)
    async with runtime:
        await runtime.run(int, mode="low", native_threads=1)
        same_as(blas(), resting)
        gates, tasks = {1: Gate(), 2: Gate()}, {}
        for count in (1, 2) if narrow_first else (2, 1):
            mode = "low" if count == 1 else "high"
            tasks[count] = await started(runtime.run(gates[count], mode=mode, native_threads=count))
            await gates[count].reached()
            same_as(blas(), min(tasks))
        for count, size in ((1, 2), (2, resting)):
            gates[count].open()
            await tasks[count]
            same_as(blas(), size)


@in_fresh_process()
async def test_a_size_that_the_program_gives_openblas_is_kept():
    blas()
    async with aiocpu.Runtime(native_threads="auto") as runtime:
        await runtime.run(int)
        threadpoolctl.threadpool_limits(1)
        same_as([await runtime.run(blas, native_threads=2), blas()], [2, 1])
    same_as(blas(), 1)


@in_fresh_process()
async def test_openblas_gives_right_answers_while_it_is_resized():
    import numpy

    a = numpy.random.default_rng(0).integers(0, 9, (300, 300)).astype(float) + 900 * numpy.eye(300)
    product, inverse, resizes = a @ a, numpy.linalg.inv(a), []

    def multiply():
        rounds = 0
        while rounds < 30 or len(resizes) < 300:
            assert (a @ a == product).all()
            assert numpy.allclose(numpy.linalg.inv(a), inverse)
            rounds += 1

    runtime, _, _ = doubled_cores(native_threads="auto")
    async with runtime:
        wide = asyncio.create_task(runtime.run(multiply, mode="high", native_threads=2))
        while not wide.done():
            resizes.append(await runtime.run(int, mode="low", priority="normal", native_threads=1))
        await wide


@in_fresh_process(needs=["onnxruntime"])
async def test_onnx_runtimes_threads_stay_where_its_session_was_made():
    import numpy
    import onnxruntime.datasets

    def load():
        options, before = onnxruntime.SessionOptions(), thread_ids()
        options.intra_op_num_threads = 2
        path = onnxruntime.datasets.get_example("sigmoid.onnx")
        return onnxruntime.InferenceSession(path, options), thread_ids() - before

    runtime, big, _ = doubled_cores()
    async with runtime, runtime.power("high", native_threads=2):
        with runtime.confine():
            confined, its_threads = load()
        _, strays = await runtime.run(load)
        await runtime.run(confined.run, None, {"x": numpy.zeros((3, 4, 5), "float32")})
    same_as((masks_of(its_threads), masks_of(strays)), ([big], [mask()]))


@pytest.mark.parametrize("priority", ["normal", "low"])
@in_fresh_process(needs=["cv2"])
async def test_opencv_keeps_its_pool(priority):
    import cv2
    import numpy

    image = numpy.zeros((1000, 1000, 3), "uint8")

    def blur():
        cv2.GaussianBlur(image, (31, 31), 0)

    def blur_and_look():
        blur()
        python_threads = {thread.native_id for thread in threading.enumerate()}
        return {os.getpriority(os.PRIO_PROCESS, t) for t in thread_ids() - python_threads}

    async with aiocpu.Runtime() as runtime:
        same_as(await runtime.run(blur_and_look, priority=priority), {os.nice(0)})
    assert cv2.getNumThreads() > 1
    masks = working_masks(blur)
    same_as((len(masks) > 1, masks), (True, [mask()] * len(masks)))


@pytest.mark.parametrize("ends_in_the_call", [False, True])
@in_fresh_process()
async def test_auto_respects_anothers_passing_limit_on_openblas(ends_in_the_call):
    own, gate = blas(), Gate()
    async with aiocpu.Runtime(native_threads="auto") as runtime:
        limit = threadpoolctl.threadpool_limits(1)  # as scikit-learn does, on any thread
        call = await started(runtime.run(lambda: gate(blas())))
        await gate.reached()
        if ends_in_the_call:
            limit.restore_original_limits()
        gate.open()
        same_as(await call, 1)
        if not ends_in_the_call:
            limit.restore_original_limits()
    same_as(blas(), own)


@in_fresh_process(needs=["sklearn"])
async def test_an_import_of_plain_python_leaves_a_calls_own_limits_alone():
    def limit_and_import():
        with threadpoolctl.threadpool_limits(1):
            import colorsys  # noqa: F401

            return sizes_after_import()

    sizes_after_import()
    async with aiocpu.Runtime() as runtime:
        same_as(await runtime.run(limit_and_import, native_threads=2), {1})


@pytest.mark.parametrize("limit", ["OMP_NUM_THREADS", "set_num_threads", None])
@pytest.mark.parametrize("is_default", [False, True])
@in_fresh_process(needs=["torch"])
async def test_auto_keeps_a_limit_that_the_program_has_set(limit, is_default):
    if limit == "OMP_NUM_THREADS":
        os.environ[limit] = "1"
    import torch

    if limit == "set_num_threads":
        torch.set_num_threads(1)
    own = await asyncio.to_thread(torch.get_num_threads)
    same_as(own == 1, limit is not None)
    async with aiocpu.default_runtime() if is_default else aiocpu.Runtime() as runtime:
        own = min(own, runtime.plan.threads)
        same_as([await runtime.run(torch.get_num_threads) for _ in range(3)], [own] * 3)
        same_as(await runtime.run(torch.get_num_threads, native_threads=2), 2)
        await runtime.run(torch.set_num_threads, 1)  # as a model's loader may
        same_as([await runtime.run(torch.get_num_threads) for _ in range(3)], [1] * 3)

"""`map_array` gives the direct call's answer at every size, or says why it cannot."""

import asyncio
import functools
import threading
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import aiocpu
from aiocpu._work.arrays.kinds import Stored, sliceable

from ..support import require, run_script, same, started

RNG = np.random.default_rng(0)
same_as = functools.partial(np.testing.assert_array_equal, strict=True)


def library(name):
    require(name)
    return pytest.importorskip(name)


def test_a_ufuncs_inputs_broadcast(new_loop, pair):
    @settings(max_examples=150)
    @given(mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=3), st.data())
    def check(shapes, data):
        if rank := len(shapes.result_shape):
            a, b = (np.asarray(RNG.random(shape)) for shape in shapes.input_shapes)
            axis, size = data.draw(st.integers(-rank, rank - 1)), data.draw(st.integers(1, 3))
            call = runtime.map_array(np.subtract, a, b, axis=axis, chunk_size=size)
            same_as(loop.run_until_complete(call), a - b)

    loop = new_loop()
    runtime = loop.run_until_complete(aiocpu.Runtime(topology=pair).start())
    try:
        check()
    finally:
        loop.run_until_complete(runtime.aclose())
        loop.close()


@pytest.mark.parametrize("shape", [(4, 4), (600, 600), (3, 3, 100), (3, 3, 100_000)])
@pytest.mark.parametrize(
    "fn",
    [np.add, functools.partial(np.add, dtype="f4"), lambda a, b: a + b],
    ids=["ufunc", "partial", "lambda"],
)
async def test_a_lower_rank_is_right_at_every_size(runtime, fn, shape):
    a, b = RNG.random(shape), RNG.random(shape[1:])
    same_as(await runtime.map_array(fn, a, b), fn(a, b))


async def test_weights_for_the_rows_of_a_square_are_right_too(runtime):
    a, w, lengths = RNG.random((600, 600)), RNG.random(600), []
    same_as(await runtime.map_array(lambda a, w: a * w[:, None], a, w), a * w[:, None])
    await runtime.map_array(lambda a, w: lengths.append(len(a)) or a * w, a, w[:, None])
    assert len(lengths) > 1


@pytest.mark.parametrize("scalar", [2, 2.0, np.float64(2), np.array(2)], ids=repr)
async def test_a_scalar_widens_the_result_only_as_in_numpy(runtime, scalar):
    x = np.ones(9, np.float32)
    same_as(await runtime.map_array(np.multiply, scalar, x, chunk_size=2), np.multiply(scalar, x))


async def test_vectorized_functions_broadcast(runtime):
    a, b, fn = RNG.random((3, 3)), RNG.random(3), np.vectorize(max)
    same_as(await runtime.map_array(fn, a, b, chunk_size=1), np.maximum(a, b))
    for fn, inputs in [
        (np.vectorize(np.cumsum, signature="(n)->(n)"), [b]),
        (np.vectorize(np.dot, signature="(n),(n)->()"), [a, b]),
        (np.vectorize(lambda v, table: np.sum(table < v), excluded=[1]), [b, b]),
    ]:
        same_as(await runtime.map_array(fn, *inputs, chunk_size=1), fn(*inputs))


@pytest.mark.parametrize(
    "shapes", [((4, 4), (4, 4)), ((4, 4, 4), (4, 4)), ((4,), (4, 4, 4)), ((4, 4, 4), (4, 4, 4))]
)
@pytest.mark.parametrize("axis", [0, 1, -1])
async def test_a_matrix_product_is_split_only_where_it_loops(runtime, shapes, axis):
    a, b = (RNG.integers(9, size=shape) for shape in shapes)
    same_as(await runtime.map_array(np.matmul, a, b, axis=axis, chunk_size=1), a @ b)


async def test_an_outer_operation_is_split_by_the_size_of_its_result(runtime):
    a, done = np.arange(1000.0), []
    same_as(await runtime.map_array(np.add, a[:, None], a, progress=done.append), a[:, None] + a)
    assert sum(done) == 1000
    assert sum(worker.items for worker in runtime.stats().workers) > 1


async def test_a_result_whose_other_axis_follows_the_slice_is_refused(runtime):
    with pytest.raises(ValueError, match="same dimensions"):
        await runtime.map_array(lambda x: x @ x.T, np.ones((512, 512)))


def moving_sum(x, axis):
    padded = np.pad(np.moveaxis(x, axis, 0), [(2, 2), (0, 0)], "edge")
    return np.moveaxis(sum(padded[i : len(padded) - 4 + i] for i in range(5)), 0, axis)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    ("shape", "chunk_size", "halo"),
    [((7, 9), 1, 2), ((7, 9), 4, 100), ((1, 1), None, 2), ((300, 2000), None, 2)],
)
async def test_a_halo_leaves_no_seams(runtime, shape, chunk_size, halo, axis):
    x, fn = RNG.integers(99, size=shape), functools.partial(moving_sum, axis=axis)
    result = await runtime.map_array(fn, x, axis=axis, halo=halo, chunk_size=chunk_size)
    same_as(result, fn(x))


@pytest.mark.parametrize("chunk_size", [1, 2, 19])
async def test_a_slice_at_an_end_is_as_long_as_the_filter(runtime, chunk_size):
    x = RNG.integers(99, size=20)
    for fn, halo in [
        (lambda x: np.convolve(x, [1] * 11, "same"), 5),
        (functools.partial(np.gradient, edge_order=2), 1),
    ]:
        same_as(await runtime.map_array(fn, x, halo=halo, chunk_size=chunk_size), fn(x))


async def test_scipys_gaussian_with_the_documented_halo(runtime):
    require("scipy")
    from scipy.ndimage import gaussian_filter

    x, blur = RNG.random((900, 300)), functools.partial(gaussian_filter, sigma=2)
    same_as(await runtime.map_array(blur, x, halo=int(4 * 2 + 0.5)), blur(x))


@pytest.mark.parametrize(("halo", "most"), [(100, 1.3), (10**6, 1)])
async def test_a_wide_halo_does_not_multiply_the_work(runtime, halo, most):
    lengths, x = [], np.zeros((4000, 1000))
    await runtime.map_array(lambda x: lengths.append(len(x)) or x, x, halo=halo, check=False)
    assert sum(lengths) <= most * len(x)


async def test_nothing_may_write_to_what_a_halo_reads(runtime):
    x = np.ones(9)
    with pytest.raises(ValueError, match="neighbour"):
        await runtime.map_array(same, x, out=x, halo=1)
    with pytest.raises(ValueError, match="read-only"):
        await runtime.map_array(lambda part: np.negative(part, out=part), x, halo=1)
    assert x.flags.writeable


class Extremes(NamedTuple):
    low: np.ndarray
    high: np.ndarray


@pytest.mark.parametrize("chunk_size", [None, 2])
async def test_tuple_results(runtime, chunk_size):
    x = RNG.integers(99, size=(7, 3))
    run = functools.partial(runtime.map_array, chunk_size=chunk_size)
    result = await run(lambda x: Extremes(x.min(axis=1), x.astype("f4")), x)
    same_as(result.low, x.min(axis=1))
    same_as(result.high, x.astype("f4"))
    rest = np.empty_like(x)
    result = await run(np.divmod, x, 7, out=(None, rest))
    assert (type(result), result[1] is rest) == (tuple, True)
    same_as(np.array(result), np.array(divmod(x, 7)))
    a, b = x.copy(), -x
    await run(lambda a, b: (b, a), a, b, out=(a, b))
    same_as(np.array([b, a]), np.array([x, -x]))


@pytest.mark.parametrize(
    ("fn", "out", "words"),
    [
        (lambda x: (x, x) if x[0] else x, None, "same for all"),
        (lambda x: (x,) * (2 + bool(x[0])), None, "same for all"),
        (lambda x: (x, x.sum()), None, "fn must return"),
        (lambda x: (), None, "fn must return"),
        (lambda x: (x, x), np.empty(4), "for each"),
        (same, (None, None), "for each"),
        (lambda x: (x, x), (np.empty(4),) * 2, "overlap"),
    ],
)
async def test_tuples_that_do_not_fit_are_refused(runtime, fn, out, words):
    with pytest.raises(ValueError, match=words):
        await runtime.map_array(fn, np.arange(4.0), out=out, chunk_size=2)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 3}, {"chunk_size": 3, "halo": 1}])
async def test_progress_counts_steps_on_the_loop(runtime, options):
    calls = []
    await runtime.map_array(
        same,
        np.ones((10, 4)),
        progress=lambda n: calls.append((n, threading.get_ident())),
        **options,
    )
    assert sum(n for n, _ in calls) == 10
    assert {thread for _, thread in calls} == {threading.get_ident()}
    with pytest.raises(ZeroDivisionError):
        await runtime.map_array(same, np.ones(10), progress=lambda n: n / 0, **options)


class ByUfunc(np.ndarray):
    def __array_ufunc__(self, *args, **options):
        return NotImplemented


class ByOperator(np.ndarray):
    def __radd__(self, other):
        return NotImplemented


class Inherited(ByOperator):
    pass


class Duck:
    __array_ufunc__ = ByUfunc.__array_ufunc__

    def __array__(self, dtype=None, copy=None):
        return np.ones(2)


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.scale = getattr(source, "scale", 1)


OWN_ARITHMETIC = [np.ones((2, 2)).view(kind) for kind in (ByUfunc, Inherited, np.matrix)]


@pytest.mark.parametrize("x", [*OWN_ARITHMETIC, Duck(), OWN_ARITHMETIC[:1]], ids=type)
async def test_inputs_with_their_own_arithmetic_are_refused(runtime, x):
    with pytest.raises(TypeError, match=r"input 2 .* own arithmetic"):
        await runtime.map_array(np.add, np.ones(2), x)


@pytest.mark.parametrize("kind", [ByUfunc, np.matrix, np.ma.MaskedArray])
async def test_such_results_are_refused(runtime, kind):
    with pytest.raises(ValueError, match=kind.__name__):
        await runtime.map_array(lambda x: x.view(kind), np.ones((2, 2)))


async def test_other_subclasses_reach_fn_as_they_are(runtime):
    x = np.ones(5).view(Tagged)
    x.scale = 3
    same_as(await runtime.map_array(lambda x: x * x.scale, x, chunk_size=2), np.full(5, 3.0))


async def test_units_are_refused(runtime):
    metres = library("pint").Quantity(np.ones(3), "m")
    for x in (metres, library("xarray").DataArray(metres)):
        with pytest.raises(TypeError, match="own arithmetic"):
            await runtime.map_array(np.negative, x)


def test_a_tensor_is_refused():
    require("torch")  # in another process, since its pools would change what other tests see
    source = """
        import aiocpu, pytest, torch
        with aiocpu.Runtime() as runtime, pytest.raises(TypeError, match="Tensor.*np.asarray"):
            runtime.blocking.map_array(abs, torch.arange(3))
    """
    run_script(source)


@pytest.mark.parametrize("fn", [np.add, lambda a, b: a + b], ids=["ufunc", "lambda"])
async def test_labelled_inputs_are_refused(runtime, fn):
    series = library("pandas").Series([1.0, 2, 3], index=list("abc"))
    library("xarray")
    for x in (series, series.to_frame(), series.to_xarray(), series.index, [series] * 3):
        with pytest.raises(TypeError, match=r"input 2 .*labels.*np\.asarray"):
            await runtime.map_array(fn, np.ones(3), x)
    same_as(await runtime.map_array(fn, np.ones(3), np.asarray(series)), np.arange(2.0, 5))


class Recorded:
    """A stored array that notes who reads what."""

    def __init__(self, source):
        self.source, self.shape, self.dtype = source, source.shape, source.dtype
        self.chunks = getattr(source, "chunks", None)
        self.reads = []

    def __getitem__(self, index):
        self.reads.append((index[0], threading.current_thread().name))
        return self.source[index]

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("it was read whole")


@pytest.fixture(params=["plain", "h5py", "zarr", "dask"])
def store(request, tmp_path):
    if request.param == "plain":
        yield same
    elif request.param == "h5py":
        with library("h5py").File(tmp_path / "x.h5", "w") as file:
            yield lambda x: file.create_dataset("x", data=x, chunks=(3, x.shape[1]))
    elif request.param == "zarr":
        yield lambda x: library("zarr").array(x, chunks=(min(300, len(x)), x.shape[1]))
    else:
        library("dask")
        yield lambda x: pytest.importorskip("dask.array").from_array(x, (300, -1))


@pytest.mark.parametrize("rows", [3, 1000])
async def test_stored_arrays_are_read_on_the_workers_in_whole_blocks(runtime, store, rows):
    x = RNG.random((rows, 300))
    stored = Recorded(store(x))
    same_as(await runtime.map_array(np.add, stored.source, x), 2 * x)
    assert stored.source is x or isinstance(sliceable(stored.source, 1), Stored)
    same_as(await runtime.map_array(np.negative, stored), -x)
    block = np.ravel((stored.chunks or [1])[0])[0]
    assert sum(span.stop - span.start for span, _ in stored.reads) == rows
    assert all(span.start % block == 0 and "aiocpu" in thread for span, thread in stored.reads)
    assert (len(stored.reads) > 1) == (rows > 3)


async def test_a_lazy_xarrays_data_is_read_on_the_workers(runtime):
    library("dask")
    stored = Recorded(np.arange(12.0).reshape(6, 2))
    stored.ndim = 2
    lazy = pytest.importorskip("dask.array").from_array(stored, (2, 2), meta=stored.source[:0])
    stored.reads.clear()
    call = runtime.map_array(np.negative, library("xarray").DataArray(lazy).data, chunk_size=2)
    with library("dask").config.set(scheduler="sync"):
        same_as(await call, -stored.source)
    assert {thread[:6] for _, thread in stored.reads} == {"aiocpu"}


async def test_an_input_that_loads_itself_leaves_the_loop_running(runtime, gate):
    class Lazy:
        def __array__(self, dtype=None, copy=None):
            return gate(np.arange(3))

    task = await started(runtime.map_array(np.negative, Lazy()))
    await gate.reached()
    gate.open()
    same_as(await task, -np.arange(3))


async def test_a_stored_array_with_missing_values_is_refused(runtime):
    stored = Recorded(np.ma.masked_equal(np.arange(6), 5))
    same_as(await runtime.map_array(same, Recorded(stored.source[:5])), np.arange(5))
    with pytest.raises(TypeError, match="mask"):
        await runtime.map_array(same, stored, chunk_size=2)


async def test_dask_arrays_with_masks_or_of_unknown_size_are_refused(runtime):
    library("dask")
    lazy = pytest.importorskip("dask.array").from_array(np.ma.masked_equal(np.arange(6), 5))
    with pytest.raises(TypeError, match="mask"):
        await runtime.map_array(same, lazy)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        await runtime.map_array(same, lazy[lazy > 2])


async def test_an_unknown_librarys_arrays_have_one_reader_at_a_time(runtime, gate):
    class Fragile(Recorded):
        def __getitem__(self, index):
            return super().__getitem__(gate(index))

    task = await started(runtime.map_array(same, Fragile(np.arange(4)), chunk_size=1))
    await gate.reached()
    await asyncio.wait([task], timeout=0.02)
    assert (runtime.stats().running, len(gate.arrived)) == (2, 1)
    gate.open()
    same_as(await task, np.arange(4))

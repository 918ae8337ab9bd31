import dataclasses
import threading
import tracemalloc

import numpy as np
import pytest

import aiocpu

from ..support import PATIENCE, same

BASE = np.random.default_rng(0).random((130, 70, 90), dtype=np.float32)
LAYOUTS = {
    "c": BASE,
    "fortran": np.asfortranarray(BASE),
    "strided": BASE[::2, ::-1, 1:],
    "transposed": BASE.transpose(1, 2, 0),
}


@pytest.mark.parametrize("chunk_size", [None, 11])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("x", LAYOUTS.values(), ids=LAYOUTS)
async def test_any_layout_and_axis(runtime, x, axis, chunk_size):
    result = await runtime.map_array(np.subtract, x, x[::-1], axis=axis, chunk_size=chunk_size)
    np.testing.assert_array_equal(result, x - x[::-1], strict=True)
    assert result.flags.f_contiguous or not x.flags.f_contiguous


async def test_the_other_dimensions_and_the_dtype_may_change(runtime):
    result = await runtime.map_array(
        lambda x, w: x.argmax(axis=1) * w[:, None], BASE, np.arange(130)
    )
    np.testing.assert_array_equal(
        result, BASE.argmax(axis=1) * np.arange(130)[:, None], strict=True
    )


async def test_memory_maps_in_and_out(runtime, tmp_path):
    np.save(tmp_path / "in.npy", BASE)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", BASE.dtype, BASE.shape)
    assert await runtime.map_array(np.negative, np.load(tmp_path / "in.npy", "r"), out=out) is out
    out.flush()
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), -BASE)


async def test_out_may_be_an_input_or_interleave_with_one(runtime):
    x = np.arange(400_000.0)
    await runtime.map_array(np.negative, x, out=x[:])
    await runtime.map_array(np.abs, x[::2], out=x[1::2])
    assert x[-2:].tolist() == [-399_998, 399_998]


@pytest.mark.parametrize("view", [lambda x: x[::-1], lambda x: x.T, lambda x: x.base[1:]])
async def test_other_overlap_is_refused(runtime, view):
    x = np.zeros((9, 8))[:8]
    with pytest.raises(ValueError, match="overlaps input 1"):
        await runtime.map_array(same, x, out=view(x))


@pytest.mark.parametrize("length", [0, 1, 1000])
async def test_a_small_or_empty_input_is_one_call(runtime, length):
    shapes, x = [], np.ones((length, 3))
    result = await runtime.map_array(lambda part: shapes.append(part.shape) or part, x)
    assert shapes == [x.shape] == [result.shape]
    assert not np.shares_memory(result, x)


async def test_a_result_in_scratch_space_is_copied_out(runtime):
    def double(x):
        return np.add(x, x, out=aiocpu.current_worker().scratch(x.shape, x.dtype))

    first = await runtime.map_array(double, np.ones(5))
    np.testing.assert_array_equal(await runtime.map_array(double, BASE), 2 * BASE)
    assert first.tolist() == [2] * 5


@pytest.mark.parametrize("l2", [512 << 10, 4 << 20])
async def test_tiles_follow_the_cache(pair, l2):
    sizes = []
    async with aiocpu.Runtime(topology=pair.override(l2=l2)) as runtime:
        x = np.zeros(32 << 20, "u1")
        await runtime.map_array(lambda x: sizes.append(x.nbytes) or x, x, check=False)
    assert l2 // 2 <= min(sizes) <= max(sizes) <= l2


async def test_tiles_take_a_cores_share_of_a_shared_cache(pair):
    sizes = []
    cpus = {i: dataclasses.replace(cpu, l2=3 << 20, l2_cores=6) for i, cpu in pair.cpus.items()}
    async with aiocpu.Runtime(topology=dataclasses.replace(pair, cpus=cpus)) as runtime:
        x = np.zeros(8 << 20, "u1")
        await runtime.map_array(lambda x: sizes.append(x.nbytes) or x, x, check=False)
    assert set(sizes) == {512 << 10}


async def test_a_stalled_workers_tiles_go_to_the_other(runtime):
    done, rest_ran = [], threading.Event()

    def work(x):
        if not x[0]:
            assert rest_ran.wait(PATIENCE)
        done.append(x[0])
        if len(done) == 19:
            rest_ran.set()
        return -x

    result = await runtime.map_array(work, np.arange(20), chunk_size=1, check=False)
    assert (result.tolist(), len(done)) == (list(range(0, -20, -1)), 20)


async def test_an_error_names_its_slice(runtime):
    with pytest.raises(KeyError) as caught:
        await runtime.map_array(lambda x: {}[6] if 6 in x else x, np.arange(12), chunk_size=3)
    assert caught.value.__notes__ == ["aiocpu: raised by <lambda> on the slice 6:9 along axis 0"]


async def test_extra_memory_is_the_output_and_a_few_tiles(runtime):
    x = np.ones(4_000_000)
    tracemalloc.start()
    try:
        await runtime.map_array(lambda x: np.tanh(x) * x + 1, x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes + (5 << 20)


@pytest.mark.parametrize(
    "fn",
    [
        np.sum,
        lambda x: None,
        lambda x: x[1:],
        lambda x: x.tolist(),
        lambda x: x.astype("f4" if x[0, 0] else "f8"),
        lambda x: x[:, : 1 + bool(x[0, 0])],
    ],
)
async def test_a_wrong_result_says_what_fn_must_do(runtime, fn):
    with pytest.raises(ValueError, match="fn must return"):
        await runtime.map_array(fn, np.arange(12).reshape(6, 2), chunk_size=2)


@pytest.mark.parametrize(
    ("arrays", "options", "words"),
    [
        ((), {}, "at least one array"),
        ((5,), {}, "no axis"),
        ((np.ones(2), np.ones(3)), {}, "unequal lengths"),
        ((np.ones(2),), {"axis": 1}, "axis=1"),
        ((np.ma.ones(2),), {}, "mask"),
        ((np.ones(2),), {"out": np.ones(3)}, r"shape \(3,\)"),
        ((np.ones(2),), {"out": np.ones(2, int)}, "out calls for int"),
        ((np.ones(2),), {"out": np.broadcast_to(1.0, 2)}, "read-only"),
        ((np.ones(2),), {"out": [0, 0]}, "list"),
    ],
)
async def test_bad_arguments_are_refused(runtime, arrays, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        await runtime.map_array(same, *arrays, **options)

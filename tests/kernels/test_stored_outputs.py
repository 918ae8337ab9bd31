"""`map_array(out=)` into h5py and zarr."""

import numpy as np
import pytest

import aiocpu

from ..support import require

X = np.random.default_rng(0).random((3000, 200))


@pytest.fixture(params=["h5py", "h5py in blocks", "zarr", "zarr in shards"])
def store(request, tmp_path):
    """Gives a function that makes an array of that name, or opens it again."""
    require(library := request.param.split()[0])
    if library == "h5py":
        import h5py

        blocks = (70, 50) if "blocks" in request.param else None
        with h5py.File(tmp_path / "file.h5", "w") as file:
            yield lambda name, dtype="f8": file.require_dataset(name, X.shape, dtype, chunks=blocks)
    else:
        import zarr

        def array(name, dtype="f8"):
            if (tmp_path / name).exists():
                return zarr.open_array(tmp_path / name)
            shards = (700, 200) if "shards" in request.param else None
            options = {"shape": X.shape, "dtype": dtype, "chunks": (350, 100), "shards": shards}
            return zarr.create_array(tmp_path / name, **options)

        yield array


@pytest.mark.parametrize("options", [{}, {"axis": 1}, {"chunk_size": 333}, {"halo": 2}])
async def test_results_are_written_to_it(runtime, store, options):
    out = store("out")
    assert await runtime.map_array(lambda x: 2 * x, X, out=out, **options) is out
    assert np.array_equal(out[:], 2 * X)


async def test_a_function_whose_rows_depend_on_each_other_is_called_whole(runtime, store):
    out = await runtime.map_array(lambda x: x - x.mean(), X, out=store("out"), chunk_size=700)
    assert np.array_equal(out[:], X - X.mean())


async def test_rounding_is_no_reason_to_call_it_whole(runtime, store):
    lengths, weights = [], np.random.default_rng(1).random((200, 200))

    def product(x):
        lengths.append(len(x))
        return x @ weights + 1e-13 * len(x) / 3000

    await runtime.map_array(product, X, out=store("out"), chunk_size=700)
    assert max(lengths) == 700


async def test_it_may_be_an_input_under_any_handle(runtime, store):
    store("x")[:] = X
    await runtime.map_array(lambda x: x + 1, store("x"), out=store("x"))
    assert np.array_equal(store("x")[:], X + 1)
    with pytest.raises(ValueError, match="halo"):
        await runtime.map_array(np.copy, store("x"), out=store("x"), halo=1)
    with pytest.raises(ValueError, match="may now hold wrong values"):
        await runtime.map_array(lambda x: x - x.mean(), store("x"), out=store("x"), chunk_size=700)


def test_several_results_go_to_several_places_and_nothing_is_cast(store):
    with aiocpu.Runtime() as runtime:
        out = store("signs", "?"), None
        signs, halves = runtime.blocking.map_array(lambda x: (x > 0.5, x / 2), X, out=out)
        assert np.array_equal(signs[:], X > 0.5) and np.array_equal(halves, X / 2)
        with pytest.raises(ValueError, match="float32"):
            runtime.blocking.map_array(np.sqrt, X, out=store("narrow", "f4"))
        with pytest.raises(ValueError, match="overlap"):
            runtime.blocking.map_array(np.modf, X, out=(store("a"), store("a")))


async def test_zarr_arrays_in_memory_are_told_apart_by_their_store(runtime):
    require("zarr")
    import zarr

    parts, wholes = await runtime.map_array(
        np.modf, X, out=(zarr.zeros(X.shape), zarr.zeros(X.shape))
    )
    assert np.array_equal(parts[:], X) and not wholes[:].any()
    with pytest.raises(ValueError, match="halo"):
        await runtime.map_array(np.copy, zarr.open_array(parts.store, mode="r"), out=parts, halo=1)

"""Turn what people pass into something to slice, refusing what would lose its meaning that way."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_OPERATORS = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "divmod", "pow", "lshift"),
    *("rshift", "and", "or", "xor", "neg", "pos", "abs", "invert", "lt", "le", "eq", "ne", "gt"),
    "ge",
)
_ARITHMETIC = frozenset(
    [f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")]
    + ["__array_ufunc__", "__array_function__"]
    + ["sum", "prod", "mean", "std", "var", "min", "max", "cumsum", "cumprod", "dot", "round"]
)
# Their objects have labels, or methods whose numbers differ from NumPy's: they skip NaN, say.
_UNLIKE_NUMPY = frozenset({"pandas", "xarray", "polars", "pyarrow", "torch"})
_KNOWN = _UNLIKE_NUMPY | {"dask", "h5py", "zarr"}

_one_reader = threading.RLock()  # for other libraries' stored arrays; netCDF's would crash
_ANY_READER = contextlib.nullcontext()


class Stored:
    """An array that is read by slicing it, as h5py's and zarr's are. Only workers do that."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._reading = _ANY_READER if home_of(type(source)) else _one_reader
        with self._reading:
            self.shape: tuple[int, ...] = tuple(source.shape)
        if any(length != length for length in self.shape):
            raise ValueError(
                f"a {type(source).__name__} of shape {self.shape} cannot be sliced, as its size is "
                "unknown. Call its compute_chunk_sizes() first."
            )
        self.ndim = len(self.shape)
        self.nbytes = math.prod(self.shape) * source.dtype.itemsize

    def grain(self, axis: int) -> int:
        """Along this axis, the length of the blocks that it is stored in. Each is read whole."""
        chunks = getattr(self._source, "chunks", None)
        size = chunks[axis] if isinstance(chunks, tuple) and len(chunks) == self.ndim else 1
        size = size[0] if isinstance(size, tuple) else size
        return size if isinstance(size, int) and size > 0 else 1

    def __getitem__(self, index: tuple[slice, ...]) -> NDArray[Any]:
        with self._reading:
            part = self._source[index]
        if home_of(type(part)) == "dask":  # `asarray` would hide a mask or units.
            part = part.compute()
        if isinstance(part, np.ma.MaskedArray) and not np.ma.is_masked(part):  # as from netCDF
            part = part.data
        refuse_own_arithmetic(type(part), "a slice of an input")
        array = np.asarray(part)
        if array.ndim != self.ndim:
            raise TypeError(
                f"a {type(self._source).__name__} does not turn into a NumPy array. Convert it "
                "yourself, or slice it in a parallel_for kernel."
            )
        return array


class StoredOutput(Stored):
    """A stored array that results are written to."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.source, self.dtype = source, source.dtype
        self._sharing_blocks = threading.Lock()

    def grain(self, axis: int) -> int:
        """zarr may group its blocks into shards, and then writes each of those whole."""
        shards = getattr(self.source, "shards", None)
        return shards[axis] if isinstance(shards, tuple) else super().grain(axis)

    def is_also(self, other: object) -> bool:
        """Each look-up in a file gives a new object for the same array."""
        if not isinstance(other, Stored):
            return False
        mine, theirs = self.source, other._source
        if home_of(type(mine)) != home_of(type(theirs)) or mine is theirs:
            return mine is theirs
        if home_of(type(mine)) == "h5py":
            return bool(mine.id == theirs.id)
        return home_of(type(mine)) == "zarr" and _zarr_place(mine) == _zarr_place(theirs)

    def write(self, axis: int, span: slice, rows: NDArray[Any]) -> None:
        """To write a part of a block, zarr reads it and writes it whole. Two at once lose rows."""
        grain, index = self.grain(axis), (*(slice(None),) * axis, span)
        shares = span.start % grain or (span.stop % grain and span.stop != self.shape[axis])
        with self._sharing_blocks if shares else _ANY_READER, self._reading:
            self.source[index] = rows

    def rows(self, axis: int, numbers: Sequence[int]) -> NDArray[Any]:
        """They are in rising order. Each block that has any is read once."""
        leading, grain, parts = (slice(None),) * axis, super().grain(axis), []
        for _, group in itertools.groupby(numbers, lambda number: number // grain):
            some = np.array(list(group))
            parts.append(self[(*leading, slice(some[0], some[-1] + 1))].take(some - some[0], axis))
        return np.concatenate(parts, axis, dtype=parts[0].dtype)


def _zarr_place(array: Any) -> object:
    root = getattr(array.store, "root", None) or getattr(array.store, "path", None)
    if root:
        return os.path.realpath(os.path.join(root, array.path))
    # Stores in memory compare by their contents, and a read-only view is another store.
    return id(getattr(array.store, "_store_dict", array.store)), array.path


def writable(given: Any) -> NDArray[Any] | StoredOutput:
    if isinstance(given, np.ndarray):
        if not given.flags.writeable:
            raise ValueError("out is read-only. Pass a writable array, or omit out=.")
        return given
    kind = type(given)
    can_store = hasattr(kind, "__setitem__") and home_of(kind) in (None, "h5py", "zarr")
    if not (can_store and _is_stored(given) and not has_own_arithmetic(kind) and given.shape):
        raise TypeError(
            f"out is a {kind.__name__}. Pass a NumPy array, or an h5py or zarr one, or omit out=."
        )
    return StoredOutput(given)


def _is_stored(given: Any) -> bool:
    kind, is_in_memory = type(given), hasattr(given, "__array_interface__")
    has_dtype = isinstance(getattr(given, "dtype", None), np.dtype)
    has_shape = hasattr(kind, "shape") or "shape" in getattr(given, "__dict__", ())
    return has_dtype and has_shape and not is_in_memory and hasattr(kind, "__getitem__")


def sliceable(given: Any, number: int) -> NDArray[Any] | Stored:
    kind, which = type(given), f"input {number}"
    for each in {kind, *(map(type, given) if isinstance(given, list | tuple) else ())}:
        refuse_own_arithmetic(each, which)
    if isinstance(given, np.ndarray):
        return np.asarray(given) if isinstance(given, np.memmap) else given
    if _is_stored(given):
        stored = Stored(given)
        if stored.ndim:
            return stored
    return np.asarray(given)


def home_of(kind: type) -> str | None:
    """The known library that a type, or a base of it, comes from."""
    homes = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((home for home in homes if home in _KNOWN), None)


def has_own_arithmetic(kind: type) -> bool:
    if not issubclass(kind, np.ndarray):
        return getattr(kind, "__array_ufunc__", None) is not None and home_of(kind) is None
    bases = kind.__mro__[: kind.__mro__.index(np.ndarray)]
    return any(not _ARITHMETIC.isdisjoint(vars(base)) for base in bases)


def refuse_own_arithmetic(kind: type, which: str) -> None:
    if issubclass(kind, np.ma.MaskedArray):
        raise TypeError(
            f"{which} is a masked array, and would lose its mask. Pass .data and .mask as two."
        )
    if home_of(kind) in _UNLIKE_NUMPY or kind.__module__.startswith(
        ("dask.dataframe", "dask_expr")
    ):
        raise TypeError(
            f"{which} is a {kind.__name__}, whose labels and own arithmetic (its std, say) would "
            "be lost in slices. Pass np.asarray() of it if fn is meant for NumPy arrays, or its "
            ".data if that is a Dask array; or call fn whole with runtime.run."
        )
    if has_own_arithmetic(kind):
        raise TypeError(
            f"{which} is a {kind.__name__}, whose own arithmetic (units, say) would be lost. Pass "
            "np.asarray() of it if its plain numbers are right, or call fn whole with runtime.run."
        )

"""Call the function on a few rows, and later compare their results with those from the tiles.

A *row* is one index along the sliced axis. If each row's result depends on that row alone, and on
its halo, then the row gives the same result in any company. A trial gives it other company.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .kinds import StoredOutput

_SPREAD_ROWS = 32
_ROUNDINGS = 64  # that may add up, in a result that is far from zero


class Sample(NamedTuple):
    """Copies of some rows, in order, each amid its halo."""

    rows: Sequence[int]  # in the whole array
    positions: Sequence[int]  # of those, in `arrays`
    length: int
    arrays: list[NDArray[Any]]  # for each input
    taken_after: Any = None  # the tile, if the function had already had it

    @staticmethod
    def of(rows: list[int], halo: int, parts: list[Any], axes: Sequence[int], first: int) -> Sample:
        """From ``parts``, which begin at row ``first``. Only the array's ends may cut a halo."""
        stop = first + parts[0].shape[axes[0]]
        indexes: list[int] = []
        positions = []
        for row in rows:
            start = max(row - halo, first)
            positions.append(len(indexes) + row - start)
            indexes += range(start - first, min(row + halo + 1, stop) - first)
        # Not `take`, which would copy the whole of an array that is not contiguous.
        arrays = [part[(*(slice(None),) * axis, indexes)] for part, axis in zip(parts, axes)]  # noqa: B905
        return Sample(rows, positions, len(indexes), arrays)

    @staticmethod
    def evenly(rows: range, arrays: list[Any], axes: Sequence[int]) -> Sample:
        """`of`, for rows without a halo, in a third of the time."""
        cut = _as_index(rows)
        taken = [a[(*(slice(None),) * axis, cut)].copy("K") for a, axis in zip(arrays, axes)]  # noqa: B905
        return Sample(rows, range(len(rows)), len(rows), taken)

    @staticmethod
    def joined(samples: list[Sample], axes: Sequence[int]) -> Sample:
        rows: list[int] = []
        positions: list[int] = []
        length = 0
        for sample in (samples := sorted(samples, key=lambda sample: sample.rows[0])):
            rows += sample.rows
            positions += [length + position for position in sample.positions]
            length += sample.length
        arrays = [_join([each.arrays[i] for each in samples], axis) for i, axis in enumerate(axes)]
        return Sample(rows, positions, length, arrays)

    def with_far_rows(self, others: Sample, axes: Sequence[int]) -> Sample | None:
        """Long rows all have much the same mean and spread, so company changes them little.

        Rows made of each column's greatest or least in ``others`` change them a lot. It is None
        where real rows do as well, or where such rows may not be valid, as with indexes.
        """
        is_wide = all(a.dtype.kind == "f" and a.size >= 8 * self.length for a in self.arrays)
        if not is_wide or self.length != len(self.rows):
            return None
        count, arrays = max(3, self.length // 2), []
        for array, other, axis in zip(self.arrays, others.arrays, axes, strict=True):
            far = [way.reduce(other, axis, keepdims=True) for way in (np.fmax, np.fmin)]
            arrays.append(_join([array, *(far[i % 3 == 1] for i in range(count))], axis))
        return Sample(self.rows, self.positions, self.length + count, arrays)


def _as_index(rows: Sequence[int]) -> Any:
    return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def _join(arrays: list[NDArray[Any]], axis: int) -> NDArray[Any]:
    joined = np.concatenate(arrays, axis, dtype=arrays[0].dtype)
    return joined if type(joined) is type(arrays[0]) else joined.view(type(arrays[0]))


class Trial:
    def __init__(self, fn: Callable[..., Any], sample: Sample) -> None:
        """It uses the sample up, if the function writes to its input."""
        self.sample = sample
        self.results: list[Any] | None = None  # None: the function raised
        before = [_bytes_of(array) for array in sample.arrays]
        try:
            with np.errstate(all="ignore"):  # The tiles give the warnings that are due.
                returned = fn(*sample.arrays)
        except Exception:  # It may need more rows than these.
            pass
        else:
            results = returned if isinstance(returned, tuple) else (returned,)
            if all(isinstance(each, np.ndarray) for each in results):
                # A view may be of scratch space, which a tile may yet use.
                self.results = [each if each.base is None else each.copy() for each in results]
        self.has_written = before != [_bytes_of(array) for array in sample.arrays]

    def agrees_with(self, outputs: Sequence[Any], axis: int) -> bool:
        sample = self.sample
        if self.results is None or len(self.results) != len(outputs):
            return False
        for result, output in zip(self.results, outputs, strict=True):
            if result.ndim != output.ndim or result.shape[axis] != sample.length:
                return False
            leading: Any = (slice(None),) * (axis % output.ndim)
            found = result
            if len(sample.rows) < sample.length:
                found = result[(*leading, _as_index(sample.positions))]
            if isinstance(output, StoredOutput):
                wanted = output.rows(len(leading), sample.rows)
                if _bytes_of(found) == _bytes_of(wanted) and found.shape == wanted.shape:
                    continue
                length = output.shape[axis]  # Only these of its rows are needed from here on.
                output = output.rows(len(leading), range(0, length, -(-length // _SPREAD_ROWS)))
            else:
                wanted = output[(*leading, _as_index(sample.rows))]
            if not _agree(found, wanted, output, len(leading), sample.arrays):
                return False
        return True


def read_only(part: Any) -> Any:
    if isinstance(part, np.ndarray):
        part = part.view()
        part.flags.writeable = False
    return part


def tries_to_write(fn: Callable[..., Any], sample: Sample) -> bool:
    """``x[x < 0] = 0`` changes nothing in most rows, but NumPy refuses it on any read-only ones."""
    try:
        with np.errstate(all="ignore"):
            fn(*map(read_only, sample.arrays))
    except Exception as error:  # Cython asks for a writable "source" even if it only reads that.
        return bool(re.search("read-?only", str(error))) and "source" not in str(error)
    return False


def _bytes_of(array: NDArray[Any]) -> object:
    """Comparing these is quick on a few rows, works for every dtype, and takes NaN for NaN."""
    return array.tolist() if array.dtype.kind == "T" else array.tobytes()  # "T" holds pointers.


def _agree(
    found: NDArray[Any], wanted: NDArray[Any], output: NDArray[Any], axis: int, inputs: list[Any]
) -> bool:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if _bytes_of(found) == _bytes_of(wanted):
        return True
    if names := found.dtype.names:
        return all(_agree(found[n], wanted[n], output[n], axis, inputs) for n in names)
    if found.dtype.kind == "O":
        return all(map(_are_equal_objects, found.flat, wanted.flat))
    if found.dtype.kind not in "fc":
        return False
    # A matrix product's last bits depend on its shape. So allow half of the digits to differ, of
    # the least precise type and of the column's usual size: a sum may happen to cancel out.
    kinds = [each.dtype for each in (found, *inputs) if each.dtype.kind in "fc"]
    rounding = max(float(np.finfo(kind).eps) for kind in kinds)
    others = output.swapaxes(0, axis)[:: -(-output.shape[axis] // _SPREAD_ROWS)]
    found, wanted = found.swapaxes(0, axis), wanted.swapaxes(0, axis)
    with np.errstate(all="ignore"):
        gaps, sizes = np.abs(found - wanted), np.abs(wanted)
        is_same = (found == wanted) | ((found != found) & (wanted != wanted))
        is_far = ~(is_same | (gaps < _ROUNDINGS * rounding * sizes))
        if not is_far.any():
            return True
        allowed = rounding**0.5 * np.fmax(sizes, _median_above_zero(sizes))
        # But timestamps and temperatures differ only in their last digits, so go by the spread too.
        spread = np.fmax.reduce(np.abs(np.concatenate([others, wanted]) - wanted[:1]), initial=0)
        noise = _ROUNDINGS * rounding * np.fmax.reduce(sizes, axis=None)
        allowed = np.fmin(allowed, rounding**0.5 * spread + noise)
        return bool(np.all(np.isfinite(gaps) & (gaps <= allowed), where=is_far))


def _median_above_zero(sizes: NDArray[Any]) -> NDArray[Any]:
    """Of each column. An outlier would let the greatest hide every other difference."""
    ordered = np.sort(np.where(np.isfinite(sizes), sizes, 0), axis=0)
    middle = len(ordered) - 1 - np.count_nonzero(ordered, axis=0) // 2
    return np.take_along_axis(ordered, middle[None], axis=0)


def _are_equal_objects(a: Any, b: Any) -> bool:
    if type(a).__eq__ is vars(object)["__eq__"]:  # Two calls could not give the same one.
        return type(a) is type(b)
    try:
        return a is b or bool(np.all((a == b) | ((a != a) & (b != b))))
    except Exception:  # as from lists of arrays
        return False

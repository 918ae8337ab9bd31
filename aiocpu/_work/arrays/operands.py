"""Decide along which of its axes each input is sliced, if any."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from ..._checks import brief, name_of
from ...window import _axis_index
from .kinds import Stored, sliceable

_ELEMENTWISE_KEYWORDS = frozenset({"dtype", "casting", "order", "signature", "subok"})
_ALL = slice(None)


class Operands:
    """`leading` has each input's index up to its sliced axis, or None if it is passed whole."""

    _bytes = _broadcast_bytes = 0

    def __init__(self, fn: Callable[..., Any], given: Sequence[Any], axis: int) -> None:
        if not given:
            raise TypeError("map_array got nothing to map over. Pass at least one array after fn.")
        ufunc = None if type(fn) is FunctionType else _ufunc_of(fn)
        self.broadcasts = ufunc is not None
        self.arrays: list[Any] = list(given)
        self.are_in_memory = self.may_split = True
        self.length: int | None  # along the axis; None if only a call of all of it can tell
        self.leading: list[tuple[slice, ...] | None] = []
        for position, each in enumerate(given):
            # A Python number stays one, since an array of it would widen the result's dtype.
            if type(each) is not np.ndarray and not (ufunc and isinstance(each, _NUMBERS)):
                self.arrays[position] = sliceable(each, position + 1)
                self.are_in_memory &= not isinstance(self.arrays[position], Stored)
            self._bytes += getattr(self.arrays[position], "nbytes", 0)
        if ufunc is None:
            self._line_up(given, axis)
        elif getattr(ufunc, "excludes", False):
            self._keep_whole()
        else:
            self._broadcast(ufunc, axis)

    def _line_up(self, given: Sequence[Any], axis: int) -> None:
        lengths: list[int] = []
        ranks = set()
        for array in self.arrays:
            if not array.ndim:
                raise _no_axis(given[len(lengths)])
            self.leading.append((_ALL,) * _axis_index(axis, array.ndim))
            lengths.append(array.shape[axis])
            ranks.add(array.ndim)
        length = self.length = lengths[0]
        if lengths.count(length) != len(lengths):
            raise ValueError(
                f"the inputs have unequal lengths {lengths} along axis {axis}. Make them equally "
                "long, or bind an array that should stay whole with functools.partial."
            )
        if len(ranks) > 1:  # fn may broadcast the lower rank along another axis of that length.
            higher = [array for array in self.arrays if array.ndim > min(ranks)]
            self.may_split = all(array.shape.count(length) == 1 for array in higher)

    def _broadcast(self, ufunc: Any, axis: int) -> None:
        """Only the axes that it loops over can be sliced, and those come first in its results."""
        shapes = [getattr(array, "shape", ()) for array in self.arrays]
        cores = re.findall(r"\(([^)]*)\)", ufunc.signature or "")
        ranks = [len(core.split(",")) if core.strip() else 0 for core in cores] or [0] * len(shapes)
        loops = [s[: max(0, len(s) - rank)] for s, rank in zip(shapes, ranks, strict=False)]
        try:
            shape = loops[0] if loops.count(loops[0]) == len(loops) else np.broadcast_shapes(*loops)
        except ValueError:
            raise ValueError(
                f"{name_of(ufunc)} cannot broadcast inputs of shapes {shapes}: they have unequal "
                "lengths. Give them shapes that NumPy can pair, from the last axis backwards."
            ) from None
        if not cores and not shape:
            raise _no_axis(self.arrays[0])
        if cores:
            _axis_index(axis, max(map(len, shapes)) or 1)
            own = set(ranks[ufunc.nin :])  # how many axes of its own each result has
            position = axis if axis >= 0 else axis + len(shape) + max(own)
            is_certain = axis >= 0 or (len(own) == 1 and "?" not in ufunc.signature)
            if not (is_certain and 0 <= position < len(shape) and len(loops) == len(shapes)):
                self._keep_whole()
                return
        else:
            position = _axis_index(axis, len(shape))
        length = self.length = shape[position]
        widest = max(getattr(array, "itemsize", 1) for array in self.arrays)
        self._broadcast_bytes = math.prod(shape) * widest
        for loop in loops:
            own_axis = position - len(shape) + len(loop)
            is_sliced = own_axis >= 0 and loop[own_axis] == length
            self.leading.append((_ALL,) * own_axis if is_sliced else None)

    def _keep_whole(self) -> None:
        self.leading, self.length, self.may_split = [None] * len(self.arrays), None, False

    def slices(self, span: slice) -> list[Any]:
        return [
            array[(*leading, span)] if leading is not None else _whole(array)
            for array, leading in zip(self.arrays, self.leading)  # noqa: B905
        ]

    def bytes_to_read(self) -> int:
        """Or those that a ufunc writes, if its inputs broadcast to more."""
        return max(self._bytes, self._broadcast_bytes)

    def sliced(self) -> list[tuple[Any, int]]:
        """The inputs that are, each with its axis."""
        pairs = zip(self.arrays, self.leading, strict=True)
        return [(array, len(leading)) for array, leading in pairs if leading is not None]


_NUMBERS = (int, float, complex)


def _whole(array: Any) -> Any:
    return array[(_ALL,)] if isinstance(array, Stored) else array


def _ufunc_of(fn: Any) -> Any:
    if (
        type(fn) is functools.partial
        and not fn.args
        and fn.keywords.keys() <= _ELEMENTWISE_KEYWORDS
    ):
        fn = fn.func
    if isinstance(fn, np.ufunc):
        return fn
    if isinstance(fn, np.vectorize):
        return _Vectorized(fn)
    wrapped = getattr(fn, "ufunc", None)  # as numba's vectorize and guvectorize have
    return wrapped if isinstance(wrapped, np.ufunc) else None


class _Vectorized:
    def __init__(self, fn: np.vectorize) -> None:
        self.__name__ = name_of(fn)
        self.signature = fn.signature
        self.nin = (fn.signature or "").partition("->")[0].count("(")
        self.excludes = any(isinstance(each, int) for each in fn.excluded or ())


def _no_axis(given: object) -> ValueError:
    return ValueError(
        f"the input {brief(given)} has no axis to slice. Pass an array, and bind any scalars "
        "with functools.partial."
    )

"""Check what each slice's call returns, and put it in its place."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...window import _axis_index
from .kinds import StoredOutput, has_own_arithmetic, writable
from .operands import Operands

_OVERLAP_EFFORT: Any = 100_000  # NumPy's stubs know only -1 and 0.
_ALL = slice(None)


class Outputs:
    """One array, or a tuple of them. Those that the caller did not give follow the first result."""

    def __init__(self, out: Any, operands: Operands, axis: int, halo: int) -> None:
        self._operands, self._axis = operands, axis
        self._lock = threading.Lock()
        self._given = out
        self.overwrite_an_input = False
        self._arrays: list[Any] | None = None
        self._kind: type | None = None  # of the tuple, if that is what fn returns
        self.stored: list[StoredOutput] = []
        if out is not None:
            parts = [
                o if o is None else writable(o) for o in (out if type(out) is tuple else [out])
            ]
            self._given = tuple(parts) if type(out) is tuple else parts[0]
            given = [each for each in parts if each is not None]
            self.stored = [each for each in given if isinstance(each, StoredOutput)]
            for each in given:
                self._check_given(each, halo)
            if any(_overlaps(a, b) for a, b in itertools.combinations(given, 2)):
                raise ValueError("two of the arrays in out overlap. Give each result its own.")

    def _check_given(self, out: NDArray[Any] | StoredOutput, halo: int) -> None:
        length = self._operands.length
        if length is not None and out.shape[_axis_index(self._axis, out.ndim)] != length:
            raise ValueError(
                f"out has shape {out.shape}, but the inputs are {length} long along axis "
                f"{self._axis}. Give it that length there."
            )
        for number, array in enumerate(self._operands.arrays, 1):
            if isinstance(out, StoredOutput):
                is_same = out.is_also(array)
            else:
                is_same = isinstance(array, np.ndarray) and _is_same_view(array, out)
            self.overwrite_an_input |= is_same
            if not is_same and _overlaps(out, array):
                raise ValueError(
                    f"out overlaps input {number} without being exactly it, so one tile would "
                    "overwrite what another has yet to read. Pass that input itself, or a copy."
                )
            if halo and is_same and out.nbytes:
                raise ValueError(
                    f"out is input {number}, so with halo={halo} one tile would overwrite what its "
                    "neighbour has yet to read. Pass another array, or omit out=."
                )

    def result(self) -> Any:
        assert self._arrays is not None
        arrays = [each.source if isinstance(each, StoredOutput) else each for each in self._arrays]
        return arrays[0] if self._kind is None else getattr(self._kind, "_make", tuple)(arrays)

    def arrays(self) -> list[Any]:
        assert self._arrays is not None
        return self._arrays

    def start_again(self) -> None:
        self._arrays = None

    def checked(self, name: str, returned: Any, length: int) -> list[NDArray[Any]]:
        """The arrays that a call on a slice of that length has returned."""
        results = list(returned) if isinstance(returned, tuple) and returned else [returned]
        for result in results:
            self._check(name, result, length)
        return results

    def put(self, name: str, returned: Any, read: slice, span: slice, *, is_all: bool) -> None:
        """``returned`` is for the steps in ``read``, of which those in ``span`` are wanted."""
        is_plain = is_all and type(returned) is np.ndarray and self._given is None
        if is_plain and self._operands.length is not None and _is_new(returned):
            self._check(name, returned, span.stop)
            self._arrays = [returned]
            return
        kind = type(returned) if isinstance(returned, tuple) and returned else None
        if self._operands.length is None:
            results = list(map(np.asarray, [returned] if kind is None else returned))
        else:
            results = self.checked(name, returned, read.stop - read.start)
        if self._arrays is None:
            with self._lock:
                if self._arrays is None:
                    self._kind = kind
                    self._arrays = self._make(name, results, kind, is_all)
        if kind is not self._kind or len(results) != len(self._arrays):
            raise ValueError(
                f"{name} returned {_count(kind, results)} for one slice, and "
                f"{_count(self._kind, self._arrays)} for another. fn must return the same for all."
            )
        if kind is not None and self._given is not None:  # One may be a view of another's place.
            results = [r.copy() if self._may_be_overwritten(r) else r for r in results]
        for result, out in zip(results, self._arrays):  # noqa: B905
            if result is out:
                continue
            shape, axis = out.shape, self._axis % max(1, out.ndim)
            if not is_all:
                shape = (*shape[:axis], span.stop - span.start, *shape[axis + 1 :])
                if read is not span:
                    wanted = slice(span.start - read.start, span.stop - read.start)
                    result = result[(*(_ALL,) * (self._axis % result.ndim), wanted)]
            if shape != result.shape or out.dtype != result.dtype:
                if self._given is not None and shape == result.shape:
                    raise ValueError(
                        f"{name} returned {result.dtype}, where out calls for {out.dtype}, and "
                        "nothing is cast. Give out that dtype, or have fn end with .astype."
                    )
                other = "another slice's result" if self._given is None else "out"
                raise ValueError(
                    f"{name} returned {result.dtype} of shape {result.shape}, where {other} "
                    f"calls for {out.dtype} of shape {shape}. fn must return the same "
                    "dtype for every slice (use .astype, or np.vectorize's otypes), and the same "
                    f"dimensions apart from axis {self._axis}."
                )
            if isinstance(out, StoredOutput):
                out.write(axis, slice(0, shape[axis]) if is_all else span, result)
            else:
                out[... if is_all else (*(_ALL,) * axis, span)] = result

    def _may_be_overwritten(self, result: NDArray[Any]) -> bool:
        in_memory = (out for out in self._given if isinstance(out, np.ndarray))
        return any(np.may_share_memory(result, out) for out in in_memory)

    def _check(self, name: str, result: Any, length: int) -> None:
        kind = type(result)
        is_array = kind is np.ndarray or (
            isinstance(result, np.ndarray) and not has_own_arithmetic(kind)
        )
        has_axis = is_array and -result.ndim <= self._axis < result.ndim
        if not (has_axis and result.shape[self._axis] == length):
            found = f"shape {result.shape}" if is_array else f"a {kind.__name__}"
            raise ValueError(
                f"{name} returned {found} for a slice of length {length}. fn must return a plain "
                f"array, or a tuple of them, that keeps its slice's length along axis {self._axis}"
                " (a negative axis counts from its end); to reduce along it, use parallel_for."
            )

    def _make(self, name: str, results: list[Any], kind: type | None, is_all: bool) -> list[Any]:
        given = self._given
        if given is None:
            outs = [None] * len(results)
        else:
            outs = list(given) if type(given) is tuple else [given]
            if len(outs) != len(results) or (kind is not None and type(given) is not tuple):
                raise ValueError(
                    f"{name} returned {_count(kind, results)}, and out is "
                    f"{_count(tuple if type(given) is tuple else None, outs)}. Give out an array, "
                    "or None, for each that fn returns."
                )
        pairs = zip(outs, results, strict=True)
        return [self._allocate(result, is_all) if out is None else out for out, result in pairs]

    def _allocate(self, result: NDArray[Any], is_all: bool) -> NDArray[Any]:
        if is_all and _is_new(result):
            return result
        shape = list(result.shape)
        if not is_all:
            shape[self._axis] = self._operands.length
        strides: Sequence[int] = getattr(self._operands.arrays[0], "strides", ())
        is_fortran = len(strides) > 1 and abs(strides[0]) < abs(strides[-1])
        return np.empty(shape, result.dtype, order="F" if is_fortran else "C")


def _is_new(result: NDArray[Any]) -> bool:
    """A view may be of an input or of scratch space, and the caller is owed a new array."""
    return result.base is None and result.flags.writeable


def _count(kind: type | None, arrays: Sequence[object]) -> str:
    return "one array" if kind is None else f"a {kind.__name__} of {len(arrays)}"


def _is_same_view(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return a is b or (
        all(
            a.__array_interface__[key] == b.__array_interface__[key] for key in ("shape", "strides")
        )
        and (a.ctypes.data, a.itemsize) == (b.ctypes.data, b.itemsize)
    )


def _overlaps(a: NDArray[Any] | StoredOutput, b: object) -> bool:
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return isinstance(a, StoredOutput) and a.is_also(b)
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True

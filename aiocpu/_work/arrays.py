"""Apply a function to matching, cache-sized slices of arrays, and assemble what it returns."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._checks import MAX_ITEMS, brief, name_of, optional_number
from .._loop.outbox import Outbox
from .._loop.waiting import submit_and_wait
from .._reporting import add_note
from .._sched import Call, Route
from .._workers.runners import CALL_HERE, ItemRunner
from .._workers.worker import current_worker
from ..topology import Cpu
from ..topology._model import ASSUMED_L2
from ..window import _axis_index
from .inputs import Inputs
from .maps import MapJob

# Each NumPy operation gives the GIL up and takes it back. On less than this, workers spend
# their time passing it around.
_MIN_TILE_BYTES_WITH_GIL = 256 * 1024
_MIN_TILE_BYTES = 32 * 1024
# Up to here a tile is the whole L2, as fewer calls gain more than fitting does. Beyond, half.
_AMPLE_TILE_BYTES = 1 << 20
# Below this, a second worker's wake-up and the copy into the output cost more than they gain.
_MIN_SPLIT_BYTES = 512 * 1024
# Slices across the fast axis touch memory in runs; shorter ones waste cache lines and prefetch.
_MIN_RUN_BYTES = 4096
_OVERLAP_EFFORT: Any = 100_000  # NumPy's stubs know only -1 and 0.


class Tiling:
    """One `map_array` call. The workers call it `count` times, and each call does one tile."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arrays: tuple[ArrayLike, ...],
        axis: int,
        out: NDArray[Any] | None,
        chunk_size: int | None,
    ) -> None:
        if not arrays:
            raise TypeError("map_array got nothing to map over. Pass at least one array after fn.")
        self._fn = fn
        self._axis = axis
        self._inputs: list[NDArray[Any]] = []
        self._leading: list[tuple[slice, ...]] = []  # the index of each input, up to the axis
        lengths = []
        for given in arrays:
            array = given if type(given) is np.ndarray and given.ndim else _as_array(given)
            self._inputs.append(array)
            self._leading.append((slice(None),) * _axis_index(axis, array.ndim))
            lengths.append(array.shape[axis])
        if lengths.count(lengths[0]) != len(lengths):
            raise ValueError(
                f"the inputs have unequal lengths {lengths} along axis {axis}. Make them equally "
                "long, or bind an array that should stay whole with functools.partial."
            )
        self._length = lengths[0]
        self._steps = optional_number("chunk_size", chunk_size)
        self._lock = threading.Lock()
        self._out_is_given = out is not None
        self.out = out
        self.count = 1
        self._shares: list[range] = []
        if out is not None:
            self._check_out(out)

    @property
    def __name__(self) -> str:
        return name_of(self._fn)

    def _check_out(self, out: NDArray[Any]) -> None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out is a {type(out).__name__}. Pass a NumPy array, or omit out=.")
        if not out.flags.writeable:
            raise ValueError("out is read-only. Pass a writable array, or omit out=.")
        if out.shape[_axis_index(self._axis, out.ndim)] != self._length:
            raise ValueError(
                f"out has shape {out.shape}, but the inputs are {self._length} long along axis "
                f"{self._axis}. Give it that length there."
            )
        for number, array in enumerate(self._inputs, 1):
            if not _is_same_view(array, out) and _overlaps(array, out):
                raise ValueError(
                    f"out overlaps input {number} without being exactly it, so one tile would "
                    "overwrite what another has yet to read. Pass that input itself, or a copy."
                )

    async def run(self, route: Route, outbox: Outbox, abandon: bool) -> NDArray[Any]:
        self._choose_tiles((place.cpu for place in route.places.values()), route.plan.threads)
        if self.count == 1:
            waiter = outbox.loop.create_future()
            call = Call(self, (0,), route, outbox, waiter, CALL_HERE)
            await submit_and_wait(call, outbox.scheduler.submit_call, waiter, abandon)
        else:
            turns = Inputs(self.count, list, int)
            job = MapJob(self, turns, route, outbox, ItemRunner(), describe=lambda turn: None)
            await job.run(abandon)
        assert self.out is not None
        return self.out

    def _choose_tiles(self, cpus: Iterable[Cpu], threads: int) -> None:
        """Choose the tiles, and give each worker a contiguous share of them."""
        _keep_temporaries_mapped(_MIN_SPLIT_BYTES)
        if self._steps is not None:
            self.count = max(1, -(-self._length // self._steps))
            if self.count > MAX_ITEMS:
                raise ValueError(
                    f"chunk_size={self._steps} makes {self.count:,} slices, and the limit is "
                    f"{MAX_ITEMS:,}. Pass a larger one, or omit it."
                )
        elif (total := sum([array.nbytes for array in self._inputs])) >= _MIN_SPLIT_BYTES:
            self.count = self._count_for(total, min(cpu.l2 or ASSUMED_L2 for cpu in cpus), threads)
        if self.count > 1:
            edges = [i * self.count // threads for i in range(threads + 1)]
            self._shares = list(map(range, edges, edges[1:]))

    def _count_for(self, total: int, cache: int, threads: int) -> int:
        has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        floor = _MIN_TILE_BYTES_WITH_GIL if has_gil and threads > 1 else _MIN_TILE_BYTES
        tile_bytes = max(floor, min(cache, _AMPLE_TILE_BYTES), cache // 2)
        _keep_temporaries_mapped(tile_bytes)
        count = -(-total // tile_bytes)
        for array, leading in zip(self._inputs, self._leading, strict=True):
            across = abs(array.strides[len(leading)]) * self._length
            if 0 < across < array.nbytes:
                count = min(count, max(1, across // _MIN_RUN_BYTES))
        # Equal shares for the workers, as long as each share is worth waking one.
        workers = min(threads, 2 * total // _MIN_SPLIT_BYTES)
        return min(self._length, -(-count // workers) * workers)

    def _take_span(self) -> slice:
        """The next tile of this worker's share, or else the last of the largest share left.

        Workers that took neighbouring tiles would fault in and clear the same huge pages.
        """
        own = current_worker().index
        with self._lock:
            shares = self._shares
            if shares[own]:
                tile, shares[own] = shares[own][0], shares[own][1:]
            else:
                other = shares.index(max(shares, key=len))
                tile, shares[other] = shares[other][-1], shares[other][:-1]
        if self._steps is not None:
            return slice(tile * self._steps, min(self._length, (tile + 1) * self._steps))
        return slice(tile * self._length // self.count, (tile + 1) * self._length // self.count)

    def __call__(self, _: object) -> None:
        span = self._take_span() if self.count > 1 else slice(0, self._length)
        pairs = zip(self._inputs, self._leading, strict=True)
        try:
            result = self._fn(*[array[(*leading, span)] for array, leading in pairs])
        except BaseException as error:
            where = f"the slice {span.start}:{span.stop} along axis {self._axis}"
            add_note(error, f"aiocpu: raised by {self.__name__} on {where}")
            raise
        axis = self._check_length(result, span.stop - span.start)
        if self.out is None:
            # A view may be of an input or of scratch space, and the caller is owed a new array.
            if self.count == 1 and result.base is None and result.flags.writeable:
                self.out = result
                return
            with self._lock:
                if self.out is None:
                    self.out = self._allocate(result, axis)
        target = self.out[(*(slice(None),) * (self._axis % self.out.ndim), span)]
        if target.shape != result.shape or target.dtype != result.dtype:
            other = "out" if self._out_is_given else "another slice's result"
            raise ValueError(
                f"{self.__name__} returned {result.dtype} of shape {result.shape}, where {other} "
                f"calls for {target.dtype} of shape {target.shape}. fn must return the same dtype "
                f"for every slice, and the same dimensions apart from axis {self._axis}."
            )
        target[...] = result

    def _check_length(self, result: Any, length: int) -> int:
        """Return the result's own number for the axis."""
        is_array = isinstance(result, np.ndarray) and not _is_masked(result)
        has_axis = is_array and -result.ndim <= self._axis < result.ndim
        if has_axis and result.shape[self._axis] == length:
            return int(self._axis % result.ndim)
        found = f"shape {result.shape}" if is_array else f"a {type(result).__name__}"
        raise ValueError(
            f"{self.__name__} returned {found} for a slice of length {length}. fn must return a "
            f"plain array that keeps its slice's length along axis {self._axis}; "
            "to reduce along that axis, use parallel_for."
        )

    def _allocate(self, result: NDArray[Any], axis: int) -> NDArray[Any]:
        shape = (*result.shape[:axis], self._length, *result.shape[axis + 1 :])
        first = self._inputs[0]
        is_fortran = first.ndim > 1 and abs(first.strides[0]) < abs(first.strides[-1])
        return np.empty(shape, result.dtype, order="F" if is_fortran else "C")


@functools.cache
def _keep_temporaries_mapped(tile_bytes: int) -> None:
    """Stop glibc from returning each tile's temporaries to the OS, to fault them in again.

    It keeps up to twice the largest block (under 32 MiB) that was ever freed; see mallopt(3).
    Freeing one that was never touched raises that mark at no cost.
    """
    np.empty(min(8 * tile_bytes, 30 << 20), np.uint8)


def _is_masked(array: object) -> bool:
    return type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)


def _as_array(array: ArrayLike) -> NDArray[Any]:
    if _is_masked(array):
        raise TypeError("a masked array would lose its mask. Pass .data and .mask as two inputs.")
    plain = np.asarray(array)
    if not plain.ndim:
        raise ValueError(
            f"the input {brief(array)} has no axis to slice. Bind scalars with functools.partial."
        )
    return plain


def _is_same_view(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return a is b or (
        all(
            a.__array_interface__[key] == b.__array_interface__[key] for key in ("shape", "strides")
        )
        and (a.ctypes.data, a.itemsize) == (b.ctypes.data, b.itemsize)
    )


def _overlaps(a: NDArray[Any], b: NDArray[Any]) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True

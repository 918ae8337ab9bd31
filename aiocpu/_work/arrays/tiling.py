"""Apply a function to matching, cache-sized slices of arrays."""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._checks import MAX_ITEMS, name_of, optional_number, require_sync, whole_number
from ..._loop.outbox import Outbox
from ..._loop.waiting import submit_and_wait
from ..._reporting import add_note
from ..._sched import Call, Route
from ..._workers.runners import CALL_HERE, ItemRunner
from ..._workers.worker import current_worker
from ...topology._model import l2_share
from ..blocked import Waiting
from ..inputs import Inputs
from ..maps import MapJob, Progress, SmallMapJob, is_small
from .kinds import Stored
from .labels import check_labels
from .operands import Operands
from .outputs import Outputs

# Each NumPy operation gives the GIL up and takes it back. On less than this, workers spend
# their time passing it around.
_MIN_TILE_BYTES_WITH_GIL = 256 * 1024
_MIN_TILE_BYTES = 32 * 1024
# Up to here a tile is the core's L2, as fewer calls gain more than fitting does. Beyond, half.
_AMPLE_TILE_BYTES = 1 << 20
# Below this, a second worker's wake-up and the copy into the output cost more than they gain.
_MIN_SPLIT_BYTES = 512 * 1024
# Slices across the fast axis touch memory in runs; shorter ones waste cache lines and prefetch.
_MIN_RUN_BYTES = 4096
_HALOS_PER_TILE = 8  # at least, so that a quarter of the work at most is done twice
_MIN_SKEWED_STEPS = 16


class Tiling:
    """One `map_array` call. The workers call it `count` times, and each call does one tile."""

    count = 1
    _skew = 0  # steps that the first tile gives to the second

    def __init__(
        self,
        fn: Callable[..., Any],
        arrays: tuple[Any, ...],
        axis: int,
        out: Any,
        chunk_size: int | None,
        halo: int,
        progress: Callable[[int], object] | None,
    ) -> None:
        if progress is not None:
            require_sync(progress, "progress")
        self._fn = fn
        self.__name__ = name_of(fn)
        self._axis = axis
        self._progress = progress
        self._steps = optional_number("chunk_size", chunk_size)
        self._halo = whole_number("halo", halo, 0)
        operands = self._operands = Operands(fn, arrays, axis)
        if not operands.are_plain:
            check_labels(arrays, None if operands.broadcasts else axis)
        self._length = 1 if operands.length is None else operands.length
        self._outputs = Outputs(out, operands, axis, self._halo)

    async def run(self, route: Route, outbox: Outbox, abandon: bool) -> Any:
        job = self.job(route, outbox)
        if isinstance(job, Call):
            job.receipt = outbox.loop.create_future()
            await submit_and_wait(job, outbox, job.receipt, abandon)
        else:
            await job.run(abandon)
        return self.result()

    def job(self, route: Route, sink: Waiting) -> Call | MapJob | SmallMapJob:
        """Whoever waits for it sets its receipt."""
        self._choose_tiles(route)
        if self.count == 1 and self._progress is None:
            return Call(self, (0,), route, sink, None, CALL_HERE)
        turns = Inputs(self.count, list, int)
        if self._progress is None and is_small(self.count, route):
            return SmallMapJob(self, turns, route, sink, describe=_unnamed)
        report = None if self._progress is None else Progress(self._progress, sum).report
        return MapJob(self, turns, route, sink, ItemRunner(), on_arrival=report, describe=_unnamed)

    def result(self) -> Any:
        return self._outputs.result()

    def _choose_tiles(self, route: Route) -> None:
        """Choose the tiles, and give each worker a contiguous share of them."""
        _keep_temporaries_mapped(_MIN_SPLIT_BYTES)
        if not self._operands.may_split:
            return
        if self._steps is None:
            self._fit_the_cache(route)
        if self._steps is not None:
            self.count = max(1, -(-self._length // self._steps))
            if self.count > MAX_ITEMS:
                raise ValueError(
                    f"chunk_size={self._steps} makes {self.count:,} slices, and the limit is "
                    f"{MAX_ITEMS:,}. Pass a larger one, or omit it."
                )
        if self.count > 1:
            threads = route.plan.threads
            edges = [i * self.count // threads for i in range(threads + 1)]
            self._shares = list(map(range, edges, edges[1:]))
            self._lock = threading.Lock()

    def _fit_the_cache(self, route: Route) -> None:
        operands, length, threads = self._operands, self._length, route.plan.threads
        total = operands.bytes_to_read()
        if total < _MIN_SPLIT_BYTES:
            return
        cache = min(l2_share(place.cpu) for place in route.places.values())
        has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        floor = _MIN_TILE_BYTES_WITH_GIL if has_gil and threads > 1 else _MIN_TILE_BYTES
        tile_bytes = max(floor, min(cache, _AMPLE_TILE_BYTES), cache // 2)
        _keep_temporaries_mapped(tile_bytes)
        count, grain, sliced = -(-total // tile_bytes), 1, operands.sliced()
        for array, axis in sliced:
            if isinstance(array, Stored):
                grain = max(grain, array.grain(axis))
                across = array.nbytes // max(1, math.prod(array.shape[:axis]))
            else:
                across = abs(array.strides[axis]) * length
            if 0 < across < array.nbytes:
                count = min(count, max(1, across // _MIN_RUN_BYTES))
        # Equal shares for the workers, as long as each share is worth waking one.
        workers = min(threads, 2 * total // _MIN_SPLIT_BYTES)
        if self._halo:
            count = min(count, max(1, length // (_HALOS_PER_TILE * self._halo)))
            workers = min(workers, max(1, length // self._halo))
        count = self.count = min(length, -(-count // workers) * workers)
        if grain > 1:
            self._steps = max(1, length // count // grain) * grain
        elif length >= count * _MIN_SKEWED_STEPS and any(array.ndim > 1 for array, _ in sliced):
            # With equal tiles, x @ x.T would give pieces that fit together, into the wrong shape.
            self._skew = int(length % count == 0)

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
        start, stop = tile * self._length // self.count, (tile + 1) * self._length // self.count
        return slice(start - (tile == 1) * self._skew, stop - (tile == 0) * self._skew)

    def __call__(self, _: object) -> int:
        """Return how many steps it has done."""
        is_all = self.count == 1
        read = span = slice(0, self._length) if is_all else self._take_span()
        if halo := self._halo:  # At an end it is still as long as the filter, which may need that.
            start = min(span.start - halo, self._length - 2 * halo - 1)
            read = slice(max(0, start), min(self._length, max(span.stop + halo, 2 * halo + 1)))
        try:
            parts = self._operands.slices(read)
            if self._halo:
                parts = list(map(_read_only, parts))
            returned = self._fn(*parts)
        except BaseException as error:
            where = f"the slice {read.start}:{read.stop} along axis {self._axis}"
            add_note(error, f"aiocpu: raised by {self.__name__} on {where}")
            raise
        self._outputs.put(self.__name__, returned, read, span, is_all=is_all)
        return int(span.stop - span.start)


def _unnamed(turn: int) -> None:
    """A turn is not a tile, so `Tiling` adds the note itself."""


def _read_only(part: Any) -> Any:
    """Slices with halos overlap, so a write to one would reach its neighbour's call."""
    if isinstance(part, np.ndarray):
        part = part.view()
        part.flags.writeable = False
    return part


@functools.cache
def _keep_temporaries_mapped(tile_bytes: int) -> None:
    """Stop glibc from returning each tile's temporaries to the OS, to fault them in again.

    It keeps up to twice the largest block (under 32 MiB) that was ever freed; see mallopt(3).
    Freeing one that was never touched raises that mark at no cost.
    """
    np.empty(min(8 * tile_bytes, 30 << 20), np.uint8)

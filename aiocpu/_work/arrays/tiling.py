"""Apply a function to matching, cache-sized slices of arrays, or to all of them at once.

It is called whole if that is quicker, or if the split turns out to have changed its answer.
"""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable
from typing import Any

from ..._checks import flag, name_of, optional_number, require_sync, whole_number
from ..._clock import perf_counter
from ..._loop.outbox import Outbox
from ..._loop.waiting import submit_and_wait
from ..._reporting import add_note, log
from ..._sched import Call, Route
from ..._workers.functions.current import current_worker
from ..._workers.functions.runners import CALL_HERE, ItemRunner
from ..blocked import Waiting
from ..inputs import Inputs
from ..maps import MapJob, Progress, SmallMapJob, is_small
from .check import Check, Tile
from .cutting import MIN_SPLIT_BYTES, Cut, keep_temporaries_mapped
from .kinds import Stored
from .operands import Operands
from .outputs import Outputs
from .timings import MAX_TIMED_BYTES, Timings, timings_of
from .trial import read_only

_MAX_MEMORY_SHARE = 0.25  # for inputs that have to be read, to call the function whole

_CURE = (
    "Compute what the rows share first and bind it with functools.partial, pass halo= for a "
    "filter, or choose another axis=. If it is random, pass check=False."
)


class Tiling:
    """One `map_array` call. The workers call it once for each tile, and once for the check."""

    _cut: Cut | None = None
    _check: Check | None = None
    _timing: tuple[Timings, bool, float] | None = None

    def __init__(
        self,
        fn: Callable[..., Any],
        arrays: tuple[Any, ...],
        axis: int,
        out: Any,
        chunk_size: int | None,
        halo: int,
        progress: Callable[[int], object] | None,
        checks: bool,
    ) -> None:
        if progress is not None:
            require_sync(progress, "progress")
        self._fn = fn
        self.__name__ = name_of(fn)
        self._axis = axis
        self._progress = progress
        self._steps = optional_number("chunk_size", chunk_size)
        self._halo = whole_number("halo", halo, 0)
        self._checks = flag("check", checks)
        operands = self._operands = Operands(fn, arrays, axis)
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
        keep_temporaries_mapped(MIN_SPLIT_BYTES)
        operands, count = self._operands, 1
        if operands.may_split and self._is_to_split(route):
            grains = [each.grain(self._axis % each.ndim) for each in self._outputs.stored]
            cut = Cut(operands, route, self._steps, self._halo, math.lcm(*grains))
            if cut.count > 1:
                if self._checks and not operands.broadcasts:  # A ufunc's rows are independent.
                    self._check = Check(self._fn, operands, self._halo)
                count = self._items = cut.count + (self._check is not None)
                self._cut, self._ended = cut, itertools.count(1)
                self._memory = route.router.layout.topology.memory
        if count == 1 and self._progress is None:
            return Call(self, (0,), route, sink, None, CALL_HERE)
        items = Inputs(count, list, int)
        if self._progress is None and is_small(count, route):
            return SmallMapJob(self, items, route, sink, describe=_unnamed)
        report = None if self._progress is None else Progress(self._progress, sum).report
        return MapJob(self, items, route, sink, ItemRunner(), on_arrival=report, describe=_unnamed)

    def _is_to_split(self, route: Route) -> bool:
        size = self._operands.bytes_to_read()
        if self._steps is not None or size < MIN_SPLIT_BYTES:
            return self._steps is not None
        # Unchecked, the two ways may give different answers.
        if size > MAX_TIMED_BYTES or not (self._checks and self._operands.are_in_memory):
            return True
        timings = timings_of(self._fn, size, route.plan.threads)
        is_split = timings.is_to_split()
        self._timing = timings, is_split, perf_counter()
        return is_split

    def result(self) -> Any:
        if self._timing is not None:
            timings, was_split, began = self._timing
            timings.note(perf_counter() - began, was_split=was_split)
        return self._outputs.result()

    # On the workers

    def __call__(self, _: object) -> int:
        """Return how many steps it has done."""
        if (cut := self._cut) is None:
            return self._call_whole()
        worker, check, steps = current_worker(), self._check, 0
        if check is not None:
            check.begin()
        if (taken := cut.take(worker.index)) is not None:
            steps = self._do_a_tile(*taken, cut.count)
        elif check is not None:  # This worker would else be idle, while the others finish.
            check.run_first_trial()
        is_last = next(self._ended) == self._items and not worker.cancelled
        if is_last and check is not None:
            is_in_place = self._outputs.overwrite_an_input
            if not check.passes(self._outputs.arrays(), self._axis, is_in_place=is_in_place):
                self._start_again(check)
        return steps

    def _do_a_tile(self, number: int, span: slice, count: int) -> int:
        check = self._check
        read = span
        if halo := self._halo:  # At an end it is still as long as the filter, which may need that.
            start = min(span.start - halo, self._length - 2 * halo - 1)
            read = slice(max(0, start), min(self._length, max(span.stop + halo, 2 * halo + 1)))
        try:
            tile = Tile(number, count, span, read.start, self._read(read))
            returned = self._fn(*tile.parts) if check is None else check.call(tile)
        except BaseException as error:
            self._name_the_slice(error, read)
            raise
        if check is not None and check.wants_results():
            results = self._outputs.checked(self.__name__, returned, read.stop - read.start)
            check.search_results(tile, results, self._axis)
        self._outputs.put(self.__name__, returned, read, span, is_all=False)
        return int(span.stop - span.start)

    def _call_whole(self) -> int:
        span = slice(0, self._length)
        try:
            returned = self._fn(*self._read(span))
        except BaseException as error:
            self._name_the_slice(error, span)
            raise
        self._outputs.put(self.__name__, returned, span, span, is_all=True)
        return self._length

    def _read(self, span: slice) -> list[Any]:
        parts = self._operands.slices(span)
        # Slices with halos overlap, so a write to one would reach its neighbour's call.
        return list(map(read_only, parts)) if self._halo else parts

    def _name_the_slice(self, error: BaseException, span: slice) -> None:
        where = f"the slice {span.start}:{span.stop} along axis {self._axis}"
        add_note(error, f"aiocpu: raised by {self.__name__} on {where}")

    def _start_again(self, check: Check) -> None:
        fault = f"{self.__name__}'s result for a row depends on other rows, or on chance"
        if self._outputs.overwrite_an_input or check.may_have_changed_input():
            raise ValueError(f"{fault}, and its input may now hold wrong values. {_CURE}")
        arrays = (*self._operands.arrays, *self._outputs.stored)
        to_hold = sum(array.nbytes for array in arrays if isinstance(array, Stored))
        if self._memory and to_hold > self._memory * _MAX_MEMORY_SHARE:
            raise ValueError(f"{fault}, and its arrays are too large to hold whole. {_CURE}")
        log("%s, so map_array calls it on the whole array", fault, level=logging.INFO)
        self._outputs.start_again()
        self._call_whole()


def _unnamed(item: int) -> None:
    """An item is not always a tile, so `Tiling` adds the note itself."""

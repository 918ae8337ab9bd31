"""Find out whether splitting has changed a function's answer, by trials on well-chosen rows.

The first trial has rows from all over. They have other neighbours there, and other positions, and
other statistics. But a function may touch only rare elements, as by filling NaNs with the mean or
by flagging outliers. That shows on their rows alone. So the tiles are searched for such rows as
they run, and a second trial has those:

- If results are mostly a constant, or mostly the input, the rows where they are not.
- Rows with NaNs and extremes. That search would slow a quick function by a quarter, so it covers
  as many tiles as a small share of the function's own time pays for.

But for `begin`, workers call this unlocked, since a race only changes which rows are chosen.
"""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._clock import perf_counter
from .operands import Operands
from .trial import Sample, Trial, tries_to_write

_TRIAL_BYTES = 24 * 1024  # A call on less takes hardly less time.
_FEWEST_ROWS, _MOST_ROWS = 6, 256
_MAX_TRIAL_SHARE = 16  # It has at most one row in this many, since it runs on one core.
_STORED_TILES = 8  # that give rows for the trial, spread evenly
_MAX_RARE = 4  # rows of each kind
_GLANCE = 13  # elements, from which to tell what a result mostly is
_SEARCH_SHARE = 0.025
_SEARCH_SECONDS, _SEARCH_SECONDS_PER_BYTE = 60e-6, 0.1e-9
_WORTH_A_TRIAL_SECONDS = 0.004  # of the function's time, before mere extremes get a second trial


class Tile(NamedTuple):
    number: int
    out_of: int
    span: slice
    first: int  # of the rows that were read for it
    parts: list[Any]


class Check:
    def __init__(self, fn: Callable[..., Any], operands: Operands, halo: int) -> None:
        self._fn, self._operands, self._halo = fn, operands, halo
        self._length = operands.length or 0
        self._lock = threading.Lock()
        self._axes = [axis for _, axis in operands.sliced()]
        self._first: list[Sample] = []
        self._seconds = self._search_seconds = 0.0
        self._rare: dict[str, list[Sample]] = {"NaN": [], "touched": []}
        self._extremes: dict[tuple[int, bool], tuple[Any, Sample]] = {}  # by input, and end
        self._backgrounds: list[tuple[int, int | None, Any]] | None = None
        self._returns_input = False  # If so it may have changed that, and removed what was rare.
        self._is_input_changed = False
        self.trials: list[Trial] = []
        # Workers that queued for the lock would start late. But a memory map may wait for its disk.
        if operands.are_in_memory and all(array.base is None for array in operands.arrays):
            self.begin()

    def begin(self) -> None:
        """Before each tile, which may overwrite its input."""
        # Stored rows come from the tiles instead, since reading one takes as long as a tile.
        if self._operands.are_in_memory and not self._first:
            with self._lock:
                self._first = self._first or [self._first_sample(self._operands)]

    def run_first_trial(self) -> None:
        """At any time. With stored rows it has to wait for `passes`."""
        if self._operands.are_in_memory:
            self.trials.append(Trial(self._fn, self._first[0]))

    def _first_sample(self, operands: Operands) -> Sample:
        length, halo, window = self._length, self._halo, 2 * self._halo + 1
        bytes_each = max(1, operands.bytes_to_read() // length * window)
        count = min(max(_TRIAL_BYTES // bytes_each, _FEWEST_ROWS), _MOST_ROWS // window + 2)
        count = min(count, max(2, length // 2))
        if bytes_each * count > _TRIAL_BYTES:
            count = min(count, max(2, length // (_MAX_TRIAL_SHARE * window)))
        step = max(1, length // count)
        while math.gcd(step, 30) > 1:  # Else it could keep in step with a pattern in the data.
            step -= 1
        rows = range((length - (count - 1) * step) // 2, length, step)[:count]
        if not halo:
            return Sample.evenly(rows, operands.arrays, self._axes)
        # A filter may wrap around, which shows at the two ends alone.
        inner = [row for row in rows if halo <= row < length - halo][: max(1, count - 2)]
        return Sample.of([0, *inner, length - 1], halo, operands.arrays, self._axes, 0)

    def call(self, tile: Tile) -> Any:
        """Return the function's result for the tile."""
        start, stop = tile.span.start, tile.span.stop
        is_sampled = tile.number % -(-tile.out_of // _STORED_TILES) == 0 or stop == self._length
        if is_sampled and not self._operands.are_in_memory:
            for row in {start, (start + stop) // 2, stop - 1}:
                self._first += self._sample(row, tile, is_after=False)
        # A search for the greatest finds NaNs too, so the other gets only what is left over.
        ends = [True, False]
        self._search_while_due(tile, ends, is_after=False)
        began = perf_counter()
        returned = self._fn(*tile.parts)
        self._seconds += perf_counter() - began
        self._returns_input |= _may_hold(returned, tile.parts)
        if not self._returns_input:
            self._search_while_due(tile, ends, is_after=True)
        return returned

    def _search_while_due(self, tile: Tile, ends: list[bool], *, is_after: bool) -> None:
        """Before the call is better, as that may write. But the first has yet to earn the time."""
        cost = _SEARCH_SECONDS + _SEARCH_SECONDS_PER_BYTE * sum(part.nbytes for part in tile.parts)
        while ends and (
            self._returns_input
            or self._search_seconds + cost * (1 if ends[0] else 2) < _SEARCH_SHARE * self._seconds
        ):
            began = perf_counter()
            self._search(tile, ends.pop(0), is_after=is_after)
            self._search_seconds += perf_counter() - began

    def _search(self, tile: Tile, is_greatest: bool, *, is_after: bool) -> None:
        for number, part in enumerate(tile.parts):
            if not part.size or part.dtype.kind not in "fiumM":
                continue
            row, value = _find(part, self._axes[number], is_greatest)
            best = self._extremes.get((number, is_greatest))
            if value != value:  # Either search gives the first NaN, if there is one.
                self._add_rare("NaN", tile.first + row, tile, is_after=is_after)
            elif best is None or (value > best[0] if is_greatest else value < best[0]):
                for sample in self._sample(tile.first + row, tile, is_after=is_after):
                    self._extremes[number, is_greatest] = value, sample

    def wants_results(self) -> bool:
        has_room = len(self._rare["touched"]) < _MAX_RARE
        return has_room and self._backgrounds != [] and not self._returns_input

    def search_results(self, tile: Tile, results: Sequence[NDArray[Any]], axis: int) -> None:
        """Before they are stored, which may overwrite the input."""
        if self._backgrounds is None:
            self._backgrounds = list(_backgrounds(results, tile.parts))
        for number, part, constant in self._backgrounds:
            marks = results[number] != (constant if part is None else tile.parts[part])
            row, is_marked = _find(marks, axis % marks.ndim, True)
            if is_marked:
                self._add_rare("touched", tile.first + row, tile, is_after=True)

    def _add_rare(self, kind: str, row: int, tile: Tile, *, is_after: bool) -> None:
        if len(self._rare[kind]) < _MAX_RARE:
            self._rare[kind] += self._sample(row, tile, is_after=is_after)

    def _sample(self, row: int, tile: Tile, *, is_after: bool) -> list[Sample]:
        """None near an end of the array, as such a row only works at that end of a trial."""
        halo, length = self._halo, self._length
        if tile.span.start <= row < tile.span.stop and (
            halo <= row < length - halo or row in (0, length - 1)
        ):
            sample = Sample.of([row], halo, tile.parts, self._axes, tile.first)
            return [sample._replace(taken_after=tile) if is_after else sample]
        return []

    def passes(self, outputs: Sequence[NDArray[Any]], axis: int, *, is_in_place: bool) -> bool:
        """Once every tile has been stored."""
        if not self.trials:
            self.trials.append(Trial(self._fn, Sample.joined(self._first, self._axes)))
        if not self.trials[0].agrees_with(outputs, axis):
            return False
        found = self._found()
        if self._agree(found, outputs, axis):
            return True
        # A row that was copied after the function had written to it is no evidence.
        sound = [
            sample
            for sample in found
            if (tile := sample.taken_after) is None
            or (not self._has_written() if is_in_place else self._repeats(tile, outputs, axis))
        ]
        self._is_input_changed = len(sound) < len(found)
        return self._is_input_changed and self._agree(sound, outputs, axis)

    def _found(self) -> list[Sample]:
        found = [sample for samples in self._rare.values() for sample in samples]
        if found or self._returns_input or self._seconds > _WORTH_A_TRIAL_SECONDS:
            found += [sample for _, sample in self._extremes.values()]
        return found

    def _repeats(self, tile: Tile, outputs: Sequence[NDArray[Any]], axis: int) -> bool:
        """Whether a tile, as it is now, gives the result that it gave."""
        rows = range(tile.span.start, tile.span.stop, 1)
        positions = range(rows.start - tile.first, rows.stop - tile.first, 1)
        parts = [part.copy("K") for part in tile.parts]
        sample = Sample(rows, positions, parts[0].shape[self._axes[0]], parts)
        return Trial(self._fn, sample).agrees_with(outputs, axis)

    def may_have_changed_input(self) -> bool:
        """Once it has failed."""
        if len(self.trials) == 1 and (found := self._found()):
            self.trials.append(Trial(self._fn, Sample.joined(found, self._axes)))
        return self._is_input_changed or self._has_written()

    def _has_written(self) -> bool:
        return any(trial.has_written for trial in self.trials) or (
            not self._halo and tries_to_write(self._fn, self.trials[0].sample)
        )

    def _agree(self, found: list[Sample], outputs: Sequence[NDArray[Any]], axis: int) -> bool:
        if not found:
            return True
        room = max(2, self._length // (_MAX_TRIAL_SHARE * found[0].length))
        by_row = {sample.rows[0]: sample for sample in found}
        sample = Sample.joined(list(by_row.values())[:room], self._axes)
        others = sample if self.trials[0].has_written else self.trials[0].sample
        for each in filter(None, [sample.with_far_rows(others, self._axes), sample]):
            self.trials.append(trial := Trial(self._fn, each))
            if trial.results is not None:  # It may have refused the rows that are made up.
                break
        return trial.agrees_with(outputs, axis)


def _may_hold(returned: Any, parts: list[Any]) -> bool:
    for result in returned if isinstance(returned, tuple) else (returned,):
        is_view = isinstance(result, np.ndarray) and result.base is not None
        if any(result is part or (is_view and np.may_share_memory(result, part)) for part in parts):
            return True
    return False


def _backgrounds(
    results: Sequence[NDArray[Any]], parts: list[Any]
) -> Iterator[tuple[int, int | None, Any]]:
    """Each result that is mostly an input or a constant, with that input's number or that."""
    for number, result in enumerate(results):
        if not result.size or result.dtype.kind not in "bfiu":
            continue
        places = slice(None, None, result.size // _GLANCE + 1)
        glance = result.flat[places].tolist()
        most = 3 * len(glance) // 4
        for position, part in enumerate(parts):
            is_alike = part.shape == result.shape and part.dtype.kind in "bfiu"
            if is_alike and sum(map(operator.eq, glance, part.flat[places].tolist())) > most:
                yield number, position, None
                break
        else:
            if glance.count(constant := sorted(glance)[len(glance) // 2]) > most:
                yield number, None, constant


def _find(part: NDArray[Any], axis: int, is_greatest: bool) -> tuple[int, Any]:
    """The row of its greatest or least element, and that element."""
    if part.flags.f_contiguous and not part.flags.c_contiguous:  # NumPy would copy it.
        part, axis = part.T, part.ndim - 1 - axis
    row = position = int(part.argmax() if is_greatest else part.argmin())
    for length in part.shape[axis + 1 :]:
        row //= length
    return row % part.shape[axis], part.flat[position]

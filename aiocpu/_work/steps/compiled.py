"""A chain of numba kernels, as the scheduler and a worker's Python see it."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Sequence
from contextvars import Context
from math import inf
from typing import Any

from ..._clock import perf_counter
from ..._sched import ForkJob, ForkSlot, Route, lead_over
from ..._workers.threads.local import LocalWorker
from ..blocked import Waiting
from ..pieces import run_fork
from . import table
from .step import Step, blame, edge
from .table import ALLOWANCE, COUNT, CURSOR, DONE, NEXT, ROW, STEP, STEPS

_EMPTY_ROW = array("q", [0] * ROW)
_NO_CONTEXT = Context()

# Standing by burns the core for a moment, so it is for chains that come in a row, on a free core.
_CLOSE_BEHIND_SECONDS = 0.001
_MOST_LOST_SHARE = 0.03  # of the time, to other threads that it yields to


class CompiledRunner:
    def run(self, slot: ForkSlot, worker: LocalWorker) -> int:
        job: CompiledChain = slot.job
        if job.is_compiling and not job.compile(worker):
            return 0
        if job.dormant and job.has_work_for(slot):
            worker.shared.scheduler.recruit(job)
        words, own = job.words, job.slot_rows + slot.index * ROW
        if slot.route.faster or words[own + table.FASTER]:
            faster, ratio = lead_over(slot, worker.permit)
            words[own + table.FASTER] = faster
            words[own + table.RATIO] = round(ratio * table.RATIO_SCALE)
        permit, began = worker.permit, perf_counter()
        is_in_a_row = began < worker.last_chain_ended + _CLOSE_BEHIND_SECONDS
        stands_by = job.rings_natively and is_in_a_row and began > worker.stands_by_from
        permit.stands_by = stands_by
        lost, failure = 0, None
        try:
            lost = _native().run_chunk(words.buffer_info()[0], own, stands_by)
        except BaseException as error:
            failure = error
        ended = worker.last_chain_ended = perf_counter()
        if lost:
            worker.stands_by_from = ended + min(lost * 1e-9 / _MOST_LOST_SHARE, 1.0)
        if stands_by:
            worker.shared.scheduler.stop_standing_by(permit)
            slot = permit.slot
        if failure is not None:
            worker.fail(slot.job, slot.job.blame(failure, slot))
            del failure  # Its traceback holds this frame.
        words, own = slot.job.words, slot.job.slot_rows + slot.index * ROW
        done, words[own + DONE] = words[own + DONE], 0
        return int(done)

    def separate_calls(self, slot: ForkSlot) -> None:
        """Compiled code has no state of its own."""


class CompiledChain(ForkJob):
    """Until its steps are compiled and their arguments unpacked, it runs on one slot."""

    runner = CompiledRunner()
    outcome = None
    is_compiling = False
    run = run_fork

    def __init__(
        self,
        steps: Sequence[Step],
        given: Sequence[Step],
        route: Route,
        sink: Waiting,
        traced: bool,
    ) -> None:
        """``steps`` are those of ``given`` that have pieces. A ``traced`` chunk is of one chain."""
        self.steps, self.given = steps, given
        cut_key, widest = -route.plan.threads if route.faster else route.plan.threads, 1
        words = self.words = _EMPTY_ROW[:]
        words[STEPS] = len(steps)
        for step in steps:
            cached = step._row
            if cached is None or cached[0] != cut_key:
                cached = self._row_of(step, route, cut_key)
            row = cached[1]
            words += row
            if row[COUNT] > widest:
                widest = row[COUNT]
        self.slot_rows = len(words)
        self._bell = bell = sink.bell  # It closes its descriptor when it is freed.
        self.rings_natively = bell is not None and sink.watched is None and not traced
        words[table.BELL] = bell.writable if bell and self.rings_natively else 0
        ForkJob.__init__(self, steps[0]._kernel, route, sink, widest)
        words += _EMPTY_ROW * len(self.slots)

    def _row_of(self, step: Step, route: Route, cut_key: int) -> tuple[int, array[int]]:
        entry, args = step._bound[0][:2] if step._bound else (0, 0)
        row = cut_key, array("q", (entry, args, step._extent, *step._cut(route), 0, 0, 0))
        if entry:
            step._row = row
        else:
            self.is_compiling, self.wakes_at_once = True, 1
        return row

    def compile(self, worker: LocalWorker) -> bool:
        """On the only slot that runs. Return whether its chunk goes on."""
        words, context = self.words, self.context.copy()
        for phase, step in enumerate(self.steps):
            if self.stopped:
                return False
            if not step._bound:
                try:  # Two chains may bind it at once. Both then use the first, which it keeps.
                    step._bound.append(context.run(_native().bind, step))
                except BaseException as error:
                    worker.fail(self, blame(error, self.given, phase, None))
                    return False
            row = ROW * (phase + 1)
            words[row + table.ENTRY], words[row + table.ARGS], _ = step._bound[0]
        self.is_compiling, self.wakes_at_once = False, ForkJob.wakes_at_once
        return True

    def blame(self, error: BaseException, slot: ForkSlot) -> BaseException:
        words = self.words
        row, own = ROW * (words[STEP] + 1), self.slot_rows + slot.index * ROW
        cut = [words[row + column] for column in (table.EXTENT, COUNT, table.SIZE)]
        piece = [edge(words[own + table.PIECE] + side, *cut) for side in (0, 1)]
        return blame(error, self.given, words[STEP], piece)

    # For the scheduler

    def follow(self, slot: ForkSlot, former: ForkSlot) -> int | None:
        theirs, their_row = former.job.words, former.job.slot_rows + former.index * ROW
        # If its worker has yet to come to those words, the ones before them must stay.
        if self.is_compiling or theirs[their_row + NEXT] != table.IS_HERE:
            return None
        words, own = self.words, self.slot_rows + slot.index * ROW
        base = words[own + table.BASE] = words.buffer_info()[0]
        words[own + ALLOWANCE] = table.NO_LIMIT
        message = theirs.buffer_info()[0], their_row + NEXT, base + 8 * own
        slot.keeps = message, theirs, former.job._bell
        done: int = theirs[their_row + DONE]
        return done

    def tell(self, slot: ForkSlot) -> None:
        _native().publish(*slot.keeps[0])

    def has_work_for(self, slot: ForkSlot) -> bool:
        if self.is_compiling:
            return not slot.index
        has_waited = self.words[self.slot_rows + slot.index * ROW + table.HAS_WAITED]
        if self.has_later_phases() and not has_waited:
            return True
        taken, count = self._open_step()
        return taken < count

    def _open_step(self) -> tuple[int, int]:
        """How many of its pieces are taken, and how many it has."""
        words = self.words
        row = ROW * min(words[STEP] + 1, words[STEPS])
        return words[row + CURSOR], words[row + COUNT]

    def has_later_phases(self) -> bool:
        return self.words[STEP] + 1 < self.words[STEPS]

    def is_dealt_out(self) -> bool:
        words, last = self.words, self.slot_rows - ROW
        return words[last + CURSOR] >= words[last + COUNT]

    def allow(self, slot: ForkSlot, seconds: float) -> None:
        limit = table.NO_LIMIT if seconds == inf else int(seconds * 1e9)
        self.words[self.slot_rows + slot.index * ROW + ALLOWANCE] = limit

    def has_ended(self) -> bool:
        return not self.running if self.stopped else self.words[STEP] == self.words[STEPS]

    def pieces(self) -> tuple[int, int] | None:
        # Before the last step, a slow core's native loop decides for itself.
        return None if self.is_compiling or self.has_later_phases() else self._open_step()

    def stop(self) -> None:
        self.stopped = True
        self.words[table.STOPPED] = 1

    def release(self) -> None:
        """A late worker still reads `words`, and names `fn` in a trace, but takes no piece."""
        self.given = self.steps = self.slots = ()
        self.dormant, self.context = [], _NO_CONTEXT


@functools.cache
def _native() -> Any:
    from . import native  # It imports numba's compiler.

    return native

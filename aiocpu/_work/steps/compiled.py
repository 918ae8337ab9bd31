"""A chain of numba kernels, as the scheduler and a worker's Python see it."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Sequence
from math import inf
from typing import Any

from ..._sched import ForkJob, ForkSlot, Route, Sink, lead_over
from ..._workers.thread import WorkerThread
from . import table
from .step import Step, blame, bounds
from .table import ALLOWANCE, COUNT, CURSOR, DONE, ROW, STEP, STEPS

_EMPTY_ROW = array("q", [0] * ROW)


class CompiledRunner:
    def run(self, slot: ForkSlot, worker: WorkerThread) -> int:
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
        try:
            _native().run_chunk(words.buffer_info()[0], own)
        except BaseException as error:
            row = ROW * (words[STEP] + 1)
            cut = (words[row + column] for column in (table.EXTENT, table.SIZE, table.LONGER))
            piece = bounds(words[own + table.PIECE], *cut)
            worker.fail(job, blame(error, job.given, words[STEP], piece))
        return words[own + DONE]

    def separate_calls(self, slot: ForkSlot) -> None:
        """Compiled code has no state of its own."""


class CompiledChain(ForkJob):
    """Until its steps are compiled and their arguments unpacked, it runs on one slot."""

    runner = CompiledRunner()
    outcome = None
    is_compiling = False

    def __init__(
        self, steps: Sequence[Step], given: Sequence[Step], route: Route, sink: Sink
    ) -> None:
        """``steps`` are those of ``given`` that have pieces."""
        self.steps, self.given = steps, given
        threads, widest = route.plan.threads, 1
        words = self.words = _EMPTY_ROW[:]
        words[STEPS] = len(steps)
        for step in steps:
            cached = step._row
            if cached is None or cached[0] != threads:
                cached = self._row_of(step, threads)
            row = cached[1]
            words += row
            if row[COUNT] > widest:
                widest = row[COUNT]
        self.slot_rows = len(words)
        ForkJob.__init__(self, steps[0]._kernel, route, sink, widest)
        words += _EMPTY_ROW * len(self.slots)

    def _row_of(self, step: Step, threads: int) -> tuple[int, array[int]]:
        entry, args = step._bound[0][:2] if step._bound else (0, 0)
        row = threads, array("q", (entry, args, step._extent, *step._cut(threads), 0, 0))
        if entry:
            step._row = row
        else:
            self.is_compiling = True
        return row

    def compile(self, worker: WorkerThread) -> bool:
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
        self.is_compiling = False
        return True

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
        ForkJob.release(self)
        self.given = self.steps = ()  # A late worker still reads `words`, but takes no piece.


@functools.cache
def _native() -> Any:
    from . import native  # It imports numba's compiler.

    return native

"""Turn steps into a job: a compiled one if every kernel is numba's, or else one of Python calls."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Sequence
from contextvars import Context
from math import inf
from typing import Any

from ..._checks import brief, name_of
from ..._loop.outbox import Outbox
from ..._reporting import add_note, awaitable_error
from ..._sched import ForkSlot, Route, lead_over
from ..._system import HAS_POSIX_CALLS
from ..._workers.thread import WorkerThread
from ..pieces import PieceJob, PieceRunner
from . import table
from .step import Step, bounds
from .table import ROW


def chain_job(steps: Sequence[Step], route: Route, outbox: Outbox) -> Chain:
    is_jitted = HAS_POSIX_CALLS
    for step in steps:
        if not isinstance(step, Step):
            cure = "Unpack it: *steps" if isinstance(step, list | tuple) else "Wrap it in Step()"
            raise TypeError(f"run_steps got {brief(step)}, which is not an aiocpu.Step. {cure}.")
        is_jitted &= step._is_jitted
    return (CompiledChain if is_jitted else Chain)(steps, route, outbox)


class Chain(PieceJob):
    """Each step that has pieces is a phase."""

    def __init__(self, steps: Sequence[Step], route: Route, outbox: Outbox) -> None:
        threads = route.plan.threads
        self._given = steps
        self._steps = [step for step in steps if step._extent] or [_NO_STEP]
        self._cuts = [step._cut(threads) for step in self._steps]
        counts = [cut[0] for cut in self._cuts]
        super().__init__(self._steps[0]._kernel, route, outbox, counts)

    def run_piece(self, context: Context, phase: int, index: int) -> None:
        step, (_, size, longer) = self._steps[phase], self._cuts[phase]
        context.run(step._kernel, *bounds(index, step._extent, size, longer), *step._args)

    def on_error(self, phase: int, index: int, error: BaseException, worker: WorkerThread) -> bool:
        start, stop = bounds(index, self._steps[phase]._extent, *self._cuts[phase][1:])
        self.fail(phase, f"on the piece {start}:{stop} of", error, worker)
        return False

    def fail(self, phase: int, where: str, error: BaseException, worker: WorkerThread) -> None:
        kernel = self._steps[phase]._kernel
        number = [i for i, step in enumerate(self._given) if step._extent][phase]
        error = awaitable_error(error, kernel)
        add_note(error, f"aiocpu: raised by {name_of(kernel)} {where} step {number}")
        worker.fail(self, error)

    def release(self) -> None:
        super().release()
        self._given = self._steps = []


_NO_STEP = Step(max, 1)  # An empty chain is still admitted, refused and cancelled like any other.


class CompiledRunner(PieceRunner):
    def run(self, slot: ForkSlot, worker: WorkerThread) -> int:
        job: CompiledChain = slot.job  # type: ignore[assignment]
        if job.is_compiling and not job.compile(worker):
            return 0
        words = job.words
        if words is None:
            return super().run(slot, worker)
        if job.dormant and job.has_work_for(slot):
            worker.shared.scheduler.recruit(job)
        own = job.first_slot_row + slot.index * ROW
        if slot.route.faster or words[own + table.FASTER]:
            faster, ratio = lead_over(slot, worker.permit)
            words[own + table.FASTER] = faster
            words[own + table.RATIO] = round(ratio * table.RATIO_SCALE)
        try:
            _native().run_chunk(words.buffer_info()[0], own)
        except BaseException as error:
            job.on_error(words[table.STEP], words[own + table.PIECE], error, worker)
        return words[own + table.DONE]


class CompiledChain(Chain):
    """Until its steps are compiled, it runs on one slot. If one cannot be, it is a `Chain`."""

    runner = CompiledRunner()

    def __init__(self, steps: Sequence[Step], route: Route, outbox: Outbox) -> None:
        super().__init__(steps, route, outbox)
        # Of the arguments in `words`. Two chains may bind a step at once, and it keeps only one.
        self._owners: list[object] = []
        cells, self.is_compiling = [0, 0, len(self._steps), 0, 0, 0, 0, 0], False
        for step, cut in zip(self._steps, self._cuts, strict=True):
            entry, args, owner = step._compiled or _NOT_COMPILED
            self._owners.append(owner)
            self.is_compiling |= not entry
            cells += (entry, args, step._extent, *cut, 0, 0)
        self.first_slot_row = len(cells)
        self.words: array[int] | None = array("q", cells + [0] * (ROW * len(self.slots)))

    def compile(self, worker: WorkerThread) -> bool:
        """On the only slot that runs. Return whether its chunk goes on."""
        words, context = self.words, self.context.copy()
        assert words is not None
        for phase, step in enumerate(self._steps):
            if self.stopped:
                return False
            try:
                compiled = step._compiled or context.run(_native().bind, step)
            except BaseException as error:
                self.fail(phase, "in compiling", error, worker)
                return False
            step._compiled = compiled
            self._owners.append(compiled.owner)
            if not compiled.entry:
                self.words = None
                break
            row = ROW * (phase + 1)
            words[row + table.ENTRY], words[row + table.ARGS] = compiled.entry, compiled.args
        self.is_compiling = False
        return True

    # For the scheduler

    def has_work_for(self, slot: ForkSlot) -> bool:
        if self.is_compiling:
            return not slot.index
        words = self.words
        if words is None:
            return super().has_work_for(slot)
        own = self.first_slot_row + slot.index * ROW
        if self.has_later_phases() and not words[own + table.HAS_WAITED]:
            return True
        taken, count = _open_step(words)
        return taken < count

    def has_later_phases(self) -> bool:
        words = self.words
        if words is None:
            return super().has_later_phases()
        return words[table.STEP] + 1 < words[table.STEPS]

    def allow(self, slot: ForkSlot, seconds: float) -> None:
        super().allow(slot, seconds)
        if (words := self.words) is not None:
            limit = table.NO_LIMIT if seconds == inf else int(seconds * 1e9)
            words[self.first_slot_row + slot.index * ROW + table.ALLOWANCE] = limit

    def has_ended(self) -> bool:
        words = self.words
        if words is None or self.stopped:
            return super().has_ended()
        return words[table.STEP] == words[table.STEPS]

    def pieces(self) -> tuple[int, int] | None:
        words = self.words
        if words is None:
            return super().pieces()
        # Before the last step, a slow core's native loop decides for itself.
        return None if self.is_compiling or self.has_later_phases() else _open_step(words)

    def stop(self) -> None:
        self.stopped = True
        if (words := self.words) is not None:
            words[table.STOPPED] = 1

    def release(self) -> None:
        super().release()
        self._owners = []


_NOT_COMPILED = (0, 0, None)


def _open_step(words: array[int]) -> tuple[int, int]:
    """How many of its pieces are taken, and how many it has."""
    row = ROW * min(words[table.STEP] + 1, words[table.STEPS])
    return words[row + table.CURSOR], words[row + table.COUNT]


@functools.cache
def _native() -> Any:
    from . import native  # It imports numba's compiler.

    return native

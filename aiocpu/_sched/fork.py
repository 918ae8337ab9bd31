"""A job of few pieces, perhaps in phases, which its running slots take from a cursor with no lock.

A slot holds no piece but the one that it is running. So the job waits for pieces, never for
workers: it finishes with its last piece, and a slot that arrives after that finds nothing to do.

Waking a worker can cost more than a whole job. So only `wakes_at_once` slots start with it, and
each one that finds pieces left *recruits* as many more.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import Any, Protocol

from . import slow_cores
from .job import Runner, Sink
from .parallel import CHUNK_SECONDS, ParallelJob, ParallelSlot
from .permits import Permit
from .routes import Route


class Recruiter(Protocol):
    clock: Callable[[], float]

    def recruit(self, job: ForkJob) -> None: ...


class Phase:
    """Pieces that may run together. `next` on an `itertools.count` is atomic."""

    __slots__ = ("count", "cursor", "ended", "is_last", "number", "taken")

    def __init__(self, number: int, count: int, is_last: bool) -> None:
        self.number = number
        self.is_last = is_last
        self.count = count
        self.cursor = itertools.count()
        self.ended = itertools.count(1)
        self.taken = 0  # It may lag, which at worst starts a chunk that finds nothing.


class ForkSlot(ParallelSlot):
    __slots__ = ("allowance", "phase")

    job: ForkJob
    allowance: float  # how long its running chunk may last
    phase: Phase | None  # which `pieces_run` counts in

    def has_work(self) -> bool:
        job = self.job
        return not job.stopped and self.index < self.route.at_once and job.has_work_for(self)

    def claim(self, now: float) -> None:
        job = self.job
        job.running += 1
        job.has_started = True
        self.claimed_at = now
        # If urgent work waits, this is the turn that it is owed.
        job.allow(self, self.route.lane.allowance or CHUNK_SECONDS)

    def end_chunk(self, now: float, items: int) -> bool:
        job = self.job
        job.running -= 1
        job.unreported -= items
        return bool(job.dormant)

    def take_pieces(self, permit: Permit, scheduler: Recruiter) -> Iterator[tuple[int, int]]:
        """On the worker: a chunk's phase and piece numbers. Resuming says that the last is done."""
        job, clock = self.job, scheduler.clock
        is_slow = permit in self.route.faster
        began, phase = clock(), None
        while not job.stopped:
            if phase is not job.phase:
                phase = job.phase
                if phase is not self.phase:
                    self.phase, self.pieces_run = phase, 0
                if job.dormant and phase.count - phase.taken > 1:
                    scheduler.recruit(job)
                    continue
            if is_slow and slow_cores.should_rest(self, permit):
                return
            index = next(phase.cursor)
            phase.taken = index + 1
            if index >= phase.count:
                return
            yield phase.number, index
            self.pieces_run += 1
            if not phase.is_last and next(phase.ended) == phase.count:
                job.open_phase(phase.number + 1)
            if clock() - began >= self.allowance:
                return


class ForkJob(ParallelJob):
    wakes_at_once = 2
    slots: Sequence[ForkSlot]
    phase: Phase

    def __init__(
        self,
        fn: Callable[..., Any],
        route: Route,
        sink: Sink,
        receipt: Any,
        runner: Runner,
        counts: Sequence[int],
    ) -> None:
        """``counts`` has each phase's number of pieces: at least one, of at least one phase."""
        super().__init__(fn, route, sink, receipt, runner)
        self.counts = counts
        self.unreported = sum(counts)  # pieces that no chunk has yet ended with
        self.open_phase(0)
        width = min(route.at_once, max(counts))
        self.slots = slots = [ForkSlot(self, i, width, route) for i in range(width)]
        for slot in slots:
            slot.allowance, slot.phase = inf, None
        self.dormant = list(slots)

    def open_phase(self, number: int) -> None:
        """By the worker that ends the last piece of the one before."""
        self.phase = Phase(number, self.counts[number], number + 1 == len(self.counts))

    def has_later_phases(self) -> bool:
        return not self.phase.is_last

    def has_work_for(self, slot: ForkSlot) -> bool:
        phase = self.phase
        return phase.taken < phase.count

    def allow(self, slot: ForkSlot, seconds: float) -> None:
        """With the lock held. A chunk in Python ends on time anyway, which keeps `stats` fresh."""
        slot.allowance = min(seconds, CHUNK_SECONDS)

    def has_ended(self) -> bool:
        return not (self.running if self.stopped else self.unreported)

    def pieces(self) -> tuple[int, int] | None:
        phase = self.phase
        return phase.taken, phase.count

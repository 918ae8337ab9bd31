"""A job of few pieces, perhaps in phases, which its running slots take from a cursor with no lock.

A slot holds no piece but the one that it is running. So the job waits for pieces, never for
workers: it finishes with its last piece, and a slot that arrives after that finds nothing to do.

Waking a worker can cost more than a whole job. So only `wakes_at_once` slots start with it, and
each one that finds pieces left *recruits* as many more.

Making a job is a third of a small one's time, so that is written out, without `super`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from typing import Any, Protocol

from .job import Job, Sink
from .parallel import CHUNK_SECONDS, ParallelJob, ParallelSlot
from .permits import Permit
from .routes import Route
from .rules import slow_cores
from .rules.shares import NO_ACCOUNT


class ForkSlot(ParallelSlot):
    __slots__ = ("allowance", "keeps", "phase")

    job: Any  # a ForkJob
    # For a `PhasedJob`: how long the running chunk may last, and what `pieces_run` counts in.
    allowance: float
    phase: Phase | None
    keeps: Any  # what its worker may still read of the job that it follows

    def __init__(self, job: ForkJob, index: int, count: int, route: Route) -> None:
        self.job = job
        self.runner = job.runner
        self.index = index
        self.count = count
        self.route = route
        self.entry = self.phase = None
        self.account = NO_ACCOUNT
        self.queued_at = 0.0
        self.pieces_run = 0

    def has_work(self) -> bool:
        job: ForkJob = self.job
        return not job.stopped and self.index < self.route.at_once and job.has_work_for(self)

    def begin_chunk(self, now: float) -> None:
        job = self.job
        job.running += 1
        job.has_started = True
        self.given_at = now
        # The lane's allowance is 0 while high work waits. If this slot starts even so, it was owed
        # a turn, and so gets a usual chunk's time.
        job.allow(self, self.route.lane.allowance or CHUNK_SECONDS)

    def end_chunk(self, now: float, items: int) -> bool:
        job = self.job
        job.running -= 1
        job.reported += items
        return bool(job.dormant)


class ForkJob(ParallelJob):
    """A subclass has the `runner` and the cursor. Its owner sets `receipt`."""

    wakes_at_once = 2
    slots: Sequence[ForkSlot]

    def __init__(self, fn: Callable[..., Any], route: Route, sink: Sink, widest: int) -> None:
        """``widest`` is the most pieces that any phase has."""
        self.fn = fn
        self.context = copy_context()
        self.route = route
        self.sink = sink
        self.error = None
        self.running = self.reported = 0  # the latter: pieces of the chunks that have ended
        self.has_started = self.stopped = self.finished = False
        width = route.at_once if route.at_once < widest else widest
        slots: list[Any] = []
        for index in range(width):
            slots.append(ForkSlot(self, index, width, route))
        self.slots = slots
        self.dormant = slots.copy()

    def has_work_for(self, slot: ForkSlot) -> bool:
        raise NotImplementedError

    def is_dealt_out(self) -> bool:
        """Whether every piece has been taken."""
        raise NotImplementedError

    def allow(self, slot: ForkSlot, seconds: float) -> None:
        """With the lock held: the slot's chunk takes no further piece once it has run this long."""
        raise NotImplementedError

    def follow(self, slot: ForkSlot, former: ForkSlot) -> int | None:
        """With the lock held: ready ``slot`` for the worker that stands by in ``former``.

        Return how many pieces it ran there, or None if it cannot go on.
        """
        return None

    def tell(self, slot: ForkSlot) -> None:
        """Have that worker go on, once its permit holds the slot, and so keeps the job alive."""
        raise NotImplementedError

    def release(self) -> None:
        Job.release(self)
        self.slots, self.dormant = (), []


class Recruiter(Protocol):
    clock: Callable[[], float]

    def recruit(self, job: ForkJob) -> None: ...


class Phase:
    """Pieces that may run together. `next` on an `itertools.count` is atomic."""

    __slots__ = ("count", "cursor", "ended", "number", "taken")

    def __init__(self, number: int, counts: Sequence[int]) -> None:
        self.number = number
        self.count = counts[number]
        self.cursor = itertools.count()
        self.ended = itertools.count(1) if number + 1 < len(counts) else None  # None: it is last
        self.taken = 0  # It may lag, which at worst starts a chunk that finds nothing.


class PhasedJob(ForkJob):
    """A fork job whose cursors are Python's."""

    def __init__(
        self, fn: Callable[..., Any], route: Route, sink: Sink, counts: Sequence[int]
    ) -> None:
        """``counts`` has each phase's number of pieces: at least one, of at least one phase."""
        self.counts = counts
        self.total = sum(counts)
        self.phase = Phase(0, counts)  # The worker that ends its last piece replaces it.
        ForkJob.__init__(self, fn, route, sink, max(counts))

    def take_pieces(
        self, slot: ForkSlot, permit: Permit, scheduler: Recruiter
    ) -> Iterator[tuple[int, int]]:
        """On the worker: yield the phase and the number of each piece that this chunk is to run.

        Asking for the next one says that the one before has ended. The worker that ends a phase's
        last piece opens the next phase, and recruits for it if it has several pieces.
        """
        clock, is_slow = scheduler.clock, permit in slot.route.faster
        began, phase = clock(), None
        while not self.stopped:
            if phase is not self.phase:
                phase = self.phase
                if phase is not slot.phase:
                    slot.phase, slot.pieces_run = phase, 0
                if self.dormant and phase.count - phase.taken > 1:
                    scheduler.recruit(self)
                    continue
            if is_slow and slow_cores.should_rest(slot, permit):
                return
            index = next(phase.cursor)
            phase.taken = index + 1
            if index >= phase.count:
                return
            yield phase.number, index
            slot.pieces_run += 1
            if phase.ended is not None and next(phase.ended) == phase.count:
                self.phase = Phase(phase.number + 1, self.counts)
            if clock() - began >= slot.allowance:
                return

    def has_later_phases(self) -> bool:
        return self.phase.ended is not None

    def has_work_for(self, slot: ForkSlot) -> bool:
        phase = self.phase
        return phase.taken < phase.count

    def is_dealt_out(self) -> bool:
        phase = self.phase
        return phase.ended is None and phase.taken >= phase.count

    def allow(self, slot: ForkSlot, seconds: float) -> None:
        # A compiled chain may run without end, since a boundary would cost it the GIL. These pieces
        # take the GIL anyway, so they come to a boundary as often as a map's, which keeps `stats`
        # fresh.
        slot.allowance = seconds if seconds < CHUNK_SECONDS else CHUNK_SECONDS

    def has_ended(self) -> bool:
        return not self.running if self.stopped else self.reported == self.total

    def pieces(self) -> tuple[int, int] | None:
        phase = self.phase
        return phase.taken, phase.count

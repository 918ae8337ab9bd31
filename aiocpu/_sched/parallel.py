"""What the two kinds of job with several slots share. `split` and `fork` deal their items out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .job import Job, Runner
from .routes import Route

CHUNK_SECONDS = 0.002  # A boundary costs up to 40 µs, and other work waits for the next one.


class ParallelSlot:
    """Its methods are called with the lock held. An ABC would slow `isinstance` tenfold."""

    __slots__ = (
        *(
            "__weakref__",
            "account",
            "given_at",
            "count",
            "entry",
            "index",
            "job",
            "pieces_run",
            "queued_at",
        ),
        *("route", "runner"),
    )

    is_parallel = True
    has_own_thread = False
    job: ParallelJob
    runner: Runner
    index: int
    count: int
    route: Route
    entry: list[Any] | None  # while it is queued
    account: float
    queued_at: float
    given_at: float
    pieces_run: int

    def has_work(self) -> bool:
        raise NotImplementedError

    def begin_chunk(self, now: float) -> None:
        """A chunk starts."""
        raise NotImplementedError

    def end_chunk(self, now: float, items: int) -> bool:
        """Return whether the job's dormant slots may have work now."""
        raise NotImplementedError

    def go_dormant(self) -> None:
        """It has no work now."""
        self.job.dormant.append(self)
        if self.job.has_later_phases() and self.index < self.route.at_once:
            self.route.lane.short_handed[self.job] = True

    def book(self) -> bool:
        """Record the results so far. Return whether that makes news."""
        return False


class ParallelJob(Job):
    is_open = False
    goes_before: Sequence[ParallelJob] = ()  # when both wait for the same workers
    wakes_at_once: int | None = None  # how many slots one offer may start, if not all
    spares_slow_cores = True
    home = -1  # the bits of the permits that its slots prefer, so as to be close together

    slots: Sequence[ParallelSlot]
    dormant: list[ParallelSlot]  # neither queued nor running
    runner: Runner
    has_started: bool

    def has_ended(self) -> bool:
        """With the lock held: whether nothing of it runs, and nothing is left to."""
        raise NotImplementedError

    def pieces(self) -> tuple[int, int] | None:
        """How many are taken, and how many there are, if the end of the job waits for the last."""
        raise NotImplementedError

    def has_later_phases(self) -> bool:
        """Whether slots that have no work now will have some."""
        return False

    def take_in_new_items(self) -> None:
        """With the lock held."""

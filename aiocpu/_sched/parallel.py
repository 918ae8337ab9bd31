"""What the two kinds of job with several slots share. `split` and `fork` deal their items out."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any

from .job import Job, Runner, Sink
from .routes import Route
from .shares import NO_ACCOUNT

CHUNK_SECONDS = 0.002  # A boundary costs up to 40 µs, and other work waits for the next one.


class ParallelSlot(abc.ABC):
    """Its methods are called with the lock held."""

    __slots__ = (
        *("account", "claimed_at", "count", "entry", "index", "job", "pieces_run", "queued_at"),
        *("route", "runner"),
    )

    is_parallel = True
    job: ParallelJob
    runner: Runner

    def __init__(self, job: ParallelJob, index: int, count: int, route: Route) -> None:
        self.job = job
        self.runner = job.runner
        self.index = index
        self.count = count
        self.route = route
        self.entry: list[Any] | None = None  # while it is queued
        self.account = NO_ACCOUNT
        self.queued_at = self.claimed_at = 0.0
        self.pieces_run = 0

    @abc.abstractmethod
    def has_work(self) -> bool: ...

    @abc.abstractmethod
    def claim(self, now: float) -> None:
        """A chunk starts."""

    @abc.abstractmethod
    def end_chunk(self, now: float, items: int) -> bool:
        """Return whether the job's dormant slots may have work now."""

    def book(self) -> bool:
        """Record the results so far. Return whether that makes news."""
        return False


class ParallelJob(Job, abc.ABC):
    is_open = False
    goes_before: Sequence[ParallelJob] = ()  # when both wait for the same workers
    wakes_at_once: int | None = None  # how many slots one offer may start, if not all
    spares_slow_cores = True
    stall: tuple[int, float, float] | None = None  # for `slow_cores.watch`

    slots: Sequence[ParallelSlot]
    dormant: list[ParallelSlot]  # neither queued nor running

    def __init__(
        self, fn: Callable[..., Any], route: Route, sink: Sink, receipt: Any, runner: Runner
    ) -> None:
        self.fn = fn
        self.context = copy_context()
        self.route = route
        self.sink = sink
        self.receipt = receipt
        self.runner = runner
        self.error = None
        self.running = 0
        self.has_started = self.stopped = self.finished = False

    @abc.abstractmethod
    def has_ended(self) -> bool:
        """With the lock held: whether nothing of it runs, and nothing is left to."""

    @abc.abstractmethod
    def pieces(self) -> tuple[int, int] | None:
        """How many are taken, and how many there are, if the end of the job waits for the last."""

    def has_later_phases(self) -> bool:
        """Whether slots that have no work now will have some."""
        return False

    def take_in_new_items(self) -> None:  # noqa: B027
        """With the lock held."""

    def release(self) -> None:
        super().release()
        self.slots, self.dormant, self.goes_before = (), [], ()

"""Work of which nothing has started, as far as a limit applies to it."""

from __future__ import annotations

import heapq
import itertools
from math import inf
from typing import Any, Generic, TypeVar

from .job import Job
from .routes import Route

T = TypeVar("T")

_tiebreakers = itertools.count()


class Deadlines(Generic[T]):
    """An entry is ``[time, tiebreaker, work]``. Removing one blanks its work, as in `RunQueue`."""

    __slots__ = ("_heap", "deadlines")

    def __init__(self) -> None:
        self.deadlines: dict[T, list[Any]] = {}
        self._heap: list[list[Any]] = []

    def set_deadline(self, work: T, deadline: float) -> None:
        """It must have none yet."""
        entry = self.deadlines[work] = [deadline, next(_tiebreakers), work]
        heapq.heappush(self._heap, entry)

    def lift_deadline(self, work: T) -> None:
        if entry := self.deadlines.get(work):
            entry[2] = None
            del self.deadlines[work]
            if len(self._heap) > 2 * len(self.deadlines):
                self.drop_blanks()

    def drop_blanks(self) -> None:
        self._heap = sorted(self.deadlines.values())

    def earliest(self) -> float:
        heap = self._heap
        while heap and heap[0][2] is None:
            heapq.heappop(heap)
        return heap[0][0] if heap else inf

    def first_overdue(self, now: float) -> T | None:
        return self._heap[0][2] if self.earliest() < now else None


class Pending(Deadlines[Job]):
    """The scheduler's jobs. Under its lock."""

    __slots__ = ("counted",)

    def __init__(self) -> None:
        super().__init__()
        self.counted: tuple[set[Job], ...] = (set(), set(), set())  # by `Route.urgency`

    def ahead_of(self, route: Route) -> int:
        """How many count against ``max_pending`` for this route: none of a lower priority."""
        return sum(map(len, self.counted[: route.urgency + 1]))

    def discard(self, job: Job) -> None:
        self.counted[job.route.urgency].discard(job)
        if self.deadlines:
            self.lift_deadline(job)

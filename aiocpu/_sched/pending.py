"""The jobs of which nothing has started, as far as a limit applies to them. Under the lock."""

from __future__ import annotations

import heapq
import itertools
from typing import Any

from .job import Job
from .routes import Route

_tiebreakers = itertools.count()


class Pending:
    """A deadline is ``[time, tiebreaker, job]``. Removing one blanks its job, as in `RunQueue`."""

    __slots__ = ("_heap", "counted", "deadlines")

    def __init__(self) -> None:
        self.counted: tuple[set[Job], ...] = (set(), set(), set())  # by `Route.urgency`
        self.deadlines: dict[Job, list[Any]] = {}
        self._heap: list[list[Any]] = []

    def ahead_of(self, route: Route) -> int:
        """How many count against ``max_pending`` for this route: none of a lower priority."""
        return sum(map(len, self.counted[: route.urgency + 1]))

    def set_deadline(self, job: Job, deadline: float) -> None:
        entry = self.deadlines[job] = [deadline, next(_tiebreakers), job]
        heapq.heappush(self._heap, entry)

    def discard(self, job: Job) -> None:
        self.counted[job.route.urgency].discard(job)
        if self.deadlines and (entry := self.deadlines.pop(job, None)):
            entry[2] = None
            if len(self._heap) > 2 * len(self.deadlines):
                self.drop_blanks()

    def drop_blanks(self) -> None:
        self._heap = sorted(self.deadlines.values())

    def first_overdue(self, now: float) -> Job | None:
        heap = self._heap
        while heap and heap[0][2] is None:
            heapq.heappop(heap)
        return heap[0][2] if heap and heap[0][0] < now else None

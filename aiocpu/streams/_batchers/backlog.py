"""A batcher's unanswered items, and which priority has the next batch.

By default each priority has its own allowance of batches, so none waits here for another, and the
scheduler puts them in order as it does calls. A batch then holds one priority only.

With ``concurrency`` the priorities *share* one allowance, and the order is decided here. The most
urgent goes first. The others would then starve behind callers that loop, so they ride along where
that is cheap, and get a batch of their own now and then.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..._sched import PATIENCE
from .._limits import BatchLimits
from .batch import Batch
from .ticket import Ticket
from .waiting_room import WaitingRoom

_LOW = 2
_LOW_SURCHARGE = 1.25  # Low items may make a more urgent batch cost this many times as much.


class Backlog:
    def __init__(self, limits: BatchLimits, sort_key: Callable[[Any], Any] | None) -> None:
        self.limits = limits
        logged: set[str] = set()
        self.rooms = tuple(WaitingRoom(limits, sort_key, logged) for _ in range(3))  # by urgency
        self.batches: set[Batch] = set()  # submitted, and not yet answered
        self.shared_allowance: int | None = None  # 0 stands for as many as the plan runs at once
        self._passed = [0, 0, 0]  # by urgency: how many batches have gone ahead since its last
        # The priority that last passed another. An owed batch holds that up, and so runs at it.
        self.passing_priority = "normal"

    # These are also read by other threads, for stats and for closing.

    def count_in_rooms(self) -> int:
        high, normal, low = self.rooms
        return len(high.tickets) + len(normal.tickets) + len(low.tickets)

    def queued_batches(self) -> list[Batch]:
        return [batch for batch in self.batches.copy() if not (batch.running or batch.finished)]

    def count_waiting(self, urgency: int = _LOW) -> int:
        """The items that have not started, of this priority or a higher one."""
        count = sum([len(room.tickets) for room in self.rooms[: urgency + 1]])
        return count + sum([sum(batch.callers[: urgency + 1]) for batch in self.queued_batches()])

    # The next batch

    def leaders(self, now: float) -> list[Ticket]:
        """The oldest item of each priority that may have the next batch, the most urgent first."""
        leaders = [first for room in self.rooms if room.tickets and (first := room.first())]
        if self.shared_allowance is None or len(leaders) < 2:
            return leaders
        return [next((each for each in leaders if self.is_owed(each, now)), leaders[0])]

    def is_owed(self, leader: Ticket, now: float) -> bool:
        if not self._passed[leader.urgency]:
            return False
        batches, seconds = PATIENCE[leader.urgency]
        return self._passed[leader.urgency] >= batches and now - leader.arrived > seconds

    def has_room_for(self, leader: Ticket, at_once: int) -> bool:
        """Whether the allowance lets it start a batch. Its plan now runs ``at_once`` calls."""
        if self.shared_allowance is not None:
            return len(self.batches) < (self.shared_allowance or at_once)
        if len(self.batches) < at_once:
            return True
        return sum([batch.urgency == leader.urgency for batch in self.batches]) < at_once

    def batches_in_the_way(self, leader: Ticket) -> list[Batch]:
        """Less urgent ones that use up the allowance, though they only wait for a worker."""
        if self.shared_allowance is None:
            return []
        queued = self.queued_batches()
        return [each for each in queued if each.urgency > leader.urgency and not each.is_owed]

    def choose(self, urgency: int) -> list[Ticket]:
        chosen = self.rooms[urgency].choose()
        if self.shared_allowance is None or not chosen:
            return chosen
        for other in range(urgency + 1, 3):
            room = self.rooms[other]
            # Only ``cost`` can tell a cheap item from one that would slow the whole batch down.
            if room.tickets and not (other == _LOW and self.limits.cost is None):
                chosen = room.top_up(chosen, _LOW_SURCHARGE if other == _LOW else None)
        return chosen

    def note_start(self, batch: Batch) -> None:
        if self.shared_allowance is not None:
            urgency = batch.urgency
            if batch.is_owed:
                self._passed[urgency] = 0
            for other in range(urgency + 1, 3):
                oldest = self.rooms[other].first()
                if oldest is not None and oldest.batch is not batch:
                    self._passed[other] += 1
                    self.passing_priority = batch.route.request.priority

    def note_run(self, batch: Batch) -> None:
        """This is not done as it starts, since a batch may be taken apart before it has run."""
        self._passed[batch.urgency] = 0

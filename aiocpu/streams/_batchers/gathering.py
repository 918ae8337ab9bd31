"""When a batch stops waiting for more items: the two meanings of ``max_wait``."""

from __future__ import annotations

import asyncio
import weakref
from collections import deque
from dataclasses import dataclass
from math import inf
from typing import Any

from ..._sched import Route
from .backlog import Backlog
from .batch import Batch
from .ticket import Ticket

NOW = -inf
NEXT_ITERATION = -1.0  # of the loop. Any other answer is a time.

# A looping caller is waited for as long as half of its last batch took, and at most this long. If
# it misses the next batch it takes one of its own, so longer batches are worth a longer wait.
LONGEST_WAIT = 0.01
# Any caller is given a few iterations of the loop. `asyncio.wait_for` or `gather` around each call
# takes four. On a busy loop an iteration can take long, so a time also limits that.
_ITERATIONS, _ITERATIONS_SECONDS = 6, 0.001
# Batches this short spend most of their time holding the GIL, so two at once are slower than one.
_SHORT_BATCH_SECONDS = 0.002


class Timed:
    """A batch waits until it is full, or its oldest item has waited ``seconds``."""

    def __init__(self, backlog: Backlog, seconds: float) -> None:
        self._backlog = backlog
        self.seconds = seconds
        self.released_at = -inf  # Items that came by then wait for nothing but a worker.

    def due_at(self, leader: Ticket, now: float) -> float:
        if leader.arrived <= self.released_at:
            return NOW
        # All the priorities gather together, even if they then run apart.
        backlog, due_at = self._backlog, inf
        count = backlog.count_in_rooms()
        for room in backlog.rooms:
            if oldest := room.first():
                due_at = min(due_at, oldest.arrived + self.seconds)
                if now >= due_at or count >= backlog.limits.size or room.is_full(now):
                    if len(backlog.rooms[leader.urgency].tickets) < count:
                        self.released_at = now
                    return NOW
        return min(due_at, *(room.look_again_at for room in backlog.rooms if room.tickets))

    def is_second_short_batch(self, route: Route) -> bool:
        return False

    def note_arrival(self, ticket: Ticket, loop: asyncio.AbstractEventLoop) -> bool:
        return True

    def note_answers(self, batch: Batch, now: float) -> None:
        """It goes by the clock alone."""

    def note_iteration(self) -> None:
        """It goes by the clock alone."""


@dataclass(slots=True)
class _Answered:
    """A batch that has just ended."""

    away: dict[Any, bool]  # its callers that have not called again, and whether each was looping
    urgency: int
    iteration: int
    patient_until: float  # for looping callers
    prompt_until: float  # Whoever calls again by then is looping.


class Auto:
    """A batch waits for the callers of the last one, if they may be about to call again.

    Most callers never do, and waiting for those would leave the cores idle. So all get a few
    iterations of the loop, and only a task that came straight back the last time gets longer.
    """

    seconds = LONGEST_WAIT

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self.released_at = -inf
        self._iteration = 0  # It counts only those in which some item has asked for the next.
        self._recent: deque[_Answered] = deque(maxlen=8)
        self._last_seconds = inf

    def due_at(self, leader: Ticket, now: float) -> float:
        if leader.arrived <= self.released_at:
            return NOW
        backlog, urgency = self._backlog, leader.urgency
        is_full, due_at = backlog.rooms[urgency].is_full(now), NOW
        for last in self._recent:
            if last.urgency == urgency:
                is_awaited = not is_full
            else:  # Were this batch to start, more urgent callers would come back to wait for it.
                is_awaited = last.urgency < urgency and backlog.shared_allowance is not None
            if not (is_awaited and last.away):
                continue
            passed = self._iteration - last.iteration
            if not passed or (passed < _ITERATIONS and now < last.prompt_until):
                return NEXT_ITERATION
            if now < last.patient_until and _has_looping_task(last.away):
                due_at = max(due_at, last.patient_until)
        if is_full or due_at != NOW:
            return due_at
        if leader.iteration == self._iteration:  # The rest of a burst comes in the same iteration.
            return NEXT_ITERATION
        return self._end_of_short_batch(leader, now) if leader.is_looping else NOW

    def _end_of_short_batch(self, leader: Ticket, now: float) -> float:
        """Callers that joined at different times would else stay in two batches, out of step."""
        backlog, until = self._backlog, leader.arrived + _SHORT_BATCH_SECONDS
        if self._last_seconds > _SHORT_BATCH_SECONDS or now >= until:
            return NOW
        room = backlog.limits.size - len(backlog.rooms[leader.urgency].tickets)
        for batch in backlog.batches:
            if batch.urgency == leader.urgency and len(batch.tickets) <= room:
                return until if any(ticket.is_looping for ticket in batch.tickets) else NOW
        return NOW

    def is_second_short_batch(self, route: Route) -> bool:
        """Such a batch should borrow no cores, even if the first ends before it begins.

        Its worker would start a second team of GNU OpenMP's threads. Those stop spinning once they
        outnumber the cores, which makes every later short batch take twice as long.
        """
        return self._last_seconds < _SHORT_BATCH_SECONDS and any(
            batch.urgency == route.urgency for batch in self._backlog.batches
        )

    def note_arrival(self, ticket: Ticket, loop: asyncio.AbstractEventLoop) -> bool:
        """Return whether it may have made a batch due before the loop's next iteration."""
        task = asyncio.current_task(loop)
        caller = ticket.caller = None if task is None else weakref.ref(task)
        hash(caller)  # It keeps its hash, which could not be taken once the task had gone.
        ticket.is_looping, ticket.iteration = False, self._iteration
        for last in self._recent:
            if last.away.pop(caller, None) is not None:
                ticket.is_looping = ticket.arrived < last.prompt_until
                if not last.away:  # Everyone is back, so the burst is over.
                    self._iteration += 1
                    return True
                break
        return len(self._backlog.rooms[ticket.urgency].tickets) + 1 >= self._backlog.limits.size

    def note_answers(self, batch: Batch, now: float) -> None:
        urgency, recent = batch.urgency, self._recent
        while recent and (now > recent[0].prompt_until or not recent[0].away):
            recent.popleft()
        self._last_seconds = batch.seconds
        wait = min(batch.seconds / 2, LONGEST_WAIT)
        # A batch is not kept waiting for long by those that only rode along in the last.
        away = {each.caller: each.is_looping and each.urgency == urgency for each in batch.tickets}
        prompt_until = now + max(wait, _ITERATIONS_SECONDS)
        recent.append(_Answered(away, urgency, self._iteration, now + wait, prompt_until))

    def note_iteration(self) -> None:
        self._iteration += 1


def _has_looping_task(away: dict[Any, bool]) -> bool:
    tasks = (caller and caller() for caller, is_looping in away.items() if is_looping)
    return any(task is not None and not task.done() for task in tasks)

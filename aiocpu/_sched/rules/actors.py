"""Which of an actor's jobs has each of its copies. The others wait in its *mailbox*, with no core.

A job that has been given a copy is offered to the dispatcher like any stream, and the copy's thread
hears of it only when it has a permit too. Until then a more urgent job may take the copy from it.

The most urgent job goes first. So that the rest do not starve, a priority that has long been passed
over is *owed* a turn. Everything here runs under the lock, unless it says otherwise.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from ..dispatch import Dispatcher
from ..guard import Effects
from ..job import StreamJob
from ..permits import Permit, Tally, do_nothing
from ..routes import PRIORITIES
from .turns import PATIENCE

_LESSER = ((1, 2), (2,), ())  # by urgency


class Copy:
    """The right to use one of an actor's objects. Its thread is not the scheduler's concern."""

    def __init__(self, number: int, copies: int) -> None:
        self.number, self._copies = number, copies
        self.job: StreamJob | None = None
        self.is_away = True  # before its first job, while it cleans up, and once it has left
        self.has_left = False
        # It wakes its thread: with a permit that its job may have been given, or else True.
        self.ring: Callable[[Permit | bool], object] = do_nothing
        # Its thread writes the rest.
        self.is_made = False
        self.starts = 0
        self.used_at = 0.0
        self.last_permit: Permit | None = None
        self.tally = Tally()

    def unstarted_job(self) -> StreamJob | None:
        """The one that has it, if that is still waiting for its first permit."""
        job = self.job  # Its thread sets `has_started` before it can give the permit up.
        return None if job is None or job.running or job.has_started else job

    def begin(self, permit: Permit, now: float) -> Any:
        """On its thread, without the lock: its job, if that has been given this permit.

        Nobody takes a copy from a job that has a permit, so the answer stays true.
        """
        job = self.job
        if job is None or permit.slot is not job or job.has_started:
            return None
        job.has_started, job.queued_at = True, job.arrived_at
        job.index, job.count = self.number, self._copies
        self.last_permit, self.used_at = permit, now
        return job


class Mailbox:
    def __init__(self, name: str, copies: int, max_pending: int | None) -> None:
        self.name, self.max_pending = name, max_pending
        self.copies = tuple(Copy(number, copies) for number in range(copies))
        self.refusal: str | None = None  # why it takes no more jobs; anyone may set it
        self.rejected = 0
        self.waiting = tuple(OrderedDict[StreamJob, None]() for _ in PRIORITIES)  # by urgency
        self._passed = [0, 0, 0]  # by urgency: how many jobs have gone ahead since its last

    def jobs(self) -> list[StreamJob]:
        held = [job for copy in self.copies if (job := copy.job) is not None]
        return [*held, *(job for waiting in self.waiting for job in list(waiting))]

    def count_waiting(self, urgency: int = 2) -> int:
        """The jobs that have not started, of this priority or a higher one. It needs no lock."""
        unstarted = filter(None, map(Copy.unstarted_job, self.copies))
        count = sum(job.route.urgency <= urgency for job in unstarted)
        return count + sum(map(len, self.waiting[: urgency + 1]))

    # Coming and going

    def add(self, job: StreamJob) -> None:
        job.is_open, self.waiting[job.route.urgency][job] = True, None

    def remove(self, job: StreamJob) -> None:
        """It has ended, or will never start."""
        self.waiting[job.route.urgency].pop(job, None)
        if job.copy is not None and job.copy.job is job:
            job.copy.job = None
        job.finished, job.is_open = True, False

    def drop(self, job: StreamJob, effects: Effects) -> None:
        """It has been stopped, and has no permit. If it has started, its thread will finish it."""
        if not job.has_started:
            self.remove(job)
            if job.copy is not None:  # Its thread may be waiting for this, to leave or to time out.
                effects.append(functools.partial(job.copy.ring, True))

    # Matching jobs with copies

    def free_copy(self) -> Copy | None:
        """The one that was used last, so that the others can time out. One that is made is best."""
        best = None
        for copy in self.copies:
            if copy.job is not None or copy.is_away:
                continue
            if best is None or (copy.is_made, copy.used_at) > (best.is_made, best.used_at):
                best = copy
        return best

    def next_in_turn(self, now: float) -> tuple[StreamJob | None, bool]:
        """The job, and whether it goes ahead of more urgent ones because it is owed a turn."""
        first = None
        for urgency, waiting in enumerate(self.waiting):
            if waiting:
                job = next(iter(waiting))
                if first is None:
                    first = job
                    continue
                turns, seconds = PATIENCE[urgency]
                if self._passed[urgency] >= turns and now - job.arrived_at > seconds:
                    return job, True
        return first, False

    def assign(self, job: StreamJob, copy: Copy) -> None:
        urgency = job.route.urgency
        job.copy, copy.job, copy.is_away = copy, job, False
        self.waiting[urgency].pop(job, None)
        job.was_passed, self._passed[urgency] = self._passed[urgency], 0
        for other in _LESSER[urgency]:
            if self.waiting[other]:
                self._passed[other] += 1

    def settle(self, dispatcher: Dispatcher, effects: Effects) -> None:
        """Give copies to waiting jobs, each in its turn, and offer those to the dispatcher."""
        while True:
            job, is_owed = self.next_in_turn(dispatcher.clock())
            if job is None:
                return
            if (copy := job.first_copy or self.free_copy()) is None:
                if is_owed or not self._free_a_copy_for(job):
                    return
                continue  # The job that has lost it may be owed a turn by now.
            route = dispatcher.router.successor(job.route)
            if is_owed:  # It holds up the most urgent job, so it waits for a core as that would.
                priority = next(p for p, jobs in zip(PRIORITIES, self.waiting, strict=True) if jobs)
                route = route.router.route(route.request._replace(priority=priority))
            self.assign(job, copy)
            job.route, job.queued_at = route, dispatcher.clock()
            if route.rank and route.lane.short_handed:
                dispatcher.fill_urgent_jobs(route.lane, effects)
            dispatcher.offer_call(job, effects)
            if job.running:
                dispatcher.pending.discard(job)

    def _free_a_copy_for(self, job: StreamJob) -> bool:
        """Free the copy of the least urgent job that waits for a core, if this one outranks it."""
        unstarted = filter(None, map(Copy.unstarted_job, self.copies))
        other = max(unstarted, key=lambda each: (each.route.urgency, each.arrived_at), default=None)
        if other is None or other.route.urgency <= job.route.urgency:
            return False
        other.route.level.remove(other, other.route.bits)
        self._put_back(other, other.copy)
        return True

    def _put_back(self, job: StreamJob, copy: Copy) -> None:
        waiting = self.waiting[job.route.urgency]
        waiting[job] = None
        waiting.move_to_end(job, last=False)
        self._passed[job.route.urgency] += job.was_passed  # That was no turn after all.
        copy.job = None

    def repair(self, dispatcher: Dispatcher) -> None:
        """An exception may have left a job that has a copy waiting in two places, or in none."""
        for copy in self.copies:
            if (job := copy.job) is not None and not job.has_started:
                if dispatcher.permits_of(job):
                    dispatcher.pending.discard(job)
                elif job.has_started:  # Its thread has been quicker than this.
                    continue
                elif not job.route.level.holds(job):
                    job.running = 0
                    self._put_back(job, copy)
                    continue
                self.waiting[job.route.urgency].pop(job, None)

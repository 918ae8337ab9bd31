"""The operations of a stream's own thread, which borrows a permit for one *turn* at a time.

A stream waits in the queues as a call does, but never in the line. A permit's holder that finds one
in `permit.slot` passes the permit to the stream's thread, and sleeps until that thread wakes it.
No signal lands on a stream's thread, so the short cuts need none of `Guard.run`'s handlers.
"""

from __future__ import annotations

import abc
import functools

from .guard import Effects
from .guests import Guests
from .job import Admission, StreamJob
from .permits import Lane, Permit


class StreamTurns(Guests):
    def open_stream(self, job: StreamJob) -> None:
        """Admit it, or raise. If it is admitted, `close_stream` must follow."""
        job.queued_at = self.clock()
        self.submit(job)

    def take_turn(self, job: StreamJob, last: Permit | None) -> Permit | None:
        """Return its permit, which is ``last`` if that is free. Else it waits, or has stopped."""
        route = job.route
        lane = route.lane
        with self._guard.lock:
            if (
                route.express_key is lane.open_to
                and lane.idle & route.bits
                and lane.busy < lane.limit
                and not (job.running or job.stopped)
            ):
                if (
                    last not in route.places
                    or not lane.idle & last.bit
                    or lane.loans
                    or last in route.faster
                ):
                    last = route.first_of(lane.idle)
                lane.idle ^= last.bit
                lane.busy += 1
                job.running = 1
                last.busy_since = job.queued_at = self.clock()
                last.slot = job
                return last
        permit: Permit | None = self._run(self._take_turn, job)
        return permit

    def _take_turn(self, job: StreamJob, effects: Effects) -> Permit | None:
        dispatcher = self._dispatcher
        if not (job.running or job.stopped or job.route.level.holds(job)):
            job.route, job.admission = dispatcher.router.successor(job.route), Admission.UNBOUNDED
            job.queued_at = self.clock()
            if job.route.rank and job.route.lane.short_handed:
                dispatcher.fill_urgent_jobs(job.route.lane, effects)
            dispatcher.offer_call(job, effects)
        return next(iter(dispatcher.permits_of(job)), None) if job.running else None

    def withdraw(self, job: StreamJob) -> Permit | None:
        """Stop waiting for a turn. Return its permit, if it has just been given one."""

        def withdraw(job: StreamJob, effects: Effects) -> Permit | None:
            job.route.level.remove(job, job.route.bits)
            return next(iter(self._dispatcher.permits_of(job)), None)

        permit: Permit | None = self._run(withdraw, job)
        return permit

    def end_turn(self, permit: Permit, items: int, *, goes_on: bool) -> bool:
        """If it ``goes_on``, it takes its place among those that wait, and perhaps comes first.

        Return whether it still has the permit.
        """
        job = permit.slot
        route = job.route
        permit.tallies[route.rank].chunks += 1
        permit.surplus_items += items - 1
        if permit.bit and route.express_key is route.lane.open_to and not job.stopped:
            if not goes_on:
                if self._become_idle(permit, route):
                    job.running = 0  # If a cancellation has just missed this, closing finishes it.
                    return False
            elif (lined := self._lined) is None or not lined.line:
                permit.took_at = job.queued_at = self.clock()
                return True
        self._run(functools.partial(self._end_turn, permit, goes_on), job)
        return self._hand_back(permit, job)

    def _end_turn(self, permit: Permit, goes_on: bool, job: StreamJob, effects: Effects) -> None:
        job.admission = Admission.UNBOUNDED
        self._dispatcher.end_turn(permit, goes_on and not job.stopped, effects)

    @staticmethod
    def _hand_back(permit: Permit, job: StreamJob) -> bool:
        """The scheduler takes a holder at a boundary to be awake, so this thread passes it on."""
        slot = permit.slot
        if slot is not job and slot is not None and slot.has_own_thread:
            slot.pass_permit(permit)
        elif slot is not job and (slot is not None or permit.retired or not permit.bit):
            permit.wake()
        return slot is job

    def busy_permits(self) -> list[Permit]:
        """Without the lock, as is `has_waiting_work`."""
        return [permit for permit in self._dispatcher.permits if permit.slot is not None]

    def has_waiting_work(self, lane: Lane) -> bool:
        lined = self._lined
        has_line = lined is not None and lined.lane is lane and lined.line
        return bool(has_line or lane.first.queues or lane.second.queues)

    def close_stream(self, job: StreamJob) -> None:
        """Its function has ended, or will never run. It may have a permit that it has not seen."""

        def close(job: StreamJob, effects: Effects) -> None:
            dispatcher = self._dispatcher
            job.route.level.remove(job, job.route.bits)
            dispatcher.pending.discard(job)
            for permit in dispatcher.permits_of(job):
                dispatcher.end_turn(permit, False, effects)
                effects.append(permit.wake)
            dispatcher.streams.pop(job, None)
            job.finished, job.is_open = True, False
            self._check_drained(effects)
            effects.append(job.delivery())

        self._run(close, job)

    @abc.abstractmethod
    def _check_drained(self, effects: Effects) -> None: ...

"""The operations of a stream's own thread, which borrows a permit for one chunk at a time.

A stream waits in the queues as a call does, but never in the line. While it has a permit, that
permit's own worker sleeps. So when the stream's chunk ends and the permit is given other work, the
stream's thread must wake that worker. No signal lands on a stream's thread, so its short cuts do
without `Guard.run`.
"""

from __future__ import annotations

from ..guard import Effects
from ..job import Admission, StreamJob
from ..operations import Operations
from ..permits import Permit
from .calls import become_idle


class StreamPath:
    def __init__(self, ops: Operations) -> None:
        self._ops, self._dispatcher = ops, ops.dispatcher
        self._clock = ops.dispatcher.clock

    def open(self, job: StreamJob) -> None:
        """Admit it, or raise. If it is admitted, `close` must follow."""
        job.queued_at = self._clock()
        self._ops.submit(job)

    def begin_chunk(self, job: StreamJob, last: Permit) -> Permit | None:
        """Return its permit, which is ``last`` if that is free. Else it waits, or has stopped."""
        route = job.route
        lane = route.lane
        with self._ops.guard.lock:
            if job.running:  # Opening it has given it one already.
                return self._permit_of(job)
            is_open = route.express_key is lane.open_to and not job.stopped
            if is_open and route.has_idle_permit() and not self._ops.is_scouted():
                is_free = last in route.places and lane.idle & last.bit and not lane.loans
                permit = last if is_free and last not in route.faster else route.first_of(lane.idle)
                job.running, job.queued_at = 1, self._clock()
                permit.take(job.queued_at)
                permit.slot = job
                return permit
        found: Permit | None = self._ops.run(self._begin_chunk, job)
        return found

    def _begin_chunk(self, job: StreamJob, effects: Effects) -> Permit | None:
        dispatcher = self._dispatcher
        if not (job.running or job.stopped or job.route.level.holds(job)):
            job.route, job.admission = dispatcher.router.successor(job.route), Admission.UNBOUNDED
            job.queued_at = self._clock()
            if job.route.rank and job.route.lane.short_handed:
                dispatcher.fill_urgent_jobs(job.route.lane, effects)
            dispatcher.offer_call(job, effects)
        return self._permit_of(job) if job.running else None

    def _permit_of(self, job: StreamJob) -> Permit | None:
        return next((permit for permit in self._dispatcher.permits if permit.slot is job), None)

    def end_chunk(self, permit: Permit, items: int, *, goes_on: bool) -> bool:
        """If it ``goes_on``, it takes its place among those that wait, and perhaps comes first.

        Return whether it still has the permit.
        """
        job = permit.slot
        route = job.route
        permit.run_seconds += self._clock() - permit.chunk_began()
        permit.count_chunk(route.rank, items)
        if permit.bit and route.express_key is route.lane.open_to and not job.stopped:
            if not goes_on:
                if become_idle(self._ops, permit, route):
                    # A cancellation that came just before this saw a running chunk, and left the
                    # job unfinished. No matter: `close` finishes a stream in any case.
                    job.running = 0
                    return False
            elif (line_route := self._ops.line_route) is None or not line_route.line:
                permit.took_at = job.queued_at = self._clock()
                return True

        def end(job: StreamJob, effects: Effects) -> None:
            job.admission = Admission.UNBOUNDED
            self._dispatcher.end_stream_chunk(permit, goes_on and not job.stopped, effects)

        self._ops.run(end, job)
        if permit.slot is job:
            return True
        tell_next_holder(permit)
        return False

    def close(self, job: StreamJob) -> None:
        """Its function has ended, or will never run. It may have a permit that it has not seen."""

        def close(job: StreamJob, effects: Effects) -> None:
            dispatcher = self._dispatcher
            job.route.level.remove(job, job.route.bits)
            dispatcher.pending.discard(job)
            if permit := self._permit_of(job):
                dispatcher.end_stream_chunk(permit, False, effects)
                effects.append(permit.wake)
            dispatcher.streams.pop(job, None)
            job.finished, job.is_open = True, False
            self._ops.check_drained(effects)
            effects.append(job.delivery())

        self._ops.run(close, job)


def tell_next_holder(permit: Permit) -> None:
    """At a boundary the dispatcher wakes nobody for the permit, as it takes the holder to be the
    caller. After a stream's chunk that is asleep. A guest's must find that it may leave."""
    slot = permit.slot
    if slot is not None and slot.has_own_thread:
        slot.pass_permit(permit)
    elif slot is not None or permit.retired or not permit.bit:
        permit.wake()

"""End the deadlocks that arise when running chunks sleep until some waiting work has run.

A consumer may have the only core while its producer waits in the queue. Nothing can tell that from
a slow download, except that it goes on. So once every chunk in the way has slept for a second, in
an idle process, the queue is allowed one relief permit. If the chunk on that one sleeps for a
second too, it is allowed another. That has no bound, since a chain of calls that wait for each
other can be longer than any bound.

A stream that has begun is not kept waiting so long. It pauses in the middle of its function, where
it may hold the very lock for which those chunks wait, and it brings its own thread. Nor is
a job that holds an actor's copy.

Everything here runs under the lock.
"""

from __future__ import annotations

from collections.abc import Callable

from ..dispatch import Dispatcher
from ..guard import Effects
from ..job import StreamJob
from ..look import Look
from ..permits import Lane, Permit
from ..routes import Route

STUCK_SECONDS = 1.0
STREAM_SECONDS = 0.025  # how long a chunk sleeps before a stream, or the work behind one, passes it


class Deadlocks:
    def __init__(
        self, dispatcher: Dispatcher, report: Callable[[], object], *, may_add_threads: bool
    ) -> None:
        self._dispatcher = dispatcher
        self._report = report
        self._may_add_threads = may_add_threads
        self.stuck: dict[tuple[Lane, int], tuple[Route, int]] = {}  # with the permits allowed

    def allowed(self, route: Route) -> int:
        """How many relief chunks its lane may have for this route's sake."""
        found = self.stuck.get((route.lane, route.bits)) if self.stuck else None
        return 0 if found is None else found[1]

    def review(self, look: Look, line_route: Route | None, now: float, effects: Effects) -> None:
        """Work out anew which queues are stuck, and how many permits each may have."""
        former, self.stuck = self.stuck, {}
        if not (look.asleep and self._may_add_threads):
            return
        routes = self._dispatcher.waiting_routes() + (
            [line_route] if line_route and line_route.line else []
        )
        waiting = {(route.lane, route.bits): route for route in routes}
        were_stuck = {key: route for key, (route, _) in former.items()}
        for key, route in (were_stuck | waiting).items():
            if not self._waits_for_sleepers(route, STUCK_SECONDS, now):
                continue
            relief = route.lane.relief
            allowed = 1 + sum(permit.has_slept(STUCK_SECONDS, now) for permit in relief)
            if key in waiting and look.is_idle and allowed > len(relief):
                effects.append(self._report)
                self.stuck[key] = route, allowed
            elif key in former:
                # The work that got a thread may be computing now, so that the process is not idle.
                # That thread may go on with the queue for as long as the cores' own chunks sleep.
                self.stuck[key] = route, min(allowed, former[key][1])

    def stalled_stream(self, now: float) -> StreamJob | None:
        """The stream that has waited longest for cores on which everything sleeps, if any."""
        dispatcher = self._dispatcher
        has_threads = dispatcher.streams or dispatcher.mailboxes
        if not (has_threads and (dispatcher.main.asleep or dispatcher.low.asleep)):
            return None
        stalled = {
            (route.level, route.bits)
            for route in dispatcher.waiting_routes()
            if self._waits_for_sleepers(route, STREAM_SECONDS, now)
            if sum(not p.present_sleep() for p in route.lane.relief) < len(route.permits)
        }
        with_copies = (copy.job for each in dispatcher.mailboxes for copy in each.copies)
        streams = (
            job
            for job in (filter(None, (*dispatcher.streams, *with_copies)) if stalled else ())
            if (job.has_started or job.mailbox) and (job.route.level, job.route.bits) in stalled
            if job.route.level.holds(job)
        )
        return min(streams, key=lambda job: job.queued_at, default=None)

    def _waits_for_sleepers(self, route: Route, seconds: float, now: float) -> bool:
        busy = [p for p in self._dispatcher.permits if p.bit and p.slot and p.lane is route.lane]
        # If none has one of the route's cores, it is their share of the quota that is in the way.
        in_the_way = [permit for permit in busy if _holds_any(permit, route.bits)] or busy
        return bool(busy) and all(permit.has_slept(seconds, now) for permit in in_the_way)


def _holds_any(permit: Permit, bits: int) -> bool:
    return any(each.bit & bits for each in (permit, *permit.helpers))

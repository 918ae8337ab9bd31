"""The operations on an actor's jobs, with short cuts for an open lane.

Between beginning and finishing, a job's chunks are a stream's (`streams.py`). No signal lands on a
copy's thread, so its short cut does without `Guard.run`.
"""

from __future__ import annotations

import functools

from ..guard import Effects
from ..job import StreamJob
from ..operations import Operations
from ..permits import Permit
from ..rules.actors import Copy, Mailbox
from ..rules.relief import mark_context
from .streams import tell_next_holder


class ActorPath:
    def __init__(self, ops: Operations) -> None:
        self._ops, self._guard, self._dispatcher = ops, ops.guard, ops.dispatcher
        self._clock = ops.dispatcher.clock

    def submit(self, job: StreamJob) -> None:
        """Admit it to its `mailbox`, or raise."""
        job.queued_at = job.arrived_at = self._clock()
        if self._ops.relief.spills:
            mark_context(job)
        if self._guard.run(self._submit_at_once, job) is not True:
            self._ops.submit(job)

    def _submit_at_once(self, job: StreamJob, effects: Effects) -> bool:
        route, mailbox = job.route, job.mailbox
        if route.express_key is not route.lane.open_to or mailbox.refusal or job.first_copy:
            return False
        if (copy := mailbox.free_copy()) is not None:
            if any(mailbox.waiting) or (permit := self._start(job, copy)) is None:
                return False
            effects.append(functools.partial(job.pass_permit, permit))
        else:
            if route.max_wait is not None or mailbox.max_pending is not None:
                return False
            # Only the other lane can have a queued job, which this one might outrank.
            if self._dispatcher.has_queues():
                return False
            mailbox.add(job)
        return True

    def _start(self, job: StreamJob, copy: Copy) -> Permit | None:
        """Give it the copy and an idle permit, or else neither. Its lane is open."""
        route, permit = job.route, copy.last_permit
        lane = route.lane
        if not route.has_idle_permit() or (self._ops.line_route and self._ops.is_scouted()):
            return None
        # On its last core the thread finds its cache warm, and its libraries as it left them.
        is_free = permit in route.places and permit is not None and lane.idle & permit.bit
        if permit is None or not is_free or lane.loans or permit in route.faster:
            permit = route.first_of(lane.idle)
        job.is_open = True
        job.mailbox.assign(job, copy)
        job.running = 1
        permit.take(job.queued_at)
        permit.slot = job
        return permit

    def finish(self, job: StreamJob, permit: Permit | None = None, items: int = 0) -> Permit | None:
        """On its copy's thread: its function has ended, and so has its chunk, if it has a permit.

        The caller then delivers it. Return the permit if that has gone straight to the copy's next
        job, of which no ring will tell.
        """
        route, mailbox = job.route, job.mailbox
        if permit is not None:
            with self._guard.lock:
                now = self._clock()
                if self._ops.relief.spills:  # Only its rule reads this.
                    permit.run_seconds += now - permit.chunk_began()
                permit.count_chunk(route.rank, items)
                is_open = route.express_key is route.lane.open_to and self._ops.line_route is None
                if is_open and permit.bit:
                    if not any(mailbox.waiting):
                        mailbox.remove(job)
                        permit.free(now)
                        return None
                    following, is_owed = mailbox.next_in_turn(now)
                    assert following is not None
                    if following.route is route and route.max_wait is None and not is_owed:
                        mailbox.remove(job)
                        mailbox.assign(following, job.copy)
                        following.running, permit.took_at, permit.slot = 1, now, following
                        return permit
        self._ops.run(self._finish, job)
        return None

    def _finish(self, job: StreamJob, effects: Effects) -> None:
        """The next job is offered first, so that it has its turn at the permit that comes free.

        One that was stopped between two chunks may have a permit that its thread has not seen.
        """
        dispatcher = self._dispatcher
        job.route.level.remove(job, job.route.bits)
        job.mailbox.remove(job)
        job.mailbox.settle(dispatcher, effects)
        for permit in dispatcher.permits_of(job) if job.running else ():
            dispatcher.end_stream_chunk(permit, False, effects)
            effects.append(functools.partial(tell_next_holder, permit))
        self._ops.check_drained(effects)

    def send_away(self, mailbox: Mailbox, copy: Copy, *, for_good: bool) -> bool:
        """Keep jobs from a copy, unless it has one. Return whether it is away."""

        def send_away(_: None, effects: Effects) -> bool:
            if copy.job is not None or (for_good and any(mailbox.waiting)):
                return False
            copy.is_away, copy.has_left = True, for_good
            if for_good and all(each.has_left for each in mailbox.copies):
                self._dispatcher.mailboxes.pop(mailbox, None)
            return True

        return self._ops.run(send_away) is True

    def bring_back(self, mailbox: Mailbox, copy: Copy) -> None:
        def bring_back(_: None, effects: Effects) -> None:
            copy.is_away = False
            self._dispatcher.unsettled[mailbox] = None

        self._ops.run(bring_back)

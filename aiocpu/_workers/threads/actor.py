"""The thread of one of an actor's copies. It is a stream's thread that serves only that copy.

Between jobs it sleeps on `jobs`. A ring there is a permit that its copy's job may have been given,
True to look again, or False to leave once the mailbox is empty.
"""

from __future__ import annotations

import queue
import threading
from sys import modules
from typing import Any, Protocol

from ..._clock import perf_counter
from ..._reporting import log
from ..._sched import CHUNK_SECONDS, Copy, Mailbox, Permit, Route
from ..._system.promise import Promise
from .local import Shared
from .stream import StreamThread, ThreadedJob

_TINY_CALL_SECONDS = 100e-6  # Beside a longer call, placing the thread again costs little.


class Tenant(Protocol):
    """The copy's object, whether that is on this thread or in a companion."""

    @property
    def is_made(self) -> bool: ...

    def make(self, thread: ActorThread, job: Any) -> None: ...

    def clean_up(self, thread: ActorThread) -> None: ...


class ActorThread(StreamThread):
    _kind = "actor"

    def __init__(
        self,
        shared: Shared,
        route: Route,
        mailbox: Mailbox,
        copy: Copy,
        tenant: Tenant,
        idle_timeout: float | None,
    ) -> None:
        super().__init__(shared, route)
        self.tenant: Any = tenant
        self.left = Promise[None]()  # with the error of its last clean-up, if that `is_awaited`
        self.is_awaited = self.is_cut_short = False  # The second: leaving has been cancelled.
        self._mailbox, self._copy, self._idle_timeout = mailbox, copy, idle_timeout
        self._is_leaving = False
        self._idle_since = 0.0
        self._last_error: BaseException | None = None
        copy.ring = self.jobs.put

    def main(self) -> None:
        try:
            super().main()
        finally:
            error, self._last_error = self._last_error, None
            self.left.settle(error=error)

    def _has_served_to_the_end(self) -> bool:
        scheduler, copy = self.shared.scheduler, self._copy
        job: Any = None
        try:
            while permit := self._wait_for_a_job():
                is_placed = False
                while permit and (job := copy.begin(permit, now := perf_counter())):
                    permit, is_placed = self._serve_job(job, permit, now, is_placed)
                    # Without our reference, the job's objects are freed when its caller drops them.
                    sink, receipt, job = job.sink, job.receipt, None
                    sink.deliver(receipt)
                    del sink, receipt
        except BaseException as error:
            self._job, self._has_permit, self._permit_lock = None, False, threading.Lock()
            self._drop_chunk()
            job = copy.job if copy.job is not None and copy.job.has_started else job
            scheduler.repair(job)
            if job is not None:
                scheduler.finish_actor_job(job)
                job.delivery()()
            if not copy.has_left:
                scheduler.bring_copy_back(self._mailbox, copy)
            log("%s was interrupted outside a function, and goes on", self.name, error=error)
            return False
        return True

    def _serve_job(
        self, job: ThreadedJob, permit: Permit, now: float, is_placed: bool
    ) -> tuple[Permit | None, bool]:
        """Run and finish it. Return the permit if that has gone straight to the next job, and
        whether this thread and its libraries are still placed for that."""
        copy, self._job, job.thread = self._copy, job, self
        try:
            if job.is_endless:  # Its reader waits to hear that it cannot be refused any more.
                job.sink.deliver(None)
            if is_placed:
                self.current, self._has_permit = job, True
                self._began, self.chunk_ends = now, now + CHUNK_SECONDS
            else:
                self._use(job, permit)
            if not (self.tenant.is_made or job.is_cancelled()):
                self.make_copy(job)
            if job.first_copy is None and not job.is_cancelled():
                copy.tally.count(now - job.arrived_at)
                job.context.run(job.run, self)
        except BaseException as error:
            self.fail(job, error)
            self.alert()  # It may have come as this thread was being placed.
        if self.hooks is not None:
            self.drop_hooks()
        ended = self._idle_since = perf_counter()
        followers = self._mailbox.waiting[job.route.urgency]
        if followers and ended - now < _TINY_CALL_SECONDS and self._may_stay_placed(job):
            with self._permit_lock:
                is_placed, self._has_permit = self._has_permit, False
            self.current, self.items, items = None, 0, 1 if is_placed else None
        else:
            is_placed, items = False, self._leave_chunk(job)
        if job.is_endless:
            job.release()
        self._job = job.thread = None
        copy.is_made = self.tenant.is_made
        finish = self.shared.scheduler.finish_actor_job
        following = finish(job) if items is None else finish(job, self.permit, items)
        if is_placed and following is None:
            self.grant.give_up()
            self.grant.team.end_chunk()
        return following, is_placed

    def _may_stay_placed(self, job: ThreadedJob) -> bool:
        """Ending a grant and making it again would take longer than a tiny call does.

        The same one will do for the next call if that is like this, and nothing else has happened.
        """
        route = job.route
        return bool(
            (self.prepared_for is route.request or self.prepared_for is route)
            and route.lane.busy == 1
            and len(modules) == self._module_count
            and not (job.is_endless or self.grant.is_watched or self.shared.observers)
        )

    def _ring(self) -> None:
        if (job := self._job) is not None and job.is_endless:
            job.bell.put(None)
        self.jobs.put(True)

    def waits_for_companion(self) -> bool:
        return getattr(self.current, "terms", None) is not None or super().waits_for_companion()

    def make_copy(self, job: ThreadedJob) -> None:
        """Within this job's chunk."""
        self.tenant.make(self, job)
        self._copy.is_made = self.tenant.is_made
        self._copy.starts += self._copy.is_made

    def _wait_for_a_job(self) -> Permit | None:
        """None means that it has cleaned up, and is to leave."""
        scheduler, mailbox, copy = self.shared.scheduler, self._mailbox, self._copy
        while True:
            if self._is_leaving and scheduler.send_copy_away(mailbox, copy, for_good=True):
                self._clean_up(is_last=True)
                return None
            if self.prepared_for is None or self.grant.keeps_demand:
                self._rest()
            try:
                ring = self.jobs.get(True, self._seconds_to_live())
            except queue.Empty:
                self._idle_since = perf_counter()
                if scheduler.send_copy_away(mailbox, copy, for_good=False):
                    self._clean_up(is_last=False)
                    scheduler.bring_copy_back(mailbox, copy)
                continue
            if isinstance(ring, Permit):
                return ring
            self._is_leaving |= not ring

    def _seconds_to_live(self) -> float | None:
        # A job that has the copy and only waits for a core will ring, whether it starts or not.
        if self._idle_timeout is None or not self._copy.is_made or self._copy.job is not None:
            return None
        seconds = self._idle_since + self._idle_timeout - perf_counter()
        return min(max(0.0, seconds), threading.TIMEOUT_MAX)

    def _clean_up(self, *, is_last: bool) -> None:
        """It takes no core: like a stream's, its clean-up must not wait for one."""
        try:
            self.tenant.clean_up(self)
        except BaseException as error:
            if is_last and self.is_awaited:
                self._last_error = error
            else:
                log("a copy of the actor %s failed to clean up", self._mailbox.name, error=error)
        self._copy.is_made = False

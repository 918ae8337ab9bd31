"""Which jobs are accepted, and when closing may end. Everything here runs under the lock."""

from ..._errors import AiocpuError, Overloaded, RuntimeClosed
from ..dispatch import Dispatcher
from ..guard import Effects
from ..job import Admission, Call, Job, Reservation, Slot, StreamJob
from ..parallel import ParallelJob
from .actors import Mailbox
from .relief import Relief

MAX_STREAMS = 1024  # by default; docs/api.md states it

_OUTLAST_CLOSING = (Admission.RESERVED, Admission.CONTINUED)
_NEVER_OVERLOADED = (Admission.UNBOUNDED, Admission.CONTINUED)


class AdmissionControl:
    def __init__(
        self,
        dispatcher: Dispatcher,
        max_pending: int | None,
        max_streams: int,
        relief: Relief,
    ) -> None:
        self._dispatcher = dispatcher
        self._relief = relief
        self.max_pending = max_pending
        self.max_streams = max_streams
        self.is_sealed = False  # whether reserved work is refused too
        self.reservations: dict[Reservation, None] = {}

    def admit(self, job: Job, refusal: str | None) -> AiocpuError | None:
        """Return the error that refuses the job, if any. Raising it would count as an interruption.

        ``refusal`` says why new work is refused, once closing.
        """
        if refusal is not None and (self.is_sealed or job.admission not in _OUTLAST_CLOSING):
            return RuntimeClosed(refusal)
        if isinstance(job, StreamJob) and job.mailbox is not None:
            return self._admit_to_mailbox(job, job.mailbox)
        is_new_stream = job.has_own_thread and job.admission is not Admission.CONTINUED
        if is_new_stream and self._is_at_max_streams(job.route.urgency):
            job.route.level.rejected += 1
            return Overloaded(
                f"{self.max_streams} streams of this priority or a higher one are open, which is "
                "max_streams, and each has a thread. Retry later, leave the streams that are done "
                "with, or raise max_streams."
            )
        route, limit = job.route, self.max_pending if job.admission is Admission.BOUNDED else None
        if (limit is None and route.max_wait is None) or job.admission in _NEVER_OVERLOADED:
            return None
        assert isinstance(job, Call | ParallelJob)
        slots = job.slots if isinstance(job, ParallelJob) else (job,)
        if not slots or any(map(self._dispatcher.can_start, slots)):
            return None
        pending = self._dispatcher.pending
        is_relieved = self._is_relieved_at_once(slots[0])
        if limit is not None:
            ahead = pending.ahead_of(route)
            if not is_relieved and ahead >= limit + self._about_to_free(job):
                route.level.rejected += 1
                return Overloaded(
                    f"every worker is busy and {ahead} jobs of this priority or a higher one are "
                    f"waiting, which is max_pending={limit}. Retry later, or raise max_pending."
                )
            pending.counted[route.urgency].add(job)
        if route.max_wait is not None and not is_relieved:
            pending.set_deadline(job, self._dispatcher.clock() + route.max_wait)
        return None

    def _admit_to_mailbox(self, job: StreamJob, mailbox: Mailbox) -> AiocpuError | None:
        """Each actor counts its own callers, so that they get no other work refused."""
        if mailbox.refusal is not None:
            return RuntimeClosed(mailbox.refusal)
        if job.admission in _NEVER_OVERLOADED:
            return None
        route, limit = job.route, mailbox.max_pending
        if limit is not None and (ahead := mailbox.count_waiting(route.urgency)) >= limit:
            has_core = self._dispatcher.can_start(job) or self._is_relieved_at_once(job)
            if not (has_core and mailbox.free_copy()):
                self._count_refusal(job)
                return Overloaded(
                    f"the actor {mailbox.name} is busy and {ahead} calls of this priority or a "
                    f"higher one are waiting, which is max_pending={limit}. Retry later, or raise "
                    "max_pending or copies."
                )
        if route.max_wait is not None:
            self._dispatcher.pending.set_deadline(job, self._dispatcher.clock() + route.max_wait)
        return None

    @staticmethod
    def _count_refusal(job: Job) -> None:
        job.route.level.rejected += 1
        if job.mailbox is not None:
            job.mailbox.rejected += 1

    def _is_at_max_streams(self, urgency: int) -> bool:
        streams = self._dispatcher.streams
        if len(streams) < self.max_streams:
            return False
        return sum(stream.route.urgency <= urgency for stream in streams) >= self.max_streams

    def count_again(self, call: Call) -> None:
        route, pending = call.route, self._dispatcher.pending
        if self.max_pending is not None and call.admission is Admission.BOUNDED:
            pending.counted[route.urgency].add(call)
        if route.max_wait is not None and call.admission is not Admission.UNBOUNDED:
            pending.set_deadline(call, call.queued_at + route.max_wait)

    def _is_relieved_at_once(self, slot: Slot) -> bool:
        route = self._dispatcher.router.successor(slot.route)
        return self._relief.takes_at_once(route, self._dispatcher.clock())

    @staticmethod
    def _about_to_free(job: Job) -> int:
        """How many of the job's permits are busy only for a moment more.

        A result can reach its caller before the permit is freed. If that caller calls again at
        once, it must not be refused on account of its own last call.
        """
        jobs = [slot.job for permit in job.route.permits if (slot := permit.slot) is not None]
        return sum(other.finished or other.sink.is_answered for other in jobs)

    def expire(self, effects: Effects) -> None:
        """Fail the jobs that have waited too long. It comes before whatever may start a job."""
        dispatcher = self._dispatcher
        now = dispatcher.clock()
        while (job := dispatcher.pending.first_overdue(now)) is not None:
            dispatcher.in_hand = job
            if not job.stopped:
                self._count_refusal(job)
                what = f"copy of {job.mailbox.name}, or no core," if job.mailbox else "worker"
                job.error = Overloaded(
                    f"no {what} was free within max_queue_wait={job.route.max_wait} seconds, so "
                    "this job was dropped before it began. Retry later, or raise max_queue_wait."
                )
            dispatcher.cancel(job, effects)
            dispatcher.in_hand = None

    def is_drained(self) -> bool:
        """Whether no accepted work is left."""
        dispatcher = self._dispatcher
        if dispatcher.busy_permits() or dispatcher.threaded_jobs():
            return False
        return self.is_sealed or not any(r.is_outstanding() for r in self.reservations)

"""Which jobs are accepted, and when closing may end. Everything here runs under the lock."""

from .._errors import AiocpuError, Overloaded, RuntimeClosed
from .dispatch import Dispatcher
from .job import Admission, Call, Job, Reservation
from .parallel import ParallelJob


class AdmissionControl:
    def __init__(self, dispatcher: Dispatcher, max_pending: int | None) -> None:
        self._dispatcher = dispatcher
        self.max_pending = max_pending
        self.rejected = 0
        self.is_sealed = False  # whether reserved work is refused too
        self.reservations: dict[Reservation, None] = {}

    def admit(self, job: Job, refusal: str | None) -> AiocpuError | None:
        """Return the error that refuses the job, if any. Raising it would count as an interruption.

        ``refusal`` says why new work is refused, once closing.
        """
        if refusal is not None and (self.is_sealed or job.admission is not Admission.RESERVED):
            return RuntimeClosed(refusal)
        if self.max_pending is None or job.admission is not Admission.BOUNDED:
            return None
        assert isinstance(job, Call | ParallelJob)
        slots = job.slots if isinstance(job, ParallelJob) else (job,)
        if not slots or any(map(self._dispatcher.can_start, slots)):
            return None
        pending = self._dispatcher.pending
        if len(pending) >= self.max_pending + self._about_to_free(job):
            self.rejected += 1
            return Overloaded(
                f"every worker is busy and {len(pending)} jobs are waiting, which is "
                f"max_pending={self.max_pending}. Retry later, or raise max_pending."
            )
        pending.add(job)
        return None

    @staticmethod
    def _about_to_free(job: Job) -> int:
        """Permits whose callers have their results already, and so may well be calling again."""
        jobs = [slot.job for permit in job.route.permits if (slot := permit.slot) is not None]
        return sum(other.finished or other.sink.is_answered for other in jobs)

    def is_drained(self) -> bool:
        """Whether no accepted work is left."""
        if self._dispatcher.main.busy or self._dispatcher.low.busy:
            return False
        return self.is_sealed or not any(r.is_outstanding() for r in self.reservations)

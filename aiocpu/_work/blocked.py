"""Wait for a job with no loop, by blocking the calling thread."""

from __future__ import annotations

import queue
from typing import Any

from .._loop.outbox import Outbox
from .._loop.waiting import report_unheard
from .._sched import Call, ForkJob, Job, Scheduler, do_nothing
from .._system import ctrl_c
from .._system.locking import SIGNAL_SECONDS
from .._workers.functions.setting_up import present_set_up_lock
from .._workers.threads.local import LocalWorker
from .._workers.threads.nested import NestedWorker
from .._workers.threads.worker import WorkerThread


class BlockedThread:
    """The sink of one job, and its receipt."""

    runs_callbacks = is_answered = False
    bell = watched = None  # Native code cannot wake it.

    def __init__(self, scheduler: Scheduler, outer: LocalWorker | None) -> None:
        """``outer`` is the calling thread, if it is one of that scheduler's workers."""
        self.scheduler = scheduler
        self._outer = outer
        self.outlives_loop = self._outer is not None  # A nested job ends with its outer one.
        self._wakes: queue.SimpleQueue[object] = queue.SimpleQueue()

    def is_closed(self) -> bool:
        return False

    def cancelled(self) -> bool:
        return False

    def expect(self) -> None:
        pass

    def deliver(self, receipt: object = None) -> None:
        self._wakes.put(None)

    def run(self, job: Any) -> Any:
        """Return the job's outcome. After Ctrl-C, its running calls end first."""
        job.receipt = self
        # A worker with no slot could be given one of this very job, and would wait for itself.
        is_idle = isinstance(self._outer, WorkerThread) and self._outer.permit.slot is None
        if is_idle or self.scheduler.is_held_here():
            raise RuntimeError(
                "runtime.blocking was called by a signal handler or finalizer that interrupted the "
                "scheduler or an idle worker, so the job might never end. Call it from ordinary "
                "code."
            )
        try:
            if self._outer is None and (lock := present_set_up_lock()).is_in_set_up:
                with lock.waiting_for(self.scheduler):
                    self._submit_and_wait(job)
            else:
                self._submit_and_wait(job)
        except BaseException as error:
            ctrl_c.note(error)
            self.scheduler.cancel(job)
            report_unheard(job)
            while not job.finished and self._outer is None:
                self._sleep()
            if job.finished:
                job.release()
            raise
        if job.error is not None:
            job.release()
            raise job.take_error()
        outcome = job.result if type(job) is Call else job.outcome
        job.release()
        return outcome

    def _submit_and_wait(self, job: Job) -> None:
        pass_on_news = getattr(job, "arrive", do_nothing)
        if self._outer is not None:
            NestedWorker(self._outer, job, self.deliver).run(self._wakes.get, pass_on_news)
        else:
            if isinstance(job, Call):
                self.scheduler.submit_call(job)
            elif isinstance(job, ForkJob):
                self.scheduler.submit_fork(job)
            else:
                self.scheduler.submit(job)
            while not job.finished:
                self._sleep()
                pass_on_news()
        pass_on_news()

    def _sleep(self) -> None:
        try:
            self._wakes.get(timeout=SIGNAL_SECONDS)
        except queue.Empty:  # A signal handler may be waiting here, in code that owes a wake-up.
            self.scheduler.ensure_progress()


Waiting = Outbox | BlockedThread  # who waits for a job, as its sink

"""Find each stream a thread: one that an earlier stream has left idle, or else a new one.

Starting a thread costs more than a short stream does, and must be left to the control thread, so
that it inherits no pin. An idle one is handed over by whichever thread opens the stream.
"""

from __future__ import annotations

import functools
import threading
import weakref

from ..._errors import Overloaded, RuntimeClosed
from ..._system.locking import call_locked
from ..control import start_thread
from .local import Shared
from .stream import StreamThread, ThreadedJob

CLOSING_SECONDS = 2.0  # how long closing lets streams run on: nothing says that they will end


class StreamPool:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.threads: weakref.WeakSet[StreamThread] = weakref.WeakSet()  # the control thread's
        self._lock = threading.RLock()  # for taking from `_idle`, and for each job's `was_hired`
        # By whether they are low, and whether their state was costly. The latest to come is last.
        self._idle: dict[tuple[bool, bool], dict[StreamThread, None]] = {
            (is_low, is_costly): {} for is_low in (False, True) for is_costly in (False, True)
        }

    def hire(self, job: ThreadedJob) -> None:
        """From any thread. It may be asked twice, or for a job that was refused."""
        if not call_locked(self._lock, functools.partial(self._give_idle_thread, job)):
            self._shared.control.post(functools.partial(self._hire_on_control, job))

    def _give_idle_thread(self, job: ThreadedJob) -> bool:
        """Return whether the job needs nothing more."""
        if job.was_hired or not job.is_open:
            return True
        is_low = job.route.lane.name == "low"
        idle = self._idle[is_low, True] or self._idle[is_low, False]
        if job.stopped or not idle:
            return False
        # Ctrl-C lands only after a call. Here it would lose the thread, which then leaves by
        # itself.
        thread, _ = idle.popitem()
        job.was_hired, job.thread = True, thread
        thread.jobs.put(job)
        return True

    def _hire_on_control(self, job: ThreadedJob) -> None:
        scheduler = self._shared.scheduler
        with self._lock:
            if self._give_idle_thread(job):
                return
            job.was_hired = True
        if not job.stopped:
            try:
                thread = StreamThread(self._shared, job.route, self._keep, self._let_go)
                thread.jobs.put(job)  # first, since a thread that finds no job in time leaves
                self.start(thread)
                return
            except Exception as error:
                refusal = f"no thread can be started for this stream ({error}). Retry later."
                scheduler.count_refusals(job.route, scheduler.cancel(job, Overloaded(refusal)))
        scheduler.close_stream(job)

    # On a stream's thread

    def _keep(self, thread: StreamThread) -> None:
        self._idle[thread.is_low, thread.is_costly][thread] = None

    def _let_go(self, thread: StreamThread) -> bool:
        """It has been idle for long. Return whether it may leave: not if a job is on its way."""
        stay = len(self._shared.scheduler.router.main) if thread.is_costly else 0
        with self._lock:
            idle = self._idle[thread.is_low, thread.is_costly]
            if thread not in idle:  # It has just been given a job, or was lost to an exception.
                return thread.jobs.empty()
            if may_leave := len(idle) > stay:
                del idle[thread]
        return may_leave

    # On the control thread

    def start(self, thread: StreamThread) -> None:
        thread.thread = start_thread(thread.main, thread.name)
        self.threads.add(thread)

    def begin_closing(self) -> None:
        self._shared.control.set_alarm(CLOSING_SECONDS, self._stop_streams)

    def _stop_streams(self) -> None:
        scheduler = self._shared.scheduler
        for job in scheduler.open_streams():
            error = RuntimeClosed(
                f"the runtime was closed, and this stream had not ended {CLOSING_SECONDS:g} "
                "seconds later. Read it to its end, or leave it, before closing."
            )
            scheduler.cancel(job, error)
            if isinstance(job, ThreadedJob) and job.mailbox is None:
                self._hire_on_control(job)  # If it has no thread, nothing else would close it.
        self.begin_closing()  # A pipeline that is still running may open another.

    def end(self) -> None:
        """Once no stream is open."""
        for thread in list(self.threads):
            thread.jobs.put(False)
        with self._lock:
            for idle in self._idle.values():
                idle.clear()

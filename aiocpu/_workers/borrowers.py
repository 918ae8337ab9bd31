"""Find each stream a thread. Only the control thread calls this.

A stream gets a new thread, so that it finds no other's thread-local state. But one that has run the
initializer, or has made a `per_worker` instance, is kept for the next.
"""

from __future__ import annotations

import functools
import weakref

from .._clock import perf_counter
from .._errors import Overloaded, RuntimeClosed
from .borrower import BorrowingJob, StreamThread
from .control import start_thread
from .local import Shared
from .stalls import Sleepers

CLOSING_SECONDS = 2.0  # how long closing lets streams run on: nothing says that they will end
KEPT_SECONDS = 60.0  # how long a kept thread stays idle, unless there is at most one per core


class Borrowers:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._sleepers = Sleepers(shared.scheduler, shared.control)
        self.threads: weakref.WeakSet[StreamThread] = weakref.WeakSet()
        self._kept: dict[str, dict[StreamThread, float]] = {"main": {}, "low": {}}  # since when

    def hire(self, job: BorrowingJob) -> None:
        """It may be asked twice, or for a job that was refused."""
        scheduler = self._shared.scheduler
        if job.was_hired or not job.is_open:
            return
        job.was_hired = True
        if not job.stopped:
            kept = self._kept[job.route.lane.name]
            try:
                (kept.popitem()[0] if kept else self._start(job)).jobs.put(job)
                return
            except (RuntimeError, MemoryError) as error:
                refusal = f"no thread can be started for this stream ({error}). Retry later."
                scheduler.count_refusals(job.route, scheduler.cancel(job, Overloaded(refusal)))
        scheduler.close_stream(job)

    def _start(self, job: BorrowingJob) -> StreamThread:
        host = StreamThread(self._shared, job.route, self._sleepers)
        post = self._shared.control.post
        main = functools.partial(host.main, lambda host: post(functools.partial(self._keep, host)))
        host.thread = start_thread(main, host.name)
        self.threads.add(host)
        return host

    def _keep(self, host: StreamThread) -> None:
        self._kept[host.permit.lane.name][host] = perf_counter()
        self._trim()

    def _trim(self) -> None:
        cores = len(self._shared.scheduler.router.main)
        for kept in self._kept.values():
            while len(kept) > cores:
                host, since = next(iter(kept.items()))
                if (to_go := since + KEPT_SECONDS - perf_counter()) > 0:
                    self._shared.control.set_alarm(to_go, self._trim)
                    break
                del kept[host]
                host.jobs.put(False)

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
            if isinstance(job, BorrowingJob):
                self.hire(job)  # If it has no thread, nothing else would close it.
        self.begin_closing()  # A pipeline that is still running may open another.

    def end(self) -> None:
        """Once no stream is open."""
        for host in list(self.threads):
            host.jobs.put(False)
        for kept in self._kept.values():
            kept.clear()

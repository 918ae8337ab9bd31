"""A stream's own thread, which borrows a permit for each chunk, and holds none in between.

Its bell is its job's. A ring is a permit that it may have been given, or None to look again.
"""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Callable
from math import inf
from sys import modules
from typing import Any

from ..._clock import perf_counter
from ..._placement.layout import Place
from ..._reporting import log
from ..._sched import CHUNK_SECONDS, IDLE_SECONDS, Permit, Route, Sink, StreamJob, do_nothing
from ..cores.pinning import Pin
from ..functions.current import this_thread
from ..functions.runners import CALL_HERE
from .local import Shared
from .placed import PlacedThread

KEPT_SECONDS = 60.0  # how long an idle thread stays if its state was costly to make

_numbers = itertools.count(1)


class ThreadedJob(StreamJob):
    def __init__(self, fn: Callable[..., Any], route: Route, sink: Sink) -> None:
        super().__init__(fn, (), route, sink, None, CALL_HERE)
        self.bell: queue.SimpleQueue[Permit | None] = queue.SimpleQueue()
        self.thread: StreamThread | None = None  # while it has one
        self.was_hired = False
        self.busy_seconds = 0.0

    def run(self, thread: StreamThread) -> None:
        """On its thread, in its context, from its first chunk on."""
        raise NotImplementedError

    def has_waiting_threads(self) -> bool:
        """Whether another thread of its function waits for the loop."""
        return False

    def stop(self) -> None:
        self.stopped = True
        self.bell.put(None)
        if (thread := self.thread) is not None:
            thread.on_job_cancelled(self)

    def pass_permit(self, permit: Permit) -> None:
        if (thread := self.thread) is not None:
            thread.move_if_queued(permit, self)
        self.bell.put(permit)


class StreamThread(PlacedThread):
    _kind = "stream"

    def __init__(
        self,
        shared: Shared,
        route: Route,
        keep: Callable[[StreamThread], object] = do_nothing,
        let_go: Callable[[StreamThread], bool] = bool,
    ) -> None:
        """``keep`` offers it for another stream, and ``let_go`` takes that offer back if it can."""
        layout, permit = route.router.layout, route.permits[0]
        home = Place(route.places[permit].cpu, layout.unpinned, False)
        pin = Pin(home, layout.unpinned, shared.trouble)
        super().__init__(shared, permit, pin, f"aiocpu-{self._kind}-{next(_numbers)}")
        self.jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()  # or True to look, False to leave
        self.items = 0  # in this chunk
        self.chunk_ends = inf
        self._job: ThreadedJob | None = None
        self._has_permit = self._is_queued = False
        self._permit_lock = threading.Lock()  # for `_has_permit`, which `give_up_permit` may clear
        self._began = 0.0  # its last chunk
        self._keep, self._let_go = keep, let_go
        self.is_costly = False  # whether it has loaded something that a new thread would load again

    def main(self) -> None:
        this_thread.worker = self
        self._serve_and_leave()

    def _has_served_to_the_end(self) -> bool:
        """As in `WorkerThread`. If this thread died, its stream or the next would never close."""
        job = None
        try:
            while job := self._next_job():
                self._serve(job)
                self.is_costly = self.is_ready and bool(
                    self.shared.initializer or this_thread.has_instances or self.companion
                )
                self._keep(self)  # first, since the reader may open its next stream at once
                self.shared.scheduler.close_stream(job)
                job = None
        except BaseException as error:
            self._job, self._has_permit, self._permit_lock = None, False, threading.Lock()
            self._drop_chunk()
            self.shared.scheduler.repair(job)
            if job:
                self.shared.scheduler.close_stream(job)
            log("%s was interrupted outside a function, and goes on", self.name, error=error)
            return False
        return True

    def _next_job(self) -> ThreadedJob | None:
        while True:
            try:
                job = self.jobs.get(True, KEPT_SECONDS if self.is_costly else IDLE_SECONDS)
            except queue.Empty:
                job = not self._let_go(self)
            if job is not True:
                return job or None
            self._rest()

    def _serve(self, job: ThreadedJob) -> None:
        self._job = job
        if job.thread is None:  # The reader waits to hear that a thread could be started.
            job.thread = self
            job.sink.deliver(None)
        try:
            if self._begin_chunk(job, False):
                job.has_started = True
                if job.route.max_wait is not None:
                    job.sink.deliver(None)
                job.context.run(job.run, self)
        except BaseException as error:
            self.fail(job, error)
        self.drop_hooks()
        self._end_chunk(job, goes_on=False)
        self._job = job.thread = None
        job.release()
        self._rest()

    # For the job, on this thread. It may find itself stopped afterwards, and then has no permit.

    def make_way(self, job: ThreadedJob) -> None:
        """Its chunk has lasted long enough. Go on after whatever has been waiting."""
        self._begin_chunk(job, self._end_chunk(job, goes_on=True))

    def pause_until(self, job: ThreadedJob, is_ready: Callable[[], object]) -> None:
        """Hold no core until then. Whoever makes it true must ring."""
        self._end_chunk(job, goes_on=False)
        while not (job.stopped or is_ready()):
            self._sleep(job)
        self._begin_chunk(job, False)

    def _sleep(self, job: ThreadedJob) -> Permit | None:
        if self.prepared_for is None or self.grant.keeps_demand:
            self._rest()
        return job.bell.get()

    def _begin_chunk(self, job: ThreadedJob, has_permit: bool) -> bool:
        permit = (
            self.permit
            if has_permit
            else self.shared.scheduler.begin_stream_chunk(job, self.permit)
        )
        if permit is None:
            permit = self._wait_for_permit(job)
        if permit is None:  # It has been stopped. Its clean-up must not wait for a core.
            self.current, self.chunk_ends = job, inf
            return False
        return self._use(job, permit)

    def _use(self, job: ThreadedJob, permit: Permit) -> bool:
        """Move to the permit's cores. Return whether the job is still wanted."""
        self.current = job
        with self._permit_lock:
            if permit is not self.permit or not permit.bit or permit.helpers:
                self.permit = self.grant.permit = permit
                self.prepared_for = None
            self._has_permit = True
            self._began = perf_counter()
            self.chunk_ends = self._began + CHUNK_SECONDS
            route = job.route
            if route is not self.prepared_for or len(modules) != self._module_count:
                self.pin.unpinned = route.router.layout.unpinned
                self._prepare(job)
        return not job.stopped

    def _wait_for_permit(self, job: ThreadedJob) -> Permit | None:
        """None means that it has been stopped."""
        self._is_queued, permit = True, None
        while not job.stopped and (permit is None or permit.slot is not job):
            permit = self._sleep(job)
        with self.pin.lock:
            self._is_queued = False
        return None if job.stopped else permit

    def _end_chunk(self, job: ThreadedJob, *, goes_on: bool) -> bool:
        if (items := self._leave_chunk(job)) is None:
            return False
        return self.shared.scheduler.end_stream_chunk(self.permit, items, goes_on=goes_on)

    def _leave_chunk(self, job: ThreadedJob) -> int | None:
        """Tidy up. Return the chunk's number of items, or None if it has no permit any more."""
        self.current = None
        with self._permit_lock:
            items, self.items = self.items, 0
            if not self._has_permit:
                self.grant.end_demand()
                self.grant.team.end_chunk()
                return None
            self._has_permit = False
        job.busy_seconds += perf_counter() - self._began
        if self.has_afterwork or self.shared.observers or self.grant.keeps_demand:
            self._end_grant(self._began, items)
        return items

    # From any thread

    def has_waiting_threads(self) -> bool:
        return (job := self._job) is not None and job.has_waiting_threads()

    def give_up_permit(self, permit: Permit) -> None:
        """Its step may wait for a thread that waits for the reader, and the reader for a core.

        So the permit goes to the work that waits, and the step goes on without, up to its next
        item.
        """
        if not self._permit_lock.acquire(blocking=False):  # It may be in the initializer.
            return
        try:
            job = self._job
            if job and self._has_permit and self.permit is permit and permit.present_sleep():
                self._has_permit, self.chunk_ends, self.prepared_for = False, 0.0, None
                job.busy_seconds += perf_counter() - self._began
                self.grant.give_up()
                self.shared.scheduler.end_stream_chunk(permit, 0, goes_on=False)
        finally:
            self._permit_lock.release()

    def move_if_queued(self, permit: Permit, job: ThreadedJob) -> None:
        """Move the sleeping thread to the core that it has just been given, before it is woken.

        Otherwise it would wake on its last core, and wait there behind another's chunk.
        """
        with self.pin.lock:
            place = job.route.places.get(permit.core)
            if self._is_queued and permit.slot is job and place is not None:
                self.prepared_for = None
                self.pin.move(place)

    def _ring(self) -> None:
        """Wake it, wherever it sleeps, to look at `prepared_for`.

        If it is just taking a job, the ring goes to the wrong queue. No matter: it looks at that
        before it next sleeps in any case.
        """
        if (job := self._job) is not None:
            job.bell.put(None)
        else:
            self.jobs.put(True)

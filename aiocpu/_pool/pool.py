"""The life of a pool: hire lanes, reconfigure them, and close, also at exit and after a fork."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import itertools
import os
import threading
from collections.abc import Callable
from typing import TypeVar

from .._errors import RuntimeClosed
from .._native.limits import LIMITS
from .._placement.layout import Layout, Place
from .._system.offset import WakeOffset
from .control import Control
from .job import Job
from .lane import Lane
from .outbox import Outbox
from .pinning import Pin, PinTrouble
from .routes import Router
from .scheduler import Crew, Scheduler
from .worker import this_thread

T = TypeVar("T")

CLOSED = "this runtime is closed. Make the call before aclose(), or start a new Runtime."
_FORKED = (
    "this runtime belongs to the parent process, and its threads did not survive the fork. "
    "Start a new Runtime in the child."
)

_open_pools: set[Pool] = set()


class Pool:
    def __init__(
        self,
        initializer: Callable[[], object] | None,
        native_threads: int | None,
        max_pending: int | None,
    ) -> None:
        self.initializer = initializer
        self.native_threads = native_threads
        self.trouble = PinTrouble()
        self.closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.forked = False
        self.control = Control()
        self.scheduler = Scheduler(max_pending, lambda: self.control.post(self._shut_down))
        self.outboxes: dict[asyncio.AbstractEventLoop, Outbox] = {}
        # Told when closing starts, so that work waiting on a timer need not sit it out.
        self.on_closing: set[Callable[[], None]] = set()
        self._offset: WakeOffset | None = None
        self._holds_limit = False
        _open_pools.add(self)

    def outbox_for(self, loop: asyncio.AbstractEventLoop) -> Outbox:
        """On the loop's thread. A worker that calls in has a new loop, and is caught here."""
        outbox = self.outboxes.get(loop)
        if outbox is None:
            self.refuse_own_worker()
            if self.scheduler.refusal is not None:
                raise RuntimeClosed(self.scheduler.refusal)
            for other in [other for other in list(self.outboxes) if other.is_closed()]:
                if (stale := self.outboxes.pop(other, None)) is not None:
                    stale.close(loop)
            outbox = self.outboxes[loop] = Outbox(loop, self.control.post)
        return outbox

    def refuse_own_worker(self) -> None:
        desk = this_thread.desk
        # Between calls, a worker may run an executor's done-callbacks, which are free to submit.
        if (
            isinstance(desk, Lane)
            and desk.pool is self
            and (desk.current or not desk.ready.is_set())
        ):
            raise RuntimeError(
                f"{desk.name} is one of this runtime's own workers, and waiting for the pool from "
                "inside it could deadlock. Call the function directly, or submit from the loop."
            )

    def on_control(self, chore: Callable[[], T]) -> concurrent.futures.Future[T]:
        """Run ``chore`` on the control thread, which stays until it has."""

        def held() -> T:
            try:
                if self.scheduler.aborted:
                    raise RuntimeClosed(CLOSED)
                return chore()
            finally:
                self.scheduler.let_go()

        self.refuse_own_worker()
        self.scheduler.hold()
        return self.control.call(held)

    # On the control thread

    def configure(self, layout: Layout) -> None:
        """Switch to ``layout``. If a new worker cannot start, nothing changes."""
        scheduler = self.scheduler
        if self.native_threads is not None:
            if self._holds_limit:
                LIMITS.look_again()
            else:
                LIMITS.hold(self.native_threads)
                self._holds_limit = True
        self._offset = self._offset or WakeOffset(next(iter(layout.staff.values())))
        with scheduler.lock:
            scheduler.lanes = tuple(filter(_may_still_run, scheduler.lanes))

        homes = layout.homes()
        main = self._staff(scheduler.main, homes, layout.unpinned)
        low = self._staff(scheduler.low, homes, layout.unpinned)
        router = Router(scheduler, layout, main, low, self._offset.value)
        self._start([lane for lane in main.values() if lane.thread is None])
        with scheduler.lock:
            scheduler.install(router)
        for lane in (*main.values(), *low.values()):
            lane.rehome(homes[lane.cpu], layout.unpinned)

    def _staff(
        self, crew: Crew, homes: dict[int, Place], unpinned: frozenset[int]
    ) -> dict[int, Lane]:
        """A lane for each worker in ``homes``: the one in service, or a new one."""
        known = [lane for lane in self.scheduler.lanes if lane.crew is crew]
        serving = {lane.cpu: lane for lane in known if not lane.retired}
        taken = {lane.bit for lane in known}
        free_bits = (1 << i for i in itertools.count() if 1 << i not in taken)
        return {
            cpu: serving.get(cpu)
            or Lane(self, crew, next(free_bits), cpu, Pin(home, unpinned, self.trouble))
            for cpu, home in homes.items()
        }

    def _start(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            lane.spawn()
        for lane in lanes:
            lane.ready.wait()
        error = next((lane.start_error for lane in lanes if lane.start_error), None)
        if error is not None:
            for lane in lanes:
                lane.dismiss()
            _join(lanes)
            raise error

    def _shut_down(self) -> None:
        try:
            with self.scheduler.lock:
                self.scheduler.retire(self.scheduler.lanes)
            _join(list(self.scheduler.lanes))
            if self._holds_limit and self.native_threads is not None:
                LIMITS.release(self.native_threads)
            if self._offset is not None:
                self._offset.close()
            self.initializer = None
        finally:
            _open_pools.discard(self)
            self.control.end()
            self.closed.set_result(None)

    # From any thread

    def close(self, *, abort: bool = False) -> None:
        """Refuse new work. `closed` resolves once the accepted work and the threads have ended."""
        self.scheduler.close(CLOSED, abort=abort)
        for callback in list(self.on_closing):
            callback()

    def abort(self, spare: Callable[[Job], bool] = lambda job: False) -> None:
        """Close, and fail the accepted jobs after their running chunks."""
        self.close(abort=True)
        for job in self.scheduler.live_jobs():
            if not spare(job):
                job.stop(RuntimeClosed("the runtime was closed before this call could finish."))

    def close_outboxes(self, running: asyncio.AbstractEventLoop | None) -> None:
        for loop in list(self.outboxes):
            if (outbox := self.outboxes.pop(loop, None)) is not None:
                outbox.close(running)

    def close_unattended(self) -> None:
        """The runtime was collected unclosed. A finalizer may not take the lock, so delegate."""
        if not self.forked:
            self.closed.add_done_callback(lambda _: self.close_outboxes(None))
            self.control.post(self.close)


def _may_still_run(lane: Lane) -> bool:
    return not lane.retired or lane.slot is not None or bool(lane.thread and lane.thread.is_alive())


def _join(lanes: list[Lane]) -> None:
    for lane in lanes:
        if lane.thread is not None:
            lane.thread.join()


@atexit.register
def _close_at_exit() -> None:
    """Daemon threads that die in native code can crash the exit, so let running calls return."""
    pools = list(_open_pools)
    for pool in pools:
        pool.abort(spare=lambda job: job.outlives_loop)
    for pool in pools:
        pool.control.thread.join()


def _disown_after_fork() -> None:
    for pool in _open_pools:
        pool.forked = True
        pool.scheduler.lock = threading.Lock()
        pool.scheduler.refusal, pool.scheduler.aborted = _FORKED, True
        if pool._offset is not None:
            pool._offset.close()
        for lane in pool.scheduler.lanes:
            if lane.companion is not None:
                lane.companion.disown()
    _open_pools.clear()
    this_thread.desk = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)

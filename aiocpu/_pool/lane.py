"""One worker thread: it parks on a private lock, and runs the slots that it is handed.

The bell is released exactly once for each time the lane leaves the idle set by another thread's
doing: with ``slot`` set to hand it work, or with ``slot`` None to dismiss it. A lane may be handed
work before it has parked, or before its thread exists.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from sys import modules
from time import perf_counter
from typing import TYPE_CHECKING, Any

from .._native.limits import LIMITS
from .._placement.layout import Place
from .._system import lower_priority
from .control import start_thread
from .job import Job, Slot, awaitable_error
from .pinning import Pin
from .worker import CancelHooks, Desk, Worker, this_thread

if TYPE_CHECKING:
    from .companion import Companion
    from .pool import Pool
    from .scheduler import Crew


class Lane(Desk):
    def __init__(self, pool: Pool, crew: Crew, bit: int, cpu: int, pin: Pin) -> None:
        super().__init__()
        self.pool = pool
        self._scheduler = pool.scheduler
        self._caps_native = pool.native_threads is not None
        self.crew = crew
        self.bit = bit
        self.cpu = cpu
        self.pin = pin
        self.is_low = crew is pool.scheduler.low
        self.name = f"aiocpu-{cpu}-low" if self.is_low else f"aiocpu-{cpu}"
        self.thread: threading.Thread | None = None
        self.ready = threading.Event()
        self.start_error: BaseException | None = None
        self._bell = threading.Lock()
        self._bell.acquire()
        self._native_stamp = -1
        # Written under the scheduler's lock.
        self.slot: Slot | None = None
        self.retired = False
        self.wake: Callable[[], None] = self._summon if self.is_low else self._bell.release
        # Written by the lane's own thread.
        self.current: Slot | None = None
        self.hooks: CancelHooks | None = None
        self.companion: Companion | None = None
        self.began: float | None = None  # of the present run of chunks; `release` books and ends it
        self.busy_seconds = 0.0
        self.chunks = 0
        self.items = 0

    def _summon(self) -> None:
        self.wake = self._bell.release
        self._bell.release()
        self.pool.control.post(self.spawn)

    def dismiss(self) -> None:
        self._bell.release()

    def spawn(self) -> None:
        """On the control thread, whose wide mask and normal priority the new thread inherits."""
        try:
            self.thread = start_thread(self._main, self.name)
        except RuntimeError as error:
            self._give_up(error)

    def _main(self) -> None:
        this_thread.desk = self
        try:
            if self.pool.initializer is not None:
                self.pool.initializer()
        except BaseException as error:
            self._give_up(awaitable_error(error, self.pool.initializer))
            return
        self.pin.thread_id = threading.get_native_id()
        self.pin.move(self.pin.home)
        if self.is_low:
            lower_priority()
        self.ready.set()
        try:
            self._serve()
        finally:
            with self.pin.lock:
                self.pin.thread_id = None
            self.workspace.clear()
            if self.companion is not None:
                self.companion.close()

    def _give_up(self, error: BaseException) -> None:
        """The thread could not start. A low lane fails the job that woke it, and can try again."""
        slot = self.slot
        if slot is None:
            self.start_error = error
            self.ready.set()
            return
        self._bell.acquire()
        slot.job.fail(error, self)
        now = perf_counter()
        with self._scheduler.lock:
            self.wake = self._summon
            ended = slot.settle(now)
            self._scheduler.release(self, now, None)
        if ended is not None:
            ended.deliver()

    def _serve(self) -> None:
        while self._bell.acquire() and self.slot is not None:
            self._work()
            if self.pin.place is None:
                self.pin.move(self.pin.home)

    def _work(self) -> None:
        """Run chunks until the lane is idle. Its references to jobs end with this frame."""
        scheduler, pin, caps_native = self._scheduler, self.pin, self._caps_native
        lock = scheduler.lock
        slot: Any = self.slot
        self.began = now = perf_counter()
        while True:  # Python 3.11 does not specialise a loop that has a condition.
            route = slot.route
            if route.places[self] is not pin.place:
                pin.move(route.places[self])
            if caps_native and len(modules) + LIMITS.epoch != self._native_stamp:
                self._native_stamp = LIMITS.apply_here()
            self.current = slot
            items = slot.execute(self)
            self.current = None
            if self.hooks is not None:
                self.drop_hooks()
            began, now = now, perf_counter()
            self.chunks += 1
            self.items += items
            if scheduler.recorders:
                for recorder in scheduler.recorders:
                    recorder.add(self, slot, began, now, items)
            lock.acquire()  # Here and in `submit_call`, `with` would cost twice as much.
            try:
                ended = slot.settle(now)
                slot = scheduler.next_for(self, route, now)
            finally:
                lock.release()
            if ended is not None:
                ended.deliver()
                ended = None
            if slot is None:
                return

    def rehome(self, home: Place, unpinned: frozenset[int]) -> None:
        """On the control thread. A busy lane moves itself, when its chunk ends."""
        pin = self.pin
        with pin.lock:
            # Invalidate before looking: a lane that gets work after the look then waits in `move`.
            pin.home, pin.unpinned, pin.place = home, unpinned, None
            if self.slot is None:
                pin.move(home)

    # For the function that is running

    def worker(self) -> Worker | None:
        slot = self.current
        if slot is None:
            return None
        cpu = slot.route.places[self].cpu
        return Worker._at(self, slot.job, slot.index, slot.count, cpu, self.pin.holds)

    @contextlib.contextmanager
    def lift_pin(self) -> Iterator[None]:
        slot = self.current
        if slot is None:  # The initializer is not pinned yet.
            yield
            return
        before = self.pin.place or slot.route.places[self]
        self.pin.move(Place(before.cpu, self.pin.unpinned, False))
        try:
            yield
        finally:
            self.pin.move(before)

    def is_cancelled(self, job: Job | None) -> bool:
        cancelled = job is not None and job.is_cancelled()
        if job is not None and cancelled:
            job.was_noticed = True
        return cancelled

    def on_cancel(self, job: Job | None, callback: Callable[[], object]) -> None:
        slot = self.current
        if slot is None or slot.job is not job:
            raise RuntimeError(
                "on_cancel() was called on the Worker of a call that has ended. "
                "Call current_worker() again in each call."
            )
        slot.separate_calls()
        hooks = self.hooks = self.hooks or CancelHooks(job)
        hooks.add(callback)
        if job.is_cancelled():  # Checked after adding; `stop` sets the flag before it looks.
            hooks.fire()

    def drop_hooks(self) -> None:
        if self.hooks is not None:
            self.hooks.clear()
            self.hooks = None

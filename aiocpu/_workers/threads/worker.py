"""One worker thread: it holds a permit, runs the slots that the permit is given, and else sleeps.

It looks at its permit before every sleep, and its bell remembers every ring. So a ring may come
early, late or twice, even before the thread exists.
"""

from __future__ import annotations

import functools
import queue
from collections.abc import Callable
from sys import modules
from weakref import ref

from ..._clock import perf_counter
from ..._placement.layout import Place
from ..._reporting import awaitable_error, log
from ..._sched import Call, Permit, Slot, mark_context
from ..._system.promise import Promise
from ..control import start_thread
from ..cores.pinning import Pin
from ..functions.current import this_thread
from .local import Shared
from .placed import PlacedThread


class WorkerThread(PlacedThread):
    def __init__(self, shared: Shared, permit: Permit, pin: Pin) -> None:
        super().__init__(shared, permit, pin, f"aiocpu-{permit.cpu}")
        self._starts_on_first_use = self.is_low
        self.started = Promise[None]()  # A main thread then `is_ready`, or this has its error.
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sleep: Callable[[], None] = self._bell.get
        self._finish_chunk: Callable[[Permit, int], None] = shared.scheduler.finish_chunk
        self._last_slot: Callable[[], Slot | None] = lambda: None  # a weak reference
        permit.wake = functools.partial(shared.control.post, self.spawn_or_ring)
        permit.on_cancel = self.on_job_cancelled

    # Starting

    def spawn(self) -> None:
        """On the control thread, whose wide mask and normal priority the new thread inherits."""
        self.thread = start_thread(self._main, self.name)
        self.permit.wake = functools.partial(self._bell.put, None)

    def spawn_or_ring(self) -> None:
        """On the control thread: wake a thread that starts on first use, starting it if need be.

        A stream brings its own thread, so a permit that is given to one starts none.
        """
        while self.thread is None and (slot := self.permit.slot) is not None:
            if slot.has_own_thread:
                slot.pass_permit(self.permit)
                return
            try:
                self.spawn()
            except Exception as error:  # It is a MemoryError as often as a RuntimeError.
                self._do_without_thread(error)
        self._ring()

    def _do_without_thread(self, error: Exception) -> None:
        self.fail(self.permit.slot.job, error)
        self._finish_chunk(self.permit, 0)

    def dismiss(self) -> None:
        """End a thread whose permit was never installed."""
        self.permit.retired = True
        self._ring()

    def _main(self) -> None:
        this_thread.worker = self
        try:
            if not self._starts_on_first_use:
                self._initialize()
        except BaseException as error:
            self.started.settle(error=awaitable_error(error, self.shared.initializer))
            return
        self.started.settle()
        self._serve_and_leave()

    def _has_served_to_the_end(self) -> bool:
        """A function's errors are caught in `_serve`. But a debugger that quits, or a watchdog that
        raises an exception in this thread, can hit any line of ours. If the thread died of that,
        its permit would stay busy for good, and closing would wait for it."""
        try:
            self._serve()
        except BaseException as error:
            self._drop_chunk()
            self.shared.scheduler.recover(self.permit, self._last_slot())
            log("%s was interrupted outside a function, and goes on", self.name, error=error)
            return False
        return True

    # Serving

    def _serve(self) -> None:
        permit, grant, observers = self.permit, self.grant, self.shared.observers
        sleep, finish_chunk, spills = self._sleep, self._finish_chunk, self.shared.scheduler.spills
        while True:
            slot = permit.slot
            if slot is None:
                if self.prepared_for is None or grant.keeps_demand:
                    self._rest()
                if not permit.retired:
                    sleep()
                # It may have been given a last slot, and then been retired, since we read `slot`.
                elif permit.slot is None:
                    return
                continue
            if slot.has_own_thread:  # A stream has the permit, and will wake us to give it back.
                self._rest()
                slot.pass_permit(permit)
                del slot
                self._bell.get()
                continue
            self._last_slot = ref(slot)
            if permit.is_scout:
                self.shared.scheduler.follow_up(permit)
            began = perf_counter() if observers else 0.0
            try:
                self.current = slot
                if (
                    slot.route is not self.prepared_for
                    or len(modules) != self._module_count
                    or permit.has_moved
                ):
                    self._prepare(slot)
                items = self._run_for_relief(slot) if spills else slot.runner.run(slot, self)
            except BaseException as error:
                self.fail(slot.job, error)
                items, self.has_afterwork = int(self.current is not None), True
            self.current = None
            if self.has_afterwork or observers or (grant.keeps_demand and not slot.route.line):
                self._do_afterwork(began, items)
            del slot
            finish_chunk(permit, items)

    def _run_for_relief(self, slot: Slot) -> int:
        """Run the chunk, and note what the rule for extra threads needs to know of it."""
        if isinstance(slot, Call):
            mark_context(slot)
        began = perf_counter()
        try:
            return slot.runner.run(slot, self)
        finally:
            self.permit.run_seconds += perf_counter() - began

    def _rest(self) -> None:
        super()._rest()
        if self.pin.place is None:
            self.pin.move(self.pin.home)

    def _do_afterwork(self, began: float, items: int) -> None:
        if self.hooks is not None:
            self.drop_hooks()
        self._end_grant(began, items)
        job = self.permit.slot.job
        if job.sink.runs_callbacks:
            delivery_began = perf_counter()
            job.sink.deliver(job.receipt)
            self.permit.run_seconds += perf_counter() - delivery_began

    # From any thread

    def _ring(self) -> None:
        self._bell.put(None)

    def occupant(self) -> PlacedThread:
        """The thread that uses its permit now: this one, or a stream's."""
        slot = self.permit.slot
        other = slot.thread if slot is not None and slot.has_own_thread else None
        return other if other is not None and other.permit is self.permit else self

    def rehome(self, home: Place, unpinned: frozenset[int]) -> None:
        """On the control thread. A busy worker moves itself, when its chunk ends."""
        pin = self.pin
        with pin.lock:
            # The worker may be given a chunk just after we have seen it idle. It then finds that it
            # must prepare, and its own `move` waits for this lock, and so comes after ours.
            pin.home, pin.unpinned, pin.place = home, unpinned, None
            self.prepared_for = None
            if self.permit.slot is None:
                pin.move(home)

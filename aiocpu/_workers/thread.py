"""One worker thread: it holds a permit, runs the slots that the permit is given, and else sleeps.

It looks at its permit before every sleep, and its bell remembers every ring. So a ring may come
early, late or twice, even before the thread exists.
"""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable
from sys import modules

from .._clock import perf_counter
from .._placement.layout import Place
from .._reporting import awaitable_error
from .._sched import Permit
from .control import start_thread
from .local import Shared
from .pinning import Pin
from .placed import PlacedThread
from .strays import SWEEPER
from .worker import this_thread

_VERDICT_SECONDS = 0.001  # Asking the OS about a thread takes as long as a small call.


class WorkerThread(PlacedThread):
    def __init__(self, shared: Shared, permit: Permit, pin: Pin) -> None:
        super().__init__(shared, permit, pin, f"aiocpu-{permit.cpu}")
        self._starts_on_first_use = self.is_low
        self.started = threading.Event()  # A main thread then `is_ready`, or has a `start_error`.
        self.start_error: BaseException | None = None
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sleep: Callable[[], None] = self._bell.get
        self._finish_chunk: Callable[[Permit, int], None] = shared.scheduler.finish_chunk
        self._verdict = 0.0, False  # of `_is_blocked`, after its time
        permit.wake = functools.partial(shared.control.post, self.spawn_or_ring)
        permit.on_cancel, permit.is_blocked = self.on_job_cancelled, self._is_blocked
        permit.cpu_seconds = lambda: self.occupant().cpu_seconds()

    # Starting

    def spawn(self) -> None:
        """On the control thread, whose wide mask and normal priority the new thread inherits."""
        self.thread = start_thread(self._main, self.name)
        self.permit.wake = functools.partial(self._bell.put, None)

    def spawn_or_ring(self) -> None:
        """On the control thread, for one that starts on first use."""
        while self.thread is None and (slot := self.permit.slot) is not None:
            if slot.has_own_thread:
                slot.pass_permit(self.permit)
                return
            try:
                self.spawn()
            except RuntimeError as error:
                self.fail(slot.job, error)
                self._finish_chunk(self.permit, 0)
        self._ring()

    def dismiss(self) -> None:
        """End a thread whose permit was never installed."""
        self.permit.retired = True
        self._ring()

    def _main(self) -> None:
        this_thread.host = self
        try:
            if not self._starts_on_first_use:
                self._initialize()
        except BaseException as error:
            self.start_error = awaitable_error(error, self.shared.initializer)
            return
        finally:
            self.started.set()
        SWEEPER.owners.add(self)
        try:
            self._serve()
        finally:
            self._leave()

    # Serving

    def _serve(self) -> None:
        permit, grant, observers = self.permit, self.grant, self.shared.observers
        sleep, finish_chunk = self._sleep, self._finish_chunk
        while True:
            slot = permit.slot
            if slot is None:
                if self.prepared_for is None or grant.keeps_claim:
                    self._rest()
                if not permit.retired:
                    sleep()
                elif permit.slot is None:  # Look again: once it is retired, no slot can follow.
                    return
                continue
            if slot.has_own_thread:
                self._rest()
                slot.pass_permit(permit)
                del slot
                self._bell.get()
                continue
            began = self.announce_begin() if observers else 0.0
            try:
                self.current = slot  # Set, then look; `alert` does the reverse.
                if slot.route is not self.prepared_for or len(modules) != self._module_count:
                    self._prepare(slot)
                items = slot.runner.run(slot, self)
            except BaseException as error:
                self.fail(slot.job, error)
                items, self.has_afterwork = int(self.current is not None), True
            self.current = None
            if self.has_afterwork or observers:
                self._do_afterwork(began, items)
            del slot
            finish_chunk(permit, items)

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
            job.sink.deliver(job.receipt)

    # From any thread

    def _ring(self) -> None:
        self._bell.put(None)

    def occupant(self) -> PlacedThread:
        """The thread that uses its permit now: this one, or a stream's."""
        slot = self.permit.slot
        borrower = slot.host if slot is not None and slot.has_own_thread else None
        return borrower if borrower is not None and borrower.permit is self.permit else self

    def rehome(self, home: Place, unpinned: frozenset[int]) -> None:
        """On the control thread. A busy worker moves itself, when its chunk ends."""
        pin = self.pin
        with pin.lock:
            # Invalidate, then look: a worker that gets work after the look then waits in `move`.
            pin.home, pin.unpinned, pin.place = home, unpinned, None
            self.prepared_for = None
            if self.permit.slot is None:
                pin.move(home)

    def _is_blocked(self) -> bool:
        """One that waits for the GIL may pass for blocked. Its cores are then shared too soon."""
        occupant, (looked_at, is_blocked) = self.occupant(), self._verdict
        if (now := perf_counter()) - looked_at > _VERDICT_SECONDS:
            is_blocked = not occupant.is_running()
            self._verdict = now, is_blocked
        if is_blocked:
            occupant.give_up_extra_cores()
        return is_blocked

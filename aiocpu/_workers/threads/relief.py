"""A thread for a relief permit. It starts with its first chunk, and leaves when long idle."""

from __future__ import annotations

import functools
import itertools
import queue
from collections.abc import Callable

from ..._clock import perf_counter
from ..._sched import IDLE_SECONDS, Permit, ReliefPermit
from ..._system.locking import call_locked
from ..cores.pinning import Pin
from ..functions.current import this_thread
from .local import Shared
from .worker import WorkerThread

_numbers = itertools.count(1)


class ReliefThread(WorkerThread):
    permit: ReliefPermit

    def __init__(
        self, shared: Shared, permit: Permit, pin: Pin, on_end: Callable[[Permit], object]
    ) -> None:
        """``on_end`` is called on the control thread, also if the thread never starts."""
        super().__init__(shared, permit, pin)
        self.name = f"aiocpu-relief-{next(_numbers)}{'-low' if self.is_low else ''}"
        self._starts_on_first_use = True
        self._finish_chunk = shared.scheduler.finish_guest_chunk
        self._sleep = self._sleep_or_leave
        self._load_errors: list[BaseException] = []
        self._on_end = functools.partial(on_end, permit)

    def spawn(self) -> None:
        super().spawn()
        self.permit.wake = self._wake

    def _wake(self) -> None:
        if self.permit.wakes_here:
            call_locked(self.pin.lock, self._steer)
        self._bell.put(None)

    def _steer(self) -> None:
        """Hold the thread to one CPU, just until it has woken and takes its chunk's own mask.

        It clears `has_moved`, and then moves under the lock that we hold. So if the flag is still
        set, its move is yet to come, and will undo ours.
        """
        permit, slot = self.permit, self.permit.slot
        if permit.has_moved and slot is not None and not slot.has_own_thread:
            self.pin.steer(permit.cpu, slot.route.places.get(permit.core))

    def spawn_or_ring(self) -> None:
        super().spawn_or_ring()
        if self.thread is None:  # Its permit was for a stream, which brings its own thread.
            self.shared.scheduler.dismiss(self.permit)
            if self.permit.retired and self.permit.slot is None:
                self._on_end()

    def _do_without_thread(self, error: Exception) -> None:
        """The cores' own workers will get to its chunk in time, so that need not fail."""
        self.shared.note_lack_of_threads(error)
        self.shared.scheduler.give_back(self.permit)

    def _main(self) -> None:
        try:
            if self.shared.initializer is not None:
                self._load()
            super()._main()
        finally:
            self.shared.control.post(self._on_end)

    def _load(self) -> None:
        this_thread.worker = self
        self.shared.scheduler.begin_loading(self.permit)
        try:
            super()._initialize()
        except BaseException as error:
            self._load_errors.append(error)
        self.shared.scheduler.end_loading(self.permit)

    def _initialize(self) -> None:
        """Before a chunk. If loading has failed, that chunk fails, and the next one tries again."""
        if self._load_errors:
            raise self._load_errors.pop()
        super()._initialize()

    def _sleep_or_leave(self) -> None:
        try:
            self._bell.get(timeout=max(0.0, self.permit.took_at + IDLE_SECONDS - perf_counter()))
        except queue.Empty:
            # A serial stage may be keeping its state in this thread's companion, and would lose it.
            if any(each.residents for each in self.launched):
                self.permit.took_at = perf_counter()
            else:
                self.shared.scheduler.dismiss(self.permit)

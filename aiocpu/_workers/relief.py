"""The threads of `spill_after`, and the reviews that decide how many there are."""

from __future__ import annotations

import functools
import itertools
import queue
from collections.abc import Callable

from .._clock import perf_counter
from .._sched import IDLE_SECONDS, REVIEW_SECONDS, Permit, Slot
from .loads import LoadMeter
from .local import Shared
from .pinning import Pin
from .placed import PlacedThread
from .thread import WorkerThread

_numbers = itertools.count(1)


class ReliefThread(WorkerThread):
    def __init__(
        self, shared: Shared, permit: Permit, pin: Pin, on_end: Callable[[Permit], object]
    ) -> None:
        super().__init__(shared, permit, pin)
        self.name = f"aiocpu-relief-{next(_numbers)}{'-low' if self.is_low else ''}"
        self._starts_on_first_use = True
        self._finish_chunk = shared.scheduler.finish_guest_chunk
        self._sleep = self._sleep_or_leave
        self._on_end = functools.partial(on_end, permit)

    def spawn_or_ring(self) -> None:
        """Raise RuntimeError if the thread cannot start."""
        if self.thread is None:
            self.spawn()
        self._bell.put(None)

    def _main(self) -> None:
        try:
            super()._main()
        finally:
            self.shared.control.post(self._on_end)

    def _sleep_or_leave(self) -> None:
        try:
            self._bell.get(timeout=max(0.0, self.permit.took_at + IDLE_SECONDS - perf_counter()))
        except queue.Empty:
            if any(each.residents for each in self.launched):  # Their state would end with it.
                self.permit.took_at = perf_counter()
            else:
                self.shared.scheduler.dismiss(self.permit)

    def _prepare(self, slot: Slot) -> None:
        super()._prepare(slot)
        self.prepared_for = None  # Its next chunk may be on another core.


class Reviews:
    """On the control thread."""

    def __init__(self, shared: Shared, workers: Callable[[], list[PlacedThread]]) -> None:
        self._shared, self._workers = shared, workers
        self._meter = LoadMeter()
        self._due: float | None = None

    def start(self) -> None:
        if self._due is None or self._due > perf_counter() + REVIEW_SECONDS:
            self._meter.start(self._workers(), perf_counter())
            self._plan(self._shared.scheduler.review(None))

    def _review(self) -> None:
        now, due, self._due = perf_counter(), self._due, None
        layout = self._shared.scheduler.router.layout
        cpus = min(len(layout.usable), layout.at_once)
        loads = None
        try:
            loads = self._meter.measure(self._workers(), cpus, now, now - (due or now))
        finally:
            self._plan(self._shared.scheduler.review(loads))

    def _plan(self, delay: float | None) -> None:
        if delay is not None:
            self._due = perf_counter() + delay
            self._shared.control.set_alarm(delay, self._review)

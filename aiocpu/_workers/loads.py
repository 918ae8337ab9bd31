"""How much of its core each busy worker uses. Only the control thread calls this.

A thread's CPU clock stands still while it is blocked. But it also does while the thread waits for
a core, or for the GIL, and more threads would only make either worse. So both count as full use.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from time import process_time
from typing import NamedTuple

from .._sched import BLOCKED_LOAD, REVIEW_SECONDS, Permit
from .._system import HAS_THREAD_CLOCKS, has_children
from .thread import WorkerThread

_SHORTEST_WINDOW = 0.7 * REVIEW_SECONDS
_FULL_LOAD = 0.75
_SHORTEST_SLEEP = 200e-6  # Less than this for each chunk is only the hand-over between threads.
_PARENT_LOAD = 2 * BLOCKED_LOAD  # Its child may be computing, and take much memory.


def gil_was_wanted(lateness: float) -> bool:
    """Whether a thread that woke so late had to ask for the GIL, which comes after an interval."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    return has_gil and lateness >= 0.9 * sys.getswitchinterval()


class _Reading(NamedTuple):
    cpu_seconds: float
    busy_seconds: float
    chunks: int
    load: float | None = None


class LoadMeter:
    def __init__(self) -> None:
        self._readings: dict[Permit, _Reading] = {}
        self._read_at = self._process_seconds = 0.0

    def start(self, workers: Iterable[WorkerThread], now: float) -> None:
        self._readings = {worker.permit: _read(worker.permit, now) for worker in workers}
        self._read_at, self._process_seconds = now, process_time()

    def measure(
        self, workers: list[WorkerThread], now: float, lateness: float
    ) -> dict[Permit, float] | None:
        """The loads since the last measure or start, or None if that is too short a time."""
        window, before, used = now - self._read_at, self._readings, self._process_seconds
        if window < _SHORTEST_WINDOW:
            return None
        self.start(workers, now)
        busy = [worker for worker in workers if worker.permit.slot is not None]
        if not HAS_THREAD_CLOCKS:
            share = (self._process_seconds - used) / window / max(len(busy), 1)
            return {worker.permit: min(share, 1.0) for worker in busy}
        loads, is_contended = {}, gil_was_wanted(lateness)
        for worker in busy:
            permit, reading = worker.permit, self._readings[worker.permit]
            load = loads[permit] = _load(worker, before.get(permit), reading, is_contended)
            self._readings[permit] = reading._replace(load=load)
            if load < BLOCKED_LOAD:
                worker.give_up_extra_cores()
        return loads


def _read(permit: Permit, now: float) -> _Reading:
    busy = permit.busy_seconds + (0.0 if permit.slot is None else now - permit.busy_since)
    return _Reading(permit.cpu_seconds(), busy, sum(tally.chunks for tally in permit.tallies))


def _load(worker: WorkerThread, old: _Reading | None, new: _Reading, is_contended: bool) -> float:
    old = old or _Reading(0.0, 0.0, 0)
    used, busy = new.cpu_seconds - old.cpu_seconds, new.busy_seconds - old.busy_seconds
    chunks, thread_id = new.chunks - old.chunks, worker.pin.thread_id
    if not used and old.load is not None and old.load <= _PARENT_LOAD:
        return old.load  # It has not stirred since.
    if thread_id is None or busy - used < _SHORTEST_SLEEP * max(chunks, 1):
        return 1.0
    share = max(used, 0.0) / busy
    # One that ends its chunks with next to no CPU time has not been fighting for the GIL.
    may_want_gil = is_contended and used and not (chunks and share < BLOCKED_LOAD)
    if share > _FULL_LOAD or may_want_gil or worker.is_running():
        return 1.0
    return max(share, _PARENT_LOAD) if has_children(thread_id) else share

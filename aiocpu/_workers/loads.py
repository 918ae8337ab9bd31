"""How much of its core each busy worker uses. Only the control thread calls this.

A thread's CPU clock stands still while it is blocked. But it also does while the thread waits for
a core, or for the GIL, and more threads would only make either worse. So both count as use.
"""

from __future__ import annotations

import operator
import sys
import threading
from typing import NamedTuple

from .._clock import process_time
from .._sched import BLOCKED_LOAD, REVIEW_SECONDS, Permit
from .._system import CLOCK_STEP, HAS_THREAD_CLOCKS, has_children, seconds_preempted
from .placed import PlacedThread

_SHORTEST_WINDOW = max(0.7 * REVIEW_SECONDS, 2 * CLOCK_STEP)
_FULL_LOAD = 0.8
_SHORTEST_SLEEP = 250e-6  # Less than this for each chunk is only the hand-over between threads.
_PARENT_LOAD = 2 * BLOCKED_LOAD  # Its child may be computing, and take much memory.


def gil_was_wanted(lateness: float, intervals: float = 0.9) -> bool:
    """Whether a thread that woke so late had to ask for the GIL, which comes after an interval."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    return has_gil and lateness - CLOCK_STEP >= intervals * sys.getswitchinterval()


class _Counters(NamedTuple):
    cpu_seconds: float = 0.0
    busy_seconds: float = 0.0
    chunks: int = 0


_AT_BIRTH = _Counters()


class LoadMeter:
    def __init__(self) -> None:
        self._counters: dict[Permit, _Counters] = {}
        self._users: dict[Permit, str] = {}  # whose clock each was read from
        self._read_at = self._process_seconds = 0.0
        self._loads: dict[Permit, float] = {}
        self._preempted: dict[int, float] = {}  # by thread, if it was read at the last measure

    def start(self, workers: list[PlacedThread], now: float) -> None:
        self._read(workers, now)
        self._loads, self._preempted = {}, {}

    def _read(self, workers: list[PlacedThread], now: float) -> None:
        self._read_at, self._process_seconds, self._counters = now, process_time(), {}
        self._users = {w.permit: w.name for w in workers if w.thread is not None}
        for permit in self._users:
            busy = permit.busy_seconds + (0.0 if permit.slot is None else now - permit.busy_since)
            chunks = permit.tallies[0].chunks + permit.tallies[1].chunks
            self._counters[permit] = _Counters(permit.cpu_seconds(), busy, chunks)

    def measure(
        self, workers: list[PlacedThread], cpus: int, now: float, lateness: float
    ) -> dict[Permit, float] | None:
        """The loads since the last measure or start, or None if that is too short a time."""
        window, before, process_seconds = now - self._read_at, self._counters, self._process_seconds
        if window < _SHORTEST_WINDOW:
            return None
        users = self._users
        self._read(workers, now)
        process_load = (self._process_seconds - process_seconds) / window
        gains = {
            permit: _Counters(*map(operator.sub, counters, before.get(permit, _AT_BIRTH)))
            for permit, counters in self._counters.items()
        }
        # A stream's thread may move on to another permit meanwhile.
        busy = [(w, p) for w in workers if (p := w.permit).slot is not None and p in gains]
        if not HAS_THREAD_CLOCKS:
            # A companion's time is not in the process's clock, so it is taken to be computing.
            share = min(process_load / max(len(busy), 1), 1.0)
            return {
                permit: 1.0 if worker.waits_for_companion() else share for worker, permit in busy
            }
        # Chunks that come this fast are bound by the GIL. Neither case is worth a look in /proc.
        is_flooded = sum(gain.chunks for gain in gains.values()) * _SHORTEST_SLEEP > window
        is_saturated = process_load > _FULL_LOAD * cpus
        known, preempted, self._loads, self._preempted = self._loads, self._preempted, {}, {}
        # Waiting for a core makes this thread late too, and says nothing of the GIL.
        is_contended = not (is_flooded or is_saturated) and gil_was_wanted(
            lateness - (self._wait_for_core(threading.get_native_id(), preempted) or 0.0)
        )
        for worker, permit in busy:
            gain, load = gains[permit], known.get(permit, 1.0)
            if users.get(permit, worker.name) != worker.name:  # Two clocks do not compare.
                load = 1.0 if is_saturated or is_contended or worker.is_running() else 0.0
            elif gain.cpu_seconds or load not in (0, _PARENT_LOAD):  # Else it is still asleep.
                is_full = gain.cpu_seconds and (is_flooded or (is_saturated and _computes(gain)))
                load = 1.0 if is_full else self._load(worker, gain, preempted, is_contended)
            self._loads[permit] = load
            if load < BLOCKED_LOAD:
                worker.give_up_extra_cores()
        return self._loads

    def _load(
        self, worker: PlacedThread, gain: _Counters, preempted: dict[int, float], is_contended: bool
    ) -> float:
        (used, busy, chunks), thread_id = gain, worker.pin.thread_id
        if thread_id is None or busy - used < _SHORTEST_SLEEP * max(chunks, 1):
            return 1.0
        share = max(used, 0.0) / busy
        if _computes(gain) or not chunks:
            waited = self._wait_for_core(thread_id, preempted)
            share += (waited or 0.0) / busy
            if share > _FULL_LOAD or (is_contended and used):
                return 1.0
            if (waited is None or not chunks) and worker.is_running():
                return 1.0
        return max(share, _PARENT_LOAD) if has_children(thread_id) else share

    def _wait_for_core(self, thread_id: int, before: dict[int, float]) -> float | None:
        total = self._preempted[thread_id] = seconds_preempted(thread_id)
        return total - before[thread_id] if thread_id in before else None


def _computes(gain: _Counters) -> bool:
    return gain.cpu_seconds >= BLOCKED_LOAD * gain.busy_seconds

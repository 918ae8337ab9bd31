"""Measure for how much of its time each running chunk is awake: on a core, or waiting for one.

Calls that take turns at a lock each wake too often to be found asleep. And their CPU time alone is
the same as that of calls which share too few cores. But the kernel also counts how long a thread
has waited for a core, which tells the two apart. Only the control thread uses this.
"""

from __future__ import annotations

from typing import NamedTuple

from ..._sched import Permit
from ..._system import CLOCK_STEP, cpu_seconds, is_running, seconds_preempted
from ..threads.placed import PlacedThread

_SHORTEST_SECONDS = 0.0015  # of a chunk's, or a permit's, time that says anything
_BRIEF_SECONDS = 0.0005  # Chunks that are shorter on average mostly wait for the GIL.


class _Clocks(NamedTuple):
    thread_id: int
    used: float
    preempted: float
    busy: float  # its permit's
    chunks: int


class Waking:
    def __init__(self) -> None:
        self._clocks: dict[Permit, _Clocks] = {}
        self._shares: dict[Permit, float] = {}
        self._can_tell = False  # whether this system has been seen to count those waits

    def read(
        self, busy: dict[Permit, PlacedThread], now: float, *, is_gil_wanted: bool
    ) -> dict[Permit, float]:
        """Threads that wait for the GIL sleep too, but more cores would not help them."""
        former, self._shares = self._shares, {}
        if CLOCK_STEP:  # Clocks that move in ticks say nothing about so short a time.
            return {}
        if len(busy) < 2 or is_gil_wanted or not any(map(_is_auto, busy)):
            return {}
        for permit, thread in busy.items():
            if (thread_id := thread.native_id) is not None and not thread.waits_for_companion():
                share = self._share_of(permit, thread_id, now, former.get(permit))
                self._shares[permit] = 1.0 if share is None else share
        self._clocks = {key: each for key, each in self._clocks.items() if not key.retired}
        return self._shares if self._can_tell else {}

    def _share_of(
        self, permit: Permit, thread_id: int, now: float, former: float | None
    ) -> float | None:
        before = self._clocks.get(permit) or _Clocks(thread_id, 0.0, 0.0, 0.0, 0)
        busy = permit.busy_seconds + now - permit.busy_since
        chunks = permit.tallies[0].chunks + permit.tallies[1].chunks
        if (seconds := busy - before.busy) < _SHORTEST_SECONDS:
            return former
        used = cpu_seconds(thread_id, is_process=False)
        if used == before.used and former == 0:  # So each blocked call costs one clock reading.
            self._clocks[permit] = before._replace(busy=busy)
            return 0.0
        preempted = seconds_preempted(thread_id)
        self._clocks[permit] = _Clocks(thread_id, used, preempted, busy, chunks)
        self._can_tell |= preempted > 0
        # A stream brings its own thread, so the last reading may be another's.
        if before.thread_id != thread_id or seconds < _BRIEF_SECONDS * (chunks - before.chunks):
            return None
        awake = used - before.used + preempted - before.preempted
        # A wait for a core is only counted once it has ended.
        return 1.0 if not awake and is_running(thread_id) else min(1.0, awake / seconds)


def _is_auto(permit: Permit) -> bool:
    return (slot := permit.slot) is not None and slot.route.is_auto

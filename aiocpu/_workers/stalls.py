"""Keep a stream, which pauses in the middle of its function, from deadlocking with other work.

It may hold a lock across a `yield`, for which the chunks on its cores wait. Or its step may wait
for a library's thread, that for the reader, and the reader for a core.

Where threads have no clocks, one is taken to sleep if the whole process does. A server may never be
that quiet, so there a chunk is also taken to sleep once it has lasted a second. If that is wrong, a
core is shared for a while; the opposite mistake would be a hang.
"""

from __future__ import annotations

from .._clock import perf_counter, process_time
from .._sched import BLOCKED_LOAD, Permit, Route, Scheduler
from .._system import HAS_THREAD_CLOCKS
from .control import Control

LOOK_SECONDS = 0.025
_LONGEST_SECONDS = 1.0
_POLLING_LOAD = 0.2
_UNSEEN_SECONDS = 1.0


def _cpu_seconds(permit: Permit) -> float:
    return permit.cpu_seconds() if HAS_THREAD_CLOCKS else process_time()


def _may_sleep_unseen(began: float) -> bool:
    return not HAS_THREAD_CLOCKS and perf_counter() - began > _UNSEEN_SECONDS


class Stalls:
    """Whether a stream waits for cores on which nothing happens. Only its own thread calls this."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._began: dict[Permit, float] = {}  # each chunk that was in its way at the last look
        self._cpu_seconds = self._looked_at = 0.0
        self._was_stalled = False

    def next_look(self, last_wait: float | None) -> float:
        """Looks grow rarer, since a thousand streams may be waiting."""
        if last_wait is None and self._was_stalled:
            return 0.0
        return max(min(2 * (last_wait or 0.0), _LONGEST_SECONDS), LOOK_SECONDS)

    def is_stalled(self, route: Route) -> bool:
        """Whether the same chunks are in its way as at the last look, and have slept since."""
        busy = [p for p in self._scheduler.busy_permits() if p.bit and p.lane is route.lane]
        near = [p for p in busy if any(each.bit & route.bits for each in (p, *p.helpers))]
        began = {permit: permit.chunk_began() for permit in near or busy}  # Else it is the quota.
        cpu_seconds, now = sum(map(_cpu_seconds, began)), perf_counter()
        # A step that it has just run without a core counts in the process's clock.
        has_slept = (self._was_stalled and not HAS_THREAD_CLOCKS) or (
            cpu_seconds - self._cpu_seconds < BLOCKED_LOAD * (now - self._looked_at)
        )
        self._was_stalled = bool(
            began
            and began == self._began
            and (has_slept or all(map(_may_sleep_unseen, began.values())))
            and (not HAS_THREAD_CLOCKS or all(permit.is_blocked() for permit in began))
        )
        self._began, self._cpu_seconds, self._looked_at = began, cpu_seconds, now
        return self._was_stalled


class Sleepers:
    """Takes the core from a step that sleeps while other work waits. It looks while any runs."""

    def __init__(self, scheduler: Scheduler, control: Control) -> None:
        self._scheduler, self._control = scheduler, control
        self._seen: dict[tuple[Permit, float], float] = {}  # CPU seconds, by turn
        self.is_watching = False

    def watch(self) -> None:
        """A stream takes its turn, and then tests `is_watching`; `_look` does the reverse."""
        self.is_watching = True
        self._control.post(lambda: self._control.set_alarm(LOOK_SECONDS, self._look))

    def _look(self) -> None:
        self.is_watching = False
        before, self._seen = self._seen, {}
        for permit in self._scheduler.busy_permits():
            slot = permit.slot
            if slot is None or not slot.has_own_thread or (host := slot.host) is None:
                continue
            self.is_watching = True
            self._control.set_alarm(LOOK_SECONDS, self._look)
            if not self._scheduler.has_waiting_work(permit.lane):
                continue
            turn = permit, host.began
            used = self._seen[turn] = _cpu_seconds(permit)
            # One that waits for the GIL stirs too, so only for another reason does a poll count.
            stirs = slot.has_waiting_threads() or not HAS_THREAD_CLOCKS
            if _may_sleep_unseen(turn[1]) or (
                turn in before
                and used - before[turn] <= stirs * _POLLING_LOAD * LOOK_SECONDS
                and not (HAS_THREAD_CLOCKS and host.is_running())
            ):
                host.end_turn_for(slot, turn[1])

"""Whether a stream waits for cores on which nothing is happening.

It may hold a lock across a `yield`, and the chunks on those cores may be waiting for that lock.
Only the stream's own thread calls this.
"""

from __future__ import annotations

from time import perf_counter

from .._sched import BLOCKED_LOAD, Permit, Route
from .._system import HAS_THREAD_CLOCKS

FIRST_LOOK_SECONDS = 0.025
_LONGEST_SECONDS = 1.0


class Stalls:
    def __init__(self) -> None:
        self._began: dict[Permit, float] = {}  # each chunk that was in its way at the last look
        self._cpu_seconds = self._looked_at = 0.0
        self._was_stalled = False

    def next_look(self, last_wait: float | None) -> float:
        """Looks grow rarer, since a thousand streams may be waiting."""
        if last_wait is None and self._was_stalled:
            return 0.0
        return max(min(2 * (last_wait or 0.0), _LONGEST_SECONDS), FIRST_LOOK_SECONDS)

    def is_stalled(self, route: Route) -> bool:
        """Whether the same chunks are in its way as at the last look, and have slept since.

        Where threads have no clocks, a long chunk passes for one that sleeps.
        """
        router = route.router
        permits = router.low if route.lane.name == "low" else router.main
        busy = [permit for permit in permits.values() if permit.slot is not None]
        near = [p for p in busy if any(each.bit & route.bits for each in (p, *p.helpers))]
        began = {permit: permit.chunk_began() for permit in near or busy}  # Else it is the quota.
        cpu_seconds, now = sum(permit.cpu_seconds() for permit in began), perf_counter()
        self._was_stalled = bool(
            began
            and began == self._began
            and cpu_seconds - self._cpu_seconds < BLOCKED_LOAD * (now - self._looked_at)
            and (not HAS_THREAD_CLOCKS or all(permit.is_blocked() for permit in began))
        )
        self._began, self._cpu_seconds, self._looked_at = began, cpu_seconds, now
        return self._was_stalled

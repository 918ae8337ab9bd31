"""What the monitor tells the scheduler, and when it is to look again.

The monitor (`_workers/monitor/`) asks the kernel about the running chunks. The scheduler never
does: it goes by the last *look*. So the pace of the looks is a trade. They must come soon while
work waits, and yet a process whose calls are all blocked should use no CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from .permits import Permit, Sleep

SOON_SECONDS = 0.01  # while work waits that a look could help
_FIRST_SECONDS = 0.001  # When work begins to wait there is a look at once, and another after this.
_KEEN_SECONDS = 0.02  # while chunks come and go on a runtime that acts on brief sleeps
_CALM_SECONDS = 0.1  # the same, if only a deadlock matters
_LONGEST_SECONDS = 0.25


class Look(NamedTuple):
    begun: Container[Permit]  # whose holders are inside their chunks, and not just on the way
    asleep: Mapping[Permit, Sleep]
    has_idle_cores: bool  # whether one more computing thread would find a core
    is_idle: bool  # whether the process as a whole does next to nothing
    is_gil_wanted: bool
    # For how much of its time each chunk was on a core, or waited for one; if that is known.
    awake_shares: Mapping[Permit, float] = {}


class Pace:
    """Under the lock. Each gap between looks is twice the last, up to a bound.

    The bound is short while chunks come and go, and long once a look has found nothing new. A
    runtime is *keen* if a brief sleep matters to it: if it has `spill_after`, or an open stream.
    """

    def __init__(self, look_at_once: Callable[[], object]) -> None:
        self.is_hurried = False  # whether the monitor knows that work waits
        self._look_at_once = look_at_once
        self._has_waited = False  # since the last look
        self._seconds = SOON_SECONDS
        self._progress: object = None

    def hurry(self) -> None:
        """Work has begun to wait."""
        self._has_waited = True
        if not self.is_hurried:
            self._look_at_once()
            self._seconds, self.is_hurried = _FIRST_SECONDS / 2, True

    def after_look(
        self, permits: tuple[Permit, ...], *, is_keen: bool, is_waiting: bool
    ) -> tuple[float | None, bool]:
        """Return the seconds until the next look, and whether the monitor must be roused.

        It must if that is so far off that the next operation is to bring it forward. None
        means that nothing runs, so no look is due until something does.
        """
        busy = [permit for permit in permits if permit.slot is not None]
        asleep = sum(permit.sleep is not None for permit in busy)
        # A fingerprint of the state: the sum grows whenever any chunk begins.
        progress = sum(permit.chunk_began() for permit in permits), len(busy), asleep
        has_changed, self._progress = progress != self._progress, progress
        # In a flood of tiny calls the line is often empty just as we look. If that ended the hurry,
        # the next call to wait would ask for a look at once, thousands of times a second.
        self.is_hurried = is_keen and (is_waiting or self._has_waited)
        self._has_waited = False
        usual = SOON_SECONDS if self.is_hurried else _KEEN_SECONDS if is_keen else _CALM_SECONDS
        seconds = min(2 * self._seconds, usual if has_changed else _LONGEST_SECONDS)
        self._seconds = seconds if is_waiting else max(seconds, SOON_SECONDS)
        if not (busy or has_changed):
            self.is_hurried = False
            return None, True
        return self._seconds, self._seconds > usual

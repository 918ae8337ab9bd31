"""The right to run on a core. Which thread uses it is not the scheduler's concern."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .queues import Level


class Lane:
    """The permits of one OS priority, one per core, and the two levels that they serve."""

    __slots__ = ("busy", "first", "idle", "limit", "name", "overtakes", "second")

    def __init__(self, name: str, first: Level, second: Level) -> None:
        self.name = name
        self.first = first
        self.second = second
        first.rival, second.rival = second, first
        self.idle = 0  # one bit per permit
        self.busy = 0
        self.limit = sys.maxsize  # on `busy`, from the quota
        self.overtakes = 0  # how often `first` has passed `second` over


class Permit:
    """Its holder runs `slot` while there is one, and leaves when it is retired and has none."""

    __slots__ = (
        *("bit", "busy_seconds", "busy_since", "chunks", "cpu", "items", "lane", "on_cancel"),
        *("retired", "slot", "wake"),
    )

    # The holder sets these. They are called without the lock, and may be called needlessly.
    wake: Callable[[], object]  # `slot` or `retired` has been set
    on_cancel: Callable[[Any], object]  # this job, of which it runs a chunk, has been cancelled

    def __init__(self, lane: Lane, bit: int, cpu: int) -> None:
        self.lane = lane
        self.bit = bit
        self.cpu = cpu
        self.slot: Any = None
        self.retired = False
        self.busy_since = 0.0  # of the present run of chunks, which `busy_seconds` lacks
        self.busy_seconds = 0.0
        self.chunks = 0
        self.items = 0

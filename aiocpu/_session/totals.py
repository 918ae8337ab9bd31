"""Counts that outlast a batcher's close and a runtime's restart, for systems that scrape them."""

from __future__ import annotations

import threading
from collections import Counter
from typing import TYPE_CHECKING

from .._system.locking import call_locked

if TYPE_CHECKING:
    from .._workers.observing.stats import BatcherStats, Stats
    from .._workers.pool import Pool

Counts = Counter[tuple[str, str]]  # by what is counted, and by priority or batcher

_MAX_COUNTS = 3000  # Functions can be made with endless names.


def counts_in(stats: Stats) -> Counts:
    counts = Counts({("rejected", name): queue.rejected for name, queue in stats.queues.items()})
    for batcher in stats.batchers:
        counts.update(_counts_of(batcher, batcher.name))
    return counts


def _counts_of(batcher: BatcherStats, name: str) -> Counts:
    fields = ("rejected", "batches", "items", "wait_seconds")
    return Counts({(f"batcher_{field}", name): getattr(batcher, field) for field in fields})


class Totals:
    """Of what has ended. Each thing is added once `Runtime.stats` no longer shows it."""

    def __init__(self) -> None:
        self.counts = Counts()  # It is replaced whole, so reading needs no lock.
        self._lock = threading.RLock()

    def add_pool(self, pool: Pool) -> None:
        levels = pool.scheduler.census().levels
        self.add(Counts({("rejected", name): level.rejected for name, level in levels.items()}))

    def add_batcher(self, batcher: BatcherStats) -> None:
        has_room = len(self.counts) < _MAX_COUNTS or ("batcher_items", batcher.name) in self.counts
        self.add(_counts_of(batcher, batcher.name if has_room else "other"))

    def add(self, counts: Counts) -> None:
        def replace() -> None:
            counts.update(self.counts)
            self.counts = counts

        call_locked(self._lock, replace)

"""Counts that outlast the close of a batcher, an actor or a pool, for systems that scrape them."""

from __future__ import annotations

import threading
from collections import Counter
from typing import TYPE_CHECKING

from .._system.locking import call_locked

if TYPE_CHECKING:
    from .._workers.observing.stats import ActorStats, BatcherStats, Stats
    from .._workers.pool import Pool

Counts = Counter[tuple[str, str]]  # by what is counted, and by priority or name

_MAX_COUNTS = 3000  # Functions can be made with endless names.
_FIELDS = {
    "batcher": ("rejected", "batches", "items", "wait_seconds"),
    "actor": ("rejected", "calls", "starts", "wait_seconds"),
}


def counts_in(stats: Stats) -> Counts:
    counts = Counts({("rejected", name): queue.rejected for name, queue in stats.queues.items()})
    for batcher in stats.batchers:
        counts.update(_counts_of("batcher", batcher, batcher.name))
    for actor in stats.actors:
        counts.update(_counts_of("actor", actor, actor.name))
    return counts


def _counts_of(kind: str, stats: BatcherStats | ActorStats, name: str) -> Counts:
    return Counts({(f"{kind}_{field}", name): getattr(stats, field) for field in _FIELDS[kind]})


class Totals:
    """Of what has ended. Each thing is added once `Runtime.stats` no longer shows it."""

    def __init__(self) -> None:
        self.counts = Counts()  # It is replaced whole, so reading needs no lock.
        self._lock = threading.RLock()

    def add_pool(self, pool: Pool) -> None:
        levels = pool.scheduler.census().levels
        self.add(Counts({("rejected", name): level.rejected for name, level in levels.items()}))

    def add_closed(self, kind: str, stats: BatcherStats | ActorStats) -> None:
        has_room = len(self.counts) < _MAX_COUNTS or (f"{kind}_rejected", stats.name) in self.counts
        self.add(_counts_of(kind, stats, stats.name if has_room else "other"))

    def add(self, counts: Counts) -> None:
        def replace() -> None:
            counts.update(self.counts)
            self.counts = counts

        call_locked(self._lock, replace)

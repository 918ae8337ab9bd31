"""Snapshots of a pool's counters."""

from collections.abc import Mapping
from dataclasses import dataclass

from .._checks import name_of
from .._sched import Permit
from .pool import Pool


@dataclass(frozen=True, kw_only=True)
class WorkerStats:
    """One worker thread, since it started."""

    name: str
    cpu: int
    lane: str  # "main", or "low" for the thread that runs low-priority work
    pin: str  # "core", "cluster" or "none": how it is held now
    pinned: bool
    mask: tuple[int, ...]
    busy: bool
    busy_seconds: float  # wall time in chunks, the running one included
    chunks: int
    items: int
    native_threads: int = 0  # the cores granted to the chunk that it is running, if any
    held_by: str | None = None  # the worker whose wide call holds this one's core
    function: str | None = None  # the name of the one that it is running
    running_seconds: float = 0.0  # of the chunk that it is running
    relief: bool = False  # whether it is one of `spill_after`'s threads, which come and go


@dataclass(frozen=True, kw_only=True)
class QueueStats:
    """One priority, since the runtime started."""

    depth: int  # jobs waiting for a worker now
    chunks: int  # chunks started
    wait_seconds: float  # their total time in the queue; divide by `chunks` for the mean
    max_wait_seconds: float
    rejected: int = 0  # jobs, and batchers' items, that raised Overloaded


@dataclass(frozen=True, kw_only=True)
class BatcherStats:
    """One batcher, since it was entered."""

    name: str  # of its function
    pending: int  # items waiting now
    rejected: int  # items that raised Overloaded
    batches: int  # that have run
    items: int  # in those batches


@dataclass(frozen=True, kw_only=True)
class Stats:
    workers: tuple[WorkerStats, ...]
    queues: Mapping[str, QueueStats]  # by priority
    running: int  # chunks running now
    pending: int  # jobs of which nothing has started, and the items that wait in batchers
    rejected: int  # jobs, and batchers' items, that were refused with Overloaded
    batchers: tuple[BatcherStats, ...] = ()  # those that are open
    started_at: float = 0.0  # the `time.time()` from which the counters run
    streams: int = 0  # those that are open; what `max_streams` bounds


def snapshot(pool: Pool, batchers: list[tuple[BatcherStats, int]]) -> Stats:
    """Each batcher comes with its number of queued batches, whose items it counts itself."""
    census = pool.scheduler.census()
    threads = pool.workers
    holders = {held: threads[p].name for held, p in census.held_by.items() if p in threads}
    workers = tuple(
        WorkerStats(
            name=worker.name,
            cpu=permit.cpu,
            lane=permit.lane.name,
            pin=census.pin if pin.holds else "none",
            pinned=pin.holds,
            mask=tuple(sorted(pin.mask)),
            held_by=holders.get(permit),
            function=_function_on(permit) if counts.native_threads else None,
            relief=permit.is_relief,
            **counts._asdict(),
        )
        for permit, counts in census.permits.items()
        if (worker := threads.get(permit)) is not None
        if worker.is_ready or worker.occupant().is_ready or counts.chunks
        for pin in [worker.occupant().pin]
    )
    return Stats(
        workers=workers,
        queues={name: QueueStats(**counts._asdict()) for name, counts in census.levels.items()},
        running=census.running,
        pending=max(0, census.pending + sum(each.pending - queued for each, queued in batchers)),
        rejected=sum(counts.rejected for counts in census.levels.values()),
        batchers=tuple(each for each, _ in batchers),
        started_at=pool.started_at,
        streams=census.streams,
    )


def _function_on(permit: Permit) -> str | None:
    slot = permit.slot
    fn = None if slot is None else slot.job.fn
    return None if slot is None or slot.job.finished else name_of(fn)  # `fn` goes once it has.

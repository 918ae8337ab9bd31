"""Snapshots of a pool's counters."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..._checks import name_of
from ..._exports import export
from ..._sched import Mailbox, Permit
from ..pool import Pool


@export
@dataclass(frozen=True, kw_only=True)
class WorkerStats:
    """One worker thread's state, and its counters since it started."""

    name: str
    """The thread's name."""
    cpu: int
    """The id of its CPU."""
    lane: str
    """Its kind: "low" for a thread that runs low-priority work, else "main"."""
    pin: str
    """How it is pinned now: "core", "cluster" or "none"."""
    pinned: bool
    """Whether it is pinned now."""
    mask: tuple[int, ...]
    """The CPUs that it may run on."""
    busy: bool
    """Whether it has work now, or another worker's call holds its core."""
    busy_seconds: float
    """Its wall time in chunks, the running one included."""
    chunks: int
    """How many chunks it has run."""
    items: int
    """How many items those chunks had."""
    native_threads: int = 0
    """How many cores its running chunk has, or 0 if there is none."""
    held_by: str | None = None
    """The name of the worker whose call on several cores holds this one's core."""
    function: str | None = None
    """The name of the function that it is running."""
    running_seconds: float = 0.0
    """How long its running chunk has run, or 0 if there is none."""
    relief: bool = False
    """Whether it is one of the temporary threads of ``spill_after``."""


@export
@dataclass(frozen=True, kw_only=True)
class QueueStats:
    """One priority's queue, and its counters since the runtime started."""

    depth: int
    """Jobs waiting for a worker now."""
    chunks: int
    """Chunks started."""
    wait_seconds: float
    """Their total time in the queue. Divide by `chunks` for the mean."""
    max_wait_seconds: float
    """The longest time that one of them spent in the queue."""
    rejected: int = 0
    """Jobs, and items of batchers, that were refused with `Overloaded`."""


@export
@dataclass(frozen=True, kw_only=True)
class BatcherStats:
    """One batcher's counters, since it was entered."""

    name: str
    """Its ``name``, or else its function's."""
    pending: int
    """Items waiting now."""
    rejected: int
    """Items that were refused with `Overloaded`."""
    batches: int
    """Batches that have run."""
    items: int
    """Items in those batches."""
    wait_seconds: float = 0.0
    """Those items' total time from their call to their batch's start. Divide by `items`."""
    max_wait_seconds: float = 0.0
    """The longest time that one of them waited."""


@export
@dataclass(frozen=True, kw_only=True)
class ActorStats:
    """One actor's state, and its counters since it was entered."""

    name: str
    """Its ``name``, or else its factory's."""
    copies: int
    """How many objects it may have."""
    live: int
    """How many it has now. One that has timed out or crashed is made again by a call."""
    busy: int
    """Copies that a call or a stream is using now."""
    pending: int
    """Calls and streams that have not started."""
    starts: int
    """How often an object has been made."""
    calls: int
    """Calls and streams that have started."""
    rejected: int
    """Those that were refused with `Overloaded`."""
    wait_seconds: float
    """The started ones' total wait for a copy and a core. Divide by `calls` for the mean."""
    max_wait_seconds: float
    """The longest time that one of them waited."""


def stats_of(mailbox: Mailbox) -> ActorStats:
    copies = mailbox.copies
    return ActorStats(
        name=mailbox.name,
        copies=len(copies),
        live=sum(copy.is_made for copy in copies),
        busy=sum((job := copy.job) is not None and job.has_started for copy in copies),
        pending=mailbox.count_waiting(),
        starts=sum(copy.starts for copy in copies),
        calls=sum(copy.tally.chunks for copy in copies),
        rejected=mailbox.rejected,
        wait_seconds=sum(copy.tally.waited for copy in copies),
        max_wait_seconds=max(copy.tally.longest_wait for copy in copies),
    )


@export
@dataclass(frozen=True, kw_only=True)
class Stats:
    """From `Runtime.stats`: a snapshot of a runtime. Later releases may add fields."""

    workers: tuple[WorkerStats, ...]
    """Each worker. Low-priority ones appear on first use, and relief threads come and go."""
    queues: Mapping[str, QueueStats]
    """The queues, by priority: "high", "normal" and "low"."""
    running: int
    """Chunks running now."""
    pending: int
    """Jobs of which nothing has started, and items that wait in batchers."""
    rejected: int
    """Jobs, and items of batchers, that were refused with `Overloaded`."""
    batchers: tuple[BatcherStats, ...] = ()
    """Each open batcher."""
    started_at: float = 0.0
    """The ``time.time()`` from which the counters run."""
    streams: int = 0
    """Open streams, and pipeline stages' threads: the number that ``max_streams`` limits."""
    actors: tuple[ActorStats, ...] = ()
    """Each open actor."""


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
        actors=tuple(map(stats_of, census.mailboxes)),
    )


def _function_on(permit: Permit) -> str | None:
    slot = permit.slot
    fn = None if slot is None else slot.job.fn
    return None if slot is None or slot.job.finished else name_of(fn)  # `fn` goes once it has.

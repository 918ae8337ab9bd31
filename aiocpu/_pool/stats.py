"""Snapshots of a pool's counters."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from time import perf_counter

from .job import Call, Job, Slot
from .lane import Lane
from .scheduler import Level, Scheduler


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


@dataclass(frozen=True, kw_only=True)
class QueueStats:
    """One priority, since the runtime started."""

    depth: int  # jobs waiting for a worker now
    chunks: int  # chunks started
    wait_seconds: float  # their total time in the queue; divide by `chunks` for the mean
    max_wait_seconds: float


@dataclass(frozen=True, kw_only=True)
class Stats:
    workers: tuple[WorkerStats, ...]
    queues: Mapping[str, QueueStats]  # by priority
    running: int  # chunks running now
    pending: int  # jobs of which nothing has started; what `max_pending` bounds
    rejected: int  # calls refused with Overloaded


def snapshot(scheduler: Scheduler) -> Stats:
    with scheduler.lock:
        router = scheduler.router
        lanes = [*router.main_lanes.values(), *router.low_lanes.values()]
        started = (lane for lane in lanes if lane.ready.is_set())
        return Stats(
            workers=tuple(_of_lane(lane, router.layout.pin) for lane in started),
            queues={priority: _of_level(level) for priority, level in scheduler.levels.items()},
            running=scheduler.main.busy + scheduler.low.busy,
            pending=sum(
                job.is_pending or isinstance(job, Call) for job in _live(scheduler.queued())
            ),
            rejected=scheduler.rejected,
        )


def _of_lane(lane: Lane, pin: str) -> WorkerStats:
    so_far = lane.busy_seconds
    if (began := lane.began) is not None:
        so_far += perf_counter() - began
    return WorkerStats(
        name=lane.name,
        cpu=lane.cpu,
        lane="low" if lane.is_low else "main",
        pin=pin if lane.pin.holds else "none",
        pinned=lane.pin.holds,
        mask=tuple(sorted(lane.pin.mask)),
        busy=lane.slot is not None,
        busy_seconds=so_far,
        chunks=lane.chunks,
        items=lane.items,
    )


def _live(slots: Iterable[Slot]) -> set[Job]:
    """Stopped jobs stay in the queues until a lane passes them over."""
    return {slot.job for slot in slots if not (slot.job.stopped or slot.job.finished)}


def _of_level(level: Level) -> QueueStats:
    return QueueStats(
        depth=len(_live(slot for queue in level.queues.values() for slot in queue)),
        chunks=level.turns,
        wait_seconds=level.total_wait,
        max_wait_seconds=level.longest_wait,
    )

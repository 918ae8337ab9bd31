"""The scheduler's counts at one moment. Taking them changes nothing, so it is safe on re-entry."""

from typing import NamedTuple

from .dispatch import Dispatcher
from .job import Admission
from .permits import Permit
from .queues import Level


class PermitCounts(NamedTuple):
    busy: bool
    busy_seconds: float
    chunks: int
    items: int


class LevelCounts(NamedTuple):
    depth: int
    chunks: int
    wait_seconds: float
    max_wait_seconds: float


class Census:
    def __init__(self, dispatcher: Dispatcher, rejected: int) -> None:
        now, router = dispatcher.clock(), dispatcher.router
        self.pin = router.layout.pin
        self.permits = {
            p: _of_permit(p, now) for p in (*router.main.values(), *router.low.values())
        }
        self.levels = {priority: _of_level(level) for priority, level in dispatcher.levels.items()}
        self.running = sum(permit.slot is not None for permit in dispatcher.permits)
        self.pending = sum(map(_calls_in, dispatcher.levels.values())) + sum(
            job.admission is Admission.BOUNDED and not (job.has_started or job.stopped)
            for job in list(dispatcher.splits)
        )
        self.rejected = rejected


def _of_permit(permit: Permit, now: float) -> PermitCounts:
    busy = permit.slot is not None
    seconds = permit.busy_seconds + (now - permit.busy_since if busy else 0.0)
    return PermitCounts(busy, seconds, permit.chunks, permit.items)


def _calls_in(level: Level) -> int:
    return sum(len(queue.calls) for queue in list(level.queues.values()))


def _of_level(level: Level) -> LevelCounts:
    splits = {slot.job for queue in list(level.queues.values()) for slot in queue.split_slots()}
    depth = _calls_in(level) + sum(not job.stopped for job in splits)
    return LevelCounts(depth, level.started, level.total_wait, level.longest_wait)

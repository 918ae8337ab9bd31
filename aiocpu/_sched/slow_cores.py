"""Keep a job's last pieces off a slow core, if faster ones would end them all sooner.

Pieces are taken to be alike, and a core's speed to be what the topology says. Nothing is timed.
This only reads, so workers call it without the lock too. Except `watch`.
"""

from __future__ import annotations

import math

from .parallel import ParallelJob, ParallelSlot
from .permits import Permit

# Pieces that wait for each other would wait for ever for one that is held back.
_STALL_SECONDS = 1.0
_BLOCKED_SHARE = 0.1  # A worker that computes for less of the time than this is waiting.


def is_quicker_to_leave(taken: int, count: int, run: int, faster: int, ratio: float) -> bool:
    """Whether ``faster`` cores, ``ratio`` times as fast, end the rest before this one ends a piece.

    All began together, and this one has ``run`` some. numba compiles this too.
    """
    begun = max(1, math.ceil(run * ratio))  # by each of them
    return count - max(taken, faster) <= faster * (math.floor((run + 1) * ratio) - begun)


def lead_over(slot: ParallelSlot, permit: Permit) -> tuple[int, float]:
    """How many faster cores the job has, and their mean speed over this permit's.

    One that is only late for a finished job counts, as it is about to be free.
    """
    job, ratios = slot.job, []
    for other, ratio in slot.route.faster.get(permit, ()):
        theirs = other.slot
        if theirs is not None and (theirs.job is job or other.is_late()):
            ratios.append(ratio)
    if not (ratios and job.spares_slow_cores):
        return 0, 1.0
    return len(ratios), sum(ratios) / len(ratios)


def should_rest(slot: ParallelSlot, permit: Permit) -> bool:
    if permit not in slot.route.faster or (pieces := slot.job.pieces()) is None:
        return False
    faster, ratio = lead_over(slot, permit)
    return faster > 0 and is_quicker_to_leave(*pieces, slot.pieces_run, faster, ratio)


def watch(job: ParallelJob, running: list[Permit], now: float) -> None:
    """On patrol. Give up sparing slow cores once the job neither advances nor computes."""
    if not job.route.faster or (pieces := job.pieces()) is None:
        return
    is_the_same = job.stall is not None and job.stall[0] == pieces[0]
    if job.stall is not None and is_the_same and now - job.stall[1] < _STALL_SECONDS:
        return
    used = sum(permit.cpu_seconds() for permit in running)
    if job.stall is not None and is_the_same:
        job.spares_slow_cores &= abs(used - job.stall[2]) > _BLOCKED_SHARE * _STALL_SECONDS
    job.stall = pieces[0], now, used

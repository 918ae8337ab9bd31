"""Keep a job's last pieces off a slow core, if faster ones would end them all sooner.

Pieces are taken to be alike, and a core's speed to be what the topology says. Nothing is timed.
All but `watch` only read, so workers call them without the lock too.
"""

from __future__ import annotations

import math

from ..parallel import ParallelJob, ParallelSlot
from ..permits import Permit

_STALL_SECONDS = 1.0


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
    """On patrol. Pieces may wait for each other, and so for the one that a slow core was spared."""
    if job.route.faster and running and all(p.has_slept(_STALL_SECONDS, now) for p in running):
        job.spares_slow_cores = False

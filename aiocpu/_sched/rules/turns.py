"""Whose turn it is between a lane's two levels, and what a waiting wide slot keeps meanwhile.

Everything here runs under the scheduler's lock.
"""

from typing import Any

from ..permits import Lane
from ..routes import Route
from . import slow_cores

# Normal work takes a turn from high work once it has been passed over this often and has waited
# this long. Low work needs no such rule: it has its own lane, and the OS shares time out.
PATIENCE_TURNS = 8
_PATIENCE_SECONDS = 0.02
# The same by urgency, where all three share one model: that of an actor or of a batcher. Low work
# then holds up fewer than one urgent turn in twenty, and so stays out of their p95.
PATIENCE = {1: (PATIENCE_TURNS, _PATIENCE_SECONDS), 2: (32, 0.5)}


def whose_turn(lane: Lane, bits: int, now: float) -> tuple[Any, bool]:
    """The next slot for one of these permits or None, and whether both levels wait for them."""
    first, second = lane.first, lane.second
    while True:
        high = first.next_for(bits) if first.queues else None
        normal = second.next_for(bits) if second.queues else None
        is_contested = high is not None and normal is not None
        slot = normal if high is None or (is_contested and _is_overdue(normal, now)) else high
        if slot is None or not slot.is_parallel:
            return slot, is_contested
        if slot.has_work():
            if not (slot.route.faster and slow_cores.should_rest(slot, slot.route.first_of(bits))):
                return slot, is_contested
            lane.short_handed[slot.job] = True
        slot.route.level.remove(slot, slot.route.bits)
        slot.go_dormant()


def count(route: Route, is_contested: bool) -> None:
    """Keep count of how often high work has passed normal work, as a slot starts.

    The count goes back to 0 when normal work has had its turn: not if this narrow slot has merely
    slipped past a wide one that is still waiting, or runs on other cores than those that wait.
    """
    lane = route.lane
    if not route.rank:
        lane.overtakes += is_contested
    elif lane.kept:
        pass  # The turn is still owed to the slot that keeps something.
    elif is_contested or all(bits & route.bits for bits in lane.second.queues):
        lane.overtakes = 0  # Else it may be owed to normal work on other cores.


def keep_for(slot: Any, bits: int, now: float) -> None:
    """A wide slot lacks permits. Keep the idle ones from work whose turn comes after its own."""
    route = slot.route
    bits &= route.bits
    room = min(route.width, bits.bit_count())  # Its busy permits bring their own, as they end.
    kept = route.lane.kept or [(0, 0), (0, 0)]
    for rank in (0, 1) if not route.rank or _is_overdue(slot, now) else (1,):
        kept[rank] = (kept[rank][0] | bits, kept[rank][1] + room)
    route.lane.kept = kept


def _is_overdue(normal: Any, now: float) -> bool:
    route = normal.route
    if route.lane.overtakes < PATIENCE_TURNS or now - normal.queued_at <= _PATIENCE_SECONDS:
        return False
    return route.width == 1 or _waits_only_for_high_work(route)


def _waits_only_for_high_work(route: Route) -> bool:
    """Whether a wide normal slot could start if the running high chunks ended.

    Only then is it worth keeping idle permits from high work for it. If long normal chunks are in
    its way too, high work would be held up until those ended.
    """
    lane = route.lane
    bits, room = lane.idle, lane.limit - lane.busy
    for permit in route.router.main.values():
        if (slot := permit.slot) is not None and not slot.route.rank:
            bits |= sum(held.bit for held in (permit, *permit.helpers) if not held.retired)
            room += 1 + len(permit.helpers)
    return route.fits(bits, room)

"""Which idle cores an "auto" chunk may use beside its own. It runs under the lock.

A loan takes nothing from anyone: the permits stay idle, and new work may be given them at once. It
is recorded so that two borrowers do not count on the same core, or on the same part of a quota.
"""

from .fork import ForkSlot
from .permits import Lane, Permit


def lend(permit: Permit, main: Lane, unused: int = 0) -> tuple[Permit, ...]:
    """``unused`` are the bits of busy permits on whose cores every other chunk is blocked."""
    slot, lane = permit.slot, permit.lane
    route = slot.route
    bits, room = lane.open_for(1)
    if (lane.forks or unused) and not (lane.first.queues or lane.second.queues):
        if lane.forks:
            unused |= sum(other.bit for other in route.permits if other.is_late())
        unused &= route.bits & ~permit.bit
        bits |= unused
        room += unused.bit_count()
    if not permit.bit:  # A guest's own core may be among those, and takes a part of the quota.
        bits &= ~permit.host.bit
        room -= 1
    lent = lane.lent() & (lane.idle | bits) if lane.loans else 0
    bits &= ~lent
    if lane is not main:  # A team is as slow as its slowest member, and low threads give way.
        quiet = main.idle & ~main.lent()
        twins = route.router.main
        bits &= sum(other.bit for other in route.permits if twins[other.cpu].bit & quiet)
    siblings = slot.job.running if slot.is_parallel else 1
    if type(slot) is ForkSlot:  # Others are still to be recruited.
        taken, count = slot.job.pieces() or (0, slot.count)
        siblings = max(siblings, min(slot.count, count - taken))
    count = min(route.plan.threads // siblings - 1, room - lent.bit_count())
    loan: tuple[Permit, ...] = route.some_of(bits, max(count, 0))
    if loan:
        lane.loans[permit] = loan
        is_alone = lane.busy == 1 and lane is main and permit.bit and not (lent or lane.kept)
        if is_alone and not slot.is_parallel:
            route.lone_loans[permit] = loan
    return loan

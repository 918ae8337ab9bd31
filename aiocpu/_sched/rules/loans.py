"""Which cores an "auto" chunk may use beside its own: idle ones, and those where all chunks sleep.

A loan takes nothing from anyone: the permits stay as they are, and new work may be given an idle
one at once. It is recorded only so that two borrowers do not count on the same core, or on the same
part of a quota.
"""

from ..fork import ForkSlot
from ..operations import Operations
from ..permits import Lane, Permit
from ..routes import Route


class Loans:
    def __init__(self, ops: Operations) -> None:
        self._guard, self._main, self._spills = ops.guard, ops.dispatcher.main, ops.relief.spills

    def borrow(self, permit: Permit) -> tuple[Permit, ...]:
        """On the permit's holder, as its chunk starts. Return whose cores it may use too."""
        route: Route = permit.slot.route
        lane = permit.lane
        if lane.busy == 1 and (loan := route.lone_loans.get(permit)) and not lane.loans:
            # The only running call gets what it got last time, without the lock. A second one may
            # be starting: it is counted in `busy` before it looks at the loans, and we record our
            # loan before we look at `busy` again. So at least one of us sees the other.
            lane.loans[permit] = loan
            is_current = route.router is lane.open_to
            if lane.busy == 1 and is_current and not permit.slot.is_parallel:
                return loan
            self.end(permit)
        has_sleepers = self._spills and lane.asleep and not route.line
        if not (lane.idle & route.bits or lane.forks or has_sleepers):
            return ()
        with self._guard.lock:
            return _lend(permit, self._main, _sleeping_cores(permit) if has_sleepers else 0)

    def end(self, permit: Permit) -> None:
        """From any thread, without the lock."""
        permit.lane.loans.pop(permit, None)


def _sleeping_cores(borrower: Permit) -> int:
    """The bits of the busy permits on whose cores no other chunk is awake."""
    bits = 0
    for permit in borrower.lane.asleep:
        if permit.is_surely_asleep():
            bits |= permit.bit
    for guest in borrower.lane.awake_relief:
        if guest is not borrower:
            bits &= ~guest.core.bit
    return bits


def _lend(permit: Permit, main: Lane, unused: int) -> tuple[Permit, ...]:
    """With the lock held. ``unused`` are the bits of permits that are busy, but not their cores."""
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
        bits &= ~permit.core.bit
        room -= 1
    lent = lane.lent() & (lane.idle | bits) if lane.loans else 0
    bits &= ~lent
    if lane is not main:
        # A low thread crawls on a core that main work uses, and its whole team would wait for it.
        quiet = main.idle & ~main.lent()
        twins = route.router.main
        bits &= sum(other.bit for other in route.permits if twins[other.cpu].bit & quiet)
    siblings = slot.job.running if slot.is_parallel else 1
    if type(slot) is ForkSlot:  # Leave cores for the job's slots that are still to be recruited.
        taken, count = slot.job.pieces() or (0, slot.count)
        siblings = max(siblings, min(slot.count, count - taken))
    count = min(route.plan.threads // siblings - 1, room - lent.bit_count())
    loan: tuple[Permit, ...] = route.some_of(bits, count) if count > 0 else ()
    if loan:
        lane.loans[permit] = loan
        is_alone = lane.busy == 1 and lane is main and permit.bit and not (lent or lane.kept)
        if is_alone and not slot.is_parallel:
            route.lone_loans[permit] = loan
    return loan

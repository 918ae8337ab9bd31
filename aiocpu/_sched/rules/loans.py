"""Which cores an "auto" chunk may use beside its own: idle ones, and those where all chunks sleep.

A loan takes nothing from anyone: the permits stay as they are, and new work may be given an idle
one at once. It is recorded only so that two borrowers do not count on the same core, or on the same
part of a quota.

Calls of a model behind a lock take turns, so that one is awake and the rest wait for it. Each is
given its cores before it has the lock, and by then the others' loans will have ended. So the cores
are divided among as many chunks as are awake at a time, whoever seems to have them now.
"""

import math

from ..fork import ForkSlot
from ..guard import Guard
from ..look import Look
from ..permits import NO_TEAM, Lane, Naps, Permit, Team
from ..routes import Route

# A chunk is also awake while it arrives, and while the lock is passed to it. So one at a time shows
# as somewhat more than one, and the more so the more there are.
_SLACK_EACH, _MOST_SLACK = 0.15, 0.7


def naps_in(lane: Lane, look: Look) -> Naps | None:
    """None if about all of its running chunks were awake."""
    shares = [share for permit, share in look.awake_shares.items() if permit.lane is lane]
    awake = math.ceil(sum(shares) - min(_SLACK_EACH * len(shares), _MOST_SLACK))
    if awake >= len(shares):
        return None
    stirring = sum(map(bool, shares))
    return Naps(len(shares), awake, sum(shares) / stirring if stirring else 1.0)


class Loans:
    def __init__(self, guard: Guard, main: Lane) -> None:
        self._guard, self._main = guard, main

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
        if lane.naps and (loan := _even_share(permit, self._main)):
            lane.loans[permit] = loan  # Others may count on these cores too, so it takes no lock.
            return loan
        if route.line or not (lane.idle & route.bits or lane.forks or lane.asleep):
            return ()
        with self._guard.lock:
            return _lend(permit, self._main, _sleeping_cores(permit) if lane.asleep else 0)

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


def _even_share(permit: Permit, main: Lane) -> Team:
    """Its share of the cores, among the chunks that are awake."""
    route: Route = permit.slot.route
    lane, naps = permit.lane, permit.lane.naps
    if naps is None or permit.slot.is_parallel or (lane is not main and main.busy):
        return NO_TEAM
    newcomers = max(0, lane.busy + len(lane.relief) - naps.running)
    count = route.plan.threads // max(1, naps.awake + int(newcomers * naps.share)) - 1
    return route.loan_for(permit, route.bits & ~permit.core.bit, count)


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
        coming = route.some_of(bits, siblings - slot.job.running)  # They would get these.
        bits, room = bits & ~coming.bits, room - len(coming)
    count = min(route.plan.threads // siblings - 1, room - lent.bit_count())
    loan: Team = route.loan_for(permit, bits & route.bits, count)
    if loan:
        lane.loans[permit] = loan
        is_alone = lane.busy == 1 and lane is main and permit.bit and not (lent or lane.kept)
        if is_alone and not slot.is_parallel:
            route.lone_loans[permit] = loan
    return loan

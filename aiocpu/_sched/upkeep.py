"""The dispatcher's rare work, all under the lock: patrolling, reconfiguring and repairing."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable

from .._placement.layout import Layout
from .dispatch import Dispatcher
from .guard import Effects
from .job import Job
from .look import Look
from .parallel import ParallelJob
from .permits import Lane, Permit, ReliefPermit
from .routes import Router
from .rules import loans, slow_cores
from .split import SplitSlot

_NO_LIMIT = 1 << 29  # CPython compares small ints faster.


# After a look


def publish(dispatcher: Dispatcher, look: Look) -> None:
    for permit in dispatcher.permits:
        permit.sleep = look.asleep.get(permit)
    for lane in dispatcher.lanes:
        lane.asleep = tuple(permit for permit in look.asleep if permit.bit and permit.lane is lane)
        lane.awake_relief = {permit for permit in lane.relief if not permit.is_surely_asleep()}
        lane.naps = loans.naps_in(lane, look)


# Patrolling


def fill_short_handed_jobs(dispatcher: Dispatcher, effects: Effects) -> None:
    now = dispatcher.clock()
    for job in [job for lane in dispatcher.lanes for job in lane.short_handed]:
        slow_cores.watch(job, dispatcher.permits_of(job), now)
        dispatcher.offer_dormant(job, now, effects, job.wakes_at_once)


def split_overdue_chunks(dispatcher: Dispatcher, effects: Effects) -> None:
    """Cut short the chunks whose items have turned out far slower than those before them.

    Such a chunk keeps the rest of its items from idle workers, and its worker from urgent jobs.
    """
    now = dispatcher.clock()
    for slot in [permit.slot for permit in dispatcher.permits]:
        if type(slot) is SplitSlot and slot.job.chunk_size is None and slot.is_overdue(now):
            # Cutting clears the items, whose finalizers must not run under the lock. This copy
            # keeps them alive until the effects are called.
            effects.append((slot.items or []).copy().clear)
            if slot.take_back():
                dispatcher.offer_dormant(slot.job, now, effects)
            if slot.book():
                effects.append(slot.job.delivery())


# Reconfiguring and repairing


def draft(dispatcher: Dispatcher, lane: Lane, layout: Layout) -> dict[int, Permit]:
    """A lane's permits for this layout, by CPU. A retired one keeps its bit until it is dropped."""
    known = [permit for permit in dispatcher.permits if permit.lane is lane and permit.bit]
    serving = {permit.cpu: permit for permit in known if not permit.retired}
    taken = {permit.bit for permit in known}
    free_bits = (1 << i for i in itertools.count() if 1 << i not in taken)
    return {cpu: serving.get(cpu) or Permit(lane, next(free_bits), cpu) for cpu in layout.homes()}


def install(dispatcher: Dispatcher, router: Router, effects: Effects) -> None:
    """Switch configuration. A running slot moves at its next boundary, the rest at once."""
    wanted = (*router.main.values(), *router.low.values())
    leaving = set(dispatcher.permits).difference(wanted, dispatcher.nested)
    retire(leaving, effects)
    drop(dispatcher, [permit for permit in leaving if permit.slot is None])
    dispatcher.permits = (*wanted, *(p for p in dispatcher.permits if p.retired or not p.bit))
    dispatcher.router = router
    for level in dispatcher.levels.values():
        queued = sorted(level.slots(), key=lambda slot: slot.queued_at)
        level.queues.clear()
        for slot in queued:
            slot.route = router.successor(slot.route)
            dispatcher.must_settle |= slot.route.width > 1
            if slot.is_parallel and slot.entry is not None:
                level.add_split(slot, slot.route.bits, slot.entry[0])
            else:
                level.add_call(slot, slot.route.bits)
    now = dispatcher.clock()
    # Running jobs may be able to use the new permits. With none idle for now, their slots join the
    # queues, so that the permits go by priority and not to whichever job is offered first.
    dispatcher.main.idle = dispatcher.low.idle = 0
    for job in dispatcher.splits:
        dispatcher.offer_dormant(job, now, effects)
    for lane in dispatcher.lanes:
        lane.allowance = None
        lane.limit = min(router.layout.at_once, _NO_LIMIT)
        _recount(dispatcher, lane)
        dispatcher.dispatch(lane, now, effects, None)


def retire(permits: Iterable[Permit], effects: Effects) -> None:
    for permit in permits:
        permit.retired = True
        permit.lane.idle &= ~permit.bit
        effects.append(permit.wake)
        if isinstance(permit, ReliefPermit):
            permit.level.idle_relief.pop(permit, None)


def drop(dispatcher: Dispatcher, permits: Collection[Permit]) -> None:
    """Forget permits that will have no further slot, but not what they have done."""
    leaving = set(dispatcher.permits).intersection(permits)
    dispatcher.permits = tuple(permit for permit in dispatcher.permits if permit not in leaving)
    dispatcher.nested = [permit for permit in dispatcher.nested if permit not in leaving]
    retire(permits, [])
    for permit in leaving:
        for total, tally in zip(permit.lane.former_tallies, permit.tallies, strict=True):
            total.add(tally)


def _recount(dispatcher: Dispatcher, lane: Lane) -> None:
    permits = [permit for permit in dispatcher.permits if permit.lane is lane and permit.bit]
    busy: set[Permit] = set()
    for permit in permits:
        if permit.slot is None:
            permit.helpers = ()
        else:
            busy.update((permit, *permit.helpers))
    lane.busy = len(busy)
    lane.idle = sum(p.bit for p in permits if p not in busy and not p.retired)
    lane.relief = set()
    lane.first.idle_relief, lane.second.idle_relief = {}, {}
    for permit in permits:
        permit.guests = 0
    for guest in dispatcher.permits:
        if isinstance(guest, ReliefPermit) and guest.lane is lane:
            if guest.slot is not None:
                lane.relief.add(guest)
                guest.core.guests += 1
            elif not guest.retired:
                guest.level.idle_relief[guest] = None
    lane.awake_relief = lane.relief.copy()


def repair(dispatcher: Dispatcher, casualties: list[Job], effects: Effects) -> None:
    """Work out again what follows from `permit.slot` and the queues' contents.

    Only the jobs of the torn operations, and one that was being started in their place, can
    have lost a slot or items. They fail. A fork job's slots hold nothing, so it is mended.
    """
    if dispatcher.in_hand is not None:
        casualties = [*casualties, dispatcher.in_hand]
    dispatcher.pending.drop_blanks()
    for lane in dispatcher.lanes:
        _recount(dispatcher, lane)
        lane.allowance = None
    for level in dispatcher.levels.values():
        level.repair()
    for permit in dispatcher.permits:
        # A new relief permit is woken even without a slot, so that it is found to be needless.
        if permit.slot is not None or permit.is_relief:
            effects.append(permit.wake)
    queued = {slot for level in dispatcher.levels.values() for slot in level.slots()}
    for fork in dispatcher.main.forks | dispatcher.low.forks:
        running = [permit.slot for permit in dispatcher.permits_of(fork)]
        fork.running = len(running)
        fork.dormant = [s for s in fork.slots if s not in queued and s not in running]
        for slot in fork.dormant:
            slot.entry = None
        if not fork.finished:
            fork.route.lane.short_handed[fork] = True
        elif not running:
            fork.route.lane.forks.discard(fork)
    for mailbox in dispatcher.mailboxes:
        mailbox.repair(dispatcher)
        dispatcher.unsettled[mailbox] = None
    for job in casualties:
        for slot in job.slots if isinstance(job, ParallelJob) else ():
            if slot not in queued:
                slot.entry = None
        if not (job.finished or job.stopped or job.error):
            job.error = RuntimeError("an exception interrupted the scheduling of this call.")
        job.stopped = True  # First, in case a worker is just taking it from the line.
        job.running = len(dispatcher.permits_of(job))
        dispatcher.cancel(job, effects)
    dispatcher.in_hand = None

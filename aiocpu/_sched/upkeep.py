"""The dispatcher's rare work, all under the lock: patrolling, reconfiguring and repairing."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from . import slow_cores
from .dispatch import Dispatcher
from .guard import Effects
from .job import Job
from .parallel import ParallelJob
from .permits import Lane, Permit
from .routes import Router
from .split import SplitSlot

_NO_LIMIT = 1 << 29  # CPython compares small ints faster.


class Upkeep(Dispatcher):
    # Patrolling

    def review_short_handed(self, effects: Effects) -> None:
        now = self.clock()
        for job in [job for lane in self.lanes for job in lane.short_handed]:
            slow_cores.watch(job, self.permits_of(job), now)
            self.offer_dormant(job, now, effects, job.wakes_at_once)

    def split_overdue_chunks(self, effects: Effects) -> None:
        """A slow chunk keeps its items from idle workers, and its worker from urgent jobs."""
        now = self.clock()
        for slot in [permit.slot for permit in self.permits]:
            if type(slot) is SplitSlot and slot.job.chunk_size is None and slot.is_overdue(now):
                effects.append((slot.items or []).copy().clear)  # They are freed after unlocking.
                if slot.take_back():
                    self.offer_dormant(slot.job, now, effects)
                if slot.book():
                    effects.append(slot.job.delivery())

    def live_jobs(self) -> list[Job]:
        slots = [permit.slot for permit in self.permits if permit.slot is not None]
        slots += [slot for level in self.levels.values() for slot in level.slots()]
        return list(dict.fromkeys([*self.splits, *self.streams, *(slot.job for slot in slots)]))

    # Reconfiguring and repairing

    def install(self, router: Router, effects: Effects) -> None:
        """Switch configuration. A running slot moves at its next boundary, the rest at once."""
        wanted = (*router.main.values(), *router.low.values())
        leaving = set(self.permits).difference(wanted, self.nested)
        self.retire(leaving, effects)
        self.drop([permit for permit in leaving if permit.slot is None])
        self.permits = (*wanted, *(p for p in self.permits if p.retired or not p.bit))
        self.router = router
        for level in self.levels.values():
            queued = sorted(level.slots(), key=lambda slot: slot.queued_at)
            level.queues.clear()
            for slot in queued:
                slot.route = router.successor(slot.route)
                self.has_wide_slots |= slot.route.width > 1
                if slot.is_parallel and slot.entry is not None:
                    level.add_split(slot, slot.route.bits, slot.entry[0])
                else:
                    level.add_call(slot, slot.route.bits)
        now = self.clock()
        self.main.idle = self.low.idle = 0  # Jobs that can widen queue first, so priorities apply.
        for job in self.splits:
            self.offer_dormant(job, now, effects)
        for lane in self.lanes:
            lane.allowance = None
            lane.limit = min(router.layout.at_once, _NO_LIMIT)
            self._recount(lane)
            self.dispatch(lane, now, effects, None)

    def retire(self, permits: Iterable[Permit], effects: Effects) -> None:
        for permit in permits:
            permit.retired = True
            permit.lane.idle &= ~permit.bit
            effects.append(permit.wake)

    def drop(self, permits: Collection[Permit]) -> None:
        """Forget permits that will have no further slot, but not what they have done."""
        leaving = set(self.permits).intersection(permits)
        self.permits = tuple(permit for permit in self.permits if permit not in leaving)
        self.nested = [permit for permit in self.nested if permit not in leaving]
        for permit in leaving:
            for total, tally in zip(permit.lane.former_tallies, permit.tallies, strict=True):
                total.add(tally)

    def _recount(self, lane: Lane) -> None:
        permits = [permit for permit in self.permits if permit.lane is lane and permit.bit]
        busy: set[Permit] = set()
        for permit in permits:
            if permit.slot is None:
                permit.helpers = ()
            else:
                busy.update((permit, *permit.helpers))
        lane.busy = len(busy)
        lane.idle = sum(p.bit for p in permits if p not in busy and not p.retired)

    def repair(self, casualties: list[Job], effects: Effects) -> None:
        """Work out again what follows from `permit.slot` and the queues' contents.

        Only the jobs of the torn operations, and one that was being started in their place, can
        have lost a slot or items. They fail. A fork job's slots hold nothing, so it is mended.
        """
        if self.in_hand is not None:
            casualties = [*casualties, self.in_hand]
        self.pending.drop_blanks()
        for lane in self.lanes:
            self._recount(lane)
            lane.allowance = None
        for level in self.levels.values():
            level.repair()
        effects += [permit.wake for permit in self.permits if permit.slot is not None]
        queued = {slot for level in self.levels.values() for slot in level.slots()}
        for fork in self.main.forks | self.low.forks:
            running = [permit.slot for permit in self.permits_of(fork)]
            fork.running = len(running)
            fork.dormant = [s for s in fork.slots if s not in queued and s not in running]
            for slot in fork.dormant:
                slot.entry = None
            if not fork.finished:
                fork.route.lane.short_handed[fork] = True
            elif not running:
                fork.route.lane.forks.discard(fork)
        for job in casualties:
            for slot in job.slots if isinstance(job, ParallelJob) else ():
                if slot not in queued:
                    slot.entry = None
            if not (job.finished or job.stopped or job.error):
                job.error = RuntimeError("an exception interrupted the scheduling of this call.")
            job.stopped = True  # First, in case a worker is just taking it from the line.
            job.running = len(self.permits_of(job))
            self.cancel(job, effects)
        self.in_hand = None

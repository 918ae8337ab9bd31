"""Match slots with idle permits. Everything here runs under the scheduler's lock.

Invariant, whenever the lock is free: no queue holds a slot that an idle permit may run, unless the
lane is at its quota, or the permit is kept for a wide slot that waits for more. So a new slot gets
its permits at once, or joins a queue. It follows that when no permit is busy, they are empty.

A wide slot takes all its permits in one step, so two cannot deadlock. What it keeps meanwhile is
worked out anew by each `dispatch`, from whose turn it is, so there is nothing to hand back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from . import shares, turns
from .guard import Effects
from .job import Call, Job, Slot
from .permits import Lane, Permit
from .queues import Level
from .routes import Router
from .split import SplitJob, SplitSlot

_NOBODY = (None, False)
_NO_LIMIT = 1 << 29  # CPython compares small ints faster.


class Dispatcher:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.router: Router = None  # type: ignore[assignment]  # until the first `install`
        self.clock = clock
        self.levels = {"high": Level(), "normal": Level(), "low": Level()}
        self.main = Lane("main", self.levels["high"], self.levels["normal"])
        self.low = Lane("low", Level(), self.levels["low"])
        self.lanes = (self.main, self.low)
        self.permits: tuple[Permit, ...] = ()  # retired ones too, while they have a slot
        self.has_wide_slots = False  # whether any may be queued
        self._in_hand: Job | None = None  # between its queue and its permit, for `repair`
        self.splits: dict[SplitJob, None] = {}  # those with items queued or running
        self.pending: set[Job] = set()  # what counts against max_pending, if there is one

    # Offering slots

    def offer_call(self, call: Call, effects: Effects) -> None:
        route = call.route
        if self.can_start(call):
            call.running = 1
            self._grant_at_once(call, self.clock(), effects)
        else:
            call.queued_at = self.clock()
            self.has_wide_slots |= route.width > 1
            route.level.add_call(call, route.bits)

    def offer_dormant(self, job: SplitJob, now: float, effects: Effects) -> None:
        """The job has new items, or may be wider than it was."""
        dormant, job.dormant = job.dormant, []
        for slot in dormant:
            slot.route = self.router.successor(slot.route)
            slot.account = shares.resumed(slot.account, now)
            if not slot.has_work():
                job.dormant.append(slot)
            elif self.can_start(slot):
                slot.claim(now)
                self._grant_at_once(slot, now, effects)
            else:
                self._enqueue(slot, now)

    def can_start(self, slot: Slot) -> bool:
        route = self.router.successor(slot.route)
        return bool(route.lane.idle) and route.fits(*route.lane.open_for(route.rank))

    def _enqueue(self, slot: SplitSlot, now: float) -> None:
        level, bits = slot.route.level, slot.route.bits
        turn = shares.next_turn(slot.account, now)
        slot.queued_at = now
        if slot.route.width > 1:
            self.has_wide_slots = True
        for job in slot.job.goes_before:
            for other in job.slots:
                # Swapping, unlike jumping the queue, takes nothing from anyone else.
                is_rival = other.route.level is level and other.route.bits == bits
                if is_rival and other.entry is not None and (earlier := other.entry[0]) < turn:
                    level.remove(other, bits)
                    level.add_split(other, bits, turn)
                    turn, slot.account, other.account = earlier, other.account, slot.account
        level.add_split(slot, bits, turn)

    def _grant_at_once(self, slot: Slot, now: float, effects: Effects) -> None:
        lane, rank = slot.route.lane, slot.route.rank
        if lane.kept and not rank:
            lane.overtakes += 1
        self._grant(slot, lane.open_for(rank)[0], now, effects)

    def _grant(
        self,
        slot: Slot,
        bits: int,
        now: float,
        effects: Effects,
        awake: Permit | None = None,
        waited: float = 0.0,
    ) -> None:
        """Give a slot its first permits among ``bits``, or the ``awake`` one to save a wake-up."""
        route = slot.route
        lane = route.lane
        held: tuple[Permit, ...]
        if route.width > 1:  # Always the same leader, if it can be: each has a team of its own.
            held = route.some_of(bits, route.width)
        elif awake is not None and awake.bit & route.bits & bits:
            held = (awake,)
        else:
            held = (route.first_of(bits),)
        for each in held:
            lane.idle ^= each.bit
            each.busy_since = now
        lane.busy += len(held)
        permit = held[0]
        if permit is not awake:
            effects.append(permit.wake)
        permit.count_wait(route.rank, waited)
        permit.helpers = held[1:]
        permit.slot = slot  # Last, since a holder that is awake may see it at once.

    def dispatch(self, lane: Lane, now: float, effects: Effects, awake: Permit | None) -> None:
        """Restore the invariant."""
        lane.kept = None
        while True:
            bits, room = lane.open_for(1)
            slot, is_contested = turns.whose_turn(lane, bits, now) if bits and room > 0 else _NOBODY
            if slot is None:
                return
            if slot.route.fits(bits, room):
                self._in_hand = slot.job
                self._start(slot, is_contested, now)
                self._grant(slot, bits, now, effects, awake, now - slot.queued_at)
                self._in_hand = None
            else:
                turns.keep_for(slot, bits, now)

    def settle(self, effects: Effects) -> None:
        """After an operation. A wide slot that has come or gone changes what is kept."""
        for lane in self.lanes:
            self.dispatch(lane, self.clock(), effects, None)
        self.has_wide_slots = any(level.queues for level in self.levels.values())

    def _start(self, slot: Any, is_contested: bool, now: float) -> None:
        """Take the slot whose turn it is out of its queue."""
        route = slot.route
        route.level.remove(slot, route.bits)
        if type(slot) is SplitSlot:
            slot.claim(now)
        else:
            slot.running = 1
        if is_contested or route.width > 1:
            turns.count(route, is_contested)
        if self.pending:
            self.pending.discard(slot.job)

    # The chunk boundary

    def finish_chunk(self, permit: Permit, items: int, effects: Effects) -> bool:
        """Book a permit's chunk, and hand out what can now run. Return whether to deliver."""
        slot, lane, now = permit.slot, permit.lane, self.clock()
        is_current = slot.route.router is self.router  # If so, the permit may go on.
        if type(slot) is not SplitSlot:
            delivers = slot.finished = True
        else:
            delivers = slot.book()
            gave_back = slot.end_chunk(now)
            is_alone = not (lane.first.queues or lane.second.queues)
            if is_alone and is_current and not gave_back and slot.has_work():
                slot.account = shares.NO_ACCOUNT
                slot.claim(now)
                return delivers
            delivers |= self._requeue(slot, permit, gave_back, now, effects)

        if lane.first.queues:
            if not items and slot.route.level is lane.second:
                lane.overtakes = turns.PATIENCE_TURNS  # Its caller had left, so that was no turn.
        elif not lane.second.queues:
            self._make_idle(permit, now)
            return delivers
        # With no other permit to fill, this one need not pass through the idle set.
        if is_current and not (lane.idle or permit.helpers):
            slot, is_contested = turns.whose_turn(lane, permit.bit, now)
            if slot is not None and slot.route.width == 1:
                self._start(slot, is_contested, now)
                permit.count_wait(slot.route.rank, now - slot.queued_at)
                permit.slot = slot
                return delivers
        self._make_idle(permit, now)
        self.dispatch(lane, now, effects, permit)
        return delivers

    def _make_idle(self, permit: Permit, now: float) -> None:
        permit.slot = None
        permit.busy_seconds += now - permit.busy_since
        permit.lane.busy -= 1
        if not permit.retired:
            permit.lane.idle |= permit.bit
        if permit.helpers:
            helpers, permit.helpers = permit.helpers, ()
            for helper in helpers:
                self._make_idle(helper, now)

    def _requeue(
        self, slot: SplitSlot, permit: Permit, gave_back: bool, now: float, effects: Effects
    ) -> bool:
        """Charge a slot for its chunk, and queue it if it has more. Return if its job finished."""
        job = slot.job
        route = slot.route = self.router.successor(slot.route)
        if route.level.queues:
            rivals, backlog = route.level.rivals_for(permit.bit, now, now - slot.claimed_at)
            rivals /= min(len(route.permits), route.lane.limit)
            slot.account = shares.charged(slot.account, slot.claimed_at, now, rivals, backlog)
        else:
            slot.account = shares.NO_ACCOUNT
        if gave_back:
            self.offer_dormant(job, now, effects)
        if slot.has_work():
            self._enqueue(slot, now)
            return False
        job.dormant.append(slot)
        return self.finish_if_idle(job)

    def finish_if_idle(self, job: SplitJob) -> bool:
        """Finish or pause a job that has nothing left to run. Return whether it has finished."""
        if job.running or (job.unclaimed and not job.stopped):
            return False
        self._dequeue(job)
        self.splits.pop(job, None)
        job.finished = job.stopped or not job.is_open
        return job.finished

    def _dequeue(self, job: SplitJob) -> None:
        for slot in job.slots:
            if slot.entry is not None:
                slot.route.level.remove(slot, slot.route.bits)
                job.dormant.append(slot)

    # Ending early

    def cancel(self, job: Job, effects: Effects) -> None:
        job.stopped = True
        effects.append(job.stop)
        self.pending.discard(job)
        if isinstance(job, SplitJob):
            self._dequeue(job)
            self.finish_if_idle(job)
        elif not job.running:
            job.route.level.remove(job, job.route.bits)
            job.finished = True
        if job.finished:
            effects.append(job.delivery())
        else:
            effects += [functools.partial(p.on_cancel, job) for p in self._running(job)]

    def _running(self, job: Job) -> list[Permit]:
        return [p for p in self.permits if p.slot is not None and p.slot.job is job]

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
        return list(dict.fromkeys([*self.splits, *(slot.job for slot in slots)]))

    # Reconfiguring and repairing

    def install(self, router: Router, effects: Effects) -> None:
        """Switch configuration. A running slot moves at its next boundary, the rest at once."""
        wanted = (*router.main.values(), *router.low.values())
        self.retire(set(self.permits).difference(wanted), effects)
        for permit in self.permits:
            if permit.retired and permit.slot is None:
                for total, tally in zip(permit.lane.former_tallies, permit.tallies, strict=True):
                    total.add(tally)
        self.permits = (*wanted, *(p for p in self.permits if p.retired and p.slot is not None))
        self.router = router
        for level in self.levels.values():
            queued = sorted(level.slots(), key=lambda slot: slot.queued_at)
            level.queues.clear()
            for slot in queued:
                slot.route = router.successor(slot.route)
                self.has_wide_slots |= slot.route.width > 1
                if isinstance(slot, SplitSlot) and slot.entry is not None:
                    level.add_split(slot, slot.route.bits, slot.entry[0])
                else:
                    level.add_call(slot, slot.route.bits)
        now = self.clock()
        self.main.idle = self.low.idle = 0  # Jobs that can widen queue first, so priorities apply.
        for job in self.splits:
            self.offer_dormant(job, now, effects)
        for lane in self.lanes:
            lane.limit = min(router.layout.at_once, _NO_LIMIT)
            self._recount(lane)
            self.dispatch(lane, now, effects, None)

    def retire(self, permits: Iterable[Permit], effects: Effects) -> None:
        for permit in permits:
            permit.retired = True
            permit.lane.idle &= ~permit.bit
            effects.append(permit.wake)

    def _recount(self, lane: Lane) -> None:
        permits = [permit for permit in self.permits if permit.lane is lane]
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
        have lost a slot or items. They fail.
        """
        if self._in_hand is not None:
            casualties = [*casualties, self._in_hand]
        self._recount(self.main)
        self._recount(self.low)
        for level in self.levels.values():
            level.repair()
        effects += [permit.wake for permit in self.permits if permit.slot is not None]
        for job in casualties:
            queued = {slot for level in self.levels.values() for slot in level.slots()}
            for slot in job.slots if isinstance(job, SplitJob) else ():
                if slot not in queued:
                    slot.entry = None
            if not (job.finished or job.stopped or job.error):
                job.error = RuntimeError("an exception interrupted the scheduling of this call.")
            job.stopped = True  # First, in case a worker is just taking it from the line.
            job.running = len(self._running(job))
            self.cancel(job, effects)
        self._in_hand = None

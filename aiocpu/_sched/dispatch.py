"""Match slots with idle permits. Everything here runs under the scheduler's lock.

Invariant, whenever the lock is free: no queue holds a slot that an idle permit may run, unless the
lane is at its quota, or the permit is kept for a wide slot that waits for more. So a new slot gets
its permits at once, or joins a queue. It follows that when no permit is busy, they are empty.
A job that leaves a slot dormant although it has work is listed in `lane.short_handed`.

A wide slot takes all its permits in one step, so two cannot deadlock. What it keeps meanwhile is
worked out anew by each `dispatch`, from whose turn it is, so there is nothing to hand back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from math import inf
from typing import Any

from .fork import ForkJob, ForkSlot
from .guard import Effects
from .job import Call, Job, Slot, StreamJob
from .parallel import CHUNK_SECONDS, ParallelJob, ParallelSlot
from .pending import Pending
from .permits import Lane, NestedPermit, Permit
from .queues import Level
from .routes import Route, Router
from .rules import shares, slow_cores, turns

_NOBODY = (None, False)


class Dispatcher:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.router: Router = None  # type: ignore[assignment]  # until the first `install`
        self.clock = clock
        self.levels = {"high": Level(), "normal": Level(), "low": Level()}
        self.main = Lane("main", self.levels["high"], self.levels["normal"])
        self.low = Lane("low", Level(), self.levels["low"])
        self.lanes = (self.main, self.low)
        self.permits: tuple[Permit, ...] = ()  # guests too, and retired ones that have a slot
        self.nested: list[NestedPermit] = []  # some of those
        self.must_settle = False  # whether a queued slot may fit idle permits, as a wide one may
        self.in_hand: Job | None = None  # out of its queue and not yet on a permit, for `repair`
        self.splits: dict[ParallelJob, None] = {}  # those with items queued or running
        self.streams: dict[StreamJob, None] = {}  # those that are open
        self.mailboxes: dict[Any, None] = {}  # of the actors that are open
        self.unsettled: dict[Any, None] = {}  # those in which a job may be due a copy
        self.pending = Pending()

    # Offering slots

    def offer_call(self, call: Call, effects: Effects) -> None:
        if self.can_start(call):
            call.running = 1
            self._give_at_once(call, self.clock(), effects)
        else:
            self._enqueue_call(call, self.clock())

    def put_back(self, call: Call, effects: Effects) -> bool:
        """It was taken from the head of its queue, and could not run. Return whether it waits."""
        queued_at, call.running, call.route = call.queued_at, 0, self.router.successor(call.route)
        self.offer_call(call, effects)
        if not call.running:
            call.queued_at = queued_at
            call.route.level.queues[call.route.bits].calls.move_to_end(call, last=False)
        return not call.running

    def _enqueue_call(self, call: Call, now: float) -> None:
        call.queued_at = now
        self.must_settle |= call.route.width > 1
        call.route.level.add_call(call, call.route.bits)

    def offer_parallel(self, job: ParallelJob, effects: Effects) -> None:
        self.splits[job] = None
        if isinstance(job, ForkJob):
            job.route.lane.forks.add(job)
        job.take_in_new_items()
        self.offer_dormant(job, self.clock(), effects, job.wakes_at_once)
        if not job.running and self.finish_if_ended(job):
            effects.append(job.delivery())

    def offer_dormant(
        self, job: ParallelJob, now: float, effects: Effects, limit: int | None = None
    ) -> None:
        """Start or queue up to ``limit`` dormant slots of a job that may now have work for them."""
        lane = job.route.lane
        lane.short_handed.pop(job, None)
        dormant, job.dormant, offered = job.dormant, [], 0
        for position, slot in enumerate(dormant):
            route = slot.route = self.router.successor(slot.route)
            if not slot.has_work():
                slot.go_dormant()
                continue
            bits, room = lane.open_for(route.rank)
            starts = bool(bits) and route.fits(bits, room)
            if offered == limit or (
                starts and route.faster and slow_cores.should_rest(slot, route.first_of(bits))
            ):
                is_held_back = offered != limit  # from a slow core; else it is yet to be recruited
                lane.short_handed[job] = is_held_back
                job.dormant += dormant[position:]
                break
            slot.account = shares.resumed(slot.account, now)
            if starts:
                slot.queued_at = now
                slot.begin_chunk(now)
                self.pending.discard(job)
                self._give_at_once(slot, now, effects)
            else:
                self._enqueue(slot, now)
            # A high slot that has to queue does not count towards the limit. Were its siblings
            # left dormant, normal work would get the permits that come free meanwhile.
            offered += starts or not route.is_high

    def fill_urgent_jobs(self, lane: Lane, effects: Effects) -> None:
        """Offer all the slots of high fork jobs, before normal or low work is offered.

        Such a job wakes two workers and has them recruit the rest. Lesser work that came in that
        moment would take the permits that the job was about to ask for.
        """
        for job, is_held_back in list(lane.short_handed.items()):
            if not (is_held_back or job.route.rank):
                self.offer_dormant(job, self.clock(), effects)

    def set_allowances(self, lane: Lane) -> None:
        """Tell the running fork slots how soon to come to a boundary.

        Left alone they take pieces until none is left. If high work waits, lesser ones must stop
        after the present piece; if anything else does, all must stop within a usual chunk's time.
        """
        is_wanted = lane.first.queues or lane.second.queues or lane.short_handed
        usual = CHUNK_SECONDS if is_wanted else inf
        allowance = 0.0 if lane.first.queues else usual
        if allowance == lane.allowance:
            return
        for permit in self.permits:
            if permit.lane is lane and type(slot := permit.slot) is ForkSlot:
                is_stale = slot.route.router is not self.router
                slot.job.allow(slot, 0.0 if is_stale else allowance if slot.route.rank else usual)
        lane.allowance = allowance

    def can_start(self, slot: Slot) -> bool:
        route = self.router.successor(slot.route)
        return bool(route.lane.idle) and route.fits(*route.lane.open_for(route.rank))

    def _enqueue(self, slot: ParallelSlot, now: float) -> None:
        level, bits = slot.route.level, slot.route.bits
        turn = shares.next_turn(slot.account, now)
        slot.queued_at = now
        if slot.route.width > 1:
            self.must_settle = True
        for job in slot.job.goes_before:
            for other in job.slots:
                # A pipeline's later stage goes before its earlier ones, since that makes room. The
                # two swap places, so that no other job in the queue loses its own.
                is_rival = other.route.level is level and other.route.bits == bits
                if is_rival and other.entry is not None and (earlier := other.entry[0]) < turn:
                    level.remove(other, bits)
                    level.add_split(other, bits, turn)
                    turn, slot.account, other.account = earlier, other.account, slot.account
        level.add_split(slot, bits, turn)

    def _give_at_once(self, slot: Slot, now: float, effects: Effects) -> None:
        lane, rank = slot.route.lane, slot.route.rank
        if lane.kept and not rank:
            lane.overtakes += 1
        self._give(slot, lane.open_for(rank)[0], now, effects)

    def _give(
        self,
        slot: Slot,
        bits: int,
        now: float,
        effects: Effects,
        own: Permit | None = None,
        waited: float = 0.0,
    ) -> None:
        """Give a slot its first permits among ``bits``, or the calling thread's ``own``."""
        route = slot.route
        held: tuple[Permit, ...]
        if route.homes:
            bits = _near_home(slot, bits)
        if route.width > 1:
            # The first permit's thread runs the chunk. Libraries keep a team of threads for each
            # caller, so preferring the same one every time spares them starting a second team.
            held = route.some_of(bits, route.width)
        elif own is not None and own.bit & route.bits & bits and own not in route.faster:
            held = (own,)
        else:
            held = (route.first_of(bits),)
        for each in held:
            each.take(now)
        permit = held[0]
        if isinstance(slot, StreamJob):  # It brings its own thread, so the worker can sleep on.
            effects.append(functools.partial(slot.pass_permit, permit))
        elif permit is not own:
            effects.append(permit.wake)
        permit.count_wait(route.rank, waited)
        permit.helpers = held[1:]
        permit.slot = slot  # Last, since a holder that is awake may see it at once.

    def dispatch(self, lane: Lane, now: float, effects: Effects, own: Permit | None) -> None:
        """Start waiting slots, each in its turn, until none fits the idle permits."""
        lane.kept = None
        while True:
            bits, room = lane.open_for(1)
            slot, is_contested = turns.whose_turn(lane, bits, now) if bits and room > 0 else _NOBODY
            if slot is None:
                return
            if slot.route.fits(bits, room):
                self.in_hand = slot.job
                self._start(slot, is_contested, now)
                self._give(slot, bits, now, effects, own, now - slot.queued_at)
                self.in_hand = None
            else:
                turns.keep_for(slot, bits, now)

    def settle(self, effects: Effects) -> None:
        """Dispatch in both lanes, as after a wide slot that kept permits has come or gone."""
        for lane in self.lanes:
            self.dispatch(lane, self.clock(), effects, None)
        self.must_settle = any(level.queues for level in self.levels.values())

    def _start(self, slot: Any, is_contested: bool, now: float) -> None:
        """Take the slot whose turn it is out of its queue."""
        route = slot.route
        route.level.remove(slot, route.bits)
        if slot.is_parallel:
            slot.begin_chunk(now)
        else:
            slot.running = 1
        if is_contested or route.width > 1:
            turns.count(route, is_contested)
        self.pending.discard(slot.job)

    # Guests

    def give_to_guest(self, slot: Any, guest: Permit, effects: Effects) -> None:
        """Take a slot out of its queue, whoever's turn it is. If it has no work, that is all."""
        now = self.clock()
        self.in_hand = slot.job
        if slot.is_parallel and not slot.has_work():
            slot.route.level.remove(slot, slot.route.bits)
            slot.go_dormant()
        else:
            self._start(slot, False, now)
            effects.append(guest.wake)
            guest.count_wait(slot.route.rank, now - slot.queued_at)
            guest.take(now)
            guest.slot = slot
        self.in_hand = None

    def offer_nested(self, guest: NestedPermit, effects: Effects) -> None:
        """The first slot is the guest's, even if other permits are idle."""
        job, now = guest.job, self.clock()
        self.permits += (guest,)
        self.nested.append(guest)
        route = job.route = self.router.successor(job.route)
        if not isinstance(job, ParallelJob):
            job.running, job.queued_at = 1, now
            guest.take(now)
            guest.slot = job
            return
        if job.dormant and job.dormant[0].has_work():
            slot = job.dormant.pop(0)
            slot.route = route if slot.route.seat is None else route.at_seat(slot.route.seat)
            slot.begin_chunk(now)
            guest.take(now)
            guest.slot = slot
        self.offer_parallel(job, effects)

    def serve_nested(self, effects: Effects) -> None:
        """A worker that waits for a nested job runs any slot of it that would otherwise wait.

        So it never waits for a worker, which might be waiting in the same way.
        """
        for guest in self.nested:
            for slot in getattr(guest.job, "slots", ()) if guest.slot is None else ():
                if slot.entry is not None and guest.slot is None:
                    self.give_to_guest(slot, guest, effects)

    # The chunk boundary

    def finish_chunk(self, permit: Permit, items: int, effects: Effects) -> bool:
        """Book a permit's chunk, and hand out what can now run. Return whether to deliver."""
        slot, lane, now = permit.slot, permit.lane, self.clock()
        is_current = slot.route.router is self.router  # not reconfigured since it began
        if not slot.is_parallel:
            delivers = slot.finished = True
        else:
            job, delivers = slot.job, bool(slot.book())
            siblings_have_work = slot.end_chunk(now, items)
            if job.finished:  # Other slots had run all of a fork job's pieces before this one came.
                if not job.running:
                    lane.forks.discard(job)
            elif job.has_ended():
                job.dormant.append(slot)
                delivers |= self.finish_if_ended(job)
            elif is_current and self._goes_on(slot, permit):
                slot.account, slot.queued_at = shares.NO_ACCOUNT, now
                slot.begin_chunk(now)
                if siblings_have_work:
                    self.offer_dormant(job, now, effects, job.wakes_at_once)
                return delivers
            else:
                delivers |= self._requeue(slot, permit, siblings_have_work, now, effects)

        if not items and lane.first.queues and slot.route.rank:
            # This normal chunk ran no item, because its caller had left. If it was let past waiting
            # high work, that was no real turn. So count normal work as passed over for as long as
            # it can be, which gives the next one its turn.
            lane.overtakes = turns.PATIENCE_TURNS
        self._pass_on(permit, is_current, now, effects)
        if lane.short_handed:
            self._offer_the_held_back(lane, now, effects)
        return delivers

    def end_stream_chunk(self, permit: Permit, goes_on: bool, effects: Effects) -> None:
        """A stream's boundary. It may be given the same permit again."""
        job, lane, now = permit.slot, permit.lane, self.clock()
        is_current = job.route.router is self.router
        job.running, job.route = 0, self.router.successor(job.route)
        if goes_on:
            if job.route.rank and lane.short_handed:
                self.fill_urgent_jobs(lane, effects)
            self._enqueue_call(job, now)
        self._pass_on(permit, is_current, now, effects)
        if lane.short_handed:
            self._offer_the_held_back(lane, now, effects)

    def _offer_the_held_back(self, lane: Lane, now: float, effects: Effects) -> None:
        """A fast core may have come free, or have left the job."""
        for job in [job for job, is_held_back in lane.short_handed.items() if is_held_back]:
            self.offer_dormant(job, now, effects, job.wakes_at_once)

    @staticmethod
    def _goes_on(slot: ParallelSlot, permit: Permit) -> bool:
        lane = permit.lane
        if lane.first.queues or lane.second.queues or not slot.has_work():
            return False
        if permit.is_relief:  # It may be due a core of its own by now, or no thread at all.
            return False
        return not (slot.route.faster and slow_cores.should_rest(slot, permit))

    def _pass_on(self, permit: Permit, is_current: bool, now: float, effects: Effects) -> None:
        lane = permit.lane
        if not permit.bit:
            permit.free(now)
            return self.dispatch(lane, now, effects, None)
        if not (lane.first.queues or lane.second.queues):
            return permit.free(now)
        # If this is the only permit that has come free, it can go straight to the next narrow slot.
        if is_current and not (lane.idle or permit.helpers):
            slot, is_contested = turns.whose_turn(lane, permit.bit, now)
            if slot is not None and slot.route.width == 1:
                self.in_hand = slot.job
                self._start(slot, is_contested, now)
                permit.count_wait(slot.route.rank, now - slot.queued_at)
                permit.took_at, permit.slot, self.in_hand = now, slot, None
                return None
        permit.free(now)
        return self.dispatch(lane, now, effects, permit)

    def _requeue(
        self,
        slot: ParallelSlot,
        permit: Permit,
        siblings_have_work: bool,
        now: float,
        effects: Effects,
    ) -> bool:
        """Charge a slot for its chunk, and queue it if it has more. Return if its job finished."""
        job = slot.job
        route = slot.route = self.router.successor(slot.route)
        if route.level.queues:
            rivals, backlog = route.level.rivals_for(permit.core.bit, now, now - slot.given_at)
            rivals /= min(len(route.permits), route.lane.limit)
            slot.account = shares.charged(slot.account, slot.given_at, now, rivals, backlog)
        else:
            slot.account = shares.NO_ACCOUNT
        if siblings_have_work:
            self.offer_dormant(job, now, effects, job.wakes_at_once)
        if slot.has_work():
            self._enqueue(slot, now)
            return False
        slot.go_dormant()
        return self.finish_if_ended(job)

    def finish_if_ended(self, job: ParallelJob) -> bool:
        """Finish or pause a job that has nothing left to run. Return whether it has finished."""
        if not job.has_ended():
            return False
        self._dequeue(job)
        self.splits.pop(job, None)
        if not job.running:
            job.route.lane.forks.discard(job)
        job.route.lane.short_handed.pop(job, None)
        job.finished = job.stopped or not job.is_open
        return job.finished

    def _dequeue(self, job: ParallelJob) -> None:
        for slot in job.slots:
            if slot.entry is not None:
                slot.route.level.remove(slot, slot.route.bits)
                job.dormant.append(slot)

    # Ending early

    def cancel(self, job: Job, effects: Effects) -> None:
        job.stopped = True
        effects.append(job.stop)
        self.pending.discard(job)
        if isinstance(job, ParallelJob):
            self._dequeue(job)
            self.finish_if_ended(job)
        elif not job.running:
            job.route.level.remove(job, job.route.bits)
            if job.mailbox is None:
                job.finished = True
            else:
                self.unsettled[job.mailbox] = None
                job.mailbox.drop(job, effects)
        if job.finished:
            effects.append(job.delivery())
        else:
            effects += [functools.partial(p.on_cancel, job) for p in self.permits_of(job)]

    # Looking

    def live_jobs(self) -> list[Job]:
        slots = [permit.slot for permit in self.busy_permits()]
        slots += [slot for level in self.levels.values() for slot in level.slots()]
        threaded = self.threaded_jobs()
        return list(dict.fromkeys([*self.splits, *threaded, *(slot.job for slot in slots)]))

    def threaded_jobs(self) -> list[StreamJob]:
        """The open streams, and the jobs of actors."""
        of_actors = (job for mailbox in list(self.mailboxes) for job in mailbox.jobs())
        return [*self.streams.copy(), *of_actors]

    def has_queues(self) -> bool:
        return bool(self.main.second.queues or self.main.first.queues or self.low.second.queues)

    def waiting_routes(self) -> list[Route]:
        """One for each queue, unless all its slots wait for particular workers."""
        slots = (level.next_unseated(b) for level in self.levels.values() for b in level.queues)
        return [slot.route for slot in slots if slot is not None]

    def busy_permits(self) -> list[Permit]:
        return [permit for permit in self.permits if permit.slot is not None]

    def permits_of(self, job: Job) -> list[Permit]:
        return [p for p in self.permits if p.slot is not None and p.slot.job is job]


def _near_home(slot: Any, bits: int) -> int:
    """Narrow the idle permits to one group, for a wide chunk or for the slots of a job."""
    route, job = slot.route, slot.job
    if route.width == 1 and not slot.is_parallel:
        return bits
    if route.width == 1 and job.running > 1:
        home: int = job.home
    else:
        count = route.width if route.width > 1 else min(route.at_once, len(job.slots))
        home = route.home_among(bits & ~route.lane.lent(), count)
        home = route.home_among(bits, count) if home == -1 else home
        if route.width == 1:
            job.home = home
    return bits & home if bits & home & route.bits else bits

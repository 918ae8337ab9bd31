"""`spill_after`: give waiting slots to relief permits, which share a busy permit's core.

Each queue is *allowed* a number of relief chunks, and uses them without delay. That is none, or one
per core for high work, until a *review* finds that its work has waited. Then it is reckoned from
how much of their cores the running chunks use. Everything here runs under the lock.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from math import ceil, floor, inf
from typing import Any

from .dispatch import Dispatcher
from .guard import Effects
from .permits import Lane, Permit, ReliefPermit
from .queues import Level, RunQueue
from .routes import Route

REVIEW_SECONDS = 0.01  # Twice the GIL's interval, so a thread that waits for it has stirred.
IDLE_SECONDS = 5.0  # how long an unused relief thread lasts, and what a review has allowed
MOST_PER_PRIORITY = 40  # as many threads as anyio has, and more than asyncio
BLOCKED_LOAD = 0.05

# Loads are low too when threads take turns with the GIL, or wait for children that compute. So only
# for chunks that are wholly blocked are there more threads than asyncio's own pool would have.
_SURPLUS = 4
_LEAST_EXPECTED_LOAD = 0.25  # of a chunk that is yet to start
_SHORTEST_REVIEW = 0.001
_NAPS_SECONDS = 0.5  # On full cores nobody is seen to sleep, so having seen it is remembered.
_STEADY_SECONDS = 0.05  # A review every 10 ms would take 2% of two saturated cores.
_PAUSE_SECONDS = 0.1  # after a thread could not be started


class _Backlog:
    """What reviews know of one queue."""

    __slots__ = ("allowed", "naps_until", "route", "since", "until")

    def __init__(self, route: Route) -> None:
        self.route = route
        self.since = inf  # Every review from then on has found work waiting.
        self.allowed = 0
        self.until = -inf
        self.naps_until = -inf  # Till then its chunks are taken to sleep for part of their time.


class Relief:
    def __init__(self, dispatcher: Dispatcher, after: float, hire: Callable[[Permit], object]):
        """``hire`` is a new permit's `wake`, until it has a holder."""
        self.after = after
        self.is_reviewed = False  # whether a review is due soon
        self._steady: set[tuple[Level, int]] = set()  # the queues for which a late one is due
        self._dispatcher = dispatcher
        self._hire = hire
        self._backlogs: dict[tuple[Level, int], _Backlog] = {}
        self._has_news = False  # whether a chunk has been relieved since loads were measured
        self._hires_from = -inf

    def allowed(self, route: Route, now: float) -> int:
        if route.seat is not None:  # It is for that very worker.
            return 0
        backlog = self._backlogs.get((route.level, route.bits))
        allowed = backlog.allowed if backlog is not None and now < backlog.until else 0
        if route.urgency:
            return allowed if self.after else max(allowed, 1)
        lesser = [slot for permit in route.permits if (slot := permit.slot) and slot.route.rank]
        return max(allowed, 1, sum(slot.route.width for slot in lesser) // route.width)

    def has_room(self, route: Route, now: float) -> bool:
        if not (allowed := self.allowed(route, now)):
            return False
        if now < self._hires_from and not self._spare(route.lane):
            return False
        running = self._relieving(route.level)
        own = sum(permit.slot.route.bits == route.bits for permit in running)
        return own < allowed and len(running) < MOST_PER_PRIORITY

    def takes_at_once(self, route: Route, now: float) -> bool:
        """Whether a new slot would not wait. One ahead of it may be wider, and have no room."""
        return self.has_room(route, now) and not _next_in(route.level.queues.get(route.bits))

    def pause_hiring(self, now: float) -> None:
        self._hires_from = now + _PAUSE_SECONDS

    def _spare(self, lane: Lane) -> list[Permit]:
        permits = self._dispatcher.permits
        return [p for p in permits if p.is_relief and p.lane is lane and not (p.slot or p.retired)]

    def _relieving(self, level: Level) -> list[Permit]:
        permits = self._dispatcher.permits
        return [p for p in permits if p.is_relief and p.slot and p.slot.route.level is level]

    def serve(self, now: float, effects: Effects) -> None:
        dispatcher = self._dispatcher
        for level in dispatcher.levels.values():
            for bits in list(level.queues):
                while (slot := _next_in(level.queues.get(bits))) and self.has_room(slot.route, now):
                    dispatcher.give_to_guest(slot, self._permit_for, now, effects)
                    self._has_news = True

    def _permit_for(self, route: Route) -> Permit:
        """The last to have worked, so that the others end. It goes to the quietest cores."""
        dispatcher, lane = self._dispatcher, route.lane
        guests = [p for p in dispatcher.permits if p.is_relief and p.lane is lane]
        crowding = dict.fromkeys(route.permits, 0.0)
        for permit in (*route.permits, *guests):
            if (slot := permit.slot) is not None:
                for core in crowding.keys() & (permit.host, *permit.helpers):
                    crowding[core] += (permit.load + BLOCKED_LOAD) * (2 - slot.route.rank)
        cores = sorted(crowding, key=crowding.__getitem__)[: route.width]
        if spare := self._spare(lane):
            permit = max(spare, key=lambda permit: permit.took_at)
        else:
            permit = self._new_permit(cores[0])
        permit.host, permit.helpers, permit.cpu = cores[0], tuple(cores[1:]), cores[0].cpu
        permit.load = 1.0
        return permit

    def _new_permit(self, host: Permit) -> Permit:
        permit = ReliefPermit(host.lane, 0, host.cpu)
        permit.host, permit.took_at = host, self._dispatcher.clock()
        permit.wake = functools.partial(self._hire, permit)
        self._dispatcher.permits += (permit,)
        return permit

    def lacks_a_spare(self, now: float, but_for: Permit | None = None) -> bool:
        """On busy cores a thread takes milliseconds to start, so one waits behind long chunks."""
        dispatcher = self._dispatcher
        permits = dispatcher.router.main.values()
        if dispatcher.main.idle or any(now - p.chunk_began() < REVIEW_SECONDS / 2 for p in permits):
            return False
        guests = [p for p in dispatcher.permits if p.is_relief and p.lane is dispatcher.main]
        return len(guests) <= (but_for in guests) and (but_for is None or but_for in guests)

    def hire_a_spare(self, effects: Effects) -> None:
        effects.append(self._new_permit(self._dispatcher.router.default.permits[0]).wake)

    # Reviews

    def wants_review(self) -> bool:
        return self._has_news or any(level.queues for level in self._dispatcher.levels.values())

    def is_overlooking(self) -> bool:
        """Whether work waits for which no review is due."""
        levels = self._dispatcher.levels.values()
        return not self.is_reviewed and (
            not self._steady or any((lv, b) not in self._steady for lv in levels for b in lv.queues)
        )

    def stays_steady(self, now: float) -> float | None:
        """After a review with loads: the time to the next, if that can be long.

        It can if every chunk computes and soon ends, and each queue has relief already.
        """
        dispatcher = self._dispatcher
        busy = [permit for permit in dispatcher.permits if permit.slot is not None]
        queues = {(level, bits) for level in dispatcher.levels.values() for bits in level.queues}
        backlogs = [self._backlogs.get(key) for key in queues]
        if (
            queues
            and all(b and b.allowed and now - b.since > _STEADY_SECONDS for b in backlogs)
            and all(permit.load == 1 for permit in busy)
            and any(now - permit.chunk_began() < _STEADY_SECONDS for permit in busy)
        ):
            self._steady, self.is_reviewed = queues, False
            return _STEADY_SECONDS
        return None

    def review(self, loads: Mapping[Permit, float] | None, now: float) -> float:
        """``loads`` is how much of a core each busy permit uses. Return when to review again."""
        for permit, load in (loads or {}).items():
            permit.load = load
        self._has_news &= loads is None
        self._steady = set()
        delay = min(max(self.after, _SHORTEST_REVIEW), REVIEW_SECONDS)
        for level in self._dispatcher.levels.values():
            for bits, queue in level.queues.items():
                if slot := _next_in(queue):
                    backlog = self._backlogs.setdefault((level, bits), _Backlog(slot.route))
                    backlog.route, backlog.since = slot.route, min(backlog.since, slot.queued_at)
        for (level, bits), backlog in list(self._backlogs.items()):
            route = backlog.route
            if not _next_in(level.queues.get(bits)):
                backlog.since = inf
            to_go = backlog.since + (self.after if route.urgency else 0.0) - now
            own = [permit for permit in self._relieving(level) if permit.slot.route.bits == bits]
            if to_go <= 0 or own:
                allowed = backlog.allowed if now < backlog.until else 0
                if loads is not None:
                    allowed = self._room_on_cores(backlog, len(own), now)
                backlog.allowed = max(allowed, self._room_past_long_chunks(route, own, now))
                backlog.until = now + IDLE_SECONDS
            elif backlog.since == inf and now >= backlog.until:
                del self._backlogs[level, bits]
            if to_go > 0:
                delay = min(delay, to_go)
        return delay

    def _room_on_cores(self, backlog: _Backlog, relieved: int, now: float) -> int:
        """How many relief chunks would fill the route's cores, if they are like those running."""
        route = backlog.route
        loads = [
            permit.load
            for permit in self._dispatcher.permits
            if permit.slot and permit.host.lane is route.lane and permit.host.bit & route.bits
            if permit.bit or permit.is_relief
            for _ in range(1 + len(permit.helpers))
        ]
        cpus = {i for place in route.places.values() for i in place.mask & {*place.cpu.siblings}}
        capacity = min(max(len(cpus), len(route.permits)), route.lane.limit)
        expected = max(sum(loads) / max(len(loads), 1), _LEAST_EXPECTED_LOAD) * route.width
        blocked = sum(load < BLOCKED_LOAD for load in loads)
        most = _SURPLUS + blocked + max(0, capacity - len(route.permits))
        room = (capacity - sum(loads)) / expected
        # Chunks that sometimes sleep fill the cores only if there are a few too many of them.
        allowed = relieved + (floor(room) if min(loads, default=1) == 1 else ceil(room) + 1)
        if room > 0 and sum(BLOCKED_LOAD <= load < 1 for load in loads) > len(loads) / 2:
            backlog.naps_until = now + _NAPS_SECONDS
        return min(max(allowed, _SURPLUS if now < backlog.naps_until else 0), most)

    def _room_past_long_chunks(self, route: Route, own: list[Permit], now: float) -> int:
        """One, if no core has been to a boundary. A few more take ten times the wait each."""
        busy = [permit for permit in own if permit.load >= BLOCKED_LOAD]
        held = [permit for permit in route.permits if not route.lane.idle & permit.bit]
        if not held or now - max(permit.chunk_began() for permit in held) < self.after:
            return 0
        still_for = now - max(permit.chunk_began() for permit in (*held, *busy))
        patience = max(self.after, REVIEW_SECONDS) * 10
        if busy and (still_for < patience or len(busy) >= _SURPLUS):
            return len(own) - len(busy) + 1
        return len(own) + 1

    def forget(self) -> None:
        """The permits have changed."""
        self._backlogs.clear()
        self._steady = set()


def _next_in(queue: RunQueue | None) -> Any:
    """The slot whose turn it is, among those that any worker may run."""
    if queue is None:
        return None
    slot = queue.head()[1]
    if slot.route.seat is None:
        return slot
    others = [slot for slot in queue.split_slots() if slot.route.seat is None]
    return next(iter(queue.calls or others), None)

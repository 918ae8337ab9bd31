"""Turn a request (a mode, a priority, and so on) into the permits that may serve it.

Routes are cached, so entering a mode is a dict lookup. Reconfiguring replaces the Router as a
whole, which makes its routes stale; the new one gives each its successor.
"""

from __future__ import annotations

import copy
import math
from collections import deque
from typing import Any, NamedTuple, TypeVar

from .._placement.layout import Layout, Place
from .._placement.settings import NativeThreads
from ..power import _ROTATING, Plan, PowerMode
from .permits import NO_TEAM, Permit, Team
from .teams import Teams

T = TypeVar("T")

# As a request's `native_threads`: for work that is split over the cores already.
ONE_CORE_EACH = 0

PRIORITIES = ("high", "normal", "low")

_MAX_CACHED = 256
_NOT_EXPRESS = object()
_IMPLIED_PRIORITY: dict[PowerMode | None, str] = {
    PowerMode.HIGH: "high",
    PowerMode.RAND_HIGH: "high",
    PowerMode.LOW: "low",
    PowerMode.RAND_LOW: "low",
}


class ReplacedPool:
    """Another library's thread pool, whose calls come here and expect as many threads."""

    __slots__ = ("threads",)

    def __init__(self, threads: int) -> None:
        self.threads = threads


class Request(NamedTuple):
    """None stands for the runtime's default, whatever that is at the time."""

    mode: PowerMode | None = None
    threads: int | None = None
    cpus: tuple[int, ...] | None = None
    priority: str = "normal"
    shift: int | None = None
    native_threads: NativeThreads | None = None
    max_queue_wait: float | None = None
    # These describe one job, and nothing that it submits inherits them.
    is_map: bool = False
    replaces: ReplacedPool | None = None

    def passed_on(self) -> Request:
        """For a job that is nested in this one's."""
        return self._replace(native_threads=None, is_map=False, replaces=None)

    def within(
        self,
        mode: PowerMode | None,
        threads: int | None,
        cpus: tuple[int, ...] | None,
        priority: str | None,
        native_threads: NativeThreads | None,
        max_queue_wait: float | None,
    ) -> Request:
        """A nested request, which inherits what it omits."""
        return Request(
            mode or self.mode,
            self.threads if threads is None else threads,
            cpus or self.cpus,
            priority or _IMPLIED_PRIORITY.get(mode, self.priority),
            None if mode else self.shift,
            self.native_threads if native_threads is None else native_threads,
            self.max_queue_wait if max_queue_wait is None else max_queue_wait,
        )


class Route:
    __slots__ = (
        *("_joined", "_seats", "_subsets", "lone_loans", "unstaffed_cpus", "is_high", "is_low"),
        *("homes", "teams"),
        *("at_once", "bits", "children", "express_key", "faster", "is_auto", "lane"),
        *("level", "line", "line_is_open", "max_wait", "permits", "places", "plan", "rank"),
        *("request", "rotates", "router", "seat", "sizes_libraries", "spread", "urgency", "width"),
    )

    def __init__(self, router: Router, request: Request) -> None:
        layout = router.layout
        self.router = router
        self.request = request
        self.plan: Plan = layout.plan(*request[:3], request.shift or 0)
        # Whether the shift is still to be fixed, by the next block or job.
        self.rotates = request.shift is None and self.plan.mode in _ROTATING
        by_cpu = router.low if request.priority == "low" else router.main
        is_split = request.is_map or request.native_threads == ONE_CORE_EACH
        places = layout.places(self.plan, request.cpus, is_split=is_split)
        self.places: dict[Permit, Place] = {by_cpu[cpu]: place for cpu, place in places.items()}
        self.bits = sum(permit.bit for permit in self.places)
        self.lane = next(iter(self.places)).lane
        self.rank = 0 if request.priority == "high" else 1  # of its level, in its lane
        self.level = (self.lane.first, self.lane.second)[self.rank]
        self.urgency = PRIORITIES.index(request.priority)  # 0 is the most urgent
        self.is_high, self.is_low = request.priority == "high", request.priority == "low"
        wait = request.max_queue_wait
        wait = layout.settings.max_queue_wait if wait is None else wait
        self.max_wait = None if wait == math.inf else wait
        asked = _native_threads(request.native_threads, layout.settings.native_threads)
        self.sizes_libraries = asked is not None
        self.is_auto = asked == "auto"
        # How many permits a chunk holds, and how many chunks of one job run at once.
        self.width = min(asked, self.plan.threads, len(self.places)) if type(asked) is int else 1
        self.at_once = self.plan.threads // self.width
        rotates = self.plan.mode in _ROTATING
        self.teams = Teams(layout, self.places, {} if rotates else router.ranks)
        size = self.width if self.width > 1 else self.at_once
        self.permits = (
            tuple(self.places) if rotates else self.teams.wake_order(size, is_auto=self.is_auto)
        )
        self.homes = self.teams.homes(size)  # of a wide chunk, or else of a job's slots together
        # For each permit that is slower than others: those, with how many times as fast they are.
        self.faster = self._faster_permits() if self.width == 1 else {}
        ratios = (ratio for others in self.faster.values() for _, ratio in others)
        self.spread = math.floor(max(ratios, default=1))
        # The CPUs of its cores that have no worker, such as each core's second hardware thread.
        cpus = {i for place in self.places.values() for i in place.mask & {*place.cpu.siblings}}
        self.unstaffed_cpus = max(0, min(len(cpus), layout.at_once) - len(self.permits))
        # The short cuts compare this with the lane's `open_to`, which thus tells them at one stroke
        # that the lane is open, that the route is not stale, and that its chunks need one permit.
        self.express_key = router if self.width == 1 else _NOT_EXPRESS
        self.line: deque[Any] = deque()
        self.line_is_open = False
        self.seat: int | None = None
        self._seats: dict[int, Route] = {}
        self._subsets: dict[tuple[int, int], Team] = {}
        self.lone_loans: dict[Permit, Team] = {}  # what `lend` gave the only busy one
        self._joined: dict[object, tuple[Place, tuple[int, ...]]] = {}
        self.children: dict[object, Route] = {}

    def _faster_permits(self) -> dict[Permit, tuple[tuple[Permit, float], ...]]:
        tier_of = self.router.layout.tier_of
        kind_of = {p: (tier_of[self.places[p].cpu.id], s) for p, s in self.teams.speeds.items()}
        ahead = {
            (tier, speed): tuple(
                (permit, its_speed / speed)
                for permit, (its_tier, its_speed) in kind_of.items()
                if its_tier < tier and its_speed > speed
            )
            for tier, speed in set(kind_of.values())
        }
        return {permit: ahead[kind] for permit, kind in kind_of.items() if ahead[kind]}

    def fits(self, bits: int, room: int) -> bool:
        """Whether a chunk can start on permits among ``bits``, taking at most ``room`` of them."""
        return self.width <= room and self.width <= (bits & self.bits).bit_count()

    def has_idle_permit(self) -> bool:
        return bool(self.lane.idle & self.bits) and self.lane.busy < self.lane.limit

    def first_of(self, bits: int) -> Permit:
        """Its first permit among ``bits``, which must have one. Those on loan come last."""
        if self.lane.loans:
            bits = bits & self.bits & ~self.lane.lent() or bits
        for permit in self.permits:
            if bits & permit.bit:
                break
        return permit

    def some_of(self, bits: int, count: int) -> Team:
        """Its first ``count`` permits among ``bits``, or all of those if they are fewer."""
        known = self._subsets.get((bits, count))
        if known is None:
            members = [permit for permit in self.permits if bits & permit.bit][:count]
            known = remember(self._subsets, (bits, count), Team(members))
        return known

    def home_among(self, bits: int, count: int) -> int:
        """The bits of its best group that has ``count`` of ``bits``. All are set if none has."""
        for home in self.homes:
            if (home & bits).bit_count() >= count:
                return home
        return -1

    def loan_for(self, permit: Permit, bits: int, count: int) -> Team:
        """Up to ``count`` of ``bits``, with which an "auto" chunk on this permit's core gains."""
        bits = self.teams.worth_borrowing(permit.core, bits, count) if count > 0 else 0
        return self.some_of(bits, min(count, bits.bit_count())) if bits else NO_TEAM

    def place_of(self, permit: Permit, extras: tuple[Permit, ...]) -> tuple[Place, tuple[int, ...]]:
        """Where a chunk runs that has these other permits' cores too, and its CPUs."""
        known = self._joined.get((permit, extras))
        if known is None:
            team = [self.places[each] for each in (permit, *extras)]
            is_whole = not self.is_auto or len(team) == self.plan.threads
            place = self.router.layout.joined(self.plan, team, is_whole=is_whole)
            cpus = tuple(sorted(each.cpu.id for each in team))
            known = remember(self._joined, (permit, extras), (place, cpus))
        return known

    def for_map(self, is_map: bool = True) -> Route:
        """This route for a map, whose chunks are held to their cores, or for other work."""
        twin = self.children.get(is_map)
        if twin is None:
            twin = self.children[is_map] = self.router.route(self.request._replace(is_map=is_map))
        return twin

    def in_place_of(self, pool: ReplacedPool) -> Route:
        twin = self.children.get(pool)
        if twin is None:
            request = self.request._replace(replaces=pool, max_queue_wait=math.inf)
            twin = remember(self.children, pool, self.router.route(request))
        return twin

    def at_seat(self, seat: int) -> Route:
        """This route narrowed to the plan's core number ``seat``, modulo its threads."""
        narrowed = self._seats.get(seat)
        if narrowed is None:
            narrowed = copy.copy(self)
            permit = list(self.places)[seat % min(self.plan.threads, len(self.places))]
            narrowed.seat, narrowed.permits, narrowed.bits = seat, (permit,), permit.bit
            narrowed.line, narrowed.line_is_open, narrowed.width = deque(), False, 1
            narrowed._subsets, narrowed.lone_loans, narrowed.homes = {}, {}, ()
            self._seats[seat] = narrowed
        return narrowed


def _native_threads(
    asked: NativeThreads | None, default: NativeThreads | None
) -> NativeThreads | None:
    if asked == ONE_CORE_EACH:
        return None if default is None else 1
    return default if asked is None else asked


class Router:
    """The routes of one configuration. Threads may race to fill a cache; either is right."""

    def __init__(
        self, layout: Layout, main: dict[int, Permit], low: dict[int, Permit], ranks: dict[int, int]
    ) -> None:
        self.layout = layout
        self.main = main  # by CPU
        self.low = low
        # By CPU: among equal cores, the lowest is woken first. Those that this runtime has claimed
        # from the host's others are below 0.
        self.ranks = ranks
        self._routes: dict[Request, Route] = {}
        self.default = self.route(Request())

    def successor(self, route: Route) -> Route:
        """The same request under this configuration."""
        if route.router is self:
            return route
        fresh = self.route(route.request)
        return fresh if route.seat is None else fresh.at_seat(route.seat)

    def route(self, request: Request) -> Route:
        route = self._routes.get(request)
        if route is None:
            route = remember(self._routes, request, Route(self, request))
        return route


def remember(cache: dict[Any, T], key: object, value: T) -> T:
    if len(cache) >= _MAX_CACHED:  # Shifts and CPU sets come in endless variety.
        cache.clear()
    cache[key] = value
    return value

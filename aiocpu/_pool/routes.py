"""Turn a request (mode, threads, CPUs, priority) into the lanes that may serve it.

Routes are cached, so entering a mode is a dict lookup. Reconfiguring replaces the Router as a
whole; whoever holds a route of the old one asks it for its successor.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

from ..power import _ROTATING, Plan, PowerMode

if TYPE_CHECKING:
    from .._placement.layout import Layout, Place
    from .lane import Lane
    from .scheduler import Scheduler

_MAX_CACHED = 256
_IMPLIED_PRIORITY: dict[PowerMode | None, str] = {
    PowerMode.HIGH: "high",
    PowerMode.RAND_HIGH: "high",
    PowerMode.LOW: "low",
    PowerMode.RAND_LOW: "low",
}


class Request(NamedTuple):
    """None stands for the runtime's default, whatever that is at the time."""

    mode: PowerMode | None = None
    threads: int | None = None
    cpus: tuple[int, ...] | None = None
    priority: str = "normal"
    shift: int | None = None

    def within(
        self,
        mode: PowerMode | None,
        threads: int | None,
        cpus: tuple[int, ...] | None,
        priority: str | None,
    ) -> Request:
        """A nested request, which inherits what it omits."""
        return Request(
            mode or self.mode,
            self.threads if threads is None else threads,
            cpus or self.cpus,
            priority or _IMPLIED_PRIORITY.get(mode, self.priority),
            None if mode else self.shift,
        )


class Route:
    __slots__ = (
        *("_seats", "bits", "children", "crew", "lanes", "level", "places", "plan"),
        *("request", "rotates", "router", "scheduler", "seat"),
    )

    def __init__(self, router: Router, request: Request) -> None:
        layout = router.layout
        self.router = router
        self.scheduler: Scheduler = router.scheduler
        self.request = request
        self.plan: Plan = layout.plan(*request[:3], request.shift or 0)
        # Whether the shift is still to be fixed, by the next block or job.
        self.rotates = request.shift is None and self.plan.mode in _ROTATING
        low = request.priority == "low"
        self.crew = self.scheduler.low if low else self.scheduler.main
        self.level = self.scheduler.levels[request.priority]
        lanes = router.low_lanes if low else router.main_lanes
        self.places: dict[Lane, Place] = {
            lanes[cpu]: place for cpu, place in layout.places(self.plan, request.cpus).items()
        }
        self.lanes = self._wake_order()
        self.bits = sum(lane.bit for lane in self.lanes)
        self.seat: int | None = None
        self._seats: dict[int, Route] = {}
        self.children: dict[object, Route] = {}

    def _wake_order(self) -> tuple[Lane, ...]:
        """The plan's order, with each run of equal cores rotated by the process's offset."""
        if self.plan.mode in _ROTATING:
            return tuple(self.places)
        tier_of = self.router.layout.tier_of
        seen: dict[tuple[int, ...], int] = {}
        runs: dict[tuple[int, int], list[Lane]] = {}
        for lane, place in self.places.items():
            turn = seen[place.cpu.siblings] = seen.get(place.cpu.siblings, -1) + 1
            runs.setdefault((turn, tier_of[place.cpu.id]), []).append(lane)
        offset = self.router.offset
        return tuple(run[(i + offset) % len(run)] for run in runs.values() for i in range(len(run)))

    def at_seat(self, seat: int) -> Route:
        """This route narrowed to the plan's core number ``seat``, modulo its threads."""
        narrowed = self._seats.get(seat)
        if narrowed is None:
            narrowed = copy.copy(self)
            lane = list(self.places)[seat % min(self.plan.threads, len(self.places))]
            narrowed.seat, narrowed.lanes, narrowed.bits = seat, (lane,), lane.bit
            self._seats[seat] = narrowed
        return narrowed

    def successor(self) -> Route:
        """The same request under the present configuration."""
        route = self.scheduler.router.route(self.request)
        return route if self.seat is None else route.at_seat(self.seat)


class Router:
    """The routes of one configuration. Threads may race to fill a cache; either is right."""

    def __init__(
        self,
        scheduler: Scheduler,
        layout: Layout,
        main_lanes: dict[int, Lane],
        low_lanes: dict[int, Lane],
        offset: int,
    ) -> None:
        self.scheduler = scheduler
        self.layout = layout
        self.main_lanes = main_lanes
        self.low_lanes = low_lanes
        self.offset = offset
        self._routes: dict[Request, Route] = {}
        self.default = self.route(Request())

    def route(self, request: Request) -> Route:
        route = self._routes.get(request)
        if route is None:
            route = remember(self._routes, request, Route(self, request))
        return route


def remember(cache: dict[Any, Route], key: object, route: Route) -> Route:
    if len(cache) >= _MAX_CACHED:  # Shifts and CPU sets come in endless variety.
        cache.clear()
    cache[key] = route
    return route

"""The power mode in force: a context variable per runtime."""

from __future__ import annotations

import itertools
from contextvars import ContextVar

from .._checks import brief
from .._cpulist import format_cpu_list
from .._errors import RuntimeClosed
from .._sched import Route, Scheduler, Slot, remember
from ..power import _ROTATING, _VARIABLE_NAME, Plan
from .options import INHERITED, Power

NOT_STARTED = (
    "this runtime is not started. Use it inside `async with Runtime() as runtime:`, "
    "or `await runtime.start()` first."
)


class Entry:
    """What a `power` block puts in the context. Tasks that start in the block inherit it.

    A block in a generator sets the context of whoever reads that. If the reader abandons it, the
    block ends later, in another task, which cannot reach the reader's context. So it *revokes* its
    entry instead: `route` becomes None, and `outer` is in force wherever this one was.
    """

    __slots__ = ("outer", "route")

    def __init__(self, route: Route, outer: Entry | None) -> None:
        self.route: Route | None = route
        self.outer = outer
        if outer is not None:  # A task that abandons one generator after another keeps no chain.
            outer.outer = standing(outer.outer)


def standing(entry: Entry | None) -> Entry | None:
    """That entry, or the nearest outside it that has not been revoked."""
    while entry is not None and entry.route is None:
        entry = entry.outer
    return entry


class Modes:
    def __init__(self, rotate_every: int) -> None:
        self.entered: ContextVar[Entry | None] = ContextVar(_VARIABLE_NAME, default=None)
        self.scheduler: Scheduler | None = None
        self._rotate_every = rotate_every
        self._counters = {mode: itertools.count() for mode in _ROTATING}
        self._entries = dict.fromkeys(_ROTATING, 0)  # each counter's next value, for looking

    def _entered_route(self) -> Route | None:
        entry = standing(self.entered.get())
        return None if entry is None else entry.route

    def in_force(self) -> Route:
        scheduler = self.scheduler
        if scheduler is None:
            raise RuntimeClosed(NOT_STARTED)
        route = self._entered_route()
        if route is None:
            return scheduler.router.default
        return route if route.router is scheduler.router else scheduler.router.successor(route)

    def nested(self, power: Power) -> Route:
        """The route for ``power`` within the mode in force. Its shift may still be open."""
        outer = self.in_force()
        if self.scheduler is not None and self.scheduler.refusal is not None:
            raise RuntimeClosed(self.scheduler.refusal)
        return self._within(outer, power)

    @staticmethod
    def _within(outer: Route, power: Power) -> Route:
        if power is INHERITED:
            return outer
        route = outer.children.get(power)
        if route is None:
            cpus, usable = power[2], outer.router.layout.usable
            if cpus is not None and usable.isdisjoint(cpus):
                raise ValueError(
                    f"cpus={brief(list(cpus))} leaves nothing to run on: this runtime has CPUs "
                    f"{format_cpu_list(sorted(usable))}. Choose among those, or omit cpus=."
                )
            request = outer.request.within(*power)
            route = remember(outer.children, power, outer.router.route(request))
        return route

    def for_job(self, power: Power) -> Route:
        scheduler = self.scheduler
        if scheduler is not None and scheduler.refusal is None:  # `nested`, if it is cached
            entry = self.entered.get()
            outer = scheduler.router.default if entry is None else entry.route
            route = outer if outer is None or power is INHERITED else outer.children.get(power)
            if route is not None and route.router is scheduler.router and not route.rotates:
                return route
        route = self.nested(power)
        return self.rotated(route) if route.rotates else route

    def for_nested_job(self, power: Power, outer: Slot | None) -> Route:
        """It is a part of accepted work, so closing does not refuse it."""
        route = self.in_force()
        if outer is not None and self._entered_route() is None:
            route = route.router.route(outer.route.request.passed_on())
        route = self._within(route, power)
        return self.rotated(route) if route.rotates else route

    def for_block(self, power: Power, *, is_accepted: bool = False) -> Route:
        """Naming a RAND mode fixes its shift for the block; as the default, it moves job by job."""
        route = self._within(self.in_force(), power) if is_accepted else self.nested(power)
        return self.rotated(route) if route.rotates and power[0] is not None else route

    def rotated(self, route: Route) -> Route:
        """Fix the shift of a RAND route, which counts as an entry."""
        entries = next(self._counters[route.plan.requested])
        self._entries[route.plan.requested] = entries + 1
        return self._shifted(route, entries)

    def _shifted(self, route: Route, entries: int) -> Route:
        return route.router.route(route.request._replace(shift=entries // self._rotate_every))

    def plan_of(self, route: Route) -> Plan:
        if route.rotates:
            route = self._shifted(route, self._entries[route.plan.requested])
        return route.plan

"""The power mode in force: a context variable per runtime, and the blocks that set it."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterable
from contextvars import ContextVar, Token

from ._checks import one_of, optional_number
from ._cpulist import cpu_ids, format_cpu_list
from ._errors import AiocpuWarning, RuntimeClosed
from ._pool.routes import Route, remember
from ._pool.scheduler import Scheduler
from .power import _ROTATING, Plan, PowerMode

NOT_STARTED = (
    "this runtime is not started. Use it inside `async with Runtime() as runtime:`, "
    "or `await runtime.start()` first."
)

Options = tuple[PowerMode | None, int | None, tuple[int, ...] | None, str | None]

_ONLY_A_MODE: dict[object, Options] = {m: (m, None, None, None) for m in (None, *PowerMode)}


def check_options(
    mode: PowerMode | str | None,
    threads: int | None,
    cpus: Iterable[int] | str | None,
    priority: str | None,
) -> Options:
    if threads is None and cpus is None and priority is None:
        try:
            return _ONLY_A_MODE[mode]
        except (KeyError, TypeError):
            pass
    if mode is not None:
        mode = PowerMode(mode)
    if threads is not None and not (type(threads) is int and threads >= 0):
        threads = optional_number("threads", threads, 0)
    if priority is not None:
        priority = one_of("priority", priority, ("high", "normal", "low"))
    return mode, threads, None if cpus is None else cpu_ids("cpus", cpus), priority


class Modes:
    def __init__(self, rotate_every: int) -> None:
        self.entered: ContextVar[Route | None] = ContextVar("aiocpu.power", default=None)
        self.scheduler: Scheduler | None = None
        self._rotate_every = rotate_every
        self._entries = dict.fromkeys(_ROTATING, 0)
        self._lock = threading.Lock()

    def in_force(self) -> Route:
        scheduler = self.scheduler
        if scheduler is None:
            raise RuntimeClosed(NOT_STARTED)
        route = self.entered.get()
        if route is None:
            return scheduler.router.default
        return route if route.router is scheduler.router else route.successor()

    def nested(self, options: Options) -> Route:
        """The route for ``options`` within the mode in force. Its shift may still be open."""
        outer = self.in_force()
        if outer.scheduler.refusal is not None:
            raise RuntimeClosed(outer.scheduler.refusal)
        route = outer.children.get(options)
        if route is None:
            cpus, usable = options[2], outer.router.layout.usable
            if cpus is not None and usable.isdisjoint(cpus):
                raise ValueError(
                    f"cpus={list(cpus)!r:.80} leaves nothing to run on: this runtime has CPUs "
                    f"{format_cpu_list(sorted(usable))}. Choose among those, or omit cpus=."
                )
            request = outer.request.within(*options)
            route = remember(outer.children, options, outer.router.route(request))
        return route

    def for_job(
        self, mode: PowerMode | str | None, threads: int | None, priority: str | None
    ) -> Route:
        if mode is None and threads is None and priority is None:
            route = self.in_force()
            if route.scheduler.refusal is not None:
                raise RuntimeClosed(route.scheduler.refusal)
        else:
            route = self.nested(check_options(mode, threads, None, priority))
        return self.rotated(route) if route.rotates else route

    def rotated(self, route: Route, *, count: bool = True) -> Route:
        """Fix the shift of a RAND route. Unless only looking, that counts as an entry."""
        with self._lock:
            entries = self._entries[route.plan.requested]
            self._entries[route.plan.requested] += count
        return route.router.route(route.request._replace(shift=entries // self._rotate_every))

    def on_entry(self, route: Route, options: Options) -> Route:
        """Naming a RAND mode fixes its shift for the block; as the default, it moves job by job."""
        return self.rotated(route) if route.rotates and options[0] is not None else route

    def plan_of(self, route: Route) -> Plan:
        return self.rotated(route, count=False).plan if route.rotates else route.plan


class PowerBlock:
    """What `Runtime.power` returns: a context manager for ``async with`` or plain ``with``."""

    __slots__ = ("_modes", "_options", "_token")

    def __init__(self, modes: Modes, options: Options) -> None:
        self._modes = modes
        self._options = options
        self._token: Token[Route | None] | None = None

    def __enter__(self) -> Plan:
        if self._token is not None:
            raise RuntimeError("this power block is already entered. Call runtime.power() again.")
        modes = self._modes
        route = modes.in_force().children.get(self._options)
        if route is None or route.rotates or route.scheduler.refusal is not None:
            route = modes.on_entry(modes.nested(self._options), self._options)
        self._token = modes.entered.set(route)
        return modes.plan_of(route) if route.rotates else route.plan

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if self._token is not None:
                self._modes.entered.reset(self._token)
        except ValueError:
            warnings.warn(
                "a runtime.power() block was left from another task than the one that entered it, "
                "as happens to an abandoned generator, so its mode stays in force there. "
                "In generators, pass mode= to each call instead.",
                AiocpuWarning,
                stacklevel=2,
            )
        self._token = None

    async def __aenter__(self) -> Plan:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

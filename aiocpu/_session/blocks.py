"""The blocks that set the power mode in force."""

from __future__ import annotations

import warnings
from contextvars import Token

from .._errors import AiocpuWarning
from .._sched import Route
from ..power import Plan
from .options import Power
from .session import Session


class PowerBlock:
    """What `Runtime.power` returns: a context manager for ``async with`` or plain ``with``."""

    __slots__ = ("_power", "_session", "_token")

    def __init__(self, session: Session, power: Power) -> None:
        self._session = session
        self._power = power
        self._token: Token[Route | None] | None = None

    def __enter__(self) -> Plan:
        if self._token is not None:
            raise RuntimeError("this power block is already entered. Call runtime.power() again.")
        modes = self._session.modes
        if self._session.needs_start:
            self._session.wake()
        route = modes.in_force().children.get(self._power)
        if route is None or route.rotates or modes.scheduler is None or modes.scheduler.refusal:
            is_on_worker = self._session.pool().own_worker() is not None
            route = modes.for_block(self._power, is_accepted=is_on_worker)
        self._token = modes.entered.set(route)
        return modes.plan_of(route) if route.rotates else route.plan

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if self._token is not None:
                self._session.modes.entered.reset(self._token)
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
        if self._session.needs_start:
            await self._session.start(for_a_call=True)
        return self.__enter__()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

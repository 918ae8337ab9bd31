"""The blocks that set the power mode in force."""

from __future__ import annotations

from contextvars import Token

from ..power import Plan
from .modes import Entry, standing
from .options import Power
from .session import Session


class PowerBlock:
    """What `Runtime.power` returns: a context manager for ``async with`` or plain ``with``."""

    __slots__ = ("_entry", "_power", "_session", "_token")

    def __init__(self, session: Session, power: Power) -> None:
        self._session = session
        self._power = power
        self._token: Token[Entry | None] | None = None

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
        self._entry = Entry(route, standing(modes.entered.get()))
        self._token = modes.entered.set(self._entry)
        return modes.plan_of(route) if route.rotates else route.plan

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        token, self._token = self._token, None
        if token is None:
            return
        entered, entry = self._session.modes.entered, self._entry
        innermost = entered.get()
        # Entries inside this one are those of generators that the block has left suspended, and end
        # with it. But if this block is a closing generator's, they are its reader's, and stay.
        while innermost not in (None, entry) and kind is not GeneratorExit:
            innermost = innermost and innermost.outer
        try:
            if innermost is entry:
                entered.reset(token)
                entry.outer = None  # The tasks that it has started keep its mode for good.
                return
        except ValueError:  # This is a copy of the context in which the block began.
            pass
        entry.route = None

    async def __aenter__(self) -> Plan:
        if self._session.needs_start:
            await self._session.start(for_a_call=True)
        return self.__enter__()

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

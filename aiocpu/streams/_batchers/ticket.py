"""One caller's item, from its call to its answer."""

from __future__ import annotations

import asyncio
from typing import Any

from ..._clock import perf_counter
from ..._error_copies import copy_error
from ..._loop.waiting import resolve
from ..._sched import Route


class Ticket:
    __slots__ = (
        *("arrived", "batch", "caller", "error", "is_looping", "item", "iteration", "key"),
        *("result", "route", "urgency", "waiter"),
    )

    # `gathering.Auto` sets these.
    caller: Any  # a weak reference to its task
    is_looping: bool  # whether that called again as soon as it had its last answer
    iteration: int  # of the loop, in which it came

    def __init__(self, item: Any, key: Any, route: Route, waiter: asyncio.Future[None]) -> None:
        self.item = item
        self.key = key
        self.route = route  # of a batch in which it is the most urgent
        self.urgency = route.urgency
        self.waiter = waiter
        self.arrived = perf_counter()
        self.batch: Any = None  # while it is in one
        self.result: Any = None
        self.error: BaseException | None = None

    def resolve(self, result: Any, error: BaseException | None) -> bool:
        """Return whether the caller is still there."""
        if self.waiter.done():
            return False
        self.result, self.error = result, None if error is None else copy_error(error)
        resolve(self.waiter)
        return True

"""A batcher's waiting items, and which of them form the next batch.

The oldest item is in every batch that is formed, so none can starve.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Callable
from numbers import Real
from typing import Any

from .._checks import require_sync
from .._loop.waiting import resolve
from ._limits import BatchLimits

_BATCHES_SORTED = 16  # How far down the queue to look for like-sized items.


class Ticket:
    """One caller's item."""

    __slots__ = ("arrived", "batch", "error", "item", "key", "result", "waiter")

    def __init__(self, item: Any, key: Any, arrived: float, waiter: asyncio.Future[None]) -> None:
        self.item = item
        self.key = key
        self.arrived = arrived
        self.waiter = waiter
        self.batch: Any = None  # once it is in one
        self.result: Any = None
        self.error: BaseException | None = None

    def resolve(self, result: Any, error: BaseException | None) -> bool:
        """Return whether the caller is still there."""
        if self.waiter.done():
            return False
        self.result, self.error = result, error
        resolve(self.waiter)
        return True


class WaitingRoom:
    def __init__(self, limits: BatchLimits, sort_key: Callable[[Any], Any] | None) -> None:
        if sort_key is not None:
            require_sync(sort_key, "sort_key")
        self.limits = limits
        self.sort_key = sort_key
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()

    def first(self) -> Ticket | None:
        for ticket in self.tickets:
            if not ticket.waiter.done():
                return ticket
        return None

    def oldest(self, count: int) -> list[Ticket]:
        present = (ticket for ticket in self.tickets if not ticket.waiter.done())
        return list(itertools.islice(present, min(count, len(self.tickets))))

    def is_full(self) -> bool:
        if self.limits.cost is None:
            return len(self.tickets) >= self.limits.size
        return self.limits.is_full([ticket.item for ticket in self.oldest(self.limits.size)])

    def choose(self) -> list[Ticket]:
        """The next batch. It calls users' functions, so it may raise."""
        limits = self.limits
        candidates = self.oldest(limits.size) if self.sort_key is None else self._like_the_oldest()
        if limits.cost is not None:
            items: list[Any] = []
            for ticket in candidates:
                if not limits.admits(items, ticket.item):
                    break
                items.append(ticket.item)
            del candidates[len(items) :]
        return candidates if self.sort_key is None else sorted(candidates, key=lambda t: t.key)

    def _like_the_oldest(self) -> list[Ticket]:
        """The oldest item, then its neighbours in key order, nearest first."""
        size = self.limits.size
        tickets = self.oldest(size * _BATCHES_SORTED)
        if not tickets:
            return []
        oldest = tickets[0]
        tickets.sort(key=lambda ticket: ticket.key)
        at = tickets.index(oldest)
        if all(isinstance(ticket.key, Real) for ticket in tickets):
            return sorted(tickets, key=lambda ticket: abs(ticket.key - oldest.key))[:size]
        # Other keys have an order and no distance. The sort is stable, so its equals follow it.
        equal = [ticket for ticket in tickets[at:] if ticket.key == oldest.key]
        ranks = sorted(range(len(tickets)), key=lambda rank: abs(rank - at))
        return list(dict.fromkeys([*equal, *(tickets[rank] for rank in ranks)]))[:size]

"""A batcher's waiting items of one priority, and which of them form their next batch.

The oldest item is in every batch that is formed, so none can starve. An item whose own key or cost
is bad is refused as it comes. But two items may each be fine alone, and have keys that do not
compare, or a cost that raises for the pair. Neither is to blame, so it is logged and fails nobody.
"""

from __future__ import annotations

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable
from numbers import Real
from typing import Any

from ..._checks import brief, name_of, require_sync
from ..._reporting import add_note, awaitable_error, log
from .._limits import SMALL_BATCH, BatchLimits, look_delay, next_look
from .ticket import Ticket

_BATCHES_SORTED = 16  # How far down the queue to look for like-sized items.

_NO_ORDER = "the keys from sort_key %s do not compare, so their items are batched as they came"
_NO_COST = "cost %s raised for items that are each acceptable alone, so they are kept apart"


class WaitingRoom:
    def __init__(
        self, limits: BatchLimits, sort_key: Callable[[Any], Any] | None, logged: set[str]
    ) -> None:
        if sort_key is not None:
            require_sync(sort_key, "sort_key")
        self.limits = limits
        self.sort_key = sort_key
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()
        self.look_again_at = math.inf  # when to ask `is_full` again, if it has put off looking
        self._checked = 0  # how many were waiting when it last looked
        self._logged = logged  # the batcher's rooms share it

    def key_for(self, item: Any) -> Any:
        """Raise if the item could be in no batch."""
        sort_key, cost = self.sort_key, self.limits.cost
        key = None
        if sort_key is not None:
            key = _ask(sort_key, item)
            _require_order("sort_key", sort_key, item, key, key, "a number, a string or a tuple")
        if cost is not None:
            try:
                amount = _ask(cost, [item])
            except Exception as error:
                add_note(error, f"aiocpu: raised by cost {name_of(cost)}, which is given a list")
                raise
            _require_order("cost", cost, item, amount, self.limits.max_cost, "a number")
        return key

    def put_back(self, ticket: Ticket) -> None:
        """It leaves a batch that has not begun, and is again the oldest here."""
        self.tickets[ticket] = ticket.batch = None
        self.tickets.move_to_end(ticket, last=False)

    def first(self) -> Ticket | None:
        for ticket in self.tickets:
            if not ticket.waiter.done():
                return ticket
            return next(iter(self.oldest(1)), None)
        return None

    def oldest(self, count: int) -> list[Ticket]:
        """Those whose callers have left are dropped, so that they are passed over only once."""
        present: list[Ticket] = []
        gone: list[Ticket] = []
        for ticket in self.tickets:
            (gone if ticket.waiter.done() else present).append(ticket)
            if len(present) == count:
                break
        for ticket in gone:
            del self.tickets[ticket]
        return present

    def is_full(self, now: float) -> bool:
        waiting = len(self.tickets)
        if waiting >= self.limits.size or self.limits.cost is None:
            return waiting >= self.limits.size
        # Calling `cost` on a large batch after every item would take quadratic time. So it waits
        # for the batch to grow by a share of its size, or for a short delay.
        if SMALL_BATCH < waiting < next_look(self._checked):
            self.look_again_at = min(self.look_again_at, now + look_delay(waiting))
            if now < self.look_again_at:
                return False
        count, self._checked, self.look_again_at = SMALL_BATCH, waiting, math.inf
        try:
            while not self.limits.is_at_max_cost([ticket.item for ticket in self.oldest(count)]):
                if count >= waiting:
                    return False
                count *= 4
        except Exception as error:
            self._log_once(_NO_COST, self.limits.cost, error)
        return True

    def choose(self) -> list[Ticket]:
        """The next batch."""
        size = self.limits.size
        self._checked, self.look_again_at = 0, math.inf
        if self.sort_key is None:
            return self._first_come()
        if self.limits.cost is not None and size > SMALL_BATCH:
            size = min(size, max(SMALL_BATCH, 2 * len(self._first_come())))
        try:
            chosen = self._fitting(self._like_the_oldest(size))
            return sorted(chosen, key=lambda ticket: ticket.key)
        except Exception as error:
            self._log_once(_NO_ORDER, self.sort_key, error)
            return self._first_come()

    def top_up(self, chosen: list[Ticket], surcharge: float | None) -> list[Ticket]:
        """A more urgent batch, with as many of these as fit, within a multiple of its cost."""
        cost, room = self.limits.cost, self.limits.size - len(chosen)
        if cost is None or not room:
            return chosen + self.oldest(room) if room else chosen
        try:
            items = [ticket.item for ticket in chosen]
            limit = self.limits.max_cost
            if surcharge is not None:
                limit = min(limit, surcharge * cost(items[:]))
            for ticket in self.oldest(SMALL_BATCH):
                if len(items) < self.limits.size and cost([*items, ticket.item]) <= limit:
                    chosen.append(ticket)
                    items.append(ticket.item)
        except Exception as error:
            self._log_once(_NO_COST, cost, error)
        return chosen

    def _first_come(self) -> list[Ticket]:
        size = self.limits.size
        if self.limits.cost is None:
            return self.oldest(size)
        chosen: list[Ticket] = []
        while True:
            count = min(size, max(SMALL_BATCH, 2 * len(chosen)))
            chosen = self._fitting(self.oldest(count), len(chosen))
            if len(chosen) < count or count == size:
                return chosen

    def _fitting(self, tickets: list[Ticket], known: int = 0) -> list[Ticket]:
        count, error = self.limits.fitting([ticket.item for ticket in tickets], known)
        if error is not None:
            self._log_once(_NO_COST, self.limits.cost, error)
        return tickets[:count]

    def _like_the_oldest(self, size: int) -> list[Ticket]:
        """The oldest item, then its neighbours in key order, nearest first."""
        tickets = self.oldest(size * _BATCHES_SORTED)
        if not tickets:
            return []
        oldest = tickets[0]
        tickets.sort(key=lambda ticket: ticket.key)
        if all(isinstance(ticket.key, Real) for ticket in tickets):
            nearest = sorted(tickets, key=lambda ticket: abs(ticket.key - oldest.key))
        else:
            # Keys such as strings have no distance, so go by position in the sorted list. Equal
            # keys come first. The sort is stable, so those all lie after the oldest.
            at = tickets.index(oldest)
            ranks = sorted(range(len(tickets)), key=lambda rank: abs(rank - at))
            nearest = [ticket for ticket in tickets[at:] if ticket.key == oldest.key]
            nearest += (tickets[rank] for rank in ranks)
        # A key of NaN is not even near itself, so the oldest is put first by hand.
        return list(dict.fromkeys([oldest, *nearest[: 2 * size]]))[:size]

    def _log_once(self, message: str, fn: object, error: BaseException) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log(message, name_of(fn), error=error)


def _ask(fn: Callable[[Any], Any], argument: Any) -> Any:
    try:
        return fn(argument)
    except (StopIteration, asyncio.CancelledError) as error:
        raise awaitable_error(error, fn) from error


def _require_order(role: str, fn: object, item: Any, value: Any, other: Any, cure: str) -> None:
    try:
        bool(value < other)
    except Exception as error:
        raise TypeError(
            f"{role} {name_of(fn)} gave {brief(value)} for the item {brief(item)}, and that has no "
            f"order ({error}). Have it return {cure}."
        ) from error

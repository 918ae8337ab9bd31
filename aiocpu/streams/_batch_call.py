"""One batch of a batcher, as a job."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from .._checks import name_of
from .._pool.job import Call, awaitable_error
from .._pool.waiting import Signal

if TYPE_CHECKING:
    from .._pool.lane import Lane
    from .._pool.outbox import Outbox
    from .._pool.routes import Route
    from ._waiting_room import Ticket


class Batch(Call):
    __slots__ = ("ended", "on_arrival", "tickets")

    def __init__(
        self,
        fn: Callable[..., Any],
        tickets: list[Ticket],
        route: Route,
        outbox: Outbox,
        on_arrival: Callable[[Batch], None],
    ) -> None:
        super().__init__(fn, (), route, outbox, outbox.loop.create_future())
        self.tickets = tickets
        self.on_arrival = on_arrival
        self.ended = Signal(outbox.loop)

    def execute(self, lane: Lane) -> int:
        # The last moment at which a cancelled item can be left out.
        tickets = self.tickets = [t for t in self.tickets if not t.waiter.cancelled()]
        if self.stopped or not tickets:
            return 0
        try:
            self.result = self.context.run(_call, self.fn, [ticket.item for ticket in tickets])
        except BaseException as error:
            self.fail(awaitable_error(error, self.fn), lane)
        return len(tickets)

    def arrive(self) -> None:
        self.ended.wake()
        self.on_arrival(self)


def _call(fn: Callable[[list[Any]], Any], items: list[Any]) -> list[Any]:
    expected = len(items)
    results = fn(items)
    if isinstance(results, Iterable) and not isinstance(results, Mapping | set | str | bytes):
        results = list(results)
        if len(results) == expected:
            return results
    found = f"{len(results)} results" if type(results) is list else f"a {type(results).__name__}"
    raise ValueError(
        f"{name_of(fn)} returned {found} for a batch of {expected}. "
        "It must return a list with one result per item, in order."
    )

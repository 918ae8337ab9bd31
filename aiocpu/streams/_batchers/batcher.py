"""Gather single items from many callers into batches, each of which is one call on a worker."""

from __future__ import annotations

import asyncio
import contextlib
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar

from ..._checks import brief, flag, name_or, optional_number, require_sync
from ..._errors import Overloaded, RuntimeClosed
from ..._exports import export
from ..._loop.scopes import in_cancelled_scope, raise_if_cancelled
from ..._loop.waiting import is_orphan, wait_shielded
from ..._sched import Route, remember
from ..._session.options import Options
from ..._session.session import Session
from ..._workers.observing.stats import BatcherStats
from .._limits import BatchLimits
from .backlog import Backlog
from .batch import BatchRunner
from .driver import Driver, Tally
from .gathering import Auto, Timed
from .ticket import Ticket

T = TypeVar("T")
R = TypeVar("R")

_NOT_OPEN = "this batcher is not open. Call it inside `async with runtime.batcher(fn) as infer:`."


@export
class Batcher(Generic[T, R]):
    """From `Runtime.batcher`: inside ``async with``, ``await batcher(item)`` gives its result.

    An item has its caller's priority and ``max_queue_wait``, and urgent items go first. By default
    an idle batcher starts at once, and callers that call in a loop advance together. An error fails
    that batch alone; with ``item_errors``, a result that is an Exception fails its own caller. A
    cancelled item that has not started never runs; if its batch is running, the cancellation waits
    for it.
    """

    _route: Route  # of its block, with its options
    _driver: Driver

    def __init__(
        self,
        fn: Callable[[list[T]], Iterable[R]],
        options: Options,
        session: Session,
        *,
        max_size: int,
        max_wait: float | str | None,
        concurrency: int | None,
        name: str | None,
        max_cost: float | None,
        cost: Callable[[list[T]], float] | None,
        sort_key: Callable[[T], Any] | None,
        max_pending: int | None,
        item_errors: bool,
    ) -> None:
        require_sync(fn)
        self._name = name_or(name, fn)
        limits = BatchLimits("max_size", max_size, _seconds(max_wait), max_cost, cost)
        backlog = self._backlog = Backlog(limits, sort_key)
        backlog.shared_allowance = optional_number("concurrency", concurrency)
        self._gathering = (
            Auto(backlog) if limits.max_wait is None else Timed(backlog, limits.max_wait)
        )
        item_errors = flag("item_errors", item_errors)
        self._runner = BatchRunner(fn, isolate=options.isolate, item_errors=item_errors)
        self._max_pending = optional_number("max_pending", max_pending)
        self._options = options
        self._session = session
        self._reservation = _Reservation(self)
        self._routes: dict[Route, Route] = {}  # for a caller's route, its items'
        self._tally = Tally()
        self._was_entered = self._is_open = False

    def stats(self) -> BatcherStats:
        """A snapshot of its counters. Any thread may take one."""
        tally = self._tally
        return BatcherStats(
            name=self._name,
            pending=self._backlog.count_waiting(),
            rejected=tally.rejected,
            batches=tally.batches,
            items=tally.items,
            wait_seconds=tally.wait_seconds,
            max_wait_seconds=tally.max_wait_seconds,
        )

    async def __aenter__(self) -> Self:
        """Open the batcher, once. Its function runs in the context in force here."""
        if self._was_entered:
            raise RuntimeError(
                "this batcher has been entered before. Call runtime.batcher() again."
            )
        session, backlog = self._session, self._backlog
        if session.needs_start:
            await session.start(for_a_call=True)
        self._route = session.modes.for_block(self._options.power)
        # Whoever caps the threads may count on that, as for a model that is not thread-safe.
        if backlog.shared_allowance is None and self._route.request.threads:
            backlog.shared_allowance = 0
        self._driver = Driver(
            self._name, self._runner, backlog, self._gathering, self._tally, session
        )
        scheduler = self._driver.scheduler
        if self._max_pending is None and scheduler.max_pending is not None:
            self._max_pending = max(scheduler.max_pending, backlog.limits.size)
        scheduler.reserve(self._reservation)
        session.batchers[self._reservation] = self._reservation.stats
        self._was_entered = self._is_open = True
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        """Run the accepted items. If cancelled, fail them instead, after the running batches."""
        self._is_open = False
        driver, batches = self._driver, self._backlog.batches
        is_cut_short = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
        try:
            if not (is_cut_short or is_orphan(driver.loop)):
                driver.hurry()
                while batches:
                    await driver.batch_ended.wait()
        finally:
            closed = RuntimeClosed("the batcher's block was cancelled before this item's result.")
            driver.scheduler.unreserve(self._reservation)
            if self._session.batchers.pop(self._reservation, None):
                self._session.totals.add_closed("batcher", self.stats())
            for batch in list(batches):
                driver.scheduler.cancel(batch, closed)
            if not is_orphan(driver.loop):
                for room in self._backlog.rooms:
                    driver.fail(list(room.tickets), closed)
                driver.advance()
                try:
                    await wait_shielded(lambda: not batches, driver.batch_ended.wait)
                finally:
                    if not batches:
                        self._runner.release()

    async def __call__(self, item: T) -> R:
        """Add ``item`` to a batch, and return its result."""
        if self._is_open and in_cancelled_scope(self._driver.loop):
            await raise_if_cancelled()
        ticket, driver = self._ticket_for(item), self._driver
        try:
            driver.add(ticket)
            await ticket.waiter
        except BaseException:
            if not is_orphan(driver.loop):
                driver.withdraw(ticket)
                # A batch that has begun may be using the item, so the caller must wait for it.
                if (batch := ticket.batch) and batch.running and not self._options.abandon:
                    await wait_shielded(lambda: batch.finished, driver.batch_ended.wait)
            raise
        if ticket.error is not None:
            try:
                raise ticket.error
            finally:
                ticket.error = None  # Its traceback holds this frame, which would make a cycle.
        result: R = ticket.result
        return result

    def _ticket_for(self, item: T) -> Ticket:
        if not self._is_open:
            raise RuntimeClosed(_NOT_OPEN)
        driver, backlog = self._driver, self._backlog
        if asyncio._get_running_loop() is not driver.loop:
            raise RuntimeError("this batcher was entered on another loop. Open one on each loop.")
        callers = self._session.modes.in_force()
        route = self._routes.get(callers) or remember(self._routes, callers, self._join(callers))
        is_bounded = self._max_pending is not None and driver.scheduler.refusal is None
        if is_bounded and (ahead := backlog.count_waiting(route.urgency)) >= self._max_pending:  # type: ignore[operator]
            driver.count_refusals(route, 1)
            raise Overloaded(
                f"{ahead} items of this priority or a higher one are waiting for {self._name}, "
                f"which is max_pending={self._max_pending}. Retry later, or raise max_pending."
            )
        return Ticket(item, backlog.rooms[0].key_for(item), route, driver.loop.create_future())

    def _join(self, callers: Route) -> Route:
        """The batcher's own route, with what an item takes from its caller's."""
        request, theirs = self._route.request, callers.request
        mode, _, _, priority, _, _ = self._options.power
        if mode is None and priority is None:
            request = request._replace(priority=theirs.priority)
            if request.mode is None:
                request = request._replace(mode=theirs.mode, shift=theirs.shift)
        if request.native_threads is None:
            request = request._replace(native_threads=theirs.native_threads)
        if theirs.max_queue_wait is not None:
            request = request._replace(max_queue_wait=theirs.max_queue_wait)
        return self._driver.scheduler.router.route(request)


def _seconds(max_wait: float | str | None) -> float | None:
    """None stands for "auto"."""
    if not isinstance(max_wait, str):
        return math.inf if max_wait is None else max_wait
    if max_wait.lower() != "auto":
        raise TypeError(f'max_wait={brief(max_wait)} is text. Pass "auto", or a number of seconds.')
    return None


class _Reservation:
    """Makes closing wait for a batcher's items, if its loop is running and so can submit them."""

    def __init__(self, batcher: Batcher[Any, Any]) -> None:
        self._batcher = weakref.ref(batcher)  # so that a dead loop can be collected

    def is_outstanding(self) -> bool:
        batcher = self._batcher()
        return (
            batcher is not None
            and bool(batcher._backlog.count_in_rooms())
            and batcher._driver.loop.is_running()
        )

    def stats(self) -> tuple[BatcherStats, int] | None:
        batcher = self._batcher()
        if batcher is None:
            return None
        return batcher.stats(), len(batcher._backlog.queued_batches())

    def hurry(self) -> None:
        if (batcher := self._batcher()) is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                batcher._driver.loop.call_soon_threadsafe(batcher._driver.hurry)

"""Gather single items from many callers into batches, each of which is one call on a worker."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar

from ..._checks import name_of, optional_number, require_sync
from ..._errors import Overloaded, RuntimeClosed
from ..._exports import export
from ..._loop.outbox import Outbox
from ..._loop.scopes import in_cancelled_scope, raise_if_cancelled
from ..._loop.waiting import Wakeup, is_orphan, wait_shielded
from ..._reporting import awaitable_error, log_unheard
from ..._sched import Route
from ..._session.options import Options
from ..._session.session import Session
from ..._workers.observing.stats import BatcherStats
from .batch import Batch, BatchRunner
from .waiting_room import Ticket, WaitingRoom

T = TypeVar("T")
R = TypeVar("R")

_NOT_OPEN = "this batcher is not open. Call it inside `async with runtime.batcher(fn) as infer:`."


@export
class Batcher(Generic[T, R]):
    """From `Runtime.batcher`: inside ``async with``, ``await batcher(item)`` gives its result.

    A batch starts when it is full or its oldest item has waited ``max_wait``, and one of the plan's
    threads is free of this batcher's other batches. An error fails that batch alone; with
    ``item_errors``, a result that is an Exception fails its own caller. A cancelled item that has
    not started never runs; if its batch is running, the cancellation waits for it.
    """

    _route: Route
    _outbox: Outbox

    def __init__(
        self,
        fn: Callable[[list[T]], Iterable[R]],
        room: WaitingRoom,
        max_pending: int | None,
        item_errors: bool,
        options: Options,
        session: Session,
    ) -> None:
        require_sync(fn)
        self._fn = fn
        self._runner = BatchRunner(fn, isolate=options.isolate, item_errors=item_errors)
        self._room = room
        self._max_pending = optional_number("max_pending", max_pending)
        self._options = options
        self._session = session
        self._reservation = _Reservation(self)
        self._batches: set[Batch] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._deadline: float | None = None
        self._timed_out_at = -math.inf
        self._was_entered = self._is_open = self._is_hurrying = False
        self._rejected = self._batches_run = self._items_run = 0

    def stats(self) -> BatcherStats:
        """A snapshot of its counters. Any thread may take one."""
        return BatcherStats(
            name=name_of(self._fn),
            pending=self._waiting(),
            rejected=self._rejected,
            batches=self._batches_run,
            items=self._items_run,
        )

    async def __aenter__(self) -> Self:
        """Open the batcher, once. Its function runs in the mode and context in force here."""
        if self._was_entered:
            raise RuntimeError(
                "this batcher has been entered before. Call runtime.batcher() again."
            )
        if self._session.needs_start:
            await self._session.start(for_a_call=True)
        self._route = self._session.modes.for_block(self._options.power)
        self._outbox = self._session.outbox()
        self._scheduler = self._outbox.scheduler
        if self._max_pending is None and (limit := self._scheduler.max_pending) is not None:
            self._max_pending = max(limit, self._room.limits.size)
        self._context = contextvars.copy_context()
        self._changed = Wakeup(self._outbox.loop)
        self._scheduler.reserve(self._reservation)
        self._session.batchers[self._reservation] = self._reservation.stats
        self._was_entered = self._is_open = True
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        """Run the accepted items. If cancelled, fail them instead, after the running batches."""
        self._is_open = False
        loop = self._outbox.loop
        try:
            if not (
                isinstance(error, asyncio.CancelledError | KeyboardInterrupt) or is_orphan(loop)
            ):
                self._hurry()
                while self._batches:
                    await self._changed.wait()
        finally:
            closed = RuntimeClosed("the batcher's block was cancelled before this item's result.")
            self._scheduler.unreserve(self._reservation)
            if self._session.batchers.pop(self._reservation, None):
                self._session.totals.add_batcher(self.stats())
            for batch in list(self._batches):
                self._scheduler.cancel(batch, closed)
            if not is_orphan(loop):
                self._fail(list(self._room.tickets), closed)
                self._advance()
                try:
                    await wait_shielded(lambda: not self._batches, self._changed.wait)
                finally:
                    if not self._batches:
                        self._runner.release()

    async def __call__(self, item: T) -> R:
        """Add ``item`` to a batch, and return its result."""
        if self._is_open and in_cancelled_scope(self._outbox.loop):
            await raise_if_cancelled()
        ticket = self._ticket_for(item)
        try:
            # Another thread may be closing the runtime: it sets `refusal`, and then waits for the
            # tickets that it finds. If this looked before it added, each could miss the other.
            self._room.tickets[ticket] = None
            if self._scheduler.refusal is not None:
                raise RuntimeClosed(self._scheduler.refusal)
            self._advance()
            await ticket.waiter
        except BaseException:
            if not is_orphan(self._outbox.loop):
                await self._withdraw(ticket)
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
        loop = self._outbox.loop
        if asyncio._get_running_loop() is not loop:
            raise RuntimeError("this batcher was entered on another loop. Open one on each loop.")
        is_bounded = self._max_pending is not None and self._scheduler.refusal is None
        if is_bounded and (waiting := self._waiting()) >= (self._max_pending or 0):
            self._count_refusals(1)
            raise Overloaded(
                f"{waiting} items are waiting for {name_of(self._fn)}, which is "
                f"max_pending={self._max_pending}. Retry later, or raise max_pending."
            )
        return Ticket(item, self._room.key_for(item), loop.time(), loop.create_future())

    def _queued_batches(self) -> list[Batch]:
        return [batch for batch in self._batches.copy() if not (batch.running or batch.finished)]

    def _waiting(self) -> int:
        return len(self._room.tickets) + sum(batch.callers for batch in self._queued_batches())

    def _count_refusals(self, count: int, already_counted: int = 0) -> None:
        self._rejected += count
        if count > already_counted:
            self._scheduler.count_refusals(self._route, count - already_counted)

    async def _withdraw(self, ticket: Ticket) -> None:
        ticket.waiter.cancel()
        self._room.tickets.pop(ticket, None)
        batch: Batch | None = ticket.batch
        if batch is None:
            self._advance()
            return
        batch.callers -= 1
        if not batch.callers:
            self._scheduler.cancel(batch)
        # A batch that has not begun will find the waiter cancelled, and leave the item out. One
        # that has begun may be using the item, so the caller must wait for it.
        if batch.running and not self._options.abandon:
            await wait_shielded(lambda: batch.finished, batch.ended.wait)

    def _advance(self) -> None:
        """Start every batch that is due, then arrange to be called when the next one is."""
        room, loop = self._room, self._outbox.loop
        self._route = self._scheduler.router.successor(self._route)
        deadline = None
        if self._route.max_wait is not None:
            self._expire(self._route.max_wait)
        while len(self._batches) < self._route.at_once and (oldest := room.first()):
            max_wait, now = room.limits.max_wait, max(loop.time(), self._timed_out_at)
            due_at = math.inf if max_wait is None else oldest.arrived + max_wait
            try:
                if not (self._is_hurrying or now >= due_at or room.is_full(now)):
                    deadline = min(due_at, room.look_again_at)
                    break
                chosen = room.choose()
            except BaseException as error:
                # The room deals with any Exception from `cost` or from comparing keys. This is
                # something like SystemExit, which must reach somebody, so the oldest caller gets
                # it.
                self._fail(room.oldest(1), error)
            else:
                self._start(chosen)
        if deadline is None and self._route.max_wait is not None and (oldest := room.first()):
            deadline = max(self._expires_at(oldest, self._route.max_wait), loop.time() + 0.001)
        self._set_timer(deadline)

    def _expires_at(self, ticket: Ticket, limit: float) -> float:
        """The time spent gathering a batch is not time spent waiting for a worker."""
        gathering = self._room.limits.max_wait or 0.0
        return ticket.arrived + limit + (gathering if gathering < math.inf else 0.0)

    def _expire(self, limit: float) -> None:
        """Refuse the items that have waited too long behind this batcher's own batches."""
        while len(self._batches) >= self._route.at_once and (oldest := self._room.first()):
            if self._outbox.loop.time() <= self._expires_at(oldest, limit):
                return
            self._count_refusals(1)
            refusal = Overloaded(
                f"no worker was free for {name_of(self._fn)} within max_queue_wait={limit} "
                "seconds, so this item was dropped. Retry later, or raise max_queue_wait."
            )
            self._fail([oldest], refusal)

    def _set_timer(self, deadline: float | None) -> None:
        if self._timer is not None and deadline != self._deadline:
            self._timer.cancel()
            self._timer = None
        if self._timer is None and deadline is not None and deadline != math.inf:
            self._timer = self._outbox.loop.call_at(deadline, self._on_timer, context=self._context)
        self._deadline = deadline

    def _on_timer(self) -> None:
        # Loops round their timers, so the clock may say that a little time is left. Believing it
        # would set the timer again and again. So `_advance` takes the deadline to have passed.
        self._timer, self._timed_out_at = None, self._deadline or -math.inf
        self._advance()

    def _start(self, tickets: list[Ticket]) -> None:
        route = self._session.modes.rotated(self._route) if self._route.rotates else self._route
        batch = Batch(self._runner, tickets, route, self._outbox, self._on_batch_end)
        batch.context = self._context.copy()
        try:
            self._batches.add(batch)
            for ticket in tickets:
                ticket.batch = batch
            self._scheduler.submit_call(batch)
        except RuntimeClosed as refusal:
            self._scheduler.cancel(batch, refusal)
        except BaseException:
            self._scheduler.cancel(
                batch, RuntimeError("an exception interrupted this batch's start.")
            )
            raise
        finally:
            # A runtime that is closing waits for these only while they are in the room. If they
            # left before the batch was submitted, it could finish closing in between.
            for ticket in tickets:
                self._room.tickets.pop(ticket, None)

    def _fail(self, tickets: list[Ticket], error: BaseException) -> None:
        for ticket in tickets:
            ticket.resolve(None, awaitable_error(error, self._room.limits.cost or self._fn))
            self._room.tickets.pop(ticket, None)

    def _on_batch_end(self, batch: Batch) -> None:
        error, results = batch.error, batch.result or [None] * len(batch.tickets)
        for at, item_error in batch.item_errors.items():
            if not batch.tickets[at].resolve(None, awaitable_error(item_error, self._fn)):
                log_unheard(self._fn, item_error)
        heard = [t.resolve(result, error) for t, result in zip(batch.tickets, results, strict=True)]
        # An error that no caller is left to hear is logged, but only if it is the function's own. A
        # refusal, or the runtime's closing, is no news once the callers have gone.
        is_failure = batch.running and not isinstance(error, RuntimeClosed)
        if error is not None and is_failure and not any(heard):
            log_unheard(self._fn, error)
        if batch in self._batches and batch.running:  # A repeated delivery must not count twice.
            self._batches_run += bool(batch.tickets)
            self._items_run += len(batch.tickets)
        elif isinstance(error, Overloaded):
            self._count_refusals(sum(heard), already_counted=1)
        self._batches.discard(batch)
        batch.ended.wake()
        self._advance()
        self._changed.wake()
        batch.release()

    def _hurry(self) -> None:
        self._is_hurrying = True
        self._advance()


class _Reservation:
    """Makes closing wait for a batcher's items, if its loop is running and so can submit them."""

    def __init__(self, batcher: Batcher[Any, Any]) -> None:
        self._batcher = weakref.ref(batcher)  # so that a dead loop can be collected

    def is_outstanding(self) -> bool:
        batcher = self._batcher()
        return (
            batcher is not None
            and bool(batcher._room.tickets)
            and batcher._outbox.loop.is_running()
        )

    def stats(self) -> tuple[BatcherStats, int] | None:
        batcher = self._batcher()
        return None if batcher is None else (batcher.stats(), len(batcher._queued_batches()))

    def hurry(self) -> None:
        if (batcher := self._batcher()) is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                batcher._outbox.loop.call_soon_threadsafe(batcher._hurry)

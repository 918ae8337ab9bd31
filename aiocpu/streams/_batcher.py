"""Gather single items from many callers into batches, each of which is one call on a worker."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Generic, Self, TypeVar

from .._checks import name_of, optional_number, require_sync
from .._errors import Overloaded, RuntimeClosed
from .._pool.job import awaitable_error
from .._pool.waiting import Signal, outlast
from ._batch_call import Batch
from ._waiting_room import Ticket, WaitingRoom

if TYPE_CHECKING:
    from .._modes import Modes, Options
    from .._pool.outbox import Outbox
    from .._pool.pool import Pool
    from .._pool.routes import Route

T = TypeVar("T")
R = TypeVar("R")

_NOT_OPEN = "this batcher is not open. Call it inside `async with runtime.batcher(fn) as infer:`."


class Batcher(Generic[T, R]):
    """From `Runtime.batcher`: inside ``async with``, ``await batcher(item)`` gives its result.

    A batch starts when it is full or its oldest item has waited ``max_wait``, and one of the plan's
    threads is free of this batcher's other batches. An error fails that batch alone. A cancelled
    item that has not started never runs; if its batch is running, the cancellation waits for it.
    """

    _pool: Pool
    _route: Route
    _outbox: Outbox

    def __init__(
        self,
        fn: Callable[[list[T]], Iterable[R]],
        room: WaitingRoom,
        max_pending: int | None,
        abandon: bool,
        locate: Callable[[], tuple[Pool, Modes, Options]],
    ) -> None:
        require_sync(fn)
        self._fn = fn
        self._room = room
        self._max_pending = optional_number("max_pending", max_pending)
        self._abandon = abandon
        self._locate = locate
        self._batches: set[Batch] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._deadline: float | None = None
        self._overdue: Ticket | None = None
        self._was_entered = self._is_open = self._holds_pool = self._is_hurrying = False

    async def __aenter__(self) -> Self:
        if self._was_entered:
            raise RuntimeError(
                "this batcher has been entered before. Call runtime.batcher() again."
            )
        self._pool, self._modes, options = self._locate()
        self._route = self._modes.on_entry(self._modes.nested(options), options)
        self._outbox = self._pool.outbox_for(asyncio.get_running_loop())
        if self._max_pending is None and (limit := self._pool.scheduler.max_pending) is not None:
            self._max_pending = max(limit, self._room.limits.size)
        self._context = contextvars.copy_context()
        self._changed = Signal(self._outbox.loop)
        self._pool.on_closing.add(self._hurry_from_any_thread)
        self._was_entered = self._is_open = True
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        """Run the accepted items. If cancelled, fail them instead, after the running batches."""
        self._is_open = False
        self._pool.on_closing.discard(self._hurry_from_any_thread)
        try:
            if not isinstance(error, asyncio.CancelledError | KeyboardInterrupt):
                self._hurry()
                while self._batches:
                    await self._changed.wait()
        finally:
            closed = RuntimeClosed("the batcher's block was cancelled before this item's result.")
            self._fail(list(self._room.tickets), closed)
            for batch in list(self._batches):
                batch.stop(closed)
            self._advance()
            await outlast(lambda: not self._batches, self._changed.wait)

    async def __call__(self, item: T) -> R:
        ticket = self._admit(item)
        try:
            await ticket.waiter
        except asyncio.CancelledError:
            await self._withdraw(ticket)
            raise
        if ticket.error is not None:
            try:
                raise ticket.error
            finally:
                ticket.error = None
        result: R = ticket.result
        return result

    def _admit(self, item: T) -> Ticket:
        if not self._is_open:
            raise RuntimeClosed(_NOT_OPEN)
        loop, room, scheduler = self._outbox.loop, self._room, self._pool.scheduler
        if asyncio.get_running_loop() is not loop:
            raise RuntimeError("this batcher was entered on another loop. Open one on each loop.")
        if scheduler.refusal is not None:
            raise RuntimeClosed(scheduler.refusal)
        if self._max_pending is not None and (waiting := self._waiting()) >= self._max_pending:
            raise Overloaded(
                f"{waiting} items are waiting for {name_of(self._fn)}, which is "
                f"max_pending={self._max_pending}. Retry later, or raise max_pending."
            )
        key = None if room.sort_key is None else room.sort_key(item)
        if not self._holds_pool:
            scheduler.hold()
            self._holds_pool = True
        ticket = Ticket(item, key, loop.time(), loop.create_future())
        room.tickets[ticket] = None
        self._advance()
        return ticket

    def _waiting(self) -> int:
        queued = (batch for batch in self._batches if not (batch.running or batch.finished))
        in_batches = sum(not t.waiter.done() for batch in queued for t in batch.tickets)
        return len(self._room.tickets) + in_batches

    async def _withdraw(self, ticket: Ticket) -> None:
        batch: Batch | None = ticket.batch
        if batch is None:
            self._room.tickets.pop(ticket, None)
            self._advance()
            return
        if all(other.waiter.done() for other in batch.tickets):
            batch.stop()
        # A batch that is not running yet will see that the waiter is cancelled.
        if batch.running and not self._abandon:
            await outlast(lambda: batch.finished, batch.ended.wait)

    def _advance(self) -> None:
        """Start every batch that is due, then arrange to be called when the next one is."""
        room, loop = self._room, self._outbox.loop
        if self._route.router is not self._pool.scheduler.router:
            self._route = self._route.successor()
        deadline = None
        while len(self._batches) < self._route.plan.threads and (oldest := room.oldest(1)):
            max_wait = room.limits.max_wait
            due_at = float("inf") if max_wait is None else oldest[0].arrived + max_wait
            try:
                is_late = oldest[0] is self._overdue or loop.time() >= due_at
                if not (self._is_hurrying or is_late or room.is_full()):
                    deadline = due_at
                    break
                self._start(room.choose())
            except Exception as error:
                self._fail(room.oldest(room.limits.size), error)
        self._set_timer(deadline)
        if self._holds_pool and not room.tickets:
            self._holds_pool = False
            self._pool.scheduler.let_go()

    def _set_timer(self, deadline: float | None) -> None:
        if self._timer is not None and deadline != self._deadline:
            self._timer.cancel()
            self._timer = None
        if self._timer is None and deadline is not None and deadline != float("inf"):
            self._timer = self._outbox.loop.call_at(deadline, self._on_timer, context=self._context)
        self._deadline = deadline

    def _on_timer(self) -> None:
        # Loops round their timers, so the clock may say that a little time is left.
        self._timer, self._overdue = None, next(iter(self._room.oldest(1)), None)
        self._advance()
        self._overdue = None

    def _start(self, tickets: list[Ticket]) -> None:
        route = self._modes.rotated(self._route) if self._route.rotates else self._route
        batch = Batch(self._fn, tickets, route, self._outbox, self._on_batch_end)
        batch.context = self._context.copy()
        route.scheduler.submit(batch, (batch,), held=True)
        self._batches.add(batch)
        for ticket in tickets:
            ticket.batch = batch
            del self._room.tickets[ticket]

    def _fail(self, tickets: list[Ticket], error: BaseException) -> None:
        for ticket in tickets:
            del self._room.tickets[ticket]
            ticket.resolve(None, awaitable_error(error, self._fn))

    def _on_batch_end(self, batch: Batch) -> None:
        self._batches.discard(batch)
        error = None if batch.error is None else batch.take_error()
        results = batch.result or [None] * len(batch.tickets)
        heard = [t.resolve(result, error) for t, result in zip(batch.tickets, results, strict=True)]
        if error is not None and not any(heard):
            batch.report(error)
        batch.tickets = []
        batch.forget()
        self._advance()
        self._changed.wake()

    def _hurry(self) -> None:
        self._is_hurrying = True
        self._advance()

    def _hurry_from_any_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._outbox.loop.call_soon_threadsafe(self._hurry)

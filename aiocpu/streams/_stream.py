"""`Runtime.stream`: one function's items, read as it makes them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from .._checks import brief, name_of, require_sync, whole_number
from .._containers import require_rows
from .._errors import Overloaded
from .._loop.anchor import Anchor
from .._loop.outbox import Outbox
from .._loop.scopes import raise_if_cancelled
from .._loop.waiting import is_orphan, report_unheard, resolve, wait_shielded
from .._sched import Route
from .._session.options import Options
from .._session.session import Session
from .._workers.pool import Pool
from ._channel.producer import Listener, Producer
from ._channel.reader import Reader
from ._pipelines.stages.stage import MAX_BUFFER

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Stream(Generic[T_co]):
    """From `Runtime.stream`. It runs once, inside ``async with stream as items``.

    Leaving that block by any route waits for the step that is running, and then for the function to
    unwind on its thread. A read that is cancelled loses no item.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        buffer: int,
        options: Options,
        session: Session,
    ) -> None:
        require_sync(fn)
        self._fn, self._args = fn, args
        self._buffer = min(whole_number("buffer", buffer), MAX_BUFFER)
        self._options = options
        self._session = session
        self._was_entered = False
        self._reader: _StreamReader[T_co] | None = None
        self._anchor: Anchor | None = None

    async def __aenter__(self) -> AsyncIterator[T_co]:
        """Start the function, and return an async iterator of its items.

        If this raises `Overloaded`, nothing has run, and the stream may be entered again.
        """
        if self._was_entered:
            raise RuntimeError("this stream has been entered before. Call runtime.stream() again.")
        self._was_entered, session = True, self._session
        try:
            if session.needs_start:
                await session.start(for_a_call=True)
            await raise_if_cancelled()
            route, outbox = session.locate(self._options.power)
            body = partial(_call, self._args)
            reader = self._reader = _StreamReader(
                self._fn, body, route, session.pool(), outbox, self._buffer
            )
            self._anchor = Anchor(outbox.loop, self, reader)
            await reader.enter()
        except BaseException as error:
            self._was_entered = not isinstance(error, Overloaded)  # It may be tried again.
            await self.__aexit__(None, None, None)
            raise
        return reader

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        reader, self._reader = self._reader, None
        if self._anchor is not None:
            self._anchor.lift()
        if reader is not None:
            await reader.leave(self._options.abandon)

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "a stream is iterated inside its block, so that leaving can stop its work: "
            "`async with runtime.stream(fn) as items: async for item in items: ...`"
        )


def _call(args: tuple[Any, ...], producer: Producer) -> None:
    fn, host = producer.fn, producer.host
    assert host is not None
    host.was_asked_for = False
    result = fn(*args)
    is_items = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
    if isinstance(result, Iterator) or (is_items and not producer.has_emitted):
        require_rows(result, f"{name_of(fn)} returned")
        producer.pour(result)
    elif result is not None and not (producer.has_emitted or host.was_asked_for):
        raise TypeError(
            f"{name_of(fn)} returned {brief(result)} and gave no items. Have it yield them, or "
            "pass each to current_worker().emit and return None; for one result, use runtime.run."
        )


class _StreamReader(Reader[T]):
    def __init__(
        self,
        fn: Callable[..., Any],
        body: Callable[[Producer], object],
        route: Route,
        pool: Pool,
        outbox: Outbox,
        buffer: int,
    ) -> None:
        self._listener = Listener(outbox, int)
        job = self._job = Producer(fn, body, route, pool, self._listener, buffer)
        super().__init__(outbox.loop, job.ready, job.nudge)

    async def enter(self) -> None:
        """Wait until nothing can refuse it: for a thread and, if it has a deadline, for a core."""
        job = self._job
        has_deadline = job.route.max_wait is not None
        job.open()
        job.start()
        while job.is_open and not (job.has_started or (job.host and not has_deadline)):
            waiter = self._next_delivery()
            if not (job.has_started or (job.host and not has_deadline)):
                await waiter
        if job.error is not None and not job.has_started:  # In this order: it may be starting.
            raise job.take_error()

    def _has_ended(self) -> bool:
        return not self._job.is_open

    def _take_error(self) -> BaseException | None:
        return None if self._job.error is None else self._job.take_error()

    def _next_delivery(self) -> asyncio.Future[None]:
        # Write, then look; the scheduler closes the stream, and then reads this.
        waiter = self._listener.receipt = asyncio.Future[None](loop=self._loop)
        if not self._job.is_open:
            resolve(waiter)
        return waiter

    def _arrival(self) -> asyncio.Future[None]:
        waiter = self._next_delivery()
        self._job.is_wanted = True
        if self._ready:
            resolve(waiter)
        return waiter

    async def leave(self, abandon: bool) -> None:
        job, self._is_left, self._ready = self._job, True, type(self._ready)()
        job.close()
        report_unheard(job)
        if is_orphan(self._loop):
            return
        if isinstance(self._listener.receipt, asyncio.Future):  # Another task may be reading.
            resolve(self._listener.receipt)
        try:
            if not abandon:
                await wait_shielded(self._has_ended, self._next_delivery)
        finally:
            job.ready.clear()

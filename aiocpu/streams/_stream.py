"""`Runtime.stream`: one function's items, read as it makes them."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from .._checks import brief, name_of, require_sync, whole_number
from .._containers import require_rows
from .._errors import Overloaded
from .._exports import export
from .._loop.outbox import Outbox
from .._loop.scopes import in_cancelled_scope, raise_if_cancelled
from .._loop.waiting import is_orphan, report_unheard, wait_shielded
from .._sched import do_nothing
from .._session.options import Options
from .._session.session import Session
from ._channel.listener import Listener
from ._channel.producer import Producer
from ._channel.reader import Reader

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@export
class Stream(Generic[T_co]):
    """From `Runtime.stream` or `Actor.stream`. It runs once, inside ``async with stream as items``.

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
        self._buffer = whole_number("buffer", buffer)
        self._options = options
        self._session = session
        self._was_entered = False
        self._reader: StreamReader[T_co] | None = None
        self._lift_anchor: Callable[[], object] = do_nothing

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
            if in_cancelled_scope():
                await raise_if_cancelled()
            reader = self._reader = self._new_reader()
            self._lift_anchor = reader.outbox.anchor(self, reader)
            await reader.enter()
        except BaseException as error:
            self._was_entered = not isinstance(error, Overloaded)  # It may be tried again.
            await self.__aexit__(None, None, None)
            raise
        return reader

    def _new_reader(self) -> StreamReader[T_co]:
        session, body = self._session, partial(pour_from, self._args)
        route, outbox = session.locate(self._options.power)
        pool = session.pool()
        return StreamReader(
            outbox, lambda to: Producer(self._fn, body, route, pool, to, self._buffer)
        )

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        reader, self._reader = self._reader, None
        lift_anchor, self._lift_anchor = self._lift_anchor, do_nothing
        lift_anchor()
        if reader is not None:
            await reader.leave(self._options.abandon)

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "a stream is iterated inside its block, so that leaving can stop its work: "
            "`async with runtime.stream(fn) as items: async for item in items: ...`"
        )


def pour_from(args: tuple[Any, ...], producer: Producer) -> None:
    """Call the function, and pour out what it returns, unless it has given its items to `emit`.

    A plain result from a function that never looked for `emit` is most likely meant for `run`.
    """
    fn, thread = producer.fn, producer.thread
    assert thread is not None
    thread.was_asked_for = False
    result = fn(*args)
    is_items = isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping)
    if isinstance(result, Iterator) or (is_items and not producer.has_emitted):
        require_rows(result, f"{name_of(fn)} returned")
        producer.pour(result)
    elif result is not None and not (producer.has_emitted or thread.was_asked_for):
        raise TypeError(
            f"{name_of(fn)} returned {brief(result)} and gave no items. Have it yield them, or "
            "pass each to current_worker().emit and return None; for one result, use runtime.run."
        )


class StreamReader(Reader[T]):
    def __init__(self, outbox: Outbox, new_job: Callable[[Listener], Producer]) -> None:
        super().__init__(outbox)
        self.job = new_job(self)
        self._read_from(self.job)

    async def enter(self) -> None:
        self.job.open()
        self.job.start()
        await self._wait_for_admission(self.job, self._is_decided)

    def _is_decided(self) -> bool:
        """It can be refused for want of a thread and, with `max_queue_wait`, for want of a core.

        If an idle thread has taken it at once, entering does not wait at all.
        """
        job = self.job
        has_enough = job.thread is not None and job.route.max_wait is None
        return has_enough or job.has_started or not job.is_open

    def _has_ended(self) -> bool:
        return not self.job.is_open

    async def leave(self, abandon: bool) -> None:
        job = self.job
        self._refuse_reads()
        if job.is_open or not job.finished:  # One that has run to its end leaves nothing to stop.
            job.close()
        report_unheard(job)
        try:
            if job.is_open and not (abandon or is_orphan(self._loop)):
                await wait_shielded(self._has_ended, partial(self._next_wake, self._has_ended))
        finally:
            job.ready.clear()

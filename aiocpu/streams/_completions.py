"""`Runtime.as_completed`: a map whose results are read as they finish."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from .._checks import flag, name_of, optional_number, require_sync, whole_number
from .._errors import RuntimeClosed
from .._exports import export
from .._loop.outbox import Outbox
from .._loop.scopes import raise_if_cancelled
from .._loop.waiting import cancel_and_wait
from .._reporting import add_note, awaitable_error, glimpse
from .._sched import Admission, Route, SplitSlot, do_nothing
from .._session.options import Options
from .._session.session import Session
from .._work.inputs import Inputs, is_in_memory, snapshot
from .._work.reading import snapshot_without_blocking
from .._work.runners import item_runner
from .._workers.functions.runners import ItemJob, ItemRunner
from .._workers.threads.local import LocalWorker
from ._channel.channel import Channel
from ._channel.reader import Reader

T = TypeVar("T")
R_co = TypeVar("R_co", covariant=True)


@export
class Completions(Generic[R_co]):
    """From `Runtime.as_completed`. It runs once, inside ``async with completions as results``.

    Leaving that block by any route starts no further item, and waits for the running ones.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        iterables: tuple[Iterable[Any], ...],
        buffer: int,
        chunk_size: int | None,
        return_exceptions: bool,
        options: Options,
        session: Session,
    ) -> None:
        require_sync(fn)
        self._fn = fn
        self._buffer = whole_number("buffer", buffer)
        self._chunk_size = optional_number("chunk_size", chunk_size)
        # The inputs are kept until the job is admitted, so that a refused one can be tried again.
        # Iterables that may block are not read here, on the loop, but on a thread as it is entered.
        self._inputs: Inputs | None = None
        self._unread: tuple[Iterable[Any], ...] = ()
        if all(map(is_in_memory, iterables)):
            self._inputs = snapshot(iterables)
        else:
            self._unread = iterables
        self._star = len(iterables) > 1
        self._captures = flag("return_exceptions", return_exceptions)
        self._options = options
        self._session = session
        self._reader: _CompletionReader[Any] | None = None

    async def __aenter__(self) -> AsyncIterator[tuple[int, R_co]]:
        """Start the map, and return an async iterator of its ``(index, result)`` pairs."""
        session, options = self._session, self._options
        if self._unread:
            with session.reading():
                unread, self._unread = self._unread, ()
                self._inputs = await snapshot_without_blocking(unread)
        if session.needs_start:
            await session.start(for_a_call=True)
        await raise_if_cancelled()
        if self._inputs is None or self._reader is not None:
            raise RuntimeError("this has been entered before. Call runtime.as_completed() again.")
        route, outbox = session.locate(options.power)
        route = route.for_map()
        runner = item_runner(self._fn, isolate=options.isolate, star=self._star)
        job = _Job(self._fn, self._inputs, route, outbox, runner, self._chunk_size, self._captures)
        ahead = self._buffer + len(job.slots) * (self._chunk_size or 1)
        reader = self._reader = _CompletionReader(job, ahead)
        try:
            await reader.enter()
        except BaseException:
            await self.__aexit__(None, None, None)
            raise
        self._inputs = None
        return reader

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            await reader.leave(self._options.abandon)

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "as_completed is iterated inside its block, so that leaving can stop its work: `async "
            "with runtime.as_completed(fn, items) as results: async for i, result in results: ...`"
        )


class _Job(ItemJob):
    """An open map. Its reader submits more of the items as it takes results."""

    is_open = True
    sink: Outbox

    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Inputs,
        route: Route,
        outbox: Outbox,
        runner: ItemRunner,
        chunk_size: int | None,
        captures: bool,
    ) -> None:
        width = min(route.at_once, -(-inputs.total // (chunk_size or 1)))
        super().__init__(
            fn, route, outbox, None, runner, 0, width, chunk_size=chunk_size, makes_news=True
        )
        self.count = inputs.total  # `total` is how many have been submitted.
        self._inputs: Inputs | None = inputs
        self._captures = captures
        self.on_first_chunk: Callable[[], object] | None = None

    def items_of(self, span: range) -> list[Any]:
        assert self._inputs is not None
        if (receipt := self.on_first_chunk) is not None:
            self.on_first_chunk = None
            self.sink.deliver(receipt)
        return self._inputs.items_of(span)

    def on_error(self, slot: SplitSlot, error: BaseException, worker: LocalWorker) -> bool:
        error = awaitable_error(error, self.fn)
        if self._captures and isinstance(error, Exception):
            slot.out.append(error)
            return True
        if not self.stopped and self._inputs is not None:
            index = slot.span[len(slot.out)]
            item = glimpse(self._inputs.item_at(index))
            add_note(error, f"aiocpu: raised by {name_of(self.fn)} on item {index}{item}")
        worker.fail(self, error)
        return False

    def release(self) -> None:
        super().release()
        # A worker may still be about to deliver, and the outbox will call whatever it is given.
        self._inputs, self.news, self.receipt = None, None, do_nothing


class _CompletionReader(Reader[T]):
    def __init__(self, job: _Job, ahead: int) -> None:
        """At most ``ahead`` items are submitted and not yet read."""
        super().__init__(job.sink)
        self._read_from(Channel(ahead, self._wake))
        # The writer here is the job, and to wake it is to submit more items. That is put off to the
        # loop's next iteration, so that one submission serves all that is read in this one.
        self._channel.wake_writer = partial(self._loop.call_soon, self._feed)
        self._channel.is_waiting = ahead < job.count
        self._job = job
        self._scheduler = job.sink.scheduler
        self._ahead = ahead
        self._arrived = 0
        self._reservation = _Reservation(self)
        job.receipt = self._on_arrival

    async def enter(self) -> None:
        job = self._job
        if not job.count:
            self._channel.end()
            return
        has_deadline = job.route.max_wait is not None
        job.on_first_chunk = self._wake if has_deadline else None
        job.total = min(job.count, self._ahead)
        self._scheduler.reserve(self._reservation)
        self._scheduler.submit(job)
        await self._wait_for_admission(
            job, lambda: not has_deadline or job.has_started or job.finished
        )

    def _on_arrival(self) -> None:
        job = self._job
        is_last = job.finished  # Read first: if it is set, no news can follow what is taken now.
        if not self._is_left:
            for span, results in job.take_news():
                self._channel.put_all(list(zip(span, results, strict=True)))
                self._arrived += len(results)
        if is_last or self._arrived == job.count:
            self._channel.end()

    def _feed(self) -> None:
        job, taken = self._job, self._arrived - len(self._ready)
        self._channel.is_waiting = job.total < job.count
        total = min(job.count, taken + self._ahead)
        if total < job.count:  # Only the last chunk may be short.
            total -= total % (job.chunk_size or 1)
        if job.stopped or total <= job.total:
            return
        job.admission = Admission.CONTINUED
        try:
            job.total = total
            self._scheduler.submit(job)
        except RuntimeClosed as refusal:
            self._scheduler.cancel(job, refusal)
        finally:  # Not sooner, or closing could end before the last items have been submitted.
            self._reservation.is_owed = job.total < job.count

    def hurry(self) -> None:
        """The runtime is closing, and cannot wait for a slow reader. So submit all the rest."""
        self._ahead = self._job.count
        self._feed()

    def _take_error(self) -> BaseException | None:
        job = self._job
        if self._arrived < job.count:
            return None if job.error is None else job.take_error()
        assert isinstance(job.runner, ItemRunner)
        return job.runner.final_error()

    async def leave(self, abandon: bool) -> None:
        self._refuse_reads()
        self._channel.ready.clear()
        self._channel.wake_reader = self._channel.wake_writer = do_nothing  # They make cycles.
        self._scheduler.unreserve(self._reservation)
        await cancel_and_wait(self._job, self._job.sink, abandon)


class _Reservation:
    """Makes closing wait for the items that are held back, if their loop can submit them."""

    def __init__(self, reader: _CompletionReader[Any]) -> None:
        self._reader = weakref.ref(reader)  # so that a dead loop can be collected
        self.is_owed = reader._ahead < reader._job.count

    def is_outstanding(self) -> bool:
        reader = self._reader()
        is_live = reader is not None and not reader._job.stopped and reader._loop.is_running()
        return self.is_owed and is_live

    def hurry(self) -> None:
        if (reader := self._reader()) is not None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                reader._loop.call_soon_threadsafe(reader.hurry)

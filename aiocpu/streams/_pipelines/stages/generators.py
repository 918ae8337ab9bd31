"""Stages that give any number of items for each that they take: `transform` and `flat_map`.

Their functions run in *producers*, on a thread or, if async, in a task. The producers take from one
inbox, and each fills a buffer of its own, which the stage empties.
"""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from types import GeneratorType
from typing import Any, NamedTuple

from ...._checks import brief, is_async, name_of
from ...._containers import require_rows
from ...._errors import RuntimeClosed
from ...._loop.outbox import Outbox
from ...._loop.waiting import report_unheard, wait_shielded
from ...._reporting import awaitable_error, glimpse, log
from ...._sched import Admission, Route
from ...._session.blocks import PowerBlock
from ...._session.session import Session
from ...._workers.shared_context import differs
from ..._channel.producer import Listener, Producer
from ..._channel.task_producer import LoopProducer
from .feed import Failure
from .maps import MapSpec, refuse_async
from .stage import Stage

_AnyProducer = Producer | LoopProducer
_NO_ITEM = object()


class _Inbox:
    """The loop adds the items, then any `error` that follows them, and then sets `has_ended`."""

    def __init__(self) -> None:
        self.items: deque[Any] = deque()
        self.error: BaseException | None = None
        self.has_ended = self.is_read_out = False  # The second: a reader has seen the end.

    def is_ready(self) -> bool:
        return bool(self.items) or self.has_ended

    def _take(self, producer: _AnyProducer) -> Any:
        try:
            item = self.items.popleft()
        except IndexError:  # Another producer was quicker.
            return _NO_ITEM
        producer.announce()
        return item

    def _end_reading(self) -> None:
        self.is_read_out = True
        if self.error is not None:
            raise self.error

    def read(self, producer: Producer) -> Iterator[Any]:
        while not (self.has_ended and not self.items):
            producer.wait_until(self.is_ready)
            if (item := self._take(producer)) is not _NO_ITEM:
                yield item
            del item
        self._end_reading()

    async def read_on_loop(self, producer: LoopProducer) -> AsyncIterator[Any]:
        while not (self.has_ended and not self.items):
            await producer.wait_until(self.is_ready)
            if (item := self._take(producer)) is not _NO_ITEM:
                yield item
            del item
        self._end_reading()


class _GeneratorStage(Stage):
    def __init__(self, name: str, buffer: int, spec: MapSpec, session: Session) -> None:
        super().__init__(name, buffer, spec.concurrency)
        self._spec = spec
        self._session = session
        self._is_async = is_async(spec.fn)
        self._inbox = _Inbox()
        self._producers: dict[_AnyProducer, Listener | None] = {}
        self._news: dict[_AnyProducer, None] = {}  # those that may have items, or have ended
        self._former_seconds = 0.0

    def prepare(self, earlier: list[Stage], outbox: Outbox) -> None:
        self._outbox = outbox
        with PowerBlock(self._session, self._spec.power):
            # Tasks keep the mode, for whatever the function asks of the runtime.
            self._context = contextvars.copy_context()
        if not self._is_async:
            self._context = contextvars.copy_context()
            self.route = self._session.modes.for_job(self._spec.power)
            self.concurrency = min(self.concurrency, self.route.at_once)

    def open(self) -> None:
        if not self._is_async:
            self._open_threads(Admission.UNBOUNDED)

    def _open_threads(self, admission: Admission) -> None:
        assert isinstance(self.route, Route)
        pool, body = self._session.pool(), self._body()
        for _ in range(self.concurrency):
            listener = Listener(self._outbox, int)
            producer = Producer(self._spec.fn, body, self.route, pool, listener, self.buffer)
            listener.receipt = partial(self._on_news, producer)
            producer.admission, producer.is_wanted = admission, True
            producer.context = self._context.copy()
            self._producers[producer] = listener
            producer.open()

    def _start_task(self, body: Callable[[LoopProducer], Any]) -> None:
        producer = LoopProducer(self._spec.fn, self, self._on_news)
        self._producers[producer] = None
        self._context.run(producer.start, body)

    def abandon(self) -> None:
        for producer in self._producers:
            producer.close()

    def _on_news(self, producer: _AnyProducer) -> None:
        producer.is_wanted = True  # Set, then look.
        if producer in self._producers:
            self._news[producer] = None
        self.changed.wake()

    def _body(self) -> Callable[[Producer], object]:
        """What each thread runs. It must not refer to the stage, or a dead loop would be kept."""
        raise NotImplementedError

    def _advance(self) -> bool:
        """Move what can be moved, and return whether the stage is done."""
        raise NotImplementedError

    async def run(self) -> None:
        try:
            for producer in self._producers:
                if isinstance(producer, Producer):
                    producer.start()
            while not self._advance():
                await self.pause(self._idle_reason())
        finally:
            self.abandon()
            if not self.is_orphan:
                await self._wait_for_producers()

    async def _wait_for_producers(self) -> None:
        left = list(self._producers)

        def have_ended() -> bool:
            while left and not left[-1].is_open:
                left.pop()
            return not left

        try:
            await wait_shielded(have_ended, self.changed.wait)
        finally:
            self._inbox.items.clear()
            for producer in list(self._producers):
                self._log_unseen(producer)
                self._forget(producer)

    def _log_unseen(self, producer: _AnyProducer) -> None:
        if isinstance(producer.error, RuntimeClosed) and self.counters.errors:
            producer.take_error()  # The other threads of one that has been reported.
        report_unheard(producer)

    def _forget(self, producer: _AnyProducer) -> None:
        del self._producers[producer]
        self._news.pop(producer, None)
        self._former_seconds += producer.busy_seconds
        producer.ready.clear()

    def _idle_reason(self) -> str | None:
        if len(self.ready) >= self.buffer:
            return "blocked"
        return None if self._inbox.items or self._is_at_work() else "starved"

    def _is_at_work(self) -> bool:
        raise NotImplementedError

    def _fill_inbox(self, wrap: Callable[[list[Any]], Iterable[Any]]) -> bool:
        """Return whether the producers have anything new to see."""
        inbox, upstream = self._inbox, self.upstream
        room, had_ended = self.buffer - len(inbox.items), inbox.has_ended
        is_fed = bool(room > 0 and upstream.ready)
        if is_fed:
            inbox.items.extend(wrap(upstream.take(room)))
        inbox.has_ended = upstream.is_exhausted
        return is_fed or inbox.has_ended != had_ended

    def busy_seconds(self) -> float:
        return self._former_seconds + sum(each.busy_seconds for each in self._producers.copy())


class TransformStage(_GeneratorStage):
    def _body(self) -> Callable[[Producer], object]:
        return partial(_transform, self._inbox)

    def _advance(self) -> bool:
        self._inbox.error = self.upstream.error  # Else a failure would look like a complete input.
        is_fed = self._fill_inbox(iter)
        if not self._producers:
            self._start_task(partial(_transform_on_loop, self._inbox))
        (producer,) = self._producers
        has_ended, ready = not producer.is_open, producer.ready  # No item can follow the end.
        count = min(len(ready), self.buffer - len(self.ready))
        self.put([ready.popleft() for _ in range(count)])
        if count or is_fed:
            producer.nudge()
        if has_ended and not ready and producer.error is not None:
            error = producer.take_error()
            if error is not self.upstream.error:  # That one passes on when this stage returns.
                raise self.blame(error)
        return has_ended and not ready

    @property
    def has_read_all(self) -> bool:
        return self._inbox.is_read_out

    def _is_at_work(self) -> bool:
        return any(producer.running for producer in self._producers)


def _transform(inbox: _Inbox, producer: Producer) -> None:
    _pour_result(producer, inbox.read(producer))


def _pour_result(producer: Producer, argument: Any) -> None:
    producer.has_emitted = False
    result = producer.fn(argument)
    if isinstance(result, Iterator) or not producer.has_emitted:
        producer.pour(_items_in(result, producer.fn))


async def _transform_on_loop(inbox: _Inbox, producer: LoopProducer) -> None:
    inputs: Any = inbox.read_on_loop(producer)
    try:
        await producer.pour(producer.fn(inputs))
    finally:
        await inputs.aclose()


def _items_in(result: Any, fn: object) -> Iterable[Any]:
    if result is None:  # as from a function that emits, and had nothing to
        return ()
    if type(result) not in (list, GeneratorType):
        require_rows(result, f"{name_of(fn)} returned")
    if isinstance(result, Iterable) or hasattr(result, "__getitem__"):
        return result  # type: ignore[no-any-return]
    refuse_async(result, fn)
    raise TypeError(
        f"{name_of(fn)} returned {brief(result)}, which is not iterable. Have it yield its items, "
        "or return a list of them; if it emits them, return None."
    )


def list_of(fn: Callable[[Any], Any], item: Any) -> list[Any]:
    return list(_items_in(fn(item), fn))


async def awaited_items(fn: Callable[[Any], Any], item: Any) -> Iterable[Any]:
    return _items_in(await fn(item), fn)


class _End(NamedTuple):
    """Follows what one input has given, in its producer's buffer."""

    number: int
    failure: Failure | None
    glimpse: str


class FlatMapStage(_GeneratorStage):
    """Producers take the inputs in order, so the oldest input's items head some buffer."""

    def __init__(self, name: str, buffer: int, spec: MapSpec, session: Session) -> None:
        super().__init__(name, buffer, spec, session)
        self._owners: dict[int, _AnyProducer] = {}  # by input. A producer adds before it emits.
        self._entered = self._passed = 0

    def _body(self) -> Callable[[Producer], object]:
        return partial(_expand, self._inbox, self._owners, self._spec.skip)

    def _numbered(self, items: list[Any]) -> Iterable[tuple[int, Any]]:
        first, self._entered = self._entered, self._entered + len(items)
        return enumerate(items, first)

    def _advance(self) -> bool:
        self._collect()
        inbox = self._inbox
        if self._fill_inbox(self._numbered) and not self._is_async:
            for producer in self._producers:
                producer.nudge()
        while self._is_async and inbox.items and len(self._producers) < self.concurrency:
            first = inbox.items.popleft()
            self._start_task(partial(_expand_on_loop, first, inbox, self._owners, self._spec.skip))
            self.changed.wake()  # The inbox has room.
        return inbox.has_ended and self._passed == self._entered

    def _collect(self) -> None:
        while self._spec.ordered and (owner := self._owners.get(self._passed)):
            if not self._drain(owner):
                break
        for _ in range(len(self._news)):
            producer = next(iter(self._news))
            has_ended = not producer.is_open  # No item can follow the end.
            if not self._spec.ordered and producer.ready and len(self.ready) >= self.buffer:
                break
            del self._news[producer]
            while not self._spec.ordered and self._drain(producer):
                pass
            if producer.ready and not self._spec.ordered:
                self._news[producer] = None
            elif has_ended:
                self._on_end(producer)

    def _on_end(self, producer: _AnyProducer) -> None:
        if producer.error is not None:  # The runtime has stopped it.
            raise self.blame(producer.take_error())
        if not producer.ready:
            self._forget(producer)

    def _drain(self, producer: _AnyProducer) -> bool:
        """Pass on its items up to the end of one input's. Return whether that end was reached."""
        ready, room = producer.ready, self.buffer - len(self.ready)
        items: list[Any] = []
        while ready and type(ready[0]) is not _End and len(items) < room:
            items.append(ready.popleft())
        self.put(items)
        end = ready.popleft() if ready and type(ready[0]) is _End else None
        if items or end is not None:
            producer.nudge()
        if end is None:
            return False
        del self._owners[end.number]
        self._passed += 1
        if not (ready or producer.is_open):
            self._news[producer] = None
        if end.failure is not None:
            error, is_fatal = end.failure.error, end.failure.is_fatal
            self.blame(error, f", on item {end.number}{end.glimpse}", is_fatal=is_fatal)
            if is_fatal:
                raise error
            log("pipeline stage %r skips the rest of item %d", self.name, end.number, error=error)
        return True

    def _is_at_work(self) -> bool:
        return self._passed < self._entered

    def _log_unseen(self, producer: _AnyProducer) -> None:
        super()._log_unseen(producer)
        self._owners.clear()
        for end in producer.ready:
            if type(end) is _End and end.failure is not None and not self.counters.errors:
                self.counters.errors += 1
                message = "pipeline stage %r raised, and no consumer is waiting"
                log(message, self.name, error=end.failure.error)


def _expand(inbox: _Inbox, owners: dict[int, Any], skip: bool, producer: Producer) -> None:
    host = producer.host
    assert host is not None
    for number, item in inbox.read(producer):
        owners[number], end = producer, _End(number, None, "")
        try:
            producer.context.copy().run(_pour_result, producer, item)
        except BaseException as error:
            if producer.stopped:
                raise
            failure = Failure(awaitable_error(error, producer.fn), skip=skip)
            end = _End(number, failure, glimpse(item))
        del item
        host.drop_hooks()
        host.items -= 1  # The end is no item.
        producer.emit(end)
        if end.failure is not None and end.failure.is_fatal:
            return


async def _expand_on_loop(
    entry: tuple[int, Any],
    inbox: _Inbox,
    owners: dict[int, Any],
    skip: bool,
    producer: LoopProducer,
) -> None:
    """It goes on to other inputs for as long as any are ready, and none has set a variable."""
    context = contextvars.copy_context()
    while True:
        number, item = entry
        owners[number], end = producer, _End(number, None, "")
        try:
            await producer.pour(producer.fn(item))
        except BaseException as error:
            if producer.is_unwinding():
                raise
            failure = Failure(awaitable_error(error, producer.fn), skip=skip)
            end = _End(number, failure, glimpse(item))
        await producer.emit(end)
        is_fatal = end.failure is not None and end.failure.is_fatal
        if is_fatal or not inbox.items or differs(contextvars.copy_context(), context):
            return
        entry = inbox.items.popleft()
        producer.announce()

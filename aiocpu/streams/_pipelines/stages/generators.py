"""What `transform` and `flat_map` share. Both give any number of items for each that they take.

Their functions run in *producers*: on threads or, if async, in tasks. The stage moves items from
its input to one inbox, from which all its producers take. Each producer is a channel of its own,
and the stage moves what they give to its output.
"""

from __future__ import annotations

import abc
import contextvars
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

from ...._checks import is_async
from ...._errors import RuntimeClosed
from ...._loop.outbox import Outbox
from ...._loop.waiting import report_unheard, wait_shielded
from ...._sched import Admission, Route
from ...._session.blocks import PowerBlock
from ...._session.session import Session
from ..._channel.channel import Channel
from ..._channel.listener import Listener
from ..._channel.producer import Producer
from ..._channel.task_producer import TaskProducer
from ..._functions import items_in
from .maps import MapSpec
from .stage import Stage

AnyProducer = Producer | TaskProducer
_NO_ITEM = object()


class Inbox(Channel):
    """A channel that runs the other way: the stage writes it, and its producers read it.

    A producer has one way to sleep, whether for room or for input, and one way to wake its stage.
    So both sides signal through the producer's channel, and this one's own flags go unused.
    """

    is_read_out = False  # whether a producer has come to the end, and so to any error

    def read(self, producer: Producer) -> Iterator[Any]:
        while not self.is_exhausted:
            producer.wait_until(self._is_ready)
            if (item := self.take_for(producer)) is not _NO_ITEM:
                yield item
            del item
        self._end_reading()

    async def read_on_loop(self, producer: TaskProducer) -> AsyncIterator[Any]:
        while not self.is_exhausted:
            await producer.wait_until(self._is_ready)
            if (item := self.take_for(producer)) is not _NO_ITEM:
                yield item
            del item
        self._end_reading()

    def take_for(self, producer: AnyProducer) -> Any:
        try:
            item = self.ready.popleft()
        except IndexError:  # The input has ended, or another producer was quicker.
            return _NO_ITEM
        producer.announce()  # There is room here, which only the stage can fill.
        return item

    def _is_ready(self) -> bool:
        return bool(self.ready) or not self.is_open

    def _end_reading(self) -> None:
        self.is_read_out = True
        if self.error is not None:
            raise self.error


def pour_result(producer: Producer, argument: Any) -> None:
    """Call the function, and pour out what it returns, unless it has given its items to `emit`."""
    producer.has_emitted = False
    result = producer.fn(argument)
    if isinstance(result, Iterator) or not producer.has_emitted:
        producer.pour(items_in(result, producer.fn))


class GeneratorStage(Stage):
    def __init__(self, name: str, buffer: int | None, spec: MapSpec, session: Session) -> None:
        super().__init__(name, buffer, spec.concurrency, latest=spec.latest)
        self._spec = spec
        self._session = session
        self._is_async = is_async(spec.fn)
        self._inbox = Inbox(self.buffer)
        self._inbox.scale = self.new_scale()
        # A thread refers to its listener only weakly, so the listener is kept here.
        self._producers: dict[AnyProducer, Listener | None] = {}
        self._news: dict[AnyProducer, None] = {}  # those that may have items, or have ended

    @abc.abstractmethod
    def _body(self) -> Callable[[Producer], object]:
        """What each thread runs. It must not refer to the stage, or a dead loop would be kept."""

    @abc.abstractmethod
    def _advance(self) -> bool:
        """Move what can be moved, and return whether the stage is done."""

    @abc.abstractmethod
    def _is_at_work(self) -> bool:
        """Whether a producer is busy with an item that it has taken."""

    def prepare(self, earlier: list[Stage], outbox: Outbox) -> None:
        self._outbox = outbox
        if self._is_async:
            # The function may itself call the runtime, and such calls must get the stage's mode.
            with PowerBlock(self._session, self._spec.power):
                self._context = contextvars.copy_context()
        else:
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
            listener = Listener(self._outbox)
            producer = Producer(self._spec.fn, body, self.route, pool, listener, self.buffer)
            producer.scale = self.new_scale()
            listener.receipt = partial(self._on_news, producer)
            producer.admission, producer.context = admission, self._context.copy()
            self._producers[producer] = listener
            producer.open()

    def _start_task(self, body: Callable[[TaskProducer], Any]) -> None:
        producer = TaskProducer(self._spec.fn, self.changed.loop, self.buffer)
        producer.scale = self.new_scale()
        producer.wake_reader = partial(self._on_news, producer)
        self._producers[producer] = None
        self._context.run(producer.start, body, self.task_name)

    def abandon(self) -> None:
        for producer in self._producers:
            producer.close()

    def _on_news(self, producer: AnyProducer) -> None:
        # The stage looks at the producer only after this, so it asks for more before it looks.
        producer.is_wanted = True
        if producer in self._producers:  # A delivery may come after the producer is forgotten.
            self._news[producer] = None
        self.changed.wake()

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
            # There may be thousands, and each one's end wakes this. Looking at them all each time
            # would take quadratic time.
            while left and not left[-1].is_open:
                left.pop()
            return not left

        try:
            await wait_shielded(have_ended, self.changed.wait)
        finally:
            self._inbox.ready.clear()
            for producer in list(self._producers):
                self._log_unseen(producer)
                self._forget(producer)

    def _log_unseen(self, producer: AnyProducer) -> None:
        # A runtime that closes fails all of a stage's threads. One of them has been reported.
        if isinstance(producer.error, RuntimeClosed) and self.counters.errors:
            producer.take_error()
        report_unheard(producer)

    def _forget(self, producer: AnyProducer) -> None:
        del self._producers[producer]
        self._news.pop(producer, None)
        self.counters.busy_seconds += producer.busy_seconds
        producer.ready.clear()

    def _idle_reason(self) -> str | None:
        if not self.output.has_room():
            return "blocked"
        return None if self._inbox.ready or self._is_at_work() else "starved"

    def busy_seconds(self) -> float:
        return super().busy_seconds() + sum(each.busy_seconds for each in self._producers.copy())

"""`Pipeline.flat_map`: several producers, each of which expands one input at a time.

Inputs are numbered, and producers take them in that order. A producer puts an `_End` after the
items of each. So the items of the oldest unfinished input are always at the head of some producer's
buffer, and to keep the order the stage need only know whose. The other producers meanwhile fill
their own buffers and wait, so an input that expands without end takes bounded memory.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ...._reporting import awaitable_error, glimpse
from ...._session.session import Session
from ...._workers.functions.shared_context import differs
from ..._channel.producer import Producer
from ..._channel.task_producer import TaskProducer
from .generators import AnyProducer, GeneratorStage, Inbox, pour_result
from .maps import MapSpec
from .stage import Failure


class _End(NamedTuple):
    """Follows what one input has given, in its producer's buffer."""

    number: int
    failure: Failure | None = None
    glimpse: str = ""


class FlatMapStage(GeneratorStage):
    def __init__(self, name: str, buffer: int | None, spec: MapSpec, session: Session) -> None:
        super().__init__(name, buffer, spec, session)
        # Who has each input. A producer signs here before it emits, so if the stage finds no owner,
        # there is nothing to pass on yet, and the first item will wake it.
        self._owners: dict[int, AnyProducer] = {}
        self._entered = self._passed = 0  # inputs put in the inbox; those whose `_End` has come

    def _body(self) -> Callable[[Producer], object]:
        return partial(_expand, self._inbox, self._owners, self._spec.skip)

    def _advance(self) -> bool:
        self._collect()
        inbox = self._inbox
        idle = self.concurrency - (self._entered - self._passed)
        taken = self.input.take(idle if self.is_latest else inbox.room())
        inbox.put_all(list(enumerate(taken, self._entered)))
        self._entered += len(taken)
        if has_ended := inbox.is_open and self.input.is_exhausted:
            inbox.end()
        if (taken or has_ended) and not self._is_async:  # A task ends if it finds no input.
            for producer in self._producers:
                producer.nudge()
        while self._is_async and inbox.ready and len(self._producers) < self.concurrency:
            first = inbox.ready.popleft()
            self._start_task(partial(_expand_on_loop, first, inbox, self._owners, self._spec.skip))
            self.changed.wake()  # That has made room in the inbox, so come round again.
        return not inbox.is_open and self._passed == self._entered

    def _collect(self) -> None:
        """Pass on what the producers have given, and forget those that have ended."""
        is_ordered = self._spec.ordered
        while is_ordered and (owner := self._owners.get(self._passed)):
            if not self._drain(owner):
                break
        # There may be thousands of tasks, so only those with news are looked at.
        for _ in range(len(self._news)):
            producer = next(iter(self._news))
            # Read this before its items. If it had ended by then, we will see every item that it
            # gave, and may forget it.
            has_ended = not producer.is_open
            if not is_ordered and producer.ready and not self.output.has_room():
                break
            del self._news[producer]
            while not is_ordered and self._drain(producer):
                pass
            if producer.ready and not is_ordered:
                # The output has filled up. It goes last, so that an endless one starves no other.
                self._news[producer] = None
            elif has_ended and producer.error is not None:
                # The function's own errors come as items, in an `_End`. So this one is from the
                # runtime, which is being closed.
                raise self.blame(producer.take_error())
            elif has_ended and not producer.ready:
                self._forget(producer)

    def _drain(self, producer: AnyProducer) -> bool:
        """Pass on its items up to the next `_End`, as room allows. Return whether that was met."""
        ready, room = producer.ready, self.output.room()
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
        if not (ready or producer.is_open):  # It ended while it still had items, so it was kept.
            self._news[producer] = None
        if end.failure is not None:
            self.raise_or_skip(end.failure, end.number, end.glimpse, "the rest of item")
        return True

    def _is_at_work(self) -> bool:
        return self._passed < self._entered

    def _log_unseen(self, producer: AnyProducer) -> None:
        super()._log_unseen(producer)
        self._owners.clear()
        for end in producer.ready:
            if type(end) is _End and end.failure is not None:
                self.log_unseen(end.failure)


def _expand(inbox: Inbox, owners: dict[int, Any], skip: bool, producer: Producer) -> None:
    thread = producer.thread
    assert thread is not None
    for number, item in inbox.read(producer):
        owners[number], end = producer, _End(number)
        try:
            # The thread goes on to other inputs, which must not see the variables that this sets.
            producer.context.copy().run(pour_result, producer, item)
        except BaseException as error:
            if producer.stopped:
                raise
            failure = Failure(awaitable_error(error, producer.fn), skip=skip)
            end = _End(number, failure, glimpse(item))
        del item
        thread.drop_hooks()  # Likewise, its `on_cancel` callbacks end with it.
        thread.items -= 1  # `emit` counts for the runtime's stats, and this is no item.
        producer.emit(end)
        if end.failure is not None and end.failure.is_fatal:
            return


async def _expand_on_loop(
    entry: tuple[int, Any], inbox: Inbox, owners: dict[int, Any], skip: bool, producer: TaskProducer
) -> None:
    """A task for each input would be slow, so one goes on for as long as inputs are ready.

    But a task cannot change its context. So it ends if an input has set a variable, which the next
    one must not see.
    """
    context = contextvars.copy_context()
    while True:
        number, item = entry
        owners[number], end = producer, _End(number)
        try:
            await producer.pour(producer.fn(item))
        except BaseException as error:
            if producer.is_unwinding():
                raise
            failure = Failure(awaitable_error(error, producer.fn), skip=skip)
            end = _End(number, failure, glimpse(item))
        await producer.emit(end)
        is_fatal = end.failure is not None and end.failure.is_fatal
        if is_fatal or not inbox.ready or differs(contextvars.copy_context(), context):
            return
        entry = inbox.take_for(producer)

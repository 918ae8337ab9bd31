"""`Pipeline.transform`: one producer, whose function is given an iterator of all the items."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._channel.producer import Producer
from ..._channel.task_producer import TaskProducer
from .generators import GeneratorStage, Inbox, pour_result


class TransformStage(GeneratorStage):
    def _body(self) -> Callable[[Producer], object]:
        return partial(_transform, self._inbox)

    def _advance(self) -> bool:
        inbox = self._inbox
        if self.is_latest and self.input.ready:
            with contextlib.suppress(IndexError):  # The function may take it at any moment.
                inbox.ready.popleft()
                self.counters.dropped += 1
        inbox.put_all(taken := self.input.take(1 if self.is_latest else inbox.room()))
        if has_ended := inbox.is_open and self.input.is_exhausted:
            # Without the error, the function would take a failed input for a complete one.
            inbox.end(self.input.error)
        if not self._producers:
            self._start_task(partial(_transform_on_loop, inbox))
        (producer,) = self._producers
        self.put(producer.take(self.output.room()))
        if taken or has_ended:
            producer.nudge()
        if not producer.is_exhausted:
            return False
        # The input's own error may come back through the function. That one has its note already,
        # and follows this stage's items when it returns.
        if producer.error is not None and (error := producer.take_error()) is not inbox.error:
            raise self.blame(error)
        return True

    @property
    def has_read_all(self) -> bool:
        return self._inbox.is_read_out

    def _is_at_work(self) -> bool:
        return any(producer.running for producer in self._producers)


def _transform(inbox: Inbox, producer: Producer) -> None:
    pour_result(producer, inbox.read(producer))


async def _transform_on_loop(inbox: Inbox, producer: TaskProducer) -> None:
    inputs: Any = inbox.read_on_loop(producer)
    try:
        await producer.pour(producer.fn(inputs))
    finally:
        await inputs.aclose()

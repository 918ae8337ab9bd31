"""One run of a pipeline: a task per stage, and the iterator that the consumer reads.

They are plain tasks, each cancelled once. A task group would wrap the consumer's errors, and tie
the block to one task, which generators cannot promise.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
from typing import Any, Generic, TypeVar

from .._loop.outbox import Outbox
from .._loop.waiting import Wakeup, wait_for_tasks
from .._reporting import log
from ._stage import Stage, spawn

T = TypeVar("T")


class Run(Generic[T]):
    def __init__(self, stages: list[Stage], outbox: Outbox) -> None:
        loop = outbox.loop
        self._stages = stages
        self._last = stages[-1]
        self._readable = self._last.reader = Wakeup(loop)
        self._left = False
        self._delivered: BaseException | None = None
        for stage in stages:
            stage.changed = Wakeup(loop)
        for upstream, stage in itertools.pairwise(stages):
            stage.upstream, upstream.reader = upstream, stage.changed
        for position, stage in enumerate(stages):
            stage.prepare(stages[:position], outbox)
        self._cancelled = 0  # how many stages, from the source on, have been told to stop
        self._begun: dict[int, asyncio.Task[Any]] = {}
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        for position, stage in enumerate(self._stages):
            self._tasks.append(task := spawn(self._run_stage(position), stage))
            task.add_done_callback(functools.partial(_end_if_cut_short, stage))

    async def _run_stage(self, position: int) -> None:
        stage, task = self._stages[position], asyncio.current_task()
        assert task is not None
        self._begun[position] = task
        if position < self._cancelled:
            task.cancel()
        try:
            await stage.run()
        except BaseException as error:
            if stage.is_orphan or isinstance(error, asyncio.CancelledError):
                raise
            stage.end(error)
            self._cancel_first(position)
        else:
            stage.end(stage.upstream.error if position else None)

    def _cancel_first(self, count: int) -> None:
        """A stage that has not begun cancels itself. Else it would never run its clean-up."""
        positions, self._cancelled = range(self._cancelled, count), max(self._cancelled, count)
        for position in positions:
            if position in self._begun:
                self._begun[position].cancel()

    def __aiter__(self) -> Run[T]:
        return self

    async def __anext__(self) -> T:
        last = self._last
        while not last.ready:
            if self._left:
                raise RuntimeError(
                    "this pipeline's block has been left. Read its results inside `async with`."
                )
            if last.ended:
                if last.error is None or self._delivered is not None:
                    raise StopAsyncIteration
                self._delivered = last.error
                raise _raisable(last.error)
            await self._readable.wait()
        item: T = last.ready.popleft()
        last.on_taken()
        return item

    async def leave(self) -> None:
        self._left = True
        if self._last.is_orphan:
            return
        try:
            self._cancel_first(len(self._stages))
            await wait_for_tasks(self._tasks)
        finally:
            if not self._last.is_orphan:
                self._readable.wake()
                self._clear()

    def _clear(self) -> None:
        seen: list[Any] = [self._delivered]
        for stage in self._stages:
            if stage.error is not None and not any(stage.error is error for error in seen):
                seen.append(stage.error)
                if not isinstance(stage.error, _CutShort):
                    message = "pipeline stage %r raised, and no consumer is waiting"
                    log(message, stage.name, error=stage.error)
            stage.error = None
            stage.ready.clear()
        self._delivered = None


class _CutShort(RuntimeError):
    pass


def _end_if_cut_short(stage: Stage, task: asyncio.Task[None]) -> None:
    """If its task was interrupted, or cancelled as the loop shuts down, a reader must not hang."""
    if not stage.ended:
        stage.end(_CutShort("the pipeline's tasks were cancelled or interrupted before its end."))
    stage.reader.wake()


def _raisable(error: BaseException) -> BaseException:
    """From ``__anext__``, this one would pass for the end of the stream."""
    if not isinstance(error, StopAsyncIteration):
        return error
    wrapped = RuntimeError("a pipeline stage raised StopAsyncIteration")
    wrapped.__cause__ = error
    return wrapped

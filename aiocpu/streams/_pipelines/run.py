"""One run of a pipeline: a task per stage, and the iterator that the consumer reads.

They are plain tasks, each cancelled once. A task group would wrap the consumer's errors, and tie
the block to one task, which generators cannot promise.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
from typing import Any, TypeVar

from ..._loop.outbox import Outbox
from ..._loop.waiting import Wakeup, wait_shielded
from ..._reporting import log
from .._channel.reader import Reader
from .stages.stage import Stage, spawn

T = TypeVar("T")


class Run(Reader[T]):
    def __init__(self, stages: list[Stage], outbox: Outbox) -> None:
        loop = outbox.loop
        self._stages = stages
        self._last = stages[-1]
        super().__init__(loop, self._last.ready, self._last.on_taken)
        self._readable = self._last.reader = Wakeup(loop)
        self._delivered: BaseException | None = None
        for stage in stages:
            stage.changed = Wakeup(loop)
        for upstream, stage in itertools.pairwise(stages):
            stage.upstream, upstream.reader = upstream, stage.changed
        for position, stage in enumerate(stages):
            stage.prepare(stages[:position], outbox)
        self._cancelled = 0  # how many stages, from the source on, have been told to stop
        self._begun: dict[int, asyncio.Task[Any]] = {}
        self._failures: dict[int, BaseException] = {}  # Leaving may cancel a stage that has one.
        self._tasks: list[asyncio.Task[None]] = []

    def open(self) -> None:
        """If a stage is refused, nothing has run."""
        try:
            for stage in self._stages:
                stage.open()
        except BaseException:
            for stage in self._stages:
                stage.abandon()
            raise

    def start(self) -> None:
        for position, stage in enumerate(self._stages):
            self._tasks.append(task := spawn(self._run_stage(position), stage))
            task.add_done_callback(functools.partial(_end_if_cut_short, stage))

    async def _run_stage(self, position: int) -> None:
        stage, task = self._stages[position], asyncio.current_task()
        assert task is not None
        self._begun[position] = task
        stage.on_failure = functools.partial(self._on_failure, position)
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
            is_early = position and not stage.has_read_all  # A transform may return.
            stage.end(stage.upstream.error if position and not is_early else None)
            self._cancel_first(position if is_early else 0)
        finally:
            stage.on_failure = id

    def _on_failure(self, position: int, error: BaseException) -> None:
        self._failures[position] = error
        self._cancel_first(position)

    def _cancel_first(self, count: int) -> None:
        """A stage that has not begun cancels itself. Else it would never run its clean-up."""
        positions, self._cancelled = range(self._cancelled, count), max(self._cancelled, count)
        for position in positions:
            if position in self._begun:
                self._begun[position].cancel()

    def _has_ended(self) -> bool:
        return self._last.ended

    def _take_error(self) -> BaseException | None:
        is_first, self._delivered = self._delivered is None, self._last.error
        return self._delivered if is_first else None

    def _arrival(self) -> asyncio.Future[None]:
        return self._readable.wait()

    async def leave(self, has_error: bool) -> None:
        self._is_left = True
        if self._last.is_orphan:
            return
        try:
            if not (has_error or self._cancelled or self._failures):
                self._stages[0].is_patient = True
            self._cancel_first(len(self._stages))
            await wait_shielded(
                lambda: all(task.done() for task in self._tasks), self._wait_for_end
            )
        finally:
            if not self._last.is_orphan:
                self._readable.wake()
                self._clear()

    async def _wait_for_end(self) -> None:
        try:
            await asyncio.wait(self._tasks)
        except asyncio.CancelledError:
            self._stages[0].is_patient = False
            self._stages[0].changed.wake()
            raise

    def _clear(self) -> None:
        seen: list[Any] = [self._delivered]
        for position, stage in enumerate(self._stages):
            stage.abandon()  # Its task may never have begun.
            error = self._failures.pop(position, stage.error)
            if error is not None and not any(error is other for other in seen):
                seen.append(error)
                if not isinstance(error, _CutShort):
                    log(
                        "pipeline stage %r raised, and no consumer is waiting",
                        stage.name,
                        error=error,
                    )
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

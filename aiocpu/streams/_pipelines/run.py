"""One run of a pipeline: a task per stage, and the iterator that the consumer reads.

They are plain tasks, and each is cancelled at most once, so that its clean-up is not interrupted. A
task group would wrap the consumer's errors. It would also have to be left by the task that entered
it, which a block inside an async generator cannot promise.
"""

from __future__ import annotations

import asyncio
import functools
from typing import Any, TypeVar

from ..._loop.outbox import Outbox
from ..._loop.waiting import Wakeup, is_orphan, wait_for_tasks
from ..._reporting import log
from ..._sched import do_nothing
from .._channel.reader import Reader
from .stages.stage import CUT_SHORT, UNHEARD, CutShort, Stage

T = TypeVar("T")

_NEVER_READ = (
    "a pipeline's block was left without a read, which has stopped it. To run a pipeline to its "
    "end for its stages' effects, use `await pipeline.run()`."
)


class Run(Reader[T]):
    def __init__(self, stages: list[Stage], outbox: Outbox) -> None:
        super().__init__(outbox)
        self._read_from(stages[-1].output)
        self._channel.wake_reader = self._wake
        self._stages = stages
        self._delivered: BaseException | None = None  # the error that the consumer has had
        for stage in stages:
            stage.changed = Wakeup(self._loop)
            stage.output.wake_writer = stage.changed.wake
        for position, stage in enumerate(stages):
            stage.connect(stages[:position])
        for position, stage in enumerate(stages):
            stage.prepare(stages[: position - stage.siblings_before], outbox)
        self._until_break, self._was_read = 1, False  # So the first read comes to `_wait`.
        self._cancelled = 0  # how many stages, from the source on, have been told to stop
        self._begun: dict[int, asyncio.Task[Any]] = {}
        # A stage that has failed waits for its other calls before it ends. If leaving cancels it
        # then, its error never reaches its output, and is logged from here.
        self._failures: dict[int, BaseException] = {}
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
            task = asyncio.create_task(self._run_stage(position), name=stage.task_name)
            self._tasks.append(task)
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
            stage.output.end(error)
            self._cancel_first(position - stage.siblings_before)
        else:
            if stage.has_read_all:
                stage.output.end(stage.input.error)
            else:  # A transform has returned early, so nothing that comes before it is wanted.
                stage.output.end()
                self._cancel_first(position)
        finally:
            stage.on_failure = do_nothing

    def _on_failure(self, position: int, error: BaseException) -> None:
        self._failures[position] = error
        self._cancel_first(position - self._stages[position].siblings_before)

    def _cancel_first(self, count: int) -> None:
        """Cancel the first ``count`` stages, but for those that have been cancelled already.

        A task that is cancelled before it begins runs none of its code, so it would never close its
        source or its threads. Such a stage is left to cancel itself, as it begins.
        """
        positions, self._cancelled = range(self._cancelled, count), max(self._cancelled, count)
        for position in positions:
            if position in self._begun:
                self._begun[position].cancel()

    async def _wait(self) -> None:
        self._was_read = True
        await super()._wait()

    def _take_error(self) -> BaseException | None:
        """The earlier stages' outputs may hold the same error, and `_clear` must not log it."""
        error = super()._take_error()
        if error is not None:
            self._delivered = error
        return error

    async def leave(self, has_error: bool) -> None:
        self._refuse_reads()
        if is_orphan(self._loop):
            return
        try:
            self._cancel_first(len(self._stages))
            await wait_for_tasks(self._tasks)
        finally:
            if not is_orphan(self._loop):
                self._clear()
        if not (has_error or self._was_read):
            log(_NEVER_READ)

    def _clear(self) -> None:
        """Drop the unread items, and log once each error that the consumer has not had."""
        seen: list[Any] = [self._delivered]
        for position, stage in enumerate(self._stages):
            stage.abandon()  # If its task never began, nothing else has closed its threads.
            error = self._failures.pop(position, stage.output.error)
            if error is not None and not any(error is other for other in seen):
                seen.append(error)
                if not isinstance(error, CutShort):
                    log(UNHEARD, stage.name, error=error)
            stage.output.error = None
            stage.output.ready.clear()
            if stage.is_latest:
                stage.input.error = None
                stage.input.ready.clear()
        # Both would make a reference cycle, and keep the source and the functions alive.
        self._delivered, self._channel.wake_reader = None, do_nothing


def _end_if_cut_short(stage: Stage, task: asyncio.Task[None]) -> None:
    """If its task was interrupted, or cancelled as the loop shuts down, a reader must not hang."""
    stage.output.end(CutShort(CUT_SHORT))

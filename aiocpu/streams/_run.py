"""One run of a pipeline: a task per stage, and the iterator that the consumer reads.

The task group lives in a task of its own. In the consumer's task it would wrap the consumer's
errors in a group, and tie the block to one task, which generators cannot promise.
"""

from __future__ import annotations

import asyncio
import itertools
from typing import Any, Generic, TypeVar

import anyio

from .._pool.job import logger
from .._pool.waiting import Signal
from ._stage import Stage, wait_out

T = TypeVar("T")


class Run(Generic[T]):
    def __init__(self, stages: list[Stage]) -> None:
        loop = asyncio.get_running_loop()
        self._stages = stages
        self._last = stages[-1]
        self._readable = self._last.reader = Signal(loop)
        self._left = False
        self._delivered: BaseException | None = None
        for stage in stages:
            stage.changed = Signal(loop)
        for upstream, stage in itertools.pairwise(stages):
            stage.upstream, upstream.reader = upstream, stage.changed
        self._scopes = [anyio.CancelScope() for _ in stages]
        for position, stage in enumerate(stages):
            stage.prepare(stages[:position])
        self._host = asyncio.create_task(self._run_stages(), name="aiocpu pipeline")

    async def _run_stages(self) -> None:
        async with anyio.create_task_group() as group:
            for position, stage in enumerate(self._stages):
                group.start_soon(self._run_stage, position, name=f"aiocpu stage {stage.name}")

    async def _run_stage(self, position: int) -> None:
        stage = self._stages[position]
        with self._scopes[position]:
            try:
                await stage.run()
            except asyncio.CancelledError:
                # If this is not our doing (the loop is shutting down), a reader must not hang.
                stage.end(_CutShort("the pipeline's tasks were cancelled before its end."))
                raise
            except BaseException as error:
                stage.end(error)
                for scope in self._scopes[:position]:
                    scope.cancel()
            else:
                stage.end(stage.upstream.error if position else None)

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
        for scope in self._scopes:
            scope.cancel()
        try:
            await wait_out([self._host])
        finally:
            self._readable.wake()
            self._clear()

    def _clear(self) -> None:
        seen: list[Any] = [None, self._delivered]
        for stage in self._stages:
            if not any(stage.error is error for error in seen):
                seen.append(stage.error)
                if not isinstance(stage.error, _CutShort):
                    message = "pipeline stage %r raised, and no consumer is waiting"
                    logger.warning(message, stage.name, exc_info=stage.error)
            stage.error = None
            stage.ready.clear()
        self._delivered = None


class _CutShort(RuntimeError):
    pass


def _raisable(error: BaseException) -> BaseException:
    """From ``__anext__``, this one would pass for the end of the stream."""
    if not isinstance(error, StopAsyncIteration):
        return error
    wrapped = RuntimeError("a pipeline stage raised StopAsyncIteration")
    wrapped.__cause__ = error
    return wrapped

"""A producer for an async generator: it is a task, and looks like `Producer` to its stage."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Coroutine
from time import perf_counter
from typing import Any

from ..._loop.waiting import Wakeup
from ..._reporting import awaitable_error, log_unheard
from .._pipelines.stages.stage import Stage, spawn


class LoopProducer:
    def __init__(
        self, fn: Callable[..., Any], stage: Stage, on_news: Callable[[LoopProducer], object]
    ) -> None:
        self.fn = fn
        self.ready: deque[Any] = deque()
        self.error: BaseException | None = None
        self.is_open = self.is_wanted = self.running = True
        self.stopped = False
        self.busy_seconds = 0.0
        self._stage = stage
        self._on_news = on_news
        self._wakeup = Wakeup(stage.changed.loop)
        self.nudge = self._wakeup.wake
        self._task: asyncio.Task[None] | None = None
        self._began = perf_counter()

    def start(self, body: Callable[[LoopProducer], Coroutine[Any, Any, None]]) -> None:
        self._task = spawn(self._main(body), self._stage)
        self._task.add_done_callback(self._on_task_end)

    def close(self) -> None:
        was_stopped, self.stopped = self.stopped, True
        if self._task is not None and not (was_stopped or self._stage.is_orphan):
            self._task.cancel()

    def is_unwinding(self) -> bool:
        return self.stopped or self._stage.is_orphan

    def take_error(self) -> BaseException:
        error, self.error = self.error, None
        assert error is not None
        return error

    def announce(self) -> None:
        self._on_news(self)

    async def _main(self, body: Callable[[LoopProducer], Coroutine[Any, Any, None]]) -> None:
        try:
            await body(self)
        except BaseException as error:
            if not self.is_unwinding():
                self.error = awaitable_error(error, self.fn)
            elif isinstance(error, Exception):
                log_unheard(self.fn, error)
            else:
                raise

    def _on_task_end(self, task: asyncio.Task[None]) -> None:
        self.busy_seconds += perf_counter() - self._began
        self.is_open = self.running = False
        self.announce()

    async def pour(self, items: Any) -> None:
        async with contextlib.aclosing(items):
            async for item in items:
                await self.emit(item)
                del item

    async def emit(self, item: Any) -> None:
        self.ready.append(item)
        self.announce()
        await self.wait_until(lambda: len(self.ready) < self._stage.buffer)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not (self.stopped or condition()):
            self.busy_seconds += perf_counter() - self._began
            self.running = False
            try:
                await self._wakeup.wait()
            finally:
                self._began, self.running = perf_counter(), True
        if self.stopped:  # Its function has swallowed the cancellation.
            raise asyncio.CancelledError

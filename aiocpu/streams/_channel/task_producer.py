"""A channel that is filled by an async generator, in a task. A stage uses it like a `Producer`."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from ..._clock import perf_counter
from ..._loop.waiting import Wakeup, is_orphan
from ..._reporting import awaitable_error, log_unheard
from ..._sched import do_nothing
from .channel import Channel


class TaskProducer(Channel):
    def __init__(
        self, fn: Callable[..., Any], loop: asyncio.AbstractEventLoop, buffer: int
    ) -> None:
        super().__init__(buffer)
        self.fn = fn
        self.running = True  # False while it waits for room or input, and once it has ended
        self.busy_seconds = 0.0
        self._wakeup = Wakeup(loop)
        self.wake_writer = self._wakeup.wake
        self._task: asyncio.Task[None] | None = None
        self._began = perf_counter()

    def start(self, body: Callable[[TaskProducer], Coroutine[Any, Any, None]], name: str) -> None:
        self._task = asyncio.create_task(self._main(body), name=name)
        self._task.add_done_callback(self._on_task_end)

    def close(self) -> None:
        """The task is cancelled only once, so that its clean-up is not interrupted."""
        was_unwinding, self.stopped = self.is_unwinding(), True
        if self._task is not None and not was_unwinding:
            self._task.cancel()

    def is_unwinding(self) -> bool:
        """Whether an exception in the task means that it is being closed, and has not failed."""
        return self.stopped or is_orphan(self._wakeup.loop)

    async def _main(self, body: Callable[[TaskProducer], Coroutine[Any, Any, None]]) -> None:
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
        """A task that is cancelled before it begins never runs `_main`, so the end is here."""
        self.busy_seconds += perf_counter() - self._began
        self.running = False
        self.end(self.error)
        self.wake_reader = do_nothing  # It refers back to this channel, which makes a cycle.

    async def pour(self, items: Any) -> None:
        async with contextlib.aclosing(items):
            async for item in items:
                await self.emit(item)
                del item

    async def emit(self, item: Any) -> None:
        if not self.put(item) or self.stopped:
            await self.wait_until(self.has_room)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Whoever makes the condition true must `nudge`."""
        while not (self.stopped or self.ask_for(condition)):
            self.busy_seconds += perf_counter() - self._began
            self.running = False
            try:
                await self._wakeup.wait()
            finally:
                self._began, self.running = perf_counter(), True
        if self.stopped:  # Its function has swallowed the cancellation, and would go on for ever.
            raise asyncio.CancelledError

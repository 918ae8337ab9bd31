"""Stages that apply a function: on the workers, or on the loop if it is async.

Items are numbered as they enter. A stage holds at most ``buffer + concurrency`` of them, whether
they are waiting, running, done out of turn, or ready for the next stage.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from .._modes import Modes, Options, PowerBlock
from .._pool.job import awaitable_error, logger
from .._pool.maps import glimpse
from .._pool.outbox import Outbox
from .._pool.routes import Route
from .._pool.runners import make_runner
from .._pool.waiting import wind_down
from ..power import PowerMode
from ._feed import Failure, FeedJob
from ._stage import Stage, spawn, wait_out

Locate = Callable[[PowerMode | None, int | None, str | None], tuple[Route, Outbox]]


@dataclass(frozen=True)
class MapSpec:
    fn: Callable[[Any], Any]
    concurrency: int
    ordered: bool
    skip: bool
    isolate: bool
    options: Options


class _MapStage(Stage):
    _inputs: dict[int, Any]  # items that have entered, and whose results are not yet in `ready`

    def __init__(self, name: str, buffer: int, spec: MapSpec) -> None:
        super().__init__(name, buffer, spec.concurrency)
        self._spec = spec
        self._capacity = buffer + spec.concurrency
        self._early: dict[int, tuple[range, list[Any]]] = {}  # done out of turn, by first number
        self._next = 0

    def _room(self) -> int:
        return self._capacity - len(self._inputs) - len(self.ready)

    def _idle_reason(self) -> str | None:
        if self._inputs:
            return None
        return "starved" if self._room() else "blocked"

    def _accept(self, span: range, results: list[Any]) -> None:
        if not self._spec.ordered:
            self._pass_on(span, results)
            return
        self._early[span.start] = (span, results)
        while self._next in self._early:
            span, results = self._early.pop(self._next)
            self._next = span.stop
            self._pass_on(span, results)

    def _pass_on(self, span: range, results: list[Any]) -> None:
        items = list(map(self._inputs.pop, span))
        if Failure not in map(type, results):
            self.put(results)
            return
        for number, item, result in zip(span, items, results, strict=True):
            if type(result) is not Failure:
                self.put([result])
                continue
            error = self.blame(result.error, f", on item {number}{glimpse(item)}")
            if result.is_fatal:
                raise error
            logger.warning("pipeline stage %r skips item %d", self.name, number, exc_info=error)

    def _log_unseen(self, news: list[tuple[range, list[Any]]]) -> None:
        for _, results in (*self._early.values(), *news):
            for result in results:
                if type(result) is Failure and not self.errors:
                    self.errors += 1
                    message = "pipeline stage %r raised, and no consumer is waiting"
                    logger.warning(message, self.name, exc_info=result.error)
        self._early.clear()


class ThreadedStage(_MapStage):
    job: FeedJob

    def __init__(self, name: str, buffer: int, spec: MapSpec, locate: Locate) -> None:
        super().__init__(name, buffer, spec)
        self._locate = locate

    def prepare(self, earlier: list[Stage]) -> None:
        spec = self._spec
        mode, threads, _, priority = spec.options
        self.job = FeedJob(
            spec.fn,
            *self._locate(mode, threads, priority),
            make_runner(spec.fn, isolate=spec.isolate),
            concurrency=spec.concurrency,
            skip=spec.skip,
            earlier=[stage.job for stage in earlier if isinstance(stage, ThreadedStage)],
            on_arrival=self.changed.wake,
        )
        self.concurrency = len(self.job.slots)
        self._inputs = self.job.inputs

    async def run(self) -> None:
        job, upstream = self.job, self.upstream
        try:
            while True:
                self.busy_seconds = job.busy_seconds
                for span, results in job.take_news():
                    self._accept(span, results)
                if job.finished and job.error is not None:
                    raise self.blame(job.take_error())
                if upstream.ready and (room := self._room()):
                    job.feed(upstream.take(room))
                if upstream.is_exhausted and not self._inputs:
                    return
                await self.pause(self._idle_reason())
        finally:
            await wind_down(job)
            self.busy_seconds = job.busy_seconds
            self._log_unseen(job.take_news())
            self._inputs.clear()


class AsyncStage(_MapStage):
    """A task is started for an item, and goes on to others for as long as any are ready."""

    def __init__(self, name: str, buffer: int, spec: MapSpec, modes: Modes) -> None:
        super().__init__(name, buffer, spec)
        self._modes = modes
        self._inputs = {}
        self._entered = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._news: list[tuple[range, list[Any]]] = []
        self._stopping = False

    def prepare(self, earlier: list[Stage]) -> None:
        # The tasks keep the mode, for whatever the function asks of the runtime.
        with PowerBlock(self._modes, self._spec.options):
            self._context = contextvars.copy_context()

    async def run(self) -> None:
        try:
            while True:
                news, self._news = self._news, []
                for span, results in news:
                    self._accept(span, results)
                if self.upstream.is_exhausted and not self._inputs:
                    return
                while len(self._tasks) < self.concurrency and (number := self._enter()) is not None:
                    task = self._context.run(spawn, self._work(number), self)
                    self._tasks.add(task)
                    task.add_done_callback(self._on_task_end)
                await self.pause(self._idle_reason())
        finally:
            self._stopping = True
            for task in self._tasks:
                task.cancel()
            await wait_out(list(self._tasks))
            self._log_unseen(self._news)
            self._inputs.clear()

    def _enter(self) -> int | None:
        """Take the next item if there is one and room for it, and return its number."""
        if self._stopping or not (self.upstream.ready and self._room()):
            return None
        (self._inputs[self._entered],) = self.upstream.take(1)
        self._entered += 1
        return self._entered - 1

    def _on_task_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self.changed.wake()

    async def _work(self, number: int | None) -> None:
        while number is not None:
            began = perf_counter()
            try:
                result = await self._spec.fn(self._inputs[number])
            except BaseException as error:
                if self._stopping and isinstance(error, asyncio.CancelledError):
                    raise
                result = Failure(awaitable_error(error, self._spec.fn), skip=self._spec.skip)
                self._stopping |= result.is_fatal
            self.busy_seconds += perf_counter() - began
            self._news.append((range(number, number + 1), [result]))
            del result
            self.changed.wake()
            number = self._enter()

"""What every stage of a running pipeline shares: its output, its waits and its counters.

A stage pulls from the one before it, only as much as it has room for. Its end, and its error,
come after its ready items. All of this happens on the loop.
"""

from __future__ import annotations

import abc
import asyncio
from collections import deque
from collections.abc import Coroutine
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from .._pool.maps import add_note
from .._pool.waiting import Signal, outlast


@dataclass(frozen=True, kw_only=True)
class StageStats:
    name: str
    concurrency: int
    items: int  # passed on; a batch counts as one
    errors: int
    busy_seconds: float  # in its function, summed over its concurrent calls
    blocked_seconds: float  # idle because its output was full: something later is slower
    starved_seconds: float  # idle for want of input: something earlier is slower


@dataclass(frozen=True, kw_only=True)
class PipelineStats:
    stages: tuple[StageStats, ...]  # the source first

    @property
    def bottleneck(self) -> str | None:
        """The stage with the most busy time per concurrent call. None before any work."""
        slowest = max(self.stages, key=lambda stage: stage.busy_seconds / stage.concurrency)
        return slowest.name if slowest.busy_seconds else None


class Stage(abc.ABC):
    upstream: Stage
    changed: Signal  # woken when this stage may be able to go on
    reader: Signal  # the next stage's `changed`, or the consumer's

    def __init__(self, name: str, buffer: int, concurrency: int = 1) -> None:
        self.name = name
        self.buffer = buffer
        self.concurrency = concurrency
        self.ready: deque[Any] = deque()
        self.ended = False
        self.error: BaseException | None = None
        self.items = self.errors = 0
        self.busy_seconds = 0.0
        self._idle = {"blocked": 0.0, "starved": 0.0}
        self._idle_now: tuple[str, float] | None = None

    def prepare(self, earlier: list[Stage]) -> None:  # noqa: B027
        """In the entering task, before any stage runs: take up the mode in force there."""

    @abc.abstractmethod
    async def run(self) -> None:
        """Return at the end of the input, or raise. If cancelled, leave nothing running."""

    @property
    def is_exhausted(self) -> bool:
        return self.ended and not self.ready

    def put(self, items: list[Any]) -> None:
        if items:
            self.ready.extend(items)
            self.items += len(items)
            self.reader.wake()

    def take(self, limit: int) -> list[Any]:
        pop = self.ready.popleft
        items = [pop() for _ in range(min(limit, len(self.ready)))]
        self.on_taken()
        return items

    def on_taken(self) -> None:
        self.changed.wake()

    def end(self, error: BaseException | None) -> None:
        self.ended, self.error = True, error
        self.reader.wake()

    def blame(self, error: BaseException, detail: str = "") -> BaseException:
        self.errors += 1
        add_note(error, f"aiocpu: raised in pipeline stage {self.name!r}{detail}")
        return error

    def note_idle(self, reason: str | None) -> None:
        """Begin a spell of being "blocked" or "starved", or with None, end it."""
        if self._idle_now is not None:
            earlier, since = self._idle_now
            self._idle[earlier] += perf_counter() - since
        self._idle_now = None if reason is None else (reason, perf_counter())

    async def pause(self, reason: str | None) -> None:
        self.note_idle(reason)
        try:
            await self.changed.wait()
        finally:
            self.note_idle(None)

    def stats(self) -> StageStats:
        idle = dict(self._idle)
        if (spell := self._idle_now) is not None:
            idle[spell[0]] += perf_counter() - spell[1]
        return StageStats(
            name=self.name,
            concurrency=self.concurrency,
            items=self.items,
            errors=self.errors,
            busy_seconds=self.busy_seconds,
            blocked_seconds=idle["blocked"],
            starved_seconds=idle["starved"],
        )


def spawn(coroutine: Coroutine[Any, Any, None], stage: Stage) -> asyncio.Task[None]:
    """A plain task for users' coroutines, which is cancelled once.

    Under an anyio scope, each await of their clean-up would be cancelled again.
    """
    return asyncio.create_task(coroutine, name=f"aiocpu stage {stage.name}")


async def wait_out(tasks: list[asyncio.Task[None]]) -> None:
    await outlast(lambda: all(task.done() for task in tasks), lambda: asyncio.wait(tasks))

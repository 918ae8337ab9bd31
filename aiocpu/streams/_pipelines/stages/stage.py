"""What every stage of a running pipeline shares: its output, its waits and its counters.

A stage pulls from the one before it, only as much as it has room for. Its end, and its error,
come after its ready items. All of this happens on the loop.
"""

from __future__ import annotations

import abc
import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from ...._loop.outbox import Outbox
from ...._loop.waiting import Wakeup, is_orphan
from ...._reporting import add_note
from ...._sched import Route
from ..stats import Counters

# A stage holds no more than this, whatever it is allowed: reading further ahead gains nothing.
MAX_BUFFER = 1_000_000


@dataclass(frozen=True, kw_only=True)
class StageStats:
    """The counters of one stage of a pipeline, or of its source."""

    name: str
    """Its ``name`` option, or else its function's name; unique within the pipeline."""
    concurrency: int
    """How many calls it may run at once."""
    items: int
    """How many items it has passed on. A batch counts as one."""
    errors: int
    """How many errors it has had, skipped ones included."""
    busy_seconds: float
    """Time in its function, summed over its concurrent calls."""
    blocked_seconds: float
    """Time idle because its output was full: something later is slower."""
    starved_seconds: float
    """Time idle with no input: something earlier is slower."""


@dataclass(frozen=True, kw_only=True)
class PipelineStats:
    """From `Pipeline.stats`: a snapshot of each stage's counters."""

    stages: tuple[StageStats, ...]
    """The source, and then each stage in order."""

    @property
    def bottleneck(self) -> str | None:
        """The name of the stage with the most busy time per concurrent call, if any has worked."""
        slowest = max(self.stages, key=lambda stage: stage.busy_seconds / stage.concurrency)
        return slowest.name if slowest.busy_seconds else None


class Stage(abc.ABC):
    upstream: Stage
    changed: Wakeup  # woken when this stage may be able to go on
    reader: Wakeup  # the next stage's `changed`, or the consumer's
    route: Route | None = None  # if its function runs on the workers
    is_patient = False  # for a source: whether leaving waits for it however long it is blocked

    def __init__(self, name: str, buffer: int, concurrency: int = 1) -> None:
        self.name = name
        self.buffer = min(buffer, MAX_BUFFER)
        self.concurrency = concurrency
        self.ready: deque[Any] = deque()
        self.ended = False
        self.error: BaseException | None = None
        self.on_failure: Callable[[BaseException], object] = id  # before it waits for its calls
        self.counters = Counters()

    def prepare(self, earlier: list[Stage], outbox: Outbox) -> None:  # noqa: B027
        """In the entering task, before any stage runs: take up the mode in force there."""

    def open(self) -> None:  # noqa: B027
        """Likewise, once all are prepared: be admitted, or raise."""

    def abandon(self) -> None:  # noqa: B027
        """Undo `open`, or what there was of it."""

    @abc.abstractmethod
    async def run(self) -> None:
        """Return at the end of the input, or raise. If cancelled, leave nothing running."""

    @property
    def is_exhausted(self) -> bool:
        return self.ended and not self.ready

    @property
    def has_read_all(self) -> bool:
        """Once it has returned. If not, what became of the rest of its input does not matter."""
        return self.upstream.is_exhausted

    @property
    def is_orphan(self) -> bool:
        return is_orphan(self.changed.loop)

    def put(self, items: list[Any]) -> None:
        if items:
            self.ready.extend(items)
            self.counters.items += len(items)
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

    def blame(
        self, error: BaseException, detail: str = "", *, is_fatal: bool = True
    ) -> BaseException:
        self.counters.errors += 1
        add_note(error, f"aiocpu: raised in pipeline stage {self.name!r}{detail}")
        if is_fatal:
            self.on_failure(error)
        return error

    async def pause(self, reason: str | None) -> None:
        """A wake since the last pause ends this one. An eager task can wake as it is started."""
        self.counters.note_idle(reason)
        try:
            await (asyncio.sleep(0) if self.changed.was_missed else self.changed.wait())
        finally:
            self.changed.was_missed = False
            self.counters.note_idle(None)

    def busy_seconds(self) -> float:
        return self.counters.busy_seconds

    def stats(self) -> StageStats:
        return StageStats(
            name=self.name,
            concurrency=self.concurrency,
            items=self.counters.items,
            errors=self.counters.errors,
            busy_seconds=self.busy_seconds(),
            blocked_seconds=self.counters.idle_seconds("blocked"),
            starved_seconds=self.counters.idle_seconds("starved"),
        )


def spawn(coroutine: Coroutine[Any, Any, None], stage: Stage) -> asyncio.Task[None]:
    return asyncio.create_task(coroutine, name=f"aiocpu stage {stage.name}")

"""What every stage of a running pipeline shares: its two channels, its waits and its counters.

A stage takes from its input only as much as it has room for, so a slow consumer holds back every
stage before it. Its end, and its error, come after its items. All of this happens on the loop.
"""

from __future__ import annotations

import abc
import asyncio
from collections.abc import Callable
from typing import Any

from ...._loop.outbox import Outbox
from ...._loop.waiting import Wakeup, is_orphan
from ...._reporting import log
from ...._sched import Route, do_nothing
from ..._channel.channel import Channel
from ..._channel.scale import DEFAULT_ITEMS, Scale
from ..stats import Counters, StageStats
from .newest import Newest

UNHEARD = "pipeline stage %r raised, and no consumer is waiting"
CUT_SHORT = "the pipeline's tasks were cancelled or interrupted before its end."

_NO_INPUT = Channel(0)
_NO_INPUT.end()


class Failure:
    """Takes the place of the result of an item that raised, so that it keeps that item's order."""

    __slots__ = ("error", "is_fatal")

    def __init__(self, error: BaseException, *, skip: bool) -> None:
        self.error = error
        self.is_fatal = not (skip and isinstance(error, Exception))


class CutShort(RuntimeError):
    """Ends the output of a stage that was stopped. It is never logged, as it is no news."""


class Stage(abc.ABC):
    changed: Wakeup  # woken when this stage may be able to go on
    route: Route | None = None  # if its function runs on the workers
    is_shown = True  # in the stats
    siblings_before = 0  # for a branch of a fork: how many of the stages before it are others

    def __init__(
        self, name: str, buffer: int | None, concurrency: int = 1, *, latest: bool = False
    ) -> None:
        """With no ``buffer``, the bound is the default one, in items and in bytes."""
        self.name, self.task_name = name, f"aiocpu stage {name}"
        self.is_latest, self._given_buffer = latest, buffer
        self.input = _NO_INPUT
        self.output = self.new_channel()
        self.buffer = self.output.capacity
        self.concurrency = concurrency
        # A stage that fails first waits for its other calls, which may take long. This tells its
        # run at once, so that the earlier stages stop.
        self.on_failure: Callable[[BaseException], object] = do_nothing
        self.counters = Counters(name)

    def new_scale(self) -> Scale | None:
        return Scale() if self._given_buffer is None else None

    def new_channel(self) -> Channel:
        channel = Channel(self._given_buffer or DEFAULT_ITEMS)
        channel.scale = self.new_scale()
        return channel

    def connect(self, earlier: list[Stage]) -> None:
        """Read the output of the stage before, if there is one."""
        if earlier:
            self.input = earlier[-1].output if self.input is _NO_INPUT else self.input
            self.input.wake_reader = self.changed.wake
        if self.is_latest:
            self.input = Newest(self.input, self.counters)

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
    def has_read_all(self) -> bool:
        """Asked once it has returned. If not, an error in the rest of its input does not matter."""
        return self.input.is_exhausted

    @property
    def is_orphan(self) -> bool:
        return is_orphan(self.changed.loop)

    def put(self, items: list[Any]) -> None:
        self.counters.items += len(items)
        self.output.put_all(items)

    def blame(self, error: BaseException, detail: str = "") -> BaseException:
        """Return the error that this stage is about to raise."""
        self.on_failure(self.counters.blame(error, detail))
        return error

    def raise_or_skip(self, failure: Failure, number: int, glimpse: str, skipped: str) -> None:
        """All that came before item ``number`` has been passed on, so its failure is due."""
        detail = f", on item {number}{glimpse}"
        if failure.is_fatal:
            raise self.blame(failure.error, detail)
        error = self.counters.blame(failure.error, detail)
        log("pipeline stage %r skips %s %d", self.name, skipped, number, error=error)

    def log_unseen(self, failure: Failure) -> None:
        """The stage has ended before this was due. Its siblings fail alike, so one is enough."""
        if not self.counters.errors:
            self.counters.errors += 1
            log(UNHEARD, self.name, error=failure.error)

    async def pause(self, reason: str | None) -> None:
        """Wait for input, for room, or for news of the stage's own calls.

        The output's reader is on this loop, so it cannot take an item between the stage's last look
        and its request for room here. But the input's writer may be a thread. So the stage asks for
        input as it wakes, which is before it looks.

        An eager task runs as it is created, and may wake the stage before that has paused. So a
        wake since the last pause ends this one at once.
        """
        self.counters.note_idle(reason)
        self.output.is_waiting = True
        try:
            await (asyncio.sleep(0) if self.changed.was_missed else self.changed.wait())
        finally:
            self.changed.was_missed = False
            self.input.is_wanted = True
            if type(self.input) is Newest:
                self.input.pull()
            self.counters.note_idle(None)

    def busy_seconds(self) -> float:
        return self.counters.busy_seconds

    def stats(self) -> StageStats:
        return StageStats(
            name=self.name,
            concurrency=self.concurrency,
            items=self.counters.items,
            errors=self.counters.errors,
            dropped=self.counters.dropped,
            busy_seconds=self.busy_seconds(),
            blocked_seconds=self.counters.idle_seconds("blocked"),
            starved_seconds=self.counters.idle_seconds("starved"),
        )

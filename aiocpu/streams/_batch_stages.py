"""Stages that gather items into lists, and spread lists out again."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

from .._reporting import awaitable_error
from ._limits import BatchLimits
from ._stage import Stage


class BatchStage(Stage):
    """Counts items, not batches, against its buffer: it holds fewer than ``buffer + size``."""

    def __init__(self, name: str, buffer: int, limits: BatchLimits) -> None:
        super().__init__(name, buffer)
        self._limits = limits
        self._is_due = False
        self._sizes: deque[int] = deque()  # of the batches in `ready`, and of some that have left
        self._items_held = 0

    async def run(self) -> None:
        upstream = self.upstream
        while not upstream.is_exhausted:
            if self._held() >= self.buffer:
                await self.pause("blocked")
            elif upstream.ready:
                batch = await self._gather()
                self._sizes.append(len(batch))
                self._items_held += len(batch)
                self.put([batch])
            else:
                await self.pause("starved")

    def _held(self) -> int:
        while len(self._sizes) > len(self.ready):
            self._items_held -= self._sizes.popleft()
        return self._items_held

    async def _gather(self) -> list[Any]:
        batch: list[Any] = []
        max_wait, timer = self._limits.max_wait, None
        self._is_due = max_wait == 0
        try:
            while not (self._fill(batch) or self._is_due or self.upstream.is_exhausted):
                if timer is None and max_wait is not None and max_wait != math.inf:
                    timer = asyncio.get_running_loop().call_later(max_wait, self._on_deadline)
                await self.pause("starved")
        finally:
            if timer is not None:
                timer.cancel()
        return batch

    def _on_deadline(self) -> None:
        self._is_due = True
        self.changed.wake()

    def _fill(self, batch: list[Any]) -> bool:
        """Add the ready items that fit, and return whether the batch is complete."""
        limits, upstream = self._limits, self.upstream
        if limits.cost is None:
            batch += upstream.take(limits.size - len(batch))
            return limits.is_full(batch)
        try:
            while upstream.ready and len(batch) < limits.size:
                if not limits.admits(batch, upstream.ready[0]):
                    return True
                batch += upstream.take(1)
            return limits.is_full(batch)
        except BaseException as error:
            self.put([batch])  # Like any earlier items, these come before the error.
            raise self.blame(awaitable_error(error, limits.cost))  # noqa: B904


class UnbatchStage(Stage):
    """Holds at most ``buffer`` items and the rest of one batch."""

    async def run(self) -> None:
        upstream = self.upstream
        rest: Iterator[Any] = iter(())
        while True:
            room = self.buffer - len(self.ready)
            items: list[Any] = []
            try:
                items.extend(itertools.islice(rest, room))
                while len(items) < room and upstream.ready:
                    rest = _iterate(upstream.take(1)[0])
                    items.extend(itertools.islice(rest, room - len(items)))
            except BaseException as error:
                raise self.blame(awaitable_error(error, rest))  # noqa: B904
            finally:
                self.put(items)
            if len(items) < room and upstream.is_exhausted:
                return
            await self.pause("starved" if len(items) < room else "blocked")


def _iterate(batch: Any) -> Iterator[Any]:
    try:
        return iter(batch)  # type: ignore[no-any-return]
    except TypeError:
        raise TypeError(
            f"unbatch() got a {type(batch).__name__}, which is not iterable. "
            "Have the stage before it return a list of items."
        ) from None

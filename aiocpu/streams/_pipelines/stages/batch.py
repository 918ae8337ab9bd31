"""The stage that gathers items into lists."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from typing import Any

from ...._reporting import awaitable_error
from ..._limits import SMALL_BATCH, BatchLimits, look_delay, next_look
from .stage import Stage


class BatchStage(Stage):
    """Counts items, not batches, against its buffer: it holds fewer than ``buffer + size``."""

    def __init__(self, name: str, buffer: int | None, limits: BatchLimits) -> None:
        super().__init__(name, buffer)
        self._limits = limits
        self._scale, self.output.scale = self.output.scale, None
        self._is_due = self._is_look_due = False
        self._look_timer: asyncio.TimerHandle | None = None
        self._items: list[Any] = []  # taken for the next batch
        self._fit = 0  # how many of them are known to fit it
        self._sizes: deque[int] = deque()  # of the batches in the output, and of some taken since
        self._items_held = 0

    async def run(self) -> None:
        upstream = self.input
        while self._items or not upstream.is_exhausted:
            if self._held() >= self.buffer:
                await self.pause("blocked")
            elif self._items or upstream.ready:
                batch = await self._gather()
                if self._scale is not None:
                    self.buffer = self._scale.weigh_all(batch)
                self._sizes.append(len(batch))
                self._items_held += len(batch)
                self.put([batch])
                del batch
            else:
                await self.pause("starved")

    def _held(self) -> int:
        """How many items the output holds. The reader does not say what it takes, so count here."""
        while len(self._sizes) > len(self.output.ready):
            self._items_held -= self._sizes.popleft()
        return self._items_held

    async def _gather(self) -> list[Any]:
        """Wait until a batch is complete. Items that were taken and do not fit begin the next."""
        loop, max_wait = self.changed.loop, self._limits.max_wait
        timer = None
        self._is_due, self._fit = max_wait == 0, 0
        try:
            while not self._fill():
                if timer is None and max_wait is not None and max_wait != math.inf:
                    timer = loop.call_later(max_wait, self._on_deadline)
                if self._look_timer is None and self._fit < len(self._items):
                    # `cost` has not seen the newest items. The batch may be full already, and if no
                    # more items come, nothing but this timer would find that out.
                    self._look_timer = loop.call_later(look_delay(self._fit), self._on_look_due)
                await self.pause("starved")
        except BaseException:
            self._items = []
            raise
        finally:
            for each in (timer, self._look_timer):
                if each is not None:
                    each.cancel()
            self._look_timer = None
        batch, self._items = self._items[: self._fit], self._items[self._fit :]
        return batch

    def _on_deadline(self) -> None:
        self._is_due = True
        self.changed.wake()

    def _on_look_due(self) -> None:
        self._look_timer, self._is_look_due = None, True
        self.changed.wake()

    def _fill(self) -> bool:
        """Take the ready items that may fit, and return whether the batch is complete."""
        limits, upstream, items = self._limits, self.input, self._items
        if limits.cost is None:
            items += upstream.take(limits.size - len(items))
            self._fit = len(items)
            return len(items) == limits.size or self._is_due or upstream.is_exhausted
        try:
            while True:
                goal = min(limits.size, next_look(self._fit))
                items += upstream.take(goal - len(items))
                is_last = (self._is_due or not upstream.is_open) and not upstream.ready
                # Trying a large batch after every item would take quadratic time, so put it off.
                if len(items) < goal and self._fit >= SMALL_BATCH:
                    if not (is_last or self._is_look_due):
                        return False
                    self._is_look_due = False
                self._fit, error = limits.fitting(items, self._fit)
                if error is not None:
                    raise error
                if self._fit < len(items) or self._fit == limits.size:
                    return True
                if not upstream.ready:
                    return limits.is_at_max_cost(items) or is_last
        except BaseException as error:
            self.put([items[: self._fit]])  # Like any earlier items, these come before the error.
            raise self.blame(awaitable_error(error, limits.cost))  # noqa: B904

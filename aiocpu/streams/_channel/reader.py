"""The async iterator over a channel, for streams, pipelines and `as_completed` alike."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from ..._loop.outbox import Outbox
from ..._loop.waiting import is_orphan, resolve
from .channel import Channel
from .listener import Listener

T = TypeVar("T")

# A thread can keep ahead of its reader for ever. A reader that never waited would hold up every
# other task, and its own timeout. So it lets the loop run after this many items.
ITEMS_PER_ITERATION = 1024

_NO_ITEMS: deque[Any] = deque()


class Reader(Listener, Generic[T]):
    """Several tasks may read at once. One of them, the *leader*, waits for the channel.

    The others wait in order, and each is woken when the one before it has stopped waiting. So an
    item wakes one task and not all of them. `receipt` is the leader's future, if there is a leader.
    """

    receipt: asyncio.Future[None] | None

    def __init__(self, outbox: Outbox) -> None:
        super().__init__(outbox)
        self._loop = outbox.loop
        self._is_left = False
        self._followers: deque[asyncio.Future[None]] = deque()
        self._until_break = ITEMS_PER_ITERATION

    def _read_from(self, channel: Channel) -> None:
        """This is apart from ``__init__``, since a stream's channel is made from its listener."""
        self._channel, self._ready = channel, channel.ready

    def _take_error(self) -> BaseException | None:
        """What to raise after the last item. It is raised once, and later reads find the end."""
        return None if self._channel.error is None else self._channel.take_error()

    def _wake(self) -> None:
        """On the loop. A thread does the same through a `WeakSink`."""
        if self.receipt is not None:
            resolve(self.receipt)

    def _next_wake(self, is_needless: Callable[[], object]) -> asyncio.Future[None]:
        """A thread changes what is looked at, and then reads `receipt`. So set that, then look."""
        waiter = self.receipt = self._loop.create_future()
        if is_needless():
            resolve(waiter)
        return waiter

    async def _wait_for_admission(self, job: Any, is_decided: Callable[[], object]) -> None:
        """Only entering a block may raise `Overloaded`, so it waits until that cannot happen."""
        while not is_decided():
            await self._next_wake(is_decided)
        self.receipt = None
        # A job sets `has_started` before its function can fail. So if there is an error, and the
        # flag is still clear after that, the error is a refusal and is not the function's.
        if job.error is not None and not job.has_started:
            raise job.take_error()

    def _refuse_reads(self) -> None:
        """The block is being left. Another task may still be waiting to read, and must be told."""
        self._is_left, self._ready = True, _NO_ITEMS
        if self.receipt is not None and not is_orphan(self._loop):
            resolve(self.receipt)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._until_break -= 1
        if not (self._ready and self._until_break > 0):
            await self._wait()
        # Nothing is awaited from here on, so a read that is cancelled loses no item.
        item: T = self._ready.popleft()
        if self._channel.is_waiting:
            self._channel.nudge()
        return item

    async def take_all(self) -> list[T]:
        """The next item, and those that are ready behind it."""
        return [await anext(self), *self._channel.take(len(self._ready))]

    async def _wait(self) -> None:
        self._until_break, channel = ITEMS_PER_ITERATION, self._channel
        if self._ready:
            await asyncio.sleep(0)
        try:
            while not self._ready:
                if self._is_left:
                    raise RuntimeError(
                        "this block has been left. Read its results inside `async with`."
                    )
                # Look for items again: the last may have come just before the channel ended.
                if not channel.is_open and not self._ready:
                    raise _raisable(self._take_error())
                if self.receipt is not None:
                    await self._follow()
                    continue
                waiter = self._loop.create_future()
                try:
                    self.receipt = waiter  # Before asking, or the writer would find nobody to wake.
                    if not channel.want():
                        await waiter
                finally:
                    # Another task may be leaving the block, and waiting on a receipt of its own.
                    if self.receipt is waiter:
                        self.receipt = None
        finally:
            has_leader = self.receipt is not None and not self._is_left
            if self._followers and not has_leader and not is_orphan(self._loop):
                self._wake_a_follower()

    def _follow(self) -> asyncio.Future[None]:
        # A task that polls with a timeout leaves a cancelled future here each time.
        while self._followers and self._followers[-1].done():
            self._followers.pop()
        self._followers.append(follower := self._loop.create_future())
        return follower

    def _wake_a_follower(self) -> None:
        while self._followers and self._followers[0].done():
            self._followers.popleft()
        if self._followers:
            resolve(self._followers.popleft())


def _raisable(error: BaseException | None) -> BaseException:
    """From ``__anext__``, a function's StopAsyncIteration would pass for the end of the stream."""
    if not isinstance(error, StopAsyncIteration):
        return StopAsyncIteration() if error is None else error
    wrapped = RuntimeError("the function behind this stream raised StopAsyncIteration")
    wrapped.__cause__ = error
    return wrapped

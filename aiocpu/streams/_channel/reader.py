"""The iterator that a consumer reads, for pipelines, streams and `as_completed` alike."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, Self, TypeVar

from ..._loop.waiting import is_orphan, resolve

T = TypeVar("T")

ITEMS_PER_TURN = 1024  # of the loop, however many are ready


class Reader(Generic[T]):
    """Of several tasks that read at once, one waits for the next item and the others for it."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, ready: deque[Any], on_taken: Callable[[], object]
    ) -> None:
        self._loop = loop
        self._ready = ready
        self._on_taken = on_taken
        self._is_left = self._has_leader = False
        self._followers: deque[asyncio.Future[None]] = deque()
        self._until_break = ITEMS_PER_TURN

    def _has_ended(self) -> bool:
        """Whether nothing more will be added to the ready items."""
        raise NotImplementedError

    def _take_error(self) -> BaseException | None:
        """After the last item. It is given once."""
        raise NotImplementedError

    def _arrival(self) -> Awaitable[object]:
        """It ends at the next item or at the end, and may end sooner."""
        raise NotImplementedError

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._until_break -= 1
        if not (self._ready and self._until_break > 0):
            await self._wait()
        item: T = self._ready.popleft()
        self._on_taken()
        return item

    async def _wait(self) -> None:
        self._until_break = ITEMS_PER_TURN
        if self._ready:  # A thread can keep ahead for ever, and a timeout would never come.
            await asyncio.sleep(0)
        try:
            while not self._ready:
                if self._is_left:
                    raise RuntimeError(
                        "this block has been left. Read its results inside `async with`."
                    )
                if self._has_ended() and not self._ready:
                    raise _raisable(self._take_error())
                if self._has_leader:
                    await self._follow()
                elif not self._ready:
                    self._has_leader = True
                    try:
                        await self._arrival()
                    finally:
                        self._has_leader = False
        finally:
            if self._followers and not self._has_leader and not is_orphan(self._loop):
                self._wake_a_follower()

    def _follow(self) -> asyncio.Future[None]:
        while self._followers and self._followers[-1].done():  # One that polls with timeouts.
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

"""The first stage of a pipeline. It holds at most ``buffer`` items, and closes its source."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import itertools
import threading
from collections.abc import AsyncIterable, Iterable
from time import perf_counter
from typing import Any

from .._pool.control import start_thread
from .._pool.job import awaitable_error, logger
from .._pool.waiting import see_through, watch
from .._system.masks import widen_this_thread
from ._stage import Stage, spawn, wait_out

_END = object()


def source_stage(source: Iterable[Any] | AsyncIterable[Any], buffer: int) -> Stage:
    if isinstance(source, AsyncIterable):
        return _AsyncSource(source, buffer)
    return (_PlainSource if type(source) in (list, tuple, range) else _ThreadSource)(source, buffer)


class _Source(Stage):
    def __init__(self, source: Any, buffer: int) -> None:
        super().__init__("source", buffer)
        self._source = source
        self._failure: BaseException | None = None

    def _closers(self, iterator: object, method: str) -> list[Any]:
        owners = [iterator] if iterator is self._source else [iterator, self._source]
        return [close for owner in owners if callable(close := getattr(owner, method, None))]

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise self.blame(failure)

    def _log_failure(self) -> None:
        if self._failure is not None:
            logger.warning("a pipeline's source raised as it was left", exc_info=self._failure)


class _PlainSource(_Source):
    """A built-in sequence cannot block, so it needs no thread."""

    async def run(self) -> None:
        iterator = iter(self._source)
        while True:
            room = self.buffer - len(self.ready)
            self.put(items := list(itertools.islice(iterator, room)))
            if len(items) < room:
                return
            await self.pause("blocked")


class _ThreadSource(_Source):
    """Any other iterable may block, so a thread of its own advances it and then closes it."""

    def __init__(self, source: Any, buffer: int) -> None:
        super().__init__(source, buffer)
        self._room = threading.Event()
        self._stopping = self._rung = False

    async def run(self) -> None:
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        done: concurrent.futures.Future[None] = concurrent.futures.Future()

        def main() -> None:
            try:
                widen_this_thread()
                context.run(self._pull_and_close, loop)
            except BaseException as error:
                self._failure = awaitable_error(error, self._source)
            done.set_result(None)

        thread = start_thread(main, "aiocpu-source")
        try:
            await watch(done)
            self._raise_failure()
        finally:
            self._stopping = True
            self._room.set()
            await see_through(done)
            thread.join()
            self._log_failure()

    def _pull_and_close(self, loop: asyncio.AbstractEventLoop) -> None:
        iterator = None
        try:
            iterator = iter(self._source)
            while self._wait_for_room():
                began = perf_counter()
                item = next(iterator, _END)
                self.busy_seconds += perf_counter() - began
                if item is _END:
                    return
                # Append, then test the flag; the loop clears the flag, then looks.
                self.ready.append(item)
                self.items += 1
                del item
                if not self._rung:
                    self._rung = True
                    loop.call_soon_threadsafe(self._announce)
        finally:
            for close in self._closers(iterator, "close"):
                close()

    def _wait_for_room(self) -> bool:
        while len(self.ready) >= self.buffer and not self._stopping:
            self._room.clear()
            if len(self.ready) >= self.buffer and not self._stopping:
                self.note_idle("blocked")
                self._room.wait()
                self.note_idle(None)
        return not self._stopping

    def _announce(self) -> None:
        self._rung = False
        self.reader.wake()

    def on_taken(self) -> None:
        if not self._room.is_set():
            self._room.set()


class _AsyncSource(_Source):
    _stopping = _interruptible = False

    async def run(self) -> None:
        task = spawn(self._pull_and_close(), self)
        try:
            await asyncio.wait([task])
            self._raise_failure()
        finally:
            # A task cancelled before its first step would never close the source.
            self._stopping = True
            if self._interruptible:
                task.cancel()
            await wait_out([task])
            self._log_failure()

    async def _pull_and_close(self) -> None:
        iterator = None
        try:
            try:
                iterator = aiter(self._source)
                self._interruptible = True
                await self._pull(iterator)
            finally:
                self._interruptible = False
                for aclose in self._closers(iterator, "aclose"):
                    await aclose()
        except BaseException as error:
            if not (self._stopping and isinstance(error, asyncio.CancelledError)):
                self._failure = awaitable_error(error, self._source)

    async def _pull(self, iterator: Any) -> None:
        with contextlib.suppress(StopAsyncIteration):
            while not self._stopping:
                if len(self.ready) >= self.buffer:
                    await self.pause("blocked")
                    continue
                began = perf_counter()
                self.put([await anext(iterator)])
                self.busy_seconds += perf_counter() - began

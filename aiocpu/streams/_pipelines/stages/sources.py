"""The first stage of a pipeline. It holds at most ``buffer`` items, and closes its source."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import threading
from collections.abc import AsyncIterable, Iterable
from time import perf_counter
from typing import Any

from ...._loop.outbox import Outbox
from ...._loop.waiting import wait_for_tasks, wait_shielded
from ...._reporting import awaitable_error, log
from ..._channel.reader import ITEMS_PER_TURN
from .puller import Puller, closers
from .stage import Stage, spawn

_BLOCKED_SECONDS = 1.0  # how long an error or a cancellation waits for a source's `next()`


def source_stage(source: Iterable[Any] | AsyncIterable[Any], buffer: int) -> Stage:
    if isinstance(source, AsyncIterable):
        return _AsyncSource(source, buffer)
    return (_PlainSource if type(source) in (list, tuple, range) else _ThreadSource)(source, buffer)


class _Source(Stage):
    def __init__(self, source: Any, buffer: int) -> None:
        super().__init__("source", buffer)
        self._source = source
        self._failure: BaseException | None = None

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise self.blame(failure)

    def _log_failure(self) -> None:
        if self._failure is not None:
            log("a pipeline's source raised as it was left", error=self._failure)


class _PlainSource(_Source):
    """A built-in sequence cannot block, so it needs no thread, and little reading ahead."""

    async def run(self) -> None:
        iterator = iter(self._source)
        while True:
            room = min(self.buffer, ITEMS_PER_TURN) - len(self.ready)
            self.put(items := list(itertools.islice(iterator, room)))
            if len(items) < room:
                return
            await self.pause("blocked")


class _ThreadSource(_Source):
    """Any other iterable may block, so a thread of its own advances it."""

    _is_overdue = False

    def prepare(self, earlier: list[Stage], outbox: Outbox) -> None:
        self._outbox = outbox
        self._puller = Puller(self._source, self.ready, self.buffer, self.counters, self._announce)

    async def run(self) -> None:
        puller = self._puller
        try:
            puller.start()
            while not puller.has_ended:
                await self.changed.wait()
            self._failure, puller.failure = puller.failure, None
            self._raise_failure()
        finally:
            puller.stop()
            if puller.thread is not None and not self.is_orphan:
                await self._wait_for_the_thread(puller.thread)

    async def _wait_for_the_thread(self, thread: threading.Thread) -> None:
        """Nothing can interrupt ``next()``, and an error or Ctrl-C must not wait for ever."""
        puller = self._puller
        timer = self.changed.loop.call_later(_BLOCKED_SECONDS, self._on_overdue)
        try:
            await wait_shielded(
                lambda: puller.has_ended or (self._is_overdue and not self.is_patient),
                self.changed.wait,
            )
        finally:
            timer.cancel()
            if puller.leave_behind():
                log(
                    "a pipeline's source is still blocked in next() or close(), so its thread is "
                    "left behind. When it returns, its item is dropped and the source is closed."
                )
            else:
                thread.join()  # It has only to return.
            puller.log_failure()

    def _on_overdue(self) -> None:
        self._is_overdue = True
        self.changed.wake()

    def _announce(self) -> None:
        self._outbox.deliver(self._on_arrival)

    def _on_arrival(self) -> None:
        self._puller.is_announced = False
        self.reader.wake()
        if self._puller.has_ended:
            self.changed.wake()

    def on_taken(self) -> None:
        self._puller.on_taken()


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
            if not self.is_orphan:
                if self._interruptible:
                    task.cancel()
                await wait_for_tasks([task])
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
                if not self.is_orphan:
                    for aclose in closers(self._source, iterator, "aclose"):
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
                self.counters.busy_seconds += perf_counter() - began
                if not self.counters.items % ITEMS_PER_TURN:  # It may never wait by itself.
                    await asyncio.sleep(0)

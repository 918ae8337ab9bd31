"""The first stage of a pipeline. It holds at most ``buffer`` items, and closes its source."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterable, Iterable
from time import perf_counter
from typing import Any

from .._loop.outbox import Outbox
from .._loop.waiting import wait_for_tasks, wait_shielded
from .._reporting import awaitable_error, log
from ._puller import Puller, closers
from ._stage import Stage, spawn

_ITEMS_PER_TURN = 1024  # of the loop, however large the buffer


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
            room = min(self.buffer, _ITEMS_PER_TURN) - len(self.ready)
            self.put(items := list(itertools.islice(iterator, room)))
            if len(items) < room:
                return
            await self.pause("blocked")


class _ThreadSource(_Source):
    """Any other iterable may block, so a thread of its own advances it."""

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
                await wait_shielded(lambda: puller.has_ended, self.changed.wait)
                puller.thread.join()  # It has only to return.
                self._failure, puller.failure = puller.failure, None
                self._log_failure()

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
                if (
                    self.counters.items % _ITEMS_PER_TURN == 0
                ):  # It may never wait of its own accord.
                    await asyncio.sleep(0)

"""The first stage of a pipeline. It holds at most ``buffer`` items, and closes its source."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import ctypes
import itertools
import sys
import threading
from collections.abc import AsyncIterable, Iterable
from functools import partial
from typing import Any

from ...._clock import perf_counter
from ...._loop.outbox import Outbox
from ...._loop.waiting import wait_for_tasks, wait_shielded
from ...._reporting import awaitable_error, log
from ...._sched import do_nothing
from ...._system.masks import widen_this_thread
from ...._workers.control import start_thread
from ..._channel.channel import Channel
from ..._channel.listener import Listener, WeakSink
from ..._channel.reader import ITEMS_PER_ITERATION
from ..stats import Counters
from .stage import CUT_SHORT, CutShort, Stage

_BLOCKED_SECONDS = 1.0  # Leaving waits for a source's `next()` until that has lasted so long,
_LEAST_SECONDS = 0.1  # and for this long in any case.
_END = object()


def source_stage(source: Iterable[Any] | AsyncIterable[Any], buffer: int | None) -> Stage:
    if isinstance(source, AsyncIterable):
        return _AsyncSource(source, buffer)
    return (_PlainSource if type(source) in (list, tuple, range) else _ThreadSource)(source, buffer)


class _Source(Stage):
    def __init__(self, source: Any, buffer: int | None) -> None:
        super().__init__("source", buffer)
        self._source = source


class _PlainSource(_Source):
    """A built-in sequence cannot block, so it needs no thread, and little reading ahead."""

    async def run(self) -> None:
        iterator, self.output.scale = iter(self._source), None  # Its items are in memory already.
        while True:
            room = min(self.buffer, ITEMS_PER_ITERATION) - len(self.output.ready)
            self.put(items := list(itertools.islice(iterator, room)))
            if len(items) < room:
                return
            await self.pause("blocked")


class _ThreadSource(_Source):
    """Any other iterable may block, so a thread of its own writes this stage's output.

    The task only waits for that thread. If the task is cancelled, or is collected with a dead loop,
    it stops the channel, and the thread then closes the source.
    """

    _is_overdue = False

    def prepare(self, earlier: list[Stage], outbox: Outbox) -> None:
        """The channel's two wake-ups refer to the loop, so the thread cannot be left with them."""
        output, wake_reader = self.output, self.output.wake_reader

        def on_delivery() -> None:
            wake_reader()
            if not output.is_open:
                self.changed.wake()

        self._listener = Listener(outbox, on_delivery)
        output.wake_reader, output.wake_writer = WeakSink(self._listener).deliver, do_nothing

    def abandon(self) -> None:
        self._listener.receipt = None  # It refers back to this stage, which makes a cycle.

    async def run(self) -> None:
        main = partial(_pull_and_close, self._source, self.output, self.counters)
        thread = None
        try:
            thread = start_thread(partial(contextvars.copy_context().run, main), "aiocpu-source")
            while self.output.is_open:
                await self.changed.wait()
        finally:
            self.output.stop()
            if thread is not None and not self.is_orphan:
                await self._wait_for(thread)

    async def _wait_for(self, thread: threading.Thread) -> None:
        """Nothing can interrupt ``next()``, and on a quiet source it may never return."""
        now = perf_counter()
        left = max(_LEAST_SECONDS, (self.counters.busy_since or now) + _BLOCKED_SECONDS - now)
        timer = self.changed.loop.call_later(min(left, _BLOCKED_SECONDS), self._on_overdue)
        try:
            await wait_shielded(
                lambda: not self.output.is_open or self._is_overdue, self.changed.wait
            )
        finally:
            timer.cancel()
            if self.output.is_open:
                # The source may be stdin. Python aborts at exit if it closes a file whose lock a
                # blocked thread holds, so stdin is given a reference that is never dropped.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(sys.stdin))
                log(
                    "a pipeline's source is still blocked in next() or close(), so its thread is "
                    "left behind. When it returns, its item is dropped and the source is closed."
                )
            else:
                thread.join()  # Ending the channel was its last act, so this takes no time.

    def _on_overdue(self) -> None:
        self._is_overdue = True
        self.changed.wake()


def _pull_and_close(source: Any, output: Channel, counters: Counters) -> None:
    """All that a source's thread does. It is no method, since the stage refers to the loop."""
    iterator = failure = None
    try:
        try:
            widen_this_thread()
            _pull(iterator := iter(source), output, counters)
        finally:
            for close in _closers(source, iterator, "close"):
                close()
    except BaseException as error:
        failure = awaitable_error(error, source)
    _end(output, counters, failure)


def _pull(iterator: Any, output: Channel, counters: Counters) -> None:
    while not output.stopped:
        began = counters.busy_since = perf_counter()
        item = next(iterator, _END)
        counters.busy_since = None
        counters.busy_seconds += perf_counter() - began
        if item is _END or output.stopped:
            return
        counters.items += 1
        has_room = output.put(item)
        del item  # The next may take long, and the reader may have dropped this one.
        if not has_room:
            counters.note_idle("blocked")
            output.block_until(output.has_room)
            counters.note_idle(None)


class _AsyncSource(_Source):
    """An inner task reads it, so that cancelling the stage cannot interrupt its ``aclose()``."""

    _is_interruptible = False

    async def run(self) -> None:
        task = asyncio.create_task(self._pull_and_close(), name=self.task_name)
        try:
            await asyncio.wait([task])
        finally:
            self.output.stop()
            if not self.is_orphan:
                # A task that is cancelled before it begins would never close the source. That one
                # is left to begin, and to find the channel stopped.
                if self._is_interruptible:
                    task.cancel()
                await wait_for_tasks([task])

    async def _pull_and_close(self) -> None:
        iterator = failure = None
        try:
            try:
                iterator = aiter(self._source)
                self._is_interruptible = True
                await self._pull(iterator)
            finally:
                self._is_interruptible = False
                if not self.is_orphan:
                    for aclose in _closers(self._source, iterator, "aclose"):
                        await aclose()
        except BaseException as error:
            if not (self.output.stopped and isinstance(error, asyncio.CancelledError)):
                failure = awaitable_error(error, self._source)
        if not self.is_orphan:
            _end(self.output, self.counters, failure)

    async def _pull(self, iterator: Any) -> None:
        output, counters = self.output, self.counters
        with contextlib.suppress(StopAsyncIteration):
            while not output.stopped:
                began = perf_counter()
                has_room = output.put(await anext(iterator))
                counters.items += 1
                counters.busy_seconds += perf_counter() - began
                if not counters.items % ITEMS_PER_ITERATION:  # The source may never wait by itself.
                    await asyncio.sleep(0)
                while not (has_room or output.stopped or output.has_room()):
                    await self.pause("blocked")


def _closers(source: object, iterator: object, method: str) -> list[Any]:
    owners = [iterator] if iterator is source else [iterator, source]
    return [close for owner in owners if callable(close := getattr(owner, method, None))]


def _end(output: Channel, counters: Counters, failure: BaseException | None) -> None:
    if not output.stopped:
        output.end(None if failure is None else counters.blame(failure))
        return
    if failure is not None:
        log("a pipeline's source raised as it was left", error=failure)
    # If anyone still reads, this must not pass for the end of the source's items.
    output.end(CutShort(CUT_SHORT))

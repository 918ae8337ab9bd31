"""The job of a stream or a generator stage: a function on its own thread, filling a buffer.

Two handshakes keep it in step with the loop. Each side writes, and then looks:

- It adds an item and tests `is_wanted`; the loop sets that and looks for items.
- It sets `_is_waiting` and looks for room or input; the loop makes some and tests that flag.

It refers to the loop only weakly, so that a stream on a dead loop is collected, which ends it.
"""

from __future__ import annotations

import asyncio
import queue
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter
from typing import Any

from ..._loop.outbox import Outbox, Receipt
from ..._sched import Route
from ..._workers.borrower import BorrowingJob, StreamThread
from ..._workers.nested import SPARE_FRAMES, require_frames
from ..._workers.pool import Pool
from ..._workers.worker import this_thread


class ReaderLeft(GeneratorExit, Exception):
    """For a library's threads. A pool that catches only Exception would lose them, and hang."""


class Listener:
    """The loop's end of a producer. Collecting it stops that."""

    def __init__(self, outbox: Outbox, receipt: Receipt) -> None:
        self.outbox = outbox
        self.receipt = receipt


class _WeakSink:
    outlives_loop = runs_callbacks = is_answered = False

    def __init__(self, listener: Listener, on_collected: Callable[[Any], object]) -> None:
        self.listener = weakref.ref(listener, on_collected)

    def is_closed(self) -> bool:
        listener = self.listener()
        return listener is None or listener.outbox.is_closed()

    def expect(self) -> None:
        pass

    def deliver(self, receipt: object) -> None:
        if (listener := self.listener()) is not None:
            listener.outbox.deliver(listener.receipt)


class Producer(BorrowingJob):
    sink: _WeakSink

    def __init__(
        self,
        fn: Callable[..., Any],
        body: Callable[[Producer], object],
        route: Route,
        pool: Pool,
        listener: Listener,
        buffer: int,
    ) -> None:
        """``body`` runs on the thread. It calls ``fn``, and gives its items to `emit`."""
        super().__init__(fn, route, _WeakSink(listener, partial(_stop, weakref.ref(self), pool)))
        self.ready: deque[Any] = deque()
        self.is_wanted = self.has_emitted = False
        self._body = body
        self._pool = pool
        self._buffer = buffer
        self._is_started = self._is_waiting = self._has_returned = False
        self._spare_frames = 0  # that it needs, once it is called from the depths of the function
        self._visitors: set[queue.SimpleQueue[None]] = set()  # the bells of other threads

    # On the loop

    def open(self) -> None:
        """Be admitted, or raise."""
        self._pool.scheduler.open_stream(self)

    def start(self) -> None:
        self._is_started = True
        self._pool.hire(self)

    def close(self) -> None:
        """It is no longer `is_open` once the function has unwound. Any thread may call this."""
        if self._pool.forked:
            return
        self._pool.scheduler.cancel(self)
        if self._is_started and not self.was_hired:
            self.start()
        elif self.is_open and not self._is_started:
            self._pool.scheduler.close_stream(self)

    def nudge(self) -> None:
        """There may be room, or input."""
        if self._is_waiting:
            self._is_waiting = False
            self.bell.put(None)
            if self._visitors:
                self._ring_visitors()

    def stop(self) -> None:
        super().stop()
        self._ring_visitors()

    def _ring_visitors(self) -> None:
        for bell in self._visitors.copy():
            bell.put(None)

    # On its own thread

    def run(self, host: StreamThread) -> None:
        try:
            self._body(self)
        except GeneratorExit:
            if not self.stopped:
                raise
        finally:
            self._has_returned = True
            self._ring_visitors()

    def has_waiting_threads(self) -> bool:
        return bool(self._visitors)

    def release(self) -> None:
        fn = self.fn
        super().release()
        self._body = id
        if self.error is not None:  # If it goes unread, the log must name the function.
            self.fn = fn

    def pour(self, items: Iterable[Any]) -> None:
        """Emit them all. Whatever happens, a generator is closed here, on its thread."""
        iterator, emit = iter(items), self.emit
        try:
            self.check_stopped()
            for item in iterator:
                emit(item)
                del item
        finally:
            if callable(close := getattr(iterator, "close", None)):
                close()

    def emit(self, item: Any) -> None:
        """Even if it has been stopped, the item is left where a stage looks for unseen errors."""
        ready, host = self.ready, self.host
        assert host is not None
        ready.append(item)
        if self.stopped:
            raise GeneratorExit
        host.items += 1
        if self.is_wanted:
            self.announce()
        if len(ready) >= self._buffer:
            require_frames(self._spare_frames)
            host.pause_until(self, self._has_room)
        elif perf_counter() > host.turn_ends:
            require_frames(self._spare_frames)
            host.make_way(self)
        if self.stopped:
            raise GeneratorExit

    def _has_room(self) -> bool:
        if len(self.ready) < self._buffer:
            return True
        self._is_waiting = True
        return len(self.ready) < self._buffer

    # On its own thread, or on one that the function has handed its Worker or its input to

    def emit_from_fn(self, item: Any) -> None:
        self.has_emitted, self._spare_frames = True, SPARE_FRAMES
        if this_thread.host is self.host is not None:
            self.check_stopped()  # The function may swallow that, and go on for ever.
            return self.emit(item)
        self._require_running()
        self.wait_until(lambda: len(self.ready) < self._buffer)
        self.ready.append(item)
        return self.announce()

    def announce(self) -> None:
        if self.is_wanted:
            require_frames(self._spare_frames)
            self.is_wanted = False
            self.sink.deliver(None)

    def check_stopped(self) -> None:
        if self.stopped:
            raise GeneratorExit

    def wait_until(self, condition: Callable[[], object]) -> None:
        """It ends a step. Whoever makes the condition true must `nudge`."""

        def is_met() -> object:
            self._is_waiting = True
            return condition()

        host, self._spare_frames = self.host, SPARE_FRAMES
        if host is None or this_thread.host is not host:
            self._wait_as_a_visitor(is_met)
            return
        self.check_stopped()
        if not condition():
            require_frames(SPARE_FRAMES)
            host.pause_until(self, is_met)
        elif perf_counter() > host.turn_ends:
            require_frames(SPARE_FRAMES)
            host.make_way(self)
        self.check_stopped()

    def _wait_as_a_visitor(self, is_met: Callable[[], object]) -> None:
        listener = self.sink.listener()
        if listener is not None and listener.outbox.loop is asyncio._get_running_loop():
            raise RuntimeError(
                "a stream's function was given an item, or asked for one, on the event loop that "
                "reads it, and that could wait for ever. Do so from the function's own thread."
            )
        del listener
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._visitors.add(bell)
        try:
            while not (self.stopped or self._has_returned or is_met()):
                bell.get()
        finally:
            self._visitors.discard(bell)
        if self.stopped:
            raise ReaderLeft("the reader of this stream has left, so no more items are wanted.")
        self._require_running()

    def _require_running(self) -> None:
        if self._has_returned:
            raise RuntimeError(
                "the function that this belongs to has returned, and its stream has ended. Have it "
                "wait for the threads that emit for it, and take emit anew in each stream."
            )


def _stop(reference: weakref.ref[Producer], pool: Pool, _: object) -> None:
    if (producer := reference()) is not None and producer.is_open and not pool.forked:
        pool.control.post(producer.close)

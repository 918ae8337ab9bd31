"""A channel that is filled by a function on a thread of its own: a stream, or a generator stage.

The thread borrows a core for one chunk at a time. A chunk ends at an item, if the buffer is full or
the chunk has lasted long enough, and also when the function waits for input.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..._clock import perf_counter
from ..._sched import Route, do_nothing
from ..._workers.functions.current import this_thread
from ..._workers.pool import Pool
from ..._workers.threads.nested import SPARE_FRAMES, require_frames
from ..._workers.threads.stream import StreamThread, ThreadedJob
from .channel import Channel
from .listener import Listener, WeakSink


class ReaderLeft(GeneratorExit, Exception):
    """Raised on a library's own threads, in place of a plain GeneratorExit.

    A thread pool that catches only Exception would lose a thread to that, and would then hang.
    """


class Producer(ThreadedJob, Channel):
    """It is both a job and that job's channel, and the two share `stopped`, `error` and `is_open`.

    So cancelling the job stops the channel. And nothing here calls `end`: the scheduler stores the
    job's error, clears `is_open` once the function has unwound, and then wakes the reader.
    """

    sink: WeakSink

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
        # The callback makes a cycle, which ends with the listener: Python drops it once called.
        ThreadedJob.__init__(self, fn, route, WeakSink(listener, self._on_listener_collected))
        Channel.__init__(self, buffer, self.sink.deliver)
        self.is_open = False  # until the scheduler admits it
        self.wake_writer = partial(self.bell.put, None)
        self.has_emitted = False  # whether `fn` has called `Worker.emit`
        self.foreign_items = 0  # that other threads have emitted, which `busy_seconds` misses
        self._body = body
        self._pool = pool
        self._is_started = self._has_returned = False
        # A function that calls `emit` may be at the recursion limit, and a RecursionError inside
        # the scheduler would hurt other jobs. So this many frames are tried for first. A generator
        # needs none, since its frames are off the stack while its item is passed on.
        self._spare_frames = 0

    # On the loop

    def open(self) -> None:
        """Be admitted, or raise."""
        self._pool.scheduler.open_stream(self)

    def start(self) -> None:
        self._is_started = True
        self._pool.hire(self)

    def close(self) -> None:
        """Stop the function. It `is_open` until that has unwound. Any thread may call this."""
        if self._pool.forked:  # The threads, and perhaps a held lock, belong to the parent.
            return
        self._pool.scheduler.cancel(self)
        if self._is_started and not self.was_hired:
            # Ctrl-C may have swallowed the request for a thread. Asked again, the pool closes it.
            self.start()
        elif self.is_open and not self._is_started:  # It has no thread that would close it.
            self._pool.scheduler.close_stream(self)

    # On any thread

    def stop(self) -> None:
        ThreadedJob.stop(self)
        Channel.stop(self)

    def has_waiting_threads(self) -> bool:
        return bool(self.blocked)

    def _on_listener_collected(self, _: object) -> None:
        """The collector can run under the scheduler's lock, so the control thread does the work."""
        if self.is_open and not self._pool.forked:
            self._pool.control.post(self.close)

    # On its own thread

    def run(self, thread: StreamThread) -> None:
        try:
            self._body(self)
        except GeneratorExit:
            if not self.stopped:  # Then `emit` did not raise it, and it is the function's error.
                raise
        finally:
            self._has_returned = True
            self.unblock()

    def release(self) -> None:
        fn = self.fn
        super().release()
        self._body = do_nothing
        if self.error is not None:  # If nobody reads the error, the log must name the function.
            self.fn = fn

    def pour(self, items: Iterable[Any]) -> None:
        """Emit them all. Whatever happens, a generator is closed here, on its thread."""
        iterator, put, thread = iter(items), self.put, self.thread
        assert thread is not None
        try:
            self._check_stopped()
            for item in iterator:  # This is `emit`, spelled out to save a call for each item.
                has_room = put(item)
                del item  # The next may take long, and the reader may have dropped this one.
                thread.items += 1
                if not has_room or self.stopped or perf_counter() > thread.chunk_ends:
                    self._end_chunk(thread, None if has_room else self.has_room)
        finally:
            if callable(close := getattr(iterator, "close", None)):
                close()

    def emit(self, item: Any) -> None:
        """Add an item, and end the chunk if that is due. Raise GeneratorExit once stopped.

        The item is added even then. It may hold a stage's error, which the stage will log.
        """
        thread, has_room = self.thread, self.put(item)
        assert thread is not None
        thread.items += 1
        if not has_room or self.stopped or perf_counter() > thread.chunk_ends:
            self._end_chunk(thread, None if has_room else self.has_room)

    def _end_chunk(self, thread: StreamThread, until: Callable[[], object] | None) -> None:
        """Give up the core: ``until`` that is true, or else just to let waiting work go first."""
        if not self.stopped:
            if self._spare_frames:
                require_frames(self._spare_frames)
            if until is None:
                thread.make_way(self)
            else:
                thread.pause_until(self, partial(self.ask_for, until))
        if self.stopped:
            raise GeneratorExit

    # On its own thread, or on one to which the function has handed its Worker or its input

    def emit_from_fn(self, item: Any) -> None:
        self.has_emitted, self._spare_frames = True, SPARE_FRAMES
        if this_thread.worker is self.thread is not None:
            # A function that swallows GeneratorExit must not go on filling the buffer for ever.
            self._check_stopped()
            self.emit(item)
        else:
            self._require_running()
            self.wait_until(self.has_room)
            self.foreign_items += 1
            self.put(item)

    def announce(self) -> None:
        if self._spare_frames and self.is_wanted:
            require_frames(self._spare_frames)
        Channel.announce(self)

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Hold no core until ``condition()``. Whoever makes that true must `nudge`."""
        thread, self._spare_frames = self.thread, SPARE_FRAMES
        if thread is None or this_thread.worker is not thread:
            self._wait_on_another_thread(condition)
        elif self.stopped or not condition():
            self._end_chunk(thread, condition)
        elif perf_counter() > thread.chunk_ends:  # It may take inputs for long, and give no item.
            self._end_chunk(thread, None)

    def _wait_on_another_thread(self, condition: Callable[[], object]) -> None:
        listener = self.sink()
        if listener is not None and listener.outbox.loop is asyncio._get_running_loop():
            raise RuntimeError(
                "a stream's function was given an item, or asked for one, on the event loop that "
                "reads it, and that could wait for ever. Do so from the function's own thread."
            )
        del listener  # A thread that sleeps must not keep the loop alive.
        self.block_until(lambda: self._has_returned or condition())
        if self.stopped:
            raise ReaderLeft("the reader of this stream has left, so no more items are wanted.")
        self._require_running()

    def _check_stopped(self) -> None:
        if self.stopped:
            raise GeneratorExit

    def _require_running(self) -> None:
        if self._has_returned:
            raise RuntimeError(
                "the function that this belongs to has returned, and its stream has ended. Have it "
                "wait for the threads that emit for it, and take emit anew in each stream."
            )

"""The thread that advances a source that may block, and then closes it.

Two handshakes keep it in step with the loop. Each side writes, and then looks:

- It appends an item and tests `is_announced`; the loop clears that and looks for items.
- It sets `_wants_room` and counts the items again; the loop takes some and tests that flag.

It refers to the loop only weakly, so that a pipeline on a dead loop is collected, which ends it.
"""

from __future__ import annotations

import contextvars
import ctypes
import queue
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ...._reporting import awaitable_error, log
from ...._system.masks import widen_this_thread
from ...._workers.control import start_thread
from ..stats import Counters

_END = object()


def closers(source: object, iterator: object, method: str) -> list[Any]:
    owners = [iterator] if iterator is source else [iterator, source]
    return [close for owner in owners if callable(close := getattr(owner, method, None))]


def _keep_stdin_open() -> None:
    """Python aborts at exit if it closes a file whose lock a blocked thread holds."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(sys.stdin))


class Puller:
    def __init__(
        self,
        source: Any,
        ready: deque[Any],
        buffer: int,
        counters: Counters,
        announce: Callable[[], None],
    ) -> None:
        self._source = source
        self._ready = ready
        self._buffer = buffer
        self._counters = counters
        self._announcer = weakref.WeakMethod(announce)
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_stopped = self._wants_room = self._is_left_behind = False
        self.is_announced = self.has_ended = False
        self.failure: BaseException | None = None
        self.thread: threading.Thread | None = None

    # On the loop

    def start(self) -> None:
        context = contextvars.copy_context()
        self.thread = start_thread(lambda: context.run(self._main), "aiocpu-source")

    def on_taken(self) -> None:
        if self._wants_room:
            self._wants_room = False
            self._bell.put(None)

    def stop(self) -> None:
        self._is_stopped = True
        self._bell.put(None)

    def leave_behind(self) -> bool:
        """Return whether it is still running. Set, then look; it ends, and then looks."""
        self._is_left_behind = True
        if not self.has_ended:
            _keep_stdin_open()
        return not self.has_ended

    def log_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure is not None:
            log("a pipeline's source raised as it was left", error=failure)

    # On its own thread

    def _main(self) -> None:
        iterator = None
        try:
            try:
                widen_this_thread()
                self._pull(iterator := iter(self._source))
            finally:
                for close in closers(self._source, iterator, "close"):
                    close()
        except BaseException as error:
            self.failure = awaitable_error(error, self._source)
        self.has_ended = True
        if self._is_left_behind:
            self._ready.clear()
            self.log_failure()
        self._announce()

    def _pull(self, iterator: Any) -> None:
        counters = self._counters
        while self._wait_for_room():
            began = perf_counter()
            item = next(iterator, _END)
            counters.busy_seconds += perf_counter() - began
            if item is _END:
                return
            self._ready.append(item)
            counters.items += 1
            del item
            if not self.is_announced:
                self._announce()

    def _wait_for_room(self) -> bool:
        while len(self._ready) >= self._buffer and not self._is_stopped:
            self._wants_room = True
            if len(self._ready) >= self._buffer:
                self._counters.note_idle("blocked")
                self._bell.get()
                self._counters.note_idle(None)
        return not self._is_stopped

    def _announce(self) -> None:
        self.is_announced = True
        if (announce := self._announcer()) is not None:
            announce()

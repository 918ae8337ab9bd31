"""End a loop after the `to_thread` calls that it has abandoned, as asyncio does after its own.

One thread of the loop's default executor waits for them all. ``asyncio.run`` waits for that, and so
does the interpreter, before any exit handler.
"""

from __future__ import annotations

import contextlib
import logging
import queue
import threading

from .._errors import Overloaded
from .._reporting import log_unheard
from .._sched import Call
from .outbox import Outbox
from .waiting import is_orphan


class _StandIn:
    """The calls' new sink, which works while the loop is not running."""

    outlives_loop = runs_callbacks = is_answered = False

    def __init__(self) -> None:
        self._calls: set[Call] = set()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiter = threading.Lock()

    def is_closed(self) -> bool:
        return False

    def expect(self) -> None:
        pass

    def deliver(self, receipt: object) -> None:
        self._wakes.put(None)

    def adopt(self, call: Call) -> None:
        call.sink = (
            self  # Replace, then have it looked at; the scheduler finishes, then reads this.
        )
        self._calls.add(call)
        self._wakes.put(None)

    def wait(self) -> None:
        """Unless another thread does. That one looks for calls again once it has let go."""
        while self._calls and self._waiter.acquire(blocking=False):
            try:
                while self._release_the_finished():
                    self._wakes.get()
            finally:
                self._waiter.release()

    def _release_the_finished(self) -> bool:
        for call in self._calls.copy():
            if call.finished:
                call.release()
                self._calls.remove(call)
        return bool(self._calls)


def abandon_like_asyncio(call: Call, outbox: Outbox) -> None:
    outbox.scheduler.cancel(call)
    if call.error is not None and not isinstance(error := call.take_error(), Overloaded):
        log_unheard(call.fn, error, logging.DEBUG)
    if call.finished:
        call.release()
    elif not is_orphan(outbox.loop):
        stand_in = outbox.stand_in = outbox.stand_in or _StandIn()
        stand_in.adopt(call)
        with contextlib.suppress(RuntimeError):  # The executor has been shut down.
            outbox.loop.run_in_executor(None, stand_in.wait)

"""End a loop after the `to_thread` calls that it has abandoned, as asyncio does after its own."""

from __future__ import annotations

import contextlib
import queue

from .._sched import Call
from .outbox import Outbox
from .waiting import is_orphan


class _Wait:
    """The call's new sink, which works while the loop is not running."""

    outlives_loop = runs_callbacks = is_answered = False

    def __init__(self) -> None:
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def is_closed(self) -> bool:
        return False

    def expect(self) -> None:
        pass

    def deliver(self, receipt: object) -> None:
        self._wakes.put(None)

    def until_finished(self, call: Call) -> None:
        if not call.finished:  # The sink was replaced; the scheduler finishes, and then reads it.
            self._wakes.get()
        call.release()


def abandon_like_asyncio(call: Call, outbox: Outbox) -> None:
    """A thread of the loop's default executor stands in for the call, if that is running.

    ``asyncio.run`` waits for those, and so does the interpreter, before any exit handler.
    """
    outbox.scheduler.cancel(call)
    if call.finished:
        call.release()
    elif not is_orphan(outbox.loop):
        wait = call.sink = _Wait()
        with contextlib.suppress(RuntimeError):  # The executor has been shut down.
            outbox.loop.run_in_executor(None, wait.until_finished, call)

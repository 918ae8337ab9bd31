"""Treat a cancelled `to_thread` call as asyncio treats its own, also when the loop ends.

asyncio starts a thread immediately for each of its first few calls. So a program may start those in
the background and return from its main task, and they still run. Ours may be waiting for a core at
that moment. Those few are *kept*: they run although the end of the loop has cancelled their tasks.

A call that runs after its await has ended must still hold up the end of the program. So one thread
of the loop's default executor waits for all such calls. ``asyncio.run`` waits for that thread, and
so does the interpreter, before any exit handler.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from .._errors import Overloaded
from .._reporting import log_unheard
from .._sched import Call, Route
from .._workers.functions.runners import CallRunner
from .._workers.threads.local import LocalWorker
from .outbox import Outbox
from .waiting import is_orphan

ASYNCIOS_THREADS = min(32, (os.cpu_count() or 1) + 4)


class _Runner(CallRunner):
    drops_late_errors = True

    def run(self, call: ThreadCall, worker: LocalWorker) -> int:  # type: ignore[override]
        if call.stopped:
            return 0
        call.has_begun = True
        call.result = call.context.run(call.fn, *call.args)
        return 1


_RUNNER = _Runner()


class ThreadCall(Call):
    """It has no route until its runtime has started."""

    __slots__ = ("has_begun", "is_kept", "outbox")

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        route: Route | None,
        outbox: Outbox,
        waiter: ThreadCallWaiter,
    ) -> None:
        Call.__init__(self, fn, args, route, outbox, waiter, _RUNNER)  # type: ignore[arg-type]
        self.outbox = outbox
        self.has_begun = self.is_kept = False

    def is_cancelled(self) -> bool:
        return self.stopped or self.is_kept

    def keep(self) -> None:
        """Its task is cancelled because the loop is ending. Let it run even so, as asyncio would.

        If it has begun, cancelling the job only tells the function that nobody waits. It may be
        just beginning: the runner sets `has_begun`, and the function's `on_cancel` then looks at
        `is_kept`. We do the reverse, so one of us fires its hooks.
        """
        self.is_kept = True
        if self.has_begun and not self.stopped:
            self.outbox.scheduler.cancel(self)

    def is_owed_at_exit(self, is_closing: bool) -> bool:
        """Whether the exit must wait for this call.

        The interpreter joins asyncio's threads, so their calls run even if the loop has stopped
        without cancelling them. Ours must too.
        """
        thread = self.outbox.thread
        may_resume = thread.is_alive() and not (thread.daemon or thread is threading.main_thread())
        if (self.outbox.loop.is_running() or may_resume) and not is_closing:
            return False  # Another thread still awaits it.
        self.keep()
        return True


class ThreadCallWaiter(asyncio.Future[None]):
    __slots__ = ("call",)

    call: ThreadCall | None

    def cancel(self, msg: Any = None) -> bool:
        if (call := self.call) is not None and not self.done():
            # When its main task has ended, `asyncio.run` stops the loop and cancels the others.
            if not self.get_loop().is_running() and call in _stand_in(call.outbox).first_calls():
                call.keep()
            else:
                call.stop()
        return super().cancel(msg)


class _StandIn:
    """The calls' new sink, which works while the loop is not running."""

    outlives_loop = runs_callbacks = is_answered = False

    def __init__(self, awaited: dict[ThreadCall, None] | None = None) -> None:
        self._awaited = {} if awaited is None else awaited
        self._first: list[ThreadCall] | None = None
        self._calls: set[Call] = set()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._waiter = threading.Lock()

    def is_closed(self) -> bool:
        return False

    def expect(self) -> None:
        pass

    def deliver(self, receipt: object) -> None:
        self._wakes.put(None)

    def first_calls(self) -> list[ThreadCall]:
        """Those that asyncio would have threads for, as the loop stands now."""
        if self._first is None:
            unfinished = (call for call in self._awaited if not (call.finished or call.stopped))
            self._first = list(itertools.islice(unfinished, ASYNCIOS_THREADS))
        return self._first

    def forget_first_calls(self) -> None:
        self._first = None

    def adopt(self, call: Call) -> None:
        # The call may be finishing now, and be delivered to its old sink. The scheduler sets
        # `finished` before it reads `sink`. So after replacing that, we wake the waiter once in any
        # case, and it finds the call finished if we came too late.
        call.sink = self
        self._calls.add(call)
        self._wakes.put(None)

    def wait(self) -> None:
        """Block until every adopted call has finished, unless another thread is doing that.

        That thread may be about to return, without having seen the newest call. So after letting go
        of the lock, each looks for calls once more.
        """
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


def _stand_in(outbox: Outbox) -> _StandIn:
    stand_in: _StandIn = outbox.stand_in or _StandIn(outbox.thread_calls)
    outbox.stand_in = stand_in
    return stand_in


def abandon_like_asyncio(call: ThreadCall, outbox: Outbox) -> None:
    """From the call's own task, which has been cancelled and is leaving."""
    stand_in = _stand_in(outbox)
    stand_in.forget_first_calls()  # The loop has run since they were chosen, so they may be stale.
    if call.stopped or not call.is_kept:
        # If the runtime is still starting, the control thread will give the call its route and then
        # submit it. With no route yet, that is still to come, and will find it stopped.
        call.stop()
        if call.route is not None:
            outbox.scheduler.cancel(call)
    if call.error is not None and not isinstance(error := call.take_error(), Overloaded):
        log_unheard(call.fn, error, logging.DEBUG)
    if call.finished:
        call.release()
    elif not is_orphan(outbox.loop) and (call.is_kept or call.route is not None):
        stand_in.adopt(call)
        with contextlib.suppress(RuntimeError):  # The executor has been shut down.
            # The class's method, since `install` overrides the loop's to lead back to a runtime.
            type(outbox.loop).run_in_executor(outbox.loop, None, stand_in.wait)

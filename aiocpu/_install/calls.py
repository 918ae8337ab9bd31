"""A call that stands in for one of another pool's, and answers through that pool's kind of future.

Those pools pass on whatever a function raises, so its errors never go through the scheduler.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import threading
from collections.abc import Callable
from contextvars import Context
from typing import Any

from .._errors import RuntimeClosed
from .._loop.outbox import Outbox
from .._sched import Admission, Call, ReplacedPool, Route
from .._session.options import INHERITED
from .._session.session import Session
from .._system import MAY_HAVE_DAEMONS
from .._workers.functions.runners import CallRunner
from .._workers.threads.local import LocalWorker


class _Runner(CallRunner):
    def run(self, call: StandInCall, worker: LocalWorker) -> int:  # type: ignore[override]
        if call.stopped:
            return 0
        call.has_begun = True
        thread: Any = threading.current_thread()
        thread.admits_it = call.calls.are_daemonic and MAY_HAVE_DAEMONS
        try:
            call.result = call.context.run(call.fn, *call.args)
        except BaseException as error:
            call.raised = error
        finally:
            thread.admits_it = False
        del call  # The error's traceback holds this frame.
        return 1


_RUNNER = _Runner()


class _Answer(asyncio.Future[Any]):
    __slots__ = ("call",)

    call: StandInCall | None

    def cancel(self, msg: Any = None) -> bool:
        if (call := self.call) is not None and not self.done():
            call.abandon()
        return super().cancel(msg)


class StandInCall(Call):
    """It is its own receipt, which the loop calls."""

    __slots__ = ("answer", "calls", "has_begun", "raised")

    admission = Admission.UNBOUNDED  # The pool that it stands in for would not have refused it.

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        route: Route,
        outbox: Outbox,
        calls: Calls,
    ) -> None:
        Call.__init__(self, fn, args, route, outbox, self, _RUNNER)
        self.calls, self.has_begun = calls, False
        self.raised: BaseException | None = None
        answer = _Answer(loop=outbox.loop)
        answer.call = self
        self.answer: _Answer | None = answer

    def is_cancelled(self) -> bool:
        return self.stopped

    def is_owed_at_exit(self, is_closing: bool) -> bool:
        return not self.calls.are_daemonic

    def is_daemonic(self) -> bool:
        return self.calls.are_daemonic

    def abandon(self) -> None:
        """Nobody waits any more. If it has not begun it never will, with one exception.

        A program may start calls in the background and return from its main task, which cancels
        them. Those that the other pool had threads for would have begun, and so must run.
        """
        outbox: Any = self.sink
        if self.has_begun or outbox.loop.is_running() or not self.calls.would_have_thread(self):
            outbox.scheduler.cancel(self)

    def __call__(self) -> None:
        if (answer := self.answer) is None:
            return
        if not answer.done():
            if (error := self.error if self.raised is None else self.raised) is None:
                answer.set_result(self.result)
            else:
                answer.set_exception(self.calls.translate(error))
        self.calls.unfinished.pop(self, None)
        self.answer = answer.call = self.raised = self.error = None
        self.receipt = _delivered
        self.release()


def _delivered() -> None:
    pass


class Calls:
    """Those of one loop that stand in for one pool's. Only the loop's thread adds and removes."""

    def __init__(self, threads: int, *, are_daemonic: bool = False) -> None:
        self.pool, self.are_daemonic = ReplacedPool(threads), are_daemonic
        self.unfinished: dict[StandInCall, None] = {}  # oldest first

    def submit(
        self,
        session: Session,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        context: Context | None = None,
    ) -> asyncio.Future[Any] | None:
        """On the running loop. None means that the runtime is closed, or closing."""
        try:
            if session.needs_start:
                session.wake()
            route, outbox = session.modes.for_job(INHERITED), session.outbox()
            call = StandInCall(fn, args, route.in_place_of(self.pool), outbox, self)
        except RuntimeClosed:
            return None
        if context is not None:
            call.context = context
        answer = call.answer
        try:
            self.unfinished[call] = None
            outbox.scheduler.submit_call(call)
        except RuntimeClosed:
            del self.unfinished[call]
            return None
        except BaseException:  # Ctrl-C. This has it delivered, whether or not it was accepted.
            outbox.scheduler.cancel(call)
            raise
        return answer

    def would_have_thread(self, call: StandInCall) -> bool:
        wanted = (each for each in self.unfinished if not (each.finished or each.stopped))
        return call in itertools.islice(wanted, self.pool.threads)

    def translate(self, error: BaseException) -> BaseException:
        """A future cannot hold StopIteration, which would end the awaiting coroutine."""
        if not isinstance(error, StopIteration):
            return error
        replacement = RuntimeError("coroutine raised StopIteration")
        replacement.__cause__ = error
        return replacement


class ExecutorCalls(Calls):
    def translate(self, error: BaseException) -> BaseException:
        """asyncio turns the errors of `concurrent.futures` into its own."""
        for theirs, own in (
            (concurrent.futures.CancelledError, asyncio.CancelledError),
            (concurrent.futures.InvalidStateError, asyncio.InvalidStateError),
        ):
            if type(error) is theirs:
                return own(*error.args).with_traceback(error.__traceback__)
        return super().translate(error)

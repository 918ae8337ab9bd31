"""A `concurrent.futures.Executor` on the runtime's workers.

It takes no lock of its own, so signal handlers and finalizers may use it. `submit` records its
call and then looks at the flag; `shutdown` sets the flag and then looks at the calls.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

from .._checks import name_of, require_sync, whole_number
from .._errors import Overloaded
from .._reporting import log
from .._sched import Call, Scheduler
from .._session.options import Power
from .._session.session import Session
from .._system import ctrl_c
from .._workers.exiting import EXIT
from .._workers.functions.current import this_thread
from .._workers.functions.runners import CallRunner
from .._workers.pool import Pool
from .._workers.threads.local import LocalWorker

P = ParamSpec("P")
R = TypeVar("R")

# The executor's call that is running. The jobs that it starts inherit this, on whichever worker.
_enclosing: contextvars.ContextVar[weakref.ref[_FutureSink]]
_enclosing = contextvars.ContextVar("aiocpu.executor_call")


class _Future(concurrent.futures.Future[Any]):
    """A callback's SystemExit would skip the other callbacks, and end the worker."""

    # Set if it is refused while it waits, which any thread may find out in the scheduler.
    call_elsewhere: Callable[[Callable[[], object]], None] | None = None

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[Any]], object]) -> None:
        super().add_done_callback(fn if self.done() else functools.partial(_call_back, fn))


def _call_back(fn: Callable[[Any], object], future: Any) -> None:
    if future.call_elsewhere is not None:
        future.call_elsewhere(functools.partial(_call_and_log, fn, future))
        return
    try:
        fn(future)
    except BaseException as error:
        if isinstance(error, Exception) or future.cancelled():
            raise  # Future logs the first kind, and the second is the canceller's to hear.
        log("the done-callback %s raised", name_of(fn), error=error)


def _call_and_log(fn: Callable[[Any], object], future: _Future) -> None:
    try:
        fn(future)
    except BaseException as error:
        log("the done-callback %s raised", name_of(fn), error=error)


class _FutureSink:
    """Completes a thread-safe future, with no loop involved."""

    outlives_loop = runs_callbacks = True
    is_clean_up = False  # whether it was submitted while Ctrl-C or a cancellation was being handled

    def __init__(self, pool: Pool, unfinished: dict[_FutureSink, None]) -> None:
        self.pool = pool
        self.future = _Future()
        self.call: Call | None = None
        self.is_answered = False
        self.handler: int | None = threading.get_ident()  # the thread submitting or delivering it
        self.runs_on: int | None = None  # the thread that has started its call
        self._unfinished = unfinished
        self._notices = [self.future.set_running_or_notify_cancel]  # It may be called once.
        self._callbacks_done = threading.Lock()
        self._callbacks_done.acquire()
        # Weakly, since a future keeps its callbacks, and a cycle would keep its result.
        on_done = functools.partial(_cancel_with_future, pool.scheduler, weakref.ref(self))
        concurrent.futures.Future.add_done_callback(self.future, on_done)

    def is_closed(self) -> bool:
        return False

    def expect(self) -> None:
        pass

    def start(self) -> bool:
        """Return False if the future is cancelled. Only after this does `wait` count that."""
        try:
            notify = self._notices[0]
            del self._notices[0]  # Not `pop`: a signal could come between it and the call.
        except IndexError:
            return False
        return notify()

    def deliver(self, future: concurrent.futures.Future[Any]) -> None:
        call = self.call
        if call is None:
            return
        self.is_answered = True
        self.handler = threading.get_ident()
        if self.start() and isinstance(call.error, Overloaded):
            self.future.call_elsewhere = self.pool.call_back
        try:
            if call.error is not None:
                future.set_exception(call.error)
            else:
                future.set_result(call.result)
        except concurrent.futures.InvalidStateError:  # It is cancelled.
            pass
        except BaseException as error:  # from the logging of a callback's error
            if not future.done():
                raise
            log("a done-callback raised", error=error)
        if self.future.call_elsewhere is None:
            self._end()
        else:  # after the callbacks
            self.handler = None
            self.future.call_elsewhere(self._end)
        self.call = call.error = None
        call.release()

    def encloses_this_code(self) -> bool:
        """Whether the caller is its running call, or a job that this call has started.

        A loop's callback can inherit the call's context too, but it is no part of the call.
        """
        is_nested = this_thread.worker is not None and _enclosing.get(None) == weakref.ref(self)
        return not self.is_answered and (is_nested or self.runs_on == threading.get_ident())

    def _end(self) -> None:
        self._unfinished.pop(self, None)
        with contextlib.suppress(RuntimeError):
            self._callbacks_done.release()

    def wait(self) -> None:
        with contextlib.suppress(RuntimeError), self._callbacks_done:
            pass


def _cancel_with_future(
    scheduler: Scheduler, sink: weakref.ref[_FutureSink], future: concurrent.futures.Future[Any]
) -> None:
    if future.cancelled() and (call := getattr(sink(), "call", None)) is not None:
        scheduler.cancel(call)


class _FutureRunner(CallRunner):
    def __init__(self, inner: CallRunner) -> None:
        self._run, self.is_isolated = inner.run, inner.is_isolated

    def run(self, call: Call, worker: LocalWorker) -> int:
        assert isinstance(call.sink, _FutureSink)
        worker.has_afterwork = True
        call.sink.runs_on = threading.get_ident()
        call.context.run(_enclosing.set, weakref.ref(call.sink))
        return self._run(call, worker) if call.sink.start() else 0


class RuntimeExecutor(concurrent.futures.ThreadPoolExecutor):
    """Shutting it down concerns its own futures only; the runtime stays open.

    It uses nothing of its base class, which asyncio requires of a loop's default executor.
    """

    def __init__(self, session: Session, power: Power, runner: CallRunner) -> None:
        self._session = session
        self._power = power
        self._runner = _FutureRunner(runner)
        self._unfinished: dict[_FutureSink, None] = {}
        self._is_shut_down = False

    @property
    def _max_workers(self) -> int:  # type: ignore[override]
        """The standard executors' name for how many calls run at once. Dask and others read it."""
        self._session.wake()
        modes = self._session.modes
        return modes.plan_of(modes.nested(self._power)).threads

    def submit(
        self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[R]:
        if callable(fn):  # By the Executor contract, anything else fails in the future.
            require_sync(fn)
        self._session.wake()
        route, pool = self._session.modes.for_job(self._power), self._session.pool()  # as `locate`
        pool.refuse_own_worker()
        sink = _FutureSink(pool, self._unfinished)
        if self._runner.is_isolated:
            sink.is_clean_up = isinstance(
                sys.exception(), KeyboardInterrupt | asyncio.CancelledError
            )
        bound = functools.partial(fn, **kwargs) if kwargs else fn
        runner = _FutureRunner(fn) if isinstance(fn, CallRunner) else self._runner  # from `map`
        call = sink.call = Call(bound, args, route, sink, sink.future, runner)
        try:
            self._unfinished[sink] = None
            if self._is_shut_down:
                raise RuntimeError(
                    "cannot schedule new futures after shutdown. Get another runtime.executor()."
                )
            pool.scheduler.submit_call(call)
        except BaseException:
            sink.future.cancel()
            raise
        finally:
            if not sink.is_answered:
                sink.handler = None
        if EXIT.has_begun:
            EXIT.see_through(sink.wait)
        return sink.future

    def map(
        self, fn: Callable[..., R], *iterables: Iterable[Any], chunksize: int = 1, **options: Any
    ) -> Iterator[R]:
        """As in the standard pools, ``chunksize`` counts only for processes."""
        map_each: Callable[..., Iterator[R]] = functools.partial[Any](super().map, **options)
        if not self._runner.is_isolated or (size := whole_number("chunksize", chunksize)) == 1:
            return map_each(fn, *iterables)
        from .._isolate.parent.chunked import ChunkedMap  # It imports cloudpickle.

        if callable(fn):
            require_sync(fn)
        return ChunkedMap(fn).map(map_each, iterables, min(size, sys.maxsize))

    def _interrupt(self, sinks: list[_FutureSink]) -> None:
        """After Ctrl-C. A process pool's children would have had the signal too."""
        for sink in sinks:
            if not sink.future.cancel() and (call := sink.call) is not None:
                stopped = concurrent.futures.CancelledError("the call was stopped by Ctrl-C.")
                sink.pool.scheduler.cancel(call, stopped)

    def _is_unwinding_from_ctrl_c(self) -> bool:
        error = sys.exception()
        is_cancelled = isinstance(error, asyncio.CancelledError)
        return ctrl_c.note(error) or (is_cancelled and ctrl_c.was_pressed_since(math.inf))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        sinks = [sink for sink in self._unfinished.copy() if not sink.pool.forked]
        if cancel_futures:
            for sink in sinks:
                sink.future.cancel()
        is_isolated = self._runner.is_isolated
        if is_isolated and self._is_unwinding_from_ctrl_c():
            self._interrupt([sink for sink in sinks if not sink.is_clean_up])
        try:
            if wait:
                self._wait_for(sinks)
        except KeyboardInterrupt as error:
            if is_isolated and ctrl_c.note(error):
                self._interrupt(sinks)
            raise

    def _wait_for(self, sinks: list[_FutureSink]) -> None:
        if any(sink.encloses_this_code() for sink in sinks):
            raise RuntimeError(
                "shutdown(wait=True) was called inside one of the executor's own calls, which "
                "cannot wait for itself. Pass wait=False there."
            )
        # A callback or a signal handler cannot wait for what its own thread is in the middle of.
        here = threading.get_ident()
        is_callback = any(sink.handler == here and sink.is_answered for sink in sinks)
        sinks = [sink for sink in sinks if sink.handler != here and not sink.future.cancelled()]
        if not sinks:
            return
        pool = self._session.pool()
        if not pool.scheduler.ensure_progress():
            raise RuntimeError(
                "shutdown(wait=True) was called by a signal handler or finalizer that interrupted "
                "the scheduler, so the futures could never finish. Pass wait=False there."
            )
        if is_callback or pool.is_calling_back() or pool.own_worker() is not None:
            # Callbacks could wait for each other.
            concurrent.futures.wait([sink.future for sink in sinks])
        else:
            for sink in sinks:
                sink.wait()

"""A `concurrent.futures.Executor` on the runtime's workers."""

from __future__ import annotations

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from ._checks import require_sync
from ._pool.job import Call
from ._pool.lane import Lane
from ._pool.routes import Route

P = ParamSpec("P")
R = TypeVar("R")


class _FutureCall(Call):
    """A call that completes a thread-safe future, on the worker, with no loop involved."""

    __slots__ = ("_announced", "future")

    outlives_loop = True

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], route: Route) -> None:
        self.future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        # Of a waiter and an outbox, only `waiter.cancelled()` is used here.
        super().__init__(fn, args, route, cast(Any, None), cast(Any, self.future))
        self._announced = False

    def execute(self, lane: Lane) -> int:
        self._announced = True
        return super().execute(lane) if self.future.set_running_or_notify_cancel() else 0

    def deliver(self) -> None:
        future, result = self.future, self.result
        self.forget()
        if not self._announced:
            future.set_running_or_notify_cancel()  # `wait` only counts a cancellation after this.
        if future.cancelled():
            return
        try:
            if self.error is not None:
                future.set_exception(self.take_error())
            else:
                future.set_result(result)
        except BaseException as error:  # Future lets a done-callback's SystemExit through.
            self.report(error)


class RuntimeExecutor(concurrent.futures.Executor):
    """Shutting it down concerns its own futures only; the runtime stays open."""

    def __init__(self, find_route: Callable[[], Route]) -> None:
        self._find_route = find_route
        self._lock = threading.RLock()
        self._calls: dict[concurrent.futures.Future[Any], _FutureCall] = {}
        self._is_shut_down = False

    def submit(
        self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[R]:
        if callable(fn):  # By the Executor contract, anything else fails in the future.
            require_sync(fn)
        route = self._find_route()
        call = _FutureCall(functools.partial(fn, **kwargs) if kwargs else fn, args, route)
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError(
                    "cannot schedule new futures after shutdown. Get another runtime.executor()."
                )
            route.scheduler.submit_call(call)
            self._calls[call.future] = call
        call.future.add_done_callback(self._on_done)
        return call.future

    def _on_done(self, future: concurrent.futures.Future[Any]) -> None:
        call = self._calls.pop(future)
        if future.cancelled():
            call.stop()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
            futures = list(self._calls.copy())
        if cancel_futures:
            for future in futures:
                future.cancel()
        if wait:
            concurrent.futures.wait(futures)

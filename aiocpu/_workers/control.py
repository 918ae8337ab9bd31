"""The one unpinned thread of a pool. It does what must not block the loop or inherit a pin."""

import concurrent.futures
import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

from .._errors import RuntimeClosed
from .._reporting import log
from .._system.masks import widen_this_thread

T = TypeVar("T")

CLOSED = "this runtime is closed. Make the call before aclose(), or start it again."


def start_thread(target: Callable[[], object], name: str) -> threading.Thread:
    """A daemon, so that exit is ours to order, and in an empty context, which 3.14 would copy."""

    def start() -> threading.Thread:
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        return thread

    return contextvars.Context().run(start)


def fulfil(future: concurrent.futures.Future[T], chore: Callable[[], T]) -> None:
    try:
        future.set_result(chore())
    except BaseException as error:
        future.set_exception(error)


class Control:
    def __init__(self) -> None:
        self._chores: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.post = self._chores.put  # It is re-entrant, so signal handlers and finalizers may.
        self._alarms: dict[Callable[[], object], float] = {}
        self.has_ended = False
        self.thread = threading.Thread(target=self._serve, name="aiocpu-control", daemon=True)

    def start(self) -> None:
        """Not in the constructor, where an interrupt would leave a thread that nobody can end."""
        contextvars.Context().run(self.thread.start)

    def call(self, chore: Callable[[], T]) -> concurrent.futures.Future[T]:
        """The future gets the chore's outcome, or RuntimeClosed if the thread ends first."""
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def refuse() -> None:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                future.set_exception(RuntimeClosed(CLOSED))

        # Post, then look; the thread sets `has_ended`, then empties its queue.
        self.post(lambda: refuse() if self.has_ended else fulfil(future, chore))
        if self.has_ended:
            refuse()
        return future

    def set_alarm(self, delay: float, chore: Callable[[], object]) -> None:
        """On the control thread. If the chore has an alarm already, that stands."""
        self._alarms.setdefault(chore, perf_counter() + delay)

    def end(self) -> None:
        """On the control thread: leave after the chores that are posted."""
        self.has_ended = True

    def _serve(self) -> None:
        widen_this_thread()
        while not (self.has_ended and self._chores.empty()):
            try:
                self._next_chore()()
            except BaseException as error:
                log("the control thread failed at a chore", error=error)
        self._alarms.clear()

    def _next_chore(self) -> Callable[[], object]:
        if not self._alarms:
            return self._chores.get()
        chore = min(self._alarms, key=self._alarms.__getitem__)
        if (remaining := self._alarms[chore] - perf_counter()) > 0:
            with contextlib.suppress(queue.Empty):
                return self._chores.get(timeout=remaining)
        del self._alarms[chore]
        return chore

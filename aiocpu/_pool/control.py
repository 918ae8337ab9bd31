"""The one unpinned thread of a pool. It does what must not block the loop or inherit a pin."""

import concurrent.futures
import contextvars
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from .._system.masks import widen_this_thread
from .job import logger

T = TypeVar("T")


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
        # SimpleQueue.put is reentrant, so finalizers may post.
        self._chores: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._ending = False
        self.thread = start_thread(self._serve, "aiocpu-control")

    def post(self, chore: Callable[[], object]) -> None:
        self._chores.put(chore)

    def call(self, chore: Callable[[], T]) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()
        self.post(lambda: fulfil(future, chore))
        return future

    def end(self) -> None:
        """On the control thread: leave after the present chore."""
        self._ending = True

    def _serve(self) -> None:
        widen_this_thread()
        while not self._ending:
            try:
                self._chores.get()()
            except Exception:
                logger.exception("the control thread failed at a chore")

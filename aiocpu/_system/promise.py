"""One thread's outcome, for others to wait for.

Ctrl-C in any method of a ``concurrent.futures.Future`` can leave its lock held, and whoever then
sets the result waits for ever. This has no lock. `settle` records the outcome and then looks for
callbacks; `add_done_callback` does the reverse. Whoever removes a callback calls it.
"""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .._error_copies import copy_error
from .locking import SIGNAL_SECONDS

T = TypeVar("T")


class Promise(Generic[T]):
    def __init__(self) -> None:
        self._outcomes: list[tuple[Any, BaseException | None]] = []  # The first counts.
        self._callbacks: deque[Callable[[], object]] = deque()

    def fulfil(self, chore: Callable[[], T]) -> None:
        try:
            result = chore()
        except BaseException as error:
            self.settle(error=error)
        else:
            self.settle(result)

    def settle(self, result: T | None = None, error: BaseException | None = None) -> None:
        self._outcomes.append((result, error))
        for callback in self._callbacks.copy():
            self._call_once(callback)

    def add_done_callback(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if self._outcomes:
            self._call_once(callback)

    def _call_once(self, callback: Callable[[], object]) -> None:
        try:
            self._callbacks.remove(callback)
        except ValueError:
            return
        callback()

    def done(self) -> bool:
        return bool(self._outcomes)

    def has_failed(self) -> bool:
        return self.done() and self._outcomes[0][1] is not None

    def result(self) -> T:
        """Once it is done. Many requests may have waited for one start, so each gets a copy."""
        result: T
        result, error = self._outcomes[0]
        if error is not None:
            raise copy_error(error)
        return result

    def take(self) -> T:
        """For the only one who waits: the result, or the error itself. It keeps neither."""
        result: T
        (result, error), self._outcomes[0] = self._outcomes[0], (None, None)
        try:
            if error is not None:
                raise error
            return result
        finally:
            error = None  # The traceback holds this frame.

    def wait(self, seconds: float | None = None) -> None:
        wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.add_done_callback(lambda: wakes.put(None))
        while not self.done():
            try:
                wakes.get(timeout=seconds or SIGNAL_SECONDS)
            except queue.Empty:
                if seconds is not None:
                    return

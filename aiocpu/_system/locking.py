"""Hold a lock on a thread that Ctrl-C can interrupt."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def call_locked(lock: "threading.RLock", fn: Callable[[], T]) -> T:
    """On Python 3.14, a signal that arrives as ``with lock:`` is entered leaves the lock held."""
    try:
        lock.acquire()
        return fn()
    finally:
        try:  # noqa: SIM105 - Entering `suppress` would be one more place for a signal.
            lock.release()
        except RuntimeError:  # The signal came while it waited for the lock.
            pass

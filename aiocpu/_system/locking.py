"""Hold a lock, or wait, on a thread that Ctrl-C can interrupt."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# The longest wait without a look for Ctrl-C, which wakes no thread on Windows or in a notebook.
SIGNAL_SECONDS = 0.1


def wait_for(future: "concurrent.futures.Future[Any]") -> None:
    done = threading.Lock()  # Not the future's own, which an interrupt could leave held.
    done.acquire()
    future.add_done_callback(lambda _: done.release())
    while not done.acquire(timeout=SIGNAL_SECONDS):
        pass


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

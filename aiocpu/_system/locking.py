"""Hold a lock on a thread that Ctrl-C can interrupt, or across a fork."""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")

# The longest wait without a look for Ctrl-C, which wakes no thread on Windows or in a notebook.
SIGNAL_SECONDS = 0.1


def lock_between_forks() -> "threading.RLock":
    """A lock for which a fork waits, so that no child finds it held by a thread that it lacks."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


_no_fork = lock_between_forks()


@functools.cache
def import_between_forks(name: str) -> ModuleType:
    """For a thread of ours. A child that was forked during the import would wait for it for ever.

    Only the first call waits for a fork, which goes on to take locks that later callers may hold.
    """
    with _no_fork:
        return importlib.import_module(name)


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


def let_go_of(lock: "threading.RLock") -> None:
    """Release it if this thread holds it. A debugger that quits can skip the end of a ``with``."""
    with contextlib.suppress(RuntimeError):
        while True:
            lock.release()

"""Hold a lock on a thread that Ctrl-C can interrupt, or across a fork."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# The longest wait without a look for Ctrl-C, which wakes no thread on Windows or in a notebook.
SIGNAL_SECONDS = 0.1

# For imports on a thread of ours. A child that was forked during one would wait for it for ever.
NO_FORK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=NO_FORK.release
    )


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

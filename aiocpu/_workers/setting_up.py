"""Run users' set-up code, `per_worker` factories and initializers, one at a time in a process.

Its author started no thread, and so has no reason to make it thread-safe. Often it is not: loading
a model may patch a library's classes for a while, and two loads then leave each other's patches.

Set-up code may itself wait for work that needs set-up on other threads, as by `runtime.blocking`.
That work inherits its context, where it finds another lock, and takes turns under that one.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


class Turns:
    """The lock for the set-up that one running piece of set-up gives rise to."""

    def __init__(self, outer: Turns | None) -> None:
        self._outer = outer
        self._lock = threading.RLock()
        self._has_ended = False

    def run(self, set_up: Callable[[], T]) -> T:
        if self._has_ended and self._outer is not None:  # A copy of its context has outlived it.
            return self._outer.run(set_up)
        with self._lock:
            token = _turns.set(inner := Turns(self))
            try:
                return set_up()
            finally:
                inner._has_ended = True
                _turns.reset(token)

    def renew_lock(self) -> None:
        """In a forked child, where its holder does not exist."""
        self._lock = threading.RLock()


_PROCESS = Turns(None)
_turns: ContextVar[Turns] = ContextVar("aiocpu.set_up", default=_PROCESS)
present_turns = _turns.get

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PROCESS.renew_lock)

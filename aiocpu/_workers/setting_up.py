"""Run users' set-up code, `per_worker` factories and initializers, one at a time in a process.

Its author started no thread, and so has no reason to make it thread-safe. Often it is not: loading
a model may patch a library's classes for a while, and two loads then leave each other's patches.

Set-up code may itself wait for work that needs set-up on other threads, as by `runtime.blocking`.
That work inherits its context, where it finds another lock, and takes turns under that one. Another
runtime's workers may be waiting for their own turns, so it gives up its turn to wait for those.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


class Turns:
    """The lock for the set-up that one running piece of set-up gives rise to."""

    def __init__(self, outer: Turns | None) -> None:
        self._outer = outer
        self._lock = threading.RLock()
        self._has_ended = False
        self._thread = threading.get_ident()  # which holds the outer lock, until it has ended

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

    @property
    def is_running_here(self) -> bool:
        is_open = self._outer is not None and not self._has_ended
        return is_open and self._thread == threading.get_ident()

    @contextlib.contextmanager
    def standing_aside(self) -> Iterator[None]:
        """Let go of the turns that this thread holds, and then wait for them again."""
        with contextlib.ExitStack() as stack:
            turns = self
            while turns.is_running_here and turns._outer is not None:
                turns = turns._outer
                turns._lock.release()
                stack.callback(turns._lock.acquire)
            yield

    def renew_lock(self) -> None:
        """In a forked child, where its holder does not exist."""
        self._lock = threading.RLock()


_PROCESS = Turns(None)
_turns: ContextVar[Turns] = ContextVar("aiocpu.set_up", default=_PROCESS)
present_turns = _turns.get

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PROCESS.renew_lock)

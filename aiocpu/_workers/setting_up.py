"""Run users' set-up code, `per_worker` factories and initializers, one at a time in a process.

Its author started no thread, and so has no reason to make it thread-safe. Often it is not: loading
a model may patch a library's classes for a while, and two loads then leave each other's patches.

Set-up code may itself wait for work that needs set-up on other threads, as by `runtime.blocking`.
That work inherits its context, where it finds another lock, and takes turns under that one. But the
workers that it waits for may be busy with other work, and waiting for their turns. They use it too.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from .worker import this_thread

T = TypeVar("T")

_LOOK_SECONDS = 0.02


class Turns:
    """The lock for the set-up that one running piece of set-up gives rise to."""

    def __init__(self, outer: Turns | None) -> None:
        self._outer = outer
        self._inner: Turns | None = None  # that of the set-up which has the lock
        self._lock = threading.RLock()
        self._has_ended = False
        self._awaited: list[object] = []  # schedulers

    def run(self, set_up: Callable[[], T], scheduler: object) -> T:
        """``scheduler`` is the one whose worker calls this, if any."""
        if (host := this_thread.host) is None:
            return self._run(set_up, scheduler)
        was_setting_up, host.is_setting_up = host.is_setting_up, True
        try:
            return self._run(set_up, scheduler)
        finally:
            host.is_setting_up = was_setting_up

    def _run(self, set_up: Callable[[], T], scheduler: object) -> T:
        if self._has_ended and self._outer is not None:  # A copy of its context has outlived it.
            return self._outer.run(set_up, scheduler)
        while not self._lock.acquire(timeout=_LOOK_SECONDS):
            if (holder := self._inner) is not None and scheduler in holder._awaited:
                return holder.run(set_up, scheduler)
        former, inner = self._inner, Turns(self)
        self._inner, token = inner, _turns.set(inner)
        try:
            return set_up()
        finally:
            inner._has_ended, self._inner = True, former
            _turns.reset(token)
            self._lock.release()

    @property
    def is_in_set_up(self) -> bool:
        return self._outer is not None

    @contextlib.contextmanager
    def waiting_for(self, scheduler: object) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            turns = self
            while turns._outer is not None:
                turns._awaited.append(scheduler)
                stack.callback(turns._awaited.remove, scheduler)
                turns = turns._outer
            yield

    def renew_lock(self) -> None:
        """In a forked child, where its holder does not exist."""
        self._lock = threading.RLock()


_PROCESS = Turns(None)
_turns: ContextVar[Turns] = ContextVar("aiocpu.set_up", default=_PROCESS)
present_turns = _turns.get

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PROCESS.renew_lock)

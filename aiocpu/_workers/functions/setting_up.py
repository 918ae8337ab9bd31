"""Run users' set-up code, `per_worker` factories and initializers, one at a time in a process.

Its author started no thread, and so has no reason to make it thread-safe. Often it is not: loading
a model may patch a library's classes for a while, and two loads then leave each other's patches.

Set-up code may itself wait for work that needs set-up on other threads, as by `runtime.blocking`.
That work inherits its context, where it finds another lock, and waits for that one. But the
workers that it waits for may be busy with other work, and waiting for the outer lock. They use it
too.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from .current import this_thread

T = TypeVar("T")

_LOOK_SECONDS = 0.02


class SetUpLock:
    """The lock for the set-up that one running piece of set-up gives rise to."""

    def __init__(self, outer: SetUpLock | None) -> None:
        self._outer = outer
        self._inner: SetUpLock | None = None  # that of the set-up which has the lock
        self._lock = threading.RLock()
        self._has_ended = False
        self._awaited: list[object] = []  # schedulers

    def run(self, set_up: Callable[[], T], scheduler: object) -> T:
        """``scheduler`` is the one whose worker calls this, if any."""
        if (worker := this_thread.worker) is None:
            return self._run(set_up, scheduler)
        was_setting_up, worker.is_setting_up = worker.is_setting_up, True
        try:
            return self._run(set_up, scheduler)
        finally:
            worker.is_setting_up = was_setting_up

    def _run(self, set_up: Callable[[], T], scheduler: object) -> T:
        if self._has_ended and self._outer is not None:  # A copy of its context has outlived it.
            return self._outer.run(set_up, scheduler)
        while not self._lock.acquire(timeout=_LOOK_SECONDS):
            if (holder := self._inner) is not None and scheduler in holder._awaited:
                return holder.run(set_up, scheduler)
        former, inner = self._inner, SetUpLock(self)
        self._inner, token = inner, _present.set(inner)
        try:
            return set_up()
        finally:
            inner._has_ended, self._inner = True, former
            _present.reset(token)
            self._lock.release()

    @property
    def is_in_set_up(self) -> bool:
        return self._outer is not None

    @contextlib.contextmanager
    def waiting_for(self, scheduler: object) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            lock = self
            while lock._outer is not None:
                lock._awaited.append(scheduler)
                stack.callback(lock._awaited.remove, scheduler)
                lock = lock._outer
            yield

    def renew_lock(self) -> None:
        """In a forked child, where its holder does not exist."""
        self._lock = threading.RLock()


_PROCESS = SetUpLock(None)
_present: ContextVar[SetUpLock] = ContextVar("aiocpu.set_up", default=_PROCESS)
present_set_up_lock = _present.get

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PROCESS.renew_lock)

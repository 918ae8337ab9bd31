"""Lift a worker's pin while it imports: libraries count the cores, and start threads, as they load.

Every import takes its module's lock, and so does a thread that only waits for another's import of
it, which must then size the new libraries too. A finder in `sys.meta_path` would not hear of that
thread. So the lock's two methods are wrapped, from the first chunk that needs it until its pool has
closed. On other threads the wrappers do nothing.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..._patches import Patches
from ..._system.threadpools import load_threadpoolctl
from ..functions.current import WorkerBase, this_thread


class _Importing(threading.local):
    depth = 0  # module locks taken since the pin was lifted
    lifted: contextlib.ExitStack


_importing = _Importing()
_lock = threading.RLock()
_users: set[object] = set()
_patches = Patches()


@contextlib.contextmanager
def _lifted(worker: WorkerBase) -> Iterator[None]:
    with worker.lift_pin(fully=True):
        yield
    worker.after_import()


def _enter() -> None:
    if _importing.depth:
        _importing.depth += 1
    elif (worker := this_thread.worker) is not None and worker.lifts_imports():
        _importing.lifted = contextlib.ExitStack()
        _importing.lifted.enter_context(_lifted(worker))
        _importing.depth = 1


def _leave() -> None:
    if _importing.depth:
        _importing.depth -= 1
        if not _importing.depth:
            _importing.lifted.close()


def require(user: object) -> None:
    if user not in _users:
        load_threadpoolctl()  # First, since what follows each lifted import may need it.
        with _lock:
            if not _patches:
                _wrap()
            _users.add(user)


def release(user: object) -> None:
    """None of its threads is left, so none is between the two wrappers."""
    with _lock:
        _users.discard(user)
        if not _users:
            _patches.undo()


def _after_fork() -> None:
    global _lock
    _lock, _importing.depth = threading.RLock(), 0
    _users.clear()
    _patches.undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _wrap() -> None:
    lock = vars(sys.modules["_frozen_importlib"])["_ModuleLock"]
    real_acquire, real_release = lock.acquire, lock.release

    def acquire(self: Any) -> Any:
        _enter()
        try:
            return real_acquire(self)
        except BaseException:
            _leave()
            raise

    def let_go(self: Any) -> None:
        try:
            real_release(self)
        finally:
            _leave()

    _patches.replace(lock, "acquire", acquire)
    _patches.replace(lock, "release", let_go)

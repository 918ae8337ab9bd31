"""Lift a worker's pin while it imports: libraries count the cores, and start threads, as they load.

Every import takes its module's lock, and so does a thread that only waits for another's import of
it, which must then size the new libraries too. A finder in `sys.meta_path` would not hear of that
thread. So the lock's two methods are wrapped. On other threads the wrappers do nothing.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from ..functions.current import WorkerBase, this_thread


class _Importing(threading.local):
    depth = 0  # module locks taken since the pin was lifted
    lifted: contextlib.ExitStack


_importing = _Importing()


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


@functools.cache
def install() -> None:
    """Two workers may race to, and wrap the methods twice, which does no harm."""
    import threadpoolctl  # noqa: F401 - First, since what follows each lifted import needs it.

    lock = vars(sys.modules["_frozen_importlib"])["_ModuleLock"]
    real_acquire, real_release = lock.acquire, lock.release

    def acquire(self: Any) -> Any:
        _enter()
        try:
            return real_acquire(self)
        except BaseException:
            _leave()
            raise

    def release(self: Any) -> None:
        try:
            real_release(self)
        finally:
            _leave()

    lock.acquire, lock.release = acquire, release

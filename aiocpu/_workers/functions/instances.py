"""Objects of which each worker has its own."""

from __future__ import annotations

import sys
import threading
import uuid
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ..._checks import is_generator, name_of, require_factory
from ..._exports import export
from ..threads.local import LocalWorker
from .current import outside_a_call, this_thread
from .setting_up import present_set_up_lock

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# In a process that others pickle it for, as Dask does. All the copies must find one instance.
_received: dict[uuid.UUID, PerWorker[Any]] = {}


@export
class PerWorker(Generic[T_co]):
    """From `per_worker`: calling it, in a running function, gives that worker's own instance."""

    def __init__(self, factory: Callable[[], T_co], home: str | None = None) -> None:
        """``home`` names the module at whose top level it was made."""
        self._home = home
        self._factory = factory
        self._local = threading.local()
        self._key = uuid.uuid4()

    def __call__(self) -> T_co:
        """Return the calling worker's instance, which the factory makes on first use.

        Outside a function that a runtime is running, raise RuntimeError.
        """
        worker = this_thread.worker
        if worker is None:
            raise outside_a_call(f"per_worker({name_of(self._factory)})")
        try:
            instance: T_co = self._local.instance
        except AttributeError:
            pass
        else:
            return instance
        with worker.off_the_clock(), worker.lift_pin():
            scheduler = worker.shared.scheduler if isinstance(worker, LocalWorker) else None
            instance = self._local.instance = present_set_up_lock().run(self._factory, scheduler)
        this_thread.has_instances = True
        return instance

    def __reduce__(self) -> tuple[Any, ...]:
        # The factory goes as the state, since it may refer back to this object.
        return _receive, (self._key,), {"_factory": self._factory}

    def __repr__(self) -> str:
        return f"per_worker({name_of(self._factory)})"


@export
def _receive(key: uuid.UUID) -> PerWorker[Any]:
    if key not in _received:
        _received[key] = PerWorker(int)
        _received[key]._key = key
    return _received[key]


@export
def per_worker(factory: Callable[[], T]) -> PerWorker[T]:
    """Return a function that gives each worker its own result of ``factory()``.

    Use it, also as a decorator, for a model or a connection that threads must not share.
    ``factory`` is called once per worker thread or companion process, on first use, unpinned, and
    never beside another factory in that process. If it raises, so does that use, and the next one
    tries again. An instance is dropped when its thread or process ends, or with the last reference
    to the returned function.
    """
    require_factory(factory, "; for a method, call per_worker(self.method) in __init__")
    if is_generator(factory):
        raise TypeError(
            f"factory={name_of(factory)} is a generator function. Have it return the instance."
        )
    caller = sys._getframe(1)
    is_top_level = caller.f_code.co_name == "<module>"
    return PerWorker(factory, caller.f_globals.get("__name__") if is_top_level else None)

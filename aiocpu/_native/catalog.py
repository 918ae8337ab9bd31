"""Find the libraries that are loaded, once for the whole process.

A search takes milliseconds. So it is made only if a module has been imported since the last one,
and the amount of library code in memory has changed too, which an import of pure Python leaves.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any, Protocol

from .._reporting import log
from .._system import library_stamp
from .._system.locking import import_between_forks
from .adapter import Library, SharedPool
from .blas import OpenBlas, OtherBlas
from .mkl import Mkl
from .numba import Numba
from .opencv import OpenCV
from .openmp import OpenMP, is_shadowed
from .pools import POOLS
from .pytorch import PyTorch
from .rayon import RayonSize
from .sklearn import ScikitLearn


class Listener(Protocol):
    def on_launch(self) -> None:
        """From any thread: a library can be sized now that could not before."""


class Catalog:
    def __init__(self) -> None:
        # In the order of greeting: PyTorch and MKL may set OpenMP's size, and are before it.
        self.libraries: tuple[Library, ...] = ()
        self.stamp = -1  # the number of modules at the last look
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._bytes: int | None = None
        self._seen: set[str] = set()
        self._cpus: dict[object, int] = {}  # by open runtime: how many the process can use
        self._rayon = RayonSize()

    def open(self, runtime: object, cpus: int) -> None:
        """A runtime has started, or is being refreshed."""
        with self._lock:
            self._cpus[runtime] = cpus
            self.stamp = -1

    def close(self, runtime: object) -> None:
        with self._lock:
            self._cpus.pop(runtime, None)
            if not self._cpus:
                self._rayon.withdraw()

    def listen(self, listener: Listener) -> None:
        with self._lock:
            self.listeners.add(listener)

    def update(self, lift_pin: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """The pin is lifted for a search: some libraries count the cores when first spoken to."""
        threadpoolctl = import_between_forks("threadpoolctl")
        with self._lock:
            stamp, loaded = len(sys.modules), library_stamp()
            self._find_modules()
            # A search reads a file with `open`. If it cannot, try again at the next import.
            lacks_descriptors = loaded is None and self._bytes is not None
            if lacks_descriptors or type(open).__module__ == "unittest.mock":
                return
            if loaded != self._bytes or (loaded is None and stamp != self.stamp):
                with lift_pin():
                    self._search(threadpoolctl)
            self.stamp, self._bytes = stamp, loaded

    def _search(self, threadpoolctl: ModuleType) -> None:
        try:
            controllers = threadpoolctl.ThreadpoolController().lib_controllers
        except Exception as error:
            log("could not look for BLAS and OpenMP libraries", error=error)
            return
        for controller in controllers:
            self._add(controller.filepath, partial(_adapter_for, controller))

    def _find_modules(self) -> None:
        # A module may be half imported, on another thread. Each is taken once it has what we use.
        for name, needed, adapter in (
            ("torch", "get_num_threads", PyTorch),
            ("cv2", "getNumThreads", OpenCV),
            ("sklearn.utils._openmp_helpers", "_openmp_effective_n_threads", ScikitLearn),
            ("numba.np.ufunc.parallel", "set_num_threads", partial(Numba, on_launch=self._tell)),
        ):
            if needed in _names_in(module := sys.modules.get(name)):
                self._add(name, partial(adapter, module))  # type: ignore[arg-type]
        if self._cpus and "tokenizers" in sys.modules:
            self._rayon.announce(max(self._cpus.values()))

    def _add(self, key: str, make: Callable[[], Library | None]) -> None:
        if key in self._seen:
            return
        self._seen.add(key)
        try:
            library = make()
            if isinstance(library, SharedPool):
                POOLS.add(library)
        except Exception as error:
            log("cannot size the threads of %s", key, error=error)
            return
        if library is not None:
            found = (*self.libraries, library)
            self.libraries = tuple(sorted(found, key=lambda each: isinstance(each, OpenMP)))

    def _tell(self) -> None:
        with self._lock:
            listeners = list(self.listeners)
        for listener in listeners:
            listener.on_launch()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._cpus.clear()
        self.listeners.clear()
        self._rayon.withdraw()


def _names_in(module: object) -> dict[str, Any]:
    """Without waking a module that is imported lazily."""
    try:
        names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return names


def _adapter_for(controller: Any) -> Library | None:
    name, kind = controller.filepath, controller.internal_api
    if kind == "openmp":
        return None if is_shadowed(controller.dynlib) else OpenMP(name, controller.dynlib)
    if kind == "mkl":
        return Mkl(name, controller.dynlib)
    if kind != "openblas":
        return OtherBlas(controller)
    # A build on OpenMP follows the calling thread's OpenMP size.
    has_pool = controller.threading_layer not in ("openmp", "disabled")
    return OpenBlas(name, controller.dynlib) if has_pool else None


CATALOG = Catalog()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=CATALOG._after_fork)

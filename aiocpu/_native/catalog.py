"""Find the libraries that are loaded, once for the whole process.

A search takes milliseconds. So it is made only if a module has been imported since the last one,
and the amount of library code in memory has changed too, which an import of pure Python leaves.
"""

from __future__ import annotations

import io
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any, Protocol

from .._patches import Patches
from .._reporting import log
from .._system import library_stamp
from .._system.threadpools import load_threadpoolctl
from .adapter import Library, SharedPool
from .blas import OpenBlas, OtherBlas, is_unsafe_to_resize
from .counting import COUNTERS, CountsOnce
from .limits import show_own_sizes
from .mkl import Mkl
from .numba import Numba
from .opencv import OpenCV
from .openmp import OpenMP, is_shadowed
from .pools import POOLS
from .pytorch import PyTorch
from .rayon import RayonSize

_PARTS_OF_NAMES = (b"blas", b"blis", b"mkl", b"libgomp", b"libiomp", b"libomp")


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
        self._patches = Patches()
        self._patched: set[object] = set()  # the libraries and modules that those are in

    def open(self, runtime: object, cpus: int) -> None:
        """A runtime has started, or is being refreshed."""
        with self._lock:
            self._cpus[runtime] = cpus
            self.stamp = -1

    def close(self, runtime: object) -> None:
        with self._lock:
            self._cpus.pop(runtime, None)
            if not self._cpus:
                self._withdraw()

    def _withdraw(self) -> None:
        self._rayon.withdraw()
        self._patches.undo()
        self._patched.clear()

    def listen(self, listener: Listener) -> None:
        with self._lock:
            self.listeners.add(listener)

    def update(self, lift_pin: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        """The pin is lifted for a search: some libraries count the cores when first spoken to."""
        stamp, loaded = len(sys.modules), library_stamp()
        is_unchanged = loaded is not None and loaded == self._bytes
        is_wanted = "threadpoolctl" in sys.modules or not (is_unchanged or _has_none_loaded())
        threadpoolctl = load_threadpoolctl() if is_wanted else None
        with self._lock:
            self._find_modules()
            # A search reads a file with `open`. If it cannot, try again at the next import.
            lacks_descriptors = loaded is None and self._bytes is not None
            if lacks_descriptors or type(open).__module__ == "unittest.mock":
                return
            if threadpoolctl and (
                loaded != self._bytes or (loaded is None and stamp != self.stamp)
            ):
                with lift_pin():
                    self._search(threadpoolctl)
            self.stamp, self._bytes = stamp, loaded
            if self._cpus:
                self._patch(threadpoolctl)

    def _patch(self, threadpoolctl: ModuleType | None) -> None:
        patchers: dict[object, Callable[[Patches], None]] = {e: e.patch for e in self.libraries}
        if threadpoolctl and POOLS.sized:
            patchers[threadpoolctl] = partial(show_own_sizes, threadpoolctl)
        for patched in patchers.keys() - self._patched:
            self._patched.add(patched)
            try:
                patchers[patched](self._patches)
            except Exception as error:
                log("cannot follow the threads of %s", getattr(patched, "name", ""), error=error)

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
            ("numba.np.ufunc.parallel", "set_num_threads", partial(Numba, on_launch=self._tell)),
        ):
            if needed in _names_in(module := sys.modules.get(name)):
                self._add(name, partial(adapter, module))  # type: ignore[arg-type]
        for name, counter in COUNTERS.items():
            if count_cores := _names_in(sys.modules.get(name)).get(counter):
                self._add(name, partial(CountsOnce, name, count_cores))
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
            self.libraries = tuple(sorted(found, key=lambda each: each.is_openmp))

    def _tell(self) -> None:
        with self._lock:
            listeners = list(self.listeners)
        for listener in listeners:
            listener.on_launch()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._cpus.clear()
        self.listeners.clear()
        self._withdraw()


def _has_none_loaded() -> bool:
    """Whether a search would surely find nothing. That spares a plain program threadpoolctl."""
    try:
        with io.FileIO("/proc/self/maps") as file:
            mapped = file.read()
    except OSError:
        return False
    return bool(mapped) and not any(part in mapped for part in _PARTS_OF_NAMES)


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
    can_resize = has_pool and not is_unsafe_to_resize(controller.version)
    return OpenBlas(name, controller.dynlib) if can_resize else None


CATALOG = Catalog()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=CATALOG._after_fork)

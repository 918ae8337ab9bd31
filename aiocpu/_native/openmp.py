"""OpenMP runtimes. All keep a size for each thread; they differ in where a team's threads run.

GNU's team belongs to one thread and inherits its mask. LLVM's and Intel's, which share their code,
draw on a pool and give each new thread the process's mask. With OMP_PROC_BIND all of them bind
their threads themselves, the caller too, at its first parallel region.
"""

import ctypes
import threading
from ctypes import c_int, c_uint, c_void_p
from typing import Any

from .._system import CAN_PIN, IS_LINUX
from .._system.masks import process_mask
from .adapter import Library, quick_function, required_function

_Body = ctypes.CFUNCTYPE(None, c_void_p)
_PAUSE_SOFT = 1
_LLVM_ENTRY = "__kmpc_fork_call"


def is_shadowed(library: ctypes.CDLL) -> bool:
    """Whether another copy of LLVM's code gets this one's calls. Speaking to this one may hang."""
    own: Any = getattr(library, _LLVM_ENTRY, None)
    if own is None or not IS_LINUX:
        return False
    in_force = getattr(ctypes.CDLL(None), _LLVM_ENTRY, None)
    return in_force is not None and bytes(in_force) != bytes(own)


class OpenMP(Library):
    is_openmp = True

    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.name = name
        self._size = required_function(library, "omp_get_max_threads", c_int)
        self._resize = required_function(library, "omp_set_num_threads", None, c_int)
        # LLVM and Intel export GNU's entry too. It lets the GIL go, as the members need it.
        # Our regions only serve to place threads. Where that cannot be done we start none, since on
        # a Mac a region in any but the first copy of LLVM's code crashes.
        self._parallel = None
        if CAN_PIN and hasattr(library, "GOMP_parallel"):
            prototype = ctypes.CFUNCTYPE(None, _Body, c_void_p, c_uint, c_uint)
            self._parallel = prototype(("GOMP_parallel", library))
        self._pause = None
        self._places_threads = hasattr(library, _LLVM_ENTRY)
        if not self._places_threads:
            binding = quick_function(library, "omp_get_proc_bind", c_int)
            self._places_threads = bool(binding and binding())
            if not self._places_threads:  # GCC 9 added it.
                self._pause = getattr(library, "omp_pause_resource_all", None)
        self._parked_by: threading.Thread | None = None

    def greet(self) -> int:
        size: int = self._size()
        if self._places_threads:
            self._roll_call(1)
        return size

    def resize(self, count: int) -> None:
        self._resize(count)

    def muster(self, count: int) -> list[int]:
        return [] if self._pause else self._roll_call(count)

    def disband(self) -> None:
        if self._pause:
            self._pause(_PAUSE_SOFT)

    def lacks_threads(self, count: int) -> bool:
        is_parked = self._parked_by is not None and self._parked_by.is_alive()
        return self._pause is not None and self._parallel is not None and not is_parked

    def start_threads(self, count: int) -> None:
        """Park a team of GNU's, which sleeps until the calling thread ends.

        Between operations GNU's threads spin for milliseconds. That starves a low-priority thread
        on the same core, and if that one holds the GIL, the urgent call waits too. But they hardly
        spin while there are more of them than CPUs, and the parked ones count.
        """
        if self.lacks_threads(count):
            self._parked_by = threading.current_thread()
            self._roll_call(len(process_mask() or ()))

    def _roll_call(self, count: int) -> list[int]:
        members: list[int] = []
        if self._parallel:
            self._parallel(_Body(lambda _: members.append(threading.get_native_id())), 0, count, 0)
        return [member for member in members if member != threading.get_native_id()]

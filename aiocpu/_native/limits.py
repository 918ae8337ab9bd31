"""Cap the thread pools of BLAS and OpenMP libraries while any runtime is open.

OpenBLAS has one limit for the process, while OpenMP and MKL have one for each thread. So every
worker applies the limit itself, whenever `stamp` has changed since it last did.
"""

import os
import sys
import threading
from typing import Any

from .._reporting import log

_EPOCH_STEP = 1 << 32  # more than there can be modules, so that the two never cancel out


class NativeLimits:
    def __init__(self) -> None:
        self.epoch = 0
        self._lock = threading.Lock()
        self._limits: list[int] = []
        self._scanned_at: int | None = None
        self._libraries: dict[str, tuple[Any, int]] = {}  # by path: controller, original size

    def stamp(self) -> int:
        """Changes when the limit does, and with any import, which may have loaded a library."""
        return len(sys.modules) + self.epoch

    def hold(self, limit: int) -> None:
        with self._lock:
            self._limits.append(limit)
            self.epoch += _EPOCH_STEP
            self._apply()

    def release(self, limit: int) -> None:
        with self._lock:
            self._limits.remove(limit)
            self.epoch += _EPOCH_STEP
            self._resize()
            if not self._limits:
                self._libraries.clear()

    def look_again(self) -> None:
        """Find libraries that were loaded without an import, and undo others' changes."""
        with self._lock:
            self.epoch += _EPOCH_STEP
            self._apply()

    def apply_here(self) -> int:
        """Cap every library for the calling thread, and return the stamp that this covers."""
        with self._lock:
            return self._apply()

    def _apply(self) -> int:
        import threadpoolctl

        stamp = self.stamp()
        if self._limits and stamp != self._scanned_at:
            self._scanned_at = stamp
            try:
                for library in threadpoolctl.ThreadpoolController().lib_controllers:
                    if library.filepath not in self._libraries and (size := library.num_threads):
                        self._libraries[library.filepath] = (library, size)
            except Exception as error:
                log("could not look for BLAS and OpenMP libraries", error=error)
        self._resize()
        return stamp

    def _resize(self) -> None:
        for library, original in self._libraries.values():
            size = min([original, *self._limits])
            try:
                if library.num_threads != size:
                    _set_size(library, size)
            except Exception as error:
                log("could not resize %s", library.filepath, error=error)

    def forget_after_fork(self) -> None:
        self._lock = threading.Lock()
        self._limits.clear()


def _set_size(library: Any, size: int) -> None:
    # threadpoolctl 3.8 obeys only the first thread that sized OpenBLAS. Take that role for this
    # one call and give it up again, so that the program's own calls keep working.
    disown = getattr(library, "clear_controlling_thread", None)
    if disown:
        disown(force=True)
    library.set_num_threads(size)
    if disown:
        disown(force=True)


LIMITS = NativeLimits()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=LIMITS.forget_after_fork)

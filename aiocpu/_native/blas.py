"""BLAS libraries with one pool of threads for the process: OpenBLAS, and those like it.

Resizing OpenBLAS beside a running operation is safe. An operation reads the size once, as it
begins; shrinking only stores a number, and growing adds threads under the pool's own lock. Two
releases for Windows are the exception, and are left alone.
"""

import contextlib
import ctypes
import itertools
import sys
from ctypes import c_char_p, c_int, c_size_t
from typing import Any

from .._system.masks import process_mask
from .adapter import SharedPool, quick_function, required_function
from .symbols import find_ints

# After an operation its threads spin for this many clock ticks, in case another follows. Its own
# 2**28 are about 0.1 s, during which they take half of each core from the calls that run there.
_SHORT_SPIN = 1 << 18
_USUAL_SPINS = (1 << 26, 1 << 28)  # Any other is the user's choice.


def is_unsafe_to_resize(version: str | None) -> bool:
    """These end their surplus threads as they shrink, and hang if an operation is using them."""
    return sys.platform == "win32" and (version or "").split(".")[:3] in (
        ["0", "3", "26"],
        ["0", "3", "27"],
    )


class OpenBlas(SharedPool):
    """It is called directly: threadpoolctl obeys only the first thread that has sized it."""

    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.name = name
        spellings = itertools.product(("", "scipy_"), ("", "64_", "_64"))
        patterns = (f"{prefix}openblas_{{}}_num_threads{suffix}" for prefix, suffix in spellings)
        pattern = next(p for p in patterns if hasattr(library, p.format("get")))
        self._size = required_function(library, pattern.format("get"), c_int)
        self._resize = required_function(library, pattern.format("set"), None, c_int)
        self._bind = quick_function(
            library, "openblas_setaffinity", c_int, c_int, c_size_t, c_char_p
        )
        found = find_ints(
            name, library, pattern.format("get"), ["thread_timeout", "blas_cpu_number"]
        )
        self._size_variable = found.get("blas_cpu_number")
        with contextlib.suppress(ValueError):  # A stripped build may export it.
            self._size_variable = c_int.in_dll(library, "blas_cpu_number")
        # It reads its variable for this only as its pool starts, and restarting that is not safe
        # beside another thread's operation. But the spinning threads read this one on every turn.
        self._spin = found.get("thread_timeout", c_int())
        self._usual_spin = self._spin.value
        self._bound = 0  # how many of its threads are held to a mask
        self._started = 0  # the largest size for which it is known to have threads

    def size(self) -> int:
        size: int = self._size()
        return size

    def set_size(self, count: int, mask: frozenset[int] | None = None) -> None:
        if self._bound:
            self._resize_and_bind(self._bound + 1, frozenset(process_mask() or ()))
            self._bound = 0
        self._resize_and_bind(count, mask)
        self._started = max(self._started, count)

    def _resize_and_bind(self, count: int, mask: frozenset[int] | None) -> None:
        self._resize(count)  # It restarts a pool that a fork has stopped, so the handles are live.
        if mask and self._bind:
            words = max(mask) // _WORD_BITS + 1
            bits = sum(1 << cpu for cpu in mask)
            cpu_set = bytes(
                (ctypes.c_ulong * words)(*(bits >> i * _WORD_BITS for i in range(words)))
            )
            self._bound = self.size() - 1  # The last index would mean the calling thread.
            for index in range(self._bound):
                self._bind(index, len(cpu_set), cpu_set)

    def set_spin(self, *, is_short: bool) -> None:
        if self._usual_spin in _USUAL_SPINS:
            self._spin.value = _SHORT_SPIN if is_short else self._usual_spin

    def lacks_threads(self, count: int) -> bool:
        return count > self._started

    def start_threads(self, count: int) -> None:
        size = self.size()
        self._resize(count)
        self._resize(size)
        self._started = max(self._started, count)

    def after_fork(self, size_in_child: int | None) -> None:
        """A fork stops the pool on both sides. Resizing would restart it, perhaps for nothing."""
        self._bound = self._started = 0
        if size_in_child not in (None, self.size()):
            if self._size_variable is None:
                super().after_fork(size_in_child)
            else:
                self._size_variable.value = size_in_child or 1


_WORD_BITS = 8 * ctypes.sizeof(ctypes.c_ulong)


class OtherBlas(SharedPool):
    """BLIS or FlexiBLAS, through threadpoolctl."""

    def __init__(self, controller: Any) -> None:
        self.name = controller.filepath
        self._controller = controller

    def size(self) -> int:
        return self._controller.get_num_threads() or 1

    def set_size(self, count: int, mask: frozenset[int] | None = None) -> None:
        self._controller.set_num_threads(count)

"""Ask macOS about the machine, and give the answers as the ``sysctl`` command prints them."""

import ctypes
import errno
import os
import sys
from collections.abc import Callable
from functools import cache

from .keys import KEYS, Values, holds_text

_MAX_VALUE_BYTES = 4096


@cache
def _sysctlbyname() -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None, use_errno=True), "sysctlbyname", None)


def sysctl(key: str) -> str | None:
    """None for a key that this Mac lacks, or that a sandbox hides."""
    if (call := _sysctlbyname()) is None:
        return None
    buffer = ctypes.create_string_buffer(_MAX_VALUE_BYTES)
    size = ctypes.c_size_t(_MAX_VALUE_BYTES)
    if call(key.encode(), buffer, ctypes.byref(size), None, ctypes.c_size_t(0)):
        if (code := ctypes.get_errno()) == errno.ENOMEM:
            raise OSError(code, os.strerror(code), key)
        return None
    value = buffer.raw[: size.value]
    if holds_text(key):
        return value.partition(b"\0")[0].decode("ascii", "ignore").strip()
    # A number has 4 bytes or 8, and a list has 8 for each.
    words = (value[start : start + 8] for start in range(0, len(value), 8))
    return " ".join(str(int.from_bytes(word, sys.byteorder)) for word in words)


def values() -> Values:
    found = {key: value for key in KEYS if (value := sysctl(key))}
    return {"hw.ncpu": str(os.cpu_count() or 1)} | found

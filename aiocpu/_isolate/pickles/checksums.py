"""What it takes to sum an object up by a pickle that is never loaded."""

from __future__ import annotations

import ctypes
import mmap
import pickle
import sys
import zlib
from functools import cached_property
from types import CodeType, ModuleType
from typing import Any

from ..._workers.functions.instances import PerWorker
from .script_objects import CACHED_FUNCTION

# These are known by their identity, and not by what they hold.
OPAQUE = (CodeType, ModuleType, PerWorker, CACHED_FUNCTION, cached_property, mmap.mmap)


class Checksum:
    """A file to pickle to."""

    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)

    def add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        if not (raw := buffer.raw()).readonly:
            self.write(raw)


def stand_in(*_: object) -> None:
    """Pickle wants a function to name."""


def checksum_of(storage: Any) -> int:
    """Of a tensor's memory."""
    return zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))


def map_under(obj: Any) -> mmap.mmap | None:
    """That of a mapped array, or of a view of one."""
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", ())
    while issubclass(type(obj), ndarray):
        obj = obj.base
    return obj if type(obj) is mmap.mmap else None

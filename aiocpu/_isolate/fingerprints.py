"""In a companion: notice that a function has changed the copies which it was given.

A fingerprint is a checksum of an object's pickle, which is never loaded. So whatever is no copy, or
cannot change, stands for itself there by its id.
"""

from __future__ import annotations

import ctypes
import mmap
import pickle
import sys
import zlib
from collections.abc import Iterable
from functools import cached_property
from time import perf_counter
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from .._workers.instances import PerWorker
from . import draws
from .script_objects import CACHED_FUNCTION
from .shared_memory import storage_of

_ATOMS = frozenset({int, float, complex, bool, str, bytes, range, type(None)})
_DATA = _ATOMS | {list, dict, set, tuple, bytearray}
_OPAQUE = (CodeType, ModuleType, PerWorker, CACHED_FUNCTION, cached_property, mmap.mmap)
_CHEAP_SECONDS = 0.001
_MAX_SHARE = 0.05  # of a job's time, for looks that are not cheap


class _Checksum:
    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)

    def add_buffer(self, buffer: pickle.PickleBuffer) -> None:
        if not (raw := buffer.raw()).readonly:
            self.write(raw)


class _Pickler(pickle.Pickler):
    dispatch_table = cloudpickle.Pickler.dispatch_table
    generator_types: tuple[type, ...]

    def reducer_override(self, obj: Any) -> Any:
        if obj is _stand_in:
            return NotImplemented
        kind = type(obj)
        if kind is FunctionType:
            return _stand_in, (id(obj),), _variables_of(obj)
        if issubclass(kind, type):
            is_of_script = obj.__module__ == "__main__" or "<locals>" in obj.__qualname__
            return _stand_in, (id(obj),), _data_of(obj) if is_of_script else None
        if (
            issubclass(kind, _OPAQUE)
            or draws.is_generator_type(kind, self.generator_types)
            or _is_mapped(obj)
        ):
            return _stand_in, (id(obj),)
        if (storage := storage_of(obj)) is not None:  # Its own pickle is ten times as slow.
            memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
            return _stand_in, (zlib.crc32(memory),)
        return NotImplemented


def _stand_in(*_: object) -> None:
    """Pickle wants a function to name."""


def _variables_of(fn: FunctionType) -> object:
    """A module's own functions were imported here, and not copied."""
    if (
        getattr(sys.modules.get(fn.__globals__.get("__name__", "")), "__dict__", 0)
        is fn.__globals__
    ):
        return None
    names = {name: value for name, value in fn.__globals__.items() if not name.startswith("__")}
    return names, fn.__closure__, fn.__defaults__, fn.__kwdefaults__, vars(fn)


def _data_of(cls: type) -> dict[str, object]:
    """Libraries cache things in a class's private attributes."""
    return {
        name: value
        for name, value in vars(cls).items()
        if type(value) is FunctionType or (type(value) in _DATA and not name.startswith("_"))
    }


def _is_mapped(obj: Any) -> bool:
    """An array that has crossed by reference, or a view of one."""
    ndarray = getattr(sys.modules.get("numpy"), "ndarray", ())
    while issubclass(type(obj), ndarray):
        obj = obj.base
    return type(obj) is mmap.mmap


def fingerprint(obj: object) -> int | None:
    """None if it cannot be pickled."""
    checksum = _Checksum()
    pickler = _Pickler(checksum, 5, buffer_callback=checksum.add_buffer)
    pickler.generator_types = draws.generator_types()
    try:
        pickler.dump(obj)
    except Exception:
        return None
    return checksum.value


def can_change(values: Iterable[Any]) -> bool:
    return not _ATOMS.issuperset(map(type, values))


class Watched:
    """A copy, and how it was when it arrived."""

    def __init__(self, obj: object) -> None:
        self._obj, began = obj, perf_counter()
        self._before = fingerprint(obj)
        self._seconds, self._looked_at = perf_counter() - began, -float("inf")

    def has_changed(self) -> bool:
        self._looked_at = perf_counter()
        return self._before is not None and fingerprint(self._obj) != self._before

    def is_worth_a_look(self) -> bool:
        """A large model would take longer to look at than a chunk takes to run."""
        elapsed = perf_counter() - self._looked_at
        return self._seconds < max(_CHEAP_SECONDS, elapsed * _MAX_SHARE)

"""In a companion: notice that a function has changed the copies which it was given.

A fingerprint is a checksum of an object's pickle, which is never loaded. So whatever is no copy, or
cannot change, stands for itself there by its id.

Merely reading a data frame or a sparse matrix fills its caches, which is no change. So of a
library's private attributes, only those count that held something at the first look.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterable
from functools import cache, cached_property
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from ..._clock import perf_counter
from ..memory.shared_memory import storage_of
from ..pickles import draws
from ..pickles.checksums import OPAQUE, Checksum, checksum_of, map_under, stand_in

_ATOMS = frozenset({int, float, complex, bool, str, bytes, range, type(None)})
_DATA = _ATOMS | {list, dict, set, tuple, bytearray}
_CHEAP_SECONDS = 0.001
_MAX_SHARE = 0.05  # of a job's time, for looks that are not cheap


class _Pickler(pickle.Pickler):
    dispatch_table = cloudpickle.Pickler.dispatch_table
    generator_types: tuple[type, ...]
    held: set[tuple[type, str]]  # those private attributes
    is_first_look: bool
    globals_last = False  # If so, a change to those or to a class is no change to a copy.

    def reducer_override(self, obj: Any) -> Any:
        if obj is stand_in:
            return NotImplemented
        kind = type(obj)
        if kind is FunctionType:
            return stand_in, (id(obj),), self._variables_of(obj) if is_a_copy(obj) else None
        if issubclass(kind, type):
            is_of_script = obj.__module__ == "__main__" or "<locals>" in obj.__qualname__
            return (
                stand_in,
                (id(obj),),
                _data_of(obj) if is_of_script and not self.globals_last else None,
            )
        if (
            issubclass(kind, OPAQUE)
            or draws.is_generator_type(kind, self.generator_types)
            or map_under(obj) is not None
        ):
            return stand_in, (id(obj),)
        if (storage := storage_of(obj)) is not None:  # Its own pickle is ten times as slow.
            return stand_in, (checksum_of(storage),)
        has_attributes = kind.__dictoffset__ or hasattr(kind, "__slots__")
        if not has_attributes or kind in self.dispatch_table:
            return NotImplemented
        recipe = obj.__reduce_ex__(5)
        if isinstance(recipe, str):
            return recipe
        state = recipe[2] if len(recipe) > 2 else None
        parts = state if type(state) is tuple else (state,)  # The second part has the slots.
        kept = [self._without_caches(kind, part) if type(part) is dict else part for part in parts]
        kept = [part for part in kept if (part if type(part) is dict else part is not None)]
        return *recipe[:2], kept, *recipe[3:]

    def _variables_of(self, fn: FunctionType) -> object:
        names = {} if self.globals_last else fn.__globals__
        names = {name: value for name, value in names.items() if not name.startswith("__")}
        return names, fn.__closure__, fn.__defaults__, fn.__kwdefaults__, vars(fn)

    def _without_caches(self, kind: type, attributes: dict[Any, Any]) -> dict[Any, Any]:
        kept = {}
        for name, value in attributes.items():
            if type(name) is str and name.startswith("_") and _is_installed(kind.__module__):
                if self.is_first_look and value is not None and "cache" not in name:
                    self.held.add((kind, name))
                if value is None or (kind, name) not in self.held:
                    continue
            if type(name) is not str or type(getattr(kind, name, None)) is not cached_property:
                kept[name] = value
        return kept


@cache
def _is_installed(module: str) -> bool:
    """The caller's own classes may well keep their state in private attributes."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    return is_standard or "site-packages" in file or "dist-packages" in file


def is_a_copy(fn: object) -> bool:
    """A module's own functions were imported here, and not copied."""
    if type(fn) is FunctionType:
        home = sys.modules.get(fn.__globals__.get("__name__", ""))
        return getattr(home, "__dict__", None) is not fn.__globals__
    return not (type(fn) is BuiltinFunctionType and type(fn.__self__) is ModuleType)


def _data_of(cls: type) -> dict[str, object]:
    """Libraries cache things in a class's private attributes."""
    return {
        name: value
        for name, value in vars(cls).items()
        if type(value) is FunctionType or (type(value) in _DATA and not name.startswith("_"))
    }


def can_change(values: Iterable[Any]) -> bool:
    return not _ATOMS.issuperset(map(type, values))


class Watched:
    """A copy, and how it was when it arrived."""

    def __init__(self, obj: object, *, globals_last: bool) -> None:
        self._obj, self._globals_last, began = obj, globals_last, perf_counter()
        self._held: set[tuple[type, str]] = set()
        self._before = self._fingerprint(is_first_look=True)
        self._seconds, self._looked_at = perf_counter() - began, -float("inf")

    def has_changed(self) -> bool:
        self._looked_at = perf_counter()
        return self._before is not None and self._fingerprint() != self._before

    def _fingerprint(self, *, is_first_look: bool = False) -> int | None:
        """None if it cannot be pickled."""
        checksum = Checksum()
        pickler = _Pickler(checksum, 5, buffer_callback=checksum.add_buffer)
        pickler.generator_types = draws.generator_types()
        pickler.held, pickler.is_first_look = self._held, is_first_look
        pickler.globals_last = self._globals_last
        try:
            pickler.dump(self._obj)
        except Exception:
            return None
        return checksum.value

    def is_worth_a_look(self) -> bool:
        """A large model would take longer to look at than a chunk takes to run."""
        elapsed = perf_counter() - self._looked_at
        return self._seconds < max(_CHEAP_SECONDS, elapsed * _MAX_SHARE)

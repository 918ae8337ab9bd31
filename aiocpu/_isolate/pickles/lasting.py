"""Let what an actor leaves in the script's globals and class attributes last from call to call.

Each call brings its function, with the parent's values of the globals and classes that it uses.
They would overwrite what the factory and earlier calls have left in the companion. So each travels
with a *mark*, and takes effect only if that differs from the one that it last came with. The parent
makes the marks, since only there do a value's parts keep their identities between calls.
"""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from ..kept import token_of
from ..memory.shared_memory import storage_of
from . import draws
from .checksums import OPAQUE, Checksum, checksum_of, map_under, stand_in

_CODE = (FunctionType, staticmethod, classmethod, property)  # The newest is always right.


class Mark(NamedTuple):
    digest: int
    generators: list[object]  # the random ones in the value, whose clones will last too


# In the parent


class _Marker(pickle.Pickler):
    dispatch_table = cloudpickle.Pickler.dispatch_table
    generators: list[object]
    generator_types: tuple[type, ...]

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is stand_in:
            return NotImplemented
        if kind is FunctionType:  # Its globals have marks of their own, as a class's attributes do.
            return stand_in, (token_of(obj),), (obj.__closure__, obj.__defaults__, vars(obj))
        if issubclass(kind, (type, *OPAQUE)):
            return stand_in, (token_of(obj),)
        if (mapping := map_under(obj)) is not None:
            return stand_in, (token_of(mapping), obj.__array_interface__)
        if (storage := storage_of(obj)) is not None:  # Its own pickle is ten times as slow.
            return stand_in, (checksum_of(storage),)
        if draws.is_generator_type(kind, self.generator_types):
            if (recipe := draws.reduce_generator(obj)) is not NotImplemented:
                return recipe
            self.generators.append(obj)
        return NotImplemented


def _mark(value: object) -> Mark:
    checksum = Checksum()
    marker = _Marker(checksum, 5)
    marker.generators, marker.generator_types = [], draws.generator_types()
    try:
        marker.dump(value)
    except Exception:  # Only a new object is then seen as a change.
        return Mark(id(value), marker.generators)
    return Mark(checksum.value, marker.generators)


def with_marks(recipe: Any, made: dict[int, Mark]) -> Any:
    """Add them to cloudpickle's recipe for a function or a class. ``made`` is by values' ids."""
    if len(recipe) < 6:  # It has no state to set.
        return recipe
    *start, state, items, pairs, set_state = recipe
    marks = {}
    for name, value in _names_in(state).items():
        if not (name.startswith("__") or type(value) in _CODE):
            marks[name] = made.get(id(value)) or made.setdefault(id(value), _mark(value))
    return *start, (set_state, state, marks), items, pairs, _set_changed


def _names_in(state: Any) -> Any:
    """A function's globals, or a class's attributes."""
    attributes, slots = state
    return slots.get("__globals__", attributes)


# In the companion


class _Arrival(NamedTuple):
    digest: int
    clones: draws.Clones | None


_of_globals: dict[int, dict[str, _Arrival]] = {}  # by the id of a namespace, which lasts for good
_of_classes: weakref.WeakKeyDictionary[type, dict[str, _Arrival]] = weakref.WeakKeyDictionary()


def _set_changed(obj: Any, marked: tuple[Callable[..., Any], Any, dict[str, Mark]]) -> Any:
    """The other values are never set, even for a moment: the actor's threads may be running."""
    set_state, state, marks = marked
    present: Mapping[str, object]
    if isinstance(obj, type):  # A new one has only what its metaclass has filled in.
        present, arrivals = vars(obj) if obj in _of_classes else {}, _of_classes.setdefault(obj, {})
    else:
        present, arrivals = obj.__globals__, _of_globals.setdefault(id(obj.__globals__), {})
    names = _names_in(state)
    for name, (digest, generators) in marks.items():
        # One that was set here before it first arrived is newer than the parent's, too.
        if name in present and arrivals.setdefault(name, _Arrival(digest, None)).digest == digest:
            del names[name]
        else:
            arrivals[name] = _Arrival(digest, draws.Clones(generators) if generators else None)
    return set_state(obj, state)


def has_drawn() -> bool:
    """From a generator among those values, since the last look."""
    homes = [*_of_globals.values(), *_of_classes.values()]
    clones = [each.clones for arrivals in homes for each in arrivals.values() if each.clones]
    return any([each.drawn_from() for each in clones])  # noqa: C419 - Each must look.

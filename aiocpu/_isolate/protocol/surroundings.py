"""Keep a companion in step with what a thread would see: the folder, sys.path, and so on.

Only changes are sent. So but for the folder, what a function sets in its companion lasts until the
parent sets it too: libraries set variables and filters as they are imported.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection
from typing import Any

import cloudpickle

from ..._system.children import Folder, identify_folder
from .log_records import follow_levels, read_levels, repeat_levels
from .number_settings import Settings, context_maker, read_settings

Changes = dict[str, Any]


class Surroundings:
    """In the parent: what one companion has been told."""

    def __init__(self, own_variables: Collection[str]) -> None:
        self._own_variables = own_variables
        self._variables = _read_variables()
        self._told: dict[str, Any] = {}

    @property
    def environment(self) -> dict[str, str]:
        """To start it with."""
        return {os.fsdecode(name): os.fsdecode(value) for name, value in self._variables.items()}

    def changes(self, context: contextvars.Context) -> Changes:
        """Since the last call. ``context`` is the job's, which has settings of its own."""
        now = {
            "folder": identify_folder(),
            "path": sys.path[:],
            "filters": _filters_in(context)[:],
            "numbers": context.copy().run(read_settings),
            "limits": (sys.getrecursionlimit(), sys.get_int_max_str_digits()),
            "levels": read_levels(),
        }
        changes: Changes = {}
        if now != self._told:
            changes = {k: _TO_SEND[k](v) for k, v in now.items() if self._told.get(k, ...) != v}
            self._told = now
        if (variables := _read_variables()) != self._variables:
            names = {os.fsdecode(name) for name, _ in variables.items() ^ self._variables.items()}
            names.difference_update(self._own_variables)
            self._variables = variables
            environment = self.environment
            changes["environment"] = {name: environment.get(name) for name in names}
        return changes

    def doubt(self) -> None:
        """The last changes may not all have been made."""
        self._told = {}


def _read_variables() -> dict[Any, Any]:
    """Undecoded. ``os.environ.copy()`` would add a tenth to a short call, and it raises KeyError if
    another thread removes a variable meanwhile."""
    return dict(getattr(os.environ, "_data", os.environ))  # A test may have put a dict there.


def _name_folder(identity: object) -> str | None:
    with contextlib.suppress(OSError):
        return os.getcwd()
    return None


def _filters_in(context: contextvars.Context) -> Any:
    if getattr(sys.flags, "context_aware_warnings", False):
        return context.copy().run(vars(warnings)["_get_filters"])
    return warnings.filters


def _name_categories(filters: list[Any]) -> list[Any]:
    """Sent as classes, they would import every library that has set a filter."""
    return [(*each[:2], _names_of(each[2]), *each[3:]) for each in filters]


def _names_of(category: Any) -> frozenset[tuple[str, str]]:
    kinds = category if isinstance(category, tuple) else (category,)
    return frozenset((kind.__module__, kind.__name__) for kind in kinds)


_TO_SEND: dict[str, Any] = {
    "folder": _name_folder,
    "path": lambda path: list(map(str, path)),
    "filters": _name_categories,
    "numbers": cloudpickle.dumps,  # NumPy's may hold the caller's functions.
    "limits": tuple,
    "levels": lambda levels: levels,
}


class _ByName(type):
    names: frozenset[tuple[str, str]]

    def __subclasscheck__(cls, subclass: type) -> bool:
        return any((base.__module__, base.__name__) in cls.names for base in subclass.__mro__)


class Follower:
    """In a companion."""

    def __init__(self) -> None:
        self._parents_filters: list[Any] = list(warnings.filters)
        self._numbers: Settings = {}
        self.levels, self._module_count = read_levels(), 0
        self.new_context: Callable[[], contextvars.Context] = contextvars.Context
        self.folder = Folder()

    def follow(self, changes: Changes) -> None:
        """Before each request, even one without changes."""
        for name, value in changes.get("environment", {}).items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if "path" in changes:
            sys.path[:] = changes["path"]
        if "filters" in changes:
            self._set_filters(changes["filters"])
        if "limits" in changes:
            sys.setrecursionlimit(changes["limits"][0])
            sys.set_int_max_str_digits(changes["limits"][1])
        if "levels" in changes:
            follow_levels(changes["levels"], self.levels)
            self.levels = changes["levels"]
        former = self._numbers
        if "numbers" in changes:
            self._numbers = pickle.loads(changes["numbers"])
        self.new_context = context_maker(self._numbers, former)  # Anew, as items can change it.
        if "folder" in changes:
            _enter(changes["folder"])
            self.folder.stay()
        else:
            self.folder.come_back()

    def after_loading(self) -> None:
        """Once a request's function and items have been loaded."""
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            repeat_levels(self.levels)

    def _set_filters(self, named: list[Any]) -> None:
        inherited = set(map(id, self._parents_filters))
        own = [each for each in warnings.filters if id(each) not in inherited]  # libraries'
        self._parents_filters = [(*each[:2], _category(each[2]), *each[3:]) for each in named]
        warnings.resetwarnings()  # It also voids the records of what has been shown.
        vars(warnings)["filters"] += [*own, *self._parents_filters]


def _category(names: frozenset[tuple[str, str]]) -> Any:
    module, name = min(names, default=("", "Nothing"))
    if len(names) == 1 and module == "builtins" and hasattr(sys.modules[module], name):
        return getattr(sys.modules[module], name)
    return _ByName(name, (Warning,), {"names": names, "__module__": module})


def _enter(folder: str | None) -> None:
    if folder is None:  # The parent's has been deleted, so relative paths must find nothing.
        with tempfile.TemporaryDirectory() as doomed:
            os.chdir(doomed)
        return
    with contextlib.suppress(OSError):  # It may have inherited one that it cannot reach by name.
        if os.getcwd() == folder and not os.access(folder, os.X_OK):
            return
    os.chdir(folder)

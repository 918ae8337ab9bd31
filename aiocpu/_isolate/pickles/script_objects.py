"""Send by value what a script or notebook defines, and pickle would send by name.

A companion never runs the parent's main module, so it has no such names. cloudpickle sees to
functions and classes. These are the standard library's decorators, and `per_worker`.
"""

from __future__ import annotations

import functools
import importlib
import marshal
import sys
import threading
import typing
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from ..._workers.functions.instances import PerWorker
from ..kept import KEPT

Anchor = Callable[[object], int | None]  # gives a token, if the receiver is to keep anything

CACHED_FUNCTION: type = type(functools.cache(int))
_DISPATCHER_CODE = typing.cast(FunctionType, functools.singledispatch(int)).__code__
_NOT_OF_A_CACHE = ("cache_parameters", "cache_clear", "__annotate__", "__annotations__")
_MISSING = object()


# In a companion: the script's classes and functions that have arrived, for plain pickle to find.
OF_MAIN: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


# In an actor's companion: the globals of the functions that have arrived, by their original's id.
NAMESPACES: dict[int, dict[str, Any]] = {}


class LastingGlobals(dict[str, Any]):
    def __init__(self, key: int) -> None:
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, (self._key, dict(self))


def _namespace(key: int, names: dict[str, Any]) -> dict[str, Any]:
    return NAMESPACES.setdefault(key, names)


def find_in_main(name: str) -> Any:
    """The ``__getattr__`` of a companion's main module."""
    if (found := OF_MAIN.get(name)) is None:
        raise AttributeError(
            f"the main module has no {name!r} here: a companion has only what the isolated "
            "function refers to. Mention it there, or move it to a module."
        )
    return found


def reduce_code(code: CodeType, anchor: Anchor) -> Any:
    """cloudpickle drops the file's name, which tracebacks need."""
    try:
        return marshal.loads, (marshal.dumps(code),)
    except ValueError:  # A tool has put an object among its constants.
        return NotImplemented


def _can_be_imported(module_name: str | None) -> bool:
    if module_name in (None, "__main__") or module_name not in sys.modules:
        return False
    by_value = cloudpickle.list_registry_pickle_by_value()
    return not any(f"{module_name}.".startswith(f"{name}.") for name in by_value)


def _goes_by_name(thing: Any) -> bool:
    module_name = getattr(thing, "__module__", None)
    if module_name is None or not _can_be_imported(module_name):
        return False
    found: Any = sys.modules[module_name]
    for name in getattr(thing, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is thing


def reduce_per_worker(instances: PerWorker[Any], anchor: Anchor) -> Any:
    """A module's functions find the one that its import made there, so all must use that one."""
    if (home := instances._home) is not None and _can_be_imported(home):
        module = sys.modules[home]
        is_real = getattr(module, "__spec__", None) is not None
        for name, value in vars(module).copy().items() if is_real else ():
            if value is instances:
                return _global_of, (home, name)
    # The factory goes as the state, since it may refer back to this object.
    return _per_worker_copy, (anchor(instances),), {"_factory": instances._factory}


def _global_of(module_name: str, name: str) -> Any:
    return getattr(importlib.import_module(module_name), name)


def _per_worker_copy(token: int | None) -> PerWorker[Any]:
    """Each job has its own, which goes with the job. They share the instances."""
    copy: PerWorker[Any] = PerWorker(int)
    if token is not None:
        copy._local = KEPT.setdefault(token, threading.local())
    return copy


def reduce_cached_function(cached: Any, anchor: Anchor) -> Any:
    """Its cache stays behind, and each companion keeps one of its own."""
    if _goes_by_name(cached):
        return NotImplemented
    state = {name: value for name, value in vars(cached).items() if name not in _NOT_OF_A_CACHE}
    parameters = cached.cache_parameters()
    return _cached_copy, (anchor(cached), parameters["maxsize"], parameters["typed"]), state


def _cached_copy(token: int | None, maxsize: int | None, is_typed: bool) -> Any:
    """Each job has its own, with that job's globals. What it misses, earlier ones may have left."""
    answers: dict[Any, Any] = {} if token is None else KEPT.setdefault(token, {})

    def look_up(*args: Any, **kwargs: Any) -> Any:
        kinds = is_typed and tuple(map(type, (*args, *kwargs.values())))
        key = args, tuple(kwargs.items()), kinds
        if (answer := answers.pop(key, _MISSING)) is _MISSING:
            answer = cached.__wrapped__(*args, **kwargs)
        answers[key] = answer
        if maxsize is not None and len(answers) > maxsize:
            answers.pop(next(iter(answers)), None)
        return answer

    def cache_clear() -> None:
        answers.clear()
        type(cached).cache_clear(cached)

    cached: Any = functools.lru_cache(maxsize, is_typed)(look_up)
    cached.cache_clear = cache_clear
    return cached


def reduce_cached_property(descriptor: Any, anchor: Anchor) -> Any:
    """Before Python 3.12 it holds a lock."""
    state = {name: value for name, value in vars(descriptor).items() if name != "lock"}
    return type(descriptor), (int,), state


def reduce_new_type(new_type: Any, anchor: Anchor) -> Any:
    """One that cannot be imported is made again."""
    if _goes_by_name(new_type):
        return NotImplemented
    return typing.NewType, (new_type.__name__, new_type.__supertype__), vars(new_type)


def reduce_dispatcher(fn: Any) -> Any:
    """A ``singledispatch`` function holds weak references."""
    if fn.__code__ is not _DISPATCHER_CODE or _goes_by_name(fn):
        return NotImplemented
    return functools.singledispatch, (int,), dict(fn.registry), None, None, _register_all


def _register_all(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, fn in registry.items():
        dispatcher.register(kind, fn)
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(dispatcher, name, getattr(registry[object], name, None) or "")
    dispatcher.__wrapped__ = registry[object]

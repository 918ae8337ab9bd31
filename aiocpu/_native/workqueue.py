"""Have parallel loops take turns on numba's workqueue layer, which aborts the process at a second.

numba falls back on that layer where it finds neither TBB nor OpenMP, as pip's does on a Mac.
Compiled code goes straight into it, so it is the calls of that code from Python that wait.
"""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from .._patches import Patches

_lock = threading.RLock()
_has_loops: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def guard_first_calls(patches: Patches, is_in_use: Callable[[], bool]) -> None:
    """A call that compiles its function runs what it gets back, and that may launch the layer.

    So this must be in place before anyone knows the layer. It costs compiled functions nothing.
    """
    dispatcher = _dispatcher_class()
    compile_for = dispatcher._compile_for_args

    @functools.wraps(compile_for)
    def compile_and_guard(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        entry = compile_for(function, *args, **kwargs)
        _has_loops.pop(function, None)
        is_guarded = is_in_use() and _may_have_loops(function)
        return functools.partial(_in_turn, entry) if is_guarded else entry

    patches.replace(dispatcher, "_compile_for_args", compile_and_guard)


def guard_later_calls(patches: Patches) -> None:
    dispatcher = _dispatcher_class()
    call = dispatcher.__call__

    def guarded_call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _may_have_loops(function):
            return _in_turn(call, function, *args, **kwargs)
        return call(function, *args, **kwargs)

    patches.replace(dispatcher, "__call__", guarded_call)


def _dispatcher_class() -> Any:
    return sys.modules["numba.core.registry"].CPUDispatcher


def _in_turn(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _lock:
        return call(*args, **kwargs)


def _may_have_loops(function: Any) -> bool:
    """Its own, or those of a function that it calls. One that is yet to be compiled has none."""
    if (known := _has_loops.get(function)) is None:
        if not (compiled := list(function.overloads.values())):
            return False
        known = _has_loops[function] = bool(function.targetoptions.get("parallel")) or any(
            each.reload_init or getattr(each.library, "_reload_init", ()) for each in compiled
        )
    return known


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

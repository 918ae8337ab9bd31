"""Have parallel loops take turns on numba's workqueue layer, which aborts the process at a second.

numba falls back on that layer where it finds neither TBB nor OpenMP, as pip's does on a Mac. Every
loop enters it through one C function, whose address is fixed in the code as that is compiled.
"""

import ctypes
import functools
import importlib
import os
import threading
import weakref
from typing import Any

from .._patches import Patches

_ParallelFor = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, *[ctypes.c_size_t] * 2, ctypes.c_int)

_lock = threading.RLock()


@functools.cache
def guard_new_code() -> object:
    """Give code that is compiled from now on a way in that waits. The cache keeps that alive."""
    import llvmlite.binding

    workqueue = importlib.import_module("numba.np.ufunc.workqueue")
    parallel_for = _ParallelFor(workqueue.parallel_for)

    def enter(*args: Any) -> None:
        # A loop within a loop comes from one of the layer's own threads, and would wait for ever.
        # numba does not allow it, and says so.
        if not any(thread.ident == threading.get_ident() for thread in threading.enumerate()):
            return parallel_for(*args)  # type: ignore[no-any-return]
        with _lock:
            parallel_for(*args)

    entry = _ParallelFor(enter)
    llvmlite.binding.add_symbol("numba_parallel_for", ctypes.cast(entry, ctypes.c_void_p).value)
    return entry


def guard_compiled_code(patches: Patches) -> None:
    """Code that was compiled before goes straight in. So calls of it from Python wait instead."""
    from numba.core.registry import CPUDispatcher

    call = CPUDispatcher.__call__
    has_loops: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def call_in_turn(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (must_wait := has_loops.get(function)) is None:
            must_wait = _may_have_loops(function)
            if function.overloads:
                has_loops[function] = must_wait
        if not must_wait:
            return call(function, *args, **kwargs)
        with _lock:
            return call(function, *args, **kwargs)

    patches.replace(CPUDispatcher, "__call__", call_in_turn)


def _may_have_loops(function: Any) -> bool:
    """Its own, or those of a function that it calls. Until it is compiled, nobody knows."""
    compiled = list(function.overloads.values())
    return bool(
        not compiled
        or function.targetoptions.get("parallel")
        or any(each.reload_init or getattr(each.library, "_reload_init", ()) for each in compiled)
    )


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

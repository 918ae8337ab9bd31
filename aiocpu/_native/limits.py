"""threadpoolctl: import it without its side effect, and keep our sizes out of its blocks."""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._patches import Patches
from .._system.locking import import_between_forks
from .pools import POOLS

_DUPLICATES_VARIABLE = "KMP_DUPLICATE_LIB_OK"
# In 3.7 the decorator reads the sizes itself. Later ones make a limiter, like the rest.
_READERS_AND_SETTERS = {
    "_ThreadpoolLimiter": ("__init__", "restore_original_limits", "unregister"),
    "_ThreadpoolLimiterDecorator": ("__enter__",),
}


@functools.cache
def load_threadpoolctl() -> ModuleType:
    """Importing it switches off Intel OpenMP's check against a second copy of itself.

    That can hide wrong results, and every child process would inherit it. So we take it back.
    """
    is_ours_to_undo = _DUPLICATES_VARIABLE not in os.environ and "threadpoolctl" not in sys.modules
    module = import_between_forks("threadpoolctl")
    if is_ours_to_undo:
        os.environ.pop(_DUPLICATES_VARIABLE, None)
    return module


def show_own_sizes(threadpoolctl: ModuleType, patches: Patches) -> None:
    """A ``threadpool_limits`` block ends by restoring the sizes that it found.

    If it began during a narrow call it would find 1, and leave that for good. So it is shown the
    pools' own sizes, and what it sets become those.
    """
    for class_name, names in _READERS_AND_SETTERS.items():
        owner = getattr(threadpoolctl, class_name, object)
        for name in vars(owner).keys() & names if owner is not object else ():
            patches.replace(owner, name, _with_own_sizes(vars(owner)[name]))


def _with_own_sizes(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return POOLS.with_own_sizes(functools.partial(method, *args, **kwargs))

    return call

"""Keep the sizes that calls demand out of threadpoolctl's blocks."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._patches import Patches
from .pools import POOLS

# In 3.7 the decorator reads the sizes itself. Later ones make a limiter, like the rest.
_READERS_AND_SETTERS = {
    "_ThreadpoolLimiter": ("__init__", "restore_original_limits", "unregister"),
    "_ThreadpoolLimiterDecorator": ("__enter__",),
}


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

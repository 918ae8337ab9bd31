"""Respect anyio's cancel scopes, importing nothing: this must work with no free descriptor.

No scope can exist before anyio has loaded its asyncio back end.
"""

import asyncio
import contextlib
import math
from asyncio import AbstractEventLoop, current_task
from collections.abc import Container
from sys import modules
from typing import cast
from weakref import WeakKeyDictionary, ref

_BACKEND = "anyio._backends._asyncio"


class _Everything:
    def __contains__(self, item: object) -> bool:
        return True


# Weak references to the tasks that may be in a scope, once the back end is loaded. Asking it
# properly would take a fifth of a call's time, and most tasks are in no scope at all.
_suspects: Container[object] | None = None


def in_cancelled_scope(loop: AbstractEventLoop | None = None) -> bool:
    """Passing the running ``loop`` only saves time."""
    if _suspects is None:
        return _BACKEND in modules and _find_suspects() and in_cancelled_scope(loop)
    if not _suspects or (task := current_task(loop)) is None or ref(task) not in _suspects:
        return False
    return bool(modules[_BACKEND].backend_class.current_effective_deadline() == -math.inf)


def _find_suspects() -> bool:
    global _suspects
    backend = modules[_BACKEND]
    if hasattr(backend, "backend_class"):  # Else it is still loading.
        states = getattr(backend, "_task_states", None)
        _suspects = states.data if type(states) is WeakKeyDictionary else _Everything()  # type: ignore[attr-defined]
    return _suspects is not None


async def raise_if_cancelled() -> None:
    """Raise before submitting work, if the caller is inside a cancelled anyio scope.

    A scope cancels a task only when that waits. By our first wait, the work would have started.
    """
    while in_cancelled_scope():
        await asyncio.sleep(0)


def shielded() -> contextlib.AbstractContextManager[object]:
    """A scope cancels again on every iteration of the loop, so retrying under one would spin."""
    if not in_cancelled_scope():
        return contextlib.nullcontext()
    scope = modules[_BACKEND].backend_class.create_cancel_scope(shield=True)
    return cast("contextlib.AbstractContextManager[object]", scope)

"""What anyio knows about a task, and has no public way to tell another task.

If anyio is not in use, or keeps its records differently, tasks have no scopes and no children.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Mapping
from typing import Any

Task = asyncio.Task[Any]


def _states() -> Mapping[Task, object]:
    return getattr(sys.modules.get("anyio._backends._asyncio"), "_task_states", {})


def innermost_scope(task: Task) -> object:
    return getattr(_states().get(task), "cancel_scope", None)


def is_shielded(task: Task, within: object) -> bool:
    """Whether ``task`` is behind a shield that lies inside the scope ``within``."""
    scope = innermost_scope(task)
    while scope is not None and scope is not within:
        if getattr(scope, "shield", False):
            return True
        scope = getattr(scope, "_parent_scope", None)
    return False


def children(task: Task) -> list[Task]:
    """The running members of the task groups that ``task`` has opened."""
    found: list[Task] = []
    scope = innermost_scope(task)
    while getattr(scope, "_host_task", None) is task:
        # A member that opens a scope of its own moves from the group's scope to that one.
        found += getattr(scope, "_tasks", ())
        found += [
            getattr(inner, "_host_task", task) for inner in getattr(scope, "_child_scopes", ())
        ]
        scope = getattr(scope, "_parent_scope", None)
    return [child for child in found if child not in (task, None) and not child.done()]

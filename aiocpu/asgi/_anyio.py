"""What anyio knows about a task, and has no public way to tell another task.

If anyio is not in use, or keeps its records differently, tasks have no shields and no members.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

Task = asyncio.Task[Any]


def _backend() -> Any:
    return sys.modules.get("anyio._backends._asyncio")


def scopes(task: Task) -> list[Any]:
    """The cancel scopes around ``task``, innermost first."""
    found = []
    scope = getattr(getattr(_backend(), "_task_states", {}).get(task), "cancel_scope", None)
    while scope is not None:
        found.append(scope)
        scope = getattr(scope, "_parent_scope", None)
    return found


def members(task: Task) -> list[Task]:
    """The running members of the task groups that ``task`` has opened."""
    found: list[Task] = []
    for scope in scopes(task):
        if getattr(scope, "_host_task", None) is task:
            # A member that opens a scope of its own moves from the group's scope to that one.
            found += getattr(scope, "_tasks", ())
            found += [inner._host_task for inner in getattr(scope, "_child_scopes", ())]
    return [member for member in found if member not in (task, None) and not member.done()]


def is_in_thread_call(coroutine: object) -> bool:
    """Whether it awaits ``to_thread.run_sync``, and is past the queue for a thread."""
    run_sync = getattr(sys.modules.get("anyio.to_thread"), "run_sync", None)
    queue = _backend().CapacityLimiter.acquire_on_behalf_of
    return _awaits(coroutine, run_sync) and not _awaits(coroutine, queue)


def is_at_end_of_group(coroutine: object) -> bool:
    return _awaits(coroutine, _backend().TaskGroup.__aexit__)


def is_entering_a_block(coroutine: object) -> bool:
    return any(code.co_name == "__aenter__" for code in _awaited_code(coroutine))


def is_leaving_a_block(coroutine: object) -> bool:
    """But for a task group, whose end is where its work gets done."""
    groups = (asyncio.TaskGroup, getattr(_backend(), "TaskGroup", asyncio.TaskGroup))
    is_leaving = any(code.co_name == "__aexit__" for code in _awaited_code(coroutine))
    return is_leaving and not any(_awaits(coroutine, group.__aexit__) for group in groups)


def _awaits(coroutine: object, function: Any) -> bool:
    return any(code is getattr(function, "__code__", None) for code in _awaited_code(coroutine))


def _awaited_code(coroutine: object) -> Iterator[CodeType]:
    """Python shows what a coroutine awaits, but not beyond a step of an async generator."""
    while (code := getattr(coroutine, "cr_code", None)) is not None:
        yield code
        coroutine = getattr(coroutine, "cr_await", None)

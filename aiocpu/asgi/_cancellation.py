"""Cancel a request so that its clean-up can still await.

anyio's cancellation strikes again at every await, so this uses asyncio's, once per task. But an
anyio task group passes on either kind as anyio's. So where middleware runs the rest of the app in
such a group, the innermost task goes first, and each parent when its member has ended.

asyncio's cancellation ignores anyio's shields, so a shielded task is looked at after each of its
steps, until it waits outside them. That will not do for the shield around a call in a thread:
the task's next wait is often the clean-up for that call, and nothing tells it from more work. So
the call itself raises the cancellation, once its thread has returned.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from ._anyio import (
    Task,
    is_at_end_of_group,
    is_entering_a_block,
    is_in_thread_call,
    is_leaving_a_block,
    members,
    scopes,
)

# anyio names a task after its function. This one is Starlette's, for `@app.middleware("http")`.
_CALL_NEXT = (
    "starlette.middleware.base.BaseHTTPMiddleware.__call__.<locals>.call_next.<locals>.coro"
)


class Cancellation:
    """Belongs to the task that creates it, the root, which must then await `run`."""

    def __init__(self, work: Awaitable[None], is_wanted: Callable[[], bool]) -> None:
        root = asyncio.current_task()
        assert root is not None
        self._root = root
        self._outer_requests = root.cancelling()
        self._outer_scopes = scopes(root)
        self._work = work
        self._is_wanted = is_wanted
        self._has_ended = self._has_waited = False  # the latter: for a shield
        self.struck: Task | None = None  # the last task that this has cancelled

    async def run(self) -> None:
        """Await the work, and absorb this cancellation but nobody else's."""
        try:
            await self._work
        except asyncio.CancelledError:
            if self.struck is not self._root or self._root.cancelling() > self._outer_requests + 1:
                raise
        finally:
            self._has_ended = True
            if self.struck is self._root:
                self._root.uncancel()

    def advance(self, _: object = None) -> None:
        """Cancel the next task if it can be, and come back when that task has moved on."""
        task = self.struck
        if self._has_ended or task is self._root or not (task or self._is_wanted()):
            return
        if task is None or task.done():
            task = self._innermost_task()
            if self._strike(task):
                self.struck = task
        # Either way this runs right after the task's next step, before anything which that step
        # wakes. So when a member ends, its parent is cancelled before it can miss the response.
        if (waiter := _waiter(task)) is None:
            task.get_loop().call_soon(self.advance)
        else:
            waiter.add_done_callback(self.advance)

    def _innermost_task(self) -> Task:
        task = self._root
        while found := members(task):
            relays = [member for member in found if member.get_name() == _CALL_NEXT]
            if not relays and (len(found) > 1 or not is_at_end_of_group(self._coroutine(task))):
                break  # These only help the task, whose clean-up may still need them.
            task = (relays or found)[0]
        return task

    def _strike(self, task: Task) -> bool:
        coroutine, waiter = self._coroutine(task), _waiter(task)
        requests = task.cancelling() - (self._outer_requests if task is self._root else 0)
        if requests > 0 and self.struck is None:  # It is cleaning up after another cancellation.
            return False
        if not getattr(coroutine, "cr_suspended", True):
            return False  # It has not started, so the coroutine that it wraps would be dropped.
        own_scopes = [scope for scope in scopes(task) if scope not in self._outer_scopes]
        shields = [scope for scope in own_scopes if scope.shield]
        if not shields:
            # We have let it enter a block, whose body has had no wait to cancel. It must get out.
            is_cleaning_up = self._has_waited and is_leaving_a_block(coroutine)
            return not is_cleaning_up and task.cancel()
        self._has_waited = True
        if is_entering_a_block(coroutine):  # Its exit would never release what this acquires.
            return False
        if waiter is None or shields != own_scopes[:1] or not is_in_thread_call(coroutine):
            return False
        # If a task's future refuses to be cancelled, asyncio raises in the task once it is done.
        waiter.cancel = lambda msg=None: False
        task.cancel()
        del waiter.cancel
        return True

    def _coroutine(self, task: Task) -> object:
        return self._work if task is self._root else task.get_coro()


def _waiter(task: Task) -> Any:
    """The future that it is suspended on. It has none if it is due to run anyway."""
    return getattr(task, "_fut_waiter", None)

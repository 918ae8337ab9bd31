"""Cancel a request so that its clean-up can still await.

anyio's cancellation strikes again at every await, so this uses asyncio's, once per task. But an
anyio task group passes on either kind as anyio's. So where middleware runs the rest of the app in
such a group, the innermost task goes first, and each parent when its child has ended.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from ._anyio import Task, children, innermost_scope, is_shielded
from ._frames import is_unstarted, may_be_cleaning_up, runs_an_app
from ._tasks import stepped

_RETRY_SECONDS = 0.005


class Cancellation:
    """Belongs to the task that creates it, the host, which must then await `run`."""

    def __init__(self, work: Awaitable[None], is_wanted: Callable[[], bool]) -> None:
        host = asyncio.current_task()
        assert host is not None
        self._host = host
        self._outer_requests = host.cancelling()
        self._outer_scope = innermost_scope(host)
        self._work = work
        self._is_wanted = is_wanted
        self._latest: Task | None = None
        self._retry: asyncio.Handle | None = None
        self._has_ended = self._has_had_last_chance = False

    @property
    def has_struck(self) -> bool:
        return self._latest is not None

    async def run(self) -> None:
        """Await the work, and absorb this cancellation but nobody else's."""
        try:
            await stepped(self._work, self._run_step)
        except asyncio.CancelledError:
            if self._latest is not self._host or self._host.cancelling() > self._outer_requests + 1:
                raise
        finally:
            self._has_ended = True
            if self._latest is self._host:
                self._host.uncancel()

    def advance(self) -> None:
        """Cancel the next task, or arrange to do so when it can be."""
        was_put_off = self._retry is not None
        if self._retry is not None:
            self._retry.cancel()
            self._retry = None
        if self._has_ended or not (self._is_due() if self.has_struck else self._is_wanted()):
            return
        task = self._innermost_task()
        if self._must_wait(task, was_put_off):
            self._retry = task.get_loop().call_later(_RETRY_SECONDS, self.advance)
            return
        self._latest = task
        task.cancel()
        if task is not self._host:
            task.add_done_callback(lambda _: self.advance())

    async def last_chance(self) -> None:
        """Let a cancellation that was put off strike here. Later calls do not suspend."""
        if self._retry is not None and not self._has_had_last_chance:
            self._has_had_last_chance = True
            self._hasten_retry()
            await asyncio.sleep(0)

    def _hasten_retry(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
            self._retry = self._host.get_loop().call_soon(self.advance)

    def _is_due(self) -> bool:
        return self._latest is not None and self._latest.done()

    def _must_wait(self, task: Task, was_put_off: bool) -> bool:
        if is_shielded(task, self._outer_scope):  # As it is during a call in a thread.
            return True
        if self.has_struck:
            return False
        if any(is_unstarted(child.get_coro()) for child in children(task)):  # It may be the app.
            return True
        is_host = task is self._host
        if task.cancelling() > (self._outer_requests if is_host else 0):  # It is cleaning up.
            return True
        # What follows a wait is often the clean-up for it.
        return was_put_off and may_be_cleaning_up(self._work if is_host else task.get_coro())

    def _innermost_task(self) -> Task:
        task = self._host
        while relays := [child for child in children(task) if runs_an_app(child.get_coro())]:
            if len(relays) > 1:
                break
            (task,) = relays
        return task

    def _run_step(self, resume: Callable[[Any], Any], argument: object) -> Any:
        # A child can wake the host before its own callbacks run. The host must not get as far as
        # to complain that no response came, so it yields again, to take its cancellation.
        if self._is_due() and argument is None:
            self.advance()
            if self._latest is self._host:
                return None
        self._hasten_retry()  # The gap between two shields may last only one turn.
        return resume(argument)

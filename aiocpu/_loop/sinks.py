"""Sinks for jobs that need more on the loop than one waiter."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from .._sched import Job
from .outbox import LoopSink, Outbox


class _StoppingWaiter(asyncio.Future[None]):
    """Stops its job within ``task.cancel()``, not when the task next runs."""

    job: Job | None = None

    def cancel(self, msg: Any = None) -> bool:
        if self.job is not None:
            self.job.stop()
        return super().cancel(msg)


class NewsSink(LoopSink):
    """For a job that is delivered whenever it has news. `waiter` resolves once it has finished."""

    __slots__ = ("_first_waiter", "_on_arrival")

    def __init__(self, outbox: Outbox) -> None:
        self._first_waiter = _StoppingWaiter(loop=outbox.loop)
        self._on_arrival: Callable[[bool], object] | None = None
        super().__init__(outbox, self._first_waiter)

    def attach(self, job: Job | None, on_arrival: Callable[[bool], object] | None = None) -> None:
        """``on_arrival`` is told whether this is the last arrival. Attach None to end the cycle."""
        self._first_waiter.job, self._on_arrival = job, on_arrival

    def arrive(self) -> None:
        job = self._first_waiter.job
        is_last = job is None or job.finished  # Read first: if it is set, no news can follow.
        if self._on_arrival is not None:
            self._on_arrival(is_last)
        if is_last:
            super().arrive()


class CallbackSink(LoopSink):
    """Calls a function on the loop, and is cancelled by nobody."""

    __slots__ = ("__weakref__", "callback")

    def __init__(self, outbox: Outbox, callback: Callable[[], object] | None = None) -> None:
        super().__init__(outbox, outbox.loop.create_future())
        self.callback = callback

    def arrive(self) -> None:
        if self.callback is not None:
            self.callback()

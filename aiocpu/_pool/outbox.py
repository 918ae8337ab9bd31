"""Carry jobs from the workers to one event loop, many per wake-up.

Invariant: while the outbox holds a job, a drain is running, is scheduled, or is about to be
scheduled by the thread that posted it. `Job.deliver` appends and then tests `rung`; the loop clears
`rung` and then drains. Swapping either pair can strand a job.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .job import Job
    from .split import SplitJob

_PATROL_SECONDS = 0.02


class _EventFd:
    """Closed only when the last reference goes, so no poster can write to a reused number."""

    def __init__(self) -> None:
        self.number = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        with contextlib.suppress(AttributeError, OSError):
            close(self.number)


class Outbox:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, defer: Callable[[Callable[[], object]], None]
    ) -> None:
        self.loop = loop
        self.defer = defer  # runs a function on the control thread
        self.jobs: deque[Job] = deque()
        self.rung = False
        self._context = contextvars.Context()  # so that callbacks keep no caller's variables alive
        self._watched: set[SplitJob] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._eventfd: _EventFd | None = None
        # uvloop's own wake-up is an eventfd already; asyncio's is a slower socket pair.
        if hasattr(os, "eventfd") and isinstance(loop, asyncio.SelectorEventLoop):
            with contextlib.suppress(OSError):
                eventfd = _EventFd()
                self._context.run(loop.add_reader, eventfd.number, self._on_readable, eventfd)
                self._eventfd = eventfd

    def ring(self) -> None:
        self.rung = True
        eventfd = self._eventfd
        try:
            if eventfd is None or self.loop.is_closed():
                self.loop.call_soon_threadsafe(self._drain, context=self._context)
            else:
                os.eventfd_write(eventfd.number, 1)
        except RuntimeError:
            self._discard()

    def _on_readable(self, eventfd: _EventFd) -> None:
        os.eventfd_read(eventfd.number)
        self._drain()

    def _drain(self) -> None:
        self.rung = False
        jobs = self.jobs
        # Jobs posted from here on ring again, so a busy pool cannot keep the loop in this call.
        try:
            for _ in range(len(jobs)):
                jobs.popleft().arrive()
        except BaseException:  # Ctrl-C: the rest are still owed to their callers.
            self.loop.call_soon(self._drain, context=self._context)
            raise

    def _discard(self) -> None:
        """The loop has closed, and its tasks with it."""
        self.rung = False
        with contextlib.suppress(IndexError):
            while True:
                job = self.jobs.popleft()
                job.stop()
                if job.error is not None:
                    job.report(job.take_error())

    def watch(self, job: SplitJob) -> None:
        """On the loop: check on a job's chunks now and then, for as long as it has work."""
        self._watched.add(job)
        if self._timer is None:
            self._timer = self.loop.call_later(_PATROL_SECONDS, self._patrol, context=self._context)

    def unwatch(self, job: SplitJob) -> None:
        self._watched.discard(job)

    def _patrol(self) -> None:
        self._timer = None
        watched, self._watched = self._watched, set()
        now = perf_counter()
        for job in watched:
            if job.recall_overdue(now):
                self.watch(job)

    def close(self, running: asyncio.AbstractEventLoop | None) -> None:
        """From any thread, given the loop that is running on it."""
        if running is self.loop:
            self._close_on_loop()
            return
        try:
            self.loop.call_soon_threadsafe(self._close_on_loop, context=self._context)
        except RuntimeError:
            self._eventfd = None
            self._discard()

    def _close_on_loop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        eventfd, self._eventfd = self._eventfd, None
        if eventfd is not None:
            self.loop.remove_reader(eventfd.number)
        self._drain()

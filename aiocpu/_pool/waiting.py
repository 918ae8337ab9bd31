"""Wait for jobs on the loop, and go on waiting when cancelled."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from .job import Job


class HaltingWaiter(asyncio.Future[None]):
    """Halts its job within ``task.cancel()``, not when the task next runs."""

    job: Job | None = None

    def cancel(self, msg: Any = None) -> bool:
        if self.job is not None:
            self.job.halt()
        return super().cancel(msg)


def shielded() -> contextlib.AbstractContextManager[object]:
    """An anyio scope cancels again on every turn of the loop, so retrying under one would spin."""
    if "anyio" not in sys.modules:
        return contextlib.nullcontext()
    import anyio

    return anyio.CancelScope(shield=True)


async def outlast(
    is_done: Callable[[], bool], next_waiter: Callable[[], Awaitable[object]]
) -> None:
    """Wait until ``is_done()``, whatever happens. A cancellation is raised afterwards."""
    cancelled = None
    with shielded():
        while not is_done():
            try:
                await next_waiter()
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled is not None:
        try:
            raise cancelled
        finally:
            cancelled = None  # The traceback holds this frame.


async def wind_down(job: Job, abandon: bool = False) -> None:
    """Stop a job whose caller is leaving and, unless abandoning it, wait for its running calls."""

    def next_waiter() -> asyncio.Future[None]:
        job.waiter = job.outbox.loop.create_future()
        return job.waiter

    job.stop()
    if job.error is not None:
        job.report(job.take_error())
    try:
        if not abandon:
            await outlast(lambda: job.finished, next_waiter)
    finally:
        if job.finished:
            job.forget()
        elif abandon:
            next_waiter().add_done_callback(lambda _: job.forget())


async def wait_for(job: Job, abandon: bool) -> None:
    """Wait for a submitted job, and raise its error if it has one."""
    try:
        await job.waiter
    except asyncio.CancelledError:
        await wind_down(job, abandon)
        raise
    except GeneratorExit:
        drop(job)
        raise
    if job.error is not None:
        job.forget()
        raise job.take_error()


def drop(job: Job) -> None:
    """The waiting coroutine is being collected, perhaps on a thread that holds the lock."""
    job.halt()
    job.outbox.defer(job.stop)


def watch(future: concurrent.futures.Future[Any]) -> asyncio.Future[None]:
    """A waiter for another thread's future. Cancelling it leaves that future alone."""
    loop = asyncio.get_running_loop()
    waiter = loop.create_future()

    def wake() -> None:
        if not waiter.done():
            waiter.set_result(None)

    def notify(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(wake)

    future.add_done_callback(notify)
    return waiter


async def see_through(future: concurrent.futures.Future[Any]) -> None:
    await outlast(future.done, lambda: watch(future))


class Signal:
    """Wakes every task that is waiting now. For use on one loop."""

    __slots__ = ("_loop", "_waiters")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._waiters: list[asyncio.Future[None]] = []

    def wait(self) -> asyncio.Future[None]:
        waiter = self._loop.create_future()
        while self._waiters and self._waiters[-1].done():  # A caller that polls with timeouts.
            self._waiters.pop()
        self._waiters.append(waiter)
        return waiter

    def wake(self) -> None:
        if self._waiters:
            waiters, self._waiters = self._waiters, []
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

"""Wait on the loop, and go on waiting when cancelled."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from .._errors import Overloaded
from .._reporting import log_unheard
from .._sched import Call, Job
from .._system.ctrl_c.notebook import cancelled_by_a_second_press
from .._system.promise import Promise
from .outbox import Outbox
from .scopes import raise_if_cancelled, shielded


def running_loop() -> asyncio.AbstractEventLoop:
    loop: asyncio.AbstractEventLoop | None = asyncio._get_running_loop()
    if loop is None:
        raise RuntimeError(
            "aiocpu needs asyncio, and no asyncio loop is running on this thread. It does not work "
            "under trio. Use asyncio.run(), or anyio's 'asyncio' backend."
        )
    return loop


def resolve(waiter: asyncio.Future[None]) -> None:
    """Resolve it, unless it is done.

    Testing `done()` first would not do: a signal handler could cancel it just after the test.
    """
    try:  # noqa: SIM105
        waiter.set_result(None)
    except asyncio.InvalidStateError:
        pass


def is_orphan(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether the calling coroutine is being collected along with its dead ``loop``.

    It must then neither wait nor schedule anything.
    """
    return asyncio._get_running_loop() is not loop


async def wait_shielded(
    is_done: Callable[[], bool], next_waiter: Callable[[], Awaitable[object]]
) -> None:
    """Wait until ``is_done()``, whatever happens. A cancellation is raised afterwards.

    A second Ctrl-C ends the wait, by raising. A notebook's second stop has to be listened for.
    """
    cancelled = None
    while not is_done():
        press = None
        try:
            with shielded(), cancelled_by_a_second_press() as press:
                if press is not None and press.has_come:  # An inner wait has given up already.
                    raise asyncio.CancelledError
                await next_waiter()
        except asyncio.CancelledError as error:
            cancelled = error
            if press is not None and press.has_come:
                break
    if cancelled is not None:
        try:
            raise cancelled
        finally:
            cancelled = None  # The traceback holds this frame.


class StoppingWaiter(asyncio.Future[None]):
    """Stops its job within ``task.cancel()``, not when the task next runs."""

    job: Job | None = None

    def cancel(self, msg: Any = None) -> bool:
        if self.job is not None:
            self.job.stop()
        return super().cancel(msg)


async def submit_and_wait(
    job: Job, outbox: Outbox, waiter: asyncio.Future[None], abandon: bool
) -> None:
    """Return when the job has finished. If it fails, release it and raise its error."""
    try:
        await raise_if_cancelled()
        if type(job) is Call:
            outbox.scheduler.submit_call(job)
        else:
            outbox.scheduler.submit(job)
        await waiter
    except BaseException as error:
        await cancel_and_wait(job, outbox, abandon or type(error) is GeneratorExit)
        raise
    if job.error is not None:
        job.release()
        raise job.take_error()


async def cancel_and_wait(job: Job, outbox: Outbox, abandon: bool) -> None:
    """The caller is leaving. Unless abandoning the job, wait for its running calls."""
    outbox.scheduler.cancel(job)
    report_unheard(job)
    if is_orphan(outbox.loop):
        return
    try:
        if not abandon:
            await wait_shielded(lambda: job.finished, lambda: _next_delivery(job, outbox))
    finally:
        if not is_orphan(outbox.loop):
            _release_once_finished(job, outbox)


def report_unheard(job: Any) -> None:
    """The job has failed, but its caller is leaving and will not see that. So log it.

    A refusal is left out, since the caller had given up on the job anyway.
    """
    if job.error is not None and not isinstance(error := job.take_error(), Overloaded):
        log_unheard(job.fn, error)


def _next_delivery(job: Job, outbox: Outbox) -> asyncio.Future[None]:
    # The job may finish at any moment, and the scheduler then reads its receipt. If it read the old
    # one, it had set `finished` before, and we see that below.
    waiter = job.receipt = outbox.loop.create_future()
    if job.finished:
        waiter.set_result(None)
    return waiter


def _release_once_finished(job: Job, outbox: Outbox) -> None:
    if job.finished:
        job.release()
    else:
        _next_delivery(job, outbox).add_done_callback(lambda _: _release_once_finished(job, outbox))


def waiter_for(promise: Promise[Any]) -> asyncio.Future[None]:
    """A waiter for another thread's outcome. Cancelling it leaves that alone."""
    loop = running_loop()
    waiter = loop.create_future()

    def notify() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            for _ in range(2):  # Ctrl-C can swallow one.
                loop.call_soon_threadsafe(resolve, waiter)

    promise.add_done_callback(notify)
    return waiter


async def wait_for_thread(promise: Promise[Any]) -> None:
    await wait_shielded(promise.done, lambda: waiter_for(promise))


async def wait_for_tasks(tasks: list[asyncio.Task[None]]) -> None:
    await wait_shielded(lambda: all(task.done() for task in tasks), lambda: asyncio.wait(tasks))


class Wakeup:
    """Wakes every task that is waiting now. For use on one loop."""

    __slots__ = ("_waiters", "loop", "was_missed")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.was_missed = False  # Its user may clear this, to hear of a wake that found nobody.
        self._waiters: list[asyncio.Future[None]] = []

    def wait(self) -> asyncio.Future[None]:
        waiter = self.loop.create_future()
        while self._waiters and self._waiters[-1].done():  # A caller that polls with timeouts.
            self._waiters.pop()
        self._waiters.append(waiter)
        return waiter

    def wake(self) -> None:
        if self._waiters:
            for waiter in self._waiters:
                resolve(waiter)
            self._waiters.clear()
        else:
            self.was_missed = True

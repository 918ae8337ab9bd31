"""The life of an open actor: starting its copies' threads, and seeing them out.

Those threads know nothing of the `Actor`, so that one which is never left can be collected.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from ..._errors import Overloaded, RuntimeClosed
from ..._loop.waiting import wait_for_thread, wait_shielded, waiter_for
from ..._reporting import awaitable_error, log
from ..._sched import Mailbox, Route
from ..._workers.pool import Pool
from ..._workers.threads.actor import ActorThread, Tenant
from ..._workers.threads.stream_pool import CLOSING_SECONDS

NOT_OPEN = "this actor is not open. Call it inside `async with runtime.actor(factory) as actor:`."

_JOIN_SECONDS = 0.05  # A thread that has left has only its thread-locals' finalizers to run.


class Crew:
    def __init__(
        self,
        pool: Pool,
        mailbox: Mailbox,
        route: Route,
        new_tenant: Callable[[], Tenant],
        idle_timeout: float | None,
    ) -> None:
        """``route`` decides only whether the threads have a low priority."""
        self.pool, self._mailbox = pool, mailbox
        self.threads = [
            ActorThread(pool.shared, route, mailbox, copy, new_tenant(), idle_timeout)
            for copy in mailbox.copies
        ]

    async def start(self) -> None:
        started = self.pool.control.call(self._start_threads, may_overlap=True)
        await wait_for_thread(started)
        started.result()

    def _start_threads(self) -> None:
        """On the control thread, so that they inherit no pin."""
        try:
            for thread in self.threads:
                self.pool.start_stream_thread(thread)
        except Exception as error:
            raise Overloaded(
                f"no thread can be started for the actor {self._mailbox.name} ({error}). Retry "
                "later, or pass fewer copies."
            ) from None

    def dismiss(self) -> None:
        """From any thread. Take no more jobs, and have the copies leave after the accepted ones."""
        self._mailbox.refusal = NOT_OPEN
        if not self.pool.forked:
            for thread in self.threads:
                thread.jobs.put(False)

    async def close(self, *, is_cut_short: bool) -> list[BaseException]:
        """Return the errors of the clean-ups. If cancelled, it fails the jobs that are left."""
        threads = [thread for thread in self.threads if thread.thread is not None]
        for thread in threads:
            thread.is_awaited, thread.is_cut_short = True, is_cut_short
        self.dismiss()
        try:
            if not is_cut_short:
                if any(job.is_endless for job in self.pool.scheduler.jobs_of(self._mailbox)):
                    control = self.pool.control
                    control.post(partial(control.set_alarm, CLOSING_SECONDS, self._stop_streams))
                for thread in threads:
                    await waiter_for(thread.left)
        except asyncio.CancelledError:
            self.log_all(await self.close(is_cut_short=True))
            raise
        self._fail(
            self.pool.scheduler.jobs_of(self._mailbox),
            "the actor's block was cancelled before this could finish.",
        )
        await _wait_for_all(threads)
        return _errors_of(threads)

    def log_all(self, errors: list[BaseException]) -> None:
        for error in errors:
            log("a copy of the actor %s failed to clean up", self._mailbox.name, error=error)

    def _stop_streams(self) -> None:
        self._fail(
            [job for job in self.pool.scheduler.jobs_of(self._mailbox) if job.is_endless],
            f"the actor's block was left, and this stream had not ended {CLOSING_SECONDS:g} "
            "seconds later. Read it to its end, or leave it, before the actor.",
        )

    def _fail(self, jobs: list[Any], reason: str) -> None:
        for job in reversed(jobs):  # The waiting ones first, or each would get a copy in turn.
            self.pool.scheduler.cancel(job, RuntimeClosed(reason))


async def _wait_for_all(threads: list[ActorThread]) -> None:
    def waiter() -> asyncio.Future[None]:
        return waiter_for(next((each for each in threads if not each.left.done()), threads[0]).left)

    await wait_shielded(lambda: all(thread.left.done() for thread in threads), waiter)
    for thread in threads:
        if thread.thread is not None:
            thread.thread.join(_JOIN_SECONDS)


def _errors_of(threads: list[ActorThread]) -> list[BaseException]:
    errors = []
    for thread in threads:
        try:
            thread.left.take()
        except BaseException as error:
            errors.append(awaitable_error(error, thread.tenant.clean_up))
    return errors

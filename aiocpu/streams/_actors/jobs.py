"""An actor's calls and streams as jobs, and the object that they use if that is on a thread."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import gc
import weakref
from collections.abc import Callable
from typing import Any

from ..._isolate.terms import Isolation
from ..._loop.outbox import Outbox
from ..._sched import Call, Mailbox, Permit, Route
from ..._workers.functions.owned import Owned
from ..._workers.functions.runners import CALL_HERE
from ..._workers.functions.setting_up import present_set_up_lock
from ..._workers.threads.actor import ActorThread
from ..._workers.threads.stream import ThreadedJob
from .._channel.producer import Producer
from .._stream import pour_from
from .crew import NOT_OPEN


class ActorCall(ThreadedJob):
    """It is one chunk, so it has no use for a bell of its own."""

    # Its bases keep these in a dict, with defaults in the class, which slows a short call.
    __slots__ = (
        *("arrived_at", "busy_seconds", "copy", "count", "first_copy", "has_started", "index"),
        *("is_open", "mailbox", "terms", "thread", "was_passed"),
    )

    is_endless = False
    receipt: asyncio.Future[None]

    is_cancelled = Call.is_cancelled

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        route: Route,
        outbox: Outbox,
        mailbox: Mailbox,
        terms: Isolation | None,
    ) -> None:
        Call.__init__(self, fn, args, route, outbox, asyncio.Future(loop=outbox.loop), CALL_HERE)
        self.mailbox, self.terms = mailbox, terms
        self.copy = self.first_copy = self.thread = None
        self.is_open = self.has_started = False
        self.arrived_at = self.busy_seconds = 0.0
        self.index, self.count, self.was_passed = 0, 1, 0

    def stop(self) -> None:
        self.stopped = True
        if (thread := self.thread) is not None:
            thread.on_job_cancelled(self)

    def pass_permit(self, permit: Permit) -> None:
        self.copy.ring(permit)

    def run(self, thread: Any) -> None:
        thread.items = 1
        self.result = thread.tenant.call(thread, self)


class ActorProducer(Producer):
    """It waits in its actor's mailbox, where a plain stream would hire a thread."""

    terms: Isolation | None = None

    def open(self) -> None:
        self._pool.scheduler.submit_actor_job(self)

    def start(self) -> None:
        pass

    def pass_permit(self, permit: Permit) -> None:
        if self.has_started:
            super().pass_permit(permit)
        else:
            self.copy.ring(permit)

    def close(self) -> None:
        if not self._pool.forked:
            self._pool.scheduler.cancel(self)


def pour_from_copy(producer: Producer) -> None:
    thread = producer.thread
    assert isinstance(thread, ActorThread)
    if isinstance(thread.tenant, LocalTenant):
        pour_from((thread.tenant.instance, *producer.args), producer)
    else:
        producer.pour(thread.tenant.items(thread, producer))


class LocalTenant:
    def __init__(self, factory: Callable[[], Any], *, is_lifted: bool) -> None:
        """The factory runs in the context in force here, whichever call has need of it."""
        self._factory, self._is_lifted = factory, is_lifted
        self._context = contextvars.copy_context()
        self._owned: Any = None
        self.is_made = False

    @property
    def instance(self) -> Any:
        return self._owned.instance

    def make(self, thread: ActorThread, job: ThreadedJob) -> None:
        """As for `per_worker`: beside no other factory, and free to start threads anywhere."""

        def set_up() -> None:
            # It may have waited long for the other copies, and one of those may have failed.
            if job.is_cancelled() or (job.first_copy and job.mailbox.refusal):
                return
            try:
                self._owned, self.is_made = Owned(self._factory), True
            finally:
                if job.first_copy and not self.is_made:
                    job.mailbox.refusal = NOT_OPEN

        # The lock is the call's, since that may have come from another factory, which holds one.
        lock = job.context.copy().run(present_set_up_lock)
        with thread.lift_pin() if self._is_lifted else contextlib.nullcontext():
            self._context.copy().run(lock.run, set_up, thread.shared.scheduler)

    def call(self, thread: ActorThread, job: ActorCall) -> Any:
        return self._owned.call(job.fn, job.args)

    def clean_up(self, thread: ActorThread) -> None:
        owned, self._owned, self.is_made = self._owned, None, False
        if owned is None:
            return
        watcher = None
        with contextlib.suppress(TypeError):  # Built-in containers cannot be referred to weakly.
            watcher = weakref.ref(owned.instance)
        owned.clean_up()
        # Its memory is the point of a timeout, and an idle program may never collect by itself.
        if watcher is not None and watcher() is not None and not thread.is_awaited:
            gc.collect()

"""What every job shares, and the simplest one: a single call.

A job finishes exactly once, under the scheduler's lock, when it is exhausted or stopped and
nothing of it runs. Whoever finishes it delivers it, after releasing the lock.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from .._checks import name_of

if TYPE_CHECKING:
    from .lane import Lane
    from .outbox import Outbox
    from .routes import Route

logger = logging.getLogger("aiocpu")

NO_CONTEXT = contextvars.Context()


class Slot(Protocol):
    """One of the places in which a job can have a chunk running. It is what the queues hold."""

    route: Route
    queued_at: float

    @property
    def job(self) -> Job: ...

    @property
    def index(self) -> int: ...

    @property
    def count(self) -> int: ...

    def join(self, queue: deque[Slot]) -> None:
        """With the lock held: take a place in a queue."""

    def claim(self) -> bool:
        """With the lock held: take the next chunk, if there is one."""

    def execute(self, lane: Lane) -> int:
        """Run the claimed chunk, never raising. Return the number of items done."""

    def separate_calls(self) -> None:
        """The running call has state of its own, which must end when it returns."""

    def settle(self, now: float) -> Job | None:
        """With the lock held: book the chunk. Return the job, if it needs delivering."""


class Job:
    __slots__ = (
        *("__weakref__", "context", "error", "finished", "fn", "is_pending"),
        *("outbox", "route", "running", "stopped", "waiter", "was_noticed"),
    )

    outlives_loop = False  # whether it is still wanted at exit

    fn: Callable[..., Any]
    context: contextvars.Context
    route: Route
    outbox: Outbox
    waiter: asyncio.Future[None]  # resolved on arrival; touched by the loop's thread only
    # Written under the lock. `stopped` alone may also be set without it, by `halt`.
    running: int
    is_pending: bool
    stopped: bool
    finished: bool
    error: BaseException | None
    was_noticed: bool  # the function has been told that the job stopped

    def halt(self) -> None:
        """Start no further item. It takes no lock, so signal handlers and finalizers can call."""
        self.stopped = True

    def stop(self, error: BaseException | None = None) -> bool:
        """End the job early, from any thread. Return whether ``error`` became its outcome."""
        scheduler = self.route.scheduler
        with scheduler.lock:
            if self.finished:
                return False
            is_outcome = error is not None and self.error is None and not self.is_cancelled()
            if is_outcome:
                self.error = error
            self.halt()
            if self.is_pending:
                self.is_pending = False
                scheduler.pending -= 1
            finishing = self.finished = not self.running
        if finishing:
            self.deliver()
        else:
            for lane in scheduler.lanes:
                if (hooks := lane.hooks) is not None and hooks.job is self:
                    hooks.fire()
        return is_outcome

    def fail(self, error: BaseException, lane: Lane) -> None:
        """Stop because the function raised. An error that no caller will see is logged."""
        lane.drop_hooks()
        if not self.stop(error):
            # An error is the expected way out of a call that was told to stop, and the siblings of
            # a failed item usually fail for the same reason.
            expected = self.error is not None or self.was_noticed
            self.report(error, logging.DEBUG if expected else logging.WARNING)

    def report(self, error: BaseException, level: int = logging.WARNING) -> None:
        logger.log(level, "%s raised, and no caller is waiting", name_of(self.fn), exc_info=error)

    def is_cancelled(self) -> bool:
        return self.stopped

    def deliver(self) -> None:
        outbox = self.outbox
        outbox.jobs.append(self)
        if not outbox.rung:
            outbox.ring()

    def arrive(self) -> None:
        """On the loop: the job was delivered."""
        if not self.waiter.done():
            self.waiter.set_result(None)

    def take_error(self) -> BaseException:
        """Hand the error over. Its traceback leads back here, so keeping it would make a cycle."""
        error, self.error = self.error, None
        assert error is not None
        return error

    def forget(self) -> None:
        """Drop the caller's objects: a queue or a lane may hold the job a little longer."""
        self.fn = _forgotten
        self.context = NO_CONTEXT


def _forgotten() -> None:
    raise AssertionError("a finished job ran again")


def awaitable_error(error: BaseException, fn: object) -> BaseException:
    """Two exceptions would mean something else to the awaiting task than "it failed"."""
    if not isinstance(error, StopIteration | asyncio.CancelledError):
        return error
    wrapped = RuntimeError(f"{name_of(fn)} raised {type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped


class Call(Job):
    """``fn(*args)``, once. It is its own only slot."""

    __slots__ = ("args", "queued_at", "result")

    index = 0
    count = 1
    queued_at: float

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        route: Route,
        outbox: Outbox,
        waiter: asyncio.Future[None],
    ) -> None:
        self.fn = fn
        self.args = args
        self.route = route
        self.outbox = outbox
        self.waiter = waiter
        self.context = contextvars.copy_context()
        self.result: Any = None
        self.error = None
        self.running = 0
        self.is_pending = self.stopped = self.finished = self.was_noticed = False

    @property
    def job(self) -> Job:
        return self

    def is_cancelled(self) -> bool:
        # task.cancel() cancels the waiter at once, but the task itself only runs later.
        return self.stopped or self.waiter.cancelled()

    def join(self, queue: deque[Slot]) -> None:
        queue.append(self)

    def claim(self) -> bool:
        if self.finished:
            return False
        if self.is_pending:
            self.is_pending = False
            self.route.scheduler.pending -= 1
        self.running = 1
        return True

    def execute(self, lane: Lane) -> int:
        if self.waiter.cancelled() or self.stopped:
            return 0
        try:
            args = self.args
            if len(args) == 1:  # Unpacking would double the cost of the call.
                self.result = self.context.run(self.fn, args[0])
            else:
                self.result = self.context.run(self.fn, *args)
        except BaseException as error:
            self.fail(awaitable_error(error, self.fn), lane)
        return 1

    def separate_calls(self) -> None:
        """There is only the one."""

    def settle(self, now: float) -> Job | None:
        self.running = 0
        self.finished = True
        return self

    def forget(self) -> None:
        self.fn = _forgotten
        self.context = NO_CONTEXT
        self.args = ()
        self.result = None

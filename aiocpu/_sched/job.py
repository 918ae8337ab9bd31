"""What every job shares, what the scheduler asks of its surroundings, and the single call."""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any, ClassVar, Protocol

from .routes import Route

_NO_CONTEXT = Context()


class Sink(Protocol):
    """Where a job's outcome goes: a loop's outbox, or a future."""

    # If so, its worker delivers before `finish_chunk`, while it still counts as busy.
    runs_callbacks: ClassVar[bool]
    outlives_loop: ClassVar[bool]  # whether the outcome is still wanted at exit
    is_answered: bool  # whether it has passed the outcome on, ahead of `finish_chunk`

    @property
    def is_cancelled(self) -> Callable[[], bool]:
        """Whether the caller has given up, perhaps without having told the scheduler yet."""

    def is_closed(self) -> bool:
        """Whether nothing can be delivered any more."""

    def deliver(self) -> None:
        """The job has finished, or has news. From any thread, unlocked, and perhaps twice."""


class Runner(Protocol):
    """Calls a job's function: on the worker's own thread, or in its companion."""

    def run(self, slot: Any, worker: Any) -> int:
        """Run the chunk, and return the number of items done. What it raises fails the job."""

    def separate_calls(self, slot: Any) -> None:
        """The running call has state of its own, which must end when it returns."""


class Reservation(Protocol):
    """Work that has been accepted, and will be submitted later as a `RESERVED` job."""

    def is_outstanding(self) -> bool:
        """Under the lock: whether closing must still wait for it."""

    def hurry(self) -> None:
        """Closing has begun, so submit without delay. From any thread."""


class Admission(enum.Enum):
    BOUNDED = enum.auto()  # refused past max_pending, and once closing
    UNBOUNDED = enum.auto()  # refused once closing; it has backpressure of its own
    RESERVED = enum.auto()  # refused only once closing has stopped waiting for it


class Slot(Protocol):
    """One of the places in which a job can have a chunk running. Queues and permits hold slots."""

    route: Route
    sink: Sink
    queued_at: float

    @property
    def job(self) -> Job: ...

    @property
    def runner(self) -> Runner: ...

    @property
    def index(self) -> int: ...

    @property
    def count(self) -> int: ...


class Job:
    __slots__ = (
        *("__weakref__", "context", "error", "finished", "fn", "route", "running", "sink"),
        *("stopped", "was_noticed"),
    )

    admission: ClassVar[Admission] = Admission.BOUNDED

    fn: Callable[..., Any]
    context: Context
    route: Route
    sink: Sink
    running: int  # chunks
    stopped: bool
    finished: bool
    error: BaseException | None
    was_noticed: bool  # the function has been told that the job stopped

    def stop(self) -> None:
        """Start no further item. It takes no lock; `Scheduler.cancel` does the rest."""
        self.stopped = True

    def is_cancelled(self) -> bool:
        return self.stopped or self.sink.is_cancelled()

    def take_error(self) -> BaseException:
        """Hand the error over. Its traceback leads back here, so keeping it would make a cycle."""
        error, self.error = self.error, None
        assert error is not None
        return error

    def release(self) -> None:
        """Drop the caller's objects, which a traceback or a worker would keep alive with it."""
        self.fn = _released
        self.context = _NO_CONTEXT


def _released() -> None:
    raise AssertionError("a finished job ran again")


class Call(Job):
    """``fn(*args)``, once. It is its own only slot."""

    __slots__ = ("args", "queued_at", "result", "runner")

    index = 0
    count = 1
    entry = None
    queued_at: float

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        route: Route,
        sink: Sink,
        runner: Runner,
    ) -> None:
        self.fn = fn
        self.args = args
        self.route = route
        self.sink = sink
        self.runner = runner
        self.context = copy_context()
        self.result: Any = None
        self.error = None
        self.running = 0
        self.stopped = self.finished = self.was_noticed = False

    @property
    def job(self) -> Job:
        return self

    def release(self) -> None:
        super().release()
        self.args = ()
        self.result = None

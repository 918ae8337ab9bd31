"""What every job shares, what the scheduler asks of its surroundings, calls and streams."""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any, Protocol

from .permits import Permit
from .routes import Route

_NO_CONTEXT = Context()


class Sink(Protocol):
    """Where a job's outcome goes: a loop's outbox, or a future."""

    outlives_loop: bool  # whether the outcome is still wanted at exit
    runs_callbacks: bool  # If so, its worker delivers before `finish_chunk`, while it is busy.
    is_answered: bool  # whether that has happened

    def is_closed(self) -> bool:
        """Whether nothing can be delivered any more."""

    def expect(self) -> None:
        """A delivery follows within microseconds, so whoever is to be woken can start waking."""

    def deliver(self, receipt: Any) -> None:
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
    CONTINUED = enum.auto()  # likewise, and it has started, so it has no deadline


class Slot(Protocol):
    """One of the places in which a job can have a chunk running. Queues and permits hold slots."""

    route: Route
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
        *("__weakref__", "context", "error", "finished", "fn", "receipt", "route", "running"),
        *("sink", "stopped", "submitter"),
    )

    admission = Admission.BOUNDED
    has_own_thread = False
    mailbox: Any = None  # its actor's

    fn: Callable[..., Any]
    context: Context
    route: Route
    sink: Sink
    receipt: Any  # by which the sink finds the caller; the scheduler only hands it back
    running: int  # chunks; a finished call's is stale
    stopped: bool
    finished: bool
    error: BaseException | None
    submitter: weakref.ref[Job] | None  # the job whose function made this one, with `spill_after`

    def stop(self) -> None:
        """Start no further item. It takes no lock; `Scheduler.cancel` does the rest."""
        self.stopped = True

    def is_cancelled(self) -> bool:
        return self.stopped

    def is_owed_at_exit(self, is_closing: bool) -> bool:
        """Whether to wait for it as the program ends: before exit handlers, or as pools close."""
        return self.sink.outlives_loop and (is_closing or self.sink.runs_callbacks)

    def is_daemonic(self) -> bool:
        """Whether the program may end while it is running, as it would beside a daemon thread."""
        return False

    def delivery(self) -> Callable[[], None]:
        """The effect that delivers the job. Set `finished` before asking for it.

        A cancelled caller replaces `receipt` and then looks at `finished`. In this order, either it
        sees that the job has finished, or we read its new receipt.
        """
        return functools.partial(self.sink.deliver, self.receipt)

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
    """``fn(*args)``, once. It is its own only slot, and its receipt is a future."""

    __slots__ = ("args", "queued_at", "result", "runner")

    index = 0
    count = 1
    entry = None
    is_parallel = False
    queued_at: float

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        route: Route,
        sink: Sink,
        receipt: Any,
        runner: Runner,
    ) -> None:
        self.fn = fn
        self.args = args
        self.route = route
        self.sink = sink
        self.receipt = receipt
        self.runner = runner
        self.context = copy_context()
        self.result: Any = None
        self.error = None
        self.running = 0
        self.stopped = self.finished = False

    @property
    def job(self) -> Job:
        return self

    def is_cancelled(self) -> bool:
        # task.cancel() cancels the future at once, but stops the job only when the task next runs.
        # The task then replaces the future with a new one, to wait for the end. Were `stopped` read
        # first, both could happen between the two reads, and neither would show the cancellation.
        return self.receipt.cancelled() or self.stopped

    def release(self) -> None:
        super().release()
        self.args = ()
        self.result = None


class StreamJob(Call):
    """A call on a thread of its own, in many chunks. It is open until `close_stream`.

    If it is `BOUNDED`, `open_stream` asks for its first permit, and else its thread does.
    """

    has_own_thread = True
    is_open = has_started = False
    is_endless = True  # Nothing says that it will end, so closing waits for it only for a while.

    # An actor's job is one of these too, but `rules/actors.py` opens and closes it.
    copy: Any = None  # that it has, or last had
    first_copy: Any = None  # If set, it only makes this copy's object, as the actor opens.
    arrived_at = 0.0
    was_passed = 0  # how often its priority had been, when it got its copy

    def is_cancelled(self) -> bool:
        return self.stopped

    def pass_permit(self, permit: Permit) -> None:
        """From any thread, unlocked: it has been given ``permit``. The news may be out of date."""
        raise NotImplementedError

"""What a running function may ask of the worker that runs it."""

from __future__ import annotations

import abc
import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..._checks import require_sync
from ..._sched import Job
from ...topology import Cpu
from ...topology._cpu import l2_share
from .scratch import Workspace

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


class WorkerBase(abc.ABC):
    """Whatever runs users' functions on this thread: a worker thread, or a companion process."""

    def __init__(self) -> None:
        self.workspace = Workspace()
        self.is_setting_up = False  # whether it runs an initializer or a factory, or waits to

    @abc.abstractmethod
    def describe(self) -> Worker | None:
        """None between calls."""

    @abc.abstractmethod
    def lift_pin(self, *, fully: bool = False) -> contextlib.AbstractContextManager[None]:
        """To the runtime's CPUs or, ``fully``, to the process's."""

    @abc.abstractmethod
    def lifts_imports(self) -> bool:
        """Whether an import that began now would need the pin lifted."""

    @abc.abstractmethod
    def after_import(self) -> None: ...

    @abc.abstractmethod
    def before_fork(self) -> None: ...

    @abc.abstractmethod
    def after_fork_in_child(self) -> None: ...

    def off_the_clock(self) -> contextlib.AbstractContextManager[None]:
        """A block that does not count towards an isolated item's timeout."""
        return contextlib.nullcontext()

    def is_cancelled(self, job: Job | None) -> bool:
        return False

    def on_cancel(self, job: Job | None, callback: Callable[[], object]) -> None:  # noqa: B027
        """By default cancellation does not reach it, so the callback is never due."""


class _ThisThread(threading.local):
    worker: WorkerBase | None = None
    has_instances = False  # from `per_worker`


this_thread = _ThisThread()


def _before_fork() -> None:
    if this_thread.worker is not None:
        this_thread.worker.before_fork()


def _after_fork_in_child() -> None:
    base, this_thread.worker = this_thread.worker, None
    if base is not None:
        base.after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


class Worker:
    """The worker that runs the present call. Get it from `current_worker`, anew in each call."""

    __slots__ = ("_base", "_job", "count", "cpu", "cpus", "index", "pinned")

    index: int
    """Its number within the job, below `count`. No other running chunk of the job has it."""
    count: int
    """The most workers that this job can have at once."""
    cpu: Cpu
    """Its CPU. Unless it is pinned to one core, it may be running on another."""
    cpus: tuple[int, ...]
    """A CPU id for each core that this call was given."""
    pinned: bool
    """Whether it is held to the cores that the plan chose for it."""
    _base: WorkerBase
    _job: Job | None

    @classmethod
    def _at(
        cls,
        base: WorkerBase,
        job: Job | None,
        index: int,
        count: int,
        cpu: Cpu,
        cpus: tuple[int, ...],
        pinned: bool,
    ) -> Worker:
        worker = cls()
        worker._base, worker._job = base, job
        worker.index, worker.count, worker.cpu, worker.pinned = index, count, cpu, pinned
        worker.cpus = cpus
        return worker

    @property
    def native_threads(self) -> int:
        """How many cores this call was given, for a library that takes a number of threads."""
        return len(self.cpus)

    @property
    def cancelled(self) -> bool:
        """Whether the job was cancelled or has failed, so that this call's result is unwanted."""
        return self._base.is_cancelled(self._job)

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Have ``callback()`` called once if the job is cancelled or fails during this call.

        It runs on the cancelling thread, usually the loop's, so it must be quick. If the job has
        already stopped it runs at once; after this call has returned, never.
        """
        require_sync(callback, "callback")
        self._base.on_cancel(self._job, callback)

    def emit(self, item: object) -> None:
        """In a stream's function: give the reader an item, as ``yield`` would.

        It waits while the buffer is full. Once the reader has left it raises GeneratorExit, to
        unwind the function. Other threads may call it too, until the function returns.
        """
        emit = getattr(self._job, "emit_from_fn", None)
        if emit is None:
            raise RuntimeError(
                "emit() was called in a function that has no stream. Run it with "
                "`async with runtime.stream(fn) as items`, or return its items. A nested call must "
                "be given the stream's own emit, and an isolated one cannot emit."
            )
        emit(item)

    def scratch(
        self, shape: int | Sequence[int], dtype: DTypeLike, *, key: Hashable = None
    ) -> NDArray[Any]:
        """An uninitialised, 64-byte-aligned array, valid during this call.

        Arrays with the same ``key`` share memory; give different keys to those used together.
        """
        return self._base.workspace.array(shape, dtype, key, l2_share(self.cpu))

    def __repr__(self) -> str:
        return f"<Worker {self.index} of {self.count} on CPU {self.cpu.id}, pinned={self.pinned}>"


def current_worker() -> Worker:
    """Return the worker that is running the calling function.

    Outside a function that a runtime is running, raise RuntimeError.
    """
    base = this_thread.worker
    worker = base.describe() if base is not None else None
    if worker is None:
        raise outside_a_call("current_worker")
    return worker


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Let the calling worker use all the runtime's CPUs for a block.

    Threads and processes that start in the block are then not held to this call's cores. Outside a
    function that a runtime is running, raise RuntimeError.
    """
    base = this_thread.worker
    if base is None:
        raise outside_a_call("unpinned")
    with base.lift_pin():
        yield


def outside_a_call(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name}() was called on thread {threading.current_thread().name!r}, outside any function "
        "that a runtime is running. Call it inside the function given to run, parallel_map or "
        "stream, and pass what it gives to any thread that needs it."
    )

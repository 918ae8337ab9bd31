"""A joblib backend, through which scikit-learn's ``n_jobs`` runs on a runtime."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from time import perf_counter
from types import TracebackType
from typing import Any

from joblib import Parallel, ParallelBackendBase, register_parallel_backend
from joblib.parallel import FallbackToBackend, SequentialBackend

from .. import Overloaded, PowerMode, Runtime, RuntimeClosed, current_worker, default_runtime
from .._system import MAY_HAVE_DAEMONS

__all__ = ["register"]

_Batch = Callable[[], list[Any]]
_Report = Callable[[list[Any] | BaseException], object]

_CALL_SECONDS = 0.002  # Short batches share a call, as short items share a chunk.
_RETRY_SECONDS = 0.005
_STARVED_SECONDS = 0.1

_batch_runtime: contextvars.ContextVar[Runtime] = contextvars.ContextVar("aiocpu.joblib")


def register() -> None:
    """Register the backend "aiocpu". Registering again does no harm.

    ``joblib.parallel_config(backend="aiocpu")`` then also takes ``runtime``, which defaults to
    `default_runtime`, and ``mode``, which defaults to the one in force where `Parallel` is called.
    """
    register_parallel_backend("aiocpu", _Backend)


class _Backend(ParallelBackendBase):
    """Every `Parallel` of a ``parallel_config`` block shares this, so it holds only settings."""

    supports_retrieve_callback = supports_sharedmem = uses_threads = True

    def __init__(
        self,
        runtime: Runtime | None = None,
        mode: PowerMode | str | None = None,
        nesting_level: int | None = None,
    ) -> None:
        if runtime is not None and not isinstance(runtime, Runtime):
            raise TypeError(
                f"runtime={runtime!r} is not a Runtime. Pass a started aiocpu.Runtime, "
                "or omit it to use the default one."
            )
        super().__init__(nesting_level=nesting_level)
        self._runtime = runtime
        self._mode = None if mode is None else PowerMode(mode)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 leaves nothing to run on. Pass a count, or -1 for all.")
        if n_jobs is None or n_jobs > 0:
            return n_jobs or 1
        with self._in_mode() as runtime:
            return max(runtime.plan.threads + 1 + n_jobs, 1)

    def configure(self, n_jobs: int = 1, parallel: Parallel = None, **given: Any) -> int:
        if n_jobs == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        runtime, mode = given.get("runtime", self._runtime), given.get("mode", self._mode)
        raise FallbackToBackend(_AiocpuBackend(runtime, mode, self.nesting_level))

    @contextlib.contextmanager
    def _in_mode(self) -> Iterator[Runtime]:
        runtime = self._runtime or default_runtime()
        with contextlib.nullcontext() if self._mode is None else runtime.power(self._mode):
            yield runtime


class _AiocpuBackend(_Backend):
    """The backend of one `Parallel`, since joblib's hooks do not say which is calling."""

    def configure(self, n_jobs: int = 1, parallel: Parallel = None, **given: Any) -> int:
        self._n_jobs = n_jobs
        self._caller_can_work = parallel.timeout is None and not parallel.return_generator
        return self.effective_n_jobs(n_jobs)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Given 1, joblib would run the tasks itself, outside a mode that has only one core."""
        return max(super().effective_n_jobs(n_jobs), 2)

    def start_call(self) -> None:
        width = super().effective_n_jobs(self._n_jobs)
        with self._in_mode() as runtime:
            self._run = _Run(runtime, width, bool(self.nesting_level), self._mode is None)

    def submit(self, func: _Batch, callback: _Report) -> None:
        self._run.add(func, callback)

    @contextlib.contextmanager
    def retrieval_context(self) -> Iterator[None]:
        if self._run.may_hold_a_worker:
            if self._caller_can_work:
                self._run.work_if_needed()
            else:  # It has to watch the clock, or to yield results.
                _start_thread(0, self._run.work_if_needed)
        yield

    def retrieve_result_callback(self, out: list[Any] | BaseException) -> list[Any]:
        if isinstance(out, BaseException):
            raise out
        return out

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._run.stop()
        self._run.restore_tracebacks()

    def stop_call(self) -> None:
        self._run.stop()

    def get_nested_backend(self) -> tuple[_Backend, None]:
        return _Backend(self._run.runtime, None, self.nesting_level + 1), None


class _Run:
    """One call of a `Parallel`: its batches, of which ``width`` run at once.

    The runtime is asked for calls, each of which runs whichever batch is next. So other work gets
    in between batches, and a caller that holds a worker can run them itself rather than deadlock.
    joblib calls `add` under a lock that its reports take too, so none is made under ours.
    """

    def __init__(self, runtime: Runtime, width: int, is_nested: bool, inherits_mode: bool) -> None:
        self.runtime = runtime
        self.may_hold_a_worker = is_nested or _is_on_worker()
        self._width = width
        self._inherits_mode = inherits_mode
        self._caller_is_needed = inherits_mode and _batch_runtime.get(None) is runtime
        self._executor = runtime.executor()
        self._context = contextvars.copy_context()  # It carries the mode.
        self._context.run(_batch_runtime.set, runtime)
        self._changed = threading.Condition()
        self._batches: collections.deque[tuple[_Batch, _Report]] = collections.deque()
        self._running = 0
        self._calls: set[object] = set()  # asked for, and not begun
        self._has_begun = self._is_asking = self._is_stopped = False
        self._failures: list[tuple[BaseException, TracebackType | None]] = []

    def add(self, batch: _Batch, report: _Report) -> None:
        with self._changed:
            if not self._is_stopped:
                self._batches.append((batch, report))
                self._changed.notify()
        self._ask_for_calls()

    def stop(self) -> None:
        """Start no more batches. Those that are running cannot be interrupted."""
        with self._changed:
            self._is_stopped = True
            self._batches.clear()
            self._changed.notify()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def restore_tracebacks(self) -> None:
        """joblib drops them, expecting errors to come from another process."""
        while self._failures:
            error, traceback = self._failures.pop()
            error.__traceback__ = traceback

    def work_if_needed(self) -> None:
        """Wait until all batches are done, and join in if the runtime may have no other thread."""
        while True:
            with self._changed:
                while not (self._caller_is_needed and self._has_room()):
                    if self._is_stopped or not (self._batches or self._running):
                        return
                    if not self._changed.wait(_STARVED_SECONDS) and self._is_starved():
                        self._caller_is_needed = True
            self._context.copy().run(self._run_next)

    def _is_starved(self) -> bool:
        """A call that has been given a thread is only slow, as low ones are on a busy machine."""
        return not self._running and self.runtime.stats().pending >= len(self._calls)

    def _has_room(self, promised: int = 0) -> bool:
        return promised < min(len(self._batches), self._width - self._running)

    def _ask_for_calls(self, *, is_off_worker: bool = False) -> None:
        """One thread asks at a time, so that calls which end at once cause no recursion."""
        while True:
            call = object()
            with self._changed:
                if self._is_asking or not self._has_room(len(self._calls)):
                    return
                self._is_asking = True
                self._calls.add(call)
            try:
                future = self._context.copy().run(self._executor.submit, self._run_batches, call)
                future.add_done_callback(functools.partial(self._after_call, call))
            except Exception as error:
                self._is_asking = False
                self._refused(call, error)
                return
            self._is_asking = False

    def _run_batches(self, call: object) -> None:
        self._caller_is_needed &= self._inherits_mode  # Otherwise its thread is the last resort.
        ends = perf_counter() + _CALL_SECONDS
        while self._context.copy().run(self._run_next, call) and perf_counter() < ends:
            pass

    def _run_next(self, call: object = None) -> bool:
        with self._changed:
            self._calls.discard(call)
            if not self._has_room():
                return False
            batch, report = self._batches.popleft()
            self._running += 1
            self._has_begun = True
        try:
            try:
                results = batch()
            except BaseException as error:
                self._fail(report, error)
            else:
                report(results)  # This adds the next batch.
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify()
        return True

    def _after_call(self, call: object, future: Future[None]) -> None:
        if future.cancelled():
            return
        if (error := future.exception()) is None:
            self._ask_for_calls()
        else:
            self._refused(call, error)

    def _refused(self, call: object, error: BaseException) -> None:
        with self._changed:
            self._calls.discard(call)
            if not self._batches:
                return
            _, report = self._batches[0]
            will_ask_again = self._running or self._calls
        if type(error) is RuntimeError and _is_on_worker():
            # Without spill_after a runtime refuses its own workers, lest they wait for each other.
            self._caller_is_needed |= self._inherits_mode
            _start_thread(0, self._ask_for_calls)
        elif self.may_hold_a_worker and isinstance(error, Overloaded | RuntimeClosed):
            self._caller_is_needed = True  # Its own call was accepted, and so must finish.
        elif isinstance(error, Overloaded) and (self._has_begun or will_ask_again):
            if not will_ask_again:  # It is admitted once, so that load never wastes finished work.
                _start_thread(_RETRY_SECONDS, self._ask_for_calls)
        else:
            self._fail(report, error)

    def _fail(self, report: _Report, error: BaseException) -> None:
        self._failures.append((error, error.__traceback__))
        self.stop()
        report(error)


def _is_on_worker() -> bool:
    try:
        current_worker()
    except RuntimeError:
        return False
    return True


def _start_thread(delay: float, fn: Callable[[], None]) -> None:
    thread = threading.Timer(delay, fn)
    thread.name, thread.daemon = "aiocpu-joblib", MAY_HAVE_DAEMONS
    thread.start()

"""Run the tasks of Dask's workers on a runtime."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from distributed import Worker, WorkerPlugin
from distributed.threadpoolexecutor import thread_state

from .._system import MAY_HAVE_DAEMONS
from ..runtime import Runtime

__all__ = ["RuntimePlugin"]

_MAX_SECEDED = 32  # fewer than a runtime's relief threads


class RuntimePlugin(WorkerPlugin):
    """Make ``Runtime(**settings)`` the executor of each Dask worker.

    ``spill_after`` defaults to 0, so that a task which waits does not hold up the others.
    """

    name = "aiocpu"

    def __init__(self, **settings: Any) -> None:
        self._settings: dict[str, Any] = {"spill_after": 0, **settings}
        Runtime(**self._settings)  # It starts nothing, and refuses bad settings on the client.

    # Workers in one process may share this object, so their state is kept in their executors.

    async def setup(self, worker: Worker) -> None:
        """Called by Dask: start a runtime, and make it the worker's default executor."""
        runtime = await Runtime(**self._settings).start()
        max_seceded = 1 if self._settings["spill_after"] in (None, math.inf) else _MAX_SECEDED
        previous = worker.executors["default"]
        is_ours = isinstance(previous, _ThreadPoolExecutor)  # from a plugin of another name
        worker.executors["default"] = _ThreadPoolExecutor(
            self, runtime, max_seceded, previous.replaced if is_ours else previous
        )
        if is_ours:
            await previous.retire()

    async def teardown(self, worker: Worker) -> None:
        """Called by Dask: restore the worker's own executor, and close the runtime."""
        executor = worker.executors["default"]
        if isinstance(executor, _ThreadPoolExecutor) and executor.plugin is self:
            worker.executors["default"] = executor.replaced
            await executor.retire()


class _ThreadPoolExecutor(Executor):
    """Dask gives tasks their worker, client and metrics only if the class has this in its name.

    Any number of tasks may secede and wait for others, while a runtime's threads are bounded. So
    once ``max_seceded`` of them hold its threads, further tasks get plain ones.
    """

    def __init__(
        self, plugin: RuntimePlugin, runtime: Runtime, max_seceded: int, replaced: Executor
    ) -> None:
        self.plugin = plugin
        self.replaced = replaced
        self._runtime = runtime
        self._executor = runtime.executor()
        self._max_seceded = max_seceded
        self._loop = asyncio.get_running_loop()
        self._unstarted: dict[Future[Any], Callable[[], Any]] = {}  # Whoever pops one answers it.
        self._on_runtime: set[Future[Any]] = set()
        self._seceded: set[Future[Any]] = set()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._unstarted[future] = functools.partial(fn, *args, **kwargs)
        if len(self._seceded) >= self._max_seceded:
            self._move_off_runtime()
            return future
        try:
            call = self._executor.submit(self._run_on_runtime, future)
        except BaseException:
            self._unstarted.pop(future, None)
            raise
        call.add_done_callback(functools.partial(self._fail_if_refused, future))
        return future

    async def retire(self) -> None:
        """Close the runtime, without waiting for tasks: they may be waiting for the caller."""
        self._move_off_runtime()
        if self._on_runtime:
            _start_thread(asyncio.run, self._runtime.aclose())
        else:
            await self._runtime.aclose()

    def _move_off_runtime(self) -> None:
        for future in self._unstarted.copy():
            if call := self._unstarted.pop(future, None):
                _start_thread(_answer, future, call, lambda: None)

    def _run_on_runtime(self, future: Future[Any]) -> None:
        self._on_runtime.add(future)  # before the pop, so that `retire` sees one or the other
        if call := self._unstarted.pop(future, None):
            _answer(future, call, functools.partial(self._note_seceded, future))
        self._on_runtime.discard(future)
        self._seceded.discard(future)

    def _note_seceded(self, future: Future[Any]) -> None:
        self._seceded.add(future)
        if len(self._seceded) >= self._max_seceded:
            # Threads started on the loop do not inherit this call's mask and priority.
            self._loop.call_soon_threadsafe(self._move_off_runtime)

    def _fail_if_refused(self, future: Future[Any], call: Future[None]) -> None:
        if self._unstarted.pop(future, None) and future.set_running_or_notify_cancel():
            future.set_exception(call.exception())


class _Seat:
    """What Dask's `secede` and `rejoin` use of the pool that runs the calling task."""

    def __init__(self, on_secede: Callable[[], None]) -> None:
        self._threads = {threading.current_thread()}
        self._adjust_thread_count = on_secede
        self._rejoin_lock = contextlib.nullcontext()
        self._rejoin_list: list[tuple[threading.Thread, threading.Event]] = []

    def submit(self, wake_the_pool: object) -> None:
        thread, rejoined = self._rejoin_list.pop()
        self._threads.add(thread)
        rejoined.set()


def _answer(future: Future[Any], call: Callable[[], Any], on_secede: Callable[[], None]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    thread_state.executor = _Seat(on_secede)
    try:
        result = call()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
    finally:
        del thread_state.executor


def _start_thread(fn: Callable[..., object], *args: object) -> None:
    threading.Thread(target=fn, args=args, name="aiocpu-dask", daemon=MAY_HAVE_DAEMONS).start()

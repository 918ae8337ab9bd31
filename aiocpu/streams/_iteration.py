"""`Blocking.iterate`: read a pipeline, a stream or completions from code that cannot await.

The block is entered on an event loop with a thread of its own, so its work goes on while the caller
is busy with an item. Items cross over only when the caller has run out, and then all that are ready
cross together. So a slow caller holds the work back as an async reader does.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

from .._checks import brief
from .._reporting import log
from .._session.session import Session
from .._system import ctrl_c
from .._system.locking import SIGNAL_SECONDS
from .._system.masks import widen_this_thread
from .._workers.control import start_thread
from ._completions import Completions
from ._pipelines.pipeline import Pipeline
from ._stream import Stream

T = TypeVar("T")


class Iteration(Generic[T]):
    """It is both the ``with`` block and the iterator that the block gives."""

    def __init__(self, block: Any, session: Session) -> None:
        if not isinstance(block, Pipeline | Stream | Completions):
            raise TypeError(
                f"blocking.iterate() got {brief(block)}. Pass the result of runtime.pipeline(), "
                "runtime.stream() or runtime.as_completed(), without entering it."
            )
        self._block: Any = block
        self._session = session
        self._ready: deque[T] = deque()
        self._errors: list[BaseException] = []  # the one that follows the items, until it is raised
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_wanted = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._thread: threading.Thread | None = None
        self._has_entered = self._has_ended = self._is_left = self._is_left_by_error = False

    # On the caller's thread

    def __enter__(self) -> Iterator[T]:
        if self._task is not None:
            raise RuntimeError("this has been entered before. Call blocking.iterate() again.")
        self._session.wake()
        pool = self._session.pool()
        if (worker := pool.own_worker()) is not None and not pool.spills:
            raise RuntimeError(
                f"{worker.name} is one of this runtime's own workers, and iterating there could "
                "deadlock. Use blocking.parallel_map, or a runtime with spill_after."
            )
        self._scheduler = pool.scheduler
        self._caller = threading.get_ident()
        loop = self._loop = asyncio.new_event_loop()
        self._task = loop.create_task(self._hold(), context=contextvars.copy_context())
        try:
            self._thread = start_thread(self._run_loop, "aiocpu-iterate")
            while not (self._has_entered or self._has_ended):
                self._sleep()
            if not self._has_entered:
                raise self._errors.pop()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After a second Ctrl-C, the work goes on stopping in the background."""
        assert self._task is not None
        ctrl_c.note(error)
        self._is_left, self._is_left_by_error = True, error is not None
        self._call_on_loop(self._interrupt)
        # A generator that holds the block may be collected anywhere: on a thread that leaving waits
        # for, inside the scheduler, or at the program's very end, when no other thread runs.
        is_collected = kind is GeneratorExit and threading.get_ident() != self._caller
        is_collected |= self._scheduler.is_held_here()
        if self._thread is not None and not (is_collected or sys.is_finalizing()):
            while self._thread.is_alive() and not self._loop.is_closed():
                self._sleep()
            self._thread.join()
        self._ready.clear()
        while self._errors:
            log("a blocking iteration was left before it met this error", error=self._errors.pop())

    def __iter__(self) -> Self:
        if self._task is None:
            raise TypeError(
                "this is iterated inside its block, so that leaving can stop its work: "
                "`with runtime.blocking.iterate(pipeline) as items: for item in items: ...`"
            )
        return self

    def __next__(self) -> T:
        while not self._is_left:
            has_ended = self._has_ended  # Read first: the last items come before the end.
            try:
                return self._ready.popleft()
            except IndexError:
                pass
            if has_ended:
                raise self._errors.pop() if self._errors else StopIteration
            iter(self)
            self._call_on_loop(self._is_wanted.set)
            self._sleep()
        raise RuntimeError("this block has been left. Read its results inside `with`.")

    def _call_on_loop(self, callback: Callable[[], object]) -> None:
        if self._thread is None or self._thread.is_alive():
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(callback)
        elif not (self._has_ended or self._is_left):
            raise RuntimeError("this iteration belongs to the parent of this forked process.")

    def _sleep(self) -> None:
        try:
            self._bell.get(timeout=SIGNAL_SECONDS)
        except queue.Empty:  # A signal handler may be waiting here, in code that owes a wake-up.
            if not self._scheduler.ensure_progress():
                raise RuntimeError(
                    "blocking.iterate was used by a signal handler or finalizer that interrupted "
                    "the scheduler, so no item could come. Use it from ordinary code."
                ) from None

    # On the loop's thread

    def _run_loop(self) -> None:
        assert self._task is not None
        widen_this_thread()
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(asyncio.wait([self._task]))
        except BaseException as error:  # A task of the program's own has raised SystemExit, say.
            self._end(error)
        finally:
            self._bell.put(None)

    def _interrupt(self) -> None:
        if self._task is not None and not self._has_ended:
            self._task.cancel()

    async def _hold(self) -> None:
        try:
            async with self._block as reader:
                self._has_entered = True
                await self._pass_items(reader)
        except BaseException as error:
            self._end(error)

    async def _pass_items(self, reader: Any) -> None:
        try:
            while True:
                self._bell.put(None)
                await self._is_wanted.wait()
                if not self._ready:
                    self._ready += await reader.take_all()
                self._is_wanted.clear()
        except BaseException as error:
            self._end(error)
            if self._is_left_by_error:
                raise

    def _end(self, error: BaseException) -> None:
        is_ours = self._is_left and isinstance(error, asyncio.CancelledError)
        if not (self._has_ended or is_ours or isinstance(error, StopAsyncIteration)):
            self._errors.append(error)
        self._has_ended = True
        self._bell.put(None)

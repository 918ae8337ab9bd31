"""A kernel in flight, whose chunks the caller can await one by one."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import AsyncIterator, Generator
from typing import Any, Generic, TypeVar

from .._checks import MAX_LISTED
from .._error_copies import copy_error
from .._exports import export
from .._loop.scopes import raise_if_cancelled
from .._loop.waiting import Wakeup, cancel_and_wait, is_orphan, wait_shielded
from .._reporting import log_unheard
from .._session.options import Power
from .._session.session import Session
from ..window import Window, _Grid
from .kernels import Kernel
from .maps import MapJob

R = TypeVar("R")


@export
class Chunk(Generic[R]):
    """One piece of a scheduled kernel. Awaiting it gives the kernel's result for `window`.

    Cancelling that wait leaves the job running.
    """

    __slots__ = ("_index", "_job")

    def __init__(self, job: KernelJob[R], index: int) -> None:
        self._job = job
        self._index = index

    @property
    def window(self) -> Window:
        """The piece of the job's window that this chunk covers."""
        return self._job._grid.piece(self._index)

    def done(self) -> bool:
        """Whether `result` has an answer: a value, or the error that stopped the job."""
        return bool(self._job._done[self._index]) or self._job._ended

    def result(self) -> R:
        """Return the kernel's result, or raise what stopped the job before it had one.

        Until the chunk is `done`, raise ``asyncio.InvalidStateError``.
        """
        if self._job._done[self._index]:
            return self._job._results[self._index]
        if not self._job._ended:
            raise asyncio.InvalidStateError(f"{self!r} has not finished. Await it first.")
        raise self._job._reason()

    def __await__(self) -> Generator[Any, None, R]:
        """Wait until the chunk is `done`, and give its `result`."""
        while not self.done():
            yield from self._job._wakeup_for(self._index).wait()
        return self.result()

    def __repr__(self) -> str:
        return f"<Chunk {self._index}: {self.window}>"


@export
class KernelJob(Generic[R]):
    """A kernel in flight, from `Runtime.schedule`. It starts when its block is entered."""

    _job: MapJob
    _grid: _Grid
    _results: list[R]

    def __init__(self, kernel: Kernel, session: Session, power: Power, abandon: bool) -> None:
        self._kernel: Kernel | None = kernel
        self._session, self._power = session, power
        self._abandon = abandon
        self._started = self._ended = self._error_seen = False
        self._error: BaseException | None = None
        self._finish_order: list[range] = []
        self._chunks: dict[int, Chunk[R]] = {}
        self._chunk_wakeups: dict[int, Wakeup] = {}

    async def __aenter__(self) -> KernelJob[R]:
        """Start the job, once. Leaving the block cancels the chunks that have not started."""
        kernel, self._kernel = self._kernel, None
        if kernel is None:
            raise RuntimeError("this job has already run. Call runtime.schedule() again.")
        if self._session.needs_start:
            await self._session.start(for_a_call=True)
        route, outbox = self._session.locate(self._power, is_static=kernel.is_static)
        self._outbox = outbox
        await raise_if_cancelled()
        self._changed = Wakeup(outbox.loop)
        self._grid = kernel.grid(route)
        self._job = kernel.chunked_job(self._grid, route, outbox, self._on_arrival)
        self._results = self._job.results
        self._done = bytearray(len(self._grid))
        try:
            outbox.scheduler.submit(self._job)
        except BaseException:
            await cancel_and_wait(self._job, self._outbox, self._abandon)
            raise
        self._started = True
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            await self._cancel_and_wait()
        except asyncio.CancelledError as cancelled:
            error = cancelled
            raise
        finally:
            unseen = None if self._error_seen else self._error
            if unseen is not None and error is not None:
                log_unheard(self._job.fn, unseen)
            if self._job.finished:
                self._job.release()
        if unseen is not None and error is None:
            raise self._reason()

    async def _cancel_and_wait(self) -> None:
        self._outbox.scheduler.cancel(self._job)
        if is_orphan(self._changed.loop):
            self._error = self._error or self._job.error
        elif self._abandon:
            self._end()
        else:
            await wait_shielded(lambda: self._ended, self._changed.wait)

    def _on_arrival(self, job: MapJob, is_last: bool) -> None:
        news = job.news
        while news and not self._ended:
            span, results = news[0]
            job.store(span, results)  # A chunk that was split has yet to store them.
            self._done[span.start : span.stop : span.step] = b"\1" * len(span)
            if self._chunk_wakeups:
                for index in span:
                    if wakeup := self._chunk_wakeups.get(index):
                        wakeup.wake()
            if self._finish_order[-1:] != [span]:  # This arrival may be a repeat.
                self._finish_order.append(span)
            news.popleft()
        if is_last:
            self._end()
        self._changed.wake()

    def _end(self) -> None:
        self._error, self._job.error = self._error or self._job.error, None
        self._ended = True
        for wakeup in (self._changed, *self._chunk_wakeups.values()):
            wakeup.wake()
        self._chunk_wakeups.clear()

    def _reason(self) -> BaseException:
        self._error_seen = True
        if self._error is not None:  # Each chunk may be awaited by another task.
            return copy_error(self._error)
        return RuntimeError(
            "the job was cancelled before this work finished. "
            "Await what you need before leaving the `async with` block."
        )

    def _require_started(self) -> None:
        if not self._started:
            raise RuntimeError(
                "this job is not started. Use `async with runtime.schedule(...) as job:`, "
                "or runtime.parallel_for if you only want the results."
            )

    def _wakeup_for(self, index: int) -> Wakeup:
        return self._chunk_wakeups.setdefault(index, Wakeup(self._changed.loop))

    @functools.cached_property
    def chunks(self) -> tuple[Chunk[R], ...]:
        """Every chunk, in window order. They are made on first use, and hold no futures."""
        self._require_started()
        self._grid.require_at_most(MAX_LISTED)
        return tuple([self._chunks.get(i) or Chunk(self, i) for i in range(len(self._grid))])

    def _chunk(self, index: int) -> Chunk[R]:
        if "chunks" in vars(self):
            return self.chunks[index]
        return self._chunks.setdefault(index, Chunk(self, index))

    def __aiter__(self) -> AsyncIterator[Chunk[R]]:
        """The chunks as they finish; then the job's error, if it has one."""
        self._require_started()
        return _AsFinished(self)

    def __await__(self) -> Generator[Any, None, list[R]]:
        """All results, in window order. Cancelling this wait stops the job."""
        self._require_started()
        return self._all().__await__()

    async def _all(self) -> list[R]:
        try:
            while not self._ended:
                await self._changed.wait()
        except asyncio.CancelledError:
            await self._cancel_and_wait()
            raise
        self._require_complete()
        return list(self._results)

    def _require_complete(self) -> None:
        if self._error is not None or 0 in self._done:
            raise self._reason()


class _AsFinished(Generic[R]):
    """Not a generator, so that breaking out of it leaves nothing to finalise."""

    def __init__(self, job: KernelJob[R]) -> None:
        self._job = job
        self._spans_taken = 0
        self._indexes = iter(range(0))

    def __aiter__(self) -> _AsFinished[R]:
        return self

    async def __anext__(self) -> Chunk[R]:
        job = self._job
        while (index := next(self._indexes, None)) is None:
            if self._spans_taken < len(job._finish_order):
                self._indexes = iter(job._finish_order[self._spans_taken])
                self._spans_taken += 1
            elif job._ended:
                job._require_complete()
                raise StopAsyncIteration
            else:
                await job._changed.wait()
        return job._chunk(index)

"""An executor's ``map`` with a ``chunksize``.

A request to a companion costs more than a short chunk does. So the executor gets one call for each
chunk, but a call takes as many of the waiting chunks as will last some milliseconds, and the calls
that then find none return at once. Being ordinary calls, they are cancelled and waited for as any.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextvars import copy_context
from typing import Any, NamedTuple

from ..._checks import name_of
from ..._clock import perf_counter
from ..._sched import Call
from ..._workers.functions.runners import CallRunner
from ..._workers.threads.local import LocalWorker
from ..pickles.pickling import Parts
from ..pickles.remote_errors import pack_error, unpack_error
from ..protocol.request import Style
from ..terms import Isolation
from .exchange import Exchange, MustGoAlone, Undelivered
from .shipment import Shipment

_CALL_SECONDS = 0.008
_GROWTH = 4  # from one call's count of chunks to the next's, at most


class _Failed(NamedTuple):
    results: list[Any]  # of the chunk's items before the one that raised
    error: Parts | BaseException


class _EachOf:
    """In a companion. It is given a chunk's column of each iterable."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__wrapped__, self.__name__ = fn, name_of(fn)

    def __call__(self, *columns: Iterable[Any]) -> list[Any] | _Failed:
        fn, results = self.__wrapped__, []
        try:
            for arguments in zip(*columns, strict=True):
                results.append(copy_context().run(fn, *arguments))
        except BaseException as error:
            return _Failed(results, pack_error(error))
        return results


class ChunkedMap(CallRunner):
    """It is the runner of those calls, and stands in their function's place too."""

    is_isolated = True

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__name__ = name_of(fn)
        self._shipment = Shipment(_EachOf(fn), is_reused=True)
        self._shipment.aftermath.has_results = True  # A process pool's functions expect copies.
        self._waiting: deque[Any] = deque()
        self._lock = threading.Lock()
        self._taken, self._at_once = 0, 1

    def map(
        self, map_each: Callable[..., Any], iterables: tuple[Iterable[Any], ...], size: int
    ) -> Iterator[Any]:
        """``map_each`` is `Executor.map`."""

        def one_for_each_chunk() -> Iterator[None]:
            rows = iter(iterables[0]) if len(iterables) == 1 else zip(*iterables, strict=False)
            while chunk := list(itertools.islice(rows, size)):
                is_column = len(iterables) == 1
                self._waiting.append((chunk,) if is_column else tuple(zip(*chunk, strict=True)))
                yield None

        return _in_order(map_each(self, one_for_each_chunk()))

    def run(self, call: Call, worker: LocalWorker) -> int:
        """The call's result is the number of its first chunk, and each one's outcome."""
        with self._lock:
            share = len(self._waiting) // (2 * call.route.at_once) + 1
            count = min(self._at_once, share, len(self._waiting))
            chunks = [self._waiting.popleft() for _ in range(count)]
            first, self._taken = self._taken, self._taken + count
        out: list[Any] = []
        call.result = first, out
        if chunks:
            began = perf_counter()
            self._send(call, worker, chunks, out)
            fit = int(count * _CALL_SECONDS / max(perf_counter() - began, 1e-6))
            self._at_once = max(1, min(fit, _GROWTH * count))
        return len(out)

    def _send(self, call: Call, worker: LocalWorker, chunks: list[Any], out: list[Any]) -> None:
        def fail(error: BaseException) -> bool:
            out.append(_Failed([], error))
            return True

        most = len(chunks)
        while len(out) < len(chunks) and not call.stopped:
            exchange = Exchange(worker, call, self._shipment, Isolation(), out, fail, str)
            try:
                exchange.run(chunks[len(out) : len(out) + most], Style.ARGUMENTS)
            except (Undelivered, MustGoAlone) as refusal:
                if most == 1 and isinstance(refusal, Undelivered):
                    fail(refusal.error)
                most = 1


def _in_order(calls: Generator[tuple[int, list[Any]], None, None]) -> Iterator[Any]:
    early: dict[int, Any] = {}
    due = 0
    with contextlib.closing(calls):  # which cancels those that have not begun
        for first, outcomes in calls:
            early.update(enumerate(outcomes, first))
            while due in early:
                outcome, due = early.pop(due), due + 1
                if type(outcome) is _Failed:
                    yield from outcome.results
                    error = outcome.error
                    raise error if isinstance(error, BaseException) else unpack_error(error)
                yield from outcome

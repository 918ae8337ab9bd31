"""In a companion: run a request's items, and put each outcome out of harm's way before the next."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from pickle import dumps
from time import monotonic_ns
from typing import Any

from .board import BEGUN, CLOCK, COUNT, JOURNAL_BYTES, MAX_RESULTS, STOP, Board
from .pickling import Parts, ResultPacker
from .remote_errors import pack_error
from .wire import Channel, Kind

_SCALARS = frozenset({int, float, str, bytes, bool, type(None)})


class Journal:
    def __init__(self, board: Board, channel: Channel, *, is_timed: bool) -> None:
        self._words, self._ends, self._journal = board.words, board.ends, board.journal
        self._channel, self._is_timed = channel, is_timed
        self._packer = ResultPacker()
        self._count = self._end = 0

    def call_each(self, fn: Callable[..., Any], items: list[Any], *, star: bool) -> None:
        words, is_timed, record = self._words, self._is_timed, self._record
        for number, item in enumerate(items, 1):
            if words[STOP]:
                return
            words[BEGUN] = number
            if is_timed:
                words[CLOCK] = monotonic_ns()
            try:
                result = Context().run(fn, *item) if star else Context().run(fn, item)
            except BaseException as error:
                self._send(Kind.RAISED, pack_error(error))
            else:
                record(result)
                del result  # Its finalizer must not run on the next item's account.
            if is_timed:  # Clear, then look at STOP. The parent sets that, and then looks at this.
                words[CLOCK] = 0

    def call_batch(self, fn: Callable[..., Any], items: list[Any]) -> None:
        """If ``fn`` raises, that is the only outcome."""
        words = self._words
        if words[STOP]:
            return
        words[BEGUN] = len(items)
        words[CLOCK] = monotonic_ns() if self._is_timed else 0
        try:
            results, errors = Context().run(fn, items)
        except BaseException as error:
            self._send(Kind.RAISED, pack_error(error))
            return
        for at, result in enumerate(results):
            if at in errors:
                self._send(Kind.RAISED, pack_error(errors[at]))
            else:
                self._record(result)
        words[CLOCK] = 0

    def _record(self, result: object) -> None:
        data: Any
        try:
            if type(result) in _SCALARS:
                data, beside = dumps(result, 5), None
            else:
                data, *beside = self._packer.pack(result)
        except BaseException as error:
            self._send(Kind.UNPICKLABLE, pack_error(error))
            return
        start, count = self._end, self._count + 1
        end = start + len(data)
        if beside or end > JOURNAL_BYTES or count > MAX_RESULTS:
            self._send(Kind.RESULT, [data, *(beside or ())])
            return
        self._journal[start:end] = data
        self._ends[count] = self._end = end
        self._words[COUNT] = self._count = count  # Last: now the result survives this process.

    def _send(self, kind: Kind, parts: Parts) -> None:
        """The parent reads the journal first, and empties it."""
        self._words[CLOCK] = 0
        self._channel.send((kind, parts))
        self._channel.receive()
        self._count = self._end = 0

"""In a companion: run a request's items, and put each outcome out of harm's way before the next."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from marshal import dumps
from typing import Any

from ..._clock import perf_counter_ns
from ..pickles.pickling import Parts, ResultPacker
from ..pickles.remote_errors import pack_error
from ..protocol.board import (
    BEGUN,
    CLOCK,
    JOURNAL_BYTES,
    MARK,
    MARSHAL_VERSION,
    ONE_RESULT,
    STOP,
    Board,
)
from ..protocol.wire import Kind
from .speaker import Speaker

_NUMBERS = (int, float, type(None), bool)
_TEXTS = (str, bytes)
_is_plain = frozenset({*_NUMBERS, *_TEXTS}).issuperset
_MAX_PLAIN_FIELDS = 8
_MAX_PLAIN_TEXT = 16 * 1024


class Journal:
    """Of one request."""

    def __init__(
        self, board: Board, speaker: Speaker, new_context: Callable[[], Context], *, is_timed: bool
    ) -> None:
        self._words, self._journal = board.words, board.journal
        self._speaker, self._is_timed = speaker, is_timed
        self._new_context = new_context
        self.has_results = False  # whether an item has returned anything but None
        self._pack = ResultPacker().pack

    def call_each(self, fn: Callable[..., Any], items: list[Any], *, star: bool) -> None:
        """Call ``fn`` on each item, until STOP is set."""
        words, journal, is_timed = self._words, self._journal, self._is_timed
        new_context, mark, start = self._new_context, 0, 0
        for number, item in enumerate(items, 1):
            if words[STOP]:
                return
            words[BEGUN] = number
            if is_timed:
                words[CLOCK] = perf_counter_ns()
            try:
                result = new_context().run(fn, *item) if star else new_context().run(fn, item)
            except BaseException as error:
                self._send(Kind.RAISED, pack_error(error))
                mark = start = 0
            else:
                if result is not None:
                    self.has_results = True
                if type(result) in _NUMBERS and (
                    (end := start + len(data := dumps(result, MARSHAL_VERSION))) <= JOURNAL_BYTES
                ):  # This is `_record`, unrolled.
                    journal[start:end] = data
                    words[MARK] = mark = mark + ONE_RESULT + end - start
                    start = end
                else:
                    mark = self._record(result)
                    start = mark % ONE_RESULT
                    del result  # Its finalizer must not run on the next item's account.
            if is_timed:  # Clear, then look at STOP. The parent sets that, and then looks at this.
                words[CLOCK] = 0

    def call_batch(self, fn: Callable[..., Any], items: list[Any]) -> None:
        """If ``fn`` raises, that is the only outcome."""
        words = self._words
        if words[STOP]:
            return
        words[BEGUN] = len(items)
        self.start_clock()
        try:
            results, errors = self._new_context().run(fn, items)
        except BaseException as error:
            self._send(Kind.RAISED, pack_error(error))
            return
        self.has_results = any(result is not None for result in results)
        for at, result in enumerate(results):
            if at in errors:
                self._send(Kind.RAISED, pack_error(errors[at]))
            else:
                self._record(result)

    def _record(self, result: Any) -> int:
        """Return the new MARK."""
        kind = type(result)
        parts: Any = None
        try:
            if kind is tuple:
                is_plain = len(result) <= _MAX_PLAIN_FIELDS and _is_plain(map(type, result))
            else:
                is_plain = kind in _NUMBERS or (kind in _TEXTS and len(result) < _MAX_PLAIN_TEXT)
            if not is_plain:
                parts = self._pack(result)
            fits = parts is None or (len(parts) == 1 and len(parts[0]) < JOURNAL_BYTES)
            data = dumps(parts or result, MARSHAL_VERSION) if fits else b""
        except BaseException as error:
            self._send(Kind.UNPICKLABLE, pack_error(error))
            return 0
        mark = self._words[MARK]
        start = mark % ONE_RESULT
        if not fits or (end := start + len(data)) > JOURNAL_BYTES:
            self._send(Kind.RESULT, parts or self._pack(result))
            return 0
        self._journal[start:end] = data
        mark = self._words[MARK] = mark + ONE_RESULT + end - start  # Now it survives this process.
        return mark

    def _send(self, kind: Kind, parts: Parts) -> None:
        """The parent reads the journal first, and clears MARK before it answers."""
        self._words[CLOCK] = 0
        self._speaker.send_outcome(kind, parts)
        self.start_clock()  # Finalizers follow, and may hang.

    def start_clock(self) -> None:
        """The timeout, if there is one, counts from now."""
        self._words[CLOCK] = perf_counter_ns() if self._is_timed else 0

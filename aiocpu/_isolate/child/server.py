"""The program of a companion process: answer each request, until the link closes."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import itertools
import os
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._system import children, lower_priority
from ..._workers.functions.current import this_thread
from .. import kept
from ..kept import KEPT
from ..pickles import lasting
from ..pickles.draws import Clones, Imports
from ..pickles.pickling import Parts, size_of, unpack, unpack_result
from ..pickles.remote_errors import pack_error
from ..pickles.script_objects import OF_MAIN, find_in_main
from ..protocol.aftermath import Report
from ..protocol.board import (
    AT_FUNCTION,
    AT_ITEMS,
    AT_THREADS,
    BEGUN,
    CLOCK,
    IS_FORGETTING,
    NOT_RECEIVED,
    STAGE,
    Board,
)
from ..protocol.log_records import forward_records
from ..protocol.request import Request, Style
from ..protocol.surroundings import Follower
from ..protocol.wire import Kind, Wire
from .fingerprints import Watched, can_change, is_a_copy
from .journal import Journal
from .main_thread import MainThread
from .speaker import Speaker

# A script's functions and classes are in cycles with their globals, which only a collection frees.
# One can take 0.1 s, so it waits for a pause, unless so much has been dropped that it cannot.
_WORTH_COLLECTING_BYTES = 1 << 20
_URGENT_BYTES = 32 << 20
_PAUSE_SECONDS = 0.1


class _Function(NamedTuple):
    fn: Callable[..., Any]
    clones: Clones
    watched: Watched | None
    size: int
    of_main: dict[str, Any]


class _Server:
    def __init__(self, link: children.Link, board: Board, *, is_low: bool) -> None:
        self._link, self._wire, self._board = link, Wire(link, is_parent=False), board
        self._thread = this_thread.worker = MainThread(board, is_low=is_low)
        self._speaker = Speaker(self._wire)
        self._follower = Follower()
        forward_records(self._speaker.send_record, lambda: self._follower.levels)
        self._imports = Imports()
        self._factorys_clones: Clones | None = None  # An actor's object may keep these.
        self._dropped_bytes = 0
        self._ignore_signals = children.leave_signals_to_the_parent()
        link.on_silence = self._collect

    def serve(self) -> None:
        link, wire, folder = self._link, self._wire, self._follower.folder
        folder.vacate()
        while True:
            if self._dropped_bytes >= _WORTH_COLLECTING_BYTES:
                link.set_patience(_PAUSE_SECONDS)
            kind, parts = wire.receive()
            link.set_patience(0)
            if kind == Kind.FORGET:
                self._board.words[IS_FORGETTING] = 0
                self.forget(unpack_result(parts))
                continue
            request = Request(*unpack_result(parts))
            answer = self._answer(request)
            if request.is_broadcast:
                folder.stay()
            folder.vacate()
            for output in (sys.stdout, sys.stderr):
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    output.flush()
            self._speaker.set_listening(False)
            wire.send(answer)
            self._ignore_signals()  # again, if the function has saved and restored a handler

    def finish(self) -> None:
        with contextlib.suppress(OSError):
            self._follower.folder.come_back()  # for finalizers and exit handlers
        self.forget(list(KEPT))

    def forget(self, tokens: list[int]) -> None:
        for token in tokens:
            thing = KEPT.pop(token, None)
            if type(thing) is threading.local:  # Left to a collection, a file would not be flushed.
                vars(thing).clear()
            self._dropped_bytes += (
                thing.size if type(thing) is _Function else _WORTH_COLLECTING_BYTES
            )

    def _collect(self) -> None:
        self._link.set_patience(0)
        self._dropped_bytes = 0
        gc.collect()

    def _answer(self, request: Request) -> tuple[Kind, Parts]:
        words = self._board.words
        words[STAGE] = AT_FUNCTION
        self.forget(request.forgotten)
        if request.has_function and self._dropped_bytes >= _URGENT_BYTES:
            self._collect()
        function_parts = self._wire.receive()[1] if request.has_function else []
        item_parts = self._wire.receive()[1]
        self._speaker.set_listening(True)
        try:
            self._thread.prepare(request)
            self._follower.follow(request.changes)
            function = (
                self._load(request, function_parts) if function_parts else KEPT[request.token]
            )
        except BaseException as error:
            return Kind.BAD_FUNCTION, pack_error(error)
        function_parts.clear()
        words[STAGE] = AT_ITEMS
        journal = Journal(
            self._board, self._speaker, self._follower.new_context, is_timed=request.is_timed
        )
        journal.start_clock()
        try:
            OF_MAIN.update(function.of_main)  # Another job may have brought other copies.
            items, generators, _ = unpack(item_parts, self._thread.off_the_clock)
            words[CLOCK] = 0
            self._imports.look()
            self._follower.after_loading()
            lent, watched = Clones(generators), _watch_items(request, items)
        except BaseException as error:
            return Kind.BAD_ITEMS, pack_error(error)
        finally:
            words[CLOCK] = 0
        item_parts.clear()
        # Before it is replaced, the parent must know for sure whether it holds a stage's state.
        is_last = request.items_left is not None and len(items) >= request.items_left
        if request.style == Style.BATCH:
            journal.call_batch(function.fn, items)
        else:
            allowed = items[: request.items_left] if is_last else items
            journal.call_each(function.fn, allowed, star=request.style == Style.ARGUMENTS)
        words[CLOCK] = 0
        must_look = is_last or not items
        report = self._report(request, function, lent, watched, journal.has_results, must_look)
        if words[BEGUN]:
            journal.start_clock()  # for the items' finalizers
        return Kind.DONE, [pickle.dumps(tuple(report))] if any(report) else []

    def _report(
        self,
        request: Request,
        function: _Function,
        lent: Clones,
        items: Watched | None,
        has_results: bool,
        must_look: bool,
    ) -> Report:
        is_due = request.watches_function and (request.keeps_state or not has_results)
        watched = function.watched if is_due else None
        looks = watched is not None and (must_look or watched.is_worth_a_look())
        has_drawn = bool(function.clones.drawn_from())
        return Report(
            has_drawn_from_function=has_drawn | self._has_drawn_from_lasting_clones(),
            lent_states=lent.drawn_from(),
            modules_generators=self._imports.drawn_from(),
            has_changed_function=watched is not None and looks and watched.has_changed(),
            has_changed_items=items is not None and not has_results and items.has_changed(),
            is_look_owed=watched is not None and not looks,
        )

    def _has_drawn_from_lasting_clones(self) -> bool:
        clones = self._factorys_clones
        return clones is not None and bool(clones.drawn_from()) | lasting.has_drawn()

    def _load(self, request: Request, parts: Parts) -> _Function:
        size = size_of(parts)
        if not request.token:
            self._dropped_bytes += size
        fn, generators, of_main = unpack(parts, contextlib.nullcontext)
        if request.globals_last and self._factorys_clones is None:
            self._factorys_clones = Clones(generators)
        is_watched = request.watches_function and is_a_copy(fn)
        watched = Watched(fn, globals_last=request.globals_last) if is_watched else None
        function = _Function(fn, Clones(generators), watched, size, of_main)
        if request.token:
            KEPT[request.token] = function
        return function


def _watch_items(request: Request, items: list[Any]) -> Watched | None:
    if not request.watches_items:
        return None
    values = itertools.chain(*items) if request.style == Style.ARGUMENTS else items
    # A batch's function may do as it likes with the list itself, which is not the caller's.
    return Watched(tuple(items), globals_last=request.globals_last) if can_change(values) else None


def main(ends: tuple[Any, ...], parent: int, is_low: bool) -> None:
    """``ends`` lead to the link and the board."""
    vars(sys.modules["__main__"])["__getattr__"] = find_in_main
    kept.is_companion = True
    children.die_with(parent)  # A closed link only ends a companion that is idle.
    link, memory = children.connect(*ends)
    board = Board(memory)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=board.disown)
    if is_low and not children.IS_LIKE_A_THREAD:
        lower_priority()
    with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):  # There are none.
        faulthandler.enable()
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # for a kill
    server = _Server(link, board, is_low=is_low)
    try:
        server.serve()
    except EOFError:
        server.finish()
        # It ends the pools that items have started, whose processes multiprocessing then waits for.
        board.words[STAGE] = AT_THREADS
        vars(threading)["_shutdown"]()
        board.words[STAGE] = NOT_RECEIVED
    finally:
        link.leave_open()

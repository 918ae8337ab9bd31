"""A job with a fixed number of items, whose results fill a list in order."""

from __future__ import annotations

import asyncio
import contextlib
import os
import reprlib
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .._checks import name_of
from ..window import Window
from .job import awaitable_error
from .runners import Runner
from .split import SplitJob, SplitSlot
from .waiting import wait_for

if TYPE_CHECKING:
    from .lane import Lane
    from .outbox import Outbox
    from .routes import Route


class Inputs(NamedTuple):
    total: int
    items_of: Callable[[range], list[Any]]  # a new list each time
    own_list: list[Any] | None = None  # all the items, if the job may overwrite them


class MapJob(SplitJob):
    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Inputs,
        route: Route,
        outbox: Outbox,
        runner: Runner,
        *,
        chunk_size: int | None = None,
        static: bool = False,
        capture: bool = False,
        listener: Callable[[list[range]], object] | None = None,
        describe: Callable[[int], str | None] | None = None,
    ) -> None:
        """``listener`` gets the items newly done at each arrival; ``describe`` names one."""
        super().__init__(fn, route, outbox, runner, chunk_size)
        total, items_of, own_list = inputs
        # Writing results over the items halves the memory, and the passes over it.
        self._in_place = own_list is not None
        self.results: list[Any] = [None] * total if own_list is None else own_list
        self.unclaimed = total
        self.has_arrived = False
        self._items_of = items_of
        self._capture = capture
        self._listener = listener
        self._describe = describe
        self._news: list[range] = []
        count = min(route.plan.threads, -(-total // (chunk_size or 1)))
        shared = deque([range(total)])
        self.slots = [
            SplitSlot(self, i, count, route.at_seat(i), deque([range(i, total, count)]))
            if static
            else SplitSlot(self, i, count, route, shared)
            for i in range(count)
        ]

    def start(self) -> None:
        if not self.slots:
            self.finished = True
            self.arrive()
            return
        self.route.scheduler.submit(self, self.slots)
        if self.chunk_size is None and len(self.results) > len(self.slots) + 1:
            self.outbox.watch(self)

    async def run(self, abandon: bool) -> list[Any]:
        try:
            self.start()
        except BaseException:
            self.forget()
            raise
        await wait_for(self, abandon)
        results = self.results
        self.forget()
        return results

    def items_of(self, span: range) -> list[Any]:
        return self._items_of(span)

    def store(self, span: range, results: list[Any]) -> None:
        if span:
            self.results[span.start : span.stop : span.step] = results

    def record(self, span: range, out: list[Any], first: int) -> bool:
        if self._listener is None:
            return False
        if not self._in_place:  # The listener may want these before their chunk has ended.
            self.store(span, out[first : first + len(span)])
        self._news.append(span)
        return len(self._news) == 1

    def on_error(self, slot: SplitSlot, error: BaseException, lane: Lane) -> bool:
        error = awaitable_error(error, self.fn)
        if self._capture and isinstance(error, Exception):
            slot.out.append(error)
            return True
        if not self.stopped and (item := self._name_item(slot.span[len(slot.out)])):
            add_note(error, f"aiocpu: raised by {name_of(self.fn)} on {item}")
        self.fail(error, lane)
        return False

    def _name_item(self, index: int) -> str | None:
        if self._describe is not None:
            return self._describe(index)
        return f"item {index}{glimpse(self.items_of(range(index, index + 1))[0])}"

    def arrive(self) -> None:
        # Read first: if it is set, no news can follow what is taken now.
        self.has_arrived = self.finished
        if self._listener is not None:
            with self.route.scheduler.lock:
                news, self._news = self._news, []
            try:
                self._listener(news)
            except (Exception, asyncio.CancelledError) as error:
                self._fail_from_listener(awaitable_error(error, self._listener))
                self._listener = None
        if self.has_arrived:
            self.outbox.unwatch(self)
            super().arrive()

    def _fail_from_listener(self, error: BaseException) -> None:
        if self.stop(error):
            return
        if self.finished and not self.stopped and not self.waiter.done():
            self.error = error
        else:
            self.report(error)

    def forget(self) -> None:
        super().forget()
        self.results = []
        self._items_of = _no_items
        self._listener = self._describe = None


def _no_items(span: range) -> list[Any]:
    return []


def add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(Exception):  # A frozen exception takes no note.
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 120


def glimpse(item: object) -> str:
    """A few characters on an item, for types whose repr is cheap and cannot fail."""
    parts = item if type(item) is tuple and len(item) <= 4 else (item,)
    if all(isinstance(part, int | float | str | os.PathLike | Window) for part in parts):
        with contextlib.suppress(Exception):
            return f": {_short.repr(item)}"
    return ""

"""Free the threads and processes that calls leave behind with a worker's mask or nice value.

A worker records what it runs under in a *footprint*. A thread that descends from a worker, and fits
a footprint, is a *suspect*: its call may still be running, and then it is where it belongs. So each
sweep asks the workers to *settle*, which closes their footprints at the next chunk boundary. A
suspect that outlives all the footprints that it fitted is a stray.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Protocol

from ..._checks import name_of
from ..._reporting import log
from ..._system import lineage, set_mask
from ..._system.masks import process_mask

SWEEP_SECONDS = 0.2
_MAX_FUNCTIONS = 20


class Owner(Protocol):
    def own_ids(self) -> Iterable[int]:
        """The threads and processes that it places itself."""


class Footprint:
    def __init__(self, nices: tuple[int, int] | None, ask_to_settle: Callable[[], None]) -> None:
        self.thread_id = threading.get_native_id()
        self.nices = nices  # a low worker's value before it was raised, and after
        self.masks: set[frozenset[int]] = set()
        self.functions: set[str] = set()
        self.is_due = self.is_closed = False
        self.ask_to_settle = ask_to_settle

    def note_function(self, fn: object) -> None:
        if len(self.functions) < _MAX_FUNCTIONS:
            self.functions.add(fn.__name__ if type(fn) is FunctionType else name_of(fn))

    def explains_nice(self, found: lineage.Descendant) -> bool:
        return self.nices is not None and self.nices[0] < found.nice == self.nices[1]


class Sweeper:
    """One for the process, since no thread says which runtime it descends from."""

    def __init__(self) -> None:
        self.footprints: set[Footprint] = set()  # Workers add to it, and to `owners`.
        self.owners: set[Owner] = set()
        self._lock = threading.Lock()  # among the control threads
        self._innocent: set[int] = set()
        self._suspects: dict[int, list[Footprint]] = {}
        self._reported: set[str] = set()

    def sweep(self) -> None:
        """On a control thread. Another is due for as long as there are `footprints`."""
        with self._lock:
            # These footprints were closed before this sweep, so it will see all that their calls
            # have left. One that still has a suspect is kept, since that may start more threads
            # before it is freed.
            spent = {footprint for footprint in self.footprints.copy() if footprint.is_closed}
            stuck: set[str] = set()
            self._look()
            for thread_id, footprints in list(self._suspects.items()):
                spent.difference_update(footprints)
                if all(footprint.is_closed for footprint in footprints):
                    del self._suspects[thread_id]
                    if thread_id not in self._own_ids():
                        stuck |= _free(thread_id, footprints)
            self.footprints.difference_update(spent)
            for footprint in self.footprints.copy():
                if not footprint.is_closed:
                    footprint.is_due = True
                    footprint.ask_to_settle()
            is_news = not stuck <= self._reported
            self._reported |= stuck
        if is_news:
            log(
                "%s, at low priority, started a thread or process that outlives the call and keeps "
                "its nice value, which this process may not lower. Start it beforehand: import the "
                "library and call it once at normal priority.",
                " or ".join(sorted(stuck)),
            )

    def _own_ids(self) -> set[int]:
        return {each for owner in self.owners.copy() for each in owner.own_ids()}

    def _look(self) -> None:
        process, own = os.getpid(), self._own_ids()
        # The children of a thread that has ended pass to the main one.
        parents = {process, *(footprint.thread_id for footprint in self.footprints.copy())}
        seen: set[int] = set()
        todo = [(process, thread_id) for thread_id in lineage.threads_of(process)]
        while todo:
            process, thread_id = todo.pop()
            seen.add(thread_id)
            if thread_id in parents or (thread_id not in own and self._is_suspect(thread_id)):
                for child in lineage.children_of(process, thread_id):
                    seen.add(child)
                    if child not in own and self._is_suspect(child):
                        todo += [(child, each) for each in lineage.threads_of(child)]
        self._innocent &= seen

    def _is_suspect(self, thread_id: int) -> bool:
        if thread_id not in self._innocent and thread_id not in self._suspects:
            found = lineage.descendant(thread_id)
            # A worker adds its footprint before its call can start a thread. So if we read the
            # footprints after seeing the thread, the one that it came from is among them.
            footprints = self.footprints.copy()
            if found and (
                fitting := [
                    f for f in footprints if found.mask in f.masks or f.explains_nice(found)
                ]
            ):
                self._suspects[thread_id] = fitting
            else:
                self._innocent.add(thread_id)
        return thread_id in self._suspects


def _free(thread_id: int, footprints: list[Footprint]) -> set[str]:
    """Return the functions to blame, if its nice value cannot be put back."""
    found = lineage.descendant(thread_id)  # It may have ended, or have placed itself.
    if found is None:
        return set()
    if any(found.mask in footprint.masks for footprint in footprints):
        set_mask(process_mask() or (), thread_id)
    low = [footprint for footprint in footprints if footprint.explains_nice(found)]
    if low and low[0].nices and not lineage.set_nice(thread_id, low[0].nices[0]):
        return {name for footprint in low for name in footprint.functions}
    return set()


SWEEPER = Sweeper()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: Sweeper.__init__(SWEEPER))

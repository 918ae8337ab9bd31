"""Keep one thread's CPU mask in step with its work, with no system call while nothing changes."""

import itertools
import logging
import threading
import warnings

from ..._errors import AiocpuWarning
from ..._placement.layout import Place
from ..._reporting import log
from ..._system import get_mask, refusals, set_mask
from ..._system.masks import process_mask


class PinTrouble:
    """Turns any number of refused pins into one warning."""

    def __init__(self) -> None:
        self.deferred = True  # while a caller is waiting who can be given the warning
        self.is_watched = False  # whether the pool follows the process's CPUs by itself
        self._message: str | None = None
        self._warnings_due = itertools.count(1, -1)
        self._notices_due = itertools.count(1, -1)

    def note(self, cpu: int, reason: str) -> None:
        if reason in refusals.BY_THE_HOST:  # Where warnings are errors, one would stop the start.
            if next(self._notices_due) > 0:
                log("work runs unpinned, since %s", reason, level=logging.INFO)
            return
        self._message = self._message or (
            f"cannot pin to CPU {cpu}: {reason}. Work runs unpinned there, with the same results. "
            "Pass pin='none' to ask for that, or call refresh() if the CPUs have changed."
        )
        if not self.deferred:
            try:
                self.warn()
            except BaseException as error:  # from a filter or a hook; no job deserves it
                log("%s", self._message, error=error)

    def warn(self) -> None:
        if self._message is not None and next(self._warnings_due) > 0:
            warnings.warn(self._message, AiocpuWarning, stacklevel=4)


def _has_gone(place: Place) -> bool:
    """Whether the process had these CPUs, and has lost any since. Windows refuses such a mask."""
    return not place.mask <= (process_mask() or place.mask)


class Pin:
    def __init__(self, home: Place, unpinned: frozenset[int], trouble: PinTrouble) -> None:
        self.home = home
        self.unpinned = unpinned
        self.place: Place | None = None  # None: the mask must be set again
        self.mask = unpinned
        self.holds = False
        self.thread_id: int | None = None
        self._trouble = trouble
        self._refused = False
        # A mask, and what the OS made of it when it was last set again. That may be less.
        self._accepted: tuple[frozenset[int], set[int] | None] | None = None
        self._was_lost = False
        self.lock = threading.RLock()  # The control thread moves idle workers.

    def move(self, place: Place, *, again: bool = False) -> None:
        with self.lock:
            if self.thread_id is None:
                return
            if again or self.place is None or self.place.mask != place.mask:
                reason = set_mask(place.mask, self.thread_id, place.cpu.id)
                self._refused = reason is not None
                self.mask = self.unpinned if self._refused else place.mask
                if reason is not None:
                    if set_mask(self.unpinned, self.thread_id) in refusals.BY_THE_HOST:
                        # Libraries are bound to `mask` unless it is the process's, by calls of
                        # their own that a filter would kill too.
                        self.mask = frozenset(process_mask() or self.mask)
                    if place.pinned and not (self._trouble.is_watched and _has_gone(place)):
                        self._trouble.note(place.cpu.id, reason)
                if self._was_lost:
                    self._was_lost, self._accepted = False, (self.mask, get_mask(self.thread_id))
            self.holds = place.pinned and not self._refused
            self.place = place

    def steer(self, cpu: int, place: Place | None) -> None:
        """With the lock held: have it on this CPU of ``place`` until the next `move`."""
        if self.thread_id is not None and place is not None and place.pinned and cpu in place.mask:
            self.place = None
            set_mask({cpu}, self.thread_id)

    def is_lost(self) -> bool:
        """Whether something else has changed the mask."""
        if not self._looks_lost():  # It may be moving, but the lock is then seldom taken.
            return False
        with self.lock:
            return self._looks_lost()

    def _looks_lost(self) -> bool:
        thread_id = self.thread_id
        if thread_id is None or self.place is None or self._refused:
            return False
        found = get_mask(thread_id)
        return (self.mask, found) != self._accepted and self.is_broken_by(found)

    def is_broken_by(self, found: set[int] | None) -> bool:
        """Whether that mask, if known, is not this pin's. An unpinned one may be narrower."""
        if not found:
            return False
        return found != self.mask if self.holds else not found <= self.mask

    def forget(self) -> None:
        """It is lost, so the next `move` sets the mask whatever it is."""
        with self.lock:
            self.place, self._was_lost = None, True

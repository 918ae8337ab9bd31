"""Keep one thread's CPU mask in step with its work, with no system call while nothing changes."""

import itertools
import threading
import warnings

from .._errors import AiocpuWarning
from .._placement.layout import Place
from .._reporting import log
from .._system import set_mask


class PinTrouble:
    """Turns any number of refused pins into one warning."""

    def __init__(self) -> None:
        self.deferred = True  # while a caller is waiting who can be given the warning
        self._message: str | None = None
        self._warnings_due = itertools.count(1, -1)

    def note(self, cpu: int, reason: str) -> None:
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
                    set_mask(self.unpinned, self.thread_id)
                    if place.pinned:
                        self._trouble.note(place.cpu.id, reason)
            self.holds = place.pinned and not self._refused
            self.place = place

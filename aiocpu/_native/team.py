"""The native threads that work for one of ours: how many there are, and where they may run.

Only its own thread calls a team, except for `on_launch`.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection
from sys import modules
from typing import Protocol

from .._reporting import log
from .._system import set_mask
from .._system.masks import process_mask
from .._system.openmp_places import openmp_binds
from .adapter import Library, SharedPool
from .catalog import CATALOG
from .pools import POOLS


class Leader(Protocol):
    def lift_pin(self, *, fully: bool = False) -> contextlib.AbstractContextManager[None]: ...

    def alert(self) -> None:
        """Have it `fit` before its next chunk and `end_chunk` after this one."""


class Team:
    def __init__(
        self, leader: Leader, delegate: Callable[[Callable[[], None]], None] | None = None
    ) -> None:
        """``delegate`` calls a function on a thread of normal priority, if the leader's is not."""
        self.members: set[int] = set()  # the ids of threads that `muster` has ever named
        # If there are any, `end_chunk` must follow each chunk.
        self.size_readers: dict[Library, Callable[[], int]] = {}
        self._sizes: dict[Library, int] = {}  # as they were last set
        self._leader = leader
        self._delegate = delegate
        self._thread: int | None = None
        self._libraries: tuple[Library, ...] = ()
        self._own_sizes: dict[Library, int | None] = {}  # of those that have been greeted
        self._stamp = -1
        self._count: int | None = None
        self._mask: frozenset[int] | None = None
        self._is_auto = self._openmp_binds = False
        self._was_fixed = False
        self._inherited: object = None  # the mask with which its threads may have been started
        self._bound: list[int] = []
        CATALOG.listen(self)

    def fit(self, count: int | None, mask: frozenset[int] | None, is_auto: bool = False) -> bool:
        """Get ready for a chunk that has ``count`` cores. None leaves the libraries their sizes.

        ``mask`` is the leader's, or None if that is the process's. Return whether this holds for
        that chunk alone. If so, `end_chunk` must follow it.
        """
        if len(modules) != self._stamp or CATALOG.libraries is not self._libraries:
            self._greet_new_libraries()
        self._is_auto = is_auto
        if self._own_sizes and (count is not None or self._count is not None):
            self._resize(count)
        self._count, self._mask = count, mask
        if self._delegate is not None:
            self._start_shared_threads()
        if count != 1 or self._was_fixed:
            if mask != self._inherited:
                self.disband()
                self._inherited = mask
            if count is not None and (mask or self._delegate or self._openmp_binds):
                self._bind(count, mask or process_mask() or ())
        if count is None:
            POOLS.release(self)
            return False
        return POOLS.demand(self, count, mask, is_auto)

    def fit_again(self) -> None:
        """`fit`, for a chunk that has the same cores as the last, with no import in between."""
        count, mask = self._count, self._mask
        if (
            self._delegate
            or CATALOG.libraries is not self._libraries
            or (count != 1 and (mask or self._openmp_binds or self._inherited is NotImplemented))
            or (self._is_auto and self.size_readers and self.has_fixed_size() != self._was_fixed)
        ):
            self.fit(count, mask, self._is_auto)
        elif count is not None and POOLS.sized:
            POOLS.demand(self, count, mask, self._is_auto)

    def refit(self) -> None:
        """After an import in the middle of a chunk: `fit` again, if there are new libraries."""
        CATALOG.update(functools.partial(self._leader.lift_pin, fully=True))
        if CATALOG.libraries is not self._libraries:
            self.fit(self._count, self._mask, self._is_auto)

    def end_chunk(self, keeps_demand: bool = False) -> bool:
        """Return whether the sizes are still as they were set."""
        if self._bound:
            self._unbind()
        if self in POOLS.demands and not keeps_demand:
            if self._delegate is not None:
                self._start_shared_threads()  # The chunk may have forked, which stops OpenBLAS's.
            POOLS.release(self)
        for library, read in self.size_readers.items():
            if (size := read()) != self._sizes.get(library):
                if self._is_auto:  # The function has set it, and any other thread would keep that.
                    self._own_sizes[library] = size
                return self._count is None
        return True

    def has_fixed_size(self) -> bool:
        """Whether "auto" must leave OpenMP at its own size."""
        for library in self.size_readers:  # noqa: SIM110 - This is on every call's path.
            if library.fixes_openmp_size():
                return True
        return False

    def note_lifted(self) -> None:
        """Threads may have been started with another mask than the leader's.

        And a `per_worker` factory may have compiled a model, which is about to run.
        """
        if self._count != 1 or self._was_fixed:
            self._inherited = NotImplemented
        if self._is_auto and self._count and self.has_fixed_size() != self._was_fixed:
            self._resize(self._count)

    def disband(self) -> None:
        for library in self._libraries:
            library.disband()

    def on_launch(self) -> None:
        if threading.get_ident() != self._thread:
            self._leader.alert()
        elif self._count is not None:
            self._resize(self._count)

    def leave(self) -> None:
        """The thread is ending, or is all that is left after a fork."""
        if self._count is not None:
            self._resize(None)
        self._count = None
        POOLS.release(self)

    def _resize(self, count: int | None) -> None:
        """An "auto" chunk stays within each library's own size, which is the program's limit."""
        is_auto, own_sizes = self._is_auto and count is not None, self._own_sizes
        self._was_fixed = is_fixed = is_auto and self.has_fixed_size()
        # A library that has a reader, as PyTorch does, keeps its size in OpenMP.
        limit = min(filter(None, map(own_sizes.get, self.size_readers)), default=None)
        for library, own in own_sizes.items():
            if own is not None:
                own = limit if is_auto and limit and library.is_openmp else own
                size = min(count or own, own) if is_auto else count or own
                self._sizes[library] = own if is_fixed else size
                library.resize(own if is_fixed and library.is_openmp else size)

    def _greet_new_libraries(self) -> None:
        self._thread, self._stamp = threading.get_ident(), len(modules)
        self._openmp_binds = openmp_binds()
        lift_pin = functools.partial(self._leader.lift_pin, fully=True)
        if CATALOG.stamp != self._stamp:
            CATALOG.update(lift_pin)
        while (found := CATALOG.libraries) is not self._libraries:
            self._libraries = found
            new = [e for e in found if e not in self._own_sizes and not isinstance(e, SharedPool)]
            if new:
                with lift_pin():
                    for library in new:
                        self._greet(library)
                CATALOG.update(lift_pin)  # A greeting may load more.

    def _greet(self, library: Library) -> None:
        try:
            self._own_sizes[library] = library.greet()
        except Exception as error:
            self._own_sizes[library] = None
            log("cannot size the threads of %s", library.name, error=error)
            return
        if reader := library.size_reader():
            self.size_readers[library] = reader

    def _start_shared_threads(self) -> None:
        """A thread inherits its creator's nice value, which it may not be allowed to shed."""
        assert self._delegate is not None
        for library in self._libraries:
            count = self._count or (library.size() if isinstance(library, SharedPool) else 1)
            if library.lacks_threads(count):
                self._delegate(functools.partial(POOLS.start_threads, library, count))

    def _bind(self, count: int, mask: Collection[int]) -> None:
        for library in self._libraries:
            for member in library.muster(count):
                self.members.add(member)
                self._bound.append(member)
                set_mask(mask, member)

    def _unbind(self) -> None:
        free = process_mask() or ()
        for member in set(self._bound):
            set_mask(free, member)
        self._bound.clear()

"""Share the pools that have one size for the process: it is the narrowest running call's.

A call makes a *demand* as it starts, unless that would change nothing. While there is none the
pools *rest*, at their own sizes: those that the program has given them, or that they began with.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from .._system.locking import call_locked, let_go_of
from .adapter import Library, SharedPool

T = TypeVar("T")

_FORK_SECONDS = 2.0


class Demand(NamedTuple):
    size: int
    mask: frozenset[int] | None
    is_auto: bool  # If so, a pool's own size bounds it.


class _Sized:
    """One pool, and what is known of its size."""

    def __init__(self, pool: SharedPool) -> None:
        self.pool = pool
        self.own = self.given = pool.size()
        self.mask: frozenset[int] | None = None

    def follow(self, found: int, wanted: int, mask: frozenset[int] | None) -> None:
        if found != wanted or mask != self.mask:
            self.pool.set_size(wanted, mask)
        self.given, self.mask = wanted, mask


class Pools:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._forked = threading.Condition(self._lock)
        self.sized: list[_Sized] = []
        self.demands: set[object] = set()  # A demander may look for itself without the lock.
        self._wide: dict[object, Demand] = {}  # some of those
        self._is_resting = True
        self._forking: set[int] = set()  # threads

    def add(self, pool: SharedPool) -> None:
        with self._lock:
            self.sized.append(_Sized(pool))
            self._resize()

    def demand(
        self, demander: object, count: int, mask: frozenset[int] | None, is_auto: bool = False
    ) -> bool:
        """A chunk starts. Return whether it must `release`."""
        if demander in self.demands:  # It has kept its demand from the chunk before.
            if count == 1 and demander not in self._wide:
                return True
        elif not self.sized or (is_auto and mask is None and self.rests_within(count)):
            return False
        with self._lock:
            was_narrow = self._is_narrow()
            self.demands.add(demander)
            if count == 1:
                self._wide.pop(demander, None)
            else:
                self._wide[demander] = Demand(count, mask, is_auto)
            if count > 1 or not was_narrow:
                self._resize()
            return True

    def rests_within(self, count: int) -> bool:
        """Whether an "auto" demand would leave every size as it is without one."""
        if self._wide:
            return False
        for sized in self.sized:  # noqa: SIM110 - A generator would triple the time.
            if sized.own > count or sized.pool.size() > count:
                return False
        return True

    def release(self, demander: object) -> None:
        with self._lock:
            if demander in self.demands:
                self.demands.remove(demander)
                self._wide.pop(demander, None)
                if not self._is_narrow():
                    self._resize()

    def with_own_sizes(self, change: Callable[[], T]) -> T:
        """Let the program read and set the pools' own sizes, whatever calls are running."""

        def rest_and_change() -> T:
            # Waiting lets go of the lock. It is bounded, as the fork may need one that we hold.
            if not self._is_resting and threading.get_ident() not in self._forking:
                self._forked.wait_for(lambda: not self._forking, _FORK_SECONDS)
            if self._is_resting or self._forking:
                return change()
            for sized in self.sized:
                sized.follow(sized.pool.size(), sized.own, None)
            try:
                return change()
            finally:
                for sized in self.sized:
                    sized.given = sized.pool.size()
                    if sized.given < sized.own:  # so that `_resize` sees it as lowered
                        sized.own, sized.given = sized.given, sized.own
                    else:
                        sized.own = sized.given
                self._resize()

        return call_locked(self._lock, rest_and_change)

    def unlock(self) -> None:
        """After an exception that may have hit this thread in here."""
        let_go_of(self._lock)

    def start_threads(self, library: Library, count: int) -> None:
        with self._lock:
            if not self._forking:
                library.start_threads(count)

    def _is_narrow(self) -> bool:
        return len(self.demands) > len(self._wide)

    def _resize(self) -> None:
        if self._forking:
            return
        was_resting, self._is_resting = self._is_resting, not self.demands
        # All are read first, since FlexiBLAS and its back end are two views of one size.
        for sized, found in [(sized, sized.pool.size()) for sized in self.sized]:
            if was_resting:  # Any change meanwhile was the program's choice.
                sized.own = sized.given = found
            sized.pool.set_spin(is_short=not self._is_resting)
            if self._is_resting:
                sized.follow(found, sized.own, None)
                continue
            demanded, mask = (1, None) if self._is_narrow() else self._widely_demanded(sized.own)
            # If it is less, a running call has lowered it, as scikit-learn does for its loops.
            if found >= min(sized.given, demanded):
                sized.follow(found, demanded, mask)

    def _widely_demanded(self, own: int) -> tuple[int, frozenset[int] | None]:
        demands = self._wide.values()
        size = min([min(demand.size, own) if demand.is_auto else demand.size for demand in demands])
        masks = [demand.mask for demand in demands if demand.mask]
        return size, frozenset().union(*masks) if len(masks) == len(demands) else None

    # A fork ends OpenBLAS's threads, so the pools are not touched meanwhile. Holding the lock
    # through it could deadlock: it goes on to take other locks, whose holders may want this one.

    def _before_fork(self) -> None:
        call_locked(self._lock, lambda: self._forking.add(threading.get_ident()))

    def _after_fork_in_parent(self) -> None:
        def resume() -> None:
            self._forking.discard(threading.get_ident())
            for sized in self.sized:
                sized.pool.after_fork(None)
                sized.mask = None
            self._resize()
            self._forked.notify_all()

        call_locked(self._lock, resume)

    def _after_fork_in_child(self) -> None:
        self._lock = threading.RLock()
        self._forked = threading.Condition(self._lock)
        for demands in (self.demands, self._wide, self._forking):
            demands.clear()
        for sized in self.sized:
            sized.pool.set_spin(is_short=False)
            sized.pool.after_fork(None if self._is_resting else sized.own)
            sized.mask = None
        self._is_resting = True


POOLS = Pools()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=POOLS._before_fork,
        after_in_parent=POOLS._after_fork_in_parent,
        after_in_child=POOLS._after_fork_in_child,
    )

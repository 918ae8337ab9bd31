"""Share the pools that have one size for the process: it is the narrowest running call's.

While no call has a demand, they rest at their own sizes, or at an open runtime's count if that is
less. If resting already means one thread, a narrow call need not demand anything, and so costs
nothing. Its thread is then listed as *exempt*, and has a demand made for it when that stops being
so.
"""

from __future__ import annotations

import os
import threading
from typing import NamedTuple, Protocol

from .._system.locking import call_locked, let_go_of
from .adapter import Library, SharedPool


class Demander(Protocol):
    def alert(self) -> bool:
        """Have it demand before its next chunk and release after this one. Is one running?"""


class Demand(NamedTuple):
    size: int
    mask: frozenset[int] | None
    is_auto: bool  # If so, a pool's own size bounds it.


class _Sized:
    """One pool, and what is known of its size."""

    def __init__(self, pool: SharedPool) -> None:
        self.pool = pool
        self.own = self.given = self._former = pool.size()
        self.mask: frozenset[int] | None = None

    def notice(self, found: int, was_resting: bool) -> None:
        """Another's change at rest is the program's choice. In a call it may be a passing one.

        Going back to the size before that choice ends it, whenever that happens.
        """
        if found != self.given and (was_resting or found == self._former > self.own):
            self._former, self.own, self.given = self.own, found, found

    def follow(self, found: int, wanted: int, mask: frozenset[int] | None) -> None:
        if found != wanted or mask != self.mask:
            self.pool.set_size(wanted, mask)
        self.given, self.mask = wanted, mask


class Pools:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pools: list[_Sized] = []
        self._caps: dict[object, int] = {}  # by runtime
        self.demands: set[Demander] = set()  # A demander may look for itself without the lock.
        self._wide: dict[Demander, Demand] = {}  # some of those
        self._exempt: set[Demander] = set()
        self._is_resting = True
        self._forking: set[int] = set()  # threads

    def add(self, pool: SharedPool) -> None:
        with self._lock:
            self._pools.append(_Sized(pool))
            self._resize()

    def cap(self, runtime: object, count: int | None) -> None:
        """Set or, with None, lift a runtime's limit on the resting size."""
        with self._lock:
            self._caps.pop(runtime, None)
            if count is not None:
                self._caps[runtime] = count
            self._resize()

    def demand(
        self, demander: Demander, count: int, mask: frozenset[int] | None, is_auto: bool = False
    ) -> bool:
        """A chunk starts. Return whether it must `release`; if not, nor need the next ones."""
        if demander in self.demands:  # It has kept its demand from the chunk before.
            if count == 1 and demander not in self._wide:
                return True
        elif is_auto and count > 1 and mask is None and self.rests_within(count):
            return False
        with self._lock:
            if count == 1 and not self._needs_demands():
                self._exempt.add(demander)
                self._drop(demander)
                return False
            self._exempt.discard(demander)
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
        """Whether a wide "auto" demand would leave every size as it is without one."""
        if self._caps or self._wide or (self._exempt and self._pools):
            return False
        for sized in self._pools:  # noqa: SIM110 - A generator would triple the time.
            if sized.own > count or sized.pool.size() > count:
                return False
        return True

    def release(self, demander: Demander) -> None:
        with self._lock:
            self._drop(demander)

    def withdraw(self, demander: Demander) -> None:
        """Its next chunks leave the libraries alone, if there are any more."""
        with self._lock:
            self._exempt.discard(demander)
            self._drop(demander)

    def unlock(self) -> None:
        """After an exception that may have hit this thread in here."""
        let_go_of(self._lock)

    def start_threads(self, library: Library, count: int) -> None:
        with self._lock:
            if not self._forking:
                library.start_threads(count)

    def _drop(self, demander: Demander) -> None:
        if demander in self.demands:
            self.demands.remove(demander)
            self._wide.pop(demander, None)
            if not self._is_narrow():
                self._resize()

    def _is_narrow(self) -> bool:
        return len(self.demands) > len(self._wide)

    def _needs_demands(self) -> bool:
        return bool(self._pools and (self._wide or 1 not in self._caps.values()))

    def _resize(self) -> None:
        if self._exempt and self._needs_demands():
            for demander in self._exempt:
                # Its chunk may be ending: it clears `current`, and then looks for a demand to
                # release. So if it is still running after we have added one, it will.
                self.demands.add(demander)
                if not demander.alert():
                    self.demands.discard(demander)
            self._exempt.clear()
        if self._forking:
            return
        was_resting, self._is_resting = self._is_resting, not self.demands
        # All are read first, since FlexiBLAS and its back end are two views of one size.
        for sized, found in [(sized, sized.pool.size()) for sized in self._pools]:
            sized.notice(found, was_resting)
            if self._is_resting:
                sized.follow(found, min([sized.own, *self._caps.values()]), None)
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
            for sized in self._pools:
                sized.pool.after_fork(None)
                sized.mask = None
            self._resize()

        call_locked(self._lock, resume)

    def _after_fork_in_child(self) -> None:
        self._lock = threading.RLock()
        for demands in (self._caps, self.demands, self._wide, self._exempt, self._forking):
            demands.clear()
        for sized in self._pools:
            sized.notice(sized.pool.size(), self._is_resting)
            sized.pool.after_fork(sized.own)
            sized.given, sized.mask = sized.own, None
        self._is_resting = True


POOLS = Pools()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=POOLS._before_fork,
        after_in_parent=POOLS._after_fork_in_parent,
        after_in_child=POOLS._after_fork_in_child,
    )

"""Share the pools that have one size for the process: it is the narrowest running call's.

While no call has a claim, they rest at their own sizes, or at an open runtime's count if that is
less. If resting already means one thread, a narrow call need not claim anything, and so costs
nothing. Its thread is then listed as *unclaimed*, and is claimed for when that stops being so.
"""

from __future__ import annotations

import os
import threading
from typing import Protocol

from .adapter import Library, SharedPool


class Claimant(Protocol):
    def alert(self) -> bool:
        """Have it claim before its next chunk and release after this one. Is one running?"""


class _Sized:
    """One pool, and what is known of its size."""

    def __init__(self, pool: SharedPool) -> None:
        self.pool = pool
        self.own = self.given = pool.size()
        self.mask: frozenset[int] | None = None

    def adopt(self, found: int) -> None:
        """At rest, another's change is the program's choice. In a call it may be a passing one."""
        if found != self.given:
            self.own = self.given = found

    def follow(self, found: int, wanted: int, mask: frozenset[int] | None) -> None:
        if found != wanted or mask != self.mask:
            self.pool.set_size(wanted, mask)
        self.given, self.mask = wanted, mask


class Pools:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pools: list[_Sized] = []
        self._caps: dict[object, int] = {}  # by runtime
        self.claims: set[Claimant] = set()  # A claimant may look for itself without the lock.
        self._wide: dict[Claimant, tuple[int, frozenset[int] | None]] = {}  # some of those
        self._unclaimed: set[Claimant] = set()
        self._is_resting = True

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

    def claim(self, claimant: Claimant, count: int, mask: frozenset[int] | None) -> bool:
        """A chunk starts. Return whether it must `release`; if not, nor need the next ones."""
        with self._lock:
            if count == 1 and not self._needs_claims():
                self._unclaimed.add(claimant)
                self._drop(claimant)
                return False
            self._unclaimed.discard(claimant)
            was_narrow = self._is_narrow()
            self.claims.add(claimant)
            if count == 1:
                self._wide.pop(claimant, None)
            else:
                self._wide[claimant] = (count, mask)
            if count > 1 or not was_narrow:
                self._resize()
            return True

    def release(self, claimant: Claimant) -> None:
        with self._lock:
            self._drop(claimant)

    def withdraw(self, claimant: Claimant) -> None:
        """Its next chunks leave the libraries alone, if there are any more."""
        with self._lock:
            self._unclaimed.discard(claimant)
            self._drop(claimant)

    def start_threads(self, library: Library, count: int) -> None:
        with self._lock:
            library.start_threads(count)

    def _drop(self, claimant: Claimant) -> None:
        if claimant in self.claims:
            self.claims.remove(claimant)
            self._wide.pop(claimant, None)
            if not self._is_narrow():
                self._resize()

    def _is_narrow(self) -> bool:
        return len(self.claims) > len(self._wide)

    def _needs_claims(self) -> bool:
        return bool(self._pools and (self._wide or 1 not in self._caps.values()))

    def _resize(self) -> None:
        if self._unclaimed and self._needs_claims():
            for claimant in self._unclaimed:
                # Claim, then look; a chunk ends, and then looks for its claim.
                self.claims.add(claimant)
                if not claimant.alert():
                    self.claims.discard(claimant)
            self._unclaimed.clear()
        claimed, mask = self._claimed()
        was_resting, self._is_resting = self._is_resting, not claimed
        # All are read first, since FlexiBLAS and its back end are two views of one size.
        for sized, found in [(sized, sized.pool.size()) for sized in self._pools]:
            if was_resting:
                sized.adopt(found)
            if not claimed:
                sized.follow(found, min([sized.own, *self._caps.values()]), None)
            elif found >= min(sized.given, claimed):
                # If it is less, a running call has lowered it, as scikit-learn does for its loops.
                sized.follow(found, claimed, mask)

    def _claimed(self) -> tuple[int, frozenset[int] | None]:
        """The size that the running calls leave the pools, or 0, and the mask for their threads."""
        if not self.claims:
            return 0, None
        if self._is_narrow():
            return 1, None
        counts, masks = zip(*self._wide.values(), strict=True)
        return min(counts), None if None in masks else frozenset().union(*masks)

    def _after_fork_in_parent(self) -> None:
        try:
            for sized in self._pools:
                sized.pool.after_fork(None)
                sized.mask = None
        finally:
            self._lock.release()

    def _after_fork_in_child(self) -> None:
        self._lock = threading.RLock()
        for claims in (self._caps, self.claims, self._wide, self._unclaimed):
            claims.clear()
        for sized in self._pools:
            if self._is_resting:
                sized.adopt(sized.pool.size())
            sized.pool.after_fork(sized.own)
            sized.given, sized.mask = sized.own, None
        self._is_resting = True


POOLS = Pools()

if hasattr(os, "register_at_fork"):
    # A fork ends OpenBLAS's threads, so it must not come while they are being bound.
    os.register_at_fork(
        before=lambda: POOLS._lock.acquire(),
        after_in_parent=POOLS._after_fork_in_parent,
        after_in_child=POOLS._after_fork_in_child,
    )

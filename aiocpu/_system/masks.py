"""The CPUs that the process was given, and blocks that narrow one thread's share of them."""

import contextlib
import os
import threading
from collections.abc import Collection, Iterator

from . import CAN_PIN, get_mask, get_process_mask, lift_mask, set_mask
from .locking import call_locked
from .openmp_places import before_openmp_bound

_lock = threading.RLock()
# By thread id: the mask from before `confined`, and the masks of its open blocks. The process's id
# is its main thread's on Linux, and no thread's on Windows, where a process has a mask of its own.
_confinements: dict[int, tuple[set[int], list[frozenset[int]]]] = {}
_had_no_mask: set[int] = set()  # those of them that had all the CPUs of their cpuset


def process_mask() -> set[int] | None:
    """The CPUs that the process was given, ignoring `confined`."""

    def read() -> set[int] | None:
        confinement = _confinements.get(os.getpid())
        return set(confinement[0]) if confinement else get_process_mask()

    mask = call_locked(_lock, read)
    return mask and before_openmp_bound(mask)


def assume_process_mask(cpus: Collection[int]) -> None:
    """In a companion, whose main thread is pinned for it."""
    _confinements[os.getpid()] = (set(cpus), [frozenset(cpus)])


def widen_this_thread() -> None:
    """Shed the mask inherited from a pinned or confined creator."""
    # Finding OpenMP's places takes a descriptor, and callers wait for the thread that this begins.
    with contextlib.suppress(OSError):
        if mask := process_mask():
            set_mask(mask)


@contextlib.contextmanager
def confined(cpus: frozenset[int]) -> Iterator[str | None]:
    """Hold the calling thread to ``cpus``, and yield why that failed, or None.

    Tasks on one thread may leave their blocks in any order; the newest open block rules.
    """
    thread_id = threading.get_native_id()

    def enter() -> tuple[set[int], list[frozenset[int]], str | None]:
        before, masks = _confinements.setdefault(thread_id, (get_mask() or set(), []))
        masks.append(cpus)
        if len(masks) == 1 and _has_no_mask(before):
            _had_no_mask.add(thread_id)
        return before, masks, set_mask(cpus) if CAN_PIN else None

    def leave() -> None:
        del masks[max(i for i, mask in enumerate(masks) if mask == cpus)]
        # Its cpuset may have changed meanwhile, so what it had before is not always what it is due.
        if masks or not (thread_id in _had_no_mask and lift_mask(thread_id)):
            set_mask(masks[-1] if masks else before, thread_id)
        if not masks:
            _confinements.pop(thread_id, None)
            _had_no_mask.discard(thread_id)

    before, masks, failure = call_locked(_lock, enter)
    try:
        yield failure
    finally:
        call_locked(_lock, leave)


def _has_no_mask(own: set[int]) -> bool:
    """Whether nothing but its cpuset limits the calling thread, whose CPUs are ``own``."""
    try:
        return lift_mask() and get_mask() == own
    finally:
        set_mask(own)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _confinements.clear()
    _had_no_mask.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

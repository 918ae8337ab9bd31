"""CPU masks of threads, where the OS has them."""

import contextlib
import os
import threading
from collections.abc import Collection, Iterator

_lock = threading.Lock()
# By thread id: the mask from before `confined`, and the masks of its open blocks.
_confinements: dict[int, tuple[set[int], list[frozenset[int]]]] = {}


def get_mask(thread_id: int = 0) -> set[int] | None:
    try:
        return os.sched_getaffinity(thread_id)
    except (AttributeError, OSError):
        return None


def set_mask(cpus: Collection[int], thread_id: int = 0) -> str | None:
    """Hold a thread (0 is the caller) to ``cpus``. Return why that failed, or None."""
    if not hasattr(os, "sched_setaffinity"):
        return "this system has no thread affinity"
    if not cpus:
        return "this process may not use them"
    try:
        os.sched_setaffinity(thread_id, cpus)
    except OSError as error:
        return f"the OS refused ({error})"
    return None


def process_mask() -> set[int] | None:
    """The CPUs that the process was given: its main thread's, ignoring `confined`."""
    with _lock:
        confinement = _confinements.get(os.getpid())
        return set(confinement[0]) if confinement else get_mask(os.getpid())


@contextlib.contextmanager
def confined(cpus: frozenset[int]) -> Iterator[str | None]:
    """Hold the calling thread to ``cpus``, and yield why that failed, or None.

    Tasks on one thread may leave their blocks in any order; the newest open block rules.
    """
    thread_id = threading.get_native_id()
    with _lock:
        before, masks = _confinements.setdefault(thread_id, (get_mask() or set(), []))
        masks.append(cpus)
        failure = set_mask(cpus)
    try:
        yield failure
    finally:
        with _lock:
            del masks[max(i for i, mask in enumerate(masks) if mask == cpus)]
            set_mask(masks[-1] if masks else before, thread_id)
            if not masks:
                _confinements.pop(thread_id, None)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    _confinements.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

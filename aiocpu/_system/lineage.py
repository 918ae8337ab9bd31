"""Tell which threads and processes descend from a worker. Without Linux's /proc, none do.

The kernel does not say who started a thread. But a thread inherits its creator's blocked signals,
as it does its mask and nice value. So workers block one that Linux never sends, as a mark.
"""

import contextlib
import io
import math
import os
import signal
import sys
import time
from typing import NamedTuple

from .green import is_carrier

_MARK: int | None = getattr(signal, "SIGSTKFLT", None)
CAN_TRACE = _MARK is not None


class Descendant(NamedTuple):
    mask: frozenset[int]
    nice: int


def mark_this_thread(is_marked: bool = True) -> None:
    if sys.platform != "win32" and _MARK is not None and not is_carrier():
        signal.pthread_sigmask(signal.SIG_BLOCK if is_marked else signal.SIG_UNBLOCK, [_MARK])


def descendant(thread_id: int) -> Descendant | None:
    """None unless the thread is alive and has the mark."""
    if (sys.platform != "linux" and sys.platform != "android") or _MARK is None:
        return None
    status = read_status(thread_id)
    blocked = number_in(status.get(b"SigBlk", b""), base=16) or 0  # gVisor does not tell.
    # A thread that is ending has let go of its memory.
    if b"VmSize" not in status or not blocked >> _MARK - 1 & 1:
        return None
    try:
        nice = os.getpriority(os.PRIO_PROCESS, thread_id)
        return Descendant(frozenset(os.sched_getaffinity(thread_id)), nice)
    except (AttributeError, OSError):  # A Python build may lack the call.
        return None


def threads_of(process: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{process}/task")))
    except OSError:
        return []


def children_of(process: int, thread_id: int) -> list[int]:
    return list(map(int, _read(f"/proc/{process}/task/{thread_id}/children").split()))


def descendants_of(process: int) -> list[int]:
    found = [process]
    for parent in found:
        found += [child for thread in threads_of(parent) for child in children_of(parent, thread)]
    return found[1:]


def age_of(process: int) -> float:
    """The seconds since it started, rounded down to the kernel's ticks; infinite if unknown."""
    ticks = number_in(_read(f"/proc/{process}/stat").rpartition(b") ")[2], 19)
    if (sys.platform != "linux" and sys.platform != "android") or ticks is None:
        return math.inf
    try:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK")
    except (AttributeError, OSError):
        return math.inf


def set_nice(thread_id: int, nice: int) -> bool:
    """Return False if that is not allowed, as lowering it usually is not."""
    if sys.platform != "linux" and sys.platform != "android":
        return False
    try:
        with contextlib.suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, thread_id, nice)
    except OSError:
        return False
    return True


def read_status(thread_id: int | str) -> dict[bytes, bytes]:
    lines = _read(f"/proc/{thread_id}/status").splitlines()
    return {key: value for key, _, value in (line.partition(b":") for line in lines)}


def number_in(text: bytes, index: int = 0, base: int = 10) -> int | None:
    """One of its words, if that is there. Sandboxes imitate /proc, and leave parts of it out."""
    try:
        return int(text.split()[index], base)
    except (IndexError, ValueError):
        return None


def _read(path: str) -> bytes:
    try:
        with io.FileIO(path) as file:  # Not `open`, which users' tests often mock.
            return file.read()
    except OSError:
        return b""

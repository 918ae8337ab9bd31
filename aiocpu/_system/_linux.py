"""Linux. Sandboxes and some Python builds lack a few of its calls, which then count as refused."""

import contextlib
import ctypes
import os
import socket
import sys
import time
from collections.abc import Collection
from functools import cache, partial

from . import _portable, lineage, refusals, seccomp
from .bell import Bell
from .quality import Quality

assert sys.platform == "linux" or sys.platform == "android"

# Any lower and bulk work shows in requests' p95; any higher and a starved thread that holds the
# GIL stalls the loop for longer. docs/performance.md has the measurements.
NICE_INCREMENT = 13

_SHORT_SLICE_NANOSECONDS = 100_000  # the least that Linux grants
_RESET_ON_FORK = 1
_TICK_SECONDS = 0.01
_EVERY_CPU = b"\xff" * 1024  # as many as Linux can be built for


def _clock_of(number: int, *, is_process: bool) -> int:
    """The kernel's numbering of CPU clocks, which Python offers only for live threads."""
    return ~number << 3 | (2 if is_process else 6)


def _try_thread_clock() -> tuple[bool, float]:
    """Whether there is one, and its step. gVisor's moves in ticks, yet reports nanoseconds."""
    try:
        readings = {time.clock_gettime_ns(_clock_of(0, is_process=False)) for _ in range(5)}
    except OSError:
        return False, 0.0
    return True, _TICK_SECONDS if len(readings) <= 2 else 0.0


CAN_PIN = True
HAS_QUALITY = False
HAS_THREAD_CLOCKS, CLOCK_STEP = _try_thread_clock()

look_at_limits_again = seccomp.look_again

# The main thread's mask when another's was last lifted, and the CPUs which that one then had.
_last_lifted: tuple[set[int] | None, set[int]] = None, set()


def current_cpu() -> int | None:
    """The calling thread's, where that helps an urgent one to wake. It is no system call."""
    return int(_libc_with_gil().sched_getcpu())


def get_mask(thread_id: int = 0) -> set[int] | None:
    try:
        return os.sched_getaffinity(thread_id)
    except (AttributeError, OSError):
        return None


def get_process_mask() -> set[int] | None:
    """Linux has masks for threads only. The main one's is what `taskset` and cpusets give."""
    return get_mask(os.getpid())


def set_mask(cpus: Collection[int], thread_id: int = 0, near: int | None = None) -> str | None:
    """Hold a thread (0 is the caller) to ``cpus``. Return why that failed, or None.

    Where a mask cannot hold them all, it holds those around CPU ``near``.
    """
    if not cpus:
        return "this process may not use them"
    if (wanted := set(cpus)) == get_mask(thread_id):
        return None
    if not seccomp.allows("mask"):
        return refusals.FILTERED
    if _lifting_gives(wanted, thread_id):
        return None
    try:
        os.sched_setaffinity(thread_id, wanted)
    except (AttributeError, OSError) as error:
        return f"the OS refused ({error})"
    return None


def lift_mask(thread_id: int = 0) -> bool:
    """Let a thread have all the CPUs of its cpuset, now and later. Return whether that worked.

    Since 6.2, Linux remembers the mask that was last asked for, and new threads and processes
    inherit that. If it named just today's CPUs, none of them would get those that are added later.
    """
    return seccomp.allows("mask") and not _libc_with_gil().sched_setaffinity(
        thread_id, ctypes.c_size_t(len(_EVERY_CPU)), _EVERY_CPU
    )


def _lifting_gives(wanted: set[int], thread_id: int) -> bool:
    """Lift the mask if ``wanted`` may be all that there is, and return whether it was.

    Only trying tells a cpuset from `taskset`. Under `taskset` the thread then has too many CPUs for
    a moment, so that is not tried again until the process's mask has changed.
    """
    global _last_lifted
    process = get_process_mask()
    if not process or not process <= wanted:
        return False
    if (process == _last_lifted[0] and wanted < _last_lifted[1]) or not lift_mask(thread_id):
        return False
    _last_lifted = process, (found := get_mask(thread_id) or set())
    return found == wanted


def lower_priority() -> tuple[int, int] | None:
    """Make this thread give way to the others, and return its nice values before and after.

    It needs no privilege, but undoing it does.
    """
    with contextlib.suppress(OSError):
        if seccomp.allows("nice"):
            return os.nice(0), os.nice(NICE_INCREMENT)
    return None


def set_quality(quality: Quality, *, is_low: bool = False) -> None:
    """Give this thread a QoS class. With ``is_low``, it has had `lower_priority`."""


class _SchedAttr(ctypes.Structure):
    _fields_ = (
        *(("size", ctypes.c_uint32), ("policy", ctypes.c_uint32), ("flags", ctypes.c_uint64)),
        *(("nice", ctypes.c_int32), ("priority", ctypes.c_uint32), ("runtime", ctypes.c_uint64)),
        *(("deadline", ctypes.c_uint64), ("period", ctypes.c_uint64)),
    )


def set_short_slice(is_short: bool) -> None:
    """Give this thread a short time slice, or the usual one again. It needs no privilege.

    A thread that wakes on a busy core waits for the running one's slice to end, which takes some
    milliseconds, unless its own slice is shorter. It gets no more CPU time for that, only sooner.
    """
    if (number := seccomp.SCHED_SETATTR) is None or not seccomp.allows("slice"):
        return
    syscall, found, word = _libc_with_gil().syscall, _SchedAttr(), ctypes.c_long
    if syscall(word(number + 1), word(0), ctypes.byref(found), word(ctypes.sizeof(found)), word(0)):
        return
    # Before 6.12, Linux reports no slice, and would grant none. The flag that keeps new threads and
    # processes from inheriting it would also take a raised priority from them.
    if found.runtime and found.policy == os.SCHED_OTHER and found.nice >= 0:
        found.flags, found.runtime = _RESET_ON_FORK, _SHORT_SLICE_NANOSECONDS if is_short else 0
        syscall(word(number), word(0), ctypes.byref(found), word(0))


def cpu_seconds(number: int, *, is_process: bool) -> float:
    """The CPU time of one of our threads, or of a process; 0 if it has gone."""
    try:
        return time.clock_gettime(_clock_of(number, is_process=is_process))
    except OSError:
        return 0.0


def is_running(thread_id: int) -> bool:
    """Whether a thread of any process is on a core, or waits for one."""
    return _read_with_gil(thread_id, b"stat").rpartition(b") ")[2].startswith(b"R")


def running_on_host() -> int:
    """How many threads of all processes are on a core, or wait for one; 0 if unknown."""
    return lineage.number_in(_read_file_with_gil(b"/proc/loadavg").replace(b"/", b" "), 3) or 0


def seconds_preempted(thread_id: int) -> float:
    """How long it has waited for a core, up to the last time that it got one; 0 if unknown."""
    return (lineage.number_in(_read_with_gil(thread_id, b"schedstat"), 1) or 0) / 1e9


def has_children(thread_id: int) -> bool:
    return bool(_read_with_gil(thread_id, b"children"))


def sleep_with_gil(seconds: float) -> None:
    _libc_with_gil().usleep(int(seconds * 1e6))


def _read_with_gil(thread_id: int, name: bytes) -> bytes:
    return _read_file_with_gil(b"/proc/%d/task/%d/%s" % (thread_id, thread_id, name))


def _read_file_with_gil(path: bytes) -> bytes:
    """Giving the GIL up would change the states of threads, and getting it back can take 5 ms."""
    libc, buffer = _libc_with_gil(), ctypes.create_string_buffer(96)
    if (descriptor := libc.open(path, os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return b""
    try:
        libc.read(descriptor, buffer, ctypes.c_size_t(len(buffer)))
        return buffer.value
    finally:
        libc.close(descriptor)


@cache
def _libc_with_gil() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


def library_stamp() -> int | None:
    """How much library code is mapped, which changes when a library is loaded."""
    size = lineage.number_in(lineage.read_status("self").get(b"VmLib", b""))
    return size << 10 if size else None  # A sandbox that does not count it may say 0.


def claim_name(name: str) -> contextlib.ExitStack | None:
    """Hold ``name`` against the host's other processes until the result is closed, if it is free.

    It is an abstract socket's: nothing listens, no file is left, and it lapses with the process.
    The GIL is kept, since other processes wait while this one tries hundreds of names.
    """
    libc, kind = _libc_with_gil(), socket.SOCK_STREAM | socket.SOCK_CLOEXEC
    address = socket.AF_UNIX.to_bytes(2, sys.byteorder) + b"\0" + name.encode()
    if (descriptor := libc.socket(socket.AF_UNIX, kind, 0)) < 0:
        return None
    if libc.bind(descriptor, address, len(address)) < 0:
        libc.close(descriptor)
        return None
    claim = contextlib.ExitStack()
    claim.callback(libc.close, descriptor)
    return claim


def open_bell() -> Bell | None:
    try:
        fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
    except (AttributeError, OSError):
        return _portable.open_bell()
    return Bell(fd, fd, partial(os.eventfd_write, fd, 1), partial(os.eventfd_read, fd))

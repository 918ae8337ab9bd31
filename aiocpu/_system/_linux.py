"""Linux. Python builds on some C libraries lack a few of its calls, which then count as refused."""

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import socket
import stat
import time
from collections.abc import Collection
from functools import cache, partial
from typing import IO

from . import _portable, lineage
from .bell import Bell

# Any lower and bulk work shows in requests' p95; any higher and a starved thread that holds the
# GIL stalls the loop for longer. docs/performance.md has the measurements.
NICE_INCREMENT = 13

HAS_THREAD_CLOCKS = True

_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1


def get_mask(thread_id: int = 0) -> set[int] | None:
    try:
        return os.sched_getaffinity(thread_id)
    except (AttributeError, OSError):
        return None


def set_mask(cpus: Collection[int], thread_id: int = 0) -> str | None:
    """Hold a thread (0 is the caller) to ``cpus``. Return why that failed, or None."""
    if not cpus:
        return "this process may not use them"
    try:
        os.sched_setaffinity(thread_id, cpus)
    except (AttributeError, OSError) as error:
        return f"the OS refused ({error})"
    return None


def lower_priority() -> tuple[int, int] | None:
    """Make this thread give way to the others, and return its nice values before and after.

    It needs no privilege, but undoing it does.
    """
    with contextlib.suppress(OSError):
        return os.nice(0), os.nice(NICE_INCREMENT)
    return None


def cpu_seconds(number: int, *, is_process: bool) -> float:
    """The CPU time of one of our threads, or of a process; 0 if it has gone."""
    try:  # This is the kernel's numbering of CPU clocks, which Python offers only for live threads.
        return time.clock_gettime(~number << 3 | (2 if is_process else 6))
    except OSError:
        return 0.0


def is_running(thread_id: int) -> bool:
    """Whether a thread of any process is on a core, or waits for one."""
    return _read_with_gil(thread_id, b"stat").rpartition(b") ")[2].startswith(b"R")


def seconds_preempted(thread_id: int) -> float:
    """How long it has waited for a core, up to the last time that it got one; 0 if unknown."""
    fields = _read_with_gil(thread_id, b"schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0


def has_children(thread_id: int) -> bool:
    return bool(_read_with_gil(thread_id, b"children"))


def sleep_with_gil(seconds: float) -> None:
    _libc_with_gil().usleep(int(seconds * 1e6))


def _read_with_gil(thread_id: int, name: bytes) -> bytes:
    """Giving the GIL up would change the states of threads, and getting it back can take 5 ms."""
    libc, buffer = _libc_with_gil(), ctypes.create_string_buffer(96)
    path = b"/proc/%d/task/%d/%s" % (thread_id, thread_id, name)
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


def library_bytes() -> int | None:
    """How much library code is mapped, which changes when a library is loaded."""
    size = lineage.read_status("self").get(b"VmLib")
    return None if size is None else int(size.split()[0]) << 10


def claim_name(name: str) -> socket.socket | None:
    """Hold ``name`` against the host's other processes until the result is closed, if it is free.

    It is an abstract socket's: nothing listens, no file is left, and it lapses with the process.
    """
    with contextlib.suppress(OSError), contextlib.ExitStack() as unless_bound:
        claim = unless_bound.enter_context(socket.socket(socket.AF_UNIX))
        claim.bind(f"\0{name}")
        unless_bound.pop_all()
        return claim
    return None


def open_bell() -> Bell | None:
    if not hasattr(os, "eventfd"):
        return _portable.open_bell()
    fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
    return Bell(fd, fd, partial(os.eventfd_write, fd, 1), partial(os.eventfd_read, fd))


def anonymous_file(size: int) -> IO[bytes]:
    """It is in memory, needs no writable folder, and is not bound by the size of /dev/shm."""
    create = getattr(_libc_with_gil(), "memfd_create", None)  # conda's Python has none in `os`.
    if create is None or (descriptor := create(b"aiocpu", _MFD_CLOEXEC)) < 0:
        return _portable.anonymous_file(size)
    file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
    file.truncate(size)
    return file


def open_mapped_file(address: int, flags: int) -> tuple[int, int, str | None] | None:
    """The file that is mapped there: a descriptor, the offset, and its path if that opens it.

    None if the map is private, or has no file. It raises NotImplementedError if it cannot tell.
    """
    while (found := _mapped_at(address)) is not None:
        name, inode, offset = found
        descriptor, path = _open_by_name(name, flags), os.fsdecode(name)
        if descriptor is None:
            descriptor, path = _copy_descriptor(name, inode, flags), ""  # mmap keeps one open.
        status = None if descriptor is None else os.fstat(descriptor)
        # Overlays number their inodes anew. If it still has that name, it had it meanwhile.
        is_settled = (status and status.st_ino == inode) or _mapped_at(address) == found
        if is_settled and descriptor is not None and status and stat.S_ISREG(status.st_mode):
            return descriptor, offset, path or None
        if descriptor is not None:
            os.close(descriptor)
        if is_settled:
            break
    return None


def _mapped_at(address: int) -> tuple[bytes, int, int] | None:
    """The name, inode and offset of a shared map's file."""
    try:
        with open("/proc/self/maps", "rb") as lines:
            line = next(each for each in lines if int(each.split()[0].split(b"-")[1], 16) > address)
    except (FileNotFoundError, PermissionError):
        raise NotImplementedError from None
    span, access, offset, _, inode, *name = line.rstrip(b"\n").split(None, 5)
    if not (access.endswith(b"s") and name):
        return None
    return name[0], int(inode), int(offset, 16) + address - int(span.split(b"-")[0], 16)


def _open_by_name(name: bytes, flags: int) -> int | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        if not name.endswith(b" (deleted)") and stat.S_ISREG(os.stat(name).st_mode):
            return os.open(name, flags)
    return None


def _copy_descriptor(name: bytes, inode: int, flags: int) -> int | None:
    def is_it(number: int) -> bool:
        link = os.readlink(b"/proc/self/fd/%d" % number).replace(b"\n", rb"\012")
        is_allowed = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE in (flags, os.O_RDWR)
        return link == name and is_allowed and os.fstat(number).st_ino == inode

    for number in map(int, os.listdir("/proc/self/fd")):
        try:
            if not is_it(number):
                continue
            copy = os.dup(number)
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise
            continue  # It has just been closed.
        if is_it(copy):
            return copy
        os.close(copy)
    return None


def die_with(parent: int) -> None:
    """End this process when ``parent`` does, even in the middle of a call."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)

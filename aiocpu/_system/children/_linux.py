"""Linux: memory without a file's name, the files behind maps, and the parent's death signal."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import signal
import stat
import sys
from collections.abc import Callable
from typing import IO

from . import _posix

assert sys.platform == "linux" or sys.platform == "android"

CAN_FIND_MAPS = IS_LIKE_A_THREAD = True

_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1


def anonymous_file(size: int) -> IO[bytes]:
    """It is in memory, needs no writable folder, and is not bound by the size of /dev/shm."""
    create = getattr(ctypes.PyDLL(None), "memfd_create", None)  # conda's Python has none in `os`.
    if create is None or (descriptor := create(b"aiocpu", _MFD_CLOEXEC)) < 0:
        return _posix.anonymous_file(size)
    file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
    file.truncate(size)
    return file


def open_mapped_file(address: int, flags: int) -> tuple[int, int, str | None] | None:
    """It reads /proc, and raises NotImplementedError without that."""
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


def shared_address_test() -> Callable[[int], bool] | None:
    try:
        with open("/proc/self/maps", "rb") as file:
            spans = re.findall(rb"(?m)^(\w+)-(\w+) .w.s", file.read())
    except (FileNotFoundError, PermissionError):
        return None
    shared = [range(int(start, 16), int(stop, 16)) for start, stop in spans]
    return lambda address: any(address in span for span in shared)


def _mapped_at(address: int) -> tuple[bytes, int, int] | None:
    """The name, inode and offset of a shared map's file."""
    try:
        with open("/proc/self/maps", "rb") as lines:
            line = next(each for each in lines if int(each.split()[0].split(b"-")[1], 16) > address)
    except (FileNotFoundError, PermissionError, StopIteration):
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

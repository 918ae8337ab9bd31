"""Windows: memory and files go by name, and what is in use cannot be deleted."""

import _winapi
import mmap
import msvcrt
import os
import sys
import threading
from collections.abc import Callable
from ctypes import Structure, byref, c_size_t, c_void_p, c_wchar_p, sizeof

from ..kernel32 import DWORD, HANDLE, declare, last_error

assert sys.platform == "win32"

CAN_FIND_MAPS = IS_LIKE_A_THREAD = False
KILLED = 0xC0000120  # STATUS_CANCELLED, the exit code of a companion that we end

_SHARE_ALL = 0x7  # With less, a temporary file could not be opened again.
_INODE_BITS = 128
_STATUSES = {
    0xC0000005: "access violation",
    0xC0000006: "a mapped file could not be read",
    0xC0000017: "out of memory",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    KILLED: "killed",
    0xC000012D: "out of memory",
    0xC0000135: "a DLL was not found",
    0xC000013A: "Ctrl-C, or its console was closed",
    0xC0000142: "a DLL could not be initialised",
    0xC0000374: "heap corruption",
    0xC0000409: "abort, or a failed safety check",
    0xE06D7363: "uncaught C++ exception",
}
_LOWEST_OWN_CODE = -0xFFFF  # Programs exit with -1 and the like, which is no status.
_ELSEWHERE = os.environ.get("SYSTEMROOT", os.sep)  # a folder that nobody will want to delete

# `_winapi.CreateFile` takes only ASCII paths in Python 3.11.
_create_file = declare(
    "CreateFileW", HANDLE, c_wchar_p, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE
)


def create_memory(size: int) -> tuple[mmap.mmap, str]:
    """Shared memory, and its name. Both go with the last map of it, however processes end."""
    name = f"aiocpu-{os.urandom(16).hex()}"
    return mmap.mmap(-1, size, name), name


def open_memory(name: str, size: int) -> mmap.mmap:
    """Another map of it. If it had gone, `mmap` alone would make new memory of that name."""
    handle = _winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name)
    try:
        return mmap.mmap(-1, size, name)
    finally:
        _winapi.CloseHandle(handle)


def open_file(path: str, flags: int) -> int:
    """It leaves others free to do with the file what they could before."""
    access = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if flags & os.O_RDWR else 0)
    handle = _create_file(path, access, _SHARE_ALL, None, _winapi.OPEN_EXISTING, 0, None)
    if handle == HANDLE(-1).value:
        error = last_error()
        error.filename = path
        raise error
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        _winapi.CloseHandle(handle)
        raise


def identify_file(descriptor: int, path: str | None) -> tuple[int, int]:
    """The path is part of its number, since WebDAV and some other drives give every file 0."""
    status = os.fstat(descriptor)
    return status.st_dev, int.from_bytes(os.fsencode(path or "")) << _INODE_BITS | status.st_ino


def open_mapped_file(address: int, flags: int) -> tuple[int, int, str | None] | None:
    """Windows does not tell at which offset a map begins."""
    raise NotImplementedError


class _MemoryFacts(Structure):
    """MEMORY_BASIC_INFORMATION. On 64 bits, alignment skips its PartitionId."""

    _fields_ = (
        *(("base", c_void_p), ("allocation_base", c_void_p), ("allocation_protection", DWORD)),
        *(("size", c_size_t), ("state", DWORD), ("protection", DWORD), ("type", DWORD)),
    )


_query_memory = declare("VirtualQuery", c_size_t, c_void_p, c_void_p, c_size_t, keeps_gil=True)
_MEM_MAPPED, _PAGE_READWRITE = 0x40000, 0x4


def shared_address_test() -> Callable[[int], bool] | None:
    def is_shared(address: int) -> bool:
        _query_memory(address, byref(facts := _MemoryFacts()), sizeof(facts))
        return bool((facts.type, facts.allocation_protection) == (_MEM_MAPPED, _PAGE_READWRITE))

    return is_shared


def die_with(parent: int) -> None:
    """Its job sees to that."""


def leave_signals_to_the_parent() -> Callable[[], None]:
    """A service's stop reaches only its main process."""
    return lambda: None


def start_tracker() -> None:
    """Windows needs none."""


def describe_exit(code: int) -> str:
    """A crash leaves its NTSTATUS as the exit code."""
    if code >= _LOWEST_OWN_CODE:
        return f"exited with code {code}"
    meaning = _STATUSES.get(status := code & 0xFFFFFFFF)
    return f"ended with status 0x{status:08X}{f' ({meaning})' if meaning else ''}"


def identify_folder() -> object:
    """By name, since a companion enters it anew for each request."""
    return os.getcwd()


class Folder:
    """As `_posix.Folder`. Nobody can delete or rename a folder that a process is in."""

    def __init__(self) -> None:
        self._path = os.getcwd()

    def stay(self) -> None:
        """The present folder is the one to come back to."""
        self._path = os.getcwd()

    def come_back(self) -> None:
        """If it has been deleted, that fails the request."""
        os.chdir(self._path)

    def vacate(self) -> None:
        """Unless an item has left a thread, which may go on using relative paths."""
        if threading.active_count() == 1:
            os.chdir(_ELSEWHERE)

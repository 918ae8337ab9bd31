"""Windows: a companion is in a job object of its own, with all that it starts.

Only the parent has a handle to the job, and the kernel kills the job when that closes. A companion
is given its orders after it has joined. If the parent dies before, it finds their pipe closed, and
exits. So there is no moment at which it can be orphaned.
"""

import _winapi
import contextlib
import ctypes
import mmap
import msvcrt
import multiprocessing
import os
import signal
import struct
import subprocess
import sys
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p
from multiprocessing import reduction
from typing import Any

from ..kernel32 import DWORD, HANDLE, THIS_PROCESS, close_handle, declare, last_error

assert sys.platform == "win32"

from ._pipe import Link, open_pipe  # noqa: E402 - Elsewhere, type checkers find them empty.
from ._windows import KILLED, create_memory, open_memory  # noqa: E402

_EXTENDED_LIMITS = 9
# JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set.
_LIMITS = struct.Struct("16xI124x" if struct.calcsize("P") == 8 else "16xI92x")
_KILL_ON_CLOSE = 0x2000
# A crash shows no dialog, which would wait for a click. An item may ask to start a process outside.
_USUAL_LIMITS = 0x400 | 0x800
_ADOPT_PROCESS = 0x101  # the rights to set its quota and to end it
_NO_BUSY_CURSOR = 0x80
_DYING_SECONDS = 1.0

_create_job = declare("CreateJobObjectW", HANDLE, c_void_p, c_void_p)
_set_job = declare("SetInformationJobObject", c_int, HANDLE, c_int, c_char_p, DWORD)
_assign = declare("AssignProcessToJobObject", c_int, HANDLE, HANDLE)
_end_job = declare("TerminateJobObject", c_int, HANDLE, DWORD)
_get_priority_class = declare("GetPriorityClass", DWORD, HANDLE)
_get_console_code_page = declare("GetConsoleCP", DWORD)


class _Job:
    """Its handle closes with its last reference, so a late `kill` cannot meet a reused one."""

    def __init__(self) -> None:
        if not (handle := _create_job(None, None)):
            raise last_error()
        self.handle = handle
        weakref.finalize(self, close_handle, handle).atexit = False
        self.limit(_USUAL_LIMITS | _KILL_ON_CLOSE)

    def limit(self, flags: int) -> None:
        if not _set_job(self.handle, _EXTENDED_LIMITS, _LIMITS.pack(flags), _LIMITS.size):
            raise last_error()


class Process:
    """A companion, as its parent sees it."""

    def __init__(
        self, popen: subprocess.Popen[bytes], job: _Job, lent: contextlib.ExitStack
    ) -> None:
        self.popen = popen
        self._job: _Job | None = job
        self._lent = lent  # what it fetches from this process as it starts

    def kill(self) -> None:
        """From any thread. What it has started goes with it."""
        if (job := self._job) is not None:
            _end_job(job.handle, KILLED)

    def bury(self) -> int:
        """Make sure that it has ended. Return its exit code, which is negative for a crash."""
        self.kill()
        return ctypes.c_int32(self.popen.wait()).value

    def release(self) -> None:
        """It has ended. What it has left running goes on."""
        job, self._job = self._job, None
        if job is not None:
            job.limit(_USUAL_LIMITS)
        self._lent.close()


def start(
    make_command: Callable[..., list[Any]],
    make_orders: Callable[[tuple[Any, ...]], bytes],
    environment: dict[str, str],
    memory_bytes: int,
    *,
    is_low: bool,
) -> tuple[Process, Link, mmap.mmap]:
    """As `_group.start`. The process inherits no handles but for its input and output."""
    job, (memory, name) = _Job(), create_memory(memory_bytes)
    with contextlib.ExitStack() as unless_started, contextlib.ExitStack() as handed_over:
        lent = unless_started.enter_context(contextlib.ExitStack())
        lent.enter_context(open_memory(name, memory_bytes))
        ours, theirs = open_pipe()
        unless_started.callback((link := Link(ours, theirs)).close)
        lent.callback(link.close_far_end)
        orders = make_orders((theirs, name, memory_bytes))
        # They must all fit. As we keep both ends, a write would wait for a dead reader.
        readable, writable = _winapi.CreatePipe(None, len(orders) + mmap.PAGESIZE)
        lent.callback(close_handle, readable)
        pipe = handed_over.enter_context(open(msvcrt.open_osfhandle(writable, 0), "wb"))
        command = make_command(parent_pid=os.getpid(), pipe_handle=readable)
        popen = unless_started.enter_context(_spawn(command, environment, is_low))
        unless_started.callback(popen.kill)
        _adopt(popen, job)
        pipe.write(orders)
        unless_started.pop_all()
    return Process(popen, job, lent), link, memory


def _spawn(
    command: list[Any], environment: dict[str, str], is_low: bool
) -> subprocess.Popen[bytes]:
    # A virtual environment's python.exe only launches the real one, whose id and CPU time we want.
    base = vars(sys)["_base_executable"]
    is_ours = os.path.normcase(command[0]) == os.path.normcase(sys.executable)
    is_launcher = is_ours and os.path.normcase(base) != os.path.normcase(sys.executable)
    if is_launcher and not getattr(sys, "frozen", False):
        command = [base, *command[1:]]
        environment = environment | {"__PYVENV_LAUNCHER__": sys.executable}
    flags = subprocess.CREATE_NEW_PROCESS_GROUP  # which ignores Ctrl-C
    if not _get_console_code_page():  # We have no console to share, so it would open its own.
        flags |= subprocess.DETACHED_PROCESS  # A hidden one would be a process, in our folder.
    if is_low and _get_priority_class(THIS_PROCESS) != subprocess.IDLE_PRIORITY_CLASS:
        flags |= subprocess.BELOW_NORMAL_PRIORITY_CLASS
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=_output(1),
        stderr=_output(2),
        env=environment,
        creationflags=flags,
        startupinfo=subprocess.STARTUPINFO(dwFlags=_NO_BUSY_CURSOR),
    )


def _output(descriptor: int) -> int:
    """Under pythonw there is none, and `subprocess` would give it a broken pipe to print to."""
    try:
        os.fstat(descriptor)
    except OSError:
        return subprocess.DEVNULL
    return descriptor


def _adopt(popen: subprocess.Popen[bytes], job: _Job) -> None:
    """If it has died already, that is noticed at the first request."""
    process = _winapi.OpenProcess(_ADOPT_PROCESS, False, popen.pid)
    failure = None if _assign(job.handle, process) else last_error()
    close_handle(process)
    if failure is not None:
        try:
            popen.wait(_DYING_SECONDS)
        except subprocess.TimeoutExpired:
            raise failure from None


def connect(stream: int, name: str, memory_bytes: int) -> tuple[Link, mmap.mmap]:
    """In the new process: its end of the stream, and the memory."""
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)  # Ctrl-Break reaches every group on a console.
    parent = multiprocessing.parent_process()
    assert parent is not None
    stream = reduction.duplicate(stream, source_process=parent.sentinel)
    return Link(stream), open_memory(name, memory_bytes)

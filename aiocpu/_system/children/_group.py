"""POSIX: a companion leads a process group, and inherits descriptors."""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import IO, Any

from ..lineage import descendants_of

assert sys.platform != "win32"

from ._posix import start_tracker  # noqa: E402 - On Windows, type checkers find these empty.
from ._socket import Link  # noqa: E402
from ._spawn import Child, spawn  # noqa: E402

if sys.platform == "linux" or sys.platform == "android":
    from ._linux import anonymous_file
else:
    from ._posix import anonymous_file


class Process:
    """A companion, as its parent sees it."""

    def __init__(self, popen: Child | subprocess.Popen[bytes], sentinel: IO[bytes]) -> None:
        self.popen = popen
        self._sentinel = sentinel  # a pipe, by whose end its `parent_process()` sees ours
        self._has_been_signalled = False

    def kill(self) -> None:
        """From any thread. What it has started goes with it."""
        if not self._has_been_signalled:  # Else `bury` could orphan them before they are listed.
            # Some leave the group, as the `timeout` command does. Their parent must still live.
            others = descendants_of(self.popen.pid) if self.popen.returncode is None else []
            for target in (-self.popen.pid, *others):
                # macOS gives EPERM for a group of zombies.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(target, signal.SIGKILL)
            self._has_been_signalled = True

    def bury(self) -> int:
        """Make sure that it has ended. Return its exit code, or minus a signal's number."""
        self.kill()
        self.popen.kill()  # It may have left its group.
        return self.popen.wait()

    def release(self) -> None:
        """It has ended, or this is a forked child. What it has left running goes on."""
        self._sentinel.close()


def start(
    make_command: Callable[..., list[Any]],
    make_orders: Callable[[tuple[Any, ...]], bytes],
    environment: dict[str, str],
    memory_bytes: int,
    *,
    is_low: bool,
) -> tuple[Process, Link, mmap.mmap]:
    """Start a process, with a stream to it and memory that both have.

    ``make_command`` takes the arguments of multiprocessing's `spawn_main`, which then reads the
    orders. ``make_orders`` takes those of `connect`.
    """
    tracker = start_tracker()
    with contextlib.ExitStack() as unless_started, contextlib.ExitStack() as handed_over:
        ours, theirs = socket.socketpair()
        link = Link(unless_started.enter_context(ours), is_parent=True)
        handed_over.enter_context(theirs)
        file = handed_over.enter_context(anonymous_file(memory_bytes))
        memory = unless_started.enter_context(mmap.mmap(file.fileno(), memory_bytes))
        descriptors = theirs.fileno(), file.fileno(), tracker
        orders = memoryview(make_orders((*descriptors, memory_bytes)))
        readable, writable = os.pipe()
        handed_over.callback(os.close, readable)
        pipe = unless_started.enter_context(open(writable, "wb", buffering=0))
        command = make_command(tracker_fd=tracker, pipe_handle=readable)
        popen = _start_in_a_group(command, (*descriptors, readable), environment)
        unless_started.pop_all()
    with contextlib.suppress(BrokenPipeError):  # Its death is noticed at the first request.
        while orders:
            orders = orders[pipe.write(orders) :]
    return Process(popen, pipe), link, memory


def _start_in_a_group(
    command: list[Any], passed: tuple[int, ...], environment: dict[str, str]
) -> Child | subprocess.Popen[bytes]:
    """A group, so that Ctrl-C is the parent's, and a kill reaches what an item has started.

    Not a session, which Linux would make an autogroup of, where nice counts for nothing.
    """
    if (pid := spawn(command, passed, environment, is_apart=True)) is not None:
        return Child(pid)
    return subprocess.Popen(
        command, stdin=subprocess.DEVNULL, pass_fds=passed, env=environment, process_group=0
    )


def connect(stream: int, file: int, tracker: int, memory_bytes: int) -> tuple[Link, mmap.mmap]:
    """In the new process: its end of the stream, and the memory."""
    memory = mmap.mmap(file, memory_bytes)
    os.close(file)
    link = Link(socket.socket(fileno=stream), is_parent=False)
    # A child that kept them open would hide this process's death, or outlive the parent's.
    for descriptor in (stream, tracker):
        os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=link.disown)
    # Its group is not the terminal's foreground one, so touching the terminal would stop it.
    for number in (signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)
    return link, memory

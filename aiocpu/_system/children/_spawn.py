"""POSIX: start a program without a fork.

`subprocess` and `multiprocessing` fork on every system but Linux, and under gevent there too. A
fork runs the handlers of C libraries, unheard by Python's hooks. OpenBLAS's handler ends its
threads, so a product that is running on another thread never returns. posix_spawn runs no handlers.
"""

import contextlib
import errno
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._clock import monotonic

assert sys.platform != "win32"

import posix  # noqa: E402 - gevent's versions in `os` work only on the main thread.

_FIRST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 0.0005, 0.02
_MAX_SCANNED = 1 << 16


class Child:
    """As much of `subprocess.Popen` as a companion needs. Any thread may use it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._reaping = threading.Lock()  # Once it is reaped, its id may be another process's.

    def poll(self) -> int | None:
        if self.returncode is None:
            with self._reaping:
                self._reap()
        return self.returncode

    def _reap(self) -> None:
        if self.returncode is None:
            try:
                pid, status = posix.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # The program ignores SIGCHLD, or reaps every child itself.
                pid, status = self.pid, 0
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)

    def wait(self, timeout: float | None = None) -> int:
        began, nap = monotonic(), _FIRST_NAP_SECONDS
        while (code := self.poll()) is None:
            if timeout is not None and monotonic() - began >= timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(nap)
            nap = min(2 * nap, _LONGEST_NAP_SECONDS)
        return code

    def kill(self) -> None:
        with self._reaping, contextlib.suppress(ProcessLookupError):
            self._reap()
            if self.returncode is None:
                os.kill(self.pid, signal.SIGKILL)


def spawn(
    command: Sequence[Any], passed: Iterable[int], environment: Mapping[str, str], *, is_apart: bool
) -> int | None:
    """Return its process id, or None if only a fork can start it.

    It has our standard streams and the ``passed`` descriptors, and no others. If it ``is_apart``,
    it leads a process group and has no input.
    """
    if not hasattr(posix, "posix_spawnp"):  # Android before 9
        return None
    actions: list[tuple[Any, ...]] = []
    if is_apart:
        actions.append((os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0))
    options: dict[str, Any] = {"setpgroup": 0} if is_apart else {}
    with contextlib.ExitStack() as closer:
        copies: dict[int, int] = {}
        # Only some C libraries make a descriptor inheritable by copying it onto itself.
        for descriptor in passed:
            copy = copies[descriptor] = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
            closer.callback(posix.close, copy)
            actions.append((os.POSIX_SPAWN_DUP2, copy, descriptor))
        for other in _inheritable(copy) - copies.keys():
            # Another thread may close it first, and on macOS closing it again would fail the start.
            actions += [(os.POSIX_SPAWN_DUP2, copy, other), (os.POSIX_SPAWN_CLOSE, other)]
        try:
            return posix.posix_spawnp(
                command[0], list(command), environment, file_actions=actions, **options
            )
        except OSError as error:
            if error.errno != errno.EBADF:  # An action cannot name a descriptor above some limit.
                raise
            return None


def _inheritable(known: int) -> set[int]:
    """But for the standard streams. ``known`` is open, so a list that lacks it is incomplete."""
    try:
        numbers: Sequence[int] = list(map(int, os.listdir("/dev/fd")))
    except OSError:
        numbers = ()
    found = set()
    for number in numbers if known in numbers else range(_MAX_SCANNED):
        with contextlib.suppress(OSError):
            if number > 2 and os.get_inheritable(number):
                found.add(number)
    return found

"""Find out, without dying of it, whether a seccomp filter forbids a call that we can do without.

A filter may kill the process that makes the call, as systemd's `SystemCallFilter=~@resources` does.
A process can see that it has a filter, but not what is in it, and most are harmless, like Docker's.
A child inherits the filter. So where there is one, a throw-away child makes each call first.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from typing import Literal

from . import lineage
from .locking import call_locked

assert sys.platform == "linux" or sys.platform == "android"

import posix  # noqa: E402 - gevent replaces the functions of `os` that start and await a child.

Call = Literal["mask", "nice", "slice"]

# Neither Python nor most C libraries wrap sched_setattr. These are its numbers on 64-bit systems,
# and sched_getattr has the next.
_NUMBERS = {"x86_64": 314, "aarch64": 274, "riscv64": 274, "powerpc64le": 355, "s390x": 345}
# They go by what Python was built for. Under an emulator, `uname` may name other hardware.
_BUILT_FOR = getattr(sys.implementation, "_multiarch", "").partition("-")[0]
SCHED_SETATTR = _NUMBERS.get(_BUILT_FOR) if sys.maxsize > 2**32 else None

_CALLS: tuple[Call, ...] = ("mask", "nice", "slice")
_PR_GET_SECCOMP, _FILTERED = 21, 2
# A child prints _READY, and then a sign for each call that it survives.
_READY, _WORKS = b">", b"+"
# A tool starts several times faster than Python. If it is missing or fails, this prints nothing.
_TOOL_TRIAL = f"""
ulimit -c 0 && "$@" true
case $? in 0) echo '>+';; {128 + signal.SIGSYS}) echo '>-';; esac
"""
# Importing `os` or `ctypes` would slow it much. prctl(4, 0) keeps it from dumping core if killed.
_PYTHON_TRIAL = f"""
import _ctypes, posix, sys
class Function(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL
def call(name, *arguments):
    Function(_ctypes.dlsym(_ctypes.dlopen(None), name))(*arguments)
trials = dict(
    mask=lambda: posix.sched_setaffinity(0, posix.sched_getaffinity(0)),
    nice=lambda: posix.setpriority(posix.PRIO_PROCESS, 0, posix.nice(0)),
    slice=lambda: [call("syscall", {SCHED_SETATTR or 0} + i, 0, None, 0, 0) for i in (0, 1)],
)
call("prctl", 4, None, None, None, None)
posix.write(1, {_READY!r})
for name in sys.argv[1:]:
    try:
        trials[name]()
        posix.write(1, {_WORKS!r})
    except Exception:
        posix.write(1, b"-")
posix._exit(0)
"""

_lock = threading.RLock()  # Workers start together, and one child can answer them all.
_verdicts: dict[Call, bool] = {}
_judged_under: int | None = None  # the number of filters; None if the verdicts are only guesses


def allows(call: Call) -> bool:
    """Under a filter, the first answer takes some milliseconds. So ask only before a real need."""
    verdict = _verdicts.get(call)
    return call_locked(_lock, lambda: _judge(call)) if verdict is None else verdict


def look_again() -> None:
    """A program may put a filter on itself at any time, and can never take one off."""
    if _verdicts and _count_filters() != _judged_under:
        call_locked(_lock, _verdicts.clear)


def _judge(call: Call) -> bool:
    global _judged_under
    if call not in _verdicts:
        _judged_under = _count_filters()
        # The child may die of a call, so the one that is needed now comes first.
        calls = [call, *(each for each in _CALLS if each != call and each not in _verdicts)]
        if not _judged_under:
            _verdicts.update(dict.fromkeys(calls, True))
        elif (signs := _try_with_a_tool(call)) is not None:
            _verdicts[call] = signs.startswith(_WORKS)
        elif (signs := _try_with_python(calls)) is not None:
            for each, sign in zip(calls, signs + b"-", strict=False):
                _verdicts[each] = sign in _WORKS
        else:
            # Android's apps have no Python to start. Their filter allows masks and nice values.
            _judged_under = None
            _verdicts.update({each: _is_android() and each != "slice" for each in calls})
    return _verdicts[call]


def _is_android() -> bool:
    return hasattr(sys, "getandroidapilevel")


def _count_filters() -> int:
    """Those of this thread. Before Linux 5.9 any number counts as 1."""
    status = lineage.read_status(threading.get_native_id())
    mode = lineage.number_in(status.get(b"Seccomp", b""))
    if mode is None:
        mode = ctypes.PyDLL(None).prctl(_PR_GET_SECCOMP, None, None, None, None)
    return (lineage.number_in(status.get(b"Seccomp_filters", b"")) or 1) if mode == _FILTERED else 0


def _try_with_a_tool(call: Call) -> bytes | None:
    if call == "slice":
        return None
    every_cpu = "f" * ((os.cpu_count() or 1) // 4 + 1)
    tool = ["taskset", every_cpu] if call == "mask" else ["nice", "-n", "1"]
    return _signs_of(["/bin/sh", "-c", _TOOL_TRIAL, "sh", *tool], {"PATH": "/usr/bin:/bin"})


def _try_with_python(calls: list[Call]) -> bytes | None:
    if (python := _find_python()) is None:
        return None
    environment = {
        name: value
        for name, value in os.environ.copy().items()
        if name == "PYTHONHOME" or not name.startswith("PYTHON")
    }
    return _signs_of([python, "-S", "-P", "-B", "-c", _PYTHON_TRIAL, *calls], environment)


def _signs_of(command: list[str], environment: dict[str, str]) -> bytes | None:
    """Run a child. None if it did not get as far as the first call.

    Not by a fork, whose handlers would stop OpenBLAS, and whose cost grows with our memory.
    """
    with contextlib.suppress(AttributeError, OSError), contextlib.ExitStack() as closer:
        readable, writable = posix.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        closer.callback(posix.close, readable)
        closer.callback(posix.close, writable)
        actions = [
            (os.POSIX_SPAWN_DUP2, writable, 1),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
        ]
        # In a group of its own, or Ctrl-C would pass for the filter's doing.
        child = posix.posix_spawn(
            command[0], command, environment, file_actions=actions, setpgroup=0
        )
        with contextlib.suppress(ChildProcessError):  # Something else has reaped it.
            posix.waitpid(child, 0)
        _, ready, signs = posix.read(readable, 4096).rpartition(_READY)
        return signs if ready else None
    return None


def _find_python() -> str | None:
    """In a frozen app, or a server that embeds Python, `sys.executable` would run that again."""
    if getattr(sys, "frozen", False):
        return None
    installed = f"{sys.base_exec_prefix}/bin/python{sys.version_info[0]}.{sys.version_info[1]}"
    for path in (sys.executable or "", installed):
        if os.path.basename(path).startswith("python") and os.access(path, os.X_OK):
            return path
    return None


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)

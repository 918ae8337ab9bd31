"""Every way in which an isolated item can fail. Companions import this, so it imports little."""

import itertools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import aiocpu
from aiocpu._isolate.errors import Unpicklable

KILL = 9  # SIGKILL. On Windows, os.kill makes it the exit code.


def explode():
    raise ValueError("cannot be loaded")


def hang(*_):
    time.sleep(3600)


def dawdle():
    time.sleep(0.0005)


def die(*_):
    os.kill(os.getpid(), KILL)


class LoadsAs:
    def __init__(self, fn):
        self.fn = fn

    def __reduce__(self):
        return self.fn, ()


class PicklesBy(LoadsAs):
    def __reduce__(self):
        self.fn()


class Touchy(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


def throw(error):
    raise error


# What the item carries, what running it does, and the error that it must fail with.
HARMLESS_WAYS = {
    "cannot be sent": (threading.Lock, None, Unpicklable),
    "cannot be loaded": (lambda: LoadsAs(explode), None, ValueError),
    "raises": (None, lambda: 1 / 0, ZeroDivisionError),
    "raises what cannot be sent": (None, lambda: throw(KeyError(threading.Lock())), KeyError),
    "raises what cannot be loaded": (None, lambda: throw(KeyError(LoadsAs(explode))), KeyError),
    "result cannot be sent": (None, threading.Lock, Unpicklable),
    "result cannot be loaded": (None, lambda: LoadsAs(explode), ValueError),
    "large result cannot be loaded": (None, lambda: [bytes(3 << 20), LoadsAs(explode)], ValueError),
}
DEADLY_WAYS = {
    "exits": (None, lambda: os._exit(3), aiocpu.WorkerCrashed),
    "is killed": (None, die, aiocpu.WorkerCrashed),
    "dies as it loads": (lambda: LoadsAs(die), None, aiocpu.WorkerCrashed),
    "dies as its result is pickled": (None, lambda: PicklesBy(die), aiocpu.WorkerCrashed),
}
ENDLESS_WAYS = {
    "hangs": (None, hang, TimeoutError),
    "hangs as it loads": (lambda: LoadsAs(hang), None, TimeoutError),
    "hangs as its result is pickled": (None, lambda: PicklesBy(hang), TimeoutError),
}
WAYS = HARMLESS_WAYS | DEADLY_WAYS | ENDLESS_WAYS


def make_item(number, way):
    cargo = way and WAYS[way][0]
    return number, way, cargo and cargo()


def good_result(number):
    """Each of the forms in which a result can travel."""
    return [number, f"{number}", (number, None), {"n": [number]}, bytes([number % 256]) * 900_000][
        number % 5
    ]


def note(log, number):
    """Each process has a file of its own, since appending is not atomic on Windows."""
    with open(Path(log, f"{os.getpid()}.log"), "a") as file:
        file.write(f"{number}\n")


def noted(log):
    return sorted(int(n) for path in Path(log).glob("*.log") for n in path.read_text().split())


def work(log, item):
    number, way, _ = item
    note(log, number)
    return good_result(number) if way is None else WAYS[way][1]()


def announce_and_hang(folder, name="pid"):
    (draft := Path(folder, f"{name}.draft")).write_text(str(os.getpid()))
    draft.replace(Path(folder, name))
    hang()


SLEEPER = [sys.executable, "-S", "-c", "import time; time.sleep(3600)"]


def start_a_child_and_hang(folder):
    leaving = {"start_new_session": True} if os.name == "posix" else {"creationflags": 0x200}
    for name, options in (("child", {}), ("child in a new session", leaving)):
        child = subprocess.Popen(SLEEPER, **options)
        Path(folder, name).write_text(str(child.pid))
        child.returncode = 0  # Nobody waits for it.
    announce_and_hang(folder)


def add_one(array):
    array += 1
    return array


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.001)


def hold_the_gil():
    print(os.getpid(), flush=True)
    sum(itertools.repeat(0))


def is_running(pid):
    if sys.platform == "win32":
        import _winapi

        try:
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
        except OSError:
            return False
        try:
            return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
        finally:
            _winapi.CloseHandle(handle)
    if sys.platform != "linux":
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
        return state.strip()[:1] not in (b"", b"Z")
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def is_gone(pid):
    """It has ended and, where that takes a wait, has been waited for."""
    if os.name != "posix":
        return not is_running(pid)
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False

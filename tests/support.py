"""Helpers that force an order of events. Their timeouts only turn a hang into a failure."""

import asyncio
import contextlib
import ctypes
import dataclasses
import dis
import importlib.util
import itertools
import os
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import pytest

import aiocpu
from aiocpu import _system

PROJECT = Path(__file__).parents[1]
MACHINES = Path(os.environ.get("AIOCPU_TEST_MACHINES", PROJECT.parent / "shared" / "machines"))
PATIENCE = 30
EXHAUSTIVE = bool(os.environ.get("AIOCPU_TEST_EXHAUSTIVE"))  # every loop and seed, as in CI
IS_WINE = sys.platform == "win32" and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")
CHILD_ENV = {"PYTHONPATH": os.pathsep.join([str(PROJECT), os.environ.get("PYTHONPATH", "")])}

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs what only Linux has")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork, or POSIX signals")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows' own calls")
needs_pins = pytest.mark.skipif(not _system.CAN_PIN, reason="this system cannot pin threads")
needs_thread_clocks = pytest.mark.skipif(
    not _system.HAS_THREAD_CLOCKS, reason="this system's threads have no CPU clocks"
)
# Elsewhere a thread that a busy machine has starved cannot be told from one that sleeps.
needs_thread_states = pytest.mark.skipif(
    sys.platform != "linux", reason="this system does not say which threads wait for a core"
)


def cores(count):
    found = aiocpu.plan(aiocpu.Topology.read(), "full").cpus
    if len(found) < count:
        pytest.skip(f"needs {count} cores")
    return sorted(found[:count])


def with_capacities(topology, slowness):
    """The same machine, with little cores that are known to be this many times slower."""
    cpus = {
        i: dataclasses.replace(
            each, capacity=round(1024 / slowness) if i in topology.little else 1024
        )
        for i, each in topology.cpus.items()
    }
    return dataclasses.replace(topology, cpus=cpus)


def server(nodes, caches=None, packages=None, first=0):
    """A made-up machine. Each list has a number for each CPU. Their ids count from ``first``."""
    flat = aiocpu.Topology.synthetic(big=range(first, first + len(nodes)))
    cpus = {
        i: dataclasses.replace(
            each, numa_node=nodes[i - first], package=(packages or nodes)[i - first]
        )
        for i, each in flat.cpus.items()
    }
    groups = {}
    for i, cache in enumerate(caches or (), first):
        groups.setdefault(cache, []).append(i)
    return dataclasses.replace(flat, cpus=cpus, cache_groups=tuple(map(tuple, groups.values())))


def unavailable(reason):
    (pytest.fail if os.environ.get("AIOCPU_TEST_EXAMPLES") == "required" else pytest.skip)(reason)


def require(*modules):
    """Skip unless these are installed, without importing them."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        unavailable(f"needs {', '.join(missing)}, from the `examples` or `libraries` extra")


def mask(*_):
    """The calling thread's CPUs, from the OS and not through aiocpu."""
    if sys.platform == "win32":
        bits_and_group = (ctypes.c_size_t * 2)()
        assert ctypes.windll.kernel32.GetThreadGroupAffinity(ctypes.c_void_p(-2), bits_and_group)
        return {i for i in range(64) if bits_and_group[0] >> i & 1}
    return os.sched_getaffinity(0)


def give_process(cpus):
    """As `taskset` or `start /affinity` would. Call it on the main thread."""
    if sys.platform == "win32":
        bits = ctypes.c_size_t(sum(1 << i for i in cpus))
        assert ctypes.windll.kernel32.SetProcessAffinityMask(ctypes.c_void_p(-1), bits)
    else:
        os.sched_setaffinity(0, cpus)


def os_priority(*_):
    """The calling thread's. The higher, the sooner it runs."""
    if sys.platform == "win32":
        return ctypes.windll.kernel32.GetThreadPriority(ctypes.c_void_p(-2))
    return -os.getpriority(os.PRIO_PROCESS, 0)


def cpu(*_):
    return aiocpu.current_worker().cpu.id


def same(item):
    return item


def own_threads():
    return sorted(t.name for t in threading.enumerate() if t.name.startswith("aiocpu"))


class Gate:
    """A function that holds its callers until it is opened, and then returns its argument."""

    def __init__(self):
        self.arrived = []
        self.passed = []
        self._open = threading.Event()

    def __call__(self, item=None):
        self.arrived.append(item)
        assert self._open.wait(PATIENCE)
        self.passed.append(item)
        return item

    def open(self):
        self._open.set()

    async def reached(self, count=1):
        await until(lambda: len(self.arrived) >= count)


def keeps_the_gil(action, seconds=0.2):
    """Whether another thread that wants the GIL never gets it while ``action`` is repeated."""

    def take_turns():
        while not may_end.wait(1e-4):
            turns.append(1)

    turns, may_end, interval = [], threading.Event(), sys.getswitchinterval()
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        pytest.skip("needs the GIL")
    action()
    sys.setswitchinterval(PATIENCE)
    (rival := threading.Thread(target=take_turns)).start()
    try:
        before, end = len(turns), time.monotonic() + seconds
        while time.monotonic() < end:
            action()
        return len(turns) == before
    finally:
        sys.setswitchinterval(interval)
        may_end.set(), rival.join()


async def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.001)


async def turns(count=20):
    """Let the loop do all that it can without other threads."""
    for _ in range(count):
        await asyncio.sleep(0)


async def started(awaitable):
    task = asyncio.ensure_future(awaitable)
    await turns(2)
    return task


async def cancelled(task):
    with pytest.raises(asyncio.CancelledError):
        await task


def script(source, *args):
    return [sys.executable, "-W", "error", "-c", textwrap.dedent(source), *map(str, args)]


def run_script(source, *args):
    return run_command(script(source, *args))


def run_command(command):
    """Run a program, require a clean and silent exit, and return what it printed."""
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=3 * PATIENCE,
        env=os.environ | CHILD_ENV,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()


@contextlib.contextmanager
def child(command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    with subprocess.Popen(command, text=True, env=os.environ | CHILD_ENV, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


PACKAGE = os.path.dirname(aiocpu.__file__)
RESUME = dis.opmap["RESUME"]


class Intrusion:
    happened = False


@contextlib.contextmanager
def at_signal_point(point, action):
    """Call ``action`` as a signal handler might be: on this thread, the ``point``-th time that
    aiocpu's code enters a function or returns from a built-in one."""
    intrusion, points = Intrusion(), itertools.count()

    def hook(frame, event, arg):
        if event not in ("call", "c_return") or not frame.f_code.co_filename.startswith(PACKAGE):
            return
        if event == "call":  # CPython does not look for signals as it resumes after an await.
            opcode, where = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
            if opcode != RESUME or where & 3:
                return
        if frame.f_code.co_name != "__del__" and next(points) == point:
            intrusion.happened = True
            action()

    sys.setprofile(hook)
    try:
        yield intrusion
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def interrupted_at(point):
    def interrupt():
        raise KeyboardInterrupt

    with at_signal_point(point, interrupt) as intrusion, contextlib.suppress(KeyboardInterrupt):
        yield intrusion


def loop_factories():
    factories = {"asyncio": asyncio.new_event_loop}
    with contextlib.suppress(ImportError):
        import uvloop

        factories["uvloop"] = uvloop.new_event_loop
    return factories

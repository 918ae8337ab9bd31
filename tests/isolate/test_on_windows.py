"""What companions do in Windows' own way."""

import asyncio
import ctypes
import gc
import os
import subprocess
import sys
import textwrap
import venv
from multiprocessing import spawn
from pathlib import Path

import numpy as np
import pytest

import aiocpu
from aiocpu._isolate.memory import mapped_files
from aiocpu._system import children

from ..support import CHILD_ENV, PATIENCE, child, cores, run_command, script, until, windows_only
from . import ways

pytestmark = windows_only


def test_a_crash_is_named_by_its_status(blocking):
    with pytest.raises(aiocpu.WorkerCrashed, match=r"status 0xC0000005 \(access violation\)"):
        blocking.run(os._exit, ctypes.c_int32(0xC0000005).value, isolate=True)
    assert children.describe_exit(-1) == "exited with code -1"
    assert children.describe_exit(ctypes.c_int32(0xC0001234).value).endswith("0xC0001234")


def test_a_low_workers_companion_is_lower_than_the_others(blocking, monkeypatch):
    def priority():
        return ctypes.windll.kernel32.GetThreadPriority(ctypes.c_void_p(-2))

    def spawn(*args, **options):
        flags.append(options["creationflags"])
        return real(*args, **options)

    assert blocking.run(priority, isolate=True) == 0
    flags, real = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", spawn)  # Wine drops the class.
    assert blocking.run(priority, isolate=True, priority="low") == -1
    assert flags[0] & subprocess.BELOW_NORMAL_PRIORITY_CLASS


async def test_shared_memory_goes_with_its_last_reference(solo):
    def exists():
        gc.collect()
        try:
            children.open_memory(name, 1).close()
        except FileNotFoundError:
            return False
        return True

    table = aiocpu.share(np.ones(1000))
    name = mapped_files.source_of(table.base).where
    assert await solo.run(np.sum, table, isolate=True) == 1000
    assert exists()
    del table
    await until(lambda: not exists())


async def test_a_mapped_file_can_be_deleted_after_its_job(solo, tmp_path):
    def delete():
        try:
            path.unlink()
        except PermissionError:
            return False
        return True

    def capture(mapped):
        return lambda _: int(mapped[0])

    np.save(path := tmp_path / "é 表.npy", [7])
    assert await solo.run(len, np.load(path, mmap_mode="r"), isolate=True) == 1
    await until(delete)
    np.save(path, [8])
    assert await solo.parallel_map(capture(np.load(path, mmap_mode="r")), [0], isolate=True) == [8]
    await until(lambda: gc.collect() < 0 or delete())


def test_files_are_told_apart_on_a_drive_that_does_not_number_them(tmp_path, monkeypatch):
    def as_on_webdav(replace):
        real = os.fstat
        replace(os, "fstat", lambda file: os.stat_result((real(file)[0], 0, 0, *real(file)[3:])))

    def firsts(*maps):
        return [int(each[0]) for each in maps]

    for number in (1, 2):
        np.save(tmp_path / f"{number}.npy", [number])
    maps = [np.load(tmp_path / f"{number}.npy", mmap_mode="r") for number in (1, 2)]
    with aiocpu.Runtime(topology=aiocpu.Topology.synthetic(big=cores(1))) as runtime:
        runtime.blocking.run(as_on_webdav, setattr, isolate=True)
        as_on_webdav(monkeypatch.setattr)
        assert runtime.blocking.run(firsts, *maps, isolate=True) == [1, 2]


async def test_it_inherits_no_stray_handle_and_a_clean_end_spares_what_it_started():
    def start_a_child():
        process = subprocess.Popen(ways.SLEEPER, close_fds=False)
        process.returncode = 0
        return process.pid

    readable, writable = os.pipe()
    os.set_inheritable(writable, True)
    async with aiocpu.Runtime(topology=aiocpu.Topology.synthetic(big=cores(1))) as runtime:
        pid = await runtime.run(start_a_child, isolate=True)
        os.close(writable)
        with open(readable, "rb") as pipe:
            assert pipe.read() == b""
    assert ways.is_running(pid)
    os.kill(pid, ways.KILL)


async def test_a_parent_that_dies_before_the_job_is_joined_leaves_no_orphan():
    source = """
        import os, sys, aiocpu
        from aiocpu._system.children import _job
        def stall(popen, *_):
            print(popen.pid, flush=True)
            sys.stdin.read()
        _job._adopt = stall
        aiocpu.default_runtime().blocking.run(int, isolate=True)
    """
    with child(script(source), stdin=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        assert ways.is_running(pid)
    await until(lambda: not ways.is_running(pid))


def test_in_a_virtual_environment_it_is_the_interpreter_and_not_its_launcher(tmp_path):
    venv.create(tmp_path)
    source = f"""
        import os, sys
        sys.path += {sys.path!r}
        import aiocpu
        def facts():
            return sys.prefix, sys.executable, os.getppid()
        found = aiocpu.default_runtime().blocking.run(facts, isolate=True)
        print(found == (sys.prefix, sys.executable, os.getpid()), sys.prefix != sys.base_prefix)
    """
    assert run_command([tmp_path / "Scripts/python.exe", *script(source)[1:]]) == "True True"


def test_a_launcher_that_the_program_has_chosen_works_too(tmp_path, monkeypatch):
    venv.create(tmp_path)
    monkeypatch.setattr(spawn, "_python_exe", str(tmp_path / "Scripts/python.exe"))
    with aiocpu.Runtime(topology=aiocpu.Topology.synthetic(big=cores(1))) as runtime:
        prefix, pid = runtime.blocking.run(lambda: (sys.prefix, os.getpid()), isolate=True)
        assert tmp_path.samefile(prefix)
        with pytest.raises(TimeoutError):
            runtime.blocking.run(ways.hang, isolate=True, timeout=0.01)
    asyncio.run(until(lambda: not ways.is_running(pid)))


def test_under_pythonw_it_opens_no_console_and_may_print(tmp_path):
    source = """
        import ctypes, multiprocessing, pathlib, sys, aiocpu
        def console():
            print("to nobody", flush=True)
            return ctypes.windll.kernel32.GetConsoleCP()
        multiprocessing.set_executable(sys.argv[2])  # a console program
        found = aiocpu.default_runtime().blocking.run(console, isolate=True)
        pathlib.Path(sys.argv[1]).write_text(f"{sys.stdout} {found}")
    """
    pythonw = Path(sys.executable).with_name("pythonw.exe")
    subprocess.run(
        [pythonw, *script(source, tmp_path / "out", sys.executable)[1:]],
        env=os.environ | CHILD_ENV,
        creationflags=subprocess.DETACHED_PROCESS,
        timeout=3 * PATIENCE,
        check=True,
    )
    assert (tmp_path / "out").read_text() == "None 0"


CTRL_C_PROGRAM = """
    import asyncio, ctypes, os, signal, sys, threading, aiocpu
    from tests.isolate import ways
    kernel32, folder = ctypes.windll.kernel32, sys.argv[1]
    kernel32.SetConsoleCtrlHandler(None, False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    def press():
        ways.wait_for(folder + "/pid")
        kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
    def stuck(folder):
        try:
            ways.announce_and_hang(folder)
        finally:
            print("interrupted in the companion")
    threading.Thread(target=press, daemon=True).start()
    try:
        {}
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.parametrize(
    "call",
    [
        "asyncio.run(aiocpu.offload(stuck, isolate=True)(folder))",
        "aiocpu.default_runtime().blocking.run(stuck, folder, isolate=True)",
    ],
    ids=["asyncio.run", "blocking"],
)
def test_ctrl_c_is_the_parents_and_ends_a_stuck_item(call, tmp_path):
    command = script(textwrap.dedent(CTRL_C_PROGRAM).format(call), tmp_path)
    with child(command, creationflags=subprocess.CREATE_NO_WINDOW) as process:  # a new console
        assert process.communicate(timeout=2 * PATIENCE) == ("interrupted\n", "")
    assert not ways.is_running(int((tmp_path / "pid").read_text()))

"""Sandboxes imitate Linux, and leave parts of it out."""

import functools
import shutil
import subprocess
import sys

import pytest

from ..support import PATIENCE, cores, linux_only, run_command, run_script, script

pytestmark = linux_only

IN_GVISOR = ["runsc", "--network=none", "do"]


@functools.cache
def has_gvisor():
    trial = [*IN_GVISOR, sys.executable, "-c", ""]
    try:
        return bool(shutil.which("runsc")) and not subprocess.call(
            trial, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=PATIENCE
        )
    except subprocess.TimeoutExpired:
        return False


def in_gvisor(source):
    if not has_gvisor():
        pytest.skip("needs gVisor's runsc, and the right to use it")
    return run_command([*IN_GVISOR, *script(source)])


def test_everything_works_in_gvisor():
    in_gvisor("from tests.systems import tour; tour.take()")


def test_gvisors_clocks_are_known_to_move_in_ticks():
    assert in_gvisor("from aiocpu._system import CLOCK_STEP; print(CLOCK_STEP)") == "0.01"


@pytest.mark.parametrize(
    "damage",
    [
        "re.sub(rb'(?m)^(Sig|VmLib|Cpus).*\\n', b'', text)",
        "re.sub(rb'(?m)^(Sig\\w+|VmLib|Seccomp):.*', rb'\\1:', text)",
        "b' '.join(text.split()[:1 if len(text) < 50 else 3])",
        "b''",
    ],
    ids=["no lines", "no values", "cut short", "empty"],
)
def test_everything_works_with_parts_of_proc_missing(damage):
    run_script(f"""
        import os, re, threading
        from aiocpu._system import _linux, lineage
        from tests.systems import tour

        def damaged(read):
            return lambda *args: (lambda text: {damage})(read(*args))

        lineage._read = damaged(lineage._read)
        _linux._read_with_gil = damaged(_linux._read_with_gil)
        tour.take()
        assert lineage.age_of(os.getpid()) >= -1 and _linux.seconds_preempted(os.getpid()) >= 0
    """)


@pytest.mark.parametrize(
    ("reading", "expected"), [("10**7", "True 0.01"), ("os.stat('')", "False 0.0")]
)
def test_thread_clocks_that_tick_or_fail_are_not_taken_for_exact(reading, expected):
    found = run_script(f"""
        import os, time
        time.clock_gettime_ns = lambda clock: {reading}
        from aiocpu import _system
        print(_system.HAS_THREAD_CLOCKS, _system.CLOCK_STEP)
    """)
    assert found == expected


def test_android_has_what_linux_has():
    big, little = cores(2)
    run_script(f"""
        import asyncio, os, sys, threading, uuid, multiprocessing.util, threadpoolctl  # as on Linux
        sys.platform = "android"
        import aiocpu
        from aiocpu._system import children, lineage

        def look():
            return lineage.descendant(threading.get_native_id())

        phone = aiocpu.Topology.synthetic(big=[{big}], little=[{little}])
        with aiocpu.Runtime(topology=phone) as runtime:
            found = runtime.blocking.run(look, mode="low")
        assert found.mask == {{{little}}} and found.nice > os.nice(0), found
        assert children.CAN_FIND_MAPS and lineage.age_of(os.getpid()) < float("inf")
    """)

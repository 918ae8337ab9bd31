"""A mask that has been put back does not keep a thread from CPUs that its cpuset gains later."""

import os
from pathlib import Path

import pytest

from ..support import cores, linux_only, run_script

pytestmark = linux_only

# In each, `grow` is called once the thread `who` has been pinned and freed again, or meanwhile.
CASES = {
    "confine": """
            with runtime.power("low"), runtime.confine():
                pass
            grow()
    """,
    "growth inside confine": """
            with runtime.power("low"), runtime.confine():
                grow()
    """,
    "leftover": """
            who = runtime.blocking.run(start_thread)
            asyncio.run(runtime.aclose())
            grow()
    """,
    "started by an unpinned call": """
            runtime.blocking.run(int)
            who = runtime.blocking.run(start_thread, mode="no_bind")
            asyncio.run(runtime.aclose())
            grow()
    """,
}


def run_case(case, setup, check):
    big, little = cores(2)
    run_script(f"""
        import asyncio, os, pathlib, threading, aiocpu
        {setup}

        def start_thread():
            (thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
            return thread.native_id

        who = os.getpid()
        machine = aiocpu.Topology.synthetic(big=[{big}], little=[{little}])
        with aiocpu.Runtime(topology=machine, pin="core", native_threads=1, watch=False) as runtime:
            {CASES[case].strip()}
        {check}
    """)


@pytest.fixture
def cpuset():
    if not (parent := os.environ.get("AIOCPU_TEST_CGROUP")):
        pytest.skip("set AIOCPU_TEST_CGROUP to a cgroup in which it may make cpusets")
    (folder := Path(parent, f"aiocpu-{os.getpid()}")).mkdir()
    yield folder
    folder.rmdir()


@pytest.mark.parametrize("case", CASES)
def test_a_freed_thread_follows_its_cpuset(cpuset, case):
    (extra,) = set(cores(3)) - set(cores(2))
    before = ",".join(map(str, cores(2)))
    (cpuset / "cpuset.cpus").write_text(before)
    setup = f"""
        group = pathlib.Path({str(cpuset)!r})
        (group / "cgroup.procs").write_text("0")
        grow = lambda: (group / "cpuset.cpus").write_text("{before},{extra}")
    """
    run_case(case, setup, f"assert os.sched_getaffinity(who) == {set(cores(3))}")


@pytest.mark.parametrize("case", ["confine", "leftover"])
def test_the_last_mask_that_a_freed_thread_is_given_names_no_cpus(case):
    setup = """
        from aiocpu._system import _linux
        is_lifted, grow = {}, int

        def recorded(function, lifts):
            def call(thread_id, *args):
                is_lifted[thread_id or threading.get_native_id()] = lifts
                return function(thread_id, *args)
            return call

        os.sched_setaffinity = recorded(os.sched_setaffinity, False)
        libc = _linux._libc_with_gil()
        libc.sched_setaffinity = recorded(libc.sched_setaffinity, True)
    """
    if len(os.sched_getaffinity(0)) != os.cpu_count():
        pytest.skip("needs all of the machine's CPUs")
    run_case(case, setup, "assert is_lifted[who]")


@pytest.mark.parametrize("case", ["confine", "growth inside confine"])
def test_a_freed_thread_stays_within_what_taskset_gave(case):
    setup = f"""
        os.sched_setaffinity(0, {cores(2)[1:]})
        import warnings; warnings.simplefilter("ignore")  # The big core is not among those.
        grow = int
    """
    run_case(case, setup, f"assert os.sched_getaffinity(who) == {set(cores(2)[1:])}")

"""Under a filter, a runtime does without what that forbids, and keeps what it allows."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from ..support import cores, run_script
from .filters import NUMBERS, RESOURCES

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.uname().machine not in NUMBERS, reason="needs seccomp"
)

_NO_TOOLS = "from aiocpu._system import seccomp; seccomp._TOOL_TRIAL = ''"
_PRELUDE = """
import os, sys, aiocpu
from tests.systems import tour
from tests.systems.filters import KILL, REFUSE, RESOURCES, forbid

def is_pinned_and_is_low():
    def look():
        return len(os.sched_getaffinity(0)) == 1, os.getpriority(os.PRIO_PROCESS, 0) > nice

    nice = os.getpriority(os.PRIO_PROCESS, 0)
    with aiocpu.Runtime(pin="core", native_threads=1) as runtime:
        runtime.blocking.run(int, priority="high")
        return runtime.blocking.run(look, priority="low")

children = []
sys.addaudithook(lambda event, args: event == "os.posix_spawn" and children.append(args))
"""


def filtered(body):
    return run_script(_PRELUDE + textwrap.dedent(body))


@pytest.mark.parametrize("action", ["KILL", "REFUSE"])
def test_everything_works_without_the_calls_that_a_hardened_service_lacks(action):
    filtered(f"forbid(*RESOURCES, action={action}); tour.take()")


def test_everything_works_without_eventfd_and_socket_names():
    filtered("forbid('eventfd', 'bind', action=REFUSE); tour.take()")


def test_a_runtime_that_pins_nothing_sets_no_mask_and_needs_no_trial():
    filtered("""
        forbid(*RESOURCES)
        with aiocpu.Runtime(pin="none", native_threads=None) as runtime:
            runtime.blocking.parallel_map(abs, range(99))
        assert not children
    """)


def test_no_library_is_bound_to_cpus_that_the_worker_could_not_take():
    filtered(f"""
        forbid("mask")
        with aiocpu.Runtime(cpus={cores(2)[:1]}) as runtime:
            runtime.blocking.run(int)
            (worker, *_) = runtime._session.pool().workers.values()
            assert worker.pin.mask == os.sched_getaffinity(0)  # Any other is passed on to OpenBLAS.
    """)


@pytest.mark.parametrize("setup", ["pass", _NO_TOOLS], ids=["by tools", "by Python"])
@pytest.mark.parametrize("call", RESOURCES)
def test_only_the_forbidden_call_is_given_up(call, setup):
    cores(2)
    found = filtered(f"{setup}; forbid({call!r}); print(is_pinned_and_is_low())")
    assert found == str((call != "mask", call != "nice"))


def test_no_child_is_started_without_a_filter():
    if "Seccomp:\t0" not in Path("/proc/self/status").read_text():
        pytest.skip("the tests themselves run under a filter")
    filtered("is_pinned_and_is_low(); assert not children")


def test_a_harmless_filter_is_tried_only_once():
    cores(2)
    filtered("""
        forbid()
        assert is_pinned_and_is_low() == (True, True) and children
        children.clear()
        assert is_pinned_and_is_low() == (True, True) and not children
    """)


def test_a_filter_that_comes_after_the_first_runtime_is_noticed():
    cores(2)
    found = filtered("is_pinned_and_is_low(); forbid(*RESOURCES); print(is_pinned_and_is_low())")
    assert found == "(False, False)"


@pytest.mark.parametrize(
    ("setup", "works"),
    [
        ("sys.frozen = True", bool(shutil.which("taskset", path="/usr/bin:/bin"))),
        (f"{_NO_TOOLS}; sys.frozen = True", False),
        (f"{_NO_TOOLS}; sys.executable = '/bin/false'", True),
        ("import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)", True),
    ],
    ids=["frozen", "frozen without tools", "embedded", "unreaped"],
)
def test_a_harmless_filter_costs_pins_only_where_nothing_can_try_them(setup, works):
    cores(2)
    assert filtered(f"{setup}; forbid(); print(is_pinned_and_is_low()[0])") == str(works)

"""Under a filter, a runtime does without what that forbids, and keeps what it allows."""

import os
import sys
import textwrap
from pathlib import Path

import pytest

from ..support import cores, run_script
from .filters import NUMBERS, RESOURCES

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.uname().machine not in NUMBERS, reason="needs seccomp"
)

_PRELUDE = """
import os, sys, aiocpu
from tests.systems import tour
from tests.systems.filters import KILL, REFUSE, RESOURCES, forbid

def is_pinned_and_is_low():
    def look():
        return len(os.sched_getaffinity(0)) == 1, os.getpriority(os.PRIO_PROCESS, 0) > nice

    nice = os.getpriority(os.PRIO_PROCESS, 0)
    with aiocpu.Runtime(pin="core") as runtime:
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


@pytest.mark.parametrize("call", RESOURCES)
def test_only_the_forbidden_call_is_given_up(call):
    cores(2)
    found = filtered(f"forbid({call!r}); print(is_pinned_and_is_low())")
    assert found == str((call != "mask", call != "nice"))


@pytest.mark.parametrize(("setup", "trials"), [("", 0), ("forbid()", 1)])
def test_a_harmless_filter_costs_one_trial_and_no_filter_costs_none(setup, trials):
    cores(2)
    if not setup and "Seccomp:\t0" not in Path("/proc/self/status").read_text():
        pytest.skip("the tests themselves run under a filter")
    found = filtered(
        f"{setup}\nprint(is_pinned_and_is_low(), is_pinned_and_is_low(), len(children))"
    )
    assert found == f"(True, True) (True, True) {trials}"


def test_a_filter_that_comes_after_the_first_runtime_is_noticed():
    cores(2)
    found = filtered("is_pinned_and_is_low(); forbid(*RESOURCES); print(is_pinned_and_is_low())")
    assert found == "(False, False)"


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("sys.frozen = True", "(False, False) 0"),
        ("sys.executable = '/bin/false'", "(True, True) 1"),
        ("import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)", "(True, True) 1"),
    ],
    ids=["frozen", "embedded", "unreaped"],
)
def test_the_trial_runs_nothing_but_python(setup, expected):
    cores(2)
    assert filtered(f"{setup}; forbid(); print(is_pinned_and_is_low(), len(children))") == expected

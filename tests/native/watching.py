"""Watch native libraries' threads, in a process that has loaded nothing else."""

import contextlib
import ctypes
import functools
import os
import threading
import time
from pathlib import Path

import aiocpu

from ..support import PATIENCE, cores, linux_only, mask, require, run_script


def in_fresh_process(needs=()):
    """Run an async test as a program. It gets its parameters, but no fixtures."""

    def decorate(test):
        @linux_only
        @functools.wraps(test)
        def launch(**parameters):
            cores(2)
            require(*needs)
            run_script(f"""
                import asyncio
                from {test.__module__} import {test.__name__} as test
                asyncio.run(test.__wrapped__(**{parameters!r}))
            """)

        return launch

    return decorate


def same_as(found, expected):
    """pytest explains no `assert` in another process."""
    assert found == expected, f"{found} != {expected}"


def doubled_cores(**options):
    """A runtime whose HIGH has two cores that both stand on one real CPU, and so has its LOW.

    A team of two can then be told from the process's mask, even on a machine with only two CPUs.
    """
    big, little = cores(2)
    topology = aiocpu.Topology.synthetic(big=[big, 60_000], little=[little, 60_001])
    return aiocpu.Runtime(topology=topology, pin="cluster", **options), {big}, {little}


def thread_ids():
    return set(map(int, os.listdir("/proc/self/task")))


def masks_of(thread_ids):
    masks = []
    for thread_id in thread_ids:
        with contextlib.suppress(ProcessLookupError):
            masks.append(os.sched_getaffinity(thread_id))
    return masks


def _cpu_ticks():
    ticks = {}
    python_threads = {thread.native_id for thread in threading.enumerate()}
    for thread_id in thread_ids() - python_threads:
        with contextlib.suppress(OSError):
            fields = (
                Path(f"/proc/self/task/{thread_id}/stat").read_text().rpartition(")")[2].split()
            )
            ticks[thread_id] = (fields[0], int(fields[11]) + int(fields[12]))
    return ticks


def working_masks(work):
    """The masks of the calling thread, and of every native thread that takes part in ``work``."""
    work()
    deadline = time.monotonic() + PATIENCE
    while "R" in [state for state, _ in _cpu_ticks().values()]:  # Pools spin for a while.
        assert time.monotonic() < deadline
        time.sleep(0.01)
    before, began = _cpu_ticks(), time.thread_time()
    while time.thread_time() - began < 0.2:
        work()
    after = _cpu_ticks()
    return [mask(), *masks_of(t for t in after if after[t][1] > before.get(t, (0, 0))[1] + 1)]


def team_masks(openmp):
    """The mask of each thread in a parallel region of the default size."""
    masks = []
    body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: masks.append(mask()))
    openmp.GOMP_parallel(body, None, 0, 0)
    return masks

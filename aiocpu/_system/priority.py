"""Lower the calling thread's OS priority. It needs no privilege, and cannot be undone."""

import contextlib
import os
import platform
import struct
import sys

# docs/performance.md has the measurements behind both values.
NICE_INCREMENT = 10
SLICE_NANOSECONDS = 100_000_000

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274, "riscv64": 274, "loongarch64": 274}


def step_back() -> None:
    """Make this thread give way to the others. Elsewhere, nice would slow the whole process."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            nice = min(19, os.getpriority(os.PRIO_PROCESS, 0) + NICE_INCREMENT)
            os.setpriority(os.PRIO_PROCESS, 0, nice)
            _ask_for_long_slice(nice)


def _ask_for_long_slice(nice: int) -> None:
    """Since Linux 6.12, a waking thread preempts one with a longer slice at once.

    Nice alone only sets shares, and lets the running thread finish its slice first. Older kernels
    ignore the request. Neither Python nor older C libraries wrap this call.
    """
    number = _SCHED_SETATTR.get(platform.machine())
    if number and SLICE_NANOSECONDS and sys.maxsize > 2**32 and _has_default_policy():
        import ctypes

        # struct sched_attr: size, policy, flags, nice, priority, runtime, deadline, period
        attributes = struct.pack(
            "IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, SLICE_NANOSECONDS, 0, 0
        )
        zero = ctypes.c_long(0)
        ctypes.CDLL(None).syscall(ctypes.c_long(number), zero, attributes, zero)


def _has_default_policy() -> bool:
    return os.sched_getscheduler(0) == os.SCHED_OTHER

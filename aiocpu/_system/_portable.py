"""Any system that has no module of its own: no pins, and no priorities for single threads."""

import contextlib
import os
import sys
from collections.abc import Collection
from functools import partial

from .bell import Bell
from .quality import Quality

CAN_PIN = HAS_QUALITY = HAS_THREAD_CLOCKS = False
CLOCK_STEP = 0.0


def current_cpu() -> int | None:
    return None


def get_mask(thread_id: int = 0) -> set[int] | None:
    return None


def get_process_mask() -> set[int] | None:
    return None


def set_mask(cpus: Collection[int], thread_id: int = 0, near: int | None = None) -> str | None:
    return "this system has no thread affinity"


def lift_mask(thread_id: int = 0) -> bool:
    return False


def look_at_limits_again() -> None:
    pass


def lower_priority() -> tuple[int, int] | None:
    return None  # Here, nice would slow the whole process.


def set_quality(quality: Quality, *, is_low: bool = False) -> None:
    pass


def set_short_slice(is_short: bool) -> None:
    pass


def cpu_seconds(number: int, *, is_process: bool) -> float:
    return 0.0


def is_running(thread_id: int) -> bool:
    return True


def running_on_host() -> int:
    return 0


def seconds_preempted(thread_id: int) -> float:
    return 0.0


def has_children(thread_id: int) -> bool:
    return False


def sleep_with_gil(seconds: float) -> None:
    pass


def library_stamp() -> int | None:
    return None


def claim_name(name: str) -> contextlib.ExitStack | None:
    return None


def open_bell() -> Bell | None:
    if sys.platform == "win32":  # Windows loops cannot poll a pipe.
        return None
    readable, writable = os.pipe()
    os.set_blocking(readable, False)
    os.set_blocking(writable, False)
    return Bell(
        readable, writable, partial(os.write, writable, b"!"), partial(os.read, readable, 256)
    )

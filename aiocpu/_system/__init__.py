"""What the OS lets us set. One module per system has the same names, and is chosen here.

`_linux` says what each one does.
"""

import _thread
import sys
from collections.abc import Collection

from . import refusals
from .green import is_carrier
from .quality import Quality

# Android is Linux, and says so up to Python 3.12. Type checkers cannot see through this name, so
# where they must know, the test is spelled out.
IS_LINUX = sys.platform in ("linux", "android")
# A sub-interpreter may forbid daemon threads, since it can only end when all its threads have.
MAY_HAVE_DAEMONS: bool = getattr(_thread, "daemon_threads_allowed", lambda: True)()

if sys.platform == "linux" or sys.platform == "android":
    from . import _linux as _system
elif sys.platform == "win32":
    from . import _windows as _system
elif sys.platform == "darwin":
    from . import _darwin as _system
else:
    from . import _portable as _system

CAN_PIN = _system.CAN_PIN
CLOCK_STEP = _system.CLOCK_STEP  # the seconds by which a CPU clock moves
HAS_QUALITY = _system.HAS_QUALITY  # If not, `set_quality` does nothing.
HAS_THREAD_CLOCKS = _system.HAS_THREAD_CLOCKS  # If not, `cpu_seconds` is always 0.

claim_name = _system.claim_name
cpu_seconds = _system.cpu_seconds
current_cpu = _system.current_cpu
get_mask = _system.get_mask
get_process_mask = _system.get_process_mask
has_children = _system.has_children
library_stamp = _system.library_stamp
look_at_limits_again = _system.look_at_limits_again  # those on what may be set, such as seccomp
open_bell = _system.open_bell
running_on_host = _system.running_on_host
seconds_preempted = _system.seconds_preempted
sleep_with_gil = _system.sleep_with_gil


# Whatever changes a thread leaves alone one that only carries green threads of ours.


def set_mask(cpus: Collection[int], thread_id: int = 0, near: int | None = None) -> str | None:
    return refusals.GREEN if is_carrier(thread_id) else _system.set_mask(cpus, thread_id, near)


def lift_mask(thread_id: int = 0) -> bool:
    return not is_carrier(thread_id) and _system.lift_mask(thread_id)


def lower_priority() -> tuple[int, int] | None:
    return None if is_carrier() else _system.lower_priority()


def set_quality(quality: Quality, *, is_low: bool = False) -> None:
    if not is_carrier():
        _system.set_quality(quality, is_low=is_low)


def set_short_slice(is_short: bool) -> None:
    if not is_carrier():
        _system.set_short_slice(is_short)


def is_running(thread_id: int) -> bool:
    """A carrier is running the green thread that asks, so its others are not running."""
    return not is_carrier(thread_id) and _system.is_running(thread_id)

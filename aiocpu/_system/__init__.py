"""What the OS lets us set. One module per system has the same names, and is chosen here.

`_linux` says what each one does.
"""

import sys

# Android is Linux, and says so up to Python 3.12. Type checkers cannot see through this name, so
# where they must know, the test is spelled out.
IS_LINUX = sys.platform in ("linux", "android")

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
is_running = _system.is_running
library_stamp = _system.library_stamp
lower_priority = _system.lower_priority
open_bell = _system.open_bell
seconds_preempted = _system.seconds_preempted
set_mask = _system.set_mask
set_quality = _system.set_quality
set_short_slice = _system.set_short_slice
sleep_with_gil = _system.sleep_with_gil

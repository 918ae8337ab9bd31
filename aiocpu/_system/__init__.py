"""What the OS lets us set. One module per system has the same names, and is chosen here."""

import os
import sys

if sys.platform == "linux":
    from . import _linux as _system
else:
    from . import _portable as _system

HAS_POSIX_CALLS = os.name == "posix"  # with which native code can tell the time, yield and sleep
HAS_THREAD_CLOCKS = _system.HAS_THREAD_CLOCKS  # If not, `cpu_seconds` is always 0.

anonymous_file = _system.anonymous_file
claim_name = _system.claim_name
cpu_seconds = _system.cpu_seconds
die_with = _system.die_with
get_mask = _system.get_mask
has_children = _system.has_children
is_running = _system.is_running
library_bytes = _system.library_bytes
lower_priority = _system.lower_priority
open_bell = _system.open_bell
open_mapped_file = _system.open_mapped_file
seconds_preempted = _system.seconds_preempted
set_mask = _system.set_mask
sleep_with_gil = _system.sleep_with_gil

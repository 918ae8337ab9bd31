"""Lower the calling thread's OS priority. It needs no privilege, and cannot be undone."""

import contextlib
import os
import sys

# Any lower and bulk work shows in requests' p95; any higher and a starved thread that holds the
# GIL stalls the loop for longer. docs/performance.md has the measurements.
NICE_INCREMENT = 13


def step_back() -> None:
    """Make this thread give way to the others. Off Linux, nice would slow the whole process."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(NICE_INCREMENT)

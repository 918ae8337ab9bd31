"""macOS. It has no pins: a thread's QoS class is both its place and its priority."""

import ctypes
from collections.abc import Callable
from functools import cache

from . import _portable
from .quality import Quality

CAN_PIN = HAS_THREAD_CLOCKS = False
HAS_QUALITY = True
CLOCK_STEP = 0.0

# User-initiated, default and utility. Background ranks too low for a thread that takes the GIL.
_CLASSES = {Quality.FAST: 0x19, Quality.USUAL: 0x15, Quality.FRUGAL: 0x11}

claim_name = _portable.claim_name
cpu_seconds = _portable.cpu_seconds
current_cpu = _portable.current_cpu
get_mask = _portable.get_mask
get_process_mask = _portable.get_process_mask
has_children = _portable.has_children
is_running = _portable.is_running
lift_mask = _portable.lift_mask
look_at_limits_again = _portable.look_at_limits_again
open_bell = _portable.open_bell
running_on_host = _portable.running_on_host
seconds_preempted = _portable.seconds_preempted
set_mask = _portable.set_mask
set_short_slice = _portable.set_short_slice
sleep_with_gil = _portable.sleep_with_gil


@cache
def _function(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.PyDLL(None), name, None)  # None of them waits, so the GIL is kept.


def set_quality(quality: Quality, *, is_low: bool = False) -> None:
    """A thread that has called pthread_setschedparam is refused for good, and keeps its choice."""
    if set_class := _function("pthread_set_qos_class_self_np"):
        set_class(_CLASSES[Quality.FRUGAL if is_low else quality], 0)


def lower_priority() -> tuple[int, int] | None:
    set_quality(Quality.FRUGAL)
    return None


def library_stamp() -> int | None:
    count_images = _function("_dyld_image_count")
    return count_images() if count_images else None

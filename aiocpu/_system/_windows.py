"""Windows. Its threads inherit neither masks nor priorities, so calls leave no strays behind."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Collection, Iterator
from ctypes import byref, c_int, c_size_t, c_uint16, c_uint64, c_void_p, c_wchar_p, sizeof
from functools import cache, partial

from .._clock import perf_counter
from . import _portable
from .groups import Groups
from .kernel32 import DWORD, HANDLE, THIS_PROCESS, THIS_THREAD, declare, last_error
from .quality import Quality

assert sys.platform == "win32"

CAN_PIN = HAS_QUALITY = HAS_THREAD_CLOCKS = True
CLOCK_STEP = 1 / 64  # CPU time is charged at the timer's ticks.

_SET_AND_QUERY_THREAD = 0x60
_QUERY_PROCESS = 0x1000
_BELOW_NORMAL = -1  # Levels are strict, so any lower would only starve a holder of the GIL longer.
_POWER_THROTTLING = 3
# The structure's version, whether we decide on execution speed, and whether it is throttled.
_THROTTLING = {Quality.FAST: (1, 1, 0), Quality.USUAL: (1, 0, 0), Quality.FRUGAL: (1, 1, 1)}
_ALREADY_EXISTS = 183
_MAX_STIRRED = 4096


class _GroupMask(ctypes.Structure):
    _fields_ = (("bits", c_size_t), ("group", c_uint16), ("reserved", c_uint16 * 3))


_brief = partial(declare, keeps_gil=True)

_close_handle = _brief("CloseHandle", c_int, HANDLE)
_count_groups = declare("GetActiveProcessorGroupCount", c_uint16)
_count_cpus = declare("GetActiveProcessorCount", DWORD, c_uint16)
_open_thread = _brief("OpenThread", HANDLE, DWORD, c_int, DWORD)
_open_process = _brief("OpenProcess", HANDLE, DWORD, c_int, DWORD)
_get_thread_mask = _brief("GetThreadGroupAffinity", c_int, HANDLE, c_void_p)
_set_thread_mask = declare("SetThreadGroupAffinity", c_int, HANDLE, c_void_p, c_void_p)
_get_process_mask = _brief("GetProcessAffinityMask", c_int, HANDLE, c_void_p, c_void_p)
_set_priority = declare("SetThreadPriority", c_int, HANDLE, c_int)
_set_information = declare("SetThreadInformation", c_int, HANDLE, c_int, c_void_p, DWORD)
_thread_times = _brief("GetThreadTimes", c_int, HANDLE, *[c_void_p] * 4)
_process_times = _brief("GetProcessTimes", c_int, HANDLE, *[c_void_p] * 4)
_list_modules = declare("K32EnumProcessModules", c_int, HANDLE, c_void_p, DWORD, c_void_p)
_create_mutex = _brief("CreateMutexW", HANDLE, c_void_p, c_int, c_wchar_p)

# By thread: its clock, and when that was new.
_stirred: dict[int, tuple[tuple[int, float], float]] = {}

current_cpu = _portable.current_cpu
has_children = _portable.has_children
lift_mask = _portable.lift_mask
look_at_limits_again = _portable.look_at_limits_again
open_bell = _portable.open_bell
running_on_host = _portable.running_on_host
seconds_preempted = _portable.seconds_preempted
set_short_slice = _portable.set_short_slice
sleep_with_gil = _portable.sleep_with_gil


@cache
def groups() -> Groups:
    return Groups(map(_count_cpus, range(_count_groups())))


@contextlib.contextmanager
def _closing(handle: int | None) -> Iterator[int | None]:
    """Calls that are given None fail, as they should."""
    try:
        yield handle
    finally:
        if handle:
            _close_handle(handle)


def _thread(thread_id: int) -> contextlib.AbstractContextManager[int | None]:
    if thread_id in (0, threading.get_native_id()):
        return contextlib.nullcontext(THIS_THREAD)
    return _closing(_open_thread(_SET_AND_QUERY_THREAD, False, thread_id))


def _mask_of(thread: int | None) -> _GroupMask | None:
    mask = _GroupMask()
    return mask if _get_thread_mask(thread, byref(mask)) else None


def get_mask(thread_id: int = 0) -> set[int] | None:
    with _thread(thread_id) as thread:
        mask = _mask_of(thread)
    return None if mask is None else groups().cpus(mask.group, mask.bits)


def get_process_mask() -> set[int] | None:
    own, system, mask = c_size_t(), c_size_t(), _mask_of(THIS_THREAD)
    if mask is None or not _get_process_mask(THIS_PROCESS, byref(own), byref(system)):
        return None
    return groups().of_process(mask.group, own.value, system.value)


def set_mask(cpus: Collection[int], thread_id: int = 0, near: int | None = None) -> str | None:
    with _thread(thread_id) as thread:
        if (present := _mask_of(thread)) is None:
            return f"the OS refused ({last_error()})"
        if (wanted := groups().mask(cpus, near, present.group)) is None:
            return "this process may not use them"
        # On Windows 11, a thread that has never been given a mask is free to change groups.
        if wanted == (present.group, present.bits):
            return None
        if not _set_thread_mask(thread, byref(_GroupMask(wanted[1], wanted[0])), None):
            return f"the OS refused ({last_error()})"
    return None


def lower_priority() -> tuple[int, int] | None:
    _set_priority(THIS_THREAD, _BELOW_NORMAL)
    return None


def set_quality(quality: Quality, *, is_low: bool = False) -> None:
    """It is advice, and Windows 10 before 1709 refuses it."""
    state = (DWORD * 3)(*_THROTTLING[quality])
    _set_information(THIS_THREAD, _POWER_THROTTLING, state, sizeof(state))


def cpu_seconds(number: int, *, is_process: bool) -> float:
    return _clock(number, is_process=is_process)[1]


def _clock(number: int, *, is_process: bool) -> tuple[int, float]:
    """When it started, which tells it from an earlier holder of its id, and its CPU seconds."""
    started, _, kernel, user = times = [c_uint64() for _ in range(4)]
    opened = _closing(_open_process(_QUERY_PROCESS, False, number)) if is_process else None
    with opened or _thread(number) as handle:
        (_process_times if is_process else _thread_times)(handle, *map(byref, times))
    return started.value, (kernel.value + user.value) / 1e7


def is_running(thread_id: int) -> bool:
    """Whether its clock has moved within two ticks. No documented call tells a thread's state.

    Threads and processes draw their ids from one pool, so at most one of the two clocks is there.
    """
    used = _clock(thread_id, is_process=False)
    used = used if used[1] else max(used, _clock(thread_id, is_process=True))
    now, (before, since) = perf_counter(), _stirred.get(thread_id, (None, 0.0))
    if used == before:
        return now - since < 2 * CLOCK_STEP
    if len(_stirred) > _MAX_STIRRED:
        _stirred.clear()
    _stirred[thread_id] = used, now
    return True


def library_stamp() -> int | None:
    needed = DWORD()
    return needed.value if _list_modules(THIS_PROCESS, None, 0, byref(needed)) else None


def claim_name(name: str) -> contextlib.ExitStack | None:
    """It is a mutex's, which nobody locks. The name lapses with its last handle."""
    if not (handle := _create_mutex(None, False, f"Global\\{name}")):
        return None
    if ctypes.get_last_error() == _ALREADY_EXISTS:
        _close_handle(handle)
        return None
    claim = contextlib.ExitStack()
    claim.callback(_close_handle, handle)
    return claim

"""Ask Windows about the machine. Nothing here interprets an answer."""

import ctypes
import os
import sys
import winreg
from ctypes import byref, c_int, c_uint16, c_uint64, c_void_p, sizeof

from ..._system.kernel32 import DWORD, HANDLE, declare, last_error
from ..._system.masks import process_mask
from .reader import Extras, job_quota

assert sys.platform == "win32"

_ALL_RELATIONS = _ALL_GROUPS = 0xFFFF
_BUFFER_TOO_SMALL = 122
_CPU_RATE_CONTROL = 15
_FIRST_CPU_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
# By the number that IsProcessorFeaturePresent takes.
_FEATURES = {
    19: "neon fma",
    38: "sse4_2",
    39: "avx",
    40: "avx2",
    41: "avx512f",
    43: "dotprod",
    46: "sve",
    66: "i8mm",
    67: "fp16",
    68: "bf16",
}

_get_processors = declare("GetLogicalProcessorInformationEx", c_int, c_int, c_void_p, c_void_p)
_count_cpus = declare("GetActiveProcessorCount", DWORD, c_uint16)
_query_job = declare("QueryInformationJobObject", c_int, HANDLE, c_int, c_void_p, DWORD, c_void_p)
_get_memory = declare("GlobalMemoryStatusEx", c_int, c_void_p)
_has_feature = declare("IsProcessorFeaturePresent", c_int, DWORD)


def processor_records() -> bytes:
    size = DWORD(0)
    while True:  # A CPU may be added between the call that sizes and the one that fills.
        buffer = ctypes.create_string_buffer(size.value)
        if _get_processors(_ALL_RELATIONS, buffer, byref(size)):
            return buffer.raw[: size.value]
        if ctypes.get_last_error() != _BUFFER_TOO_SMALL or size.value <= len(buffer):
            raise last_error()


def cpu_count() -> int:
    return _count_cpus(_ALL_GROUPS) or os.cpu_count() or 1


def quota() -> float | None:
    flags_and_rate = (DWORD * 2)()
    if not _query_job(None, _CPU_RATE_CONTROL, flags_and_rate, sizeof(flags_and_rate), None):
        return None  # The process is in no job.
    return job_quota(flags_and_rate[0], flags_and_rate[1], cpu_count())


def extras() -> Extras:
    present = (names for number, names in _FEATURES.items() if _has_feature(number))
    return Extras(
        allowed=tuple(sorted(process_mask() or ())),
        quota=quota(),
        memory=_memory(),
        soc=_chip_name(),
        features=frozenset(" ".join(present).split()),
    )


def _memory() -> int | None:
    status = (c_uint64 * 8)(64)  # It starts with its own size, and the total comes next.
    return (status[1] or None) if _get_memory(status) else None


def _chip_name() -> str | None:
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _FIRST_CPU_KEY) as key:
            name, _ = winreg.QueryValueEx(key, "ProcessorNameString")
    except (FileNotFoundError, PermissionError):
        return None
    return " ".join(str(name).split()) or None

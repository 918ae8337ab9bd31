"""Emit the machine code with which a chain tells the time, waits, and wakes the loop."""

from __future__ import annotations

import ctypes
import sys
import time
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

_WORD, _INT = ir.IntType(64), ir.IntType(32)
_LONG = cgutils.intp_t


def _call_c(builder: Any, name: str, *values: Any, returns: Any = _INT) -> None:
    kind = ir.FunctionType(returns, [value.type for value in values])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def pause(builder: Any) -> None:
    """Tell the core that this is a spin, so that its other hardware thread gets the time."""
    # Not `platform.machine()`: for an emulated x64 Python on Windows, that names the Arm hardware.
    target = binding.get_process_triple().partition("-")[0]
    if target == "x86_64":
        _call_c(builder, "llvm.x86.sse2.pause", returns=ir.VoidType())
    elif target in ("aarch64", "arm64"):
        _call_c(builder, "llvm.aarch64.hint", _INT(1), returns=ir.VoidType())


if sys.platform == "win32":
    from ..._system.kernel32 import declare

    _HIGH_RESOLUTION = 2  # `Sleep` would last until the timer's next tick, up to 16 ms.
    _SET_AND_WAIT = 0x100002
    _LONGEST_WAIT_MS = 16

    def _call_kernel32(builder: Any, name: str, *values: Any, returns: Any = _INT) -> Any:
        address = ctypes.cast(declare(name, None), ctypes.c_void_p).value
        kind = ir.FunctionType(returns, [value.type for value in values])
        return builder.call(builder.inttoptr(_LONG(address), kind.as_pointer()), values)

    def nanoseconds(builder: Any) -> Any:
        rate = ctypes.c_int64()
        declare("QueryPerformanceFrequency", ctypes.c_int, ctypes.c_void_p)(ctypes.byref(rate))
        ticks, real = cgutils.alloca_once(builder, _WORD), ir.DoubleType()
        _call_kernel32(builder, "QueryPerformanceCounter", ticks)
        scaled = builder.fmul(builder.sitofp(builder.load(ticks), real), real(1e9 / rate.value))
        return builder.fptosi(scaled, _WORD)

    def yield_core(builder: Any) -> None:
        _call_kernel32(builder, "SwitchToThread")

    def sleep_microseconds(builder: Any, count: Any) -> None:
        null, flags = _LONG(0), (_INT(_HIGH_RESOLUTION), _INT(_SET_AND_WAIT))
        timer = _call_kernel32(builder, "CreateWaitableTimerExW", null, null, *flags, returns=_LONG)
        due = cgutils.alloca_once_value(builder, builder.mul(count, _WORD(-10)))  # from now
        _call_kernel32(builder, "SetWaitableTimer", timer, due, _INT(0), null, null, _INT(0))
        _call_kernel32(builder, "WaitForSingleObject", timer, _INT(_LONGEST_WAIT_MS))
        _call_kernel32(builder, "CloseHandle", timer)

    def ring(builder: Any, descriptor: Any) -> None:
        """It is never reached, as loops have no bell here."""

else:

    def nanoseconds(builder: Any) -> Any:
        moment = cgutils.alloca_once(builder, ir.LiteralStructType([_LONG, _LONG]))
        _call_c(builder, "clock_gettime", _INT(time.CLOCK_MONOTONIC), moment)
        both = builder.load(moment)
        seconds, rest = (builder.sext(builder.extract_value(both, i), _WORD) for i in (0, 1))
        return builder.add(builder.mul(seconds, _WORD(10**9)), rest)

    def yield_core(builder: Any) -> None:
        _call_c(builder, "sched_yield")

    def sleep_microseconds(builder: Any, count: Any) -> None:
        _call_c(builder, "usleep", builder.trunc(count, _INT))

    def ring(builder: Any, descriptor: Any) -> None:
        one = builder.bitcast(cgutils.alloca_once_value(builder, _WORD(1)), cgutils.voidptr_t)
        _call_c(builder, "write", builder.trunc(descriptor, _INT), one, _LONG(8), returns=_LONG)

"""Kernels for test_steps.py. Each costs a compilation, so tests share them."""

import ctypes
import sys

import numba
import numpy as np

# Either takes the time to sleep: Windows in milliseconds, and the others in microseconds.
LIBRARY, SLEEP, NAP = ("kernel32", "Sleep", 1) if sys.platform == "win32" else (None, "usleep", 100)
sleep = ctypes.CDLL(LIBRARY)[SLEEP]
sleep.argtypes, sleep.restype = [ctypes.c_uint], ctypes.c_int


@numba.njit
def mix(start, stop, source, target):
    """Every index reads what other pieces of the step before have written."""
    for i in range(start, stop):
        target[i] = (3 * source[i] + source[(7 * i + 1) % len(source)] + source[-1 - i]) % 1_000_003


@numba.njit(nogil=True)
def gated(start, stop, state, held):
    """Count each index as arrived, and as passed. Those below ``held`` wait for ``state[2, 0]``."""
    for i in range(start, stop):
        state[0, i] += 1
        for _ in range(300_000):
            if i >= held or state[2, 0]:
                break
            sleep(NAP)
        if state[2, 1] and i == state[2, 1]:
            raise ValueError("bad index", i)
        state[1, i] += 1


@numba.njit("int64(int32, int32, float64[:], float64)")
def declared(start, stop, out, value):
    out[start:stop] = value
    return 1


@numba.njit(inline="always")
def assorted(start, stop, out, pair, text, items, scale=2):
    out[start:stop] = scale * (pair[0] + pair[1][0] + len(text) + items[0])
    return np.ones(3)


@numba.njit
def append(start, stop, items):
    items[start] += 1


@numba.njit
def untypable(start, stop, x):
    x.no_such_method()

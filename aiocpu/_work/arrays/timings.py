"""Learn whether a function is quicker whole or split, on arrays of a middling size.

There no threshold suits every function: a split costs a few hundred microseconds, for a second
worker's wake-up, the copy into the output and the check. Threads may race here.
"""

from __future__ import annotations

import functools
import math
from types import FunctionType, MethodType
from typing import Any

MAX_TIMED_BYTES = 8 << 20
_RUN = 4  # calls in a row when trying a way, since the first finds its cores cold
_RETRY_EVERY = 128  # calls, since the load and the data change
_CLEAR_GAIN_SECONDS = 0.004  # A split that takes so long has nothing to win back.


class Timings:
    def __init__(self) -> None:
        self._whole: list[float] = []
        self._split: list[float] = []
        self._calls = 0

    def is_to_split(self) -> bool:
        if self._calls % _RETRY_EVERY == 0:  # Both ways, so that they meet the same load.
            self._whole, self._split = [], []
        self._calls += 1
        whole, split = self._whole, self._split
        if len(split) < _RUN or min(split) > _CLEAR_GAIN_SECONDS:
            return True
        if len(whole) < _RUN:
            return False
        # A low one of each, since a call may also have waited for a core or for its loop.
        return sorted(split)[1] < sorted(whole)[1]

    def note(self, seconds: float, *, was_split: bool) -> None:
        if len(times := self._split if was_split else self._whole) < _RUN:
            times.append(seconds)


def timings_of(fn: Any, size: int, threads: int) -> Timings:
    """Sizes within a fifth of each other count as one."""
    return _timings(_identity_of(fn), int(4 * math.log2(size)), threads)


def _identity_of(fn: Any) -> int:
    """A closure that is made anew for each job is known by its code. Nothing is kept alive."""
    while type(fn) is functools.partial:
        fn = fn.func
    fn = fn.__func__ if type(fn) is MethodType else fn
    return id(fn.__code__ if type(fn) is FunctionType else fn)


@functools.lru_cache(1024)
def _timings(*key: int) -> Timings:
    return Timings()

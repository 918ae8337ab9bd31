"""Remember which functions' small jobs were too tiny to be worth a second worker.

A wrong guess delays the other workers by one piece, or one patrol. So it takes several tiny jobs in
a row, of one function and size, and an early wrong guess doubles that. Threads may race here.
"""

import functools
from types import FunctionType, MethodType
from typing import Any

_MAX_REMEMBERED = 1024
_FIRST_STREAK = 4


class Record:
    __slots__ = ("needed", "streak")

    def __init__(self) -> None:
        self.streak, self.needed = 0, _FIRST_STREAK

    def note(self, *, was_tiny: bool) -> None:
        if was_tiny:
            self.streak += 1
            return
        if self.needed <= self.streak < 8 * self.needed:  # Else it has paid for one slip.
            self.needed *= 2
        self.streak = 0


_records: dict[tuple[int, int], Record] = {}


def identity_of(fn: Any) -> int:
    """A closure made anew for each job is known by its code. Nothing is kept alive."""
    while type(fn) is functools.partial:
        fn = fn.func
    fn = fn.__func__ if type(fn) is MethodType else fn
    return id(fn.__code__ if type(fn) is FunctionType else fn)


def record_of(fn: Any, size: int) -> Record:
    key = identity_of(fn), size
    record = _records.get(key)
    if record is None:
        if len(_records) >= _MAX_REMEMBERED:
            _records.clear()
        record = _records[key] = Record()
    return record

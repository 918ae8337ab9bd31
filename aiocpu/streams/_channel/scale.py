"""How many items a buffer may hold, going by the sizes of the recent ones.

Counting each item in and out would need a lock, since writer and reader are different threads. So a
buffer's writer only lowers its capacity, to as many of the largest recent item as fit the bound.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import deque
from typing import Any

DEFAULT_ITEMS = 64
DEFAULT_BYTES = 32 << 20

_WEIGHTLESS = frozenset({int, float, bool, complex, type(None)})
_TEXTS = (str, bytes, bytearray)
_SEQUENCES = (tuple, list, deque)
_MAX_LOOKS = 256  # at the parts of one item
_MAX_FIELDS, _SAMPLE = 64, 8  # Of a longer collection, the first few parts stand for the rest.
_CELL_BYTES = 8
_PIXEL_BYTES = 3


class Scale:
    def __init__(self) -> None:
        self.capacity = DEFAULT_ITEMS
        # The largest size in this round of items, and in the one before. A round is longer than a
        # buffer, so nothing in the buffer is larger than both.
        self._largest = self._largest_before = self._count = 0

    def weigh(self, item: Any) -> int:
        """Return the new capacity."""
        return self._note(0 if type(item) in _WEIGHTLESS else size_of(item), 1)

    def weigh_all(self, items: list[Any]) -> int:
        is_weightless = _WEIGHTLESS.issuperset(map(type, items))
        return self._note(0 if is_weightless else max(map(size_of, items)), len(items))

    def _note(self, size: int, count: int) -> int:
        if self._count > 2 * DEFAULT_ITEMS:
            self._largest, self._largest_before, self._count = 0, self._largest, 0
        elif size <= self._largest:
            self._count += count
            return self.capacity
        self._largest, self._count = max(size, self._largest), self._count + count
        largest = max(self._largest, self._largest_before, 1)
        self.capacity = max(1, min(DEFAULT_ITEMS, DEFAULT_BYTES // largest))
        return self.capacity


def size_of(item: Any) -> int:
    """In bytes: of the parts that say their size, as far as a short look finds them."""
    size, seen, found = 0.0, set(), [(item, 1.0)]
    for thing, times in itertools.islice(found, _MAX_LOOKS):  # The list grows meanwhile.
        if type(thing) in _WEIGHTLESS:
            continue
        try:
            if isinstance(own := _size_or_parts(thing), int):
                size += times * max(0, own)
            elif id(thing) not in seen:
                seen.add(id(thing))
                if (count := len(own)) > _MAX_FIELDS:
                    own, times = itertools.islice(own, _SAMPLE), times * count / _SAMPLE
                found += [(part, times) for part in own if type(part) not in _WEIGHTLESS]
        except Exception:  # It only looks like one of those kinds.
            pass
    return int(size)


def _size_or_parts(thing: Any) -> Any:
    if isinstance(thing, _TEXTS):
        return len(thing)
    if isinstance(thing, _SEQUENCES):
        return thing
    if isinstance(thing, dict):
        return thing.values()
    if hasattr(type(thing), "columns"):  # a data frame
        return math.prod(thing.shape) * _CELL_BYTES
    if (size := getattr(thing, "nbytes", None)) is not None:
        return int(size)
    if hasattr(type(thing), "width") and not dataclasses.is_dataclass(thing):  # Pillow's, or PyAV's
        return int(thing.width) * int(thing.height) * _PIXEL_BYTES
    if callable(thing):  # A function or a model is shared by all the items.
        return 0
    if dataclasses.is_dataclass(thing):
        return [getattr(thing, field.name) for field in dataclasses.fields(thing)]
    return getattr(thing, "__dict__", {}).values()

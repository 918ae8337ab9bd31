"""How many items a buffer may hold, going by the sizes of the recent ones.

Counting each item in and out would need a lock, since writer and reader are different threads. So a
buffer's writer only lowers its capacity, to as many of the largest recent item as fit the bound.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

DEFAULT_ITEMS = 64
DEFAULT_BYTES = 32 << 20

_WEIGHTLESS = frozenset({int, float, bool, complex, type(None)})
_TEXTS = (str, bytes, bytearray)
_SEQUENCES = (tuple, list)
_DEPTH, _PARTS = 3, 16  # how far it looks into an item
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


def size_of(item: Any, depth: int = _DEPTH) -> int:
    """In bytes, or 0 if it does not say."""
    if type(item) in _WEIGHTLESS:
        return 0
    try:
        if isinstance(item, _TEXTS):
            return len(item)
        if isinstance(item, _SEQUENCES):
            return _size_of_parts(item, depth)
        if isinstance(item, dict):
            return _size_of_parts(item.values(), depth)
        if (size := getattr(item, "nbytes", None)) is not None:
            return max(0, int(size))
        if dataclasses.is_dataclass(item):
            return _size_of_parts([getattr(item, f.name) for f in dataclasses.fields(item)], depth)
        if hasattr(type(item), "width"):  # a picture of Pillow's or PyAV's
            return max(0, int(item.width) * int(item.height) * _PIXEL_BYTES)
    except Exception:  # It only looks like one of those.
        pass
    return 0


def _size_of_parts(parts: Any, depth: int) -> int:
    """Of a long one, the first few stand for the rest."""
    if not depth:
        return 0
    size = 0
    for part in itertools.islice(parts, _PARTS):
        if type(part) not in _WEIGHTLESS:
            size += size_of(part, depth - 1)
    return size if len(parts) <= _PARTS else size * len(parts) // _PARTS

"""Arrays that a module shares as it is imported.

A companion imports that module again, and would make an array of its own. So the parent tells it of
each such map beforehand, and the same call of `share` there finds it.
"""

from __future__ import annotations

import mmap
import sys
import weakref
from collections import Counter
from types import CodeType

Key = tuple[str, int, int, str]  # a module, a line, how often it has shared there, and the layout

MADE: weakref.WeakValueDictionary[Key, mmap.mmap] = weakref.WeakValueDictionary()
INHERITED: weakref.WeakValueDictionary[Key, mmap.mmap] = weakref.WeakValueDictionary()

_counts: weakref.WeakKeyDictionary[CodeType, Counter[int]] = weakref.WeakKeyDictionary()


def key_for_caller(layout: str) -> Key | None:
    """None unless this thread is importing a module."""
    frame = sys._getframe(1)
    while frame.f_code.co_name != "<module>":
        if frame.f_back is None:
            return None
        frame = frame.f_back
    if not getattr(frame.f_globals.get("__spec__"), "_initializing", False):
        return None
    counts = _counts.setdefault(frame.f_code, Counter())
    counts[frame.f_lineno] += 1
    return frame.f_globals["__name__"], frame.f_lineno, counts[frame.f_lineno], layout


def made() -> dict[Key, mmap.mmap]:
    """Another thread may be importing, so this does not iterate over the live dictionary."""
    alive = {getattr(ref, "key", None): ref() for ref in MADE.valuerefs()} if MADE else {}
    return {key: mapping for key, mapping in alive.items() if key and mapping is not None}

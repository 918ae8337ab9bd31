"""What a companion keeps between jobs, for as long as the object that it stands for lives.

That object, in the parent, is an *anchor*: a `per_worker`, a cached function, a memory map, or a
job's function. When it goes, the parent tells its companions to forget its token.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

KEPT: dict[int, Any] = {}  # in a companion, by token
is_companion = False

_tokens: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_numbers = itertools.count(1)


def token_of(anchor: object) -> int:
    """Its number, which unlike its id is never used again."""
    return _tokens.setdefault(anchor, next(_numbers))

"""Messages between a worker and its companion.

A message is a head, a table of its further parts' sizes, and the parts.
"""

from __future__ import annotations

import enum
import mmap
import struct
from collections.abc import Iterable
from typing import Any

from ..._system.children import Link
from ..kept import token_of
from ..memory import maps
from ..pickles.pickling import Parts

_HEAD = struct.Struct("<IIQ")  # kind, further parts, size of the first
_IS_MAP = -1
_GATHER_BYTES = 16 * 1024


class Kind(enum.IntEnum):
    """What a message is. The order matters: from DONE on, it ends a request."""

    # To the companion
    REQUEST = enum.auto()  # The function follows, unless it is kept there, and then the items.
    PARCEL = enum.auto()
    FORGET = enum.auto()
    GO_ON = enum.auto()
    LOG = enum.auto()  # From the companion, at any time during a request. It needs no answer.
    # One item's outcome. The companion then waits for GO_ON.
    RESULT = enum.auto()
    RAISED = enum.auto()
    UNPICKLABLE = enum.auto()
    # The last answer to a request
    DONE = enum.auto()
    BAD_FUNCTION = enum.auto()
    BAD_ITEMS = enum.auto()


class Wire:
    """Whole messages, over a link."""

    def __init__(self, link: Link, *, is_parent: bool) -> None:
        self._link, self._is_parent = link, is_parent
        self._read, self._write = link.read, link.write

    def send(self, *messages: tuple[Kind, Parts]) -> None:
        """Small parts are gathered into one write. Raise EOFError if the other side has gone."""
        gathered: list[Any] = []
        for kind, parts in messages:
            sizes = [_IS_MAP if isinstance(p, mmap.mmap | OSError) else len(p) for p in parts]
            gathered.append(_HEAD.pack(kind, len(sizes[1:]), sizes[0] if sizes else 0))
            if len(sizes) > 1:
                gathered.append(struct.pack(f"<{len(sizes) - 1}q", *sizes[1:]))
            for part, size in zip(parts, sizes, strict=True):
                if 0 <= size < _GATHER_BYTES:
                    gathered.append(part)
                    continue
                self._write(b"".join(gathered))
                gathered.clear()
                (self._write_map if size == _IS_MAP else self._write)(part)
        self._write(b"".join(gathered))

    def receive(self) -> tuple[int, Parts]:
        """Raise EOFError if the other side has gone."""
        kind, count, size = _HEAD.unpack(self._read(_HEAD.size))
        sizes: Iterable[int] = struct.unpack(f"<{count}q", self._read(8 * count)) if count else ()
        parts: Parts = [self._read(size)]
        parts += [maps.receive(self._link) if n == _IS_MAP else self._read(n) for n in sizes]
        return kind, parts

    def _write_map(self, mapping: Any) -> None:
        maps.send(self._link, mapping, token_of(mapping) if self._is_parent else 0)

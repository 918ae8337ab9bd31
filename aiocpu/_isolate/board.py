"""The memory that a worker shares with its companion. It outlasts the companion's death.

Each word has one writer while a request is out, and the worker clears them before the next.
"""

from __future__ import annotations

import mmap

# Written by the parent
STOP = 0  # begin no further item
# Written by the companion
STAGE = 1
CLOCK = 2  # `monotonic_ns` at the start of what a timeout applies to, or 0 if it applies to nothing
BEGUN = 3  # how many of the request's items
COUNT = 4  # of results in the journal. The parent clears it while the companion waits for GO_ON.
# Set by the parent, and cleared by the companion
IS_FORGETTING = 5

NOT_RECEIVED, AT_FUNCTION, AT_ITEMS = range(3)

MAX_RESULTS = 16 * 1024
JOURNAL_BYTES = 2 << 20
_ENDS_AT = 64
_JOURNAL_AT = _ENDS_AT + 8 * (MAX_RESULTS + 1)
BOARD_BYTES = _JOURNAL_AT + JOURNAL_BYTES

_CLEAR = memoryview(bytes(8 * IS_FORGETTING)).cast("q")


class Board:
    """Result i is ``journal[ends[i] : ends[i + 1]]``, once ``words[COUNT]`` exceeds i."""

    def __init__(self, descriptor: int) -> None:
        whole = memoryview(mmap.mmap(descriptor, BOARD_BYTES))
        self.words = whole[:_ENDS_AT].cast("q")
        self.ends = whole[_ENDS_AT:_JOURNAL_AT].cast("q")
        self.journal = whole[_JOURNAL_AT:]

    def clear(self) -> None:
        self.words[:IS_FORGETTING] = _CLEAR

    def disown(self) -> None:
        """In a forked child, which then raises rather than go on with its parent's items."""
        for view in (self.words, self.ends, self.journal):
            view.release()

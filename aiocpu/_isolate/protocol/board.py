"""The memory that a worker shares with its companion. It outlasts the companion's death.

Each word has one writer while a request is out, and the worker clears them before the next. It also
clears MARK while the companion waits for GO_ON.
"""

from __future__ import annotations

import marshal
import mmap
from typing import Any

# Written by the parent
STOP = 0  # begin no further item
# Written by the companion
STAGE = 1
CLOCK = 2  # `perf_counter_ns` at the start of what a timeout applies to, or 0 if there is nothing
BEGUN = 3  # how many of the request's items
MARK = 4  # the journal's bytes, plus ONE_RESULT for each result; one word, so never half written
# Set by the parent, and cleared by the companion
IS_FORGETTING = 5

NOT_RECEIVED, AT_FUNCTION, AT_ITEMS, AT_THREADS = range(4)

JOURNAL_BYTES = 2 << 20
_JOURNAL_AT = 64
BOARD_BYTES = _JOURNAL_AT + JOURNAL_BYTES

# The journal is the elements of a marshalled list, which is several times quicker to write and to
# read than a pickle for each. An element is a plain result, or a list that holds a result's pickle.
MARSHAL_VERSION = 2  # the last in which no element refers to another
ONE_RESULT = 1 << 32

_CLEAR = memoryview(bytes(8 * IS_FORGETTING)).cast("q")
_LIST_CODE = marshal.dumps([], MARSHAL_VERSION)[:1]


class Board:
    """One side's view of it: the words, and the journal."""

    def __init__(self, memory: mmap.mmap) -> None:
        whole = memoryview(memory)
        self.words = whole[:_JOURNAL_AT].cast("q")
        self.journal = whole[_JOURNAL_AT:]

    def clear(self) -> None:
        """Before a request."""
        self.words[:IS_FORGETTING] = _CLEAR

    def read(self, since: int, until: int) -> list[Any]:
        """The journal's elements between two values of MARK."""
        count = (until - since) // ONE_RESULT
        elements = self.journal[since % ONE_RESULT : until % ONE_RESULT]
        read: list[Any] = marshal.loads(_LIST_CODE + count.to_bytes(4, "little") + elements)
        return read

    def close(self) -> None:
        """Let go of the memory, which a traceback would keep. Others may still be writing."""
        self.words = self.journal = memoryview(bytearray(_JOURNAL_AT)).cast("q")

    def disown(self) -> None:
        """In a forked child, which then raises rather than go on with its parent's items."""
        self.words.release()
        self.journal.release()

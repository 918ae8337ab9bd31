"""A descriptor that any thread can make readable, to wake a loop that polls it."""

import os
from collections.abc import Callable


class Bell:
    """`ring` and `clear` run no Python code, so no signal handler can cut them in half.

    Either raises BlockingIOError if it has nothing to do.
    """

    __slots__ = ("clear", "readable", "ring", "writable")

    def __init__(
        self, readable: int, writable: int, ring: Callable[[], object], clear: Callable[[], object]
    ) -> None:
        self.readable, self.writable, self.ring, self.clear = readable, writable, ring, clear

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        """Only now, so that nobody can ring a number that has been reused."""
        self.ring = int  # for finalizers that are collected along with it
        for descriptor in {self.readable, self.writable}:
            close(descriptor)

"""A descriptor that any thread can make readable, to wake a loop that polls it."""

import functools
import io
import sys


class Bell:
    """`ring` and `clear` run no Python code, so no signal handler can cut them in half.

    The descriptors close with the last reference to those, so nobody can ring a reused number.
    """

    __slots__ = ("clear", "descriptor", "ring")

    def __init__(self, reader: io.FileIO, writer: io.FileIO) -> None:
        self.descriptor = reader.fileno()
        self.ring = functools.partial(writer.write, (1).to_bytes(8, sys.byteorder))
        self.clear = functools.partial(reader.read, 256)


class Descriptor(io.FileIO):
    """Closes without a ResourceWarning when it is collected."""

    __del__ = io.FileIO.close

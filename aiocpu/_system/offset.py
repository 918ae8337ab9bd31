"""Pick where a pool starts waking its cores, unlike the other pools on this host."""

import os
import socket
import sys
import zlib


class WakeOffset:
    """A random offset, moved on to the first one that no other open pool holds.

    Chance alone would put two processes on the same core of two every other time. The claim is a
    name in Linux's abstract socket namespace: nothing listens on it, it leaves no file, and it
    lapses with the process.
    """

    def __init__(self, equal_cpus: tuple[int, ...]) -> None:
        self.value = int.from_bytes(os.urandom(2))
        self._claim: socket.socket | None = None
        if sys.platform != "linux" or len(equal_cpus) < 2:
            return
        try:
            self._claim = socket.socket(socket.AF_UNIX)
        except OSError:
            return
        group = zlib.crc32(repr(equal_cpus).encode())
        for value in range(self.value, self.value + len(equal_cpus)):
            try:
                self._claim.bind(f"\0aiocpu/{group:x}/{value % len(equal_cpus)}")
            except OSError:
                continue
            self.value = value
            return
        self.release()

    def release(self) -> None:
        if self._claim is not None:
            self._claim.close()
            self._claim = None

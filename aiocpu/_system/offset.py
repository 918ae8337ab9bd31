"""Pick where a pool starts waking its cores, unlike the other pools on this host."""

import os
import zlib

from . import claim_name


class WakeOffset:
    """A random offset, moved on to the first one that no other open pool holds.

    Chance alone would put two processes on the same core of two every other time.
    """

    def __init__(self, equal_cpus: tuple[int, ...]) -> None:
        self.value = int.from_bytes(os.urandom(2))
        self._claim = None
        group, count = zlib.crc32(repr(equal_cpus).encode()), len(equal_cpus)
        for value in range(self.value, self.value + count) if count > 1 else ():
            self._claim = claim_name(f"aiocpu/{group:x}/{value % count}")
            if self._claim is not None:
                self.value = value
                return

    def close(self) -> None:
        if self._claim is not None:
            self._claim.close()
            self._claim = None

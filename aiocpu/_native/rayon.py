"""Rust's rayon, in tokenizers before 1.0. It sizes its pool for good, by its first user's mask.

Starting the pool early would make tokenizers warn after any fork, so it is told its size instead.
"""

import os

_VARIABLE = "RAYON_NUM_THREADS"


class RayonSize:
    def __init__(self) -> None:
        self._announced: str | None = None

    def announce(self, count: int) -> None:
        if _VARIABLE not in os.environ:
            os.environ[_VARIABLE] = self._announced = str(count)

    def withdraw(self) -> None:
        if self._announced is not None and os.environ.get(_VARIABLE) == self._announced:
            del os.environ[_VARIABLE]
        self._announced = None

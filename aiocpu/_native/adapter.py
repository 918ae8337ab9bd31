"""What an adapter can offer. Each overrides only what its library has."""

import abc
import ctypes
from collections.abc import Callable
from typing import Any

from .._patches import Patches


class Library:
    """All but `patch` and `start_threads` concern the calling thread alone."""

    name: str
    is_openmp = False

    def patch(self, patches: Patches) -> None:
        """Change what has to be changed in it while any runtime is open."""

    def fixes_openmp_size(self) -> bool:
        """Whether it has code that was compiled for one size of OpenMP's, and checks that."""
        return False

    def greet(self) -> int | None:
        """With the pin lifted: let it set itself up for this thread. Return its size, if any."""
        return None

    def resize(self, count: int) -> None:
        """Use ``count`` threads, the caller included."""

    def size_reader(self) -> Callable[[], int] | None:
        """A quick look at the size, if ordinary code is known to change it."""
        return None

    def muster(self, count: int) -> list[int]:
        """The ids of the team's other threads, if they do not inherit the caller's mask."""
        return []

    def disband(self) -> None:
        """End the threads that inherited the caller's mask. The next use starts new ones."""

    def lacks_threads(self, count: int) -> bool:
        """Whether a call with ``count`` threads might start some that the whole process uses."""
        return False

    def start_threads(self, count: int) -> None:
        """Start those now, so that they take after the calling thread."""


class SharedPool(Library, abc.ABC):
    """A library with one size for the process. `POOLS` calls these, one thread at a time."""

    @abc.abstractmethod
    def size(self) -> int: ...

    @abc.abstractmethod
    def set_size(self, count: int, mask: frozenset[int] | None = None) -> None:
        """Also hold the threads in use to ``mask``, if it can. None frees them."""

    def set_spin(self, *, is_short: bool) -> None:
        """Have its threads sleep soon after an operation, or spin for as long as they used to."""

    def after_fork(self, size_in_child: int | None) -> None:
        """On both sides. The size is given in a child, if it is to change."""
        if size_in_child is not None:
            self.set_size(size_in_child)


def quick_function(
    library: ctypes.CDLL, name: str, result: Any, *arguments: Any
) -> Callable[..., Any] | None:
    """A C function that is called with the GIL held: getting it back could take milliseconds."""
    try:
        return ctypes.PYFUNCTYPE(result, *arguments)((name, library))
    except AttributeError:
        return None


def required_function(
    library: ctypes.CDLL, name: str, result: Any, *arguments: Any
) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, library))

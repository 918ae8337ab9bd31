"""What an adapter can offer. Each overrides only what its library has."""

import abc
import ctypes
from collections.abc import Callable
from typing import Any


class Library:
    """All but `start_threads` concern the calling thread alone."""

    name: str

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

    def after_fork(self, size_in_child: int | None) -> None:
        """In the parent, with None, and in the child."""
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

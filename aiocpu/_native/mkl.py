"""Intel's MKL. Its own setting outranks OpenMP's, whose threads it uses."""

import ctypes

from .adapter import Library, required_function


class Mkl(Library):
    def __init__(self, name: str, library: ctypes.CDLL) -> None:
        self.name = name
        self._size = required_function(library, "MKL_Get_Max_Threads", ctypes.c_int)
        self._resize = required_function(
            library, "MKL_Set_Num_Threads_Local", ctypes.c_int, ctypes.c_int
        )

    def greet(self) -> int:
        size: int = self._size()  # It also makes MKL load its OpenMP, and count the cores.
        return size

    def resize(self, count: int) -> None:
        self._resize(count)

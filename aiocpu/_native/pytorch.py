"""PyTorch. It runs on OpenMP, and on x86 has a copy of MKL inside it.

At a thread's first operation it sets both to its own size, so that is made to happen first.
`torch.set_num_threads` is of no use here: it also changes the size that new threads begin with.
"""

import ctypes
from collections.abc import Callable
from types import ModuleType

from .adapter import Library
from .mkl import Mkl


class PyTorch(Library):
    name = "PyTorch"

    def __init__(self, torch: ModuleType) -> None:
        self._size: Callable[[], int] = torch.get_num_threads
        core = ctypes.CDLL(torch._C.__file__)  # Looking in it also looks in what it links to.
        self._mkl = Mkl(self.name, core) if hasattr(core, "MKL_Get_Max_Threads") else None

    def greet(self) -> int:
        return self._size()

    def resize(self, count: int) -> None:
        if self._mkl is not None:
            self._mkl.resize(count)

    def size_reader(self) -> Callable[[], int]:
        return self._size

"""PyTorch. It runs on OpenMP, and on x86 has a copy of MKL inside it.

At a thread's first operation it sets both to its own size, so that is made to happen first.
`torch.set_num_threads` is of no use here: it also changes the size that new threads begin with.
"""

import ctypes
import sys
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

    def fixes_openmp_size(self) -> bool:
        """Whether the program has called `torch.compile`, which compiles anew for each size.

        Its compiler is often imported for nothing, as by transformers, so that says too little.
        """
        compiler = sys.modules.get("torch._dynamo.eval_frame")
        backends = getattr(compiler, "cached_backends", None)
        return bool(backends) and any(map(callable, backends.copy().values()))  # type: ignore[union-attr]

    def greet(self) -> int:
        return self._size()

    def resize(self, count: int) -> None:
        if self._mkl is not None:
            self._mkl.resize(count)

    def size_reader(self) -> Callable[[], int]:
        return self._size

"""numba's parallel loops, which have a size for each thread.

`numba.set_num_threads` would launch the threading layer, which fixes multiprocessing's start
method. So this waits until the program launches it. numba offers no public way to hear of that.
"""

import functools
from collections.abc import Callable
from types import ModuleType

from .._patches import Patches
from . import workqueue
from .adapter import Library


class Numba(Library):
    name = "numba"

    def __init__(self, parallel: ModuleType, on_launch: Callable[[], object]) -> None:
        self._parallel = parallel
        self._on_launch = on_launch

    def patch(self, patches: Patches) -> None:
        parallel, launch = self._parallel, self._parallel._load_threading_functions

        @functools.wraps(launch)
        def launch_and_tell(layer: ModuleType) -> None:
            launch(layer)
            if layer.__name__.endswith(".workqueue"):
                workqueue.guard_later_calls(patches)
            self._on_launch()

        def is_on_workqueue() -> bool:
            return bool(parallel._threading_layer == "workqueue")

        patches.replace(parallel, "_load_threading_functions", launch_and_tell)
        workqueue.guard_first_calls(patches, is_on_workqueue)
        if is_on_workqueue():
            workqueue.guard_later_calls(patches)

    def greet(self) -> int:
        size: int = self._parallel.NUM_THREADS
        return size

    def resize(self, count: int) -> None:
        if set_size := getattr(self._parallel, "_set_num_threads", None):
            set_size(min(count, self._parallel.NUM_THREADS))

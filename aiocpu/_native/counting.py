"""Libraries that count the cores once, by the mask of the first thread to ask, and keep the answer.

scikit-learn's loops follow OpenMP's size up to that count. Arrow and Polars size their pools by it.
"""

from collections.abc import Callable

from .adapter import Library

# A module, and its function that makes the library count.
COUNTERS = {
    "sklearn.utils._openmp_helpers": "_openmp_effective_n_threads",
    "pyarrow.lib": "cpu_count",
    "polars": "thread_pool_size",
}


class CountsOnce(Library):
    def __init__(self, name: str, count_cores: Callable[[], object]) -> None:
        self.name = name
        self._count_cores = count_cores

    def greet(self) -> None:
        self._count_cores()

"""scikit-learn. Its loops follow OpenMP's size, up to a count of the cores that it takes once."""

from types import ModuleType

from .adapter import Library


class ScikitLearn(Library):
    name = "scikit-learn"

    def __init__(self, helpers: ModuleType) -> None:
        self._count_cores = helpers._openmp_effective_n_threads

    def greet(self) -> None:
        self._count_cores()

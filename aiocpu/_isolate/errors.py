"""The errors of isolation. Handlers that were written for a process pool's catch them too."""

import pickle

from .._errors import AiocpuError
from .._exports import export

try:
    from concurrent.futures.process import BrokenProcessPool
except RuntimeError:  # It cannot be imported once the program is exiting, so nobody can name it.
    from concurrent.futures import BrokenExecutor as BrokenProcessPool  # type: ignore[assignment]


@export
class WorkerCrashed(AiocpuError, BrokenProcessPool):
    """The companion process of an ``isolate=True`` call died. The item is not run again."""


class Unpicklable(TypeError, pickle.PicklingError):
    """`pickle` itself raises either, depending on the object."""

    def __reduce__(self) -> tuple[object, ...]:
        return TypeError, self.args, vars(self)  # A stored pickle must name no private module.

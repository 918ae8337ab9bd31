"""Copy an array into memory that companions can map."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, TypeVar, overload

from ..._checks import brief
from ..._exports import export
from .. import kept

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    Scalar = TypeVar("Scalar", bound=np.generic)


@overload
def share(array: NDArray[Scalar], /) -> NDArray[Scalar]: ...
@overload
def share(array: ArrayLike, /) -> NDArray[Any]: ...
@export
def share(array: Any, /) -> Any:
    """Copy ``array`` into shared memory, and return that: a plain ndarray.

    It and its views reach ``isolate=True`` calls by reference, so there is one copy in memory, and
    everyone sees every write. The memory is freed with the last reference in any process.
    """
    import numpy as np

    from .maps import new_memory  # It imports multiprocessing.

    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            "share() was given a masked array, and would lose its mask. "
            "Share its .data and its .mask, or its .filled()."
        )
    if hasattr(array, "to_numpy"):
        raise TypeError(
            f"share() was given a {type(array).__name__}, and would lose its labels and its "
            "columns' types. Share its .to_numpy(), and build a new one on that with copy=False."
        )
    source = np.asarray(array)
    if source.dtype.hasobject:
        raise TypeError(
            f"share() cannot take {brief(array)}, whose dtype {source.dtype} holds pointers into "
            "this process. Pass an array of numbers or fixed-width strings; for other objects, "
            "use per_worker."
        )
    is_fortran = source.flags.f_contiguous and not source.flags.c_contiguous
    _refuse_if_imported_again()
    mapping = new_memory(max(source.nbytes, 1))
    shared = np.ndarray(source.shape, source.dtype, mapping, order="F" if is_fortran else "C")
    shared[...] = source
    return shared


def _refuse_if_imported_again() -> None:
    """Handing it the parent's array would let the rest of the module initialise that again."""
    frame = inspect.currentframe() if kept.is_companion else None
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is not None and getattr(frame.f_globals.get("__spec__"), "_initializing", False):
        raise RuntimeError(
            f"module {frame.f_globals['__name__']!r} calls share() as it is imported, so each "
            "companion would make an array of its own, whose writes nobody else sees. Call share() "
            "in your main function or a server's lifespan, and pass the array as an argument."
        )

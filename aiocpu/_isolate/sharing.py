"""Arrays that cross to a companion by reference: those from `share`, memory maps, and views."""

from __future__ import annotations

import errno
import mmap
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from .._checks import brief
from .._errors import AiocpuWarning
from .._system.children import anonymous_file
from . import kept, mapped_files

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    Scalar = TypeVar("Scalar", bound=np.generic)

# A map costs a descriptor. That is too much for each of many small results, picked from many files.
_WORTH_MAPPING_BYTES = 1 << 20
_MEMMAP_FACTS = ("filename", "offset", "mode")


@overload
def share(array: NDArray[Scalar], /) -> NDArray[Scalar]: ...
@overload
def share(array: ArrayLike, /) -> NDArray[Any]: ...
def share(array: Any, /) -> Any:
    """Copy ``array`` into shared memory, and return that: a plain ndarray.

    It and its views reach ``isolate=True`` calls by reference, so there is one copy in memory, and
    everyone sees every write. The memory is freed with the last reference in any process.
    """
    import numpy as np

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
    _warn_if_imported_again()
    mapping = _new_memory(max(source.nbytes, 1))
    shared = np.ndarray(source.shape, source.dtype, mapping, order="F" if is_fortran else "C")
    shared[...] = source
    return shared


def _warn_if_imported_again() -> None:
    """Handing it the parent's array would let the rest of the module initialise that again."""
    frame = sys._getframe() if kept.is_companion else None
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is not None and getattr(frame.f_globals.get("__spec__"), "_initializing", False):
        warnings.warn(
            f"module {frame.f_globals['__name__']!r} calls share() as it is imported, so each "
            "companion makes an array of its own, whose writes nobody else sees. Call share() in "
            "your main function or a server's lifespan, and pass the array as an argument.",
            AiocpuWarning,
            stacklevel=3,
        )


def _new_memory(length: int) -> mmap.mmap:
    try:
        with anonymous_file(length) as file:
            return mapped_files.map_new_file(file.fileno(), length)
    except OSError as error:
        if error.errno == errno.EMFILE:
            error.add_note(f"aiocpu: {mapped_files.TOO_MANY_FILES}")
        raise


def reduce_array(array: Any, refer_to: Callable[[mmap.mmap], object], *, is_result: bool) -> Any:
    """Pickle's recipe for an array that can cross by reference, or else NotImplemented."""
    owner, base = array, array.base
    while base is not None and not isinstance(base, mmap.mmap):
        owner, base = base, base.obj if type(base) is memoryview else getattr(base, "base", None)
    if base is None or not array.size or array.dtype.hasobject:
        return NotImplemented
    if base.closed:
        raise ValueError("its memory map has been closed")
    is_small = array.nbytes < _WORTH_MAPPING_BYTES
    if is_result and is_small and not mapped_files.is_borrowed_or_nameless(base):
        is_whole = array.nbytes == getattr(owner, "nbytes", None)
        if not (is_whole and array.flags.writeable):
            return NotImplemented
    if not mapped_files.can_cross(base, owner):
        return NotImplemented
    offset = array.__array_interface__["data"][0] - mapped_files.address_of(base)
    layout = array.shape, array.dtype, offset, array.strides, array.flags.writeable
    facts = {name: getattr(array, name) for name in _MEMMAP_FACTS if hasattr(array, "_mmap")}
    return _array_on, (refer_to(base), type(array), *layout, facts)


def _array_on(
    mapping: mmap.mmap,
    kind: Any,
    shape: tuple[int, ...],
    dtype: Any,
    offset: int,
    strides: tuple[int, ...],
    is_writable: bool,
    facts: dict[str, Any],
) -> Any:
    import numpy as np

    array: Any = np.ndarray.__new__(kind, shape, dtype, mapping, offset, strides)
    array.flags.writeable = is_writable
    if facts:
        vars(array).update(facts, _mmap=mapping)
    return array

"""Arrays that cross to a companion by reference: those from `share`, memory maps, and views."""

from __future__ import annotations

import errno
import mmap
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from .._checks import brief
from .._system import anonymous_file
from . import mapped_files, module_arrays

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
    order: Any = "F" if is_fortran else "C"
    key = module_arrays.key_for_caller(f"{source.shape} {source.dtype} {order}")
    if key is not None and (mapping := module_arrays.INHERITED.get(key)) is not None:
        return np.ndarray(source.shape, source.dtype, mapping, order=order)
    mapping = _new_memory(max(source.nbytes, 1))
    shared = np.ndarray(source.shape, source.dtype, mapping, order=order)
    shared[...] = source
    if key is not None:
        module_arrays.MADE[key] = mapping
    return shared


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

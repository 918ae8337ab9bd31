"""Pickle by reference the arrays that can cross so: those from `share`, memory maps, and views."""

import mmap
from collections.abc import Callable
from typing import Any

from . import mapped_files

# A map costs a descriptor. That is too much for each of many small results, picked from many files.
_WORTH_MAPPING_BYTES = 1 << 20
_MEMMAP_FACTS = ("filename", "offset", "mode")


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


def reduce_masked_array(array: Any) -> Any:
    """Its own recipe copies its data and its mask, either of which may be shared."""
    return _masked, (array.data, array.mask, array.fill_value, array.hardmask)


def _masked(data: Any, mask: Any, fill_value: Any, is_hard: bool) -> Any:
    import numpy as np

    return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=is_hard)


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

"""Refuse to copy memory that was made for sharing. Neither side would see the other's writes.

`arrays` has already passed by reference whatever can cross so. This sees the rest: any object whose
memory belongs to something else. Where the system can tell, its address decides.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any

from ..._system import children
from . import mapped_files

CTYPES = ctypes.Array.__mro__[1]  # the base of them all


class NotShareable(TypeError):
    """Its message completes a sentence about whatever holds that memory."""


class SharedMemoryGuard:
    """For one pickle, during which it asks the system for its maps at most once."""

    def check(self, value: Any) -> None:
        """``value`` is an array, a tensor, a memoryview or a ctypes object."""
        address = None
        if isinstance(value, CTYPES):
            address = ctypes.addressof(value)  # type: ignore[arg-type]
        elif (storage := storage_of(value)) is not None:
            address = storage.data_ptr()
        elif not isinstance(value, memoryview):
            if not hasattr(type(value), "__array_interface__") or not value.size:
                return
            address = value.__array_interface__["data"][0]
        owner = _owner_of(value)
        if isinstance(owner, mmap.mmap):
            is_shared = _is_shared_map(owner)
        elif (storage := storage_of(owner)) is not None and storage.is_shared():
            is_shared = True
        else:
            is_shared = _is_borrowed(owner) and address is not None and self._is_shared(address)
        if is_shared:
            raise NotShareable(
                f"holds a {type(value).__name__} in memory that was made for sharing, and "
                "isolate=True could only pass a copy of that. Pass an array from aiocpu.share() or "
                "np.memmap instead, and wrap it inside the function, as with torch.from_numpy; or "
                "pass a copy, such as a tensor's .clone(), if that is all it needs."
            )

    @functools.cached_property
    def _is_shared(self) -> Callable[[int], bool]:
        return children.shared_address_test() or mapped_files.is_in_a_known_map


def storage_of(value: Any) -> Any:
    """The memory of an ordinary PyTorch tensor, or else None."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    is_ordinary = value.is_cpu and value.layout is torch.strided and not value.is_nested
    return value.untyped_storage() if is_ordinary else None


def _owner_of(value: Any) -> Any:
    """The object at the end of its chain of views."""
    base: Any
    while True:
        if isinstance(value, memoryview):
            base = value.obj
        elif isinstance(value, CTYPES):  # One that `from_buffer` has made keeps a view of that.
            kept = value._objects  # type: ignore[attr-defined]
            views = [*kept.values()] if isinstance(kept, dict) else [kept]
            base = value._b_base_  # type: ignore[attr-defined]
            if isinstance(base, ctypes._Pointer):  # It owns an address, and not what is there.
                base = None
            elif base is None and not value._b_needsfree_:  # type: ignore[attr-defined]
                base = next((each for each in views if isinstance(each, memoryview)), None)
        else:
            base = getattr(value, "base", None)
        if base is None:
            return value
        value = base


def _is_borrowed(owner: Any) -> bool:
    """Whether its memory may have come from anywhere."""
    if isinstance(owner, bytes | bytearray):
        return False
    if isinstance(owner, CTYPES):
        return not owner._b_needsfree_  # type: ignore[attr-defined]
    if (storage := storage_of(owner)) is not None:
        return not storage.resizable()
    return not getattr(getattr(owner, "flags", None), "owndata", False)


def _is_shared_map(mapping: mmap.mmap) -> bool:
    if "ACCESS_COPY" in repr(mapping):  # It has no attribute that says so.
        return False
    with memoryview(mapping) as view:
        if view.readonly or (is_shared := children.shared_address_test()) is None:
            return True
    return is_shared(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))  # It may be MAP_PRIVATE.

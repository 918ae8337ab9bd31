"""A worker's reusable memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..._checks import MAX_DIMENSIONS, at_most, whole_number

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 64


class Workspace:
    """One buffer per key. Growing replaces a buffer, so arrays given out earlier stay valid."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, NDArray[Any]] = {}

    def clear(self) -> None:
        self._buffers.clear()

    def array(
        self, shape: int | Sequence[int], dtype: DTypeLike, key: Hashable, first_size: int
    ) -> NDArray[Any]:
        import numpy as np

        lengths = (
            at_most(MAX_DIMENSIONS, "shape", shape) if isinstance(shape, Iterable) else [shape]
        )
        dims = [whole_number("a length in shape", length, 0) for length in lengths]
        kind = np.dtype(dtype)
        if kind.hasobject:
            raise TypeError(
                f"dtype={kind} holds references, which uninitialised memory cannot. "
                "Use a numeric dtype, or numpy.empty."
            )
        size = math.prod(dims) * kind.itemsize
        buffer = self._buffers.get(key)
        if buffer is None or len(buffer) < size:
            capacity = max(size, first_size if buffer is None else len(buffer) * 3 // 2)
            raw = np.empty(capacity + _ALIGNMENT, np.uint8)
            skip = -raw.ctypes.data % _ALIGNMENT
            buffer = self._buffers[key] = raw[skip : skip + capacity]
        return np.ndarray(dims, kind, buffer)

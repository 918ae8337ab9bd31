"""Load this package, and with it NumPy, which many programs never need."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from .tiling import Tiling


@functools.cache
def tiling() -> type[Tiling]:
    from .tiling import Tiling

    return Tiling


class Writable(Protocol):
    """A stored array, such as h5py's or zarr's."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __setitem__(self, index: Any, value: Any, /) -> None: ...

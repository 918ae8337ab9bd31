"""Load this package, and with it NumPy, which many programs never need."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .tiling import Tiling


@functools.cache
def tiling() -> type[Tiling]:
    from .tiling import Tiling

    return Tiling

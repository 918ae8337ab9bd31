"""One stage of a chain, and how it is cut into pieces."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVarTuple

from ..._checks import MAX_ITEMS, brief, name_of, optional_number, require_sync, whole_number

Ts = TypeVarTuple("Ts")

_PIECES_PER_THREAD = 8
_MAX_EXTENT = 2**62


class Step:
    """``kernel(start, stop, *args)``, for pieces that together cover ``range(extent)``.

    Pieces have ``chunk_size`` indexes each, or else there are eight per thread. They run in any
    order and at the same time, so none may write what another reads or writes. What the kernel
    returns is ignored. A step is immutable, and may be run any number of times.
    """

    __slots__ = ("_args", "_chunk_size", "_compiled", "_extent", "_is_jitted", "_kernel")

    def __init__(
        self,
        kernel: Callable[[int, int, *Ts], object],
        extent: int,
        /,
        *args: *Ts,
        chunk_size: int | None = None,
    ) -> None:
        self._is_jitted = _is_jitted(kernel)
        if not self._is_jitted:
            require_sync(kernel, "kernel")
        self._kernel: Callable[..., object] = kernel
        self._extent = whole_number("extent", extent, 0)
        self._args: tuple[Any, ...] = args
        self._chunk_size = optional_number("chunk_size", chunk_size)
        self._compiled: Any = None  # A worker sets it, on first use.
        if self._extent > _MAX_EXTENT:
            raise ValueError(f"extent={brief(extent)} is too large. Pass at most 2**62.")
        if chunk_size is not None and (count := self._cut(1)[0]) > MAX_ITEMS:
            raise ValueError(
                f"chunk_size={chunk_size} makes {count:,} pieces, and the limit is "
                f"{MAX_ITEMS:,}. Pass a larger one, or omit it."
            )

    @property
    def kernel(self) -> Callable[..., object]:
        return self._kernel

    @property
    def extent(self) -> int:
        return self._extent

    @property
    def args(self) -> tuple[Any, ...]:
        return self._args

    @property
    def chunk_size(self) -> int | None:
        return self._chunk_size

    def _cut(self, threads: int) -> tuple[int, int, int]:
        """The number of pieces, their size, and how many of the first are longer by one."""
        extent, size = self._extent, self._chunk_size
        if size is not None:
            return -(-extent // size), min(size, extent), 0
        count = min(extent, threads * _PIECES_PER_THREAD)
        return (count, *divmod(extent, count or 1))

    def __reduce__(self) -> tuple[Any, ...]:
        """What was compiled holds addresses, which mean nothing to a copy."""
        return _rebuild, (self._kernel, self._extent, self._args, self._chunk_size)

    def __repr__(self) -> str:
        return f"<Step {name_of(self._kernel)} over {self._extent}>"


def _rebuild(kernel: Any, extent: int, args: tuple[Any, ...], chunk_size: int | None) -> Step:
    return Step(kernel, extent, *args, chunk_size=chunk_size)


def bounds(index: int, extent: int, size: int, longer: int) -> tuple[int, int]:
    """Where a piece starts and stops. numba compiles this too."""
    start = index * size + min(index, longer)
    return start, min(extent, start + size + (index < longer))


def _is_jitted(kernel: Any) -> bool:
    registry = sys.modules.get("numba.core.registry")
    is_numbas = isinstance(kernel, getattr(registry, "CPUDispatcher", ()))
    return is_numbas and not kernel.targetoptions.get("forceobj")

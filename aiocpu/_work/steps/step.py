"""One stage of a chain, and how it is cut into pieces."""

from __future__ import annotations

import sys
from array import array
from collections.abc import Callable, Sequence
from mmap import mmap
from typing import Any, TypeVarTuple

from ..._checks import (
    MAX_ITEMS,
    brief,
    is_generator,
    name_of,
    optional_number,
    require_sync,
    whole_number,
)
from ..._exports import export
from ..._reporting import add_note, awaitable_error
from ..._sched import Route

Ts = TypeVarTuple("Ts")

_PIECES_PER_THREAD = 8
_MAX_PIECES = 2**15  # so that `edge` fits in 64 bits
_EQUAL, _TAPERED = 0, -1  # The latter shrink towards the end, so that workers finish together.
_MAX_EXTENT = 2**62
_UNPACKED_BY_EACH_CALL = (list, set, bytearray, array, memoryview, mmap)
_NOTE = "aiocpu: raised by step "


@export
class Step:
    """``kernel(start, stop, *args)``, for pieces that together cover ``range(extent)``.

    Pieces have ``chunk_size`` indexes each, or else there are eight per thread. They run in any
    order and at the same time, so none may write what another reads or writes. What the kernel
    returns is ignored. A step is immutable, and may be run any number of times.
    """

    __slots__ = ("_args", "_bound", "_chunk_size", "_extent", "_is_jitted", "_kernel", "_row")

    def __init__(
        self,
        kernel: Callable[[int, int, *Ts], object],
        extent: int,
        *args: *Ts,
        chunk_size: int | None = None,
    ) -> None:
        self._is_jitted = _is_jitted(kernel) and _can_be_kept(args)
        if not self._is_jitted:
            require_sync(kernel, "kernel")
        if is_generator(kernel):
            raise TypeError(
                f"kernel={name_of(kernel)} is a generator function, whose call does nothing. "
                "Pass a plain function."
            )
        self._kernel: Callable[..., object] = kernel
        self._extent = whole_number("extent", extent, 0)
        self._args: tuple[Any, ...] = args
        self._chunk_size = optional_number("chunk_size", chunk_size)
        # For a compiled chain: its entry, its arguments' address and their owner; and its row.
        self._bound: list[tuple[int, int, object]] = []
        self._row: tuple[int, array[int]] | None = None  # after its `cut_key`
        if self._extent > _MAX_EXTENT:
            raise ValueError(f"extent={brief(extent)} is too large. Pass at most 2**62.")
        if self._chunk_size and (count := -(-self._extent // self._chunk_size)) > MAX_ITEMS:
            raise ValueError(
                f"chunk_size={chunk_size} makes {count:,} pieces, and the limit is "
                f"{MAX_ITEMS:,}. Pass a larger one, or omit it."
            )

    @property
    def kernel(self) -> Callable[..., object]:
        """The function that is called for each piece."""
        return self._kernel

    @property
    def extent(self) -> int:
        """How many indexes the pieces cover together."""
        return self._extent

    @property
    def args(self) -> tuple[Any, ...]:
        """What the kernel is given after ``start`` and ``stop``."""
        return self._args

    @property
    def chunk_size(self) -> int | None:
        """The indexes in each piece, or None if the runtime chooses."""
        return self._chunk_size

    def _cut(self, route: Route) -> tuple[int, int]:
        """The number of pieces, and their size or kind."""
        extent, size = self._extent, self._chunk_size
        if size is not None:
            return -(-extent // size), min(size, extent)
        count = min(extent, route.plan.threads * _PIECES_PER_THREAD, _MAX_PIECES)
        # Slow cores are spared by counting pieces, which must then be alike.
        return count, _EQUAL if route.faster or route.plan.threads == 1 else _TAPERED

    def __reduce__(self) -> tuple[Any, ...]:
        """What was compiled holds addresses, which mean nothing to a copy."""
        return _rebuild, (self._kernel, self._extent, self._args, self._chunk_size)

    def __repr__(self) -> str:
        return f"<Step {name_of(self._kernel)} over {self._extent}>"


@export
def _rebuild(kernel: Any, extent: int, args: tuple[Any, ...], chunk_size: int | None) -> Step:
    return Step(kernel, extent, *args, chunk_size=chunk_size)


def edge(index: int, extent: int, count: int, size: int) -> int:
    """Where a piece starts, and the one before it stops. numba compiles this too."""
    if size > 0:
        return min(extent, index * size)
    if size == _EQUAL:
        return index * (extent // count) + min(index, extent % count)
    share, (whole, rest) = index * (2 * count - index), divmod(extent - count, count * count)
    return index + whole * share + rest * share // (count * count)


def blame(
    error: BaseException, steps: Sequence[Step], phase: int, piece: Sequence[int] | None
) -> BaseException:
    """Note which step raised. ``phase`` counts only those that have pieces."""
    number = [i for i, step in enumerate(steps) if step._extent][phase]
    kernel = steps[number]._kernel
    where = "while it was compiled" if piece is None else "on the piece {}:{}".format(*piece)
    error = awaitable_error(error, kernel)
    if piece is None and (notes := getattr(error, "__notes__", None)):
        notes[:] = [note for note in notes if not note.startswith(_NOTE)]  # numba raises it again.
    add_note(error, f"{_NOTE}{number}, {name_of(kernel)}, {where}")
    return error


def _can_be_kept(args: tuple[Any, ...]) -> bool:
    """Unpacked once. numba copies lists and sets in and out, and these buffers can move or go."""
    for value in args:
        if isinstance(value, _UNPACKED_BY_EACH_CALL) or (
            isinstance(value, tuple) and not _can_be_kept(value)
        ):
            return False
    return True


def _is_jitted(kernel: Any) -> bool:
    registry = sys.modules.get("numba.core.registry")
    if registry is None or not isinstance(kernel, getattr(registry, "CPUDispatcher", ())):
        return False
    options = vars(kernel)["targetoptions"]
    if options.get("parallel"):  # Two at once abort the process, on numba's workqueue layer.
        raise ValueError(
            f"kernel={name_of(kernel)} has parallel=True, but a step is split over the cores "
            "already. Remove that option, or call the kernel whole with runtime.run."
        )
    return not options.get("forceobj")

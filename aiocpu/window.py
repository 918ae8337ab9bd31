"""How an iteration space splits. Pure: nothing here knows of threads."""

import math
import sys
from collections.abc import Iterable, Sequence

from ._checks import MAX_DIMENSIONS, MAX_LISTED, at_most, brief, whole_number

__all__ = ["Window"]


class Window:
    """An N-dimensional range of indexes: one range per axis.

    Each dimension is an int, for ``range(n)``, or a range with a positive step. The pieces of a
    window keep its coordinates. Windows are immutable, and compare by value.
    """

    __slots__ = ("_ranges",)

    def __init__(self, *dims: int | range) -> None:
        if not dims:
            raise ValueError("a Window needs a dimension. Pass an int or a range for each axis.")
        self._ranges = tuple(map(_dimension, dims))

    @property
    def ranges(self) -> tuple[range, ...]:
        """The indexes along each axis."""
        return self._ranges

    @property
    def slices(self) -> tuple[slice, ...]:
        """An index for arrays: ``image[window.slices]``."""
        return tuple([slice(r.start, r.stop, r.step) for r in self._ranges])

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of indexes along each axis."""
        return tuple(map(len, self._ranges))

    @property
    def size(self) -> int:
        """The number of points in the window: the product of `shape`."""
        return math.prod(self.shape)

    def split(self, parts: int, axis: int = 0) -> "list[Window]":
        """Cut along ``axis`` into at most ``parts`` windows.

        None is empty, and their lengths differ by at most one.
        """
        return _Grid.of_parts(self, parts, axis).all()

    def tiles(self, shape: int | Sequence[int]) -> "list[Window]":
        """Cut into tiles of ``shape``, in row-major order.

        Tiles at the far edges may be smaller. An int means that length along every axis.
        """
        return _Grid.of_tiles(self, shape).all()

    def __eq__(self, other: object) -> bool:
        return self._ranges == other._ranges if isinstance(other, Window) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._ranges)

    def __repr__(self) -> str:
        return f"Window({', '.join(map(repr, self._ranges))})"


def _dimension(dim: int | range) -> range:
    if type(dim) is int and 0 <= dim <= sys.maxsize:
        return range(dim)
    if not isinstance(dim, range):
        if isinstance(dim, Iterable):
            raise TypeError(f"{brief(dim)} is not one dimension. Unpack a shape: Window(*shape).")
        dim = range(whole_number("a Window's dimension", dim, 0))
    if dim.step < 0:
        raise ValueError(f"{dim!r} runs backwards. Pass a range with a positive step.")
    if dim[sys.maxsize :]:
        raise ValueError(
            f"{brief(dim)} has more steps than Python can count. Pass a shorter range."
        )
    return dim


def _axis_index(axis: int, dimensions: int) -> int:
    if type(axis) is not int and (isinstance(axis, bool) or not hasattr(axis, "__index__")):
        raise TypeError(f"axis={brief(axis)} is not a whole number. Pass an int.")
    if not -dimensions <= axis < dimensions:
        raise ValueError(
            f"axis={brief(axis)} is out of range for {dimensions} dimensions. "
            f"Pass one from {-dimensions} to {dimensions - 1}."
        )
    return int(axis) % dimensions


class _Grid:
    """A partition of a window whose pieces are computed on demand.

    Along each axis there are ``count`` pieces of ``size`` steps, but for a shorter last one.
    """

    def __init__(self, window: Window, cuts: list[tuple[int, int]]) -> None:
        self._axes = [(r, *cut) for r, cut in zip(window.ranges, cuts, strict=True)][::-1]
        self._length = math.prod(count for count, _ in cuts) if window.size else 0

    @classmethod
    def of_parts(cls, window: Window, parts: int, axis: int) -> "_Grid":
        ranges = window._ranges
        axis = _axis_index(axis, len(ranges))
        return _Slabs(ranges, axis, whole_number("parts", parts))

    @classmethod
    def of_tiles(cls, window: Window, shape: int | Sequence[int]) -> "_Grid":
        dimensions = len(window.shape)
        sizes = (
            at_most(max(dimensions, MAX_DIMENSIONS), "tile", shape)
            if isinstance(shape, Iterable)
            else [shape] * dimensions
        )
        if len(sizes) != dimensions:
            raise ValueError(
                f"a tile of {brief(sizes)} does not fit a window of shape {window.shape}. "
                f"Give {dimensions} sizes, one for each axis."
            )
        sizes = [whole_number("a tile's size", size) for size in sizes]
        pairs = zip(window.shape, sizes, strict=True)
        return cls(window, [(-(-steps // size), size) for steps, size in pairs])

    def __len__(self) -> int:
        return self._length

    def require_at_most(self, limit: int) -> None:
        if self._length > limit:
            raise ValueError(
                f"that cuts the window into {self._length:,} pieces, and the limit is {limit:,}. "
                "Ask for larger pieces."
            )

    def piece(self, index: int) -> Window:
        ranges = []
        for whole, count, size in self._axes:
            index, place = divmod(index, count)
            part = whole[place * size : (place + 1) * size]
            # Slicing rounds the stop up to a whole step, which can pass the window's own.
            ranges.append(
                part if part.stop <= whole.stop else range(part.start, whole.stop, part.step)
            )
        window = Window.__new__(Window)
        window._ranges = tuple(ranges[::-1])
        return window

    def all(self) -> list[Window]:
        self.require_at_most(MAX_LISTED)
        return list(map(self.piece, range(self._length)))


class _Slabs(_Grid):
    """Equal parts along one axis. Small kernels spend much of their time here."""

    def __init__(self, ranges: tuple[range, ...], axis: int, parts: int) -> None:
        whole = self._whole = ranges[axis]
        self._before, self._after = ranges[:axis], ranges[axis + 1 :]
        self._length = min(parts, len(whole)) if all(ranges) else 0
        self._size, self._longer = divmod(len(whole), self._length or 1)

    def piece(self, index: int) -> Window:
        whole, size, longer = self._whole, self._size, self._longer
        start = index * size + (index if index < longer else longer)
        part = whole[start : start + size + (index < longer)]
        if part.stop > whole.stop:
            part = range(part.start, whole.stop, part.step)
        window = Window.__new__(Window)
        window._ranges = (*self._before, part, *self._after)
        return window

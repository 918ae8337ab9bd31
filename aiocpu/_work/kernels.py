"""Partition a window at submission, never from timing, so that reductions repeat exactly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._checks import MAX_ITEMS, brief, one_of, optional_number, require_sync
from .._sched import Route
from .._workers.functions.runners import ItemRunner
from ..window import Window, _axis_index, _Grid
from .blocked import Waiting
from .inputs import Inputs
from .maps import MapJob, SmallMapJob, is_small

WindowLike = Window | int | range | Sequence[int | range]

_PARTS_PER_THREAD = 4


def refuse_isolate(isolate: object, method: str) -> None:
    if isolate:
        raise ValueError(
            f"isolate=True does not work with {method}: in another process, writes to your arrays "
            "would go to copies and be lost. Use parallel_map(fn, window.split(n), isolate=True), "
            "with arrays from aiocpu.share."
        )


class Kernel:
    """The arguments of `parallel_for` and `schedule`, checked."""

    def __init__(
        self,
        kernel: Callable[[Window], Any],
        window: WindowLike,
        axis: int,
        strategy: str,
        chunk_size: int | None,
        tile: int | Sequence[int] | None,
    ) -> None:
        require_sync(kernel, "kernel")
        if not isinstance(window, Window):
            window = Window(*window) if isinstance(window, tuple | list) else Window(window)  # type: ignore[arg-type]
        self._fn = kernel
        self._window = window
        self._axis = _axis_index(axis, len(window.ranges))
        if strategy != "dynamic":
            strategy = one_of("strategy", strategy, ("dynamic", "static"))
        self.is_static = strategy == "static"
        if (steps := optional_number("chunk_size", chunk_size)) is not None:
            if tile is not None:
                raise ValueError(
                    f"chunk_size={chunk_size} and tile={brief(tile)} both say how to cut the "
                    "window. Pass only one."
                )
            tile = [steps if i == self._axis else max(n, 1) for i, n in enumerate(window.shape)]
        self._grid = None if tile is None else _Grid.of_tiles(window, tile)
        if self._grid is not None:
            self._grid.require_at_most(MAX_ITEMS)

    def grid(self, route: Route) -> _Grid:
        if self._grid is not None:
            return self._grid
        parts = route.plan.threads * (1 if self.is_static else _PARTS_PER_THREAD)
        return _Grid.of_parts(self._window, parts, self._axis)

    def job(self, route: Route, sink: Waiting) -> MapJob | SmallMapJob:
        grid = self.grid(route)
        if self.is_static or not is_small(len(grid), route):
            return self.chunked_job(grid, route, sink)
        return SmallMapJob(self._fn, _pieces(grid), route, sink, describe=_by_window(grid))

    def chunked_job(
        self,
        grid: _Grid,
        route: Route,
        sink: Waiting,
        on_arrival: Callable[[MapJob, bool], object] | None = None,
    ) -> MapJob:
        return MapJob(
            *(self._fn, _pieces(grid), route, sink, ItemRunner()),
            static=self.is_static,
            on_arrival=on_arrival,
            describe=_by_window(grid),
        )


def _pieces(grid: _Grid) -> Inputs:
    piece = grid.piece
    return Inputs(len(grid), lambda span: list(map(piece, span)), piece)


def _by_window(grid: _Grid) -> Callable[[int], str]:
    return lambda index: f"chunk {index}: {grid.piece(index)}"

"""Choose the tiles of a `map_array` call, and deal them out to its workers."""

from __future__ import annotations

import functools
import math
import sys
import threading

import numpy as np

from ..._checks import MAX_ITEMS
from ..._sched import Route
from ...topology._cpu import l2_share
from .kinds import Stored
from .operands import Operands

# Each NumPy operation gives the GIL up and takes it back. On less than this, workers spend
# their time passing it around.
_MIN_TILE_BYTES_WITH_GIL = 256 * 1024
_MIN_TILE_BYTES = 32 * 1024
# Up to here a tile is the core's L2, as fewer calls gain more than fitting does. Beyond, half.
_AMPLE_TILE_BYTES = 1 << 20
# Below this, a second worker's wake-up and the copy into the output cost most functions more than
# they gain.
MIN_SPLIT_BYTES = 512 * 1024
# Slices across the fast axis touch memory in runs; shorter ones waste cache lines and prefetch.
_MIN_RUN_BYTES = 4096
_HALOS_PER_TILE = 8  # at least, so that a quarter of the work at most is done twice
_MIN_SKEWED_STEPS = 16


class Cut:
    count = 1
    _skew = 0  # steps that the first tile gives to the second

    def __init__(
        self, operands: Operands, route: Route, steps: int | None, halo: int, written: int
    ) -> None:
        """Tiles have ``steps`` indexes each, or else fit the cache and hold whole blocks.

        ``written`` is the length of the blocks that the outputs are stored in.
        """
        self._length, self._steps = operands.length or 0, steps
        if steps is None:
            self._fit_the_cache(operands, route, halo, written)
        if self._steps is not None:
            self.count = max(1, -(-self._length // self._steps))
            if self.count > MAX_ITEMS:
                raise ValueError(
                    f"chunk_size={self._steps} makes {self.count:,} slices, and the limit is "
                    f"{MAX_ITEMS:,}. Pass a larger one, or omit it."
                )
        threads = route.plan.threads
        edges = [i * self.count // threads for i in range(threads + 1)]
        self._shares = list(map(range, edges, edges[1:]))  # Each worker has a contiguous one.
        self._lock = threading.Lock()

    def _fit_the_cache(self, operands: Operands, route: Route, halo: int, written: int) -> None:
        length, threads = self._length, route.plan.threads
        cache = min(l2_share(place.cpu) for place in route.places.values())
        has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        floor = _MIN_TILE_BYTES_WITH_GIL if has_gil and threads > 1 else _MIN_TILE_BYTES
        tile_bytes = max(floor, min(cache, _AMPLE_TILE_BYTES), cache // 2)
        if operands.bytes_to_read() <= 2 * threads * _AMPLE_TILE_BYTES:
            tile_bytes = max(tile_bytes, _AMPLE_TILE_BYTES)  # In so short a job, calls cost more.
        keep_temporaries_mapped(tile_bytes)
        count, grain, sliced = -(-operands.bytes_to_read() // tile_bytes), 1, operands.sliced()
        for array, axis in sliced:
            if isinstance(array, Stored):
                grain = max(grain, array.grain(axis))
                across = array.nbytes // max(1, math.prod(array.shape[:axis]))
            else:
                across = abs(array.strides[axis]) * length
            if 0 < across < array.nbytes:
                count = min(count, max(1, across // _MIN_RUN_BYTES))
        # Equal shares for the workers, as long as each share is worth waking one.
        workers = min(threads, 2 * operands.bytes_to_read() // MIN_SPLIT_BYTES)
        if halo:
            count = min(count, max(1, length // (_HALOS_PER_TILE * halo)))
            workers = min(workers, max(1, length // halo))
        count = self.count = max(1, min(length, -(-count // workers) * workers))
        grain = -(-grain // written) * written
        if grain > 1:
            self._steps = max(1, length // count // grain) * grain
        elif length >= count * _MIN_SKEWED_STEPS and any(array.ndim > 1 for array, _ in sliced):
            # With equal tiles, x @ x.T would give pieces that fit together, into the wrong shape.
            self._skew = int(length % count == 0)

    def take(self, worker: int) -> tuple[int, slice] | None:
        """The next tile of this worker's share, or else the last of the largest share left.

        Workers that took neighbouring tiles would fault in and clear the same huge pages.
        """
        with self._lock:
            shares = self._shares
            if shares[worker]:
                tile, shares[worker] = shares[worker][0], shares[worker][1:]
            else:
                if not shares[other := shares.index(max(shares, key=len))]:
                    return None
                tile, shares[other] = shares[other][-1], shares[other][:-1]
        if self._steps is not None:
            return tile, slice(tile * self._steps, min(self._length, (tile + 1) * self._steps))
        start, stop = tile * self._length // self.count, (tile + 1) * self._length // self.count
        return tile, slice(start - (tile == 1) * self._skew, stop - (tile == 0) * self._skew)


@functools.cache
def keep_temporaries_mapped(tile_bytes: int) -> None:
    """Stop glibc from returning each tile's temporaries to the OS, to fault them in again.

    It keeps up to twice the largest block (under 32 MiB) that was ever freed; see mallopt(3).
    Freeing one that was never touched raises that mark at no cost.
    """
    np.empty(min(8 * tile_bytes, 30 << 20), np.uint8)

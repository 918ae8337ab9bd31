"""What a function has around it in a companion: its worker, its pin and its libraries' sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..._clock import perf_counter_ns
from ..._native.catalog import CATALOG
from ..._native.team import Team
from ..._system import get_mask, set_mask, set_quality
from ..._system.masks import assume_process_mask
from ..._system.quality import Quality
from ..._workers.cores import imports
from ..._workers.functions.current import Worker, WorkerBase
from ..protocol.board import CLOCK, Board
from ..protocol.request import Placement, Request


class MainThread(WorkerBase):
    """A companion's main thread, which stands in for the worker that has sent the request."""

    _placement: Placement

    def __init__(self, board: Board, *, is_low: bool) -> None:
        super().__init__()
        self._is_low = is_low
        self._quality: Quality | None = None
        self._words = board.words
        self._index = self._count = 0
        self._team: Team | None = None  # from the first call that needs its libraries sized
        self._is_pinned = self._is_lifted = False

    def prepare(self, request: Request) -> None:
        """Take the worker's place, and size the libraries for it."""
        self._index, self._count = request.slot_index, request.slot_count
        if request.placement is not None:
            self._move(request.placement)
        _, cpus, needs_sizing, _, unpinned, _, _ = self._placement
        if needs_sizing and self._team is None:
            self._team = Team(self)
            CATALOG.open(self, len(unpinned))
            imports.require(self)
        if self._team is not None:
            assume_process_mask(unpinned)
            self._team.end_chunk()
            mask = frozenset(get_mask() or unpinned)
            self._team.fit(len(cpus) if needs_sizing else None, None if mask == unpinned else mask)

    def _move(self, placement: Placement) -> None:
        self._placement, self._is_pinned = placement, placement.is_pinned
        if placement.mask is not None:  # Not the process's, within which it could never widen.
            set_mask(placement.mask, near=placement.cpu.id)
        if placement.quality is not self._quality:
            self._quality = placement.quality
            set_quality(placement.quality, is_low=self._is_low)

    def describe(self) -> Worker:
        """It has no job, so it never shows a cancellation."""
        cpu, cpus, *_ = self._placement
        return Worker._at(self, None, self._index, self._count, cpu, cpus, self._is_pinned)

    @contextlib.contextmanager
    def lift_pin(self, *, fully: bool = False) -> Iterator[None]:
        """Go to the runtime's CPUs, and back."""
        mask, was_pinned, was_lifted = get_mask() or (), self._is_pinned, self._is_lifted
        set_mask(self._placement.unpinned)
        self._is_pinned, self._is_lifted = False, was_lifted or fully
        try:
            yield
        finally:
            set_mask(mask)
            self._is_pinned, self._is_lifted = was_pinned, was_lifted
            if self._team is not None:
                self._team.note_lifted()

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Set-up that a timeout cut short would start again in the next companion, for ever."""
        began, self._words[CLOCK] = self._words[CLOCK], 0
        paused = perf_counter_ns()
        try:
            yield
        finally:
            if began:
                self._words[CLOCK] = began + perf_counter_ns() - paused

    def lifts_imports(self) -> bool:
        """Not while the environment alone sizes its libraries."""
        return self._team is not None and not self._is_lifted

    def after_import(self) -> None:
        """Size the libraries that came with it."""
        if self._team is not None:
            self._team.refit()

    def alert(self) -> None:
        """Nothing is needed, as its team is fitted before every chunk."""

    def before_fork(self) -> None:
        """The child would wait for ever for a team that it does not have."""
        if self._team is not None:
            self._team.disband()

    def after_fork_in_child(self) -> None:
        """The child is not held to the worker's core."""
        set_mask(self._placement.unpinned)

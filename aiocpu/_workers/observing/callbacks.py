"""Tell a user's callback of each chunk, for `Runtime.observe`."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..._checks import name_of
from ..._exports import export
from ..._reporting import log
from .observers import EndedChunk, Observer


@export
@dataclass(frozen=True, kw_only=True, slots=True)
class ChunkStats:
    """One call, or one chunk of a larger job, that has just ended."""

    function: str
    """The name of the job's function."""
    priority: str
    """The job's priority: "high", "normal" or "low"."""
    wait_seconds: float
    """Its time in the queue, and waiting for its worker to wake."""
    run_seconds: float
    """How long it ran."""
    items: int
    """How many items it had."""


class _Reporter(Observer):
    def __init__(self, callback: Callable[[ChunkStats], object]) -> None:
        self._callback = callback
        self._has_failed = False

    def on_end(self, chunk: EndedChunk) -> None:
        if not chunk.items:
            return
        slot = chunk.slot
        stats = ChunkStats(
            function=name_of(slot.job.fn),
            priority=slot.route.request.priority,
            wait_seconds=max(0.0, chunk.began - (slot.queued_at or chunk.began)),
            run_seconds=chunk.ended - chunk.began,
            items=chunk.items,
        )
        try:
            self._callback(stats)
        except BaseException as error:
            if not self._has_failed:
                self._has_failed = True
                message = "the observer %s raised; its further errors are not logged"
                log(message, name_of(self._callback), error=error)


@contextlib.contextmanager
def observing(
    observers: list[Observer], callback: Callable[[ChunkStats], object]
) -> Iterator[None]:
    observers.append(reporter := _Reporter(callback))
    try:
        yield
    finally:
        observers.remove(reporter)

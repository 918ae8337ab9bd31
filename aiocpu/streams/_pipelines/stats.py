"""Where a stage's time goes: the running counters, and the snapshots that users see."""

from __future__ import annotations

from dataclasses import dataclass

from ..._clock import perf_counter
from ..._exports import export
from ..._reporting import add_note


@export
@dataclass(frozen=True, kw_only=True)
class StageStats:
    """The counters of one stage of a pipeline, or of its source."""

    name: str
    """Its ``name`` option, or else its function's name; unique within the pipeline."""
    concurrency: int
    """How many calls it may run at once."""
    items: int
    """How many items it has passed on. A batch counts as one."""
    errors: int
    """How many errors it has had, skipped ones included."""
    dropped: int = 0
    """How many items it has passed over for newer ones, under ``latest``."""
    busy_seconds: float
    """Time in its function, summed over its concurrent calls."""
    blocked_seconds: float
    """Time idle because its output was full: something later is slower."""
    starved_seconds: float
    """Time idle with no input: something earlier is slower."""


@export
@dataclass(frozen=True, kw_only=True)
class PipelineStats:
    """From `Pipeline.stats`: a snapshot of each stage's counters."""

    stages: tuple[StageStats, ...]
    """The source, and then each stage in order."""

    @property
    def bottleneck(self) -> str | None:
        """The name of the stage with the most busy time per concurrent call, if any has worked."""
        slowest = max(self.stages, key=lambda stage: stage.busy_seconds / stage.concurrency)
        return slowest.name if slowest.busy_seconds else None


class Counters:
    """They refer to no loop, so a source's thread can keep its own."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.items = self.errors = self.dropped = 0
        self.busy_seconds = 0.0
        self.busy_since: float | None = None  # for a source: while it is in `next()`
        self._idle = {"blocked": 0.0, "starved": 0.0}
        self._idle_now: tuple[str, float] | None = None

    def blame(self, error: BaseException, detail: str = "") -> BaseException:
        """Count an error, and name the stage in a note on it."""
        self.errors += 1
        add_note(error, f"aiocpu: raised in pipeline stage {self.name!r}{detail}")
        return error

    def note_idle(self, reason: str | None) -> None:
        """Begin a spell of being "blocked" or "starved", or with None, end it."""
        if self._idle_now is not None:
            earlier, since = self._idle_now
            self._idle[earlier] += perf_counter() - since
        self._idle_now = None if reason is None else (reason, perf_counter())

    def idle_seconds(self, reason: str) -> float:
        spell = self._idle_now  # Read once, since a source's thread may end the spell meanwhile.
        ongoing = perf_counter() - spell[1] if spell is not None and spell[0] == reason else 0.0
        return self._idle[reason] + ongoing

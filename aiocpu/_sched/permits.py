"""The right to run on a core. Which thread uses it is not the scheduler's concern."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

from .queues import Level


class Tally:
    """What one permit has done for one level. Being its own, it needs no lock."""

    __slots__ = ("chunks", "longest_wait", "waited")

    def __init__(self) -> None:
        self.chunks = 0  # that have ended
        self.waited = self.longest_wait = 0.0  # in a queue or the line

    def add(self, other: Tally) -> None:
        self.chunks += other.chunks
        self.waited += other.waited
        self.longest_wait = max(self.longest_wait, other.longest_wait)


class Lane:
    """The permits of one OS priority, one per core, and the two levels that they serve."""

    __slots__ = (
        *("allowance", "busy", "first", "forks", "former_tallies", "idle", "kept", "limit"),
        *("loans", "name", "open_to", "overtakes", "second", "short_handed"),
    )

    def __init__(self, name: str, first: Level, second: Level) -> None:
        self.name = name
        self.first = first
        self.second = second
        self.former_tallies = (Tally(), Tally())  # of permits that have left
        self.idle = 0  # one bit per permit
        self.busy = 0
        self.limit = 0  # on `busy`, from the quota
        self.overtakes = 0  # how often `first` has passed `second` over
        self.open_to: object = None  # the router whose calls may take the express path
        # What waiting wide slots keep from new work of each level: idle bits, and room in `limit`.
        self.kept: list[tuple[int, int]] | None = None
        self.loans: dict[Permit, tuple[Permit, ...]] = {}  # idle ones, by the "auto" borrower's
        self.forks: set[Any] = set()  # the fork jobs that are unfinished, or have a late slot
        self.allowance: float | None = inf  # for their running chunks; None: to be told again
        # Jobs with dormant slots that they could use. True: those are held back, not yet to come.
        self.short_handed: dict[Any, bool] = {}

    def lent(self) -> int:
        return sum({permit.bit for loan in self.loans.copy().values() for permit in loan})

    def open_for(self, rank: int) -> tuple[int, int]:
        """The bits that new work of this level may take, and how many of them."""
        bits, room = self.kept[rank] if self.kept else (0, 0)
        return self.idle & ~bits, self.limit - self.busy - room


class Permit:
    """Its holder runs `slot` while there is one, and leaves when it is retired and has none."""

    __slots__ = (
        *("bit", "busy_seconds", "busy_since", "cpu", "cpu_seconds", "helpers", "host"),
        *("is_blocked", "lane", "load", "on_cancel", "retired", "slot", "stands_by"),
        *("surplus_items", "tallies", "took_at", "wake"),
    )

    is_relief = False

    # The holder sets these. They are called without the lock, and may be called needlessly.
    wake: Callable[[], object]  # `slot` or `retired` has been set
    on_cancel: Callable[[Any], object]  # this job, of which it runs a chunk, has been cancelled
    is_blocked: Callable[[], bool]  # whether its chunk is asleep, and so has no use for a core

    def __init__(self, lane: Lane, bit: int, cpu: int) -> None:
        """With no ``bit`` it is a *guest*, which no route lists and no quota counts."""
        self.host = self  # A guest's is the permit whose core it shares.
        self.on_cancel, self.is_blocked = id, bool
        self.lane = lane
        self.bit = bit
        self.cpu = cpu
        self.cpu_seconds: Callable[[], float] = float  # that its holder has used, if it can tell
        self.slot: Any = None
        self.helpers: tuple[Permit, ...] = ()  # held for its wide slot: busy, with no slot
        self.retired = False
        self.stands_by = False  # whether its slot may be replaced, once that job has finished
        self.busy_since = 0.0  # of the present run of chunks, which `busy_seconds` lacks
        self.busy_seconds = 0.0
        self.took_at = 0.0  # when it last went from one slot straight to another
        self.load = 1.0  # the share of a core that it used, at the last review
        self.tallies = (Tally(), Tally())  # for its lane's first and second level
        self.surplus_items = 0  # over one per chunk

    def is_late(self) -> bool:
        """Whether it is held only for a fork job that has finished, and so is as good as idle."""
        slot = self.slot
        return slot is not None and slot.is_parallel and bool(slot.job.finished)

    def chunk_began(self) -> float:
        claimed_at: float = getattr(self.slot, "claimed_at", 0.0)
        return max(self.busy_since, self.took_at, claimed_at)

    def count_wait(self, rank: int, waited: float) -> None:
        tally = self.tallies[rank]
        tally.waited += waited
        if waited > tally.longest_wait:
            tally.longest_wait = waited


class ReliefPermit(Permit):
    """A guest with a thread of its own. Its `helpers` are only shared, like its `host`."""

    __slots__ = ()
    is_relief = True


class NestedPermit(Permit):
    """A guest on its host's own thread, whose chunk waits for `job`. It is given no other."""

    __slots__ = ("job",)

    def __init__(self, host: Permit, job: Any) -> None:
        super().__init__(job.route.lane, 0, host.cpu)
        self.host, self.job = host.host, job

    def itself(self, route: object) -> Permit:
        return self

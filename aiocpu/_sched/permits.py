"""The right to run on a core. Which thread uses it is not the scheduler's concern.

Permits are taken and freed here, under the scheduler's lock. Only the path of a plain call, in
`express/calls.py`, has its own copy of those few lines.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import inf
from typing import Any, NamedTuple

from .queues import Level


def do_nothing(*_: object) -> None:
    pass


class Sleep(NamedTuple):
    """The monitor's finding that a running chunk has no use for its core."""

    chunk_began: float  # which chunk it is about: the permit may have gone on to another since
    since: float
    # False if it may be computing after all: in a child process, say, or between short naps. That
    # is evidence enough to end a deadlock, but not to add threads for speed, or to lend its core.
    is_sure: bool


class Naps(NamedTuple):
    """The monitor's finding that fewer of a lane's chunks are awake at a time than are running."""

    running: int
    awake: int
    share: float  # of its time that one is awake, among those that stirred at all


class Tally:
    """What one permit has done for one level. Only its holder adds to it, so it needs no lock."""

    __slots__ = ("chunks", "longest_wait", "waited")

    def __init__(self) -> None:
        self.chunks = 0  # that have ended
        self.waited = self.longest_wait = 0.0  # in a queue or the line

    def count(self, waited: float) -> None:
        self.chunks += 1
        self.waited += waited
        if waited > self.longest_wait:
            self.longest_wait = waited

    def add(self, other: Tally) -> None:
        self.chunks += other.chunks
        self.waited += other.waited
        self.longest_wait = max(self.longest_wait, other.longest_wait)


class Team(tuple["Permit", ...]):
    """Some permits, with their bits at hand: on a large machine, adding those up takes long."""

    def __init__(self, permits: Iterable[Permit]) -> None:
        self.bits = sum([permit.bit for permit in self])


NO_TEAM = Team(())


class Lane:
    """The permits of one OS priority, one per core, and the two levels that they serve."""

    __slots__ = (
        *("allowance", "asleep", "awake_relief", "brisk", "busy", "first", "forks"),
        *("former_tallies", "idle", "kept", "limit", "loans", "name", "open_to", "overtakes"),
        *("naps", "relief", "second", "short_handed", "sleepers"),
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
        self.open_to: object = None  # the router whose jobs may take the express paths
        # What waiting wide slots keep from new work of each level: idle bits, and room in `limit`.
        self.kept: list[tuple[int, int]] | None = None
        self.loans: dict[Permit, Team] = {}  # idle ones, by the "auto" borrower's
        self.forks: set[Any] = set()  # the fork jobs that are unfinished, or have a late slot
        self.allowance: float | None = inf  # for their running chunks; None: to be told again
        # Jobs with dormant slots that they could use. True: those are held back, not yet to come.
        self.short_handed: dict[Any, bool] = {}
        self.relief: set[Permit] = set()  # the relief permits that have a slot
        # The rest follows from the monitor's last look, and is kept so that a call need not search.
        self.awake_relief: set[Permit] = set()  # those of `relief` that were not surely asleep
        self.asleep: tuple[Permit, ...] = ()  # the cores' own permits whose chunks slept
        self.naps: Naps | None = None
        self.sleepers: set[Permit] = set()  # each of these earns waiting work one more thread
        self.brisk = -1  # the bits of permits whose chunks are so short that waiting is quicker

    def lent(self) -> int:
        bits = 0
        for loan in self.loans.copy().values():
            bits |= loan.bits
        return bits

    def open_for(self, rank: int) -> tuple[int, int]:
        """The bits that new work of this level may take, and how many of them."""
        bits, room = self.kept[rank] if self.kept else (0, 0)
        return self.idle & ~bits, self.limit - self.busy - room


class Permit:
    """Its holder runs `slot` while there is one, and leaves when it is retired and has none."""

    __slots__ = (
        *("bit", "busy_seconds", "busy_since", "core", "cpu", "guests", "has_moved", "helpers"),
        *("lane", "on_cancel", "retired", "run_seconds", "sleep", "slot", "stands_by"),
        *("is_scout", "surplus_items", "tallies", "took_at", "wake"),
    )

    is_relief = False

    # The holder sets these. They are called without the lock, and may be called needlessly.
    wake: Callable[[], object]  # `slot` or `retired` has been set
    on_cancel: Callable[[Any], object]  # this job, of which it runs a chunk, has been cancelled

    def __init__(self, lane: Lane, bit: int, cpu: int) -> None:
        self.lane = lane
        self.bit = bit
        self.cpu = cpu
        self.core = self  # the permit that stands for the core on which its chunk runs
        self.has_moved = False  # whether `core` or `helpers` has changed unknown to a guest
        self.guests = 0  # how many relief chunks share its core
        self.on_cancel = do_nothing
        self.slot: Any = None
        self.sleep: Sleep | None = None
        self.helpers: tuple[Permit, ...] = ()  # held for its wide slot: busy, with no slot
        self.retired = False
        self.is_scout = False  # whether its holder must call `follow_up` before it runs its call
        self.stands_by = False  # whether its slot may be replaced, once that job has finished
        self.busy_since = 0.0  # of the present run of chunks, which `busy_seconds` lacks
        self.busy_seconds = 0.0
        # Its holder adds the time inside each chunk, without that for waking and for getting the
        # GIL. Only `spill_after` needs it.
        self.run_seconds = 0.0
        self.took_at = 0.0  # when it last went from one slot straight to another
        self.tallies = (Tally(), Tally())  # for its lane's first and second level
        self.surplus_items = 0  # over one per chunk

    def take(self, now: float) -> None:
        """It is idle. Set `slot` after this, since a holder that is awake acts on that at once."""
        self.lane.idle ^= self.bit
        self.lane.busy += 1
        self.busy_since = now

    def free(self, now: float) -> None:
        self.slot = None
        self.busy_seconds += now - self.busy_since
        self.lane.busy -= 1
        if not self.retired:
            self.lane.idle |= self.bit
        if self.helpers:
            helpers, self.helpers = self.helpers, ()
            for helper in helpers:
                helper.free(now)

    def is_late(self) -> bool:
        """Whether it is held only for a fork job that has finished, and so is as good as idle."""
        slot = self.slot
        return slot is not None and slot.is_parallel and bool(slot.job.finished)

    def chunk_began(self) -> float:
        given_at: float = getattr(self.slot, "given_at", 0.0)
        return max(self.busy_since, self.took_at, given_at)

    def present_sleep(self) -> Sleep | None:
        """What the monitor last found, unless that was about an earlier chunk."""
        sleep = self.sleep
        if sleep is None or self.slot is None or sleep.chunk_began != self.chunk_began():
            return None
        return sleep

    def is_surely_asleep(self) -> bool:
        """It is `present_sleep`, written out, since each call beside blocked ones asks this."""
        sleep, slot = self.sleep, self.slot
        if sleep is None or slot is None or not sleep.is_sure:
            return False
        began = sleep.chunk_began
        if self.busy_since > began or self.took_at > began:
            return False
        return not slot.is_parallel or slot.given_at <= began

    def has_slept(self, seconds: float, now: float) -> bool:
        return (sleep := self.present_sleep()) is not None and now - sleep.since >= seconds

    def count_chunk(self, rank: int, items: int) -> None:
        self.tallies[rank].chunks += 1
        self.surplus_items += items - 1

    def count_wait(self, rank: int, waited: float) -> None:
        tally = self.tallies[rank]
        tally.waited += waited
        if waited > tally.longest_wait:
            tally.longest_wait = waited


class Guest(Permit):
    """It shares another permit's `core`. Having no bit, it is in no route and no quota.

    Likewise it only shares its `helpers`, which go on with their own work.
    """

    __slots__ = ()

    def __init__(self, lane: Lane, core: Permit) -> None:
        super().__init__(lane, 0, core.cpu)
        self.core = core

    def take(self, now: float) -> None:
        self.busy_since = now

    def free(self, now: float) -> None:
        self.slot, self.took_at = None, now
        self.busy_seconds += now - self.busy_since


class ReliefPermit(Guest):
    """A guest with a thread of its own, which serves one level, and waits there in between."""

    __slots__ = ("level", "wakes_here")

    is_relief = True

    def __init__(self, level: Level, core: Permit) -> None:
        super().__init__(core.lane, core)
        self.level = level
        self.wakes_here = False  # whether its thread must wake on `cpu`, which is its waker's

    def take(self, now: float) -> None:
        self.busy_since = now
        self.core.guests += 1
        self.lane.relief.add(self)
        self.lane.awake_relief.add(self)
        self.level.idle_relief.pop(self, None)

    def free(self, now: float) -> None:
        is_wanted = self.level.queues or self.slot.route.line
        self.slot, self.took_at = None, now
        self.busy_seconds += now - self.busy_since
        self.core.guests -= 1
        self.lane.relief.discard(self)
        self.lane.awake_relief.discard(self)
        # Its sleep earned a thread. If work is waiting, that goes on to it; else it lapses, so
        # that a burst of computing calls just after a burst of I/O does not find forty threads.
        if not is_wanted:
            self.lane.sleepers.discard(self)
        if not self.retired:
            self.level.idle_relief[self] = None


class NestedPermit(Guest):
    """A guest on a worker's own thread, whose chunk waits for `job`. It is given no other."""

    __slots__ = ("job",)

    def __init__(self, outer: Permit, job: Any) -> None:
        super().__init__(job.route.lane, outer.core)
        self.job = job

"""The scheduler's counts at one moment. Taking them changes nothing, so it is safe on re-entry."""

from typing import NamedTuple

from .dispatch import Dispatcher
from .job import Admission
from .permits import Lane, Permit
from .routes import Route
from .rules.actors import Mailbox


class PermitCounts(NamedTuple):
    busy: bool
    busy_seconds: float
    chunks: int
    items: int
    native_threads: int
    running_seconds: float


class LevelCounts(NamedTuple):
    depth: int
    chunks: int
    wait_seconds: float
    max_wait_seconds: float
    rejected: int


class Census:
    def __init__(self, dispatcher: Dispatcher, line_route: Route | None) -> None:
        self._dispatcher, self._lined = dispatcher, line_route
        now, router = dispatcher.clock(), dispatcher.router
        serving = (*router.main.values(), *router.low.values())
        serving += tuple(permit for permit in dispatcher.permits if permit.is_relief)
        self.pin = router.layout.pin
        self.held_by = {held: p for p in dispatcher.permits if p.bit for held in p.helpers}
        self.permits = {p: _of_permit(p, p in self.held_by, now) for p in serving}
        threads = [permit for permit in dispatcher.permits if permit.bit or permit.is_relief]
        self.running = sum(permit.slot is not None and not permit.is_late() for permit in threads)
        self.pending = sum(
            job.admission is Admission.BOUNDED and not (job.has_started or job.stopped)
            for job in list(dispatcher.splits)
        )
        streams = list(dispatcher.streams)
        self.streams = len(streams)
        self.pending -= sum(  # They are among the queues' calls, and have started.
            job.admission is not Admission.BOUNDED and job.route.level.holds(job) for job in streams
        )
        self.mailboxes: list[Mailbox] = list(dispatcher.mailboxes)
        for mailbox in self.mailboxes:
            jobs = (job for copy in mailbox.copies if (job := copy.job) and job.has_started)
            self.pending -= sum(job.route.level.holds(job) for job in jobs)
        self.levels = {
            "high": self._count_level(dispatcher.main, 0),
            "normal": self._count_level(dispatcher.main, 1),
            "low": self._count_level(dispatcher.low, 1),
        }

    def _count_level(self, lane: Lane, rank: int) -> LevelCounts:
        level = (lane.first, lane.second)[rank]
        queues = list(level.queues.values())
        calls = sum(len(queue.calls) for queue in queues)
        if self._lined is not None and self._lined.level is level:
            calls += len(self._lined.line)
        if self.mailboxes:
            urgency = list(self._dispatcher.levels.values()).index(level)
            calls += sum(len(mailbox.waiting[urgency]) for mailbox in self.mailboxes)
        self.pending += calls
        splits = {slot.job for queue in queues for slot in queue.split_slots()}
        permits = [permit for permit in self._dispatcher.permits if permit.lane is lane]
        tallies = [lane.former_tallies[rank], *(permit.tallies[rank] for permit in permits)]
        slots = [permit.slot for permit in permits]
        running = sum(slot is not None and slot.route.level is level for slot in slots)
        return LevelCounts(
            depth=calls + sum(not job.stopped for job in splits),
            chunks=running + sum(tally.chunks for tally in tallies),
            wait_seconds=sum(tally.waited for tally in tallies),
            max_wait_seconds=max(tally.longest_wait for tally in tallies),
            rejected=level.rejected,
        )


def _of_permit(permit: Permit, is_held: bool, now: float) -> PermitCounts:
    extras = permit.helpers or permit.lane.loans.get(permit, ())
    granted = 0 if permit.slot is None else 1 + len(extras)
    busy = is_held or granted > 0
    seconds = permit.busy_seconds + (now - permit.busy_since if busy else 0.0)
    chunks = sum(tally.chunks for tally in permit.tallies)
    if permit.is_late():  # Once an await has ended, nothing of its job counts as running.
        busy, granted = False, 0
    running = max(0.0, now - permit.chunk_began()) if granted else 0.0
    return PermitCounts(busy, seconds, chunks, chunks + permit.surplus_items, granted, running)

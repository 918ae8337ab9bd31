"""The scheduler, as the rest of the package sees it.

It is made of collaborators. `Operations` has the lock, and the general way to submit, finish and
cancel a job. The paths in `express/` are short cuts past that. This class has the rarer
operations.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from .._errors import RuntimeClosed
from .._placement.layout import Layout
from . import upkeep
from .census import Census
from .express.actors import ActorPath
from .express.calls import CallPath
from .express.forks import ForkPath
from .express.streams import StreamPath
from .fork import ForkJob
from .guard import REENTERED, Effects
from .job import Job, Reservation, Slot, StreamJob
from .look import Look
from .operations import Chore, Operations, Services
from .permits import Lane, NestedPermit, Permit, ReliefPermit
from .routes import Route, Router
from .rules.actors import Mailbox
from .rules.admission import MAX_STREAMS
from .rules.loans import Loans
from .split import SplitJob


class Scheduler:
    """Any thread may call any method, also from a signal handler or a finalizer."""

    # These may be read without the lock.
    router: Router
    refusal: str | None = None  # why new work is refused, once closing

    def __init__(
        self,
        clock: Callable[[], float],
        services: Services,
        max_pending: int | None = None,
        *,
        spill_after: float | None = None,
        max_streams: int = MAX_STREAMS,
    ) -> None:
        ops = self._ops = Operations(clock, services, max_pending, max_streams, spill_after)
        self._guard, self._dispatcher = ops.guard, ops.dispatcher
        self._is_spared: Callable[[Job], bool] = lambda job: True  # what `abort` leaves alone
        self.clock, self.max_pending, self.spills = clock, max_pending, ops.relief.spills
        self.may_add_threads = spill_after != math.inf
        # These are bound here, and not wrapped, since one more function call costs a `run` 3%.
        calls, forks, streams = CallPath(ops), ForkPath(ops), StreamPath(ops)
        loans = Loans(ops.guard, ops.dispatcher.main)
        self.submit, self.cancel = ops.submit, ops.cancel
        self.submit_call, self.finish_guest_chunk = calls.submit, calls.finish_guest_chunk
        self.finish_chunk, calls.finish_fork_chunk = calls.finish_chunk, forks.finish_chunk
        self.follow_up = calls.follow_up
        self.submit_fork, self.collect = forks.submit, forks.collect
        self.stop_standing_by = forks.stop_standing_by
        self.open_stream, self.close_stream = streams.open, streams.close
        self.begin_stream_chunk, self.end_stream_chunk = streams.begin_chunk, streams.end_chunk
        actors = ActorPath(ops)
        self.submit_actor_job, self.finish_actor_job = actors.submit, actors.finish
        self.send_copy_away, self.bring_copy_back = actors.send_away, actors.bring_back
        self.borrow, self.end_loan = loans.borrow, loans.end
        self.is_held_here = ops.guard.is_held_here

    def ensure_progress(self) -> bool:
        """Before blocking on a job, perhaps in a signal handler. Return False if that would hang.

        The interrupted code may hold the lock, or may have released it and still owe a wake-up.
        """
        for permit in self._dispatcher.busy_permits():
            permit.wake()
        return not self.is_held_here()

    # For a job's owner

    def count_refusals(self, route: Route, count: int) -> None:
        """Of work that was given `Overloaded` before it became a job."""

        def add(route: Route, effects: Effects) -> None:
            route.level.rejected += count

        if self._guard.run(add, route) is REENTERED:
            self._ops.services.post(functools.partial(self._guard.run, add, route))

    def reserve(self, reservation: Reservation) -> None:
        """Make closing wait while ``reservation`` is outstanding."""
        reservations = self._ops.admission.reservations
        self._ops.run_or_defer(lambda each, _: reservations.setdefault(each), reservation)

    def unreserve(self, reservation: Reservation) -> None:
        def unreserve(reservation: Reservation, effects: Effects) -> None:
            self._ops.admission.reservations.pop(reservation, None)
            self._ops.check_drained(effects)

        self._ops.run_or_defer(unreserve, reservation)

    def truncate(self, job: SplitJob, last: int) -> None:
        """Items after number ``last`` are no longer wanted. Those before it still are."""

        def truncate(job: SplitJob, effects: Effects) -> None:
            job.last_wanted = min(job.last_wanted, last)
            effects += [slot.cut for slot in job.slots if slot.span.start > last]

        self._ops.run_or_defer(truncate, job)

    # For a permit's holder

    def recruit(self, job: ForkJob) -> None:
        """There are pieces for more of the job's slots."""
        self._ops.run(self._recruit, job)

    def _recruit(self, job: ForkJob, effects: Effects) -> None:
        if not job.finished:
            self._dispatcher.offer_dormant(job, self.clock(), effects, job.wakes_at_once)

    def submit_nested(self, guest: NestedPermit) -> None:
        """Its job is a part of accepted work, so it is never refused."""

        def submit(guest: NestedPermit, effects: Effects) -> None:
            self._dispatcher.offer_nested(guest, effects)
            self._ops.ask_for_patrols(effects)

        self._ops.run(submit, guest)

    def dismiss(self, guest: Permit) -> None:
        """Retire it, unless it has just been given a slot."""

        def dismiss(guest: Permit, effects: Effects) -> None:
            if guest.slot is None:
                upkeep.drop(self._dispatcher, [guest])

        self._ops.run(dismiss, guest)

    def give_back(self, guest: Permit) -> None:
        """This relief permit can get no thread. Its slot waits again, and hiring pauses."""

        def give_back(guest: Permit, effects: Effects) -> None:
            self._ops.relief.pause_hiring(self.clock())
            guest.retired = True
            self._take_slot_from(guest, effects)
            upkeep.drop(self._dispatcher, [guest])

        self._ops.run(give_back, guest)

    def begin_loading(self, guest: ReliefPermit) -> None:
        """Its new thread must first run the initializer, which may take far longer than the work.

        So its slot waits again, for whichever thread is free first. No more threads are hired until
        `end_loading`, since they would only wait for this one's initializer.
        """

        def begin(guest: ReliefPermit, effects: Effects) -> None:
            self._ops.relief.loading.add(guest)
            self._take_slot_from(guest, effects)
            guest.level.idle_relief.pop(guest, None)

        self._ops.run(begin, guest)

    def end_loading(self, guest: ReliefPermit) -> None:
        def end(guest: ReliefPermit, effects: Effects) -> None:
            self._ops.relief.loading.discard(guest)
            if guest.slot is None and not guest.retired:
                guest.level.idle_relief[guest], guest.took_at = None, self.clock()

        self._ops.run(end, guest)

    def _take_slot_from(self, guest: Permit, effects: Effects) -> None:
        dispatcher, slot = self._dispatcher, guest.slot
        if slot is not None and not (slot.is_parallel or slot.stopped):
            guest.free(self.clock())
            if dispatcher.put_back(slot, effects):
                self._ops.admission.count_again(slot)
                self._ops.relief.note_waiting(slot)
                self._ops.ask_for_patrols(effects)
        elif slot is not None and dispatcher.finish_chunk(guest, 0, effects):
            effects.append(slot.job.delivery())
        self._ops.check_drained(effects)

    def recover(self, permit: Permit, slot: Slot | None) -> None:
        """An exception has broken into the holder's own loop, as when a debugger quits there.

        That may have happened anywhere, even in the middle of `finish_chunk`, so it is treated as
        Ctrl-C in an operation is. ``slot`` is the last that the holder ran, and its job fails.
        """
        self.repair(None if slot is None else slot.job)
        self.stop_standing_by(permit)
        if slot is not None and permit.slot is slot:
            (self.finish_chunk if permit.bit else self.finish_guest_chunk)(permit, 0)

    def repair(self, job: Job | None) -> None:
        """On a thread that an exception has hit in our own code, while it was serving ``job``."""
        if self.is_held_here():
            self._guard.lock.release()
        with self._guard.lock:
            self._guard.casualties += (job,)
        self._guard.repeat([])

    # For the control thread

    def review(self, look: Look) -> float | None:
        """Publish what the monitor has seen, and act on it. Return the seconds to its next look.

        None means that it may rest until it is roused.
        """
        seconds: float | None = self._guard.run(self._review, look)
        return seconds

    def _review(self, look: Look, effects: Effects) -> float | None:
        ops, dispatcher, now = self._ops, self._dispatcher, self.clock()
        ops.on_work.pop(ops.services.rouse_monitor, None)
        upkeep.publish(dispatcher, look)
        ops.relief.review(look, ops.line_route, now, effects)
        # Moving a long line into the queues slows every call in it. So unlike other operations, a
        # look does that only if those calls must now be timed for `spill_after`.
        if ops.line_route and ops.relief.must_time(ops.line_route, now):
            ops.shut_lanes()
        ops.relieve_line(now, effects)
        if dispatcher.pending.deadlines:
            ops.admission.expire(effects)
        until_due = ops.relief.time_waits(now)
        ops.pace.is_hurried = True  # so that opening the lanes asks for no further look
        ops.open_lanes(effects)
        is_waiting = any(map(self.has_waiting_work, dispatcher.lanes))
        seconds, must_be_roused = ops.pace.after_look(
            dispatcher.permits, is_keen=ops.is_keen(), is_waiting=is_waiting
        )
        if must_be_roused:
            ops.on_work[ops.services.rouse_monitor] = None
            if ops.shut_lanes():  # The short cuts would go by without rousing it.
                dispatcher.settle(effects)
        return seconds and min(seconds, until_due)

    def patrol(self) -> bool:
        """Split overdue chunks, and end what nobody can hear from. Return whether to call again."""
        jobs = self._ops.run(self._patrol)
        for job in jobs or ():
            if job.stopped:  # Its owner was interrupted before it could cancel.
                self.cancel(job)
            elif job.sink.is_closed():
                self.cancel(job, RuntimeError("the call was dropped: its event loop was closed."))
            else:  # `abort` cannot see a call that a worker is just taking from the line.
                self._abort_unless_spared(job)
        return jobs is not None

    def _patrol(self, _: None, effects: Effects) -> list[Job] | None:
        ops, dispatcher = self._ops, self._dispatcher
        upkeep.split_overdue_chunks(dispatcher, effects)
        upkeep.fill_short_handed_jobs(dispatcher, effects)
        if ops.refusal is not None:
            ops.check_drained(effects)
            return dispatcher.live_jobs()
        ops.is_patrolled = ops.needs_patrols()
        return list(dispatcher.splits) if ops.is_patrolled else None

    # Closing

    def close(self, refusal: str) -> None:
        """Refuse new work. ``on_drained`` follows when the accepted work has ended."""
        self._ops.run_or_defer(self._close, refusal)

    def _close(self, refusal: str, effects: Effects) -> None:
        ops = self._ops
        self.refusal = ops.refusal = ops.refusal or refusal
        effects += [reservation.hurry for reservation in ops.admission.reservations]
        ops.ask_for_patrols(effects)
        ops.check_drained(effects)

    def abort(self, refusal: str, spare: Callable[[Job], bool]) -> None:
        """Close, wait for no reservation, and fail the accepted jobs that are not spared."""

        def seal(_: None, effects: Effects) -> list[Job]:
            self._ops.admission.is_sealed, self._is_spared = True, spare
            self._close(refusal, effects)
            return self._dispatcher.live_jobs()

        jobs = self._ops.run(seal)
        if jobs is REENTERED:
            self._ops.services.post(functools.partial(self.abort, refusal, spare))
            return
        for job in jobs:
            self._abort_unless_spared(job)

    def _abort_unless_spared(self, job: Job) -> None:
        if not self._is_spared(job):
            self.cancel(job, RuntimeClosed("the runtime was closed before this call could finish."))

    def refuse_after_fork(self, refusal: str) -> None:
        """In the child, where the lock's holder may not exist, and nothing will ever run."""
        self._guard.renew_lock()
        self.refusal = self._ops.refusal = refusal
        self._ops.admission.is_sealed = True
        self._ops.shut_lanes()

    # Configuring, by one thread at a time

    def draft(self, layout: Layout, ranks: dict[int, int]) -> Router:
        """A router for `install`. It has the permits in service, and new ones that need holders."""
        main, low = (
            upkeep.draft(self._dispatcher, lane, layout) for lane in self._dispatcher.lanes
        )
        return Router(layout, main, low, ranks)

    def install(self, router: Router) -> None:
        """Switch configuration, losing no work. Permits that ``router`` lacks are retired."""

        def install(router: Router, effects: Effects) -> None:
            self.router = router
            self._ops.relief.deadlocks.stuck.clear()
            upkeep.install(self._dispatcher, router, effects)

        self._ops.run(install, router)

    def retire_all(self) -> None:
        self._ops.run(lambda _, effects: upkeep.retire(self._dispatcher.permits, effects))

    # Looking

    def tell_of_work(self, chore: Chore) -> bool:
        """Post ``chore`` when a chunk next starts. If one is running, return False instead."""

        def ask(_: None, effects: Effects) -> bool:
            if self._dispatcher.busy_permits():
                return False
            self._ops.on_work[functools.partial(self._ops.services.post, chore)] = None
            return True

        # Asking would move a line into the queues, and so slow down a long burst of calls.
        return not self._dispatcher.busy_permits() and self._ops.run(ask) is True

    def has_waiting_work(self, lane: Lane) -> bool:
        """It needs no lock."""
        line_route = self._ops.line_route
        has_line = line_route is not None and line_route.lane is lane and line_route.line
        return bool(has_line or lane.first.queues or lane.second.queues)

    def live_jobs(self) -> list[Job]:
        jobs: list[Job] = self._ops.run(lambda *_: self._dispatcher.live_jobs())
        return jobs

    def open_streams(self) -> list[StreamJob]:
        """Those of actors too."""
        jobs = self._guard.run(lambda *_: self._dispatcher.threaded_jobs(), None)
        return [job for job in jobs if job.is_endless]

    def jobs_of(self, mailbox: Mailbox) -> list[StreamJob]:
        """Under the lock, or one could be missed on its way to a copy."""
        jobs: list[StreamJob] = self._guard.run(lambda *_: mailbox.jobs(), None)
        return mailbox.jobs() if jobs is REENTERED else jobs

    def census(self) -> Census:
        def count(*_: object) -> Census:
            return Census(self._dispatcher, self._ops.line_route)

        census: Census = self._guard.run(count, None)
        return count() if census is REENTERED else census

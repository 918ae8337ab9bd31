"""The operations that take the lock. `guests` and `streams` have more; `express` has short cuts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from .._errors import RuntimeClosed
from .._placement.layout import Layout
from .admission import MAX_STREAMS, AdmissionControl
from .census import Census
from .fork import ForkJob
from .guard import REENTERED, Effects, Operation
from .job import Admission, Call, Job, Reservation, StreamJob
from .parallel import ParallelJob
from .permits import Lane, Permit
from .relief import Relief
from .routes import Route, Router
from .split import SplitJob
from .streams import StreamTurns
from .upkeep import Upkeep

Chore = Callable[[], object]


class Spilling(NamedTuple):
    after: float
    hire: Callable[[Permit], object]  # is posted to find a relief permit a holder, and wake it
    start_reviews: Chore  # is posted when `review` has something to do


class Scheduler(StreamTurns):
    """Any thread may call any method, also from a signal handler or a finalizer."""

    router: Router  # This, `refusal` and `max_pending` may be read without the lock.

    def __init__(
        self,
        clock: Callable[[], float],
        max_pending: int | None,
        *,
        post: Callable[[Chore], object],
        start_patrols: Chore,
        on_drained: Chore,
        spilling: Spilling | None = None,
        max_streams: int = MAX_STREAMS,
    ) -> None:
        """``post`` must be re-entrant, and run its chores in order on a thread without signals.

        It is given ``start_patrols`` when `patrol` has something to do, and ``on_drained`` when
        closing has nothing left to wait for. Both may come more than once.
        """
        dispatcher, relief = Upkeep(clock), None
        if spilling is not None:
            hire = spilling.hire
            relief = Relief(dispatcher, spilling.after, lambda p: post(functools.partial(hire, p)))
            self._start_reviews = functools.partial(post, spilling.start_reviews)
        super().__init__(dispatcher, max_pending, relief, post)
        self._admission = AdmissionControl(dispatcher, max_pending, max_streams, relief)
        self._start_patrols = functools.partial(post, start_patrols)
        self._on_drained = functools.partial(post, on_drained)
        self._spare: Callable[[Job], bool] = lambda job: True  # what `abort` leaves alone

    def _run(self, operation: Operation, subject: object = None) -> Any:
        def with_lanes_shut(subject: object, effects: Effects) -> Any:
            self._shut_lanes()
            if self._dispatcher.pending.deadlines:
                self._admission.expire(effects)
            result = operation(subject, effects)
            self._open_lanes(effects)
            return result

        return self._guard.run(with_lanes_shut, subject)

    def _run_or_defer(self, operation: Operation, subject: object) -> Any:
        result = self._run(operation, subject)
        if result is REENTERED:
            self._post(functools.partial(self._run, operation, subject))
        return result

    def is_held_here(self) -> bool:
        return self._guard.is_held_here()

    def ensure_progress(self) -> bool:
        """Before blocking on a job, perhaps in a signal handler. Return False if that would hang.

        The interrupted code may hold the lock, or may have released it and still owe a wake-up.
        """
        for permit in self._dispatcher.permits:
            if permit.slot is not None:
                permit.wake()
        return not self.is_held_here()

    # The way in

    def submit(self, job: Job) -> None:
        """Accept a job, or raise without having started any of it. It also resumes an open one."""
        refusal = self._run(self._submit, job)
        if refusal is None:
            return
        if refusal is not REENTERED:
            try:
                raise refusal
            finally:
                refusal = None  # The traceback holds this frame.
        if self.refusal is not None:
            raise RuntimeClosed(self.refusal)
        self._post(functools.partial(self._submit_deferred, job))

    def _submit(self, job: Any, effects: Effects) -> Exception | None:
        dispatcher = self._dispatcher
        if job.finished:
            return None
        if job.route.router is not self.router:
            job.route = self.router.successor(job.route)
        if job.route.rank and job.route.lane.short_handed:
            dispatcher.fill_urgent_jobs(job.route.lane, effects)
        if (refusal := self._admission.admit(job, self.refusal)) is not None:
            return refusal
        if job.has_own_thread:
            job.is_open, dispatcher.streams[job] = True, None
            if job.admission is not Admission.BOUNDED:
                return None
        if isinstance(job, ParallelJob):
            dispatcher.offer_parallel(job, effects)
            self._ask_for_patrols(effects)
        else:
            dispatcher.offer_call(job, effects)
            if dispatcher.pending.deadlines:
                self._ask_for_patrols(effects)
        return None

    def _submit_deferred(self, job: Job) -> None:
        if (refusal := self._run(self._submit, job)) is not None:
            self.cancel(job, refusal)

    def _wait_again(self, call: Call, effects: Effects) -> None:
        """It was taken from the head of its queue, and could not run after all."""
        queued_at = call.queued_at
        self._dispatcher.offer_call(call, effects)
        if not call.running:
            call.queued_at = queued_at
            call.route.level.queues[call.route.bits].calls.move_to_end(call, last=False)
            self._admission.count_again(call)
            self._ask_for_patrols(effects)

    def count_refusals(self, route: Route, count: int) -> None:
        """Of work that was given `Overloaded` before it became a job."""

        def add(route: Route, effects: Effects) -> None:
            route.level.rejected += count

        if self._guard.run(add, route) is REENTERED:
            self._post(functools.partial(self._guard.run, add, route))

    def reserve(self, reservation: Reservation) -> None:
        """Make closing wait while ``reservation`` is outstanding."""
        self._run_or_defer(lambda r, _: self._admission.reservations.setdefault(r), reservation)

    def unreserve(self, reservation: Reservation) -> None:
        self._run_or_defer(self._unreserve, reservation)

    def _unreserve(self, reservation: Reservation, effects: Effects) -> None:
        self._admission.reservations.pop(reservation, None)
        self._check_drained(effects)

    # On a running slot's worker

    def recruit(self, job: ForkJob) -> None:
        """There are pieces for more of the job's slots."""
        self._run(self._recruit, job)

    def _recruit(self, job: ForkJob, effects: Effects) -> None:
        if not job.finished:
            self._dispatcher.offer_dormant(job, self.clock(), effects, job.wakes_at_once)

    def _finish_chunk_in_general(self, permit: Permit, items: int) -> None:
        guard, job = self._guard, permit.slot.job
        results = getattr(permit.slot, "out", None)
        effects: Effects = []
        with guard.lock:
            if guard.casualties:
                guard.repair(effects)
            if self._lined is not None:
                self._shut_lanes()
            if self._dispatcher.pending.deadlines:
                self._admission.expire(effects)
            delivers = self._dispatcher.finish_chunk(permit, items, effects)
            if self.refusal is not None:
                self._check_drained(effects)
            self._open_lanes(effects)
        for effect in effects:
            effect()
        sink, receipt = job.sink, job.receipt
        del job, results  # Their objects are then freed by the caller, or else here, unlocked.
        if delivers:
            sink.deliver(receipt)

    # Ending early

    def cancel(self, job: Job, error: BaseException | None = None) -> bool:
        """Start no more of a job. It finishes when its running chunks have returned.

        Return whether ``error`` became its outcome: not if it had one, or its caller had left.
        """
        if error is None:
            job.stop()
        elif job.is_cancelled():
            error = None
        return self._run_or_defer(functools.partial(self._cancel, error), job) is True

    def _cancel(self, error: BaseException | None, job: Job, effects: Effects) -> bool:
        if job.finished:
            return False
        is_outcome = error is not None and not job.stopped
        if is_outcome:
            job.error = error
        self._dispatcher.cancel(job, effects)
        return is_outcome

    def truncate(self, job: SplitJob, last: int) -> None:
        """Items after number ``last`` are no longer wanted. Those before it still are."""

        def truncate(job: SplitJob, effects: Effects) -> None:
            job.last_wanted = min(job.last_wanted, last)
            effects += [slot.cut for slot in job.slots if slot.span.start > last]

        self._run_or_defer(truncate, job)

    def patrol(self) -> bool:
        """Split overdue chunks, and end what nobody can hear from. Return whether to call again."""
        jobs = self._run(self._patrol)
        for job in jobs or ():
            if job.stopped:  # Its owner was interrupted before it could cancel.
                self.cancel(job)
            elif job.sink.is_closed():
                self.cancel(job, RuntimeError("the call was dropped: its event loop was closed."))
            else:  # `abort` cannot see a call that a worker is just taking from the line.
                self._abort_unless_spared(job)
        return jobs is not None

    def _patrol(self, _: None, effects: Effects) -> list[Job] | None:
        dispatcher = self._dispatcher
        dispatcher.split_overdue_chunks(effects)
        dispatcher.review_short_handed(effects)
        if self.refusal is not None:
            self._check_drained(effects)
            return dispatcher.live_jobs()
        self._is_patrolled = bool(dispatcher.splits or dispatcher.pending.deadlines)
        return list(dispatcher.splits) if self._is_patrolled else None

    def _ask_for_patrols(self, effects: Effects) -> None:
        if not self._is_patrolled:
            effects.append(self._start_patrols)
            self._is_patrolled = True

    # Closing

    def close(self, refusal: str) -> None:
        """Refuse new work. ``on_drained`` follows when the accepted work has ended."""
        self._run_or_defer(self._close, refusal)

    def _close(self, refusal: str, effects: Effects) -> None:
        self.refusal = self.refusal or refusal
        effects += [reservation.hurry for reservation in self._admission.reservations]
        self._ask_for_patrols(effects)
        self._check_drained(effects)

    def abort(self, refusal: str, spare: Callable[[Job], bool]) -> None:
        """Close, wait for no reservation, and fail the accepted jobs that are not spared."""

        def seal(_: None, effects: Effects) -> list[Job]:
            self._admission.is_sealed, self._spare = True, spare
            self._close(refusal, effects)
            return self._dispatcher.live_jobs()

        jobs = self._run(seal)
        if jobs is REENTERED:
            self._post(functools.partial(self.abort, refusal, spare))
            return
        for job in jobs:
            self._abort_unless_spared(job)

    def live_jobs(self) -> list[Job]:
        jobs: list[Job] = self._run(lambda *_: self._dispatcher.live_jobs())
        return jobs

    def open_streams(self) -> list[StreamJob]:
        return list(self._dispatcher.streams.copy())

    def _abort_unless_spared(self, job: Job) -> None:
        if not self._spare(job):
            self.cancel(job, RuntimeClosed("the runtime was closed before this call could finish."))

    def _check_drained(self, effects: Effects) -> None:
        if self.refusal is not None and self._admission.is_drained():
            self._admission.is_sealed = True
            effects.append(self._on_drained)

    def refuse_after_fork(self, refusal: str) -> None:
        """In the child, where the lock's holder may not exist, and nothing will ever run."""
        self._guard.renew_lock()
        self.refusal = refusal
        self._admission.is_sealed = True
        self._shut_lanes()

    # Configuring, by one thread at a time

    def draft(self, layout: Layout, ranks: dict[int, int]) -> Router:
        """A router for `install`. It has the permits in service, and new ones that need holders."""
        main, low = self._dispatcher.main, self._dispatcher.low
        return Router(layout, self._permits(main, layout), self._permits(low, layout), ranks)

    def _permits(self, lane: Lane, layout: Layout) -> dict[int, Permit]:
        known = [
            permit for permit in self._dispatcher.permits if permit.lane is lane and permit.bit
        ]
        serving = {permit.cpu: permit for permit in known if not permit.retired}
        taken = {permit.bit for permit in known}
        free_bits = (1 << i for i in itertools.count() if 1 << i not in taken)
        return {
            cpu: serving.get(cpu) or Permit(lane, next(free_bits), cpu) for cpu in layout.homes()
        }

    def install(self, router: Router) -> None:
        """Switch configuration, losing no work. Permits that ``router`` lacks are retired."""
        self._run(self._install, router)

    def _install(self, router: Router, effects: Effects) -> None:
        self.router = router
        if self._relief is not None:
            self._relief.forget()
        self._dispatcher.install(router, effects)

    def retire_all(self) -> None:
        dispatcher = self._dispatcher
        self._run(lambda _, effects: dispatcher.retire(dispatcher.permits, effects))

    def _repair(self, casualties: tuple[object, ...], effects: Effects) -> None:
        self._shut_lanes()
        self._dispatcher.repair([job for job in casualties if isinstance(job, Job)], effects)
        effects.append(self._start_patrols)
        if self._relief is not None:
            effects.append(self._start_reviews)
        self._check_drained(effects)

    # Looking

    def tell_of_work(self, chore: Chore) -> bool:
        """Post ``chore`` when a chunk next starts. If one is running, return False instead."""

        def ask(_: None, effects: Effects) -> bool:
            if self._has_running_chunks():
                return False
            self._on_work = functools.partial(self._post, chore)
            return True

        return self._run(ask) is True

    def census(self) -> Census:
        def count(*_: object) -> Census:
            return Census(self._dispatcher, self._lined)

        census: Census = self._guard.run(count, None)
        return count() if census is REENTERED else census

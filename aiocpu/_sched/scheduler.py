"""The operations that take the lock. There are no others."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

from .._errors import RuntimeClosed
from .._placement.layout import Layout
from .admission import Door
from .census import Census
from .dispatch import Dispatcher
from .guard import REENTERED, Effects, Guard, Operation
from .job import Job, Reservation
from .permits import Lane, Permit
from .routes import Router
from .split import SplitJob, SplitSlot

Chore = Callable[[], object]


class Scheduler:
    """Any thread may call any method, also from a signal handler or a finalizer."""

    # To be read without the lock.
    router: Router
    refusal: str | None = None  # why new work is refused, once closing

    def __init__(
        self,
        clock: Callable[[], float],
        max_pending: int | None,
        *,
        post: Callable[[Chore], object],
        start_patrols: Chore,
        on_drained: Chore,
    ) -> None:
        """``post`` must be re-entrant, and run its chores in order on a thread without signals.

        It is given ``start_patrols`` when `patrol` has something to do, and ``on_drained`` when
        closing has nothing left to wait for. Both may come more than once.
        """
        self.max_pending = max_pending
        self._dispatcher = Dispatcher(clock)
        self._door = Door(self._dispatcher, max_pending)
        self._guard = Guard(self._repair, post)
        self._post = post
        self._start_patrols = functools.partial(post, start_patrols)
        self._on_drained = functools.partial(post, on_drained)
        self._is_patrolled = False

    def _run_or_defer(self, operation: Operation, subject: object) -> Any:
        result = self._guard.run(operation, subject)
        if result is REENTERED:
            self._post(functools.partial(self._guard.run, operation, subject))
        return result

    def is_held_here(self) -> bool:
        """Whether the caller has interrupted the scheduler, so that waiting for it would hang."""
        return self._guard.is_held_here()

    # The way in

    def submit(self, job: Job) -> None:
        """Accept a job, or raise without having started any of it. It also resumes an open one."""
        refusal = self._guard.run(self._submit, job)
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
        is_checked = self.refusal is not None or self.max_pending is not None
        if is_checked and (refusal := self._door.admit(job)) is not None:
            return refusal
        if not isinstance(job, SplitJob):
            dispatcher.offer_call(job, effects)
            return None
        dispatcher.splits[job] = None
        job.take_in_new_items()
        dispatcher.offer_dormant(job, dispatcher.clock(), effects)
        if dispatcher.finish_if_idle(job):
            effects.append(job.sink.deliver)
        self._ask_for_patrols(effects)
        return None

    def _submit_deferred(self, job: Job) -> None:
        if (refusal := self._guard.run(self._submit, job)) is not None:
            self.cancel(job, refusal)

    def reserve(self, reservation: Reservation) -> None:
        """Make closing wait while ``reservation`` is outstanding."""
        self._run_or_defer(lambda r, _: self._door.reservations.setdefault(r), reservation)

    def unreserve(self, reservation: Reservation) -> None:
        self._run_or_defer(self._unreserve, reservation)

    def _unreserve(self, reservation: Reservation, effects: Effects) -> None:
        self._door.reservations.pop(reservation, None)
        self._check_drained(effects)

    # The chunk boundary

    def finish_chunk(self, permit: Permit, items: int) -> None:
        """On the permit's holder, which then looks at ``permit.slot`` again.

        Signals never land on a worker, so this needs less of `Guard.run`, and saves the rest.
        """
        guard, slot = self._guard, permit.slot
        sink = slot.sink
        results = slot.out if type(slot) is SplitSlot else None
        effects: Effects = []
        guard.lock.acquire()
        try:
            if guard.casualties:
                guard.repair(effects)
            delivers = self._dispatcher.finish_chunk(permit, items, effects)
            if self.refusal is not None:
                self._check_drained(effects)
        finally:
            guard.lock.release()
        for effect in effects:
            effect()
        del slot, results  # Here: after the lock, and before a caller can miss its objects.
        if delivers:
            sink.deliver()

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
        jobs = self._guard.run(self._patrol, None)
        for job in jobs or ():
            if job.stopped:  # Its owner was interrupted before it could cancel.
                self.cancel(job)
            elif job.sink.is_closed():
                self.cancel(job, RuntimeError("the call was dropped: its event loop was closed."))
        return jobs is not None

    def _patrol(self, _: None, effects: Effects) -> list[Job] | None:
        dispatcher = self._dispatcher
        dispatcher.split_overdue_chunks(effects)
        if self.refusal is not None:
            self._check_drained(effects)
            return dispatcher.live_jobs()
        self._is_patrolled = bool(dispatcher.splits)
        return list(dispatcher.splits) or None

    def _ask_for_patrols(self, effects: Effects) -> None:
        if not self._is_patrolled:
            effects.append(self._start_patrols)
            self._is_patrolled = True

    # Closing

    def close(self, refusal: str) -> None:
        """Refuse new work. ``on_drained`` follows when the accepted work has ended."""
        self._run_or_defer(self._close, refusal)

    def _close(self, refusal: str, effects: Effects) -> None:
        self.refusal = self._door.refusal = self.refusal or refusal
        effects += [reservation.hurry for reservation in self._door.reservations]
        self._ask_for_patrols(effects)
        self._check_drained(effects)

    def abort(self, refusal: str, spare: Callable[[Job], bool]) -> None:
        """Close, wait for no reservation, and fail the accepted jobs that are not spared."""

        def seal(_: None, effects: Effects) -> list[Job]:
            self._door.is_sealed = True
            self._close(refusal, effects)
            return self._dispatcher.live_jobs()

        jobs = self._guard.run(seal, None)
        if jobs is REENTERED:
            self._post(functools.partial(self.abort, refusal, spare))
            return
        for job in jobs:
            if not spare(job):
                error = RuntimeClosed("the runtime was closed before this call could finish.")
                self.cancel(job, error)

    def _check_drained(self, effects: Effects) -> None:
        if self._door.is_drained():
            self._door.is_sealed = True
            effects.append(self._on_drained)

    def refuse_after_fork(self, refusal: str) -> None:
        """In the child, where the lock's holder may not exist, and nothing will ever run."""
        self._guard.renew_lock()
        self.refusal = self._door.refusal = refusal
        self._door.is_sealed = True

    # Configuring, by one thread at a time

    def draft(self, layout: Layout, offset: int) -> Router:
        """A router for `install`. It has the permits in service, and new ones that need holders."""
        main, low = self._dispatcher.main, self._dispatcher.low
        return Router(layout, self._permits(main, layout), self._permits(low, layout), offset)

    def _permits(self, lane: Lane, layout: Layout) -> dict[int, Permit]:
        known = [permit for permit in self._dispatcher.permits if permit.lane is lane]
        serving = {permit.cpu: permit for permit in known if not permit.retired}
        taken = {permit.bit for permit in known}
        free_bits = (1 << i for i in itertools.count() if 1 << i not in taken)
        return {
            cpu: serving.get(cpu) or Permit(lane, next(free_bits), cpu) for cpu in layout.homes()
        }

    def install(self, router: Router) -> None:
        """Switch configuration, losing no work. Permits that ``router`` lacks are retired."""
        self._guard.run(self._install, router)

    def _install(self, router: Router, effects: Effects) -> None:
        self.router = router
        self._dispatcher.install(router, effects)

    def retire_all(self) -> None:
        dispatcher = self._dispatcher
        self._guard.run(lambda _, effects: dispatcher.retire(dispatcher.permits, effects), None)

    def _repair(self, casualties: tuple[object, ...], effects: Effects) -> None:
        self._dispatcher.repair([job for job in casualties if isinstance(job, Job)], effects)
        effects.append(self._start_patrols)
        self._check_drained(effects)

    # Looking

    def census(self) -> Census:
        def count(*_: object) -> Census:
            return Census(self._dispatcher, self._door.rejected)

        census: Census = self._guard.run(count, None)
        return count() if census is REENTERED else census

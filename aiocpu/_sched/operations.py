"""The state behind the lock, and the general way in and out of it. `express/` has short cuts.

A lane is *open* while its queues are empty, no job is short-handed and nobody is closing. Only then
do the short cuts work, and only then may calls wait in a route's *line*. So a general operation
begins by shutting the lanes, which moves the line into the queues. It then sees all waiting work in
one place, and need not know that there are short cuts. It ends by opening those that may be.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from .._errors import RuntimeClosed
from . import upkeep
from .dispatch import Dispatcher
from .guard import REENTERED, Effects, Guard, Operation
from .job import Admission, Call, Job
from .look import Pace
from .parallel import ParallelJob
from .permits import Permit
from .routes import Route
from .rules.admission import AdmissionControl
from .rules.relief import Relief, mark_context

Chore = Callable[[], object]


class Services(NamedTuple):
    """What the scheduler needs from threads, of which it has none. Any may be asked needlessly."""

    # It must be re-entrant, never wait, and run its chores in order on a thread without signals.
    post: Callable[[Chore], object]
    # These are posted:
    start_patrols: Chore  # `patrol` has something to do
    look: Chore  # the monitor is to look now, and then call `review`
    hire: Callable[[Permit], object]  # find a relief permit a holder, and wake it
    on_deadlock: Chore  # work is being given a thread to end one
    on_drained: Chore  # closing has nothing left to wait for
    # These are called directly, on any thread:
    rouse_monitor: Chore  # it is resting, and is to look soon
    current_cpu: Callable[[], int | None]  # the calling thread's, if known; the lock is held


class Operations:
    def __init__(
        self,
        clock: Callable[[], float],
        services: Services,
        max_pending: int | None,
        max_streams: int,
        spill_after: float | None,
    ) -> None:
        self.services, post = services, services.post
        self.guard = Guard(self._repair, post)
        self.dispatcher = dispatcher = Dispatcher(clock)
        self.relief = Relief(
            dispatcher,
            spill_after,
            lambda permit: post(functools.partial(services.hire, permit)),
            functools.partial(post, services.on_deadlock),
            services.current_cpu,
        )
        self.admission = AdmissionControl(dispatcher, max_pending, max_streams, self.relief)
        self.pace = Pace(functools.partial(post, services.look))
        self.refusal: str | None = None  # why new work is refused, once closing
        self.line_route: Route | None = None  # the one route whose line may hold calls
        self._leaving_line: list[Call] = []
        # Called at the next operation that finds a chunk running. The lanes stay shut until then,
        # so the short cuts need not ask whether anyone wants to hear of them.
        self.on_work: dict[Chore, None] = {services.rouse_monitor: None}
        self.is_patrolled = False

    # Operations

    def run(self, operation: Operation, subject: object = None) -> Any:
        """Return ``operation(subject, effects)``, or REENTERED if this thread has the lock."""

        def with_lanes_shut(subject: object, effects: Effects) -> Any:
            was_scouted = self.shut_lanes()
            if self.dispatcher.pending.deadlines:
                self.admission.expire(effects)
            if was_scouted:  # Those calls came first.
                self.dispatcher.settle(effects)
            result = operation(subject, effects)
            self.open_lanes(effects)
            return result

        return self.guard.run(with_lanes_shut, subject)

    def run_or_defer(self, operation: Operation, subject: object) -> Any:
        """`run`, for an operation that a signal handler or a finalizer may ask for."""
        result = self.run(operation, subject)
        if result is REENTERED:
            self.services.post(functools.partial(self.run, operation, subject))
        return result

    def shut_lanes(self) -> bool:
        """With the lock held. If Ctrl-C interrupts this, doing it again completes it.

        Return whether calls that waited for a scout are now queued beside idle permits.
        """
        dispatcher, route, calls = self.dispatcher, self.line_route, self._leaving_line
        dispatcher.main.open_to = dispatcher.low.open_to = None
        if route is None:
            return False
        route.line_is_open = False
        # Workers pop from the line meanwhile. Each call passes from it to a list of ours within one
        # built-in function, so that no signal can strand one in a local variable.
        with contextlib.suppress(IndexError):
            calls.extend(iter(route.line.popleft, None))
        for call in calls:
            route.level.add_call(call, route.bits)
        for call in calls if route.request.replaces else ():
            self.relief.note_waiting(call)
        if self.admission.max_pending is not None:
            dispatcher.pending.counted[route.urgency].update(calls)
        was_scouted = bool(calls) and route.has_idle_permit()
        dispatcher.must_settle |= was_scouted
        calls.clear()
        self.line_route = None
        return was_scouted

    def is_scouted(self) -> bool:
        """Whether calls in line are waiting for idle permits, which no short cut may take."""
        route = self.line_route
        return route is not None and bool(route.line) and route.has_idle_permit()

    def open_lanes(self, effects: Effects) -> None:
        """With the lock held, as the last step of an operation: put right what it has left."""
        dispatcher = self.dispatcher
        if dispatcher.unsettled:
            self._settle_mailboxes(effects)
        if dispatcher.must_settle:
            dispatcher.settle(effects)
        if dispatcher.nested:
            dispatcher.serve_nested(effects)
        if dispatcher.has_queues():
            self.relief.serve(dispatcher.clock(), effects)
            if self.is_keen() and dispatcher.has_queues():
                self.pace.hurry()
        if dispatcher.must_settle:  # One that kept idle permits may have gone to a guest.
            dispatcher.settle(effects)
        if self.on_work:
            if not dispatcher.busy_permits():
                return
            effects += self.on_work
            self.on_work = {}
        for lane in dispatcher.lanes:
            is_wanted = lane.first.queues or lane.second.queues or lane.short_handed
            if lane.forks and (is_wanted or lane.allowance != inf):
                dispatcher.set_allowances(lane)
            lane.open_to = dispatcher.router if not is_wanted and self.refusal is None else None

    def _settle_mailboxes(self, effects: Effects) -> None:
        for mailbox in self.dispatcher.unsettled:
            mailbox.settle(self.dispatcher, effects)
        self.dispatcher.unsettled = {}

    def relieve_line(self, now: float, effects: Effects, own: Permit | None = None) -> None:
        """With the lock held, when the rule may have room for more: give it to calls in line."""
        while (route := self.line_route) is not None and self.relief.has_room(route, now):
            if route.has_idle_permit():  # A scout is on its way.
                return
            # A caller may be joining the line without the lock, and would not see the room. It
            # joins, and then looks whether the line is open. So we shut it, and then look in it.
            route.line_is_open = False
            try:
                call = self.dispatcher.in_hand = route.line.popleft()
            except IndexError:
                self.line_route = None
                return
            guest = self.relief.permit_for(route)
            if guest is not own:
                effects.append(guest.wake)
            guest.take(now)
            guest.count_wait(route.rank, now - call.queued_at)
            call.running, guest.slot, self.dispatcher.in_hand = 1, call, None

    def is_keen(self) -> bool:
        """Whether waiting work could gain from a look that comes sooner than a deadlock's."""
        return self.relief.spills or bool(self.dispatcher.streams or self.dispatcher.mailboxes)

    # The way in

    def submit(self, job: Job) -> None:
        """Accept a job, or raise without having started any of it. It also resumes an open one."""
        is_call = isinstance(job, Call) and not job.has_own_thread
        if self.relief.spills and not (is_call or hasattr(job, "submitter")):
            mark_context(job)
        refusal = self.run(self._submit, job)
        if refusal is None:
            return
        if refusal is not REENTERED:
            try:
                raise refusal
            finally:
                refusal = None  # The traceback holds this frame.
        if self.refusal is not None:
            raise RuntimeClosed(self.refusal)
        self.services.post(functools.partial(self._submit_deferred, job))

    def _submit(self, job: Any, effects: Effects) -> Exception | None:
        dispatcher = self.dispatcher
        if job.finished:
            return None
        if job.route.router is not dispatcher.router:
            job.route = dispatcher.router.successor(job.route)
        if job.route.rank and job.route.lane.short_handed:
            dispatcher.fill_urgent_jobs(job.route.lane, effects)
        if (refusal := self.admission.admit(job, self.refusal)) is not None:
            return refusal
        if (mailbox := job.mailbox) is not None:
            dispatcher.mailboxes[mailbox] = dispatcher.unsettled[mailbox] = None
            mailbox.add(job)
            self.ask_for_patrols(effects)
            return None
        if job.has_own_thread:
            job.is_open, dispatcher.streams[job] = True, None
            if job.admission is not Admission.BOUNDED:
                return None  # Its thread asks for a permit, once it runs.
        if (self.relief.spills or job.route.request.replaces) and job not in dispatcher.splits:
            self.relief.note_waiting(job)
        if isinstance(job, ParallelJob):
            dispatcher.offer_parallel(job, effects)
        else:
            dispatcher.offer_call(job, effects)
        self.ask_for_patrols(effects)
        return None

    def _submit_deferred(self, job: Job) -> None:
        if (refusal := self.run(self._submit, job)) is not None:
            self.cancel(job, refusal)

    # The way out

    def finish_chunk(self, permit: Permit, items: int) -> None:
        """On the permit's holder. No signal lands on a worker, so this does without `Guard.run`."""
        guard, job = self.guard, permit.slot.job
        results = getattr(permit.slot, "out", None)
        effects: Effects = []
        with guard.lock:
            if guard.casualties:
                guard.repair(effects)
            if self.line_route is not None:
                self.shut_lanes()
            if self.dispatcher.pending.deadlines:
                self.admission.expire(effects)
            delivers = self.dispatcher.finish_chunk(permit, items, effects)
            if self.refusal is not None:
                self.check_drained(effects)
            self.open_lanes(effects)
        for effect in effects:
            effect()
        sink, receipt = job.sink, job.receipt
        # Freeing the job's objects may run their finalizers, which are users' code. With our
        # references gone before the delivery, that happens on the caller, or else here, unlocked.
        del job, results
        if delivers:
            sink.deliver(receipt)

    def cancel(self, job: Job, error: BaseException | None = None) -> bool:
        """Start no more of a job. It finishes when its running chunks have returned.

        Return whether ``error`` became its outcome: not if it had one, or its caller had left.
        """
        if error is None:
            job.stop()
        elif job.is_cancelled():
            error = None
        return self.run_or_defer(functools.partial(self._cancel, error), job) is True

    def _cancel(self, error: BaseException | None, job: Job, effects: Effects) -> bool:
        if job.finished:
            return False
        is_outcome = error is not None and not job.stopped
        if is_outcome:
            job.error = error
        self.dispatcher.cancel(job, effects)
        return is_outcome

    # With the lock held

    def needs_patrols(self) -> bool:
        dispatcher = self.dispatcher
        return bool(dispatcher.splits or dispatcher.pending.deadlines or self.refusal is not None)

    def ask_for_patrols(self, effects: Effects) -> None:
        if not self.is_patrolled and self.needs_patrols():
            effects.append(functools.partial(self.services.post, self.services.start_patrols))
            self.is_patrolled = True

    def check_drained(self, effects: Effects) -> None:
        if self.refusal is not None and self.admission.is_drained():
            self.admission.is_sealed = True
            effects.append(functools.partial(self.services.post, self.services.on_drained))

    def _repair(self, casualties: tuple[object, ...], effects: Effects) -> None:
        """The torn operation may also have noted that it had asked for a thing, and not asked."""
        self.shut_lanes()
        upkeep.repair(self.dispatcher, [job for job in casualties if isinstance(job, Job)], effects)
        # A permit may have been freed, and not yet given the work that waits for it.
        self.admission.expire(effects)
        self._settle_mailboxes(effects)
        self.dispatcher.settle(effects)
        for chore in (self.services.start_patrols, self.services.look):
            effects.append(functools.partial(self.services.post, chore))
        self.check_drained(effects)

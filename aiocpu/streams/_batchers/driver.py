"""Start a batcher's batches when they are due, answer their callers, and refuse overdue items.

It all happens on the loop. Whatever changes anything ends by calling `advance`, which works out
afresh what to do, so calling that once too often does no harm.

Another thread may be closing the runtime. It waits for the tickets in the rooms and for submitted
batches, so a ticket always enters one of those before it leaves the other.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections import Counter
from functools import partial
from math import inf

from ..._clock import perf_counter
from ..._errors import Overloaded, RuntimeClosed
from ..._loop.waiting import Wakeup
from ..._reporting import awaitable_error, log_unheard
from ..._sched import Deadlines, Route
from ..._session.session import Session
from .backlog import Backlog
from .batch import Batch, BatchRunner
from .gathering import NEXT_ITERATION, NOW, Auto, Timed
from .ticket import Ticket


class Tally:
    """The counters of `BatcherStats`."""

    rejected = batches = items = 0
    wait_seconds = max_wait_seconds = 0.0


class Driver:
    def __init__(
        self,
        name: str,
        runner: BatchRunner,
        backlog: Backlog,
        gathering: Auto | Timed,
        tally: Tally,
        session: Session,
    ) -> None:
        self._name, self._runner, self._backlog = name, runner, backlog
        self._gathering, self._tally = gathering, tally
        self._modes, self._control = session.modes, session.pool().control
        self._outbox = session.outbox()
        self.loop, self.scheduler = self._outbox.loop, self._outbox.scheduler
        self.batch_ended = Wakeup(self.loop)
        self._context = contextvars.copy_context()
        self._deadlines = Deadlines[Ticket]()
        self._awaits_iteration = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = self._alarm_at = inf
        self._timed_out_at = -inf

    # For callers

    def add(self, ticket: Ticket) -> None:
        may_be_due = self._gathering.note_arrival(ticket, self.loop)
        # Another thread may be closing the runtime: it sets `refusal`, and then waits for the
        # tickets that it finds. If this looked before it added, each could miss the other.
        self._backlog.rooms[ticket.urgency].tickets[ticket] = None
        if self.scheduler.refusal is not None:
            raise RuntimeClosed(self.scheduler.refusal)
        if (limit := ticket.route.max_wait) is not None:
            # The time spent gathering a batch is not time spent waiting for a worker. With no end
            # to that time, an item's clock starts only behind a full batch, or in one.
            gathering = self._gathering.seconds
            if gathering == inf and self._backlog.count_in_rooms() > self._backlog.limits.size:
                gathering = 0.0
            if gathering < inf:
                self._deadlines.set_deadline(ticket, ticket.arrived + gathering + limit)
        if may_be_due or not self._awaits_iteration:
            self.advance()

    def withdraw(self, ticket: Ticket) -> None:
        """Its caller is leaving. A batch that has not begun will see that, and leave it out."""
        ticket.waiter.cancel()
        self._backlog.rooms[ticket.urgency].tickets.pop(ticket, None)
        self._deadlines.lift_deadline(ticket)
        if ticket.batch is None:
            self.advance()
        else:
            self._leave(ticket.batch, ticket)

    def _leave(self, batch: Batch, ticket: Ticket) -> None:
        batch.callers[ticket.urgency] -= 1
        if not any(batch.callers):
            self.scheduler.cancel(batch)

    def hurry(self) -> None:
        """No more items will come."""
        self._gathering.released_at = inf
        self.advance()

    def fail(self, tickets: list[Ticket], error: BaseException) -> None:
        """They must be in no batch."""
        for ticket in tickets:
            blamed = self._backlog.limits.cost or self._runner.fn
            ticket.resolve(None, awaitable_error(error, blamed))
            self._backlog.rooms[ticket.urgency].tickets.pop(ticket, None)
            self._deadlines.lift_deadline(ticket)

    def count_refusals(self, route: Route, count: int) -> None:
        self._tally.rejected += count
        self.scheduler.count_refusals(route, count)

    # Starting batches

    def advance(self) -> None:
        """Start every batch that is due, then arrange to be called when the next one is."""
        now, gathering = perf_counter(), self._gathering
        if now < self._timed_out_at:
            now = self._timed_out_at
        overdue = self._deadlines.first_overdue(now) if self._deadlines.deadlines else None
        if overdue is not None and overdue.batch is None:  # It may be waiting only for company.
            gathering.released_at = max(gathering.released_at, overdue.arrived)
        due_at = self._start_due_batches(now)
        if overdue is not None:
            self._refuse_overdue(now)
            due_at = self._start_due_batches(now)
        if due_at == NEXT_ITERATION:
            due_at = inf
            if not self._awaits_iteration:
                # Ctrl-C could swallow a callback from `call_soon`, and nothing would ever start.
                self._outbox.deliver(self._on_iteration)
                self._awaits_iteration = True
        elif due_at < inf and isinstance(gathering, Auto):
            self._set_alarm(due_at, now)
            due_at = inf
        if self._deadlines.deadlines:
            due_at = min(due_at, self._deadlines.earliest() + 1e-6)
        if due_at != self._timer_at:
            self._set_timer(due_at)

    def _start_due_batches(self, now: float) -> float:
        """Return when the next will be due, if that depends on the time."""
        backlog = self._backlog
        while backlog.count_in_rooms():
            earliest = inf
            for leader in backlog.leaders(now):
                route = self.scheduler.router.successor(leader.route)
                if not (backlog.has_room_for(leader, route.at_once) or self._make_room_for(leader)):
                    continue
                is_owed = backlog.is_owed(leader, now)
                try:
                    due_at = NOW if is_owed else self._gathering.due_at(leader, now)
                    if due_at != NOW:
                        earliest = min(earliest, due_at)
                        continue
                    chosen = backlog.choose(leader.urgency)
                except BaseException as error:
                    # The rooms deal with any Exception from `cost` or from comparing keys. This is
                    # something like SystemExit, which must reach somebody.
                    self.fail([leader], error)
                else:
                    self._start(chosen, route, is_owed)
                break
            else:
                return earliest
        return inf

    def _make_room_for(self, leader: Ticket) -> bool:
        for batch in self._backlog.batches_in_the_way(leader):
            with batch.lock:
                if batch.running or batch.finished:
                    continue
                for ticket in sorted(batch.tickets, key=lambda each: each.arrived, reverse=True):
                    if ticket.batch is batch and not ticket.waiter.done():
                        self._backlog.rooms[ticket.urgency].put_back(ticket)
            self.scheduler.cancel(batch)
            self._backlog.batches.discard(batch)
            return True
        return False

    def _start(self, tickets: list[Ticket], route: Route, is_owed: bool) -> None:
        urgency = route.urgency
        if is_owed:
            route = route.router.route(
                route.request._replace(priority=self._backlog.passing_priority)
            )
        has_deadlines = self._deadlines.deadlines or self._gathering.seconds == inf
        if has_deadlines or route.max_wait is not None:
            route = self._time_the_queue(tickets, route)
        if route.is_auto and self._backlog.batches and self._gathering.is_second_short_batch(route):
            route = route.router.route(route.request._replace(native_threads=1))
        route = self._modes.rotated(route) if route.rotates else route
        batch = Batch(self._runner, tickets, route, self._outbox, self._on_batch_end)
        batch.context, batch.is_owed, batch.urgency = self._context.copy(), is_owed, urgency
        rooms = self._backlog.rooms
        try:
            self._backlog.batches.add(batch)
            for ticket in tickets:
                ticket.batch = batch
            self._backlog.note_start(batch)
            self.scheduler.submit_call(batch)
        except RuntimeClosed as refusal:
            self.scheduler.cancel(batch, refusal)
        except BaseException:
            for ticket in tickets:  # so that each hears of it
                ticket.batch = batch
            error = RuntimeError("an exception interrupted this batch's start.")
            self.scheduler.cancel(batch, error)
            raise
        finally:
            for ticket in tickets:
                rooms[ticket.urgency].tickets.pop(ticket, None)

    # Deadlines

    def _time_the_queue(self, tickets: list[Ticket], route: Route) -> Route:
        """Their gathering is over. Return a route that waits as long as the most patient would."""
        now, longest = perf_counter(), 0.0
        for ticket in tickets:
            limit = inf if ticket.route.max_wait is None else ticket.route.max_wait
            longest = max(longest, limit)
            if now + limit < self._deadlines.deadlines.get(ticket, (inf,))[0]:
                self._deadlines.lift_deadline(ticket)
                self._deadlines.set_deadline(ticket, now + limit)
        if longest == route.max_wait:
            return route
        return route.router.route(route.request._replace(max_queue_wait=longest))

    def _refuse_overdue(self, now: float) -> None:
        while (ticket := self._deadlines.first_overdue(now)) is not None:
            batch: Batch | None = ticket.batch
            if ticket.waiter.done() or (batch is not None and not batch.let_go(ticket)):
                self._deadlines.lift_deadline(ticket)
                continue
            refusal = Overloaded(
                f"no worker was free for {self._name} within max_queue_wait="
                f"{ticket.route.max_wait} seconds, so this item was dropped. Retry later, or raise "
                "max_queue_wait."
            )
            self.fail([ticket], refusal)
            self.count_refusals(ticket.route, 1)
            if batch is not None:
                self._leave(batch, ticket)

    # Being called again

    def _on_iteration(self) -> None:
        self._awaits_iteration = False
        self._gathering.note_iteration()
        self.advance()

    def _set_alarm(self, due_at: float, now: float) -> None:
        """For the brief waits of "auto". A loop's timers are too coarse for those, and they never
        fire while a test has frozen the time."""
        if due_at < self._alarm_at:
            self._control.post(partial(self._control.set_alarm, due_at - now, self._on_alarm))
            self._alarm_at = due_at

    def _on_alarm(self) -> None:
        """On the control thread."""
        self._outbox.deliver(self._after_alarm)

    def _after_alarm(self) -> None:
        self._alarm_at = inf
        self.advance()

    def _set_timer(self, due_at: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if due_at != inf:
            delay = max(0.0, due_at - perf_counter())
            self._timer = self.loop.call_later(delay, self._on_timer, context=self._context)
        self._timer_at = due_at

    def _on_timer(self) -> None:
        # Loops round their timers, so the clock may say that a little time is left. Believing it
        # would set the timer again and again. So `advance` takes that time to have come.
        self._timer, self._timed_out_at, self._timer_at = None, self._timer_at, inf
        self.advance()

    # Ending batches

    def _on_batch_end(self, batch: Batch) -> None:
        """After Ctrl-C this is called again, and must then count nothing twice."""
        backlog, error, fn = self._backlog, batch.error, self._runner.fn
        if self._deadlines.deadlines:
            self.advance()  # If the loop was held up, overdue items must not take its place.
        tickets, results = batch.tickets, batch.result
        if results is None:
            tickets = [ticket for ticket in tickets if ticket.batch is batch]
            results = [None] * len(tickets)
        for at, item_error in batch.item_errors.items():
            if not batch.tickets[at].resolve(None, awaitable_error(item_error, fn)):
                log_unheard(fn, item_error)
        heard = [t for t, result in zip(tickets, results, strict=True) if t.resolve(result, error)]
        # An error that no caller is left to hear is logged, but only if it is the function's own. A
        # refusal, or the runtime's closing, is no news once the callers have gone.
        is_failure = batch.running and not isinstance(error, RuntimeClosed)
        if error is not None and is_failure and not heard:
            log_unheard(fn, error)
        for ticket in tickets if self._deadlines.deadlines else ():
            self._deadlines.lift_deadline(ticket)
        if batch in backlog.batches:
            backlog.batches.discard(batch)
            if batch.began and tickets:
                self._note_run(batch)
            elif isinstance(error, Overloaded):
                self._note_refusal(batch, heard)
        self.advance()
        self.batch_ended.wake()
        batch.release()

    def _note_run(self, batch: Batch) -> None:
        tally, began = self._tally, batch.began
        tally.batches += 1
        tally.items += len(batch.tickets)
        for ticket in batch.tickets:
            tally.wait_seconds += (waited := began - ticket.arrived)
            if waited > tally.max_wait_seconds:
                tally.max_wait_seconds = waited
        self._backlog.note_run(batch)
        self._gathering.note_answers(batch, perf_counter())

    def _note_refusal(self, batch: Batch, heard: list[Ticket]) -> None:
        """The scheduler has refused the batch, and has counted that as one job."""
        self._tally.rejected += len(heard)
        most_urgent_first = sorted(heard, key=lambda ticket: ticket.urgency)
        for route, count in Counter(ticket.route for ticket in most_urgent_first[1:]).items():
            self.scheduler.count_refusals(route, count)

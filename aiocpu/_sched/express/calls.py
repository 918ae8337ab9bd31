"""The hot path: single calls, while their lane is open: nothing waits in its queues.

A call takes an idle permit, or a relief permit if the rule allows one. Otherwise it joins its
route's *line*: a deque to which callers append, and from which a worker that ends a call of that
route pops, both without the lock. Only one route has a line at a time, the `line_route`.

A large machine has idle permits for a whole burst of calls. But waking a thread for each takes
several times as long as running tiny calls in a row. So once several permits are busy, the next
worker is woken as a *scout*, and further calls join the line although there are idle permits. If
they are still there when the scout wakes, it gives permits to some more, of which one is a scout.

An open lane's `open_to` is the present router, and so is a route's `express_key`, unless the route
is stale or wide. So one comparison says whether a call may come this way.

It is all written out, since each function call here would cost a plain `run` about 3%.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..fork import ForkSlot
from ..guard import Effects
from ..job import Admission, Call
from ..operations import Operations
from ..permits import Permit
from ..routes import Route
from ..rules.relief import has_running_submitter, running_job

# A call that ends this soon after it was submitted has found the GIL free. So its caller's loop is
# asleep, and will take about as long to wake as we take to finish the call: we start waking it
# first. After a longer time the loop may be busy, and waking it early would only make it take the
# GIL.
_EARLY_WAKE_SECONDS = 100e-6

BUSY_BEFORE_SCOUTS = 8


class CallPath:
    finish_fork_chunk: Callable[[Permit, int], None]

    def __init__(self, ops: Operations) -> None:
        self._ops, self._guard, self._relief = ops, ops.guard, ops.relief
        self._clock = ops.dispatcher.clock

    def submit(self, job: Call) -> None:
        """A quick `Operations.submit`, which falls back on that if the call might be refused."""
        route = job.route
        job.queued_at = self._clock()
        if running_job in job.context and has_running_submitter(job):
            # A running call may be waiting for this one, which then gets a thread past the cap. The
            # relief rule looks for such calls in the queues, and would miss it in a line.
            return self._ops.submit(job)
        if route.line_is_open:
            # Another thread may be shutting the line: it clears the flag, and then empties the
            # line. So if the flag is still set after we have joined, the call will be seen.
            route.line.append(job)
            if route.line_is_open:
                return None
            try:
                route.line.remove(job)
            except ValueError:  # That thread, or a worker, has taken it after all.
                return None

        lock = self._guard.lock
        if route.express_key is not route.lane.open_to or lock._is_owned():  # type: ignore[attr-defined]
            return self._ops.submit(job)
        lane = route.lane
        permit: Any = None
        # This is `Guard.run`, unrolled. If Ctrl-C lands under the lock, the job is noted as a
        # casualty, so that the next holder repairs the books. And wherever it lands, the control
        # thread repeats the wake-up that we may still owe.
        try:
            try:
                lock.acquire()
                # It may have been shut since we looked.
                if route.router is not lane.open_to or (
                    self._ops.line_route and self._ops.is_scouted()
                ):
                    pass
                elif lane.idle & route.bits and lane.busy < lane.limit:
                    permit = route.permits[0]
                    if lane.loans or not lane.idle & permit.bit:
                        permit = route.first_of(lane.idle)
                    lane.idle ^= permit.bit  # This is `Permit.take`.
                    lane.busy += 1
                    job.running = 1
                    permit.busy_since = job.queued_at
                    if lane.busy >= BUSY_BEFORE_SCOUTS and self._ops.line_route is None:
                        self._send_as_scout(permit, route)
                    permit.slot = job
                elif self._ops.line_route is None and self._relief.has_room(route, job.queued_at):
                    permit = self._relief.permit_for(route)
                    permit.take(job.queued_at)
                    job.running = 1
                    permit.slot = job
                elif self._join_line(job):
                    return None
            except BaseException:
                lane.open_to = None
                self._guard.casualties += (job,)
                raise
            finally:
                try:  # noqa: SIM105
                    lock.release()
                except RuntimeError:
                    pass
            if permit is not None:
                permit.wake()
                return None
        except BaseException:
            effects = [permit.wake] if permit else []
            self._ops.services.post(functools.partial(self._guard.repeat, effects))
            raise
        return self._ops.submit(job)

    def _send_as_scout(self, permit: Permit, route: Route) -> None:
        """With the lock held. A low thread may be slow to wake, and a line keeps no limit."""
        ops = self._ops
        is_limited = ops.admission.max_pending is not None or route.max_wait is not None
        if route.has_idle_permit() and not (route.is_low or is_limited or route.lane.forks):
            ops.line_route, permit.is_scout, route.line_is_open = route, True, True

    def follow_up(self, scout: Permit) -> None:
        """On its holder. Each round wakes about as many workers as all the rounds before it."""
        ops, scout.is_scout = self._ops, False
        effects: Effects = []
        with self._guard.lock:
            if (route := ops.line_route) is None or self._guard.casualties:  # A repair will do it.
                return
            # As in `become_idle`: shut the line first, and look in it second.
            route.line_is_open, lane, now = False, route.lane, self._clock()
            for to_go in reversed(range(max(1, lane.busy - BUSY_BEFORE_SCOUTS + 1))):
                if not route.has_idle_permit():
                    break
                try:
                    call = ops.dispatcher.in_hand = route.line.popleft()
                except IndexError:
                    ops.line_route = None
                    break
                (permit := route.first_of(lane.idle)).take(now)
                permit.count_wait(route.rank, now - call.queued_at)
                if not to_go and route.has_idle_permit():
                    permit.is_scout = route.line_is_open = True
                call.running, permit.slot, ops.dispatcher.in_hand = 1, call, None
                effects.append(permit.wake)
            if ops.line_route is not None and not route.line_is_open:
                # The rest wait for busy cores.
                ops.relieve_line(now, effects)
                if ops.is_keen():
                    ops.pace.hurry()
        for effect in effects:
            effect()

    def _join_line(self, call: Call) -> bool:
        """With the lock held. Return False if the call must wait in a queue instead."""
        ops, route = self._ops, call.route
        limit = ops.admission.max_pending
        # A running fork job yields its core only when it sees a queued call. Deadlines, too, are
        # kept only for what is queued.
        if ops.line_route not in (None, route) or route.lane.forks or route.max_wait is not None:
            return False
        if self._relief.must_time(route, call.queued_at):
            return False
        if limit is not None and (
            call.admission is not Admission.BOUNDED
            or len(route.line) + ops.dispatcher.pending.ahead_of(route) >= limit
        ):
            return False
        if ops.is_keen():
            ops.pace.hurry()
        ops.line_route = route
        route.line.append(call)
        route.line_is_open = limit is None  # Under a limit each call must come here, to be counted.
        return True

    def finish_chunk(self, permit: Permit, items: int) -> None:
        """The chunk boundary, on the permit's holder, which then looks at ``permit.slot`` again."""
        # `done` is deleted before each delivery. Otherwise this thread could hold the job's last
        # reference, and free its objects late, when the caller counts on their being gone.
        done = permit.slot
        route = done.route
        call = None
        if is_parallel := done.is_parallel:
            pass
        elif route.line:
            try:  # noqa: SIM105
                call = permit.slot = route.line.popleft()
            except IndexError:  # Another worker was quicker.
                pass
        elif self._clock() - done.queued_at < _EARLY_WAKE_SECONDS:
            done.sink.expect()
        tally = permit.tallies[route.rank]
        tally.chunks += 1
        if items != 1:
            permit.surplus_items += items - 1
        if call is not None:
            # Its caller may be cancelling it: that sets `stopped`, and then looks at `running`. We
            # set `running`, and its runner then looks at `stopped`. So either the function never
            # starts, or the cancellation waits for it.
            call.running = 1
            now = permit.took_at = self._clock()
            waited = now - call.queued_at
            tally.waited += waited
            if waited > tally.longest_wait:
                tally.longest_wait = waited
        elif type(done) is ForkSlot:
            del done
            return self.finish_fork_chunk(permit, items)
        elif is_parallel or not become_idle(self._ops, permit, route):
            del done
            if route.line and not is_parallel:
                # A call has joined since we looked. The general path would move the whole line into
                # a queue, and every call of a burst would then go that slower way.
                tally.chunks -= 1  # The second try counts the chunk again; its items are counted.
                return self.finish_chunk(permit, 1)
            return self._ops.finish_chunk(permit, items)
        done.finished = True
        sink, receipt = done.sink, done.receipt
        del done
        sink.deliver(receipt)
        return None

    def finish_guest_chunk(self, guest: Permit, items: int) -> None:
        """The same for a guest, which takes from the line only as far as the rule allows."""
        done = guest.slot
        route = done.route
        if self._clock() - done.queued_at < _EARLY_WAKE_SECONDS and not done.is_parallel:
            done.sink.expect()
        guest.count_chunk(route.rank, items)
        effects: Effects = []
        with self._guard.lock:
            if is_plain := route.express_key is route.lane.open_to and not done.is_parallel:
                guest.free(now := self._clock())
                if self._ops.line_route is not None:
                    self._ops.relieve_line(now, effects, guest)
        for effect in effects:
            effect()
        if not is_plain:
            del done
            return self._ops.finish_chunk(guest, items)
        done.finished = True
        sink, receipt = done.sink, done.receipt
        del done
        sink.deliver(receipt)
        return None


def become_idle(ops: Operations, permit: Permit, route: Route) -> bool:
    """Free a permit if nothing waits, and return whether it was freed.

    Its holder calls this. No signal lands on such a thread, so it does without `Guard.run`.
    """
    with ops.guard.lock:
        if route.express_key is not route.lane.open_to:
            return False
        if ops.line_route is not None:
            # A caller may be joining the line, and would then wait beside an idle worker. So shut
            # it first and look second; the caller joins first, and then looks whether it is shut.
            ops.line_route.line_is_open = False
            if ops.line_route.line:
                return False
            ops.line_route = None
        permit.free(ops.dispatcher.clock())
        return True

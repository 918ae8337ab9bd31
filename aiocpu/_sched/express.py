"""The hot path: single calls, while there is nothing to decide. README.md explains the line.

A lane is *open* while its queues are empty, no job is short-handed and nobody is closing. A call
then takes an idle permit, or else joins its route's *line*, which is filled and emptied without the
lock. Every operation that decides anything first shuts the lanes and moves the line into the
queues, so none of them sees it.
A wide route's `express_key` opens no lane, so its calls always take the general path.

It is all written out, since each function call here would cost a plain `run` about 3%.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable
from math import inf
from typing import Any

from .fork import ForkSlot
from .guard import Effects, Guard
from .job import Admission, Call, Job
from .permits import Permit
from .relief import Relief
from .routes import Route
from .upkeep import Upkeep

# A call that is done this soon found the GIL free, so its caller is asleep, and takes as long to
# wake as the rest of `finish_chunk`. Any later, it may be busy, and would take the GIL meanwhile.
_BRIEF_SECONDS = 100e-6


class Express(abc.ABC):
    def __init__(
        self,
        dispatcher: Upkeep,
        max_pending: int | None,
        relief: Relief | None,
        post: Callable[[Callable[[], object]], object],
    ) -> None:
        self.max_pending = max_pending
        self.refusal: str | None = None  # why new work is refused, once closing
        self._dispatcher = dispatcher
        self._relief = relief
        self.clock = dispatcher.clock
        self._post = post
        self._guard = Guard(self._repair, post)
        self._lined: Route | None = None  # the one route whose line may hold calls
        self._leaving_line: list[Call] = []
        # Due when a chunk next starts. The lanes stay shut until then, so no short cut looks at it.
        self._on_work: Callable[[], object] | None = None

    def submit_call(self, job: Call) -> None:
        """`submit`, to which it leaves any call that might have to be refused."""
        route = job.route
        job.queued_at = self.clock()
        if route.line_is_open:
            # Join, then look again; whoever shuts the line then empties it.
            route.line.append(job)
            if route.line_is_open:
                return None
            try:
                route.line.remove(job)
            except ValueError:  # It was taken in time.
                return None

        lock = self._guard.lock
        if route.express_key is not route.lane.open_to or lock._is_owned():  # type: ignore[attr-defined]
            return self.submit(job)
        lane = route.lane
        permit: Any = None
        try:  # This is `Guard.run`, unrolled.
            try:
                lock.acquire()
                if route.router is not lane.open_to:
                    pass
                elif lane.idle & route.bits and lane.busy < lane.limit:
                    permit = route.permits[0]
                    if lane.loans or not lane.idle & permit.bit:
                        permit = route.first_of(lane.idle)
                    lane.idle ^= permit.bit
                    lane.busy += 1
                    job.running = 1
                    permit.busy_since = job.queued_at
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
            self._post(functools.partial(self._guard.repeat, [permit.wake] if permit else []))
            raise
        return self.submit(job)

    def _join_line(self, call: Call) -> bool:
        """With the lock held. Under max_pending the line stays shut, so that each call counts."""
        route, limit = call.route, self.max_pending
        if self._lined not in (None, route) or route.lane.forks:  # Those must be told to make way.
            return False
        if route.max_wait is not None:
            return False
        # A review shuts the line, so none waits there unseen.
        if (relief := self._relief) is not None and (
            not relief.is_reviewed or relief.allowed(route, call.queued_at)
        ):
            return False
        if limit is not None and (
            call.admission is not Admission.BOUNDED
            or len(route.line) + self._dispatcher.pending.ahead_of(route) >= limit
        ):
            return False
        self._lined = route
        route.line.append(call)
        route.line_is_open = limit is None
        return True

    def finish_chunk(self, permit: Permit, items: int) -> None:
        """The chunk boundary, on the permit's holder, which then looks at ``permit.slot`` again."""
        done = permit.slot
        route = done.route
        call = None
        if is_parallel := done.is_parallel:
            pass
        elif route.line:
            try:  # noqa: SIM105
                call = route.line.popleft()
            except IndexError:  # Another worker was quicker.
                pass
        elif self.clock() - done.queued_at < _BRIEF_SECONDS:
            done.sink.expect()
        tally = permit.tallies[route.rank]
        tally.chunks += 1
        if items != 1:
            permit.surplus_items += items - 1
        if call is not None:
            call.running = 1  # Its runner then looks at `stopped`; `cancel` does the reverse.
            permit.slot = call
            now = permit.took_at = self.clock()
            waited = now - call.queued_at
            tally.waited += waited
            if waited > tally.longest_wait:
                tally.longest_wait = waited
        elif type(done) is ForkSlot:
            del done
            return self._finish_fork_chunk(permit, items)
        elif is_parallel or route.lane.open_to is None or not self._become_idle(permit, route):
            del done
            return self._finish_chunk_in_general(permit, items)
        done.finished = True
        sink, receipt = done.sink, done.receipt
        del done  # Its objects are then freed by its caller, or else here, without the lock.
        sink.deliver(receipt)
        return None

    def _become_idle(self, permit: Permit, route: Route) -> bool:
        """Signals never land on a worker, so this needs none of `Guard.run`'s handlers."""
        lane = route.lane
        with self._guard.lock:
            if route.express_key is not lane.open_to:
                return False
            if self._lined is not None:
                self._lined.line_is_open = False
                if self._lined.line:
                    return False
                self._lined = None
            permit.slot = None
            permit.busy_seconds += self.clock() - permit.busy_since
            lane.busy -= 1
            lane.idle |= permit.bit
            return True

    def _shut_lanes(self) -> None:
        """With the lock held. If it is interrupted, doing it again completes it."""
        dispatcher, route, calls = self._dispatcher, self._lined, self._leaving_line
        dispatcher.main.open_to = dispatcher.low.open_to = None
        if route is None:
            return
        route.line_is_open = False
        with contextlib.suppress(IndexError):
            calls.extend(iter(route.line.popleft, None))  # in one step, so that none is dropped
        for call in calls:
            route.level.add_call(call, route.bits)
        if self.max_pending is not None:
            dispatcher.pending.counted[route.urgency].update(calls)
        calls.clear()
        self._lined = None

    def _open_lanes(self, effects: Effects) -> None:
        """With the lock held, as the last step of an operation."""
        dispatcher = self._dispatcher
        if dispatcher.has_wide_slots:
            dispatcher.settle(effects)
        if self._relief is not None or dispatcher.nested:
            self._serve_guests(effects)
        if self._on_work is not None:
            if not self._has_running_chunks():
                return
            effects.append(self._on_work)
            self._on_work = None
        for lane in dispatcher.lanes:
            is_wanted = lane.first.queues or lane.second.queues or lane.short_handed
            if lane.forks and (is_wanted or lane.allowance != inf):
                dispatcher.set_allowances(lane)
            if not is_wanted and self.refusal is None:
                lane.open_to = dispatcher.router
            else:
                lane.open_to = None

    def _has_running_chunks(self) -> bool:
        return any(permit.slot is not None for permit in self._dispatcher.permits)

    @abc.abstractmethod
    def submit(self, job: Job) -> None: ...

    @abc.abstractmethod
    def _serve_guests(self, effects: Effects) -> None: ...

    @abc.abstractmethod
    def _finish_chunk_in_general(self, permit: Permit, items: int) -> None: ...

    @abc.abstractmethod
    def _finish_fork_chunk(self, permit: Permit, items: int) -> None: ...

    @abc.abstractmethod
    def _repair(self, casualties: tuple[object, ...], effects: Effects) -> None: ...

"""The rule for extra threads: when waiting work gets a *relief* permit, which shares a busy core.

With `spill_after`, work that finds no idle permit gets one in these cases:

1. It is high or normal work, and fewer chunks run than there are CPUs plus four. That is the size
   of asyncio's own pool, so a program that was content with that is content here.
2. A running chunk is asleep, and the process is leaving cores idle. Each such chunk earns one
   more thread. This is all that low work gets.
3. It is high work, and lesser work has one of its cores.
4. The running call that submitted it is asleep, and so is probably waiting for it.

On any runtime, a call that stands in for another pool's gets one too, as `install` promises:

5. That pool would have had a thread for it. If it is low work, forty computing threads would
   together outweigh a normal one. So then it waits for case 2, or for its cores to seem stuck.

Cases 1, 2 and 5 do not apply while a permit in the way is *brisk*. It is if its chunks end
within microseconds, since waiting for it is then quicker than waking a thread; or if it keeps a
queue moving on full cores while high work is about, which more threads would only slow down.

`deadlocks.py` has the other cases that hold on any runtime. Everything here runs under the lock,
and reads only what the monitor has published.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from math import inf
from typing import Any

from ..dispatch import Dispatcher
from ..guard import Effects
from ..job import Job
from ..look import SOON_SECONDS, Look
from ..permits import Permit, ReliefPermit
from ..queues import Level
from ..routes import Request, Route
from .deadlocks import Deadlocks

IDLE_SECONDS = 5.0  # how long an unused relief thread lasts
MOST_PER_LANE = 40  # for the first two cases: as many threads as anyio has

_SURPLUS = 4  # threads over the number of CPUs
_BRIEF_SECONDS = 100e-6  # for a chunk, on average
_LONG_SECONDS = 0.002  # One chunk of this age outweighs any number of brief ones before it.
_URGENT_SECONDS = 1.0  # how long after some high work more of it is expected
_MOVING_SECONDS = 0.1  # A queue moves if a worker has taken from it this recently.
_STALLED_SECONDS = 1.0
_PAUSE_SECONDS = 0.1  # after a thread could not be started

# In the context of a job's function: that job. Whatever the function submits inherits a copy, also
# by way of another thread's loop, since asyncio passes the context on.
running_job: ContextVar[weakref.ref[Job]] = ContextVar("aiocpu.job")

_Jobs = OrderedDict[weakref.ref[Job], None]


def mark_context(job: Job) -> None:
    """Once, before the job's function first runs. It needs no lock.

    A call's worker does it, so that a hundred thousand waiting calls hold no more objects than they
    must. Any other job may have several workers, and is marked as it is submitted.
    """
    job.submitter = job.context.get(running_job)
    reference = weakref.ref(job)
    hash(reference)  # It is used as a key later, and cannot be hashed for the first time once dead.
    job.context.run(running_job.set, reference)


def _submitter_of(job: Job) -> weakref.ref[Job] | None:
    return job.submitter if hasattr(job, "submitter") else job.context.get(running_job)


def has_running_submitter(job: Job) -> bool:
    """A task that a call has started keeps its context, perhaps long after the call's end."""
    outer = submitter() if (submitter := _submitter_of(job)) else None
    return outer is not None and not outer.finished


class Relief:
    def __init__(
        self,
        dispatcher: Dispatcher,
        after: float | None,
        hire: Callable[[Permit], object],
        on_deadlock: Callable[[], object],
        current_cpu: Callable[[], int | None],
    ) -> None:
        """``hire`` is a new permit's `wake`, until it has a holder."""
        self.spills = after is not None and after < inf
        self.deadlocks = Deadlocks(dispatcher, on_deadlock, may_add_threads=after != inf)
        self._after = after or 0.0
        self._dispatcher = dispatcher
        self._hire, self._current_cpu = hire, current_cpu
        self._hires_from = -inf
        self.loading: set[Permit] = set()  # whose new threads run the initializer, with no slot
        # Once some work of a level has waited for `spill_after`, later work skips that wait for as
        # long as threads go on being needed. This is when that lapses, for each level.
        self._skips_wait_until = dict.fromkeys(dispatcher.levels.values(), -inf if after else inf)
        self._counts: dict[Permit, tuple[float, int]] = {}  # `run_seconds` and chunks, last look
        self._urgent_chunks, self._urgent_until = 0, -inf
        # Jobs that had to wait, by the running job that submitted them.
        self._submitted: dict[weakref.ref[Job], _Jobs] = {}
        # Those that stand in for another pool's. The head of their queue may be owed no thread.
        self._standing_in: dict[Request, _Jobs] = {}

    # The rule

    def has_room(self, route: Route, now: float) -> bool:
        """Whether this route's next slot may have a relief permit. Case 4 is `_serve_submitted`."""
        lane = route.lane
        if route.seat is not None:  # It is for one particular worker.
            return False
        if (now < self._hires_from or self.loading) and not route.level.idle_relief:
            return False
        running = len(lane.relief)
        if self.spills:
            if now < self._skips_wait_until[route.level] and not self.is_brisk(route):
                threads = running * route.width
                surplus = 0 if route.is_low else _SURPLUS + route.unstaffed_cpus
                if threads < surplus:  # case 1
                    return True
                if threads < surplus + len(lane.sleepers) and _is_under_the_cap(route):  # case 2
                    return True
            if route.is_high and _lesser_work_has_cores(route):  # case 3
                return True
        if route.request.replaces and self._is_owed_a_thread(route, now):  # case 5
            return True
        return running < self.deadlocks.allowed(route)

    def _is_owed_a_thread(self, route: Route, now: float) -> bool:
        lane, pool = route.lane, route.request.replaces
        if pool is None or (self.spills and self.is_brisk(route)):
            return False
        if route.is_low and len(lane.relief) >= len(lane.sleepers):
            ages = (now - permit.chunk_began() for permit in route.permits if permit.slot)
            if min(ages, default=0.0) < _STALLED_SECONDS:
                return False
        if pool.threads > len(self._dispatcher.permits):
            return True
        routes = (permit.slot.route for permit in self._dispatcher.busy_permits())
        rivals = sum(r.request.replaces is pool and r.level is route.level for r in routes)
        return rivals < pool.threads

    @staticmethod
    def is_brisk(route: Route) -> bool:
        return bool(route.lane.brisk & route.bits & ~route.lane.idle)

    def must_time(self, route: Route, now: float) -> bool:
        """Whether this route's calls are to wait for `spill_after`. Only queued ones are timed."""
        return (
            self.spills and now >= self._skips_wait_until[route.level] and not self.is_brisk(route)
        )

    def takes_at_once(self, route: Route, now: float) -> bool:
        """Whether a new slot would not wait. One ahead of it may be wider, and have no room."""
        return self.has_room(route, now) and not route.level.next_unseated(route.bits)

    def pause_hiring(self, now: float) -> None:
        self._hires_from = now + _PAUSE_SECONDS

    # Applying it

    def serve(self, now: float, effects: Effects) -> None:
        """Give permits to all the waiting slots that may have one."""
        for level in self._dispatcher.levels.values():
            for bits in list(level.queues):
                while (slot := level.next_unseated(bits)) and self.has_room(slot.route, now):
                    self._relieve(slot, effects)
        for jobs in self._standing_in.values():
            while (slot := _next_waiting(jobs)) and self.has_room(slot.route, now):
                self._relieve(slot, effects)
        if self._submitted:
            self._serve_submitted(now, effects)
        while stream := self.deadlocks.stalled_stream(now):
            self._relieve(stream, effects)

    def _relieve(self, slot: Any, effects: Effects) -> None:
        self._dispatcher.give_to_guest(slot, self.permit_for(slot.route), effects)

    def permit_for(self, route: Route) -> Permit:
        """The idle one that worked last, so that the others end. It goes to the quietest cores."""
        permit: ReliefPermit = next(reversed(route.level.idle_relief), None) or self._new_permit(
            route
        )
        last, is_alone = permit.core, not (route.lane.awake_relief or permit.helpers)
        if is_alone and route.width == 1 and last in route.places and last.is_surely_asleep():
            permit.wakes_here = False
            return permit  # No core could be quieter, and staying spares its thread a move.
        crowding = _crowding(route)
        # On a core that another thread is using, the kernel may leave even a short time slice
        # waiting until its next tick. The exception is the core on which we are running: it has
        # just been taken from that thread, and a caller that awaits is about to leave it.
        must_preempt = route.is_high and not route.unstaffed_cpus and all(crowding.values())
        here = self._current_cpu() if must_preempt else None
        # Sleepers break a tie too, since they will wake where they are.
        core, *helpers = sorted(
            crowding,
            key=lambda core: (crowding[core], core.cpu != here, core.guests, core is not last),
        )[: route.width]
        permit.wakes_here = core.cpu == here
        if core is not last or helpers or permit.helpers or permit.wakes_here:
            permit.has_moved = True
            permit.core, permit.helpers, permit.cpu = core, tuple(helpers), core.cpu
        return permit

    def _new_permit(self, route: Route) -> ReliefPermit:
        permit = ReliefPermit(route.level, route.permits[0])
        permit.took_at = self._dispatcher.clock()
        permit.wake = functools.partial(self._hire, permit)
        self._dispatcher.permits += (permit,)
        route.level.idle_relief[permit] = None
        return permit

    def note_waiting(self, job: Job) -> None:
        """The job has been queued. Remember it, if it may be owed a thread out of its turn."""
        if (request := job.route.request).replaces:
            self._standing_in.setdefault(request, OrderedDict())[weakref.ref(job)] = None
        if has_running_submitter(job) and (submitter := _submitter_of(job)):
            self._submitted.setdefault(submitter, OrderedDict())[weakref.ref(job)] = None

    def _serve_submitted(self, now: float, effects: Effects) -> None:
        """Forty calls that each wait for a call of their own would fill any cap, and never end.

        Under asyncio each would have its own loop's pool, so each may have as many threads as that.
        One that is awake gets none, or calls that submit two more and go on would multiply them.
        """
        busy = self._dispatcher.busy_permits()
        running = Counter(_submitter_of(permit.slot.job) for permit in busy)
        for permit in busy:
            submitter = weakref.ref(permit.slot.job)
            jobs = self._submitted.get(submitter)
            while jobs and permit.present_sleep() and (slot := _next_waiting(jobs)):
                route = slot.route
                if running[submitter] >= len(route.permits) + route.unstaffed_cpus + _SURPLUS:
                    break
                if (now < self._hires_from or self.loading) and not route.level.idle_relief:
                    break
                running[submitter] += 1
                self._relieve(slot, effects)

    # At each of the monitor's looks

    def review(self, look: Look, line_route: Route | None, now: float, effects: Effects) -> None:
        self.deadlocks.review(look, line_route, now, effects)
        self._standing_in = {key: j for key, j in self._standing_in.items() if _next_waiting(j)}
        for lane in self._dispatcher.lanes:
            sure = {p for p in look.asleep if p.lane is lane and p.is_surely_asleep()}
            lane.sleepers = sure if look.has_idle_cores else set()
        if not self.spills:
            return
        self._find_brisk_permits(look, now)
        for submitter, jobs in list(self._submitted.items()):
            _next_waiting(jobs)
            if not jobs or (job := submitter()) is None or job.finished:
                del self._submitted[submitter]

    def time_waits(self, now: float) -> float:
        """Note whose wait has lasted `spill_after`. Return the seconds until the next one's has."""
        soonest = inf
        for level in self._dispatcher.levels.values() if self.spills and self._after else ():
            to_go = _longest_wait_began(level) + self._after - now
            if to_go <= 0 or (now < self._skips_wait_until[level] and self._is_relieved(level)):
                self._skips_wait_until[level] = now + IDLE_SECONDS
            elif now >= self._skips_wait_until[level]:
                soonest = min(soonest, to_go)
        return soonest

    def _is_relieved(self, level: Level) -> bool:
        return any(
            p.slot.route.level is level for lane in self._dispatcher.lanes for p in lane.relief
        )

    def _find_brisk_permits(self, look: Look, now: float) -> None:
        """Decide for which cores it is better to wait than to share them."""
        own = [permit for permit in self._dispatcher.permits if permit.bit]
        # On full cores, extra threads gain no throughput. While the queue moves they only make the
        # next urgent chunk share its core with several, so we do without them if one is likely.
        is_full = look.is_gil_wanted or not look.has_idle_cores
        protects_urgent_work = self._expects_urgent_work(now) and is_full
        before, self._counts = self._counts, {}
        for permit in own:
            # Not its busy time. That includes waiting for the GIL, which relief threads lengthen.
            # So once a stall had brought some into a flood of tiny calls, they would never leave.
            seconds = permit.run_seconds
            chunks = permit.tallies[0].chunks + permit.tallies[1].chunks
            self._counts[permit] = seconds, chunks
            former_seconds, former_chunks = before.get(permit, (0.0, 0))
            # A chunk's age counts from when it was given its permit. In a flood its thread may then
            # wait long for the GIL, so the age is evidence only once the thread is inside the
            # chunk, or has had two looks' time to get there.
            has_begun = permit in look.begun or (
                permit.slot is not None and now - permit.chunk_began() > 2 * SOON_SECONDS
            )
            if chunks == former_chunks and not has_begun:
                continue
            is_brisk = seconds - former_seconds < _BRIEF_SECONDS * (chunks - former_chunks)
            is_brisk &= not has_begun or now - permit.chunk_began() < _LONG_SECONDS
            is_brisk |= protects_urgent_work and now - permit.took_at < _MOVING_SECONDS
            bits = sum(each.bit for each in (permit, *permit.helpers))
            lane = permit.lane
            lane.brisk = lane.brisk | bits if is_brisk else lane.brisk & ~bits

    def _expects_urgent_work(self, now: float) -> bool:
        chunks = sum(permit.tallies[0].chunks for permit in self._dispatcher.permits)  # high ones
        if chunks > self._urgent_chunks:
            self._urgent_until = now + _URGENT_SECONDS
        self._urgent_chunks = chunks
        return now < self._urgent_until


def _is_under_the_cap(route: Route) -> bool:
    """Calls that stand in for another pool's have that one's cap, and use up none of ours."""
    relief = route.lane.relief
    if len(relief) * route.width < MOST_PER_LANE or route.request.replaces:
        return len(relief) * route.width < MOST_PER_LANE
    return sum(not p.slot.route.request.replaces for p in relief) * route.width < MOST_PER_LANE


def _lesser_work_has_cores(route: Route) -> bool:
    """Whether high work runs on fewer threads than it would if it had all its cores to itself."""
    lesser = sum(slot.route.width for p in route.permits if (slot := p.slot) and slot.route.rank)
    urgent = sum(not p.slot.route.rank and bool(p.core.bit & route.bits) for p in route.lane.relief)
    return urgent * route.width < max(lesser, bool(route.lane.idle & route.bits))


def _crowding(route: Route) -> dict[Permit, int]:
    """How many chunks are awake on each of its cores. High ones count twice."""
    crowding: dict[Permit, int] = {}
    for core in route.permits:
        slot = core.slot
        if slot is None:
            crowding[core] = not route.lane.idle & core.bit  # It is a wide chunk's helper.
        else:
            crowding[core] = 0 if core.is_surely_asleep() else 2 - slot.route.rank
    for guest in route.lane.awake_relief:
        for core in (guest.core, *guest.helpers):
            if core in crowding:
                crowding[core] += 2 - guest.slot.route.rank
    return crowding


def _longest_wait_began(level: Level) -> float:
    slots = filter(None, map(level.next_unseated, level.queues))
    return min((slot.queued_at for slot in slots), default=inf)


def _next_waiting(jobs: _Jobs) -> Any:
    """A queued slot of one of these jobs, or None. Those that will queue no more are dropped."""
    for _ in range(len(jobs)):
        first = next(iter(jobs))
        job: Any = first()
        if job is None or job.finished or job.stopped:
            del jobs[first]
        elif hasattr(job, "slots"):
            if slots := [s for s in job.slots if s.entry is not None and s.route.seat is None]:
                return slots[0]
            jobs.move_to_end(first)
        elif job.route.level.holds(job):
            return job
        else:
            del jobs[first]
    return None

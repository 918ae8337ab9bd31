"""The hot path of fork jobs, while their lane is open.

A compiled chain's worker may *stand by* when it has no piece left: it stays in its chunk, in native
code, for a moment. If the job's owner sees the end first, it finishes the job itself. The next such
job on that route then takes the permit over, and neither side has woken, or needed the GIL.
"""

from __future__ import annotations

from math import inf
from typing import Any

from ..fork import ForkJob
from ..guard import Effects
from ..operations import Operations
from ..permits import Permit
from ..rules.relief import mark_context


class ForkPath:
    def __init__(self, ops: Operations) -> None:
        self._ops, self._guard, self._dispatcher = ops, ops.guard, ops.dispatcher
        self._clock = ops.dispatcher.clock

    def submit(self, job: ForkJob) -> None:
        """A quick `Operations.submit`, if the job can start at once on a fast core."""
        route = job.route
        if self._ops.relief.spills:
            mark_context(job)
        is_open = route.express_key is route.lane.open_to
        if not is_open or self._guard.run(self._start, job) is not True:
            self._ops.submit(job)

    def _start(self, job: ForkJob, effects: Effects) -> bool:
        ops, route, dormant, now = self._ops, job.route, job.dormant, self._clock()
        lane, woken = route.lane, 0
        if route.router is not lane.open_to or ops.line_route is not None or lane.loans:
            return False
        if route.homes:
            team = route.permits[: route.at_once]
            if not all(lane.idle & permit.bit or permit.is_late() for permit in team):
                return False  # Another group may have room for all of it.
            job.home = sum(permit.bit for permit in team)
        self._dispatcher.splits[job] = None  # First, so that a repair after Ctrl-C finds the job.
        lane.forks.add(job)
        for permit in route.permits:
            if not dormant or permit in route.faster:
                break
            slot: Any = dormant[0]
            if lane.idle & permit.bit:
                if woken == job.wakes_at_once or lane.busy >= lane.limit:
                    continue
                woken += 1
                permit.take(now)
                effects.append(permit.wake)
                job.allow(slot, inf)
                permit.slot = slot
            elif permit.stands_by and (former := permit.slot).job.finished:
                if former.route is not route or (items := job.follow(slot, former)) is None:
                    continue
                permit.slot = slot
                # This is one store to native memory, so it need not wait to be an effect. If the
                # worker has just given up and misses it, it finds the slot on its permit instead.
                job.tell(slot)
                permit.count_chunk(route.rank, items)
                former.job.running -= 1
                if not former.job.running:
                    lane.forks.discard(former.job)
            else:
                continue
            slot.given_at = now
            job.running += 1
            del dormant[0]
        if not job.running:
            del self._dispatcher.splits[job]
            lane.forks.discard(job)
            return False
        job.has_started = True
        if dormant:
            # A worker that was woken will recruit the other slots. One that stood by goes on in
            # native code and recruits nobody, so then they count as held back, for the next patrol.
            lane.short_handed[job] = not woken
            lane.allowance = None
            ops.open_lanes(effects)
        elif lane.allowance != inf:
            self._dispatcher.set_allowances(lane)
        if not ops.is_patrolled:
            ops.ask_for_patrols(effects)
        return True

    def collect(self, job: ForkJob) -> bool:
        """For an owner who has seen the last piece end. Return whether it finished the job so.

        If not, the job is delivered as usual.
        """
        return self._guard.run(self._collect, job) is True

    def _collect(self, job: ForkJob, effects: Effects) -> bool:
        if job.finished or job.stopped or job.route.router is not job.route.lane.open_to:
            return False
        job.finished = True
        del self._dispatcher.splits[job]
        return True

    def stop_standing_by(self, permit: Permit) -> None:
        """On the holder, back from native code. From now on only it replaces ``permit.slot``."""
        with self._guard.lock:
            permit.stands_by = False

    def finish_chunk(self, permit: Permit, items: int) -> None:
        """Free the permit at once if the job has no piece left to take, and nothing else waits."""
        slot, lane = permit.slot, permit.lane
        job, key = slot.job, slot.route.express_key
        del slot
        with self._guard.lock:
            is_open = key is lane.open_to and self._ops.line_route is None
            is_plain = is_open and not self._guard.casualties
            if is_spare := is_plain and (job.finished or job.is_dealt_out()):
                job.running -= 1
                job.reported += items
                permit.free(self._clock())
                if delivers := not job.finished and job.has_ended():
                    del self._dispatcher.splits[job]
                    job.finished = True
                if job.finished and not job.running:
                    lane.forks.discard(job)
        sink, receipt = job.sink, job.receipt
        del job  # as in `Operations.finish_chunk`
        if not is_spare:
            self._ops.finish_chunk(permit, items)
        elif delivers:
            sink.deliver(receipt)

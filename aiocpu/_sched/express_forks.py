"""The hot path of fork jobs, while their lane is open. As in `express`, it is all written out.

A compiled chain's worker may *stand by* when it has no piece left: it stays in its chunk, in native
code, for a moment. If the job's owner sees the end first, it finishes the job itself. The next such
job on that route then takes the permit over, and neither side has woken, or needed the GIL.
"""

from __future__ import annotations

import abc
from math import inf
from typing import Any

from .express import Express
from .fork import ForkJob
from .guard import Effects
from .permits import Permit


class ForkExpress(Express):
    _is_patrolled = False

    def submit_fork(self, job: ForkJob) -> None:
        """`submit`, to which it leaves any job that cannot start at once on a fast core."""
        route = job.route
        is_open = route.express_key is route.lane.open_to
        if not is_open or self._guard.run(self._start_fork, job) is not True:
            self.submit(job)

    def _start_fork(self, job: ForkJob, effects: Effects) -> bool:
        route, dormant, now = job.route, job.dormant, self.clock()
        lane, woken = route.lane, 0
        if route.router is not lane.open_to or self._lined is not None or lane.loans:
            return False
        self._dispatcher.splits[job] = None  # First, so that `repair` knows of it.
        lane.forks.add(job)
        for permit in route.permits:
            if not dormant or permit in route.faster:
                break
            slot: Any = dormant[0]
            if lane.idle & permit.bit:
                if woken == job.wakes_at_once or lane.busy >= lane.limit:
                    continue
                woken += 1
                lane.idle ^= permit.bit
                lane.busy += 1
                permit.busy_since = now
                effects.append(permit.wake)
                job.allow(slot, inf)
                permit.slot = slot
            elif permit.stands_by and (former := permit.slot).job.finished:
                if former.route is not route or (items := job.follow(slot, former)) is None:
                    continue
                permit.slot = slot
                job.tell(slot)  # Not as an effect: it is one store, and may be missed.
                permit.tallies[route.rank].chunks += 1
                permit.surplus_items += items - 1
                former.job.running -= 1
                if not former.job.running:
                    lane.forks.discard(former.job)
            else:
                continue
            slot.claimed_at = now
            job.running += 1
            del dormant[0]
        if not job.running:
            del self._dispatcher.splits[job]
            lane.forks.discard(job)
            return False
        job.has_started = True
        if dormant:  # Only a worker that was woken recruits.
            lane.short_handed[job] = not woken
            lane.allowance = None
            self._open_lanes(effects)
        elif lane.allowance != inf:
            self._dispatcher.set_allowances(lane)
        if not self._is_patrolled:
            self._ask_for_patrols(effects)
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

    def _finish_fork_chunk(self, permit: Permit, items: int) -> None:
        slot, lane = permit.slot, permit.lane
        job, key = slot.job, slot.route.express_key
        del slot
        with self._guard.lock:
            is_plain = key is lane.open_to and self._lined is None and not self._guard.casualties
            if is_spare := is_plain and (job.finished or job.is_dealt_out()):
                job.running -= 1
                job.reported += items
                permit.slot = None
                permit.busy_seconds += self.clock() - permit.busy_since
                lane.busy -= 1
                lane.idle |= permit.bit
                if delivers := not job.finished and job.has_ended():
                    del self._dispatcher.splits[job]
                    job.finished = True
                if job.finished and not job.running:
                    lane.forks.discard(job)
        sink, receipt = job.sink, job.receipt
        del job
        if not is_spare:
            self._finish_chunk_in_general(permit, items)
        elif delivers:
            sink.deliver(receipt)

    @abc.abstractmethod
    def _ask_for_patrols(self, effects: Effects) -> None: ...

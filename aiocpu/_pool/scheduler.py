"""Match slots of jobs with idle lanes. One lock guards everything here.

Invariant, whenever the lock is free: no queue holds a slot that an idle lane may run, unless the
crew is at its quota. So a new slot either goes straight to a lane or joins a queue, and only a
lane that ends a chunk needs to look at the queues. It follows that when no lane is busy, the
queues are empty.

No user code runs under the lock, and no job is delivered under it.
"""

from __future__ import annotations

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from .._errors import Overloaded, RuntimeClosed

if TYPE_CHECKING:
    from .job import Call, Job, Slot
    from .lane import Lane
    from .routes import Route, Router
    from .trace import Recorder

# Normal work takes a turn from high work once it has been passed over this often and has waited
# this long. Low work needs no such rule: it has its own threads, and the OS shares time out.
_PATIENCE_TURNS = 8
_PATIENCE_SECONDS = 0.02


class Level:
    """The waiting slots of one priority, in one queue per set of eligible lanes (as bits)."""

    __slots__ = ("longest_wait", "queues", "rival", "total_wait", "turns")

    rival: Level  # the other level of its crew

    def __init__(self) -> None:
        self.queues: dict[int, deque[Slot]] = {}  # never holds an empty queue
        self.turns = 0
        self.total_wait = 0.0
        self.longest_wait = 0.0

    def count_turn(self, waited: float) -> None:
        self.turns += 1
        if waited > 0.0:  # The clock is read before the lock is taken.
            self.total_wait += waited
            if waited > self.longest_wait:
                self.longest_wait = waited

    def oldest(self, idle: int) -> int:
        """The key of the queue whose head has waited longest for one of ``idle``, or 0."""
        best, since = 0, math.inf
        for bits, queue in self.queues.items():
            if bits & idle and queue[0].queued_at < since:
                best, since = bits, queue[0].queued_at
        return best


class Crew:
    """The lanes of one OS priority: one per worker."""

    __slots__ = ("busy", "first", "idle", "limit", "overtakes", "second")

    def __init__(self, first: Level, second: Level) -> None:
        self.first = first
        self.second = second
        first.rival, second.rival = second, first
        self.idle = 0  # one bit per lane
        self.busy = 0
        self.limit = sys.maxsize
        self.overtakes = 0


class Scheduler:
    router: Router

    def __init__(self, max_pending: int | None, on_quiet: Callable[[], None]) -> None:
        self.lock = threading.Lock()
        self.levels = {"high": Level(), "normal": Level(), "low": Level()}
        self.main = Crew(self.levels["high"], self.levels["normal"])
        self.low = Crew(Level(), self.levels["low"])
        self.lanes: tuple[Lane, ...] = ()  # retired ones too, while they may still run
        self.max_pending = max_pending
        self.pending = 0  # jobs of which no chunk has started; calls count only under max_pending
        self.rejected = 0
        self.recorders: tuple[Recorder, ...] = ()
        self.refusal: str | None = None  # why new work is refused, once closing
        self.aborted = False
        self._holds = 0
        self._on_quiet: Callable[[], None] | None = on_quiet

    # Submitting

    def submit_call(self, call: Call) -> None:
        """`submit` for a job that is its own only slot, unrolled because `run` is the hot path."""
        self.lock.acquire()
        try:
            if self.refusal is not None:
                raise RuntimeClosed(self.refusal)
            route = call.route
            if route.router is not self.router:
                route = call.route = route.successor()
            crew = route.crew
            if not crew.idle & route.bits or crew.busy >= crew.limit:
                if self.max_pending is not None:
                    self._check_room(self.max_pending)
                    self.pending += 1
                    call.is_pending = True
                call.queued_at = perf_counter()
                queue = route.level.queues.get(route.bits)
                if queue is None:
                    route.level.queues[route.bits] = deque((call,))
                else:
                    queue.append(call)
                return
            call.running = 1
            route.level.turns += 1
            lane = _assign(call, route)
        finally:
            self.lock.release()
        lane.wake()  # Outside the lock: on our own core, the lane may preempt us and then need it.

    def submit(self, job: Job, slots: Sequence[Slot], *, held: bool = False) -> None:
        """Accept a job, or refuse it whole. A ``held`` one was accepted earlier: see `hold`."""
        with self.lock:
            if self.refusal is not None and (self.aborted or not held):
                raise RuntimeClosed(self.refusal)
            if not held:
                if self.max_pending is not None and not any(map(self._can_start, slots)):
                    self._check_room(self.max_pending)
                self.pending += 1
                job.is_pending = True
            for slot in slots:
                self.offer(slot)

    def _check_room(self, max_pending: int) -> None:
        if self.pending >= max_pending:
            self.rejected += 1
            raise Overloaded(
                f"every worker is busy and {self.pending} jobs are waiting, which is "
                f"max_pending={max_pending}. Retry later, or raise max_pending."
            )

    def _can_start(self, slot: Slot) -> bool:
        if slot.route.router is not self.router:
            slot.route = slot.route.successor()
        crew = slot.route.crew
        return bool(crew.idle & slot.route.bits) and crew.busy < crew.limit

    def offer(self, slot: Slot) -> None:
        """With the lock held: start a slot's next chunk on an idle lane, or queue the slot."""
        if not self._can_start(slot):
            self.enqueue(slot, perf_counter())
        elif slot.claim():
            slot.route.level.turns += 1
            _assign(slot, slot.route).wake()

    def enqueue(self, slot: Slot, now: float) -> None:
        """With the lock held. Unless no lane can take the slot, a dispatch must follow."""
        route = slot.route
        if route.router is not self.router:
            route = slot.route = route.successor()
        slot.queued_at = now
        queues = route.level.queues
        if route.bits in queues:
            slot.join(queues[route.bits])
        else:
            queues[route.bits] = deque((slot,))

    # The chunk boundary

    def next_for(self, lane: Lane, route: Route, now: float) -> Slot | None:
        """With the lock held: a lane has ended a chunk of ``route``. Return its next one.

        When that route's queue is the only one, there is nothing to choose between.
        """
        level = route.level
        queues = level.queues
        if len(queues) == 1 and not level.rival.queues and route.router is self.router:
            queue = queues.get(route.bits)
            if queue is not None:
                slot = queue.popleft()
                if not queue:
                    queues.clear()
                if slot.claim():
                    level.count_turn(now - slot.queued_at)
                    lane.slot = slot
                    return slot
        self.release(lane, now, lane)
        return lane.slot

    def release(self, lane: Lane, now: float, awake: Lane | None) -> None:
        """With the lock held: make a busy lane idle, and hand out what can now run."""
        crew = lane.crew
        crew.busy -= 1
        lane.slot = None
        if lane.began is not None:
            lane.busy_seconds += now - lane.began
            lane.began = None
        if lane.retired:
            lane.dismiss()
        else:
            crew.idle |= lane.bit
        if crew.second.queues or crew.first.queues:
            self._dispatch(crew, now, awake)
        if self.refusal is not None:
            self._check_quiet()

    def _dispatch(self, crew: Crew, now: float, awake: Lane | None) -> None:
        """Restore the invariant. The lane that is ``awake`` goes first, to save a wake-up."""
        while crew.idle and crew.busy < crew.limit:
            level = crew.second
            bits = level.oldest(crew.idle) if level.queues else 0
            if crew.first.queues and (urgent := crew.first.oldest(crew.idle)):
                if not bits or not self._is_overdue(crew, level.queues[bits][0], now):
                    level, bits = crew.first, urgent
            elif not bits:
                return
            queue = level.queues[bits]
            slot = queue.popleft()
            if not queue:
                del level.queues[bits]
            if not slot.claim():
                continue
            level.count_turn(now - slot.queued_at)
            if awake is not None and awake.bit & bits & crew.idle:
                crew.idle ^= awake.bit
                crew.busy += 1
                awake.slot, awake.began = slot, now
            else:
                _assign(slot, slot.route).wake()

    @staticmethod
    def _is_overdue(crew: Crew, slot: Slot, now: float) -> bool:
        crew.overtakes += 1
        if crew.overtakes > _PATIENCE_TURNS and now - slot.queued_at > _PATIENCE_SECONDS:
            crew.overtakes = 0
            return True
        return False

    # Reconfiguring and closing

    def install(self, router: Router) -> None:
        """With the lock held: switch configuration, and move every queued slot over."""
        wanted = {*router.main_lanes.values(), *router.low_lanes.values()}
        for lane in wanted.difference(self.lanes):
            lane.crew.idle |= lane.bit
        self.retire(lane for lane in self.lanes if lane not in wanted)
        self.lanes = (*self.lanes, *wanted.difference(self.lanes))
        self.router = router
        queued = sorted(self.queued(), key=lambda slot: slot.queued_at)
        for level in self.levels.values():
            level.queues.clear()
        for slot in queued:
            self.enqueue(slot, slot.queued_at)
        for crew in (self.main, self.low):
            crew.limit = router.layout.at_once
            self._dispatch(crew, perf_counter(), None)

    def retire(self, lanes: Iterable[Lane]) -> None:
        """With the lock held. A busy lane leaves at its next boundary."""
        for lane in lanes:
            lane.retired = True
            if lane.crew.idle & lane.bit:
                lane.crew.idle ^= lane.bit
                lane.dismiss()

    def queued(self) -> Iterator[Slot]:
        for level in self.levels.values():
            for queue in level.queues.values():
                yield from queue

    def live_jobs(self) -> list[Job]:
        with self.lock:
            slots = [*self.queued(), *(lane.slot for lane in self.lanes if lane.slot)]
            return list(dict.fromkeys(slot.job for slot in slots))

    def hold(self) -> None:
        """Keep the pool open for work that is accepted now and will be submitted later."""
        with self.lock:
            if self.refusal is not None:
                raise RuntimeClosed(self.refusal)
            self._holds += 1

    def let_go(self) -> None:
        with self.lock:
            self._holds -= 1
            if self.refusal is not None:
                self._check_quiet()

    def close(self, refusal: str, *, abort: bool = False) -> None:
        """Refuse new work, and call ``on_quiet`` once the accepted work has ended."""
        with self.lock:
            self.refusal = self.refusal or refusal
            self.aborted |= abort
            self._check_quiet()

    def _check_quiet(self) -> None:
        held = self._holds and not self.aborted
        if self._on_quiet is not None and not (self.main.busy or self.low.busy or held):
            self.aborted = True  # Nothing may start after this.
            self._on_quiet()
            self._on_quiet = None


def _assign(slot: Slot, route: Route) -> Lane:
    """With the lock held: give a slot to its route's first idle lane, which must then be woken."""
    crew = route.crew
    for lane in route.lanes:
        if crew.idle & lane.bit:
            break
    crew.idle ^= lane.bit
    crew.busy += 1
    lane.slot = slot
    return lane

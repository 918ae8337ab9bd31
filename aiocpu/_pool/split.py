"""A job of many numbered items, which its slots take in chunks.

Every item is in exactly one place: in a ``todo`` range, in the ``span`` of a running slot, or
booked. A running chunk is a list that the worker iterates, so any thread can end it after the
present item by clearing that list, and the loop over the items needs no test of a flag.
"""

from __future__ import annotations

import contextvars
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from .job import Job, Slot, awaitable_error
from .runners import Runner
from .waiting import HaltingWaiter

if TYPE_CHECKING:
    from .lane import Lane
    from .outbox import Outbox
    from .routes import Route

_MAX_GROWTH = 8  # per chunk, in case the first items were not typical
_SHORTEST_SHARE = 0.05  # of a chunk's usual time; below that, balancing costs more than it gains
_OVERDUE_FACTOR = 6


class SplitSlot:
    __slots__ = (
        *("began", "booked", "count", "index", "items", "job", "out", "queued_at", "route"),
        *("shares_context", "size", "smallest", "span", "todo"),
    )

    def __init__(
        self, job: SplitJob, index: int, count: int, route: Route, todo: deque[range]
    ) -> None:
        self.job = job
        self.index = index
        self.count = count
        self.route = route
        self.todo = todo  # shared by the job's slots, unless items belong to particular workers
        self.queued_at = 0.0
        self.size = self.smallest = 1  # bounds on the next chunk, from the last one's pace
        # The running chunk. The worker appends to `out`; the rest changes under the lock.
        self.span = range(0)
        self.items: list[Any] | None = None
        self.out: list[Any] = []
        self.booked = 0
        self.began = 0.0
        self.shares_context = False

    def join(self, queue: deque[Slot]) -> None:
        queue.append(self)

    def claim(self) -> bool:
        job = self.job
        if job.stopped or job.finished:
            return False
        # A slot beyond the plan's threads is one that reconfiguring has made surplus.
        surplus = self.route.seat is None and self.index >= self.route.plan.threads
        if surplus or not self.todo:
            job.dormant.append(self)
            return False
        size = job.chunk_size
        if size is None:
            # Chunks shrink towards the end, so that the workers finish together.
            share = -(-job.unclaimed // (2 * self.count)) if self.count > 1 else self.size
            size = min(self.size, max(share, self.smallest))
        head = self.todo.popleft()
        self.span = head[:size]
        if len(head) > size:
            self.todo.appendleft(head[size:])
        job.unclaimed -= len(self.span)
        job.running += 1
        if job.is_pending:
            job.is_pending = False
            self.route.scheduler.pending -= 1
        return True

    def execute(self, lane: Lane) -> int:
        job = self.job
        try:
            items = job.items_of(self.span)
            self.began = perf_counter()
            self.items = items
            if not job.stopped:  # Read after publishing; `halt` sets it before it looks.
                job.runner.run(self, items, lane)
                job.store(self.span[: len(self.out)], self.out)
        except BaseException as error:
            job.fail(awaitable_error(error, job.fn), lane)
        if self.items is not None:
            self.items.clear()  # Not under the lock: an item's last reference may go here.
        return len(self.out)

    def interrupt(self) -> None:
        """End the running chunk after its present item. Takes no lock."""
        items = self.items
        if items is not None:
            items.clear()
            self.job.runner.interrupt(self)

    def separate_calls(self) -> None:
        self.job.runner.separate_calls(self)

    def settle(self, now: float) -> Job | None:
        job, done = self.job, len(self.out)
        job.running -= 1
        has_news = self.book()
        if not job.stopped:
            self._give_back(done)
            if done and job.chunk_size is None:
                fitting = int(done * job.runner.chunk_seconds / max(now - self.began, 1e-9))
                self.size = max(1, min(fitting, max(done * _MAX_GROWTH, self.size)))
                self.smallest = int(fitting * _SHORTEST_SHARE) if done >= _MAX_GROWTH else 1
        self.span, self.items, self.out, self.booked = range(0), None, [], 0
        if not job.running and (job.stopped or not (job.unclaimed or job.is_open)):
            job.finished = True
            return job
        if self.todo and not job.stopped:
            self.route.scheduler.enqueue(self, now)
        else:
            job.dormant.append(self)
        return job if has_news else None

    def book(self) -> bool:
        """With the lock held: record the results so far. Return whether the loop needs waking."""
        first, done = self.booked, len(self.out)
        if done == first:
            return False
        self.booked = done
        return self.job.record(self.span[first:done], self.out, first)

    def recall(self) -> None:
        """With the lock held: take back what a chunk that ran long has not reached."""
        self.interrupt()
        self.size = 1
        if self.job.runner.reports_each_item:
            # Read after the interrupt: the item after those in `out` may be running, no later one.
            self._give_back(len(self.out) + 1)

    def _give_back(self, kept: int) -> None:
        if rest := self.span[kept:]:
            self.span = self.span[:kept]
            self.todo.appendleft(rest)
            self.job.unclaimed += len(rest)
            self.job.revive()


class SplitJob(Job):
    """Subclasses say what the items are, where results go, and what an item's error means."""

    is_open = False  # whether more items may still be added

    def __init__(
        self,
        fn: Callable[..., Any],
        route: Route,
        outbox: Outbox,
        runner: Runner,
        chunk_size: int | None,
    ) -> None:
        self.fn = fn
        self.route = route
        self.outbox = outbox
        self.runner = runner
        self.chunk_size = chunk_size
        self.context = contextvars.copy_context()
        self.waiter = self._first_waiter = HaltingWaiter(loop=outbox.loop)
        self._first_waiter.job = self
        self.error = None
        self.running = self.unclaimed = 0
        self.is_pending = self.stopped = self.finished = self.was_noticed = False
        self.slots: Sequence[SplitSlot] = ()
        self.dormant: list[SplitSlot] = []  # slots that found nothing to take

    def items_of(self, span: range) -> list[Any]:
        """A new list of these items."""
        raise NotImplementedError

    def store(self, span: range, results: list[Any]) -> None:
        """On the worker, without the lock: a chunk has ended with these results."""

    def record(self, span: range, out: list[Any], first: int) -> bool:
        """With the lock held: ``span`` is done, with the results from ``out[first]`` on.

        Return whether the loop needs waking.
        """
        raise NotImplementedError

    def on_error(self, slot: SplitSlot, error: BaseException, lane: Lane) -> bool:
        """The item after those in ``slot.out`` raised. Return whether its chunk goes on."""
        raise NotImplementedError

    def halt(self) -> None:
        self.stopped = True
        for slot in self.slots:
            slot.interrupt()

    def revive(self) -> None:
        """With the lock held: there are new items, so offer the dormant slots again."""
        dormant, self.dormant = self.dormant, []
        for slot in dormant:
            self.route.scheduler.offer(slot)

    def recall_overdue(self, now: float) -> bool:
        """On the loop: break up chunks whose items turned slow. Return whether work remains.

        Such a chunk would keep items from idle workers, and its worker from more urgent jobs.
        """
        has_news = False
        limit = self.runner.chunk_seconds * _OVERDUE_FACTOR
        with self.route.scheduler.lock:
            if self.stopped:
                return False
            for slot in self.slots:
                if slot.items is not None and len(slot.span) > 1 and now - slot.began > limit:
                    slot.recall()
                    has_news |= slot.book()
            has_work = bool(self.running or self.unclaimed)
        if has_news:
            self.deliver()
        return has_work

    def forget(self) -> None:
        super().forget()
        self.outbox.unwatch(self)
        self.runner.close()
        self._first_waiter.job = None
        self.slots, self.dormant = (), []

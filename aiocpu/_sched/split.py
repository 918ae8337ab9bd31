"""A job of many numbered items, which its slots take in chunks.

Every item is in exactly one place: in a ``todo`` range, in the ``span`` of a running slot, or
booked. A running chunk is a list that the worker iterates, so any thread can end it after the
present item by clearing that list, and the loop over the items needs no test of a flag.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any, Protocol

from .job import Runner, Sink
from .parallel import ParallelJob, ParallelSlot
from .routes import Route
from .rules.shares import NO_ACCOUNT

_MAX_GROWTH = 8  # per chunk, in case the first items were not typical
_BOLD_GROWTH = 128
_SHORTEST_SHARE = 0.05  # of a chunk's usual time; below that, balancing costs more than it gains
_OVERDUE_FACTOR = 6
_NOTHING = range(0)


class ChunkRunner(Runner, Protocol):
    chunk_seconds: float  # how long a chunk should last
    is_bold: bool  # whether to take few, large chunks: it cuts them itself if they prove too large

    def is_up_to_date(self, slot: SplitSlot) -> bool:
        """After a cut: whether only the item after those in `slot.out` can have begun."""

    def cut(self, slot: SplitSlot) -> None:
        """The slot's items have been cleared. Pass that on, if they run elsewhere."""

    def release(self) -> None: ...


class SplitSlot(ParallelSlot):
    __slots__ = ("began", "booked", "items", "out", "size", "smallest", "span", "todo")

    job: SplitJob
    runner: ChunkRunner

    def __init__(
        self, job: SplitJob, index: int, count: int, route: Route, todo: deque[range]
    ) -> None:
        self.job = job
        self.runner = job.runner
        self.index = index
        self.count = count
        self.route = route
        self.todo = todo  # shared by the job's slots, unless items belong to particular workers
        self.entry = None
        self.account = NO_ACCOUNT
        self.queued_at = self.given_at = self.began = 0.0
        self.pieces_run = 0
        self.size = self.smallest = 1  # bounds on the next chunk, from the last one's pace
        self.span = _NOTHING
        self.items: list[Any] | None = None
        self.out: list[Any] = []
        self.booked = 0

    # Without the lock

    def begin(self, items: list[Any], now: float) -> bool:
        """On the worker: publish the chunk's items, and return whether they may run.

        `stop` and `truncate` write, and then look for items. Were this to look first, both sides
        could miss each other.
        """
        self.began = now
        self.items = items
        return not self.job.stopped and self.span.start <= self.job.last_wanted

    def cut(self) -> None:
        """End the running chunk after its present item. What it has not reached is given back."""
        items = self.items
        if items is not None:
            items.clear()
            self.runner.cut(self)

    # With the lock

    def has_work(self) -> bool:
        job, todo = self.job, self.todo
        while todo and not job.stopped:
            if todo[0].start <= job.last_wanted:
                # A slot beyond `at_once` is one that reconfiguring has made surplus.
                return self.index < self.route.at_once or self.route.seat is not None
            job.untaken -= len(todo.popleft())
        return False

    def begin_chunk(self, now: float) -> None:
        job = self.job
        size = job.chunk_size
        if size is None:
            # Chunks shrink towards the end, so that the workers finish together.
            parts = (1 if self.runner.is_bold else 2) * self.count * self.route.spread
            share = -(-job.untaken // parts) if self.count > 1 else self.size
            size = min(self.size, max(share, self.smallest))
        head = self.todo.popleft()
        self.span = head[:size]
        if len(head) > size:
            self.todo.appendleft(head[size:])
        job.untaken -= len(self.span)
        job.running += 1
        job.has_started = True
        self.given_at = now

    def end_chunk(self, now: float, items: int) -> bool:
        """Size the next chunk from this one, which is booked. Return whether it gave items back."""
        job, done = self.job, len(self.out)
        job.running -= 1
        self.pieces_run += done if job.chunk_size is None else 1
        if self.items is not None:
            job.busy_seconds += now - self.began
        if done and job.chunk_size is None:
            fitting = int(done * self.runner.chunk_seconds / max(now - self.began, 1e-9))
            growth = _BOLD_GROWTH if self.runner.is_bold else _MAX_GROWTH
            self.size = max(1, min(fitting, max(done * growth, self.size)))
            self.smallest = int(fitting * _SHORTEST_SHARE) if done >= _MAX_GROWTH else 1
        # Not one item ran, as when sending the chunk to a companion used up its time.
        elif self.items is not None:
            self.size = self.smallest = 1
        gave_back = done < len(self.span) and self._give_back(done)
        self.span, self.items, self.out, self.booked = _NOTHING, None, [], 0
        return gave_back

    def book(self) -> bool:
        if self.job.news is None or (done := len(self.out)) == (first := self.booked):
            return False
        self.booked = done
        self.job.news.append((self.span[first:done], self.out[first:done]))
        return True

    def is_overdue(self, now: float) -> bool:
        limit = self.runner.chunk_seconds * _OVERDUE_FACTOR
        return self.items is not None and len(self.span) > 1 and now - self.began > limit

    def take_back(self) -> bool:
        """Cut an overdue chunk, and return whether items came back without waiting for its end."""
        self.cut()
        self.size = 1
        # The worker is iterating over the list that we have just cleared. So now it can be running
        # only the item after those in `out`, and all later ones are safe to give away. Before the
        # cut it could have gone further.
        return self.runner.is_up_to_date(self) and self._give_back(len(self.out) + 1)

    def _give_back(self, kept: int) -> bool:
        if rest := self.span[kept:]:
            self.span = self.span[:kept]
            self.todo.appendleft(rest)
            self.job.untaken += len(rest)
        return bool(rest)


class SplitJob(ParallelJob):
    """With `is_open`, it pauses when it runs out of items: raise `total`, and submit it again."""

    runner: ChunkRunner

    def __init__(
        self,
        fn: Callable[..., Any],
        route: Route,
        sink: Sink,
        receipt: Any,
        runner: ChunkRunner,
        total: int,
        width: int,
        *,
        chunk_size: int | None = None,
        static: bool = False,
        makes_news: bool = False,
    ) -> None:
        """``width`` chunks may run at once. If ``static``, item i runs in seat i % width."""
        self.fn = fn
        self.context = copy_context()
        self.route = route
        self.sink = sink
        self.receipt = receipt
        self.runner = runner
        self.chunk_size = chunk_size
        self.total = total
        self.last_wanted: float = math.inf
        self.untaken = self._submitted = total
        self.busy_seconds = 0.0
        self.error = None
        self.running = 0
        self.has_started = self.stopped = self.finished = False
        self.spares_slow_cores = not (static or self.is_open)
        # Items newly done, with their results. The scheduler appends, and the owner pops.
        self.news: deque[tuple[range, list[Any]]] | None = deque() if makes_news else None
        shared = deque([range(total)] if total else [])
        self.slots: Sequence[SplitSlot] = [
            SplitSlot(self, i, width, route.at_seat(i), deque([range(i, total, width)]))
            if static
            else SplitSlot(self, i, width, route, shared)
            for i in range(width)
        ]
        self.dormant = list(self.slots)

    def stop(self) -> None:
        self.stopped = True
        for slot in self.slots:
            slot.cut()

    def has_ended(self) -> bool:
        return not self.running and (self.stopped or not self.untaken)

    def pieces(self) -> tuple[int, int] | None:
        size = self.chunk_size or 1
        count = -(-self.total // size)
        return count - -(-self.untaken // size), count

    def take_news(self) -> list[tuple[range, list[Any]]]:
        news = self.news
        return [news.popleft() for _ in range(len(news))] if news else []

    def take_in_new_items(self) -> None:
        first, self._submitted = self._submitted, self.total
        if first < self._submitted:
            todo = self.slots[0].todo
            self.untaken += self._submitted - first
            if todo and todo[-1].stop == first:
                first = todo.pop().start
            todo.append(range(first, self._submitted))

    def release(self) -> None:
        super().release()
        self.runner.release()
        self.slots, self.dormant, self.goes_before = (), [], ()

"""The job behind a threaded stage: a map whose items keep arriving."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._errors import RuntimeClosed
from .._pool.job import Job, Slot, awaitable_error
from .._pool.runners import Runner
from .._pool.split import SplitJob, SplitSlot

if TYPE_CHECKING:
    from .._pool.lane import Lane
    from .._pool.outbox import Outbox
    from .._pool.routes import Route

_LOOK_AHEAD = 256  # It bounds the time under the lock when other work has piled up.


class Failure:
    """Takes the place of the result of an item that raised."""

    __slots__ = ("error", "is_fatal")

    def __init__(self, error: BaseException, *, skip: bool) -> None:
        self.error = error
        self.is_fatal = not (skip and isinstance(error, Exception))


class _FeedSlot(SplitSlot):
    __slots__ = ()

    job: FeedJob

    def join(self, queue: deque[Slot]) -> None:
        """Go ahead of this pipeline's earlier stages: draining it is what makes room for them."""
        earlier = self.job.earlier
        for position, slot in enumerate(itertools.islice(queue, _LOOK_AHEAD if earlier else 0)):
            if slot.job in earlier:
                self.queued_at = slot.queued_at
                queue.insert(position, self)
                return
        queue.append(self)

    def claim(self) -> bool:
        job = self.job
        # Items after a fatal one are not wanted; those before it still are.
        while self.todo and self.todo[0].start > job.cutoff:
            job.unclaimed -= len(self.todo.popleft())
        return super().claim()

    def settle(self, now: float) -> Job | None:
        if self.items is not None:
            self.job.busy_seconds += now - self.began
        return super().settle(now)


class FeedJob(SplitJob):
    is_open = True

    def __init__(
        self,
        fn: Callable[..., Any],
        route: Route,
        outbox: Outbox,
        runner: Runner,
        *,
        concurrency: int,
        skip: bool,
        earlier: list[FeedJob],
        on_arrival: Callable[[], None],
    ) -> None:
        super().__init__(fn, route, outbox, runner, None)
        self.earlier = earlier
        self.inputs: dict[int, Any] = {}  # by number, until the stage has dealt with the result
        self.cutoff: float = math.inf
        self.busy_seconds = 0.0
        self._skip = skip
        self._on_arrival = on_arrival
        self._fed = 0
        self._todo: deque[range] = deque()
        self._news: list[tuple[range, list[Any]]] = []
        count = min(concurrency, route.plan.threads)
        self.slots = [_FeedSlot(self, i, count, route, self._todo) for i in range(count)]
        self.dormant = list(self.slots)

    def feed(self, items: list[Any]) -> None:
        first, self._fed = self._fed, self._fed + len(items)
        self.inputs.update(enumerate(items, first))
        scheduler = self.route.scheduler
        with scheduler.lock:
            if scheduler.refusal is not None:
                raise RuntimeClosed(scheduler.refusal)
            if self._todo and self._todo[-1].stop == first:
                first = self._todo.pop().start
            self._todo.append(range(first, self._fed))
            self.unclaimed += len(items)
            self.revive()
        self.outbox.watch(self)

    def take_news(self) -> list[tuple[range, list[Any]]]:
        if not self._news:
            return []
        with self.route.scheduler.lock:
            news, self._news = self._news, []
        return news

    def items_of(self, span: range) -> list[Any]:
        return list(map(self.inputs.__getitem__, span))

    def record(self, span: range, out: list[Any], first: int) -> bool:
        self._news.append((span, out[first : first + len(span)]))
        return len(self._news) == 1

    def on_error(self, slot: SplitSlot, error: BaseException, lane: Lane) -> bool:
        if self.stopped:
            self.fail(error, lane)
            return False
        failure = Failure(awaitable_error(error, self.fn), skip=self._skip)
        if failure.is_fatal:
            with self.route.scheduler.lock:
                self.cutoff = min(self.cutoff, slot.span[len(slot.out)])
                for other in self.slots:
                    if other.span.start > self.cutoff:
                        other.interrupt()
        slot.out.append(failure)
        return not failure.is_fatal

    def arrive(self) -> None:
        self._on_arrival()
        if self.finished:
            super().arrive()

"""The job behind a threaded `map` or `filter`: a parallel map whose items keep arriving.

The job is open, so when it runs out of items it holds no core, and `feed` submits it again. Many
workers write its results, out of order, so they come as the job's news and not through a channel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...._loop.outbox import Outbox
from ...._reporting import awaitable_error
from ...._sched import Admission, Route, SplitSlot
from ...._workers.functions.runners import ItemJob, ItemRunner
from ...._workers.threads.local import LocalWorker
from .stage import Failure


class FeedJob(ItemJob):
    admission = Admission.UNBOUNDED
    is_open = True
    sink: Outbox

    def __init__(
        self,
        fn: Callable[..., Any],
        route: Route,
        outbox: Outbox,
        runner: ItemRunner,
        *,
        concurrency: int,
        skip: bool,
        earlier: list[FeedJob],
        on_arrival: Callable[[], None],
    ) -> None:
        width = min(concurrency, route.at_once)
        super().__init__(fn, route, outbox, on_arrival, runner, 0, width, makes_news=True)
        # When workers are scarce, this stage goes before the earlier ones. Their results could only
        # pile up, whereas draining this one makes room for them.
        self.goes_before = earlier
        self.inputs: dict[int, Any] = {}  # by number, until the stage has dealt with the result
        self._skip = skip

    def feed(self, items: list[Any]) -> None:
        self.inputs.update(enumerate(items, self.total))
        self.total += len(items)
        self.sink.scheduler.submit(self)

    def items_of(self, span: range) -> list[Any]:
        return list(map(self.inputs.__getitem__, span))

    def on_error(self, slot: SplitSlot, error: BaseException, worker: LocalWorker) -> bool:
        """Return whether the chunk goes on. The items before a fatal error are still wanted."""
        if self.stopped:  # The stage is leaving, and will look at no further result.
            worker.fail(self, error)
            return False
        failure = Failure(awaitable_error(error, self.fn), skip=self._skip)
        if failure.is_fatal:
            self.sink.scheduler.truncate(self, slot.span[len(slot.out)])
        slot.out.append(failure)
        return not failure.is_fatal

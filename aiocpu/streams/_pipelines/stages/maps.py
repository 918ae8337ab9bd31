"""Stages that apply a function: on the workers, or on the loop if it is async.

Items are numbered as they enter. A stage holds at most ``buffer + concurrency`` of them, whether
they are waiting, running, done ahead of an earlier item, or ready for the next stage.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

from ...._clock import perf_counter
from ...._errors import RuntimeClosed
from ...._isolate.terms import Isolation
from ...._loop.outbox import Outbox
from ...._loop.waiting import cancel_and_wait, wait_for_tasks
from ...._reporting import awaitable_error, glimpse
from ...._session.blocks import PowerBlock
from ...._session.options import Power
from ...._session.session import Session
from ...._work.runners import item_runner
from ...._workers.functions.shared_context import differs
from ..._channel.channel import MAX_BUFFER
from .feed import FeedJob
from .stage import Failure, Stage


@dataclass(frozen=True)
class MapSpec:
    fn: Callable[[Any], Any]
    concurrency: int
    ordered: bool
    skip: bool
    isolate: Isolation | None
    power: Power
    is_filter: bool = False  # If so, a result says whether to pass its item on.
    buffer: int | None = None
    latest: bool = False
    is_branch: bool = False  # of a fork, which must hear of an item that is skipped


SKIPPED = object()
_HEAD_START_SECONDS = 0.001


class _MapStage(Stage):
    _inputs: dict[int, Any]  # by number: the items whose results have not been passed on

    def __init__(self, name: str, buffer: int | None, spec: MapSpec, session: Session) -> None:
        super().__init__(name, buffer, spec.concurrency, latest=spec.latest)
        self._spec = spec
        self._session = session
        # One scale serves for its inputs and its results. Small inputs may give huge results, so it
        # starts with a buffer of one, which grows with each result that it has weighed.
        self._scale, self.output.scale = self.output.scale, None
        self._weighed = 0
        self._at_once = min(spec.concurrency, MAX_BUFFER)
        # Results that must wait for an earlier item's, by the number of their first item.
        self._early: dict[int, tuple[range, list[Any]]] = {}
        self._next = 0  # the number of the item whose result is due

    def _room(self) -> int:
        scale = self._scale
        buffer = self.buffer if scale is None else min(scale.capacity, 1 + self._weighed)
        room = buffer + self._at_once - len(self._inputs) - len(self.output.ready)
        if self.is_latest:  # An item that waited here would grow stale.
            room = min(room, self.concurrency - len(self._inputs))
        return max(0, room)

    def _take_inputs(self, most: int) -> list[Any]:
        items = self.input.take(most)
        if items and self._scale is not None:
            self._scale.weigh_all(items)
        return items

    def _idle_reason(self) -> str | None:
        if self._inputs:
            return None
        return "starved" if self._room() else "blocked"

    def _accept(self, span: range, results: list[Any]) -> None:
        if self._scale is not None:
            self._scale.weigh_all(results)
            self._weighed += len(results)
        if not self._spec.ordered:
            self._pass_on(span, results)
            return
        self._early[span.start] = (span, results)
        while self._next in self._early:
            span, results = self._early.pop(self._next)
            self._next = span.stop
            self._pass_on(span, results)

    def _pass_on(self, span: range, results: list[Any]) -> None:
        items = list(map(self._inputs.pop, span))
        if Failure not in map(type, results):
            self.put(list(compress(items, results)) if self._spec.is_filter else results)
            return
        for number, item, result in zip(span, items, results, strict=True):
            if type(result) is Failure:
                self.raise_or_skip(result, number, glimpse(item), "item")
                if self._spec.is_branch:
                    self.output.put(SKIPPED)
            elif not self._spec.is_filter or result:
                self.put([item if self._spec.is_filter else result])

    def _log_unseen(self, news: list[tuple[range, list[Any]]]) -> None:
        for _, results in (*self._early.values(), *news):
            for result in results:
                if type(result) is Failure:
                    self.log_unseen(result)
        self._early.clear()


class ThreadedStage(_MapStage):
    """It feeds its items to one open job, which the workers run in chunks like any other map."""

    job: FeedJob

    def prepare(self, earlier: list[Stage], outbox: Outbox) -> None:
        spec = self._spec
        self.route = self._session.modes.for_job(spec.power)
        is_serial = min(spec.concurrency, self.route.at_once) == 1
        self._runner = item_runner(spec.fn, isolate=spec.isolate, keeps_state=is_serial)
        self.job = FeedJob(
            spec.fn,
            self.route,
            outbox,
            self._runner,
            concurrency=spec.concurrency,
            skip=spec.skip,
            earlier=[stage.job for stage in earlier if isinstance(stage, ThreadedStage)],
            on_arrival=self.changed.wake,
        )
        self.concurrency = len(self.job.slots)
        self._inputs = self.job.inputs

    async def run(self) -> None:
        job, upstream = self.job, self.input
        if self.is_latest and job.route.is_auto:
            self.output.wake_reader = partial(self._wake_after_next_call, self.output.wake_reader)
        try:
            while True:
                self.counters.busy_seconds = job.busy_seconds
                for span, results in job.take_news():
                    self._accept(span, results)
                if job.finished and job.error is not None:  # The runtime has stopped it.
                    raise self.blame(job.take_error())
                if upstream.ready and (items := self._take_inputs(self._room())):
                    job.feed(items)
                    del items
                if upstream.is_exhausted and not self._inputs:
                    if upstream.error is None and (error := self._runner.final_error()):
                        raise self.blame(error)
                    return
                await self.pause(self._idle_reason())
        finally:
            job.sink.scheduler.cancel(job)
            if isinstance(job.error, RuntimeClosed):  # `feed` has raised one too, or nobody cares.
                job.take_error()
            await cancel_and_wait(job, job.sink, abandon=False)
            self.counters.busy_seconds = job.busy_seconds
            self._log_unseen(job.take_news())
            self._inputs.clear()

    def _wake_after_next_call(self, wake_reader: Callable[[], object]) -> None:
        """That call borrows the cores that are idle as it begins. If a later stage began on the
        last result first, however briefly, a model would have one core for the whole call."""
        if self.input.ready and self.output.is_open:
            self.changed.loop.call_later(_HEAD_START_SECONDS, wake_reader)
        else:
            wake_reader()


class AsyncStage(_MapStage):
    """A task is started for an item, and goes on to others for as long as any are ready.

    It ends sooner if an item has set a context variable, which the next one must not see.
    """

    def __init__(self, name: str, buffer: int | None, spec: MapSpec, session: Session) -> None:
        super().__init__(name, buffer, spec, session)
        self._inputs = {}
        self._entered = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._news: list[tuple[range, list[Any]]] = []
        self._stopping = False

    def prepare(self, earlier: list[Stage], outbox: Outbox) -> None:
        # The function may itself call the runtime, and such calls must get the stage's mode.
        with PowerBlock(self._session, self._spec.power):
            self._context = contextvars.copy_context()

    async def run(self) -> None:
        try:
            while True:
                news, self._news = self._news, []
                for span, results in news:
                    self._accept(span, results)
                if self.input.is_exhausted and not self._inputs:
                    return
                while len(self._tasks) < self.concurrency and (number := self._enter()) is not None:
                    task = self._context.run(
                        asyncio.create_task, self._work(number), name=self.task_name
                    )
                    self._tasks.add(task)
                    task.add_done_callback(self._on_task_end)
                await self.pause(self._idle_reason())
        finally:
            self._stopping = True
            if not self.is_orphan:
                for task in self._tasks:
                    task.cancel()
                await wait_for_tasks(list(self._tasks))
            self._log_unseen(self._news)
            self._inputs.clear()

    def _enter(self) -> int | None:
        """Take the next item if there is one and room for it, and return its number."""
        if self._stopping or not (self.input.ready and self._room()):
            return None
        (self._inputs[self._entered],) = self._take_inputs(1)
        self._entered += 1
        return self._entered - 1

    def _on_task_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self.changed.wake()

    async def _work(self, number: int | None) -> None:
        while number is not None:
            began = perf_counter()
            try:
                result = await self._spec.fn(self._inputs[number])
                result = bool(result) if self._spec.is_filter else result
            except BaseException as error:
                if self.is_orphan or (self._stopping and isinstance(error, asyncio.CancelledError)):
                    raise
                result = Failure(awaitable_error(error, self._spec.fn), skip=self._spec.skip)
                self._stopping |= result.is_fatal
            self.counters.busy_seconds += perf_counter() - began
            self._news.append((range(number, number + 1), [result]))
            del result  # The next item may take long, and must not keep this result alive.
            self.changed.wake()
            number = None if differs(contextvars.copy_context(), self._context) else self._enter()

"""Jobs with a fixed number of items, whose results fill a list in order."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

from .._checks import flag, name_of, optional_number, require_sync
from .._loop.outbox import Outbox
from .._loop.waiting import StoppingWaiter, resolve, submit_and_wait
from .._reporting import add_note, awaitable_error, glimpse, log_unheard
from .._sched import Job, Route, SplitSlot, do_nothing
from .._session.options import Options
from .._session.session import Session
from .._workers.functions.runners import ItemJob, ItemRunner
from .._workers.threads.local import LocalWorker
from .blocked import Waiting
from .inputs import Inputs
from .pieces import PieceJob
from .runners import item_runner

# Up to this many items per worker, taking them one by one costs less than sizing chunks.
_FEW_ITEMS = 64

Describe = Callable[[int], str | None]  # names an item, for an error's note


class MapJob(ItemJob):
    sink: Waiting

    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Inputs,
        route: Route,
        sink: Waiting,
        runner: ItemRunner,
        *,
        chunk_size: int | None = None,
        static: bool = False,
        capture: bool = False,
        on_arrival: Callable[[MapJob, bool], object] | None = None,
        describe: Describe | None = None,
    ) -> None:
        """``on_arrival`` is called by whoever waits, when there is news."""
        total, items_of, _, own_list = inputs
        # Writing results over the items halves the memory, and the passes over it.
        self.results: list[Any] = [None] * total if own_list is None else own_list
        self._items_of = items_of
        self._capture = capture
        self._describe: Describe | None = describe or _by_number(inputs)
        width = min(route.at_once, -(-total // (chunk_size or 1)))
        self._on_arrival = on_arrival
        self._waiter: StoppingWaiter | None = None
        receipt = None if on_arrival is None else self.arrive
        super().__init__(
            *(fn, route, sink, receipt, runner, total, width),
            chunk_size=chunk_size,
            static=static,
            makes_news=on_arrival is not None,
        )

    @property
    def outcome(self) -> list[Any]:
        """Once it has finished without an error."""
        assert isinstance(self.runner, ItemRunner)
        if error := self.runner.final_error():
            self.release()
            raise error
        return self.results

    async def run(self, abandon: bool) -> list[Any]:
        assert isinstance(self.sink, Outbox)
        waiter = self._waiter = StoppingWaiter(loop=self.sink.loop)
        waiter.job, self.receipt = self, self.receipt or waiter
        await submit_and_wait(self, self.sink, waiter, abandon)
        results = self.outcome
        self.release()
        return results

    def items_of(self, span: range) -> list[Any]:
        return self._items_of(span)

    def store(self, span: range, results: list[Any]) -> None:
        if span:
            self.results[span.start : span.stop : span.step] = results

    def on_error(self, slot: SplitSlot, error: BaseException, worker: LocalWorker) -> bool:
        error = awaitable_error(error, self.fn)
        if self._capture and isinstance(error, Exception):
            slot.out.append(error)
            return True
        _fail(self, slot.span[len(slot.out)], self._describe, error, worker)
        return False

    def arrive(self) -> None:
        is_last = self.finished  # Read first: if it is set, no news can follow what is taken now.
        if self._on_arrival is not None:
            self._on_arrival(self, is_last)
        if is_last and self._waiter is not None:
            resolve(self._waiter)

    def fail_on_arrival(self, error: BaseException) -> None:
        """What was called on an arrival raised. Until the caller wakes, that fails the job."""
        if self.sink.scheduler.cancel(self, error):
            return
        if self.finished and not self.stopped and not (self._waiter and self._waiter.done()):
            self.error = error
        else:
            log_unheard(self.fn, error)

    def release(self) -> None:
        super().release()
        self.receipt, self._on_arrival = do_nothing, None  # A late delivery needs a receipt.
        if self._waiter is not None:
            self._waiter.job = None
        self.results = []
        self._items_of = _no_items
        self._describe = None


class SmallMapJob(PieceJob):
    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Inputs,
        route: Route,
        sink: Waiting,
        *,
        star: bool = False,
        capture: bool = False,
        describe: Describe | None = None,
    ) -> None:
        self.outcome = inputs.own_list or [None] * inputs.total
        self._item_at = inputs.item_at
        self._star = star
        self._capture = capture
        self._describe: Describe | None = describe or _by_number(inputs)
        PieceJob.__init__(self, fn, route, sink, (inputs.total,))

    def run_piece(self, context: contextvars.Context, phase: int, index: int) -> None:
        item, fn = self._item_at(index), self.fn
        self.outcome[index] = context.run(fn, *item) if self._star else context.run(fn, item)

    def on_error(self, phase: int, index: int, error: BaseException, worker: LocalWorker) -> bool:
        error = awaitable_error(error, self.fn)
        if self._capture and isinstance(error, Exception):
            self.outcome[index] = error
            return True
        _fail(self, index, self._describe, error, worker)
        return False

    def release(self) -> None:
        super().release()
        self.outcome = None
        self._item_at = _no_items
        self._describe = None


def is_small(total: int, route: Route) -> bool:
    """Never for wide items, whose queued slot would keep cores after the last had been taken."""
    return 0 < total <= _FEW_ITEMS * route.at_once and route.width == 1


def _fail(
    job: Job, index: int, describe: Describe | None, error: BaseException, worker: LocalWorker
) -> None:
    if not job.stopped and describe is not None and (item := describe(index)):
        add_note(error, f"aiocpu: raised by {name_of(job.fn)} on {item}")
    worker.fail(job, error)


def _by_number(inputs: Inputs) -> Describe:
    return lambda index: f"item {index}{glimpse(inputs.item_at(index))}"


def _no_items(_: object) -> list[Any]:
    return []


def check_map(fn: object, chunk_size: object, captures: object, progress: object) -> int | None:
    """Before its inputs are read, which may take long and use them up. Return ``chunk_size``."""
    require_sync(fn)
    if progress is not None:
        require_sync(progress, "progress")
    flag("return_exceptions", captures)
    return optional_number("chunk_size", chunk_size)


def map_job(
    fn: Callable[..., Any],
    inputs: Inputs,
    star: bool,
    route: Route,
    sink: Waiting,
    chunk_size: int | None,
    return_exceptions: bool,
    progress: Callable[[int], object] | None,
    options: Options,
) -> MapJob | SmallMapJob:
    route = route.for_map()
    is_plain = progress is None and chunk_size is None and not options.isolate
    if is_plain and is_small(inputs.total, route):
        return SmallMapJob(fn, inputs, route, sink, star=star, capture=return_exceptions)
    return MapJob(
        *(fn, inputs, route, sink, item_runner(fn, isolate=options.isolate, star=star)),
        chunk_size=chunk_size,
        capture=return_exceptions,
        on_arrival=None if progress is None else Progress(progress).report,
    )


def broadcast_job(
    session: Session, fn: Callable[..., Any], args: tuple[Any, ...], options: Options
) -> MapJob:
    require_sync(fn)
    route, sink = session.locate(options.power, is_static=True)
    inputs = Inputs(route.plan.threads, lambda span: [args] * len(span), lambda index: args)
    runner = item_runner(fn, isolate=options.isolate, star=True)
    return MapJob(
        *(fn, inputs, route, sink, runner),
        static=True,
        describe=lambda index: f"CPU {route.plan.cpus[index]}",
    )


class Progress:
    def __init__(
        self, callback: Callable[[int], object], weigh: Callable[[list[Any]], int] = len
    ) -> None:
        """``weigh`` says how much is done, from a chunk's results."""
        self._callback = callback
        self._weigh = weigh
        self._context = contextvars.copy_context()
        self._has_failed = False

    def report(self, job: MapJob, is_last: bool) -> None:
        try:
            done = sum(self._weigh(results) for _, results in job.take_news())
            if done and not self._has_failed:
                self._context.run(self._callback, done)
        except BaseException as error:
            self._has_failed = True
            job.fail_on_arrival(awaitable_error(error, self._callback))

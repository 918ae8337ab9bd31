"""One batch of a batcher, as a job."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Mapping, Sized
from functools import partial
from typing import Any

from ..._checks import name_of
from ..._clock import perf_counter
from ..._containers import require_rows
from ..._isolate.terms import Isolation
from ..._loop.outbox import Outbox
from ..._sched import Admission, Call, Route, do_nothing
from ..._work.runners import isolated_batches
from ..._workers.functions.runners import CallRunner
from ..._workers.threads.local import LocalWorker
from .._functions import Named
from .ticket import Ticket

_NOT_RESULTS = (Mapping, set, frozenset, str, bytes, bytearray)  # unordered, or text


class Batch(Call):
    __slots__ = (
        "began",
        "callers",
        "is_owed",
        "item_errors",
        "lock",
        "seconds",
        "tickets",
        "urgency",
    )

    admission = Admission.RESERVED

    def __init__(
        self,
        runner: BatchRunner,
        tickets: list[Ticket],
        route: Route,
        outbox: Outbox,
        on_arrival: Callable[[Batch], None],
    ) -> None:
        super().__init__(runner.fn, (), route, outbox, partial(on_arrival, self), runner)
        self.tickets = tickets
        self.callers = [0, 0, 0]  # that have not left, by urgency
        for ticket in tickets:
            self.callers[ticket.urgency] += 1
        # Until it is `running`, the loop may take tickets out. The worker settles its list under
        # this lock, so a ticket that was taken out never runs.
        self.lock = threading.Lock()
        self.urgency = route.urgency  # of its items, whereas an owed batch's route is more urgent
        self.is_owed = False  # It goes ahead of more urgent items, which have long passed it.
        self.began = self.seconds = 0.0
        self.item_errors: dict[int, BaseException] = {}  # by position

    def is_cancelled(self) -> bool:
        return self.stopped

    def let_go(self, ticket: Ticket) -> bool:
        """Take a ticket out, unless it is too late. Return whether it is out."""
        with self.lock:
            if not (self.running or self.finished):
                ticket.batch = None
        return ticket.batch is None

    def release(self) -> None:
        # After Ctrl-C the outbox delivers a batch again, and that pairs each ticket with a result.
        # So the two go in one statement. A later delivery calls `receipt`, which must be harmless.
        self.tickets, self.result = [], None
        self.error, self.receipt = None, do_nothing
        self.item_errors = {}
        super().release()


class BatchRunner(CallRunner):
    def __init__(
        self, fn: Callable[..., Any], *, isolate: Isolation | None, item_errors: bool
    ) -> None:
        self.fn = fn
        self._call = Named(_call_for_errors if item_errors else _call_for_results, fn)
        self._isolated = isolated_batches(self._call, isolate) if isolate else None

    def release(self) -> None:
        if self._isolated is not None:
            self._isolated.release()

    def run(self, call: Call, worker: LocalWorker) -> int:
        assert isinstance(call, Batch)
        # A caller may have been cancelled while the batch waited for a worker. This is the last
        # moment at which its item can be left out.
        with call.lock:
            tickets = [t for t in call.tickets if t.batch is call and not t.waiter.done()]
            call.tickets = tickets
        if call.stopped or not tickets:
            return 0
        items = [ticket.item for ticket in tickets]
        call.began = perf_counter()
        try:
            if self._isolated is None:
                call.result, call.item_errors = call.context.run(self._call, items)
            else:
                call.result = self._isolated(call, worker, items, call.item_errors)
        except BaseException as error:
            worker.fail(call, error)
        call.seconds = perf_counter() - call.began
        return len(tickets)


def _call_for_results(fn: Callable[..., Any], items: list[Any]) -> tuple[list[Any], dict[int, Any]]:
    return _call(fn, items), {}


def _call_for_errors(fn: Callable[..., Any], items: list[Any]) -> tuple[list[Any], dict[int, Any]]:
    results = _call(fn, items)
    errors = {at: result for at, result in enumerate(results) if isinstance(result, Exception)}
    for at in errors:
        results[at] = None
    return results, errors


def _call(fn: Callable[[list[Any]], Any], items: list[Any]) -> list[Any]:
    expected = len(items)
    results = fn(items)
    if type(results) is list and len(results) == expected:
        return results[:]
    found = f"a {type(results).__name__}"
    if not isinstance(results, Mapping):
        require_rows(results, f"{name_of(fn)} returned")
    if _may_be_columns(results, expected):
        found = "a tuple that seems to hold columns"
    elif isinstance(results, Iterable) and not isinstance(results, _NOT_RESULTS):
        listed = list(itertools.islice(results, expected + 1))  # in case it is endless
        if len(listed) == expected:
            return listed
        is_counted = len(listed) < expected or isinstance(results, Sized)
        count = len(results if isinstance(results, Sized) else listed)
        found = f"{count} results" if is_counted else "too many results"
    raise ValueError(
        f"{name_of(fn)} returned {found} for a batch of {expected}. "
        "It must return a list with one result per item, in order."
    )


def _may_be_columns(results: object, count: int) -> bool:
    """Whether a tuple looks like ``return labels, scores``, and not like one result for each item.

    For most batches its length gives it away. But in a batch of two, the first caller would get all
    the labels, and the second all the scores.
    """
    if not isinstance(results, tuple) or len(results) != count:
        return False
    are_columns = [_length_as_column(each) == count for each in results]
    # Items' results are alike, whereas the parts of `(loss, logits)` or `(out, state)` are not.
    if len(set(map(_kind, results))) > 1:
        return any(are_columns)
    return all(are_columns) and not isinstance(results[0], tuple)


def _length_as_column(value: object) -> int | None:
    if isinstance(value, list) or (type(value) is tuple and len(set(map(type, value))) == 1):
        return len(value)
    shape = getattr(value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else None


def _kind(value: object) -> object:
    return (
        tuple(map(type, value))
        if type(value) is tuple
        else (type(value), getattr(value, "ndim", 0))
    )

"""Run a job's function on the worker's own thread: one call, or the items of a chunk."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from contextvars import Context
from time import perf_counter
from typing import Any

from .._sched import Call, SplitJob, SplitSlot
from .local import LocalHost

# A context copy per item costs about 0.1 µs, which only matters for items faster than this.
_TINY_SECONDS = 2e-6
_ENOUGH_TO_JUDGE = 32


class CallRunner:
    is_isolated = False
    drops_late_errors = False  # those that come once the caller has left

    def run(self, call: Call, worker: LocalHost) -> int:
        if call.receipt.cancelled() or call.stopped:  # `Call.is_cancelled`, unrolled
            return 0
        args = call.args
        if len(args) == 1:  # Unpacking would double the cost of the call.
            call.result = call.context.run(call.fn, args[0])
        else:
            call.result = call.context.run(call.fn, *args)
        return 1

    def separate_calls(self, call: Call) -> None:
        """There is only the one."""


CALL_HERE = CallRunner()
CALL_FOR_TO_THREAD = CallRunner()
CALL_FOR_TO_THREAD.drops_late_errors = True


class ItemJob(SplitJob, abc.ABC):
    """Subclasses say what the items are, where results go, and what an item's error means."""

    @abc.abstractmethod
    def items_of(self, span: range) -> list[Any]:
        """A new list of these items."""

    def store(self, span: range, results: list[Any]) -> None:
        """On the worker: a chunk has ended with these results."""

    @abc.abstractmethod
    def on_error(self, slot: SplitSlot, error: BaseException, worker: LocalHost) -> bool:
        """The item after those in ``slot.out`` raised. Return whether its chunk goes on."""


class ItemRunner:
    """Each item gets its own copy of the caller's context. Only items that have proved tiny, and
    have so far neither set a variable nor asked for `on_cancel`, share one copy per chunk.
    """

    chunk_seconds = 0.002  # A boundary costs up to 40 µs, and urgent work waits for the next one.
    is_isolated = is_bold = False

    def __init__(self, *, star: bool = False) -> None:
        self.star = star  # whether each item is a tuple of arguments
        self._tiny = False
        self._stateful = False
        self._sharing: set[int] = set()  # the slots whose items share a context now

    def run(self, slot: SplitSlot, worker: LocalHost) -> int:
        job = slot.job
        assert isinstance(job, ItemJob)
        items = job.items_of(slot.span)
        try:
            if slot.begin(items, perf_counter()):
                self.call_items(job, slot, items, worker)
                job.store(slot.span[: len(slot.out)], slot.out)
        finally:
            items.clear()  # Here, since an item's last reference must not go under the lock.
        return len(slot.out)

    def call_items(
        self, job: ItemJob, slot: SplitSlot, items: list[Any], worker: LocalHost
    ) -> None:
        remaining = iter(items)
        shared = self._tiny and not self._stateful
        (self._sharing.add if shared else self._sharing.discard)(slot.index)
        while True:
            try:
                if shared:
                    context = job.context.copy()
                    call_all = _call_all_star if self.star else _call_all
                    context.run(call_all, job.fn, remaining, slot.out)
                else:
                    context = self._call_each(slot, remaining, worker)
                break
            except BaseException as error:
                worker.drop_hooks()
                if not job.on_error(slot, error, worker):
                    return
        done = len(slot.out)
        if (shared or done >= _ENOUGH_TO_JUDGE) and not self._stateful:
            if _was_written(context, job.context):
                self._stateful = True
            self._tiny = perf_counter() - slot.began < done * _TINY_SECONDS

    def _call_each(self, slot: SplitSlot, items: Iterator[Any], worker: LocalHost) -> Context:
        fn, out, star = slot.job.fn, slot.out, self.star
        context = slot.job.context
        copy = context.copy
        for item in items:
            context = copy()
            out.append(context.run(fn, *item) if star else context.run(fn, item))
            if worker.hooks is not None:
                worker.drop_hooks()
        return context

    def separate_calls(self, slot: SplitSlot) -> None:
        self._stateful = True
        if slot.index in self._sharing:  # That loop tests nothing, so only its end can leave it.
            slot.cut()

    def is_up_to_date(self, slot: SplitSlot) -> bool:
        return True

    def cut(self, slot: SplitSlot) -> None:
        """Clearing the slot's items was enough."""

    def release(self) -> None:
        """It keeps nothing of the caller's."""


# Plain loops, since `map` would run a builtin over the whole chunk without offering the GIL.
def _call_all(fn: Any, items: Iterator[Any], out: list[Any]) -> None:
    for item in items:
        out.append(fn(item))


def _call_all_star(fn: Any, items: Iterator[Any], out: list[Any]) -> None:
    for item in items:
        out.append(fn(*item))


def _was_written(copy: Context, original: Context) -> bool:
    # By identity: values may be arrays, or anything else with a costly or odd `==`.
    return len(copy) != len(original) or any(copy.get(k) is not v for k, v in original.items())

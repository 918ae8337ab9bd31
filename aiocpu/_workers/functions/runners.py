"""Run a job's function on the worker's own thread: one call, or the items of a chunk."""

from __future__ import annotations

import abc
import functools
from collections.abc import Iterator
from typing import Any

from ..._checks import name_of
from ..._clock import perf_counter
from ..._sched import Call, SplitJob, SplitSlot
from ..threads.local import LocalWorker
from .shared_context import SharedContext

# A context copy per item costs about 0.1 µs, which only matters for items faster than this.
_TINY_SECONDS = 2e-6
_ENOUGH_TO_JUDGE = 32


class CallRunner:
    is_isolated = False
    drops_late_errors = False  # those that come once the caller has left

    def run(self, call: Call, worker: LocalWorker) -> int:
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


class ItemJob(SplitJob, abc.ABC):
    """Subclasses say what the items are, where results go, and what an item's error means."""

    @abc.abstractmethod
    def items_of(self, span: range) -> list[Any]:
        """A new list of these items."""

    def store(self, span: range, results: list[Any]) -> None:
        """On the worker: a chunk has ended with these results."""

    @abc.abstractmethod
    def on_error(self, slot: SplitSlot, error: BaseException, worker: LocalWorker) -> bool:
        """The item after those in ``slot.out`` raised. Return whether its chunk goes on."""


class ItemRunner:
    """Each item sees the caller's context, and nothing that another item has set there.

    Items that have proved tiny share one copy of it, until one sets a variable or asks for
    `on_cancel`. That cuts the chunk short, and later items each get their own.
    """

    chunk_seconds = 0.002  # A boundary costs up to 40 µs, and urgent work waits for the next one.
    is_isolated = is_bold = False

    def __init__(self, *, star: bool = False) -> None:
        self.star = star  # whether each item is a tuple of arguments
        self._tiny = False
        self._stateful = False
        self._sharing: set[int] = set()  # the slots whose items share a context now

    def run(self, slot: SplitSlot, worker: LocalWorker) -> int:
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
        self, job: ItemJob, slot: SplitSlot, items: list[Any], worker: LocalWorker
    ) -> None:
        remaining = iter(items)
        shares = self._tiny and not self._stateful
        (self._sharing.add if shares else self._sharing.discard)(slot.index)
        while True:
            try:
                (self._call_in_one_context if shares else self._call_each)(slot, remaining, worker)
                break
            except BaseException as error:
                worker.drop_hooks()
                if len(slot.out) == len(slot.span):  # It is no item's: a debugger has quit, say.
                    raise
                if not job.on_error(slot, error, worker):
                    return
        done = len(slot.out)
        if shares or done >= _ENOUGH_TO_JUDGE:
            self._tiny = perf_counter() - slot.began < done * _TINY_SECONDS

    def _call_each(self, slot: SplitSlot, items: Iterator[Any], worker: LocalWorker) -> None:
        fn, out, star, context = slot.job.fn, slot.out, self.star, slot.job.context
        for item in items:
            out.append(context.copy().run(fn, *item) if star else context.copy().run(fn, item))
            if worker.hooks is not None:
                worker.drop_hooks()

    def _call_in_one_context(
        self, slot: SplitSlot, items: Iterator[Any], worker: LocalWorker
    ) -> None:
        job = slot.job
        shared = SharedContext(job.context, functools.partial(self.separate_calls, slot))
        try:
            shared.context.run(_call_all_star if self.star else _call_all, job.fn, items, slot.out)
        finally:
            shared.close()
            if shared.has_leaked():
                slot.out.clear()
                worker.fail(job, _leak_error(job.fn))

    def separate_calls(self, slot: SplitSlot) -> None:
        self._stateful = True
        if slot.index in self._sharing:  # That loop tests nothing, so only its end can leave it.
            slot.cut()

    def final_error(self) -> Exception | None:
        """Once every item has run: what fails the job even so."""
        return None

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


def _leak_error(fn: Any) -> RuntimeError:
    return RuntimeError(
        f"{name_of(fn)} kept a copy of its context and then set a context variable, so other items "
        "may have seen that value. Have it do its work inside contextvars.copy_context().run(...)."
    )

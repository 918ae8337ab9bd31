"""The loop over a chunk's items."""

from __future__ import annotations

from collections.abc import Iterator
from contextvars import Context
from time import perf_counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .lane import Lane
    from .split import SplitSlot

# A context copy per item costs about 0.1 µs, which only matters for items faster than this.
_TINY_SECONDS = 2e-6
_ENOUGH_TO_JUDGE = 32


class Runner:
    """Calls a job's function on the lane's own thread.

    Each item gets its own copy of the caller's context. Only items that have proved tiny, and
    have so far neither set a variable nor asked for `on_cancel`, share one copy per chunk.
    """

    chunk_seconds = 0.002  # A boundary costs up to 40 µs, and urgent work waits for the next one.
    reports_each_item = True  # whether `slot.out` is up to date while a chunk runs

    def __init__(self, *, star: bool = False) -> None:
        self.star = star  # whether each item is a tuple of arguments
        self._tiny = False
        self._stateful = False

    def run(self, slot: SplitSlot, items: list[Any], lane: Lane) -> None:
        job, remaining = slot.job, iter(items)
        shared = slot.shares_context = self._tiny and not self._stateful
        while True:
            try:
                if shared:
                    context = job.context.copy()
                    call_all = _call_all_star if self.star else _call_all
                    context.run(call_all, job.fn, remaining, slot.out)
                else:
                    context = self._call_each(slot, remaining, lane)
                break
            except BaseException as error:
                if not job.on_error(slot, error, lane):
                    return
                lane.drop_hooks()
        done = len(slot.out)
        if (shared or done >= _ENOUGH_TO_JUDGE) and not self._stateful:
            if _was_written(context, job.context):
                self._stateful = True
            self._tiny = perf_counter() - slot.began < done * _TINY_SECONDS

    def _call_each(self, slot: SplitSlot, items: Iterator[Any], lane: Lane) -> Context:
        fn, out, star = slot.job.fn, slot.out, self.star
        context = slot.job.context
        copy = context.copy
        for item in items:
            context = copy()
            out.append(context.run(fn, *item) if star else context.run(fn, item))
            if lane.hooks is not None:
                lane.drop_hooks()
        return context

    def separate_calls(self, slot: SplitSlot) -> None:
        self._stateful = True
        if slot.shares_context:  # That loop tests nothing, so only its end can leave it.
            slot.interrupt()

    def interrupt(self, slot: SplitSlot) -> None:
        """Clearing the slot's items is enough."""

    def close(self) -> None:
        """There is nothing to release."""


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


def make_runner(fn: Any, *, isolate: bool, star: bool = False) -> Runner:
    if not isolate:
        return Runner(star=star)
    from .isolated import IsolatedRunner, require_support

    require_support()
    return IsolatedRunner(fn, star=star)

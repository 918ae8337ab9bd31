"""Read a job's inputs on a thread, if that may block: a folder walk, a cursor, a lazy dataset."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from types import CellType, FrameType
from typing import Any, TypeVar

from .._clock import perf_counter
from .._loop.scopes import raise_if_cancelled, shielded
from .._loop.waiting import is_orphan, waiter_for
from .._reporting import add_note, awaitable_error
from .._system.masks import widen_this_thread
from .._system.promise import Promise
from .._workers.control import start_thread
from .inputs import Inputs, is_in_memory, read_in_steps

T = TypeVar("T")

_GRACE_SECONDS = 0.1  # how long a cancellation waits for a `next()`, which nothing can interrupt
_YIELD_SECONDS = 0.001
_MAX_LOOKS = 64


async def on_a_thread(read: Callable[[Callable[[], object]], T]) -> T:
    """Return ``read(is_unwanted)``. The thread is no worker, since it may only wait for I/O."""
    await raise_if_cancelled()
    loop, context = asyncio.get_running_loop(), copy_context()
    outcome: Promise[T] = Promise()
    unwanted: list[bool] = []

    def main() -> None:
        widen_this_thread()
        outcome.fulfil(lambda: context.run(read, unwanted.__len__))

    try:
        start_thread(main, "aiocpu-reader")
        await waiter_for(outcome)
    except BaseException as error:
        unwanted.append(True)
        if isinstance(error, asyncio.CancelledError) and not is_orphan(loop):
            with shielded(), contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([waiter_for(outcome)], timeout=_GRACE_SECONDS)
        raise
    try:
        return outcome.take()
    except BaseException as error:
        if "thread" in str(error).lower():
            add_note(error, "aiocpu: inputs that may block are read on a thread; a list is not")
        raise awaitable_error(error, read)  # noqa: B904


async def snapshot_without_blocking(iterables: tuple[Iterable[Any], ...]) -> Inputs:
    """For iterables that are not all `is_in_memory`."""
    steps = read_in_steps(iterables)
    if _reads_sqlite([each for each in iterables if not is_in_memory(each)]):
        return await _bit_by_bit_on_the_loop(steps)

    def read(is_unwanted: Callable[[], object]) -> Any:
        for step in steps:
            if step is not None or is_unwanted():
                return step

    inputs: Inputs = await on_a_thread(read)
    return inputs


async def _bit_by_bit_on_the_loop(steps: Iterator[Inputs | None]) -> Inputs:
    yields_at = perf_counter() + _YIELD_SECONDS
    while (inputs := next(steps)) is None:
        if perf_counter() > yields_at:
            await asyncio.sleep(0)
            yields_at = perf_counter() + _YIELD_SECONDS
    return inputs


def _reads_sqlite(holders: list[Any]) -> bool:
    """Whether one is a cursor, or an iterator that holds one. sqlite3 refuses other threads."""
    sqlite3 = sys.modules.get("sqlite3")
    kinds = getattr(sqlite3, "Cursor", ()), getattr(sqlite3, "Connection", ())
    for looks, each in enumerate(holders if sqlite3 else ()):  # The list grows meanwhile.
        if issubclass(type(each), kinds):
            return True
        if looks < _MAX_LOOKS and _holds_iterators(each):
            holders += gc.get_referents(each)
    return False


def _holds_iterators(thing: object) -> bool:
    kind = type(thing)
    return (
        hasattr(kind, "__next__")
        or kind in (CellType, FrameType)
        or (isinstance(thing, tuple) and len(thing) < _MAX_LOOKS)  # as in `zip` and `map`
    )

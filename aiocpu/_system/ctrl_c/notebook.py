"""Jupyter's stop button, pressed while a cell awaits.

ipykernel's handler for it cancels the cell's task. But it does not wake the loop to do that, it
raises no KeyboardInterrupt, and it ignores a second press. Each of those could leave a cell waiting
for ever.
"""

from __future__ import annotations

import asyncio
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any

_KERNEL = "ipykernel.ipkernel"
_BEAT_SECONDS = 0.2

get_handler = sys.modules["_signal"].getsignal  # signal's own wrapper takes the handler's repr.


def _is_kernels_thread() -> bool:
    return _KERNEL in sys.modules and threading.current_thread() is threading.main_thread()


def keep_awake(loop: asyncio.AbstractEventLoop, is_needed: Callable[[], object]) -> None:
    """In a notebook, wake the running loop often enough to act on a press."""
    if _is_kernels_thread() and is_needed():
        loop.call_later(_BEAT_SECONDS, keep_awake, loop, is_needed, context=Context())


def is_stopping() -> bool:
    """Whether the running cell has had a press. Only a future that the handler holds shows that."""
    handler = get_handler(signal.SIGINT)
    if getattr(handler, "__module__", None) != _KERNEL:
        return isinstance(handler, SecondPress)
    held = (cell.cell_contents for cell in getattr(handler, "__closure__", None) or ())
    return any(isinstance(f, asyncio.Future) and f.done() and not f.cancelled() for f in held)


class SecondPress:
    """The handler for the rest of such a cell. ipykernel puts its usual one back afterwards."""

    def __init__(self) -> None:
        self.has_come = False
        self.waiting: set[asyncio.Task[Any]] = set()

    def __call__(self, number: int, frame: object) -> None:
        asyncio.get_running_loop().call_soon_threadsafe(self._cancel_waiting)

    def _cancel_waiting(self) -> None:
        self.has_come = True
        for task in self.waiting:
            task.cancel()


@contextlib.contextmanager
def cancelled_by_a_second_press() -> Iterator[SecondPress | None]:
    """For a task that waits although it has been cancelled. None unless a cell is stopping."""
    task = asyncio.current_task() if _is_kernels_thread() and is_stopping() else None
    if task is None or not task.cancelling():
        yield None
        return
    if not isinstance(press := get_handler(signal.SIGINT), SecondPress):
        signal.signal(signal.SIGINT, press := SecondPress())
    press.waiting.add(task)
    try:
        yield press
    finally:
        press.waiting.discard(task)

"""Carry deliveries from any thread to one event loop, many per wake-up.

Invariant: while the outbox holds a sink, a drain is running, is due, or is about to be made due by
the thread that added it. `LoopSink.deliver` appends and then tests `rung`; the loop clears `rung`
and then drains. Swap either pair, and a caller can be stranded.

The loop is woken by a descriptor where it can be, because that stays readable until it is served.
Ctrl-C can swallow a scheduled callback, which would leave `rung` set for good. So without a
descriptor, `rung` stays clear and every delivery schedules its own callback.

The loop owns its outbox, and everyone else who outlives a call refers to either one weakly. So a
loop that is dropped can be collected.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import weakref
from collections import deque
from collections.abc import Callable
from typing import ClassVar

from .._sched import Scheduler
from .._system import open_bell
from .._system.bell import Bell


class Outbox:
    __slots__ = ("__weakref__", "_bell", "loop", "rung", "scheduler", "sinks")

    def __init__(self, loop: asyncio.AbstractEventLoop, scheduler: Scheduler) -> None:
        self.loop = loop
        self.scheduler = scheduler
        self.sinks: deque[LoopSink] = deque()
        self.rung = False
        self._bell: Bell | None = None
        with contextlib.suppress(OSError, NotImplementedError):
            if (bell := open_bell()) is not None:
                # In an empty context, which keeps no caller's variables alive.
                contextvars.Context().run(loop.add_reader, bell.descriptor, self._drain, bell)
                self._bell = bell

    def ring(self) -> None:
        self.rung = True  # Set, then look for the bell; closing removes it, then clears this.
        bell = self._bell
        try:
            if bell is not None:
                bell.ring()
            else:
                self.rung = False
                self.loop.call_soon_threadsafe(self._drain, None, context=contextvars.Context())
        except (RuntimeError, ValueError):  # The loop has closed, or is being collected.
            self.sinks.clear()

    def _drain(self, bell: Bell | None) -> None:
        sinks = self.sinks
        try:
            if bell is not None:
                bell.clear()
            self.rung = False
            # What is added from here on rings again, so a busy pool cannot keep the loop here.
            for _ in range(len(sinks)):
                sinks[0].arrive()
                sinks.popleft()
        except BaseException:  # Ctrl-C: the rest are still owed, and so may this one be.
            self.ring()
            raise

    def close(self) -> None:
        """From any thread. Later deliveries still arrive, the slower way."""
        if asyncio._get_running_loop() is self.loop:
            self._close_on_loop()
            return
        with contextlib.suppress(RuntimeError):  # The loop has closed, and let go of the bell.
            self.loop.call_soon_threadsafe(self._close_on_loop, context=contextvars.Context())

    def _close_on_loop(self) -> None:
        bell, self._bell = self._bell, None
        if bell is not None:
            self.loop.remove_reader(bell.descriptor)
        self._drain(None)


class Outboxes:
    """One runtime's outbox for each loop that has called it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # By the loop's id, which cannot be reused while its outbox lives.
        self._by_loop: weakref.WeakValueDictionary[int, Outbox] = weakref.WeakValueDictionary()

    def get(self, loop: asyncio.AbstractEventLoop) -> Outbox | None:
        return self._by_loop.get(id(loop))

    def add(self, loop: asyncio.AbstractEventLoop) -> Outbox:
        outbox = self._by_loop[id(loop)] = Outbox(loop, self._scheduler)
        return outbox

    def close(self) -> None:
        for reference in self._by_loop.valuerefs():
            if (outbox := reference()) is not None:
                outbox.close()


class LoopSink:
    """Resolves `waiter` on its loop. `arrive` may be called again, and must then do no harm."""

    __slots__ = ("is_cancelled", "outbox", "waiter")

    runs_callbacks: ClassVar[bool] = False
    outlives_loop: ClassVar[bool] = False
    is_answered = False

    def __init__(self, outbox: Outbox, waiter: asyncio.Future[None]) -> None:
        self.outbox = outbox
        self.waiter = waiter  # A cancelled caller puts a new one here.
        self.is_cancelled: Callable[[], bool] = waiter.cancelled

    def is_closed(self) -> bool:
        return self.outbox.loop.is_closed()

    def deliver(self) -> None:
        outbox = self.outbox
        outbox.sinks.append(self)
        if not outbox.rung:
            outbox.ring()

    def arrive(self) -> None:
        if not self.waiter.done():
            self.waiter.set_result(None)

"""Carry deliveries from any thread to one event loop, many per wake-up.

Invariant: while the outbox holds a receipt, a drain is running, is due, or is about to be made due
by the thread that added it. `deliver` appends and then tests `_rung`; the loop clears `_rung` and
then drains. Swap either pair, and a caller can be stranded.

The loop is woken by a descriptor where it can be, because that stays readable until it is served.
Ctrl-C can swallow a scheduled callback, which would leave `_rung` set for good. So without a
descriptor, as on Windows, two are scheduled, and `_scheduled_at` stands in for `_rung`: it lapses.

The loop owns its outbox, and whatever outlives a call refers to either one only weakly. So a loop
that is dropped can be collected.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
import weakref
from asyncio import Future, InvalidStateError
from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import Any

from .._clock import perf_counter
from .._reporting import log
from .._sched import ForkJob, Scheduler
from .._system import open_bell
from .._system.bell import Bell
from .._system.ctrl_c import notebook
from .anchor import Anchors

# A future to resolve, or a function to call. Either may arrive twice, which must do no harm.
Receipt = Future[Any] | Callable[[], object]

_NO_TOKEN = object()
_LAPSE_SECONDS = 0.001


class Outbox:
    """The sink of every job that one loop gives one scheduler."""

    __slots__ = (
        "__weakref__",
        "_anchors",
        "_receipts",
        "_rung",
        "_scheduled_at",
        "bell",
        "loop",
        "run_token",
        "scheduler",
        "stand_in",
        "thread",
        "thread_calls",
        "watched",
    )

    outlives_loop = runs_callbacks = is_answered = False

    def __init__(self, loop: asyncio.AbstractEventLoop, scheduler: Scheduler) -> None:
        self.loop = loop
        self.thread = threading.current_thread()  # on which the loop first called
        self.scheduler = scheduler
        self._receipts: list[Receipt] = []
        self.run_token: object = _NO_TOKEN
        self._anchors: Anchors | None = None
        self._rung = False
        self._scheduled_at = -inf
        # A compiled job's workers ring the bell from native code, where they can add no receipt. So
        # each drain also looks whether this job has ended.
        self.watched: ForkJob | None = None
        self.stand_in: Any = None  # for the calls that `abandoned` waits for
        self.thread_calls: dict[Any, None] = {}  # `to_thread`'s that are awaited, oldest first
        self.bell: Bell | None = None
        with contextlib.suppress(OSError, NotImplementedError):
            if (bell := open_bell()) is not None:
                # In an empty context, which keeps no caller's variables alive.
                Context().run(loop.add_reader, bell.readable, self._drain, bell)
                self.bell = bell

    def note_running_here(self) -> None:
        """From now on, ``sys.get_asyncgen_hooks()[0] is run_token`` proves that it still is.

        A loop gives its thread new hooks for each run. Reading them spares a call the system call
        that ``get_running_loop`` makes on Python 3.11.
        """
        hook = sys.get_asyncgen_hooks().firstiter
        self.run_token = hook if getattr(hook, "__self__", None) is self.loop else _NO_TOKEN

    def anchor(self, block: object, parts: object) -> Callable[[], object]:
        """`Anchors.hold`. Setting a timer for each block would cost a short stream a tenth."""
        self._anchors = self._anchors or Anchors(self.loop, self)
        return self._anchors.hold(block, parts)

    def is_closed(self) -> bool:
        return self.loop.is_closed()

    def expect(self) -> None:
        if not self._rung and self.bell is not None:
            self._ring()

    def deliver(self, receipt: Receipt) -> None:
        self._receipts.append(receipt)
        if not self._rung:
            self._ring()

    def _ring(self) -> None:
        try:
            # Closing removes the bell, and then clears this. If we set it after looking for the
            # bell, it could stay set for good, with no bell to have the loop clear it.
            self._rung = True
            if (bell := self.bell) is not None:
                bell.ring()
                return
            self._rung = False
        except BaseException:  # Ctrl-C, or a debugger: the next delivery must ring again.
            self._rung = False
            raise
        if (now := perf_counter()) - self._scheduled_at > _LAPSE_SECONDS:
            try:
                self._scheduled_at = now
                self._schedule_drains()
            except BaseException:  # Ctrl-C, on the loop's own thread
                self._scheduled_at = -inf
                self._schedule_drains()
                raise

    def _schedule_drains(self) -> None:
        for _ in range(2):  # Ctrl-C can swallow one.
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(self._drain, None, context=Context())

    def _drain(self, bell: Bell | None) -> None:
        try:
            try:
                if bell is not None:
                    bell.clear()
                else:
                    self._scheduled_at = -inf
            except BlockingIOError:
                pass
            self._rung = False
            job = self.watched
            if job is not None and job.has_started and job.has_ended():
                self._collect(job)
            # What is added from here on rings again, so a busy pool cannot keep the loop here.
            receipts = self._receipts.copy()
            for receipt in receipts:
                if not isinstance(receipt, Future):
                    _call_or_try_again(receipt)
                    continue
                try:  # noqa: SIM105
                    receipt.set_result(None)
                except InvalidStateError:
                    pass
            del self._receipts[: len(receipts)]
        except BaseException:  # Ctrl-C: some are still owed, so all arrive again.
            self._scheduled_at = -inf
            self._ring()
            raise

    def _collect(self, job: ForkJob) -> None:
        try:
            self.scheduler.collect(job)
        finally:  # also after Ctrl-C, since nobody else delivers a job that was collected
            if job.finished:
                self._receipts.append(job.receipt)

    def close(self) -> None:
        """From any thread. Later deliveries still arrive, the slower way."""
        if asyncio._get_running_loop() is self.loop:
            self._close_on_loop()
            return
        with contextlib.suppress(RuntimeError):  # The loop has closed, and let go of the bell.
            self.loop.call_soon_threadsafe(self._close_on_loop, context=Context())

    def _close_on_loop(self) -> None:
        bell, self.bell = self.bell, None
        if bell is not None:
            self.loop.remove_reader(bell.readable)
        anchors, self._anchors = self._anchors, None
        if anchors is not None:
            anchors.close()
        self._ring()  # not a drain: a finalizer may have called this from inside one


def _call_or_try_again(receipt: Callable[[], object]) -> None:
    """Call a receipt, and once more if it raises.

    An error from a signal handler that landed in it is gone the second time. One that comes again
    is dropped, since it would otherwise hold up every receipt behind it for ever.
    """
    for _ in range(2):
        try:
            receipt()
        except Exception as error:
            log("a result could not be passed to its caller", error=error)
        else:
            return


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
        notebook.keep_awake(loop, weakref.ref(outbox))
        return outbox

    def close(self) -> None:
        for reference in self._by_loop.valuerefs():
            if (outbox := reference()) is not None:
                outbox.close()

"""Look at the running chunks from time to time, and tell the scheduler what was seen.

Whatever depends on whether a thread sleeps goes by these looks: extra threads, deadlocks, the cores
of an "auto" call, streams that block, slow cores, and the diagnosis. The scheduler says when to
look again (`_sched/look.py`). While nothing runs the monitor *rests*, with no alarm set.

It runs on the control thread, but for `rouse`.
"""

from __future__ import annotations

from collections.abc import Callable

from ..._clock import perf_counter, thread_time
from ..._sched import SOON_SECONDS, Permit, Scheduler, deadlocks
from ..._system import CLOCK_STEP
from ..control import Control
from ..threads.placed import PlacedThread
from .diagnosis import Diagnosis
from .readings import NOTHING_SEEN, SHORTEST_WINDOW, Readings, gil_was_wanted
from .waking import Waking

_MAX_SHARE = 0.03  # of a core, however many threads there are to look at
_CREDIT_SECONDS = 0.15  # Its share of this much quiet time may be spent on a burst's first looks.


class Monitor:
    scheduler: Scheduler

    def __init__(self, control: Control, threads: Callable[[], dict[Permit, PlacedThread]]) -> None:
        """``threads`` gives the thread that uses each permit now."""
        self.diagnosis: Diagnosis | None = None
        self._control, self._threads = control, threads
        self._readings, self._waking = Readings(), Waking()
        self._last = NOTHING_SEEN
        self._paid_at = 0.0  # when the looks so far will have taken no more than their share
        self._due: float | None = None  # None: it is resting

    def rouse(self) -> None:
        """From any thread: something has changed since it began to rest, or to look seldom."""
        now = perf_counter()
        if is_begun := self._due is None and self.diagnosis is not None:
            # The call that is starting may keep the GIL to its end. The control thread could then
            # take no reading before it, and would not know who had used the time.
            self._readings.begin_window(now)
            self._readings.used_by_python_threads()
            self._readings.begin_window(now)
        self._control.post(lambda: self._plan(now + SOON_SECONDS, is_begun))

    def look_at_once(self) -> None:
        """Work has begun to wait. Only an alarm tells us how long we wait for the GIL, so this
        leaves the findings as they are, and only sees which chunks have begun."""
        self._tell_scheduler(self._threads())

    def _look(self) -> None:
        now, threads, readings = perf_counter(), self._threads(), self._readings
        due, self._due, used_before = self._due or now, now, thread_time()
        try:
            own_gil_wait = readings.wait_for_gil(now - due)
            busy = {p: thread for p, thread in threads.items() if p.slot is not None}
            shares = self._waking.read(busy, now, is_gil_wanted=gil_was_wanted(own_gil_wait))
            if now - readings.window_began >= SHORTEST_WINDOW:
                if (diagnosis := self.diagnosis) is not None:
                    used = readings.used_by_python_threads()
                    diagnosis.look(list(threads.values()), used, own_gil_wait)
                layout = self.scheduler.router.layout
                cpus = min(len(layout.usable), layout.at_once)
                self._last = readings.look(busy, cpus, now, own_gil_wait)
                readings.begin_window(now)
            self._last = self._last._replace(awake_shares=shares)
        finally:
            self._due = None
            # Where the clock moves in ticks, a cheap look is now and then charged a whole one.
            owed = max(0.0, thread_time() - used_before - CLOCK_STEP) / _MAX_SHARE
            self._paid_at = min(max(self._paid_at, now - _CREDIT_SECONDS) + owed, now + 0.25)
            self._tell_scheduler(threads, has_window=True)
        self._take_cores_from_sleepers(threads)

    def _tell_scheduler(
        self, threads: dict[Permit, PlacedThread], *, has_window: bool = False
    ) -> None:
        begun = {permit for permit, thread in threads.items() if thread.has_begun()}
        seconds = SOON_SECONDS  # if the review fails
        try:
            seconds = self.scheduler.review(self._last._replace(begun=begun)) or 0.0
        finally:
            if not seconds:
                self._last = NOTHING_SEEN
            else:
                seconds = min(seconds, SOON_SECONDS) if self.diagnosis else seconds
                due = perf_counter() + seconds
                self._plan(max(due, self._paid_at) if has_window else due, has_window)

    def _plan(self, due: float, has_window: bool) -> None:
        if self._due is None and not has_window:  # The time that it rested says nothing.
            self._readings.begin_window(perf_counter())
        self._due = due if self._due is None else min(due, self._due)
        self._control.set_alarm(self._due - perf_counter(), self._look)

    def _take_cores_from_sleepers(self, threads: dict[Permit, PlacedThread]) -> None:
        scheduler, now = self.scheduler, perf_counter()
        for permit in self._last.asleep:
            if (thread := threads.get(permit)) is None:
                continue
            if permit.is_surely_asleep():
                thread.give_up_extra_cores()
            if permit.has_slept(deadlocks.STREAM_SECONDS, now) and scheduler.has_waiting_work(
                permit.lane
            ):
                thread.give_up_permit(permit)

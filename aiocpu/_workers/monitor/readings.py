"""Ask the kernel which running chunks are asleep, and whether cores are left idle.

A thread's CPU clock stands still while it sleeps. But it also does while the thread waits for a
core or for the GIL, and more threads would only make either of those worse. So a slow clock is not
enough. A thread that waits for a core is *running* to the kernel, so we ask that too, and for how
long it has waited. One that waits for the GIL is not, but it stirs every 5 ms to ask for the GIL
again; and we know whether the GIL is in demand, since we had to wait for it ourselves.

The control thread uses this, and others only while the monitor rests.
"""

from __future__ import annotations

import enum
import os
import sys
import threading

from ..._clock import perf_counter, process_time
from ..._sched import Look, Permit, Sleep
from ..._system import (
    CLOCK_STEP,
    HAS_THREAD_CLOCKS,
    cpu_seconds,
    has_children,
    is_running,
    lineage,
    running_on_host,
    seconds_preempted,
    sleep_with_gil,
)
from ..threads.placed import PlacedThread

# Longer than the GIL's interval, so that a thread which waits for the GIL has stirred within it.
SHORTEST_WINDOW = max(0.007, 2 * CLOCK_STEP)

# Shares of one core:
_ASLEEP_LOAD = 0.05
_POLLING_LOAD = 0.2  # for a chunk that waits in a loop of short naps
_IDLE_LOAD = 0.5  # for the whole process, whose loop may be serving other requests meanwhile
_FULL_LOAD = 0.8

# Where we cannot see that a chunk sleeps, it is taken to once it has lasted this long. If that is
# wrong, a waiting stream is let onto its core too soon. The opposite mistake would be a hang.
_UNSEEN_SECONDS = 1.0
_YOUNG_SECONDS = 0.001
_OUTSIDE_SECONDS = 0.1  # A holder that is so long in no function is in a callback, or a finalizer.
_SETTLING_SECONDS = 0.0003
_MAX_CLOCKS = 4096

NOTHING_SEEN = Look(begun=(), asleep={}, has_idle_cores=True, is_idle=False, is_gil_wanted=False)


class _State(enum.Enum):
    """`Sleep.is_sure` says what each kind of sleep is good for."""

    AWAKE = enum.auto()
    PROBABLY_ASLEEP = enum.auto()
    ASLEEP = enum.auto()


def gil_was_wanted(lateness: float, intervals: float = 0.9) -> bool:
    """Whether a thread that woke so late had to ask for the GIL, which comes after an interval."""
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    return has_gil and lateness - CLOCK_STEP >= intervals * sys.getswitchinterval()


class Readings:
    """Each reading covers the *window* since the one before."""

    def __init__(self) -> None:
        self.window_began = self._process_seconds = 0.0
        self._clocks: dict[int, float] = {}  # by thread or process, when each was last read
        self._used: dict[int, float] = {}  # those that have been read for this window
        self._waits: dict[int, float] = {}  # for a core, by thread, when each was last read

    def begin_window(self, now: float) -> None:
        self.window_began, self._process_seconds, self._used = now, process_time(), {}
        if len(self._clocks) > _MAX_CLOCKS:  # Most are of threads that have ended.
            self._clocks.clear()
            self._waits.clear()

    def used_by(self, number: int, *, is_process: bool = False) -> float:
        """A thread's CPU seconds in this window.

        One that was not read last time is charged for all that it has used since it last was. So
        it may pass for awake for one look longer, but never for asleep.
        """
        if (used := self._used.get(number)) is None:
            seconds = cpu_seconds(number, is_process=is_process)
            used = self._used[number] = abs(seconds - self._clocks.get(number, 0.0))
            self._clocks[number] = seconds
        return used

    def used_by_python_threads(self) -> dict[int, float]:
        ids = filter(None, (thread.native_id for thread in threading.enumerate()))
        return {each: self.used_by(each) for each in ids}

    def wait_for_gil(self, lateness: float) -> float:
        """The part of this thread's lateness for a look that was not spent waiting for a core."""
        return lateness - self._waited_by(threading.get_native_id())

    def _waited_by(self, thread_id: int) -> float:
        """For a core, since this was last asked. A wait counts once it has ended."""
        before, self._waits[thread_id] = (
            self._waits.get(thread_id, 0.0),
            seconds_preempted(thread_id),
        )
        return abs(self._waits[thread_id] - before)

    def look(
        self, busy: dict[Permit, PlacedThread], cpus: int, now: float, own_gil_wait: float
    ) -> Look:
        """All but `begun`, which the monitor fills in, since that takes no reading."""
        window = now - self.window_began
        load = (process_time() - self._process_seconds) / window
        is_gil_wanted = gil_was_wanted(own_gil_wait)
        asleep = {}
        for permit, thread in busy.items():
            began, former = permit.chunk_began(), permit.present_sleep()
            # A thread that has only just been woken has yet to get a core, or the GIL.
            if now - began < (_YOUNG_SECONDS if thread.has_begun() else _OUTSIDE_SECONDS):
                continue
            if HAS_THREAD_CLOCKS:
                state = self._state_of(thread, former, began, window, is_gil_wanted)
            else:  # Only a quiet process proves anything. A companion's time is not in its clock.
                is_quiet = load < min(_ASLEEP_LOAD * len(busy), _IDLE_LOAD)
                is_asleep = is_quiet and not thread.waits_for_companion()
                state = _State.ASLEEP if is_asleep else _State.AWAKE
            is_unseen = now - began > _UNSEEN_SECONDS and _may_sleep_unseen(thread)
            if state is not _State.AWAKE or is_unseen:
                since = former.since if former else max(began, self.window_began)
                # A sure sleeper earns another thread. If this one waits for an initializer or a
                # factory, that thread would only join it there, to load one more model.
                is_sure = state is _State.ASLEEP and not thread.is_setting_up
                asleep[permit] = Sleep(began, since, is_sure)
        has_idle_cores = load < _FULL_LOAD * cpus
        if has_idle_cores and asleep and (load > _POLLING_LOAD * cpus or running_on_host() > cpus):
            # The sleepers may be waiting for a library's own threads. If other processes take the
            # cores from those, our load is low, or even nothing, although no core is idle.
            has_idle_cores = _count_running({busy[permit].native_id for permit in asleep}) < cpus
        return Look((), asleep, has_idle_cores, load < _IDLE_LOAD, is_gil_wanted)

    def _state_of(
        self,
        thread: PlacedThread,
        former: Sleep | None,
        began: float,
        window: float,
        is_gil_wanted: bool,
    ) -> _State:
        if (thread_id := thread.native_id) is None:
            return _State.AWAKE
        used = self.used_by(thread_id)
        if not used and former is not None and former.is_sure:
            return _State.ASLEEP  # So each blocked call costs one clock reading, and no more.
        # A clock that moves in ticks misses the stirring of a thread that waits for the GIL.
        may_want_gil = is_gil_wanted and (used or CLOCK_STEP)
        if used > _POLLING_LOAD * window or may_want_gil:
            return _State.AWAKE
        if is_running(thread_id):
            # One that polls may be between two naps, and that must not restart the count towards a
            # deadlock. It soon needs the GIL, so if we keep that for a moment, it stops.
            if former is not None:
                sleep_with_gil(_SETTLING_SECONDS)
            if former is None or is_running(thread_id):
                return _State.AWAKE
        processes = {*thread.companion_ids(), *_descendants_of(thread_id)}
        theirs = sum(self.used_by(each, is_process=True) for each in processes)
        if theirs > _ASLEEP_LOAD * window or any(map(is_running, processes)):
            return _State.AWAKE
        # A child that sleeps now may compute next, and holds its memory meanwhile. But one that an
        # earlier call has left on this thread says nothing about this call.
        # Our clock is read after each age, so if we are held up between, the child seems newer.
        is_new = (lineage.age_of(each) < perf_counter() - began for each in processes)
        has_child = thread.waits_for_companion() or any(is_new)
        # A thread that was starved of a core may have got one just now, and be waiting for the GIL
        # that we hold. Like one that polls, it has been awake for a part of the window.
        has_stirred = used + self._waited_by(thread_id) > _ASLEEP_LOAD * window
        return _State.PROBABLY_ASLEEP if has_child or has_stirred else _State.ASLEEP


def _may_sleep_unseen(thread: PlacedThread) -> bool:
    return thread.has_waiting_threads() if HAS_THREAD_CLOCKS else not thread.waits_for_companion()


def _descendants_of(thread_id: int) -> list[int]:
    children = lineage.children_of(os.getpid(), thread_id) if has_children(thread_id) else []
    return [each for child in children for each in (child, *lineage.descendants_of(child))]


def _count_running(asleep: set[int | None]) -> int:
    others = set(lineage.threads_of(os.getpid())) - asleep - {threading.get_native_id()}
    return sum(map(is_running, others))

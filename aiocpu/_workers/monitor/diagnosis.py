"""Name the functions that hold the GIL against other threads, or that seem stuck.

It goes by the monitor's looks. If the monitor had to wait for the GIL, then some other thread
held it. Now that it has the GIL itself, a worker that is still running does not need it. So the
suspects are those that used the CPU meanwhile and have stopped. A victim that waits for the GIL has
stopped too, so the blame goes to the one that is least often seen to compute without it.
"""

from __future__ import annotations

import itertools
import os
import sys
import threading
import traceback
from collections import defaultdict
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ..._checks import full_name_of
from ..._clock import perf_counter
from ..._reporting import log
from ..._system import CLOCK_STEP, HAS_THREAD_CLOCKS, cpu_seconds, is_running, sleep_with_gil
from ..observing.observers import EndedChunk, Observer
from ..threads.placed import PlacedThread
from .readings import gil_was_wanted

STUCK_SECONDS = 5.0
_HOLDING_SECONDS = 0.05  # in all, before a function is named
_SETTLING_SECONDS = 0.0003  # for a thread that has just lost the GIL to fall asleep
_LEAST_WAIT = 0.1  # in switch intervals. A wait ends early if another thread had asked first.
_LEAST_USE = 0.1  # of the busiest suspect's CPU time since the last look, to be one too
_MAX_FUNCTIONS = 1024
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_OUR_FILES = (threading.__file__, _PACKAGE + os.sep)


@dataclass(eq=False, repr=False)
class _Record:
    """A function's CPU seconds, by what the look at their end found."""

    used: float = 0.0
    held: float = 0.0  # It had the GIL while another thread waited.
    free: float = 0.0  # It was computing without the GIL.

    @property
    def free_share(self) -> float:
        return self.free / self.used if self.used else 0.0


class Diagnosis(Observer):
    def __init__(self) -> None:
        self._longest: dict[str, tuple[float, str]] = {}  # each worker's chunk, since the last look
        self._progress: dict[str, tuple[object, float]] = {}  # by worker: where, and since when
        self._records: defaultdict[str, _Record] = defaultdict(_Record)  # by function
        self._named: set[tuple[str, str]] = set()

    # On workers

    def on_end(self, chunk: EndedChunk) -> None:
        seconds = chunk.ended - chunk.began
        if seconds > self._longest.get(chunk.worker, (0.0,))[0]:
            self._longest[chunk.worker] = seconds, full_name_of(chunk.slot.job.fn)

    # On the control thread

    def look(self, workers: list[PlacedThread], used: dict[int, float], lateness: float) -> None:
        """``used`` is each thread's new CPU time, and ``lateness`` our own wait for the GIL."""
        if HAS_THREAD_CLOCKS and not CLOCK_STEP:  # It compares fractions of a millisecond.
            self._look_for_holders(workers, used, lateness)
        self._look_for_stuck_calls(workers, perf_counter())

    def _look_for_holders(
        self, workers: list[PlacedThread], used: dict[int, float], lateness: float
    ) -> None:
        longest, self._longest = self._longest, {}
        functions: dict[int, tuple[PlacedThread, str]] = {}
        for worker in workers:
            found = [longest[worker.name]] if worker.name in longest else []
            if (slot := worker.current) is not None:
                found += [(perf_counter() - worker.permit.chunk_began(), full_name_of(slot.job.fn))]
            if any(("GIL", name) in self._named for _, name in found):
                return  # It explains any wait, and its neighbours would share the blame.
            if found and (thread_id := worker.pin.thread_id) in used:
                functions[thread_id] = worker, max(found)[1]
        if len(self._records) > _MAX_FUNCTIONS:
            self._records.clear()
        for thread_id, (_, name) in functions.items():
            self._records[name].used += used[thread_id]
        if not (functions and gil_was_wanted(lateness, _LEAST_WAIT)):
            return
        records = {i: self._records[name] for i, (_, name) in functions.items()}
        holder = _likeliest_holder(records, used)
        if holder is None or is_running(holder):  # It only waits for a core.
            return
        others = sum(seconds for i, seconds in used.items() if i not in functions)
        if others > used[holder] / 2:  # It may have been the loop.
            return
        name, record = functions[holder][1], records[holder]
        record.held += used[holder]
        if record.held > max(_HOLDING_SECONDS, record.used / 3):
            self._log_once(
                ("GIL", name),
                "%s holds the GIL, which delays the event loop and the other workers: one thread "
                "has just waited %.0f ms for it. Run it with isolate=True, or on free-threaded "
                "Python.",
                lateness * 1e3,
            )

    def _look_for_stuck_calls(self, workers: list[PlacedThread], now: float) -> None:
        before, self._progress = self._progress, {}
        for worker in workers:
            slot: Any = worker.current
            if slot is None:
                continue
            began = worker.permit.chunk_began()
            where = began, len(getattr(slot, "out", ())), getattr(slot, "pieces_run", 0)
            was, since = before.get(worker.name, (None, now))
            since = since if was == where else now
            self._progress[worker.name] = where, since
            if now - since < STUCK_SECONDS or worker.thread is None:
                continue
            key = "stuck", full_name_of(slot.job.fn)
            frame = (
                None if key in self._named else sys._current_frames().get(worker.thread.ident or 0)
            )
            if frame is not None:
                self._log_once(
                    key,
                    "%s seems stuck: one call has run for %.0f s on %s. It is at:\n%s",
                    *(now - since, worker.name, _stack_of_call(frame)),
                )

    def _log_once(self, key: tuple[str, str], message: str, *args: object) -> None:
        if key not in self._named and len(self._named) < _MAX_FUNCTIONS:
            self._named.add(key)
            log(message, key[1], *args)


def _likeliest_holder(records: dict[int, _Record], used: dict[int, float]) -> int | None:
    """Keep the GIL for a moment, and see which of these threads can do without it."""
    before = {i: cpu_seconds(i, is_process=False) for i in records}
    sleep_with_gil(_SETTLING_SECONDS)
    stopped = []
    for i, record in records.items():
        if cpu_seconds(i, is_process=False) - before[i] > _SETTLING_SECONDS / 2:
            record.free += used[i]
        else:
            stopped.append(i)
    least = _LEAST_USE * max((used[i] for i in stopped), default=0.0)
    suspects = [i for i in stopped if used[i] > least]
    return min(suspects, key=lambda i: (records[i].free_share, -used[i]), default=None)


def _stack_of_call(frame: FrameType) -> str:
    """Without the frames by which the worker came to call the function."""
    stack = traceback.extract_stack(frame)
    own = itertools.takewhile(lambda entry: entry.filename.startswith(_OUR_FILES), stack)
    return "".join(traceback.format_list(stack[len(list(own)) :] or stack)).rstrip()

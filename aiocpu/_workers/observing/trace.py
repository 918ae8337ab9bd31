"""Record a bar for each chunk, and write them in Chrome's trace format."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from ..._checks import name_of
from ..._clock import perf_counter
from ..._reporting import logger
from ..._sched import Job
from .observers import EndedChunk, Observer

MAX_BARS = 200_000


class Bar(NamedTuple):
    worker: str
    cpu: int
    cpus: tuple[int, ...]
    began: float
    ended: float
    function: str
    job: int
    mode: str
    priority: str
    items: int


class Recorder(Observer):
    """Keeps the newest MAX_BARS bars."""

    def __init__(self) -> None:
        self.origin = perf_counter()
        self._lock = threading.Lock()  # among the workers
        self._bars: deque[Bar] = deque(maxlen=MAX_BARS)
        self._seen = 0
        self._job_numbers: weakref.WeakKeyDictionary[Job, int] = weakref.WeakKeyDictionary()
        self._next_number = itertools.count(1)

    def on_end(self, chunk: EndedChunk) -> None:
        job, route = chunk.slot.job, chunk.slot.route
        function = name_of(job.fn)
        with self._lock:
            number = self._job_numbers.get(job)
            if number is None:
                number = self._job_numbers[job] = next(self._next_number)
            self._seen += 1
            self._bars.append(
                Bar(
                    worker=chunk.worker,
                    cpu=chunk.cpu,
                    cpus=chunk.cpus,
                    began=max(chunk.began, self.origin),
                    ended=chunk.ended,
                    function=function,
                    job=number,
                    mode=route.plan.requested.value,
                    priority=route.request.priority,
                    items=chunk.items,
                )
            )

    def write(self, file: IO[str], workers: list[str]) -> None:
        bars = list(self._bars.copy())
        dropped = max(0, self._seen - MAX_BARS)
        if dropped:
            logger.warning("the trace keeps its last %d chunks and drops %d", MAX_BARS, dropped)
        names = dict.fromkeys([*workers, *(bar.worker for bar in bars)])
        rows = {name: row for row, name in enumerate(names, 1)}
        file.write(
            f'{{"displayTimeUnit":"ms","otherData":{{"dropped":{dropped}}},"traceEvents":[\n'
        )
        for position, event in enumerate(self._events(rows, bars)):
            file.write((",\n" if position else "") + json.dumps(event))
        file.write("\n]}\n")

    def _events(self, rows: dict[str, int], bars: list[Bar]) -> Iterator[dict[str, Any]]:
        pid = os.getpid()
        yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": "aiocpu"}}
        for name, row in rows.items():
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": row, "args": {"name": name}}
        for bar in bars:
            args = {key: getattr(bar, key) for key in ("job", "mode", "priority", "cpu", "items")}
            if len(bar.cpus) > 1:
                args |= {"native_threads": len(bar.cpus), "cpus": bar.cpus}
            yield {
                "ph": "X",
                "name": bar.function,
                "cat": bar.mode,
                "pid": pid,
                "tid": rows[bar.worker],
                "ts": round((bar.began - self.origin) * 1e6, 3),
                "dur": round((bar.ended - bar.began) * 1e6, 3),
                "args": args,
            }


@contextlib.contextmanager
def tracing(
    observers: list[Observer], workers: Callable[[], list[str]], path: str | os.PathLike[str]
) -> Iterator[None]:
    # Opened first, so that a bad path is found before the work rather than after it.
    with open(path, "w", encoding="utf-8") as file:
        observers.append(recorder := Recorder())
        try:
            yield
        finally:
            observers.remove(recorder)
            recorder.write(file, workers())

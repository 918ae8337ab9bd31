"""Turn a caller's wait for a copy that it holds itself into an error.

A stream keeps its copy while it waits for its reader. If that reader waits for another call, and no
other copy is left, neither would ever go on.
"""

from __future__ import annotations

import asyncio
import weakref
from contextvars import ContextVar
from typing import Any

from ..._sched import Scheduler, StreamJob
from .._channel.producer import Producer

UNREAD_SECONDS = 5.0

# The streams in whose blocks a task is, or was started.
_inside: ContextVar[tuple[weakref.ref[Producer], ...]] = ContextVar("aiocpu.streams", default=())


class Holders:
    def __init__(self, name: str, copies: int) -> None:
        self._name, self._copies = name, copies
        self.tasks: dict[Producer, object] = {}  # that have entered the open streams

    def add(self, stream: Producer) -> None:
        self.tasks[stream] = asyncio.current_task()
        outer = (each for each in _inside.get() if (other := each()) and not _is_read_out(other))
        _inside.set((*outer, weakref.ref(stream)))

    def check(self, job: StreamJob, scheduler: Scheduler, *, is_on_a_copy: bool) -> None:
        """Before the job is submitted."""
        tasks, streams = self.tasks.copy(), (each() for each in _inside.get())
        held: list[Any] = [s for s in streams if s in tasks and s and not _is_read_out(s)]
        if len(held) + is_on_a_copy < self._copies:
            return
        if all(tasks[stream] is asyncio.current_task() for stream in held):
            raise self._error()
        # The reader has started this task, as `gather` does, but need not be waiting for it.
        self._watch(job, held, scheduler, None)

    def _watch(
        self, job: StreamJob, held: list[Producer], scheduler: Scheduler, before: object
    ) -> None:
        if job.has_started or job.finished:
            return
        progress = [(stream.busy_seconds, stream.foreign_items) for stream in held]
        if progress == before and not any(stream.has_room() for stream in held):
            scheduler.cancel(job, self._error())
        else:
            loop = asyncio.get_running_loop()
            loop.call_later(UNREAD_SECONDS, self._watch, job, held, scheduler, progress)

    def _error(self) -> RuntimeError:
        return RuntimeError(
            f"this caller holds every copy of the actor {self._name}, so a further call could wait "
            "for ever. Leave its stream, or return from its call, first; or pass more copies."
        )


def _is_read_out(stream: Producer) -> bool:
    return not (stream.is_open or stream.ready)

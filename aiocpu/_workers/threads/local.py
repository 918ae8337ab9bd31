"""What a chunk that runs in this process has around it: a grant, errors and cancellation."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Sized
from typing import Protocol

from ..._clock import perf_counter
from ..._reporting import awaitable_error, log, log_unheard
from ..._sched import Job, Permit, Scheduler, Slot
from ..control import Control
from ..cores.grants import Grant
from ..cores.pinning import Pin, PinTrouble
from ..functions.current import Worker, WorkerBase
from ..functions.hooks import CancelHooks
from ..functions.setting_up import SetUpLock, present_set_up_lock
from ..observing.observers import EndedChunk, Observer


class Shared:
    """What the threads of one pool have in common."""

    is_abandoned: bool = False  # whether closing has been cancelled, so that companions are killed
    max_companion_items: int | None = None
    _has_lacked_threads: bool = False

    def __init__(
        self,
        scheduler: Scheduler,
        control: Control,
        initializer: Callable[[], object] | None,
        ask_for_sweeps: Callable[[], None],
    ) -> None:
        self.scheduler, self.control = scheduler, control
        self.initializer, self.ask_for_sweeps = initializer, ask_for_sweeps
        self.observers: list[Observer] = []
        self.set_up_lock: SetUpLock = present_set_up_lock()  # A factory may start a runtime.
        self.trouble = PinTrouble()

    def note_lack_of_threads(self, error: Exception) -> None:
        if not self._has_lacked_threads:
            log("could not start a relief thread, so work waits for the others: %r", error)
        self._has_lacked_threads = True


class Companion(Protocol):
    is_closed: bool

    @property
    def residents(self) -> Sized:
        """The stages whose state it holds."""

    @property
    def pid(self) -> int: ...

    def close_when_free(self) -> None: ...

    def disown(self) -> None: ...


class LocalWorker(WorkerBase):
    """One of a pool's threads, or a job nested in its chunk. Only that thread writes its fields."""

    grant: Grant
    companion: Companion | None  # its own; during a chunk, the one that runs that
    launched: list[Companion]  # by its thread, which closes them
    is_ready: bool

    def __init__(self, shared: Shared, permit: Permit, pin: Pin, name: str) -> None:
        super().__init__()
        self.shared = shared
        self.permit = permit
        self.pin = pin
        self.name = name
        self.current: Slot | None = None
        self.has_afterwork = False  # hooks, a grant to end, or callbacks; `alert` sets it too
        self.hooks: CancelHooks | None = None
        self.cancel_nested: Callable[[], None] | None = None  # while its chunk waits for a job
        self.last_chain_ended = self.stands_by_from = 0.0  # of compiled chains
        self._told_to_stop: Callable[[], Job | None] = lambda: None  # the last job that was
        self.was_asked_for = False  # whether its function has called `current_worker`

    def is_in_call(self) -> bool:
        return self.current is not None

    def announce_end(self, began: float, items: int) -> None:
        slot, grant = self.permit.slot, self.grant
        if items or not slot.job.finished:
            began = began or self.permit.chunk_began()
            chunk = EndedChunk(
                self.name, grant.cpu.id, grant.cpus, slot, began, perf_counter(), items
            )
            for observer in self.shared.observers.copy():
                observer.on_end(chunk)

    def fail(self, job: Job, error: BaseException) -> None:
        """The job's function raised. An error that no caller will see is logged."""
        self.drop_hooks()
        error = awaitable_error(error, job.fn)
        if not self.shared.scheduler.cancel(job, error):
            # An error is the expected way out of a call that was told to stop, and the siblings of
            # a failed item usually fail for the same reason.
            is_expected = job.error is not None or self._told_to_stop() is job
            is_expected |= getattr(getattr(job, "runner", None), "drops_late_errors", False)
            log_unheard(job.fn, error, logging.DEBUG if is_expected else logging.WARNING)

    def drop_hooks(self) -> None:
        if self.hooks is not None:
            self.hooks.clear()
            if self.hooks.has_fired and self.hooks.are_the_functions:
                self._told_to_stop = weakref.ref(self.hooks.job)
            self.hooks = None

    def watch_for_cancel(self, job: Job, callback: Callable[[], object]) -> None:
        """`on_cancel` for a runner, until it calls `drop_hooks`."""
        self.hooks = CancelHooks(job, are_the_functions=False)
        self.hooks.add(callback)
        if job.is_cancelled():
            self.hooks.fire()

    def on_job_cancelled(self, job: Job) -> None:
        """From any thread."""
        # The worker may go on to another call meanwhile, which may nest a job of its own. If we
        # read the nested job first, and then find that `job` is still running, the nested one is
        # its.
        cancel_nested, slot = self.cancel_nested, self.current
        if (hooks := self.hooks) is not None and hooks.job is job:
            hooks.fire()
        if cancel_nested is not None and slot is not None and slot.job is job:
            cancel_nested()

    # For the function that is running

    def describe(self) -> Worker | None:
        slot, grant = self.current, self.grant
        if slot is None:
            return None
        self.was_asked_for = True
        return Worker._at(
            self, slot.job, slot.index, slot.count, grant.cpu, grant.cpus, self.pin.holds
        )

    def lift_pin(self, *, fully: bool = False) -> contextlib.AbstractContextManager[None]:
        if self.current is None:  # The initializer is not pinned yet.
            return contextlib.nullcontext()
        return self.grant.lifted(fully=fully)

    def lifts_imports(self) -> bool:
        grant = self.grant
        is_wanted = grant.is_managing and grant.follows_imports
        return self.current is not None and is_wanted and not grant.is_fully_lifted

    def before_fork(self) -> None:
        self.grant.before_fork()

    def after_fork_in_child(self) -> None:
        self.grant.after_fork_in_child()

    def is_cancelled(self, job: Job | None) -> bool:
        cancelled = job is not None and job.is_cancelled()
        if job is not None and cancelled:
            self._told_to_stop = weakref.ref(job)
        return cancelled

    def on_cancel(self, job: Job | None, callback: Callable[[], object]) -> None:
        slot = self.current
        if slot is None or slot.job is not job:
            raise RuntimeError(
                "on_cancel() was called on the Worker of a call that has ended. "
                "Call current_worker() again in each call."
            )
        slot.runner.separate_calls(slot)
        self.has_afterwork = True
        hooks = self.hooks = self.hooks or CancelHooks(job)
        hooks.add(callback)
        # A canceller stops the job, and then looks for hooks. If that came before ours was added,
        # the job is seen to be stopped here.
        if job.is_cancelled():
            hooks.fire()

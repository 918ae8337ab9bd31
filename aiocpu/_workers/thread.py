"""One worker thread: it holds a permit, runs the slots that the permit is given, and else sleeps.

It looks at its permit before every sleep, and its bell remembers every ring. So a ring may come
early, late or twice, even before the thread exists.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import queue
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from sys import modules
from time import perf_counter
from typing import Protocol

from .._placement.layout import Place
from .._reporting import awaitable_error, log, log_unheard
from .._sched import Job, Permit, Route, Scheduler, Slot
from .._system import cpu_seconds
from .control import Control, start_thread
from .grants import Grant
from .hooks import CancelHooks
from .pinning import Pin
from .strays import SWEEPER
from .trace import Recorder
from .worker import Host, Worker, this_thread

_DELEGATE_SECONDS = 1.0


@dataclass
class Shared:
    """What the threads of one pool have in common."""

    scheduler: Scheduler
    control: Control
    initializer: Callable[[], object] | None
    ask_for_sweeps: Callable[[], None]
    recorders: list[Recorder] = field(default_factory=list)


class Companion(Protocol):
    @property
    def pid(self) -> int: ...

    def close(self) -> None: ...

    def disown(self) -> None: ...


class WorkerThread(Host):
    def __init__(self, shared: Shared, permit: Permit, pin: Pin) -> None:
        super().__init__()
        self.shared = shared
        self.permit = permit
        self.pin = pin
        self.is_low = permit.lane.name == "low"
        self.name = f"aiocpu-{permit.cpu}-low" if self.is_low else f"aiocpu-{permit.cpu}"
        self.thread: threading.Thread | None = None
        self.started = threading.Event()  # A main thread then `is_ready`, or has a `start_error`.
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._module_count = -1
        self.prepared_for: Route | None = None  # Anyone may clear it, to have the next chunk check.
        # Written by the worker's own thread.
        self.is_ready = False
        self.start_error: BaseException | None = None
        self.current: Slot | None = None
        self._told_to_stop: Callable[[], Job | None] = lambda: None  # the last job that was
        self.has_afterwork = False  # hooks, a grant to end, or callbacks; `alert` sets it too
        self.hooks: CancelHooks | None = None
        self.companion: Companion | None = None
        self.last_chain_ended = self.stands_by_from = 0.0  # of compiled chains
        delegate = self._delegate if self.is_low else None
        self.grant = Grant(self, shared.scheduler, shared.ask_for_sweeps, delegate)
        permit.wake = functools.partial(shared.control.post, self._spawn_or_ring)
        permit.on_cancel = self._fire_hooks
        permit.cpu_seconds = self._cpu_seconds

    # Starting

    def spawn(self) -> None:
        """On the control thread, whose wide mask and normal priority the new thread inherits."""
        self.thread = start_thread(self._main, self.name)
        self.permit.wake = functools.partial(self._bell.put, None)

    def _spawn_or_ring(self) -> None:
        """A low thread starts on first use."""
        while self.thread is None and self.permit.slot is not None:
            try:
                self.spawn()
            except RuntimeError as error:
                self.fail(self.permit.slot.job, error)
                self.shared.scheduler.finish_chunk(self.permit, 0)
        self._bell.put(None)

    def dismiss(self) -> None:
        """End a thread whose permit was never installed."""
        self.permit.retired = True
        self._bell.put(None)

    def _main(self) -> None:
        this_thread.host = self
        try:
            if not self.is_low:
                self._initialize()
        except BaseException as error:
            self.start_error = awaitable_error(error, self.shared.initializer)
            return
        finally:
            self.started.set()
        SWEEPER.owners.add(self)
        try:
            self._serve()
        finally:
            self.grant.leave()
            with self.pin.lock:
                self.pin.thread_id = None
            self.workspace.clear()
            if self.companion is not None:
                self.companion.close()
            SWEEPER.owners.discard(self)

    def _initialize(self) -> None:
        if self.shared.initializer is not None:
            self.shared.initializer()
        self.pin.thread_id = threading.get_native_id()
        self.pin.move(self.pin.home)
        self.grant.take_up()
        self.is_ready = True

    # Serving

    def _serve(self) -> None:
        permit, recorders, sleep = self.permit, self.shared.recorders, self._bell.get
        scheduler = self.shared.scheduler
        while True:
            slot = permit.slot
            if slot is None:
                if self.prepared_for is None:
                    self._rest()
                if not permit.retired:
                    sleep()
                elif permit.slot is None:  # Look again: once it is retired, no slot can follow.
                    return
                continue
            began = perf_counter() if recorders else 0.0
            try:
                self.current = slot  # Set, then look; `alert` does the reverse.
                if slot.route is not self.prepared_for or len(modules) != self._module_count:
                    self._prepare(slot)
                items = slot.runner.run(slot, self)
            except BaseException as error:
                self.fail(slot.job, error)
                items, self.has_afterwork = int(self.current is not None), True
            self.current = None
            if self.has_afterwork or recorders:
                self._do_afterwork(began, items)
            del slot
            scheduler.finish_chunk(permit, items)

    def _prepare(self, slot: Slot) -> None:
        if not self.is_ready:  # A low thread. If this fails its job, the next one tries again.
            self.current = None
            self._initialize()
            self.current = slot
        route = self.prepared_for = slot.route  # First, so that whoever clears it is heard.
        self._module_count = len(modules)
        try:
            is_for_one_chunk = self.grant.begin(route)
        except BaseException:
            self.prepared_for = None
            raise
        if is_for_one_chunk:
            self.alert()
        elif self.grant.is_watched:
            self.has_afterwork = True

    def _delegate(self, chore: Callable[[], None]) -> None:
        """The control thread may be waiting for an initializer that needs something of ours."""
        with contextlib.suppress(TimeoutError):
            self.shared.control.call(chore).result(_DELEGATE_SECONDS)

    def _rest(self) -> None:
        self.grant.settle_if_due()
        if self.pin.place is None:
            self.pin.move(self.pin.home)

    def _do_afterwork(self, began: float, items: int) -> None:
        grant = self.grant
        self.has_afterwork = grant.is_watched
        if self.hooks is not None:
            self.drop_hooks()
        if self.shared.recorders and (items or not self.permit.slot.job.finished):
            for recorder in self.shared.recorders.copy():
                recorder.add(self.name, self.permit, grant.cpus, began, perf_counter(), items)
        try:
            if not grant.end():
                self.prepared_for = None
        except BaseException as error:
            log("could not restore the native libraries after a call", error=error)
        job = self.permit.slot.job
        if job.sink.runs_callbacks:
            job.sink.deliver(job.receipt)

    def fail(self, job: Job, error: BaseException) -> None:
        """The job's function raised. An error that no caller will see is logged."""
        self.drop_hooks()
        error = awaitable_error(error, job.fn)
        if not self.shared.scheduler.cancel(job, error):
            # An error is the expected way out of a call that was told to stop, and the siblings of
            # a failed item usually fail for the same reason.
            is_expected = job.error is not None or self._told_to_stop() is job
            log_unheard(job.fn, error, logging.DEBUG if is_expected else logging.WARNING)

    # From any thread

    def alert(self) -> bool:
        """Prepare before the next chunk, and do afterwork after this one. Is one running?"""
        self.prepared_for = None
        self.has_afterwork = True
        return self.current is not None

    def ask_to_settle(self) -> None:
        self.prepared_for = None
        self._bell.put(None)

    def own_ids(self) -> list[int]:
        companion = self.companion
        ids = (self.pin.thread_id, companion and companion.pid, *self.grant.team.members.copy())
        return [each for each in ids if isinstance(each, int)]

    def _cpu_seconds(self) -> float:
        thread_id, companion = self.pin.thread_id, self.companion
        own = cpu_seconds(thread_id, is_process=False) if thread_id else 0.0
        return own + (cpu_seconds(companion.pid, is_process=True) if companion else 0.0)

    def rehome(self, home: Place, unpinned: frozenset[int]) -> None:
        """On the control thread. A busy worker moves itself, when its chunk ends."""
        pin = self.pin
        with pin.lock:
            # Invalidate, then look: a worker that gets work after the look then waits in `move`.
            pin.home, pin.unpinned, pin.place = home, unpinned, None
            self.prepared_for = None
            if self.permit.slot is None:
                pin.move(home)

    # For the function that is running

    def worker(self) -> Worker | None:
        slot = self.current
        if slot is None:
            return None
        cpu, cpus = slot.route.places[self.permit].cpu, self.grant.cpus
        return Worker._at(self, slot.job, slot.index, slot.count, cpu, cpus, self.pin.holds)

    def lift_pin(self, *, fully: bool = False) -> contextlib.AbstractContextManager[None]:
        if self.current is None:  # The initializer is not pinned yet.
            return contextlib.nullcontext()
        return self.grant.lifted(fully=fully)

    def lifts_imports(self) -> bool:
        grant = self.grant
        return self.current is not None and grant.is_managing and not grant.is_fully_lifted

    def after_import(self) -> None:
        if len(modules) != self._module_count:
            self._module_count = len(modules)
            self.alert()
            self.grant.team.refit()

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
        if job.is_cancelled():  # Add, then look; a canceller stops the job, then looks for hooks.
            hooks.fire()

    def _fire_hooks(self, job: Job) -> None:
        if (hooks := self.hooks) is not None and hooks.job is job:
            hooks.fire()

    def drop_hooks(self) -> None:
        if self.hooks is not None:
            self.hooks.clear()
            if self.hooks.has_fired:
                self._told_to_stop = weakref.ref(self.hooks.job)
            self.hooks = None

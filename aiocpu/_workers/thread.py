"""One worker thread: it holds a permit, runs the slots that the permit is given, and else sleeps.

It looks at its permit before every sleep, and its bell remembers every ring. So a ring may come
early, late or twice, even before the thread exists.
"""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable
from sys import modules
from time import perf_counter

from .._placement.layout import Place
from .._reporting import awaitable_error, log
from .._sched import Permit, Request, Route, Slot
from .._system import cpu_seconds, is_running
from .control import start_thread
from .grants import Grant
from .local import LocalHost, Shared
from .pinning import Pin
from .strays import SWEEPER
from .worker import this_thread

_DELEGATE_SECONDS = 1.0
_VERDICT_SECONDS = 0.001  # Asking the OS about a thread takes as long as a small call.


class WorkerThread(LocalHost):
    def __init__(self, shared: Shared, permit: Permit, pin: Pin) -> None:
        self.is_low = self._starts_on_first_use = permit.lane.name == "low"
        super().__init__(shared, permit, pin, f"aiocpu-{permit.cpu}{'-low' if self.is_low else ''}")
        self.thread: threading.Thread | None = None
        self.started = threading.Event()  # A main thread then `is_ready`, or has a `start_error`.
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._sleep: Callable[[], None] = self._bell.get
        self._finish_chunk: Callable[[Permit, int], None] = shared.scheduler.finish_chunk
        self._module_count = -1
        self._last_route: Route | None = None
        self._verdict = 0.0, False  # of `_is_blocked`, after its time
        # A route, or an "auto" one's request. Anyone may clear it, to have the next chunk check.
        self.prepared_for: Route | Request | None = None
        # Written by the worker's own thread.
        self.is_ready = False
        self.start_error: BaseException | None = None
        self.companion = None
        delegate = self._delegate if self.is_low else None
        self.grant = Grant(self, shared.scheduler, shared.ask_for_sweeps, delegate)
        permit.wake = functools.partial(shared.control.post, self.spawn_or_ring)
        permit.cpu_seconds, permit.is_blocked = self._cpu_seconds, self._is_blocked

    # Starting

    def spawn(self) -> None:
        """On the control thread, whose wide mask and normal priority the new thread inherits."""
        self.thread = start_thread(self._main, self.name, self.runs_a_default_call)
        self.permit.wake = functools.partial(self._bell.put, None)

    def spawn_or_ring(self) -> None:
        """On the control thread, for one that starts on first use."""
        while self.thread is None and self.permit.slot is not None:
            try:
                self.spawn()
            except RuntimeError as error:
                self.fail(self.permit.slot.job, error)
                self._finish_chunk(self.permit, 0)
        self._bell.put(None)

    def dismiss(self) -> None:
        """End a thread whose permit was never installed."""
        self.permit.retired = True
        self._bell.put(None)

    def _main(self) -> None:
        this_thread.host = self
        try:
            if not self._starts_on_first_use:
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
        permit, grant, observers = self.permit, self.grant, self.shared.observers
        sleep, finish_chunk = self._sleep, self._finish_chunk
        while True:
            slot = permit.slot
            if slot is None:
                if self.prepared_for is None or grant.keeps_claim:
                    self._rest()
                if not permit.retired:
                    sleep()
                elif permit.slot is None:  # Look again: once it is retired, no slot can follow.
                    return
                continue
            began = self.announce_begin() if observers else 0.0
            try:
                self.current = slot  # Set, then look; `alert` does the reverse.
                if slot.route is not self.prepared_for or len(modules) != self._module_count:
                    self._prepare(slot)
                items = slot.runner.run(slot, self)
            except BaseException as error:
                self.fail(slot.job, error)
                items, self.has_afterwork = int(self.current is not None), True
            self.current = None
            if self.has_afterwork or observers:
                self._do_afterwork(began, items)
            del slot
            finish_chunk(permit, items)

    def _prepare(self, slot: Slot) -> None:
        route = slot.route
        is_again = route.request is self.prepared_for and route is self._last_route
        if is_again and len(modules) == self._module_count:
            self.has_afterwork = True
            self.grant.begin_again(route)
            return
        if not self.is_ready:  # If this fails its job, the next one tries again.
            self.current = None
            self._initialize()
            self.current = slot
        # First, so that whoever clears it is heard.
        self.prepared_for = route.request if route.is_auto else route
        self._last_route, self._module_count = route, len(modules)
        try:
            is_for_one_chunk = self.grant.begin(route)
        except BaseException:
            self.prepared_for = None
            raise
        if is_for_one_chunk and not route.is_auto:
            self.alert()
        elif is_for_one_chunk or self.grant.is_watched:
            self.has_afterwork = True

    def _delegate(self, chore: Callable[[], None]) -> None:
        """The control thread may be waiting for an initializer that needs something of ours."""
        (promise := self.shared.control.call(chore)).wait(_DELEGATE_SECONDS)
        if promise.done():
            promise.result()

    def _rest(self) -> None:
        self.grant.end_claim()
        if self.prepared_for is None:
            self.grant.settle_if_due()
        if self.pin.place is None:
            self.pin.move(self.pin.home)

    def _do_afterwork(self, began: float, items: int) -> None:
        grant = self.grant
        self.has_afterwork = grant.is_watched
        if self.hooks is not None:
            self.drop_hooks()
        if self.shared.observers:
            self.announce_end(began, items)
        try:
            if not grant.end():
                self.prepared_for = None
        except BaseException as error:
            log("could not restore the native libraries after a call", error=error)
        job = self.permit.slot.job
        if job.sink.runs_callbacks:
            job.sink.deliver(job.receipt)

    def after_import(self) -> None:
        if len(modules) != self._module_count:
            self._module_count = len(modules)
            self.alert()
            self.grant.team.refit()

    # From any thread

    def runs_a_default_call(self) -> bool:
        return self.shared.is_default and self.current is not None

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

    def is_running(self) -> bool:
        """Whether it, or its companion, is on a core or waits for one."""
        thread_id, companion = self.pin.thread_id, self.companion
        return (
            not thread_id or is_running(thread_id) or bool(companion and is_running(companion.pid))
        )

    def _is_blocked(self) -> bool:
        """One that waits for the GIL may pass for blocked. Its cores are then shared too soon."""
        looked_at, is_blocked = self._verdict
        if (now := perf_counter()) - looked_at > _VERDICT_SECONDS:
            is_blocked = not self.is_running()
            self._verdict = now, is_blocked
        if is_blocked:
            self.give_up_extra_cores()
        return is_blocked

    def give_up_extra_cores(self) -> None:
        """Its chunk is blocked. If that is "auto", it keeps no other call narrow from now on."""
        if (slot := self.current) is not None and slot.route.is_auto:
            self.grant.give_up()

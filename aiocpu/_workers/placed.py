"""A thread that runs chunks: it is put on each one's cores before, and tidied after."""

from __future__ import annotations

import threading
from collections.abc import Callable
from sys import modules

from .._reporting import log
from .._sched import Permit, Request, Route, Slot
from .._system import cpu_seconds, is_running
from .grants import Grant
from .local import Companion, LocalHost, Shared
from .pinning import Pin
from .strays import SWEEPER

_DELEGATE_SECONDS = 1.0


class PlacedThread(LocalHost):
    def __init__(self, shared: Shared, permit: Permit, pin: Pin, name: str) -> None:
        self.is_low = permit.lane.name == "low"
        super().__init__(shared, permit, pin, f"{name}{'-low' if self.is_low else ''}")
        self.thread: threading.Thread | None = None
        self._module_count = -1
        self._last_route: Route | None = None
        # A route, or an "auto" one's request. Anyone may clear it, to have the next chunk check.
        self.prepared_for: Route | Request | None = None
        # Written by its own thread.
        self.is_ready = False
        self._native_id: int | None = None  # The pin has it only after the initializer.
        self.companion, self.launched = None, []
        delegate = self._delegate if self.is_low else None
        self.grant = Grant(self, shared.scheduler, shared.ask_for_sweeps, delegate)

    # On its own thread

    def _initialize(self) -> None:
        self._native_id = threading.get_native_id()
        if self.shared.initializer is not None:
            self.shared.set_up_turns.run(self.shared.initializer, self.shared.scheduler)
        self.pin.thread_id = self._native_id
        self.pin.move(self.pin.home)
        self.grant.take_up()
        self.is_ready = True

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

    def _end_grant(self, began: float, items: int) -> None:
        grant = self.grant
        self.has_afterwork = grant.is_watched
        if self.shared.observers:
            self.announce_end(began, items)
        try:
            if not grant.end():
                self.prepared_for = None
        except BaseException as error:
            log("could not restore the native libraries after a call", error=error)

    def _rest(self) -> None:
        self.grant.end_claim()
        if self.prepared_for is None:
            self.grant.settle_if_due()

    def _leave(self) -> None:
        self.grant.leave()
        with self.pin.lock:
            self.pin.thread_id = self._native_id = None
        self.workspace.clear()
        for companion in self.launched:
            companion.close_when_free()
        SWEEPER.owners.discard(self)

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
        self._ring()

    def _ring(self) -> None:
        raise NotImplementedError

    def own_ids(self) -> list[int]:
        companions = [each.pid for each in self.launched.copy() if not each.is_closed]
        ids = (self.pin.thread_id, *companions, *self.grant.team.members.copy())
        return [each for each in ids if isinstance(each, int)]

    def _live_companion(self) -> Companion | None:
        companion = self.companion
        return None if companion is None or companion.is_closed else companion

    def cpu_seconds(self) -> float:
        thread_id, companion = self._native_id, self._live_companion()
        own = cpu_seconds(thread_id, is_process=False) if thread_id else 0.0
        return own + (cpu_seconds(companion.pid, is_process=True) if companion else 0.0)

    def is_running(self) -> bool:
        """Whether it, or its companion, is on a core or waits for one."""
        thread_id, companion = self._native_id, self._live_companion()
        return (
            not thread_id or is_running(thread_id) or bool(companion and is_running(companion.pid))
        )

    def waits_for_companion(self) -> bool:
        return (slot := self.current) is not None and getattr(slot.runner, "is_isolated", False)

    def give_up_extra_cores(self) -> None:
        """Its chunk is blocked. If that is "auto", it keeps no other call narrow from now on."""
        if (slot := self.current) is not None and slot.route.is_auto:
            self.grant.give_up()

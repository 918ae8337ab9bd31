"""A thread that runs chunks: it is put on each one's cores before, and tidied after."""

from __future__ import annotations

import threading
from collections.abc import Callable
from sys import modules

from ..._native.pools import POOLS
from ..._reporting import log
from ..._sched import Job, Permit, Request, Route, Slot
from ..._system.locking import let_go_of
from ..cores.grants import Grant
from ..cores.pinning import Pin
from ..cores.strays import SWEEPER
from .local import LocalWorker, Shared

_DELEGATE_SECONDS = 1.0


class PlacedThread(LocalWorker):
    def __init__(self, shared: Shared, permit: Permit, pin: Pin, name: str) -> None:
        self.is_low = permit.lane.name == "low"
        super().__init__(shared, permit, pin, f"{name}{'-low' if self.is_low else ''}")
        self.thread: threading.Thread | None = None
        self._module_count = -1
        self._last_route: Route | None = None
        # A route, or its request. Anyone may clear it, to have the next chunk check.
        self.prepared_for: Route | Request | None = None
        # Written by its own thread.
        self.is_ready = False
        self.native_id: int | None = None  # The pin has it only after the initializer.
        self.set_up_lock = shared.set_up_lock  # which its initializer waits for
        self.companion, self.launched = None, []
        delegate = self._delegate if self.is_low else None
        self.grant = Grant(self, shared.scheduler, shared.ask_for_sweeps, delegate)

    # On its own thread

    def _serve_and_leave(self) -> None:
        SWEEPER.owners.add(self)
        try:
            while not self._has_served_to_the_end():
                pass
        finally:
            self._leave()

    def _has_served_to_the_end(self) -> bool:
        """False if an exception has hit our own code, and the thread has recovered from it."""
        raise NotImplementedError

    def _initialize(self) -> None:
        self.native_id = threading.get_native_id()
        if self.shared.initializer is not None:
            self.set_up_lock.run(self.shared.initializer, self.shared.scheduler)
        self.pin.thread_id = self.native_id
        self.pin.move(self.pin.home)
        self.grant.take_up()
        self.is_ready = True

    def _prepare(self, slot: Slot) -> None:
        """Put this thread, and its libraries, on the chunk's cores.

        That takes system calls. So the caller skips this if the chunk's route is `prepared_for`,
        no module has been imported and the permit has not moved. But a loan of cores, or a demand
        on the shared pools, lasts for one chunk. For those, `prepared_for` holds the route's
        `request`, which is not the route, and yet shows that nothing else has changed.
        """
        route = slot.route
        if self.permit.has_moved and not slot.job.has_own_thread:  # The news is for its own thread.
            self.permit.has_moved, self.prepared_for = False, None
        is_again = route.request is self.prepared_for and route is self._last_route
        if is_again and len(modules) == self._module_count:
            # In a burst of calls, each has one core like the last, whose demand still stands.
            grant = self.grant
            if grant.is_watched or route.lane.naps or not (grant.keeps_demand and route.line):
                self.has_afterwork = True
                grant.begin_again(route)
            return
        if not self.is_ready:  # If this fails its job, the next one tries again.
            self.current = None  # The initializer is no part of the chunk, and has no Worker.
            self._initialize()
            self.current = slot
        # Another thread may clear this while we prepare, to have us do it again. If we set it last,
        # that would be overwritten.
        is_brief = route.is_auto or route.width > 1 or (route.sizes_libraries and bool(POOLS.sized))
        self.prepared_for = route.request if is_brief else route
        self._last_route, self._module_count = route, len(modules)
        self.is_setting_up = True  # It may wait for another thread's search for libraries.
        try:
            is_for_one_chunk = self.grant.begin(route)
        except BaseException:
            self.prepared_for = None
            raise
        finally:
            self.is_setting_up = False
        if is_for_one_chunk and not is_brief:
            self.alert()
        elif is_for_one_chunk or self.grant.is_watched:
            self.has_afterwork = True

    def _delegate(self, chore: Callable[[], None]) -> None:
        """Have a thread of normal priority call it. If that is held up, we go on without."""
        (promise := self.shared.control.call(chore, may_overlap=True)).wait(_DELEGATE_SECONDS)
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
            self._unlock()
            log("could not restore the native libraries after a call", error=error)

    def _rest(self) -> None:
        self.grant.end_demand()
        if self.prepared_for is None:
            self.grant.settle_if_due()

    def _drop_chunk(self) -> None:
        """An exception has hit this thread in our own code, perhaps in the middle of anything."""
        self._unlock()
        self.current = self.hooks = None
        self.alert()
        self.grant.give_up()

    def _unlock(self) -> None:
        POOLS.unlock()
        let_go_of(self.pin.lock)

    def fail(self, job: Job, error: BaseException) -> None:
        self._unlock()  # The error may have come while this thread was being placed.
        super().fail(job, error)

    def _leave(self) -> None:
        self.grant.leave()
        with self.pin.lock:
            self.pin.thread_id = self.native_id = None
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

    def alert(self) -> None:
        """Have it prepare anew before its next chunk, and tidy up after this one."""
        self.prepared_for = None
        self.has_afterwork = True

    def ask_to_settle(self) -> None:
        self.prepared_for = None
        self._ring()

    def _ring(self) -> None:
        raise NotImplementedError

    def own_ids(self) -> list[int]:
        companions = [each.pid for each in self.launched.copy() if not each.is_closed]
        ids = (self.pin.thread_id, *companions, *self.grant.team.members.copy())
        return [each for each in ids if isinstance(each, int)]

    # For the monitor

    def has_begun(self) -> bool:
        return self.current is not None or self.is_setting_up

    def companion_ids(self) -> list[int]:
        companion = self.companion
        return [] if companion is None or companion.is_closed else [companion.pid]

    def waits_for_companion(self) -> bool:
        return (slot := self.current) is not None and getattr(slot.runner, "is_isolated", False)

    def has_waiting_threads(self) -> bool:
        """Whether its chunk has other threads, which wait for the loop to take their items."""
        return False

    def give_up_extra_cores(self) -> None:
        """Its chunk is asleep. If that is "auto", it keeps no other call narrow from now on."""
        if (slot := self.current) is not None and slot.route.is_auto:
            self.grant.give_up()

    def give_up_permit(self, permit: Permit) -> None:
        """Its chunk is asleep, and work waits. Only a stream can go on without its permit."""

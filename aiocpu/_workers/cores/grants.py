"""Put a worker, and its libraries' threads, on the cores that a chunk was granted; and undo that.

Only the worker's own thread calls this, unless a method says otherwise.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

from ..._native.pools import POOLS
from ..._native.team import Leader, Team
from ..._placement.layout import Place
from ..._sched import Permit, Route, Scheduler
from ..._system import HAS_QUALITY, lineage, lower_priority, set_mask, set_quality, set_short_slice
from ..._system.masks import process_mask
from ..._system.quality import Quality
from ...power import _quality_of
from . import imports
from .pinning import Pin
from .strays import SWEEPER, Footprint


class Holder(Leader, Protocol):
    permit: Permit
    pin: Pin

    def ask_to_settle(self) -> None: ...


class Grant:
    def __init__(
        self,
        holder: Holder,
        scheduler: Scheduler,
        ask_for_sweeps: Callable[[], None],
        delegate: Callable[[Callable[[], None]], None] | None,
    ) -> None:
        """``delegate`` is given for a low worker, as for `Team`."""
        self.team = Team(holder, delegate)
        self.cpu = holder.pin.home.cpu
        self.cpus: tuple[int, ...] = ()  # one for each of the chunk's cores
        self.quality = Quality.USUAL  # It stays so where the system has no such classes.
        self.is_watched = delegate is not None  # whether `end` must follow every chunk
        # Another pool's wrappers are no use to it: they could be taken away in mid-import.
        self.follows_imports = False
        self.is_managing = False  # False: the chunk is neither pinned nor sized
        self.is_fully_lifted = self.keeps_demand = self._has_short_slice = self._is_marked = False
        self._holder = holder
        self.permit, self._pin = holder.permit, holder.pin  # A stream's thread changes permits.
        self._place = holder.pin.home
        self._lifted_to: Place | None = None  # A stream's chunk may end inside `lifted`.
        self._scheduler = scheduler
        self._ask_for_sweeps = ask_for_sweeps
        self._is_low = delegate is not None
        self._nices: tuple[int, int] | None = None
        self._footprint: Footprint | None = None
        self._extras: tuple[Permit, ...] = ()
        self._mask: frozenset[int] | None = None  # None: the process's
        self._mask_for_child: set[int] | None = None

    def take_up(self) -> None:
        """Once, after the initializer."""
        if self._is_low:
            self._nices = lower_priority()

    def begin(self, route: Route) -> bool:
        """Move to the chunk's cores, and size the libraries for them.

        Return True if that must be undone after this chunk, as a loan or a demand must. Otherwise
        it all stays in place for the route's next chunks, which then cost nothing.
        """
        self.settle_if_due()
        permit = self.permit
        extras = self._scheduler.borrow(permit) if route.is_auto else permit.helpers
        self._move(route, extras)
        self._take_slice(route.is_high and route.router.layout.pin != "none")
        count, mask = 1 + len(extras) if route.sizes_libraries else None, self._mask
        was_managing, self.is_managing = self.is_managing, bool(count or self._place.pinned or mask)
        if not (self.is_managing or was_managing):
            return False
        has_demand = self.team.fit(count, mask, route.is_auto)
        self.is_watched = self._is_low or bool(self.team.size_readers)
        if route.is_auto and route.request.is_map and self.team.has_fixed_size():
            self._move(route, extras)  # Only now are the libraries known.
            has_demand = self.team.fit(count, self._mask, True)
        return has_demand or route.is_auto or bool(extras)

    def begin_again(self, route: Route) -> None:
        """`begin`, if the last chunk was of this route and nothing has happened since."""
        if not route.is_auto:
            extras = self.permit.helpers
        else:  # While calls wait in line no core is idle, unless those that have them sleep.
            is_full = route.line and not route.lane.naps
            extras = () if is_full else self._scheduler.borrow(self.permit)
        if extras == self._extras and not (route.request.is_map and self.team.size_readers):
            self.team.fit_again()
        else:
            self._move(route, extras)
            self.team.fit(len(self.cpus), self._mask, route.is_auto)

    def _move(self, route: Route, extras: tuple[Permit, ...]) -> None:
        if route.is_auto and route.request.is_map and self.team.has_fixed_size():
            route = route.for_map(False)  # A whole team would crawl on this chunk's one core.
        self._place, self.cpus = route.place_of(self.permit.core, extras)
        self.cpu, self._extras, pin = self._place.cpu, extras, self._pin
        pin.move(self._place)
        if HAS_QUALITY:
            self._take_quality(_quality_of(route.plan.requested))
        mask = self._mask = None if pin.mask == route.router.layout.given else pin.mask
        if self._lifted_to is not None:
            pin.move(self._lifted_to)
        # A chunk that has all that any thread would have leaves nothing to free, and the libraries
        # that it imports need no help. So it gets no mark, and importing is left as it is.
        is_confined = mask is not None or self._is_low
        if is_confined != self._is_marked:
            lineage.mark_this_thread(is_confined)
            self._is_marked = is_confined
        if is_confined:
            self._note(mask)
        has_all = route.is_auto and len(self.cpus) >= route.plan.threads
        if mask is not None or (route.sizes_libraries and not has_all):
            imports.require(self._scheduler)
            self.follows_imports = True

    def _take_slice(self, is_short: bool) -> None:
        """Ask for a short time slice, or the usual one.

        It is not undone after the chunk, since it counts most when the thread wakes for the next.
        """
        if is_short != self._has_short_slice:
            set_short_slice(is_short)
            self._has_short_slice = is_short

    def _take_quality(self, quality: Quality) -> None:
        if quality is not self.quality:
            set_quality(quality, is_low=self._is_low)
            self.quality = quality

    def end(self) -> bool:
        """After a chunk. Return whether the libraries are still as `begin` left them."""
        slot = self.permit.slot
        if self._is_low and self._footprint is not None:
            self._footprint.note_function(slot.job.fn)
        if self._extras:
            self.keeps_demand = False
            self._scheduler.end_loan(self.permit)
            return self.team.end_chunk()
        # This chunk had one core, so the shared pools have been shrunk for it. If more work
        # waits, the next chunk will have one too, and growing the pools in between would be wasted.
        # Should none come after all, the worker calls `end_demand` before it sleeps.
        route = slot.route
        self.keeps_demand = bool(route.line or route.level.queues)
        return self.team.end_chunk(self.keeps_demand)

    def end_demand(self) -> None:
        self.keeps_demand = False
        if self.team in POOLS.demands:
            self.team.end_chunk()

    def give_up(self) -> None:
        """From any thread: end the chunk's loan, and its demand on the shared libraries.

        If the chunk has already ended, this releases the next chunk's instead. That one may then
        share a core for a while, which costs only time.
        """
        self._scheduler.end_loan(self.permit)
        self.keeps_demand = False
        if self.team in POOLS.demands:
            POOLS.release(self.team)

    @contextlib.contextmanager
    def lifted(self, *, fully: bool) -> Iterator[None]:
        """Go to the runtime's CPUs or, ``fully``, to the process's, and back."""
        pin, outer, was_fully_lifted = self._pin, self._lifted_to, self.is_fully_lifted
        self.is_fully_lifted |= fully
        mask = frozenset((self.is_fully_lifted and process_mask()) or pin.unpinned)
        self._lifted_to = Place(self._place.cpu, mask, False)
        pin.move(self._lifted_to)
        try:
            yield
        finally:
            self._lifted_to, self.is_fully_lifted = outer, was_fully_lifted
            self.team.note_lifted()
            pin.move(outer or self._place, again=True)  # A library may have moved it meanwhile.

    # What calls leave behind

    def _note(self, mask: frozenset[int] | None) -> None:
        if self._footprint is None:
            if not lineage.CAN_TRACE:
                return
            self._footprint = Footprint(self._nices, self._holder.ask_to_settle)
            SWEEPER.footprints.add(self._footprint)
            self._ask_for_sweeps()
        if mask is not None:
            self._footprint.masks.add(mask)

    def settle_if_due(self) -> None:
        if self._footprint is not None and self._footprint.is_due:
            self._settle()

    def _settle(self) -> None:
        self.team.disband()
        if self._footprint is not None:
            self._footprint.is_closed = True
            self._footprint = None

    def leave(self) -> None:
        """The thread is ending."""
        if self._is_low and self.team.members:  # They outlive it, and others may be given them.
            self._note(None)
        self._settle()
        self.team.leave()

    # A fork on this thread

    def before_fork(self) -> None:
        self._mask_for_child = process_mask()
        self.team.disband()  # The child would wait for ever for a team that it does not have.

    def after_fork_in_child(self) -> None:
        set_mask(self._mask_for_child or ())
        if self._nices is not None:
            lineage.set_nice(0, self._nices[0])
        lineage.mark_this_thread(False)
        self.team.leave()

"""The operations by which a core is shared: with a relief thread, a nested job, or a borrower."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping
from typing import Any

from . import loans
from .express_forks import ForkExpress
from .guard import Effects, Operation
from .job import Call
from .permits import NestedPermit, Permit
from .routes import Route


class Guests(ForkExpress):
    _start_reviews: Callable[[], object]

    def _serve_guests(self, effects: Effects) -> None:
        dispatcher, relief, now = self._dispatcher, self._relief, self.clock()
        dispatcher.serve_nested(now, effects)
        if relief is not None and relief.wants_review():
            relief.serve(now, effects)
            if relief.is_overlooking():
                effects.append(self._start_reviews)
                relief.is_reviewed = True
        if dispatcher.has_wide_slots:  # One that kept idle permits may have gone.
            dispatcher.settle(effects)

    def review(self, loads: Mapping[Permit, float] | None) -> float | None:
        """``loads`` is each busy permit's share of a core, if it has just been measured.

        Return the seconds until the next review, or None if there is no need for one.
        """

        def review(_: None, effects: Effects) -> float | None:
            relief = self._relief
            assert relief is not None
            delay = relief.review(loads, self.clock())
            if (
                self.refusal is None
                and not relief.wants_review()
                and relief.lacks_a_spare(self.clock())
            ):
                relief.hire_a_spare(effects)
            relief.is_reviewed = loads is None or relief.wants_review()
            if not relief.is_reviewed:
                return None
            return (loads and relief.stays_steady(self.clock())) or delay

        delay: float | None = self._run(review)
        return delay

    def give_back(self, guest: Permit) -> None:
        """A relief permit can get no holder. Its slot waits again, and hiring pauses."""

        def give_back(guest: Permit, effects: Effects) -> None:
            dispatcher, slot = self._dispatcher, guest.slot
            assert self._relief is not None
            self._relief.pause_hiring(self.clock())
            guest.retired = True
            if slot is not None and slot.has_own_thread:  # It needs none, and may have begun.
                effects.append(functools.partial(slot.pass_permit, guest))
                return
            if slot is not None and not (slot.is_parallel or slot.stopped):
                guest.slot, slot.running = None, 0
                slot.route = dispatcher.router.successor(slot.route)
                self._wait_again(slot, effects)
            elif slot is not None and dispatcher.finish_chunk(guest, 0, effects):
                effects.append(slot.job.delivery())
            dispatcher.drop([guest])

        self._run(give_back, guest)

    # On a guest's holder

    def submit_nested(self, guest: NestedPermit) -> None:
        """Its job is a part of accepted work, so it is never refused."""

        def submit(guest: NestedPermit, effects: Effects) -> None:
            self._dispatcher.offer_nested(guest, effects)
            if guest.job in self._dispatcher.splits:
                self._ask_for_patrols(effects)

        self._run(submit, guest)

    def finish_guest_chunk(self, guest: Permit, items: int) -> None:
        guest.tallies[guest.slot.route.rank].chunks += 1
        guest.surplus_items += items - 1
        self._finish_chunk_in_general(guest, items)

    def dismiss(self, guest: Permit) -> None:
        """Retire it, unless it has just been given a slot, or is the spare."""

        def dismiss(guest: Permit, effects: Effects) -> None:
            now, relief = self.clock(), self._relief
            if guest.slot is not None:
                return
            if relief is not None and not guest.retired and relief.lacks_a_spare(now, guest):
                guest.took_at = now
            else:
                guest.retired = True
                self._dispatcher.drop([guest])

        self._run(dismiss, guest)

    # On the holder of a permit whose slot's route is "auto"

    def borrow(self, permit: Permit) -> tuple[Permit, ...]:
        """Permits whose cores the chunk may use too. They stay free for other work."""
        route: Route = permit.slot.route
        lane, unused = permit.lane, 0
        if lane.busy == 1 and (loan := route.lone_loans.get(permit)) and not lane.loans:
            lane.loans[permit] = loan  # Record, then look; the next borrower was given a permit.
            is_current = route.router is lane.open_to
            if lane.busy == 1 and is_current and not permit.slot.is_parallel:
                return loan
            self.end_loan(permit)
        if self._relief is not None and (lane.busy > 1 or not permit.bit):
            if route.line or lane.first.queues or lane.second.queues:
                return ()
            unused = self._unused_cores(permit, self._relief.after)
        if not (lane.idle & route.bits or lane.forks or unused):
            return ()
        with self._guard.lock:
            return loans.lend(permit, self._dispatcher.main, unused)

    def _unused_cores(self, borrower: Permit, after: float) -> int:
        """Without the lock. A blocked chunk also loses its loan, which would keep cores idle."""
        lane, long_ago = borrower.lane, self.clock() - after
        unused = used = 0
        for permit in self._dispatcher.permits:
            if permit.slot is None or permit.lane is not lane or permit is borrower:
                continue
            keeps_idle = any(lane.idle & lent.bit for lent in lane.loans.get(permit, ()))
            if (keeps_idle or permit.chunk_began() < long_ago) and permit.is_blocked():
                self.end_loan(permit)
                unused |= permit.bit
            else:
                used |= permit.host.bit
        relief = self._relief
        assert relief is not None
        # This chunk may block beside a wide one, or be a long one on the last core.
        if (lane.loans or not lane.idle) and not relief.is_reviewed:
            self._post(self._start_reviews)
        return unused & ~used

    def end_loan(self, permit: Permit) -> None:
        permit.lane.loans.pop(permit, None)

    @abc.abstractmethod
    def _wait_again(self, call: Call, effects: Effects) -> None: ...

    @abc.abstractmethod
    def _run(self, operation: Operation, subject: object = None) -> Any: ...

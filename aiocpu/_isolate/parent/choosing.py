"""Which companion runs a chunk.

Usually it is the worker's own. But a stage that makes one call at a time may keep state in its
function, so it has a *home*: the companion that has its one copy. Whichever worker runs the stage
then borrows that companion. Its usual worker meanwhile takes another, so as not to wait for a core
that it already has. Once the state has changed, other jobs keep out, since they may crash.

A companion must end before the thread that launched it, since Linux would kill it then. So that
thread closes it as it leaves, and whoever else used it finds it closed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from ..._system.locking import lock_between_forks
from ..._workers.threads.local import LocalWorker
from ..errors import WorkerCrashed
from ..protocol.aftermath import Aftermath
from .companion import Companion

_LOOK_SECONDS = 0.02


class Home:
    """A stage's. It counts as a resident of its companion until it is collected or `left`."""

    def __init__(self, name: str, aftermath: Aftermath) -> None:
        self._name, self._aftermath = name, aftermath
        self._companion: Companion | None = None

    def companion(self, worker: LocalWorker, own: Companion) -> Companion:
        if self._companion is not None and not self._companion.is_closed:
            return self._companion
        if self._companion is not None and self.has_state:
            raise WorkerCrashed(
                f"the process that held the state of {self._name} has ended, by a crash, a kill or "
                "a change of cores, so the stage cannot go on. Run the pipeline again."
            )
        # Two stages in one process could not run at the same time, though each had a core.
        peers = _peers_of(own)
        homes = [each for each in peers if each.residents]
        if len(homes) >= len(worker.shared.scheduler.router.main):
            chosen = min(homes, key=lambda each: len(each.residents))
        else:
            free = (each for each in (own, *peers) if not each.residents)
            chosen = next(free, None) or _launch(worker)
        with _choosing:
            chosen.residents.add(self)
        self._companion = chosen
        return chosen

    @property
    def has_state(self) -> bool:
        return self._aftermath.has_changed_function

    @property
    def may_have_state(self) -> bool:
        return self._aftermath.is_look_owed or self.has_state

    def leave(self) -> None:
        if self._companion is not None:
            with _choosing:
                self._companion.residents.discard(self)


_living: weakref.WeakSet[Companion] = weakref.WeakSet()
_choosing = lock_between_forks()  # for `_living`, and for `has_worker` and `residents`


def _peers_of(companion: Companion) -> list[Companion]:
    with _choosing:
        return [each for each in _living if each.kind == companion.kind and not each.is_closed]


def launch_for(worker: LocalWorker, *, is_low: bool) -> Companion:
    """One that no other worker knows of."""
    companion = Companion(worker.shared, is_low=is_low)
    worker.launched[:] = [*(each for each in worker.launched if not each.is_closed), companion]
    return companion


def _launch(worker: LocalWorker) -> Companion:
    companion = launch_for(worker, is_low=worker.grant.permit.lane.name == "low")
    with _choosing:
        _living.add(companion)
    return companion


def _holds_state(companion: Companion) -> bool:
    if not companion.residents:
        return False
    with _choosing:
        return any(isinstance(home, Home) and home.has_state for home in companion.residents)


def items_left(companion: Companion) -> int | None:
    """Before it is replaced. None if there is no limit, or if a stage's state would go with it."""
    if companion.max_items is None:
        return None
    with _choosing:
        if any(isinstance(home, Home) and home.may_have_state for home in companion.residents):
            return None
    return max(0, companion.max_items - companion.items)


def _own_companion(worker: LocalWorker, *, spares_state: bool) -> Companion:
    """It is started on first use, unless a stage has left one that no worker owns."""

    def will_do(companion: Companion) -> bool:
        return not (companion.is_closed or (spares_state and _holds_state(companion)))

    if isinstance(own := worker.companion, Companion):
        if will_do(own):
            return own
        own.has_worker, worker.companion = False, None
    kind = id(worker.shared), worker.grant.permit.lane.name == "low"
    while True:
        with _choosing:
            for each in _living:
                if each.kind == kind and not each.has_worker and will_do(each):
                    each.has_worker, worker.companion = True, each
                    return each
        _launch(worker)


def take_companion(
    worker: LocalWorker,
    home: Home | None,
    *,
    is_broadcast: bool,
    has_items: bool,
    is_unwanted: Callable[[], bool],
) -> Companion | None:
    """Return one whose `in_use` lock the caller then holds, or None if it has stopped waiting."""

    def take(companion: Companion, seconds: float) -> bool:
        if not companion.in_use.acquire(timeout=seconds):
            return False
        if has_items and items_left(companion) == 0 and not companion.is_closed:
            companion.close()
        if is_unfit := companion.is_closed or (home is None and _holds_state(companion)):
            companion.in_use.release()
        return not is_unfit

    while not is_unwanted():
        own = _own_companion(worker, spares_state=home is None)
        wanted = own if home is None else home.companion(worker, own)
        if take(wanted, 0):
            return wanted
        if wanted.is_closed:  # Borrowing now would leave this worker without one for longer.
            continue
        for other in _peers_of(own) if home is None and not is_broadcast else ():
            if take(other, 0):
                return other
        if take(wanted, _LOOK_SECONDS):
            return wanted
    return None

"""Which companion runs a chunk.

Usually it is the worker's own. But a stage that makes one call at a time may keep state in its
function, so it has a *home*: the companion that has its one copy. Whichever worker runs the stage
then borrows that companion. Its usual worker meanwhile takes another, so as not to wait for a core
that it already has.

A companion must end before the thread that launched it, since Linux would kill it then. So that
thread closes it as it leaves, and whoever else used it finds it closed.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from .._errors import WorkerCrashed
from .._system.locking import lock_between_forks
from .._workers.local import LocalHost
from .aftermath import Aftermath
from .companion import Companion

_LOOK_SECONDS = 0.02


class Home:
    """A stage's. It counts as a resident of its companion until it is collected or `left`."""

    def __init__(self, name: str, aftermath: Aftermath) -> None:
        self._name, self._aftermath = name, aftermath
        self._companion: Companion | None = None

    def companion(self, worker: LocalHost, own: Companion) -> Companion:
        if self._companion is not None and not self._companion.is_closed:
            return self._companion
        if self._companion is not None and self._aftermath.has_changed_function:
            raise WorkerCrashed(
                f"the process that held the state of {self._name} has ended, by a crash, a kill or "
                "a change of cores, so the stage cannot go on. Run the pipeline again."
            )
        # Two stages in one process would take turns, though each had a core.
        peers = _peers_of(own)
        chosen = min([own, *peers], key=lambda each: len(each.residents))
        if chosen.residents and len(peers) < len(worker.shared.scheduler.router.main):
            chosen = _launch(worker)
        chosen.residents.add(self)
        self._companion = chosen
        return chosen

    def leave(self) -> None:
        if self._companion is not None:
            self._companion.residents.discard(self)


_living: weakref.WeakSet[Companion] = weakref.WeakSet()
_choosing = lock_between_forks()  # for `_living`, and for `Companion.has_worker`


def _peers_of(companion: Companion) -> list[Companion]:
    with _choosing:
        return [each for each in _living if each.kind == companion.kind and not each.is_closed]


def _launch(worker: LocalHost) -> Companion:
    companion = Companion(worker.shared, is_low=worker.grant.permit.lane.name == "low")
    worker.launched[:] = [*(each for each in worker.launched if not each.is_closed), companion]
    with _choosing:
        _living.add(companion)
    return companion


def _own_companion(worker: LocalHost) -> Companion:
    """It is started on first use, unless a stage has had one started that no worker owns."""
    own = worker.companion
    if isinstance(own, Companion) and not own.is_closed:
        return own
    kind = id(worker.shared), worker.grant.permit.lane.name == "low"
    while True:
        with _choosing:
            for each in _living:
                if each.kind == kind and not (each.has_worker or each.is_closed):
                    each.has_worker, worker.companion = True, each
                    return each
        _launch(worker)


def take_companion(
    worker: LocalHost, home: Home | None, *, is_broadcast: bool, is_unwanted: Callable[[], bool]
) -> Companion | None:
    """Return one whose `in_use` lock the caller then holds, or None if it has stopped waiting."""
    while not is_unwanted():
        own = _own_companion(worker)
        wanted = own if home is None else home.companion(worker, own)
        if _take(wanted, 0):
            return wanted
        for other in _peers_of(own) if home is None and not is_broadcast else ():
            if _take(other, 0):
                return other
        if _take(wanted, _LOOK_SECONDS):
            return wanted
    return None


def _take(companion: Companion, seconds: float) -> bool:
    if not companion.in_use.acquire(timeout=seconds):
        return False
    if is_closed := companion.is_closed:
        companion.in_use.release()
    return not is_closed

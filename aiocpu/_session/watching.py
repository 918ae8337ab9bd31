"""Notice, while a pool has work, that the process's share of the machine or a pin has changed.

It all runs on the control thread, so it cannot overlap a reconfiguration or the end of closing.
Either an alarm is set for the next look, or the scheduler has been asked to tell of the next chunk.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from math import inf
from typing import Protocol

from .._clock import perf_counter
from .._cpulist import format_cpu_list
from .._errors import TopologyError
from .._placement.layout import Layout
from .._reporting import log
from .._system import get_mask
from .._system.locking import import_between_forks
from .._system.masks import process_mask
from .._workers.pool import Pool
from ..topology import Topology

LOOK_SECONDS = 1.0
# The least delay of a look. The call that ends an idle spell need not share the GIL with it, and a
# change is looked at twice: some libraries move the main thread from CPU to CPU as they load.
SETTLING_SECONDS = 0.1
_MAX_RETRY_LOOKS = 32

_UNKNOWN = object()
_MAIN_THREAD_ALONE = (
    ". Only the main thread's mask had changed. If the workers should not follow it, use "
    "runtime.confine() instead, or pass watch=False."
)


class Watched(Protocol):
    def probe(self) -> Topology: ...

    def adopt(self, topology: Topology) -> None: ...


def is_live(topology: Topology) -> bool:
    return topology._replay is not None


def has_stepped_aside(mask: set[int], layout: Layout) -> bool:
    """Whether the main thread alone was moved out of the workers' way. They must not follow.

    Call it on the control thread, whose mask a change of the whole process would narrow too.
    """
    taken = layout.usable & layout.given
    return bool(taken) and taken.isdisjoint(mask) and taken <= (get_mask() or set())


def _read_limits() -> Hashable:
    import_between_forks("aiocpu.topology._limits")
    from ..topology._limits import current_limits

    return current_limits()


class Watch:
    def __init__(self, pool: Pool, session: Callable[[], Watched | None]) -> None:
        """``session`` is a weak reference, since collecting the session closes the pool."""
        self._pool, self._session = pool, session
        pool.trouble.is_watched = True
        self._probed: tuple[Topology | None, Hashable] = None, _UNKNOWN  # and the limits then
        self._looked_at = self._retry_at = -inf
        self._is_settling = self._has_failed = self._has_lost_pins = False
        self._retry_looks = 1

    def probe(self, read: Callable[[], Topology]) -> Topology:
        """Return ``read()``, and note the limits if they were the same before and after it."""

        def limits() -> Hashable:
            try:
                return _read_limits()
            except OSError:
                return object()

        before, topology = limits(), read()
        self._probed = topology, before if before == limits() else _UNKNOWN
        return topology

    def wait_for_work(self) -> None:
        if not self._pool.scheduler.tell_of_work(self._plan_look):
            self._plan_look()

    def _plan_look(self) -> None:
        delay = self._looked_at + LOOK_SECONDS - perf_counter()
        self._pool.control.set_alarm(max(delay, SETTLING_SECONDS), self._look)

    def _look(self) -> None:
        self._pool.control.run_alone(self._compare)

    def _compare(self) -> None:
        if self._pool.scheduler.refusal is not None:
            return
        self._looked_at, was_settling, self._is_settling = perf_counter(), self._is_settling, False
        try:
            # The pins first: whatever has reset them has changed the limits by then.
            lost = self._pool.threads_off_their_pins()
            if self._has_changed():
                self._is_settling = not was_settling
                if was_settling:
                    self._adapt()
            else:
                self._has_failed, self._retry_at, self._retry_looks = False, -inf, 1
                for thread in lost:
                    self._pool.pin_again(thread)
                self._log_lost_pins([thread.name for thread in lost])
        except BaseException as error:  # An initializer may raise anything.
            self._log_failure(error)
        if self._is_settling:
            self._pool.control.set_alarm(SETTLING_SECONDS, self._look)
        else:
            self.wait_for_work()

    def _has_changed(self) -> bool:
        layout, mask = self._pool.scheduler.router.layout, process_mask()
        is_stale = is_live(layout.topology) and self._probed != (layout.topology, _read_limits())
        if mask is not None and mask != layout.given:
            return not has_stepped_aside(mask, layout)
        return is_stale

    def _adapt(self) -> None:
        if (session := self._session()) is None or perf_counter() < self._retry_at:
            return
        # A probe is costly, and so may be an initializer that keeps failing.
        self._retry_at = perf_counter() + self._retry_looks * LOOK_SECONDS
        self._retry_looks = min(2 * self._retry_looks, _MAX_RETRY_LOOKS)
        former, topology = self._pool.scheduler.router.layout, session.probe()
        mask = process_mask() or former.given
        if topology != former.topology or mask != former.given:
            # A cpuset or `taskset -a` would have narrowed this thread too.
            is_main_thread_alone = mask < (get_mask() or set()) <= former.given
            session.adopt(topology)
            layout = self._pool.scheduler.router.layout
            log(
                "this process now has CPUs %s and %s, so the default plan has threads=%d%s",
                format_cpu_list(sorted(layout.given.intersection(topology.allowed))) or "none",
                "no quota" if topology.quota is None else f"a quota of {topology.quota:g}",
                self._pool.scheduler.router.default.plan.threads,
                _MAIN_THREAD_ALONE if is_main_thread_alone else "",
                level=logging.WARNING if is_main_thread_alone else logging.INFO,
            )
        self._retry_at, self._retry_looks = -inf, 1

    def _log_failure(self, error: BaseException) -> None:
        """Once for each spell. A read mostly fails for want of descriptors, which passes."""
        level = logging.INFO if isinstance(error, OSError | TopologyError) else logging.WARNING
        message = "could not follow the machine's CPUs, so the workers stay as they are for now"
        log(message, error=error, level=logging.DEBUG if self._has_failed else level)
        self._has_failed = True

    def _log_lost_pins(self, names: list[str]) -> None:
        if names:  # A function that moves its own thread would have this logged every second.
            level = logging.DEBUG if self._has_lost_pins else logging.INFO
            log("something moved %s off its CPUs; moving it back", ", ".join(names), level=level)
            self._has_lost_pins = True

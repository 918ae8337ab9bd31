"""Start, reconfigure and close a runtime's pool, safely under cancellation and Ctrl-C."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from sys import get_asyncgen_hooks
from typing import TYPE_CHECKING, Any

from .._errors import RuntimeClosed
from .._loop.outbox import Outbox, Outboxes
from .._loop.scopes import raise_if_cancelled
from .._loop.waiting import running_loop, wait_for_thread, waiter_for
from .._placement.layout import Layout
from .._placement.settings import Settings
from .._sched import Route
from .._system import set_mask
from .._system.locking import call_locked
from .._system.masks import process_mask
from .._system.promise import Promise
from .._workers.control import CLOSED
from .._workers.pool import Pool
from .._workers.threads.local import LocalWorker
from ..topology import Topology
from .modes import NOT_STARTED, Modes
from .options import INHERITED, Power
from .probing import read_again, read_blocking
from .totals import Totals
from .watching import Watch, has_stepped_aside, is_live

if TYPE_CHECKING:
    from .._workers.observing.stats import BatcherStats

# A block waits so long for the last one's close, whose accepted work may be waiting for that block.
_REOPEN_SECONDS = 5.0

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


class _Life:
    """One pool, from its start to its close."""

    def __init__(self, session: Session, pool: Pool) -> None:
        self.pool = pool
        self.outboxes = Outboxes(pool.scheduler)
        self.starting: Promise[None] | None = None
        self.watch = Watch(pool, weakref.ref(session)) if session.watches else None
        self.close_unattended = weakref.finalize(session, _close_unattended, pool, self.outboxes)
        self.close_unattended.atexit = False

    def end(self) -> None:
        if self.pool.closed.done():
            self.pool.control.thread.join()  # It has only to return.
            self.close_unattended()


class Start:
    """A start that is under way, for a call that must not depend on a task that awaits it."""

    def __init__(self, session: Session, life: _Life, starting: Promise[None]) -> None:
        self._session, self._life, self._starting = session, life, starting

    def outbox(self) -> Outbox:
        loop, outboxes = running_loop(), self._life.outboxes
        return outboxes.get(loop) or outboxes.add(loop)

    def then(self, action: Callable[[], object]) -> None:
        """Call it on any thread, once the start has succeeded or failed."""

        def go_on() -> None:
            if not self._starting.has_failed():
                self._session._publish(self._life)
            action()

        self._starting.add_done_callback(go_on)

    async def finish(self) -> None:
        """After that: raise the start's error or its warning."""
        if self._starting.has_failed() and self._session._life is self._life:
            await self._session.close(abort=True)
        self._session._finish_start(self._life, self._starting)


class Session:
    """Whatever can start work holds it, and collecting it closes the pool.

    Once started, `settings` and `topology` change on the control thread only.
    """

    def __init__(
        self,
        settings: Settings,
        topology: Topology | None,
        modes: Modes,
        make: Callable[[], Pool],
        *,
        watches: bool,
    ) -> None:
        self.watches = watches
        self.settings = settings
        self.topology = topology
        self.modes = modes
        # Each open one gives its counters, and how many of its batches the scheduler has queued.
        self.batchers: dict[object, Callable[[], tuple[BatcherStats, int] | None]] = {}
        self.totals = Totals()
        self.last_outbox: Callable[[], Outbox | None] = _no_outbox  # a weak reference
        self.needs_start = False  # whether the next use is to start it
        self._starts_on_demand = self._closed = self._has_run = False
        self._open_blocks = 0  # of `with` and `async with`
        self._is_close_owed = False  # A block has left its close to those that are still open.
        self._readings: set[asyncio.Future[None]] = set()
        self._make_pool = make
        self._lock = threading.RLock()
        self._life: _Life | None = None
        _sessions.add(self)

    # For jobs

    def pool(self) -> Pool:
        return self._started_life().pool

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Around reading a job's inputs. The job counts as accepted, so closing waits for it."""
        if not self.needs_start:
            self.modes.nested(INHERITED)  # It refuses, before an input is used up.
        self._readings.add(ended := running_loop().create_future())
        try:
            yield
        finally:
            self._readings.discard(ended)
            if not ended.get_loop().is_closed():
                ended.set_result(None)

    def this_worker(self) -> LocalWorker | None:
        """The calling thread, if it is one of the pool's. Its initializer is refused."""
        life = self._life
        if life is None or (worker := life.pool.own_worker()) is None:
            return None
        if not worker.is_ready:
            life.pool.refuse_own_worker()
        return worker

    def _started_life(self) -> _Life:
        life = self._life
        if life is None or self.modes.scheduler is not life.pool.scheduler:
            raise RuntimeClosed(CLOSED if self._closed else NOT_STARTED)
        return life

    def outbox(self) -> Outbox:
        """The running loop's. A worker that calls in has a new loop, and is caught here."""
        outbox = self.last_outbox()
        if outbox is not None and outbox.run_token is get_asyncgen_hooks()[0]:
            return outbox
        loop, life = running_loop(), self._started_life()
        pool, outbox = life.pool, life.outboxes.get(loop)
        if outbox is None:
            pool.refuse_own_worker()
            if pool.scheduler.refusal is not None:
                raise RuntimeClosed(pool.scheduler.refusal)
            outbox = life.outboxes.add(loop)
        if loop.get_debug():
            pool.diagnose()
        outbox.note_running_here()
        self.last_outbox = weakref.ref(outbox)
        if self._closed or life is not self._life:  # Set, then look; closing does the reverse.
            self.last_outbox = _no_outbox
        return outbox

    def locate(self, power: Power, *, is_static: bool = False) -> tuple[Route, Outbox]:
        """Where a job may run, and how it gets back to the caller's loop.

        In this order: after a restart, the new scheduler takes an old route, but not the reverse.
        """
        if is_static:  # It needs the workers themselves, for which relief cannot stand in.
            self.pool().refuse_own_worker(unless_relieved=False)
        return self.modes.for_job(power), self.outbox()

    # Starting

    def start_on_demand(self, is_wanted: bool) -> None:
        def change() -> None:
            self._starts_on_demand = is_wanted
            life = self._life
            is_up = life and self.modes.scheduler and not (self._closed or life.pool.forked)
            self.needs_start = is_wanted and not is_up

        call_locked(self._lock, change)

    async def start(self, *, for_a_call: bool = False, own_blocks: int = 0) -> None:
        """A start ``for_a_call`` is everyone's, so cancelling that call does not undo it."""
        running_loop()
        former = self._life
        try:
            await raise_if_cancelled()
            life, starting = call_locked(self._lock, self._start_once)
            if not starting.done():
                await waiter_for(starting)
            self._finish_start(life, starting)
        except BaseException as error:
            if not isinstance(error, GeneratorExit) and self._is_to_undo(
                former, for_a_call, own_blocks
            ):
                await self.close(abort=True)
            raise

    def start_blocking(self, *, for_a_call: bool = False, own_blocks: int = 0) -> None:
        former = self._life
        try:
            life, starting = call_locked(self._lock, self._start_once)
            starting.wait()
            self._finish_start(life, starting)
        except BaseException:
            if self._is_to_undo(former, for_a_call, own_blocks):
                self.close_blocking(abort=True)
            raise

    def begin_start(self) -> Start:
        running_loop()
        return Start(self, *call_locked(self._lock, self._start_once))

    def wake(self) -> None:
        """Before work that is submitted without an await."""
        if self.needs_start:
            self.start_blocking(for_a_call=True)

    def _start_once(self) -> tuple[_Life, Promise[None]]:
        life = self._life
        if life is None or life.pool.forked or life.pool.closed.done():
            if life is not None:
                life.close_unattended()
            self.modes.scheduler, self.last_outbox, self._closed = None, _no_outbox, False
            if life is not None and not life.pool.forked and life.pool.workers:
                self.totals.add_pool(life.pool)
            life = self._life = _Life(self, self._make_pool())
        elif self._closed or life.pool.scheduler.refusal is not None:
            life.pool.close()  # in case closing was interrupted
            raise RuntimeClosed("this runtime is being closed. It can start again after that.")
        elif self.modes.scheduler is None:
            life.pool.refuse_own_worker()  # Its initializer would wait for itself.
        if life.starting is None:
            life.pool.start()
            life.starting = life.pool.control.call(self._configure_at_start)
        return life, life.starting

    def _configure_at_start(self) -> None:
        assert self._life is not None
        if self._has_run:  # The machine may have changed since.
            self.adopt(self.probe())
        else:
            self._configure({}, self.topology or self.probe())
        self._has_run = True
        if self._life.watch is not None:
            self._life.watch.wait_for_work()

    def _finish_start(self, life: _Life, starting: Promise[None]) -> None:
        starting.result()
        self._publish(life)
        _raise_pin_warning(life.pool)

    def _publish(self, life: _Life) -> None:
        def publish() -> None:
            if life is self._life:
                self.modes.scheduler = life.pool.scheduler
                self.needs_start &= self._closed

        call_locked(self._lock, publish)

    def _is_to_undo(self, former: _Life | None, for_a_call: bool, own_blocks: int) -> bool:
        life = self._life
        if life is None or life.pool.own_worker() is not None:
            return False
        has_failed = life.starting is not None and life.starting.has_failed()
        return has_failed or not (for_a_call or life is former or self._open_blocks > own_blocks)

    # Blocks. Each is counted before it starts the runtime, so that no other's end can close that.

    async def enter(self) -> None:
        try:
            if (closed := call_locked(self._lock, self._count_block)) is not None:
                await asyncio.wait([waiter_for(closed)], timeout=_REOPEN_SECONDS)
            await self.start(own_blocks=1)
        except BaseException as error:
            if self.leave(has_entered=False) and not isinstance(error, GeneratorExit):
                await self.close(abort=not self.modes.scheduler, unless_entered=True)
            raise

    def enter_blocking(self) -> None:
        try:
            closed = call_locked(self._lock, self._count_block)
            if closed is not None and asyncio._get_running_loop() is None:  # It may need the loop.
                closed.wait(_REOPEN_SECONDS)
            self.start_blocking(own_blocks=1)
        except BaseException:
            if self.leave(has_entered=False):
                self.close_blocking(abort=not self.modes.scheduler, unless_entered=True)
            raise

    def _count_block(self) -> Promise[None] | None:
        """If the last block has just been left, return the end of that close, to wait for."""
        self._open_blocks += 1
        if (life := self._life) is None or not self._closed or life.pool.forked:
            return None
        if self._is_own_worker() or life.pool.is_calling_back():
            return None
        life.pool.close()  # in case closing was interrupted
        return life.pool.closed

    def leave(self, *, has_entered: bool = True) -> bool:
        """Return whether the block is to close the runtime."""

        def uncount() -> bool:
            self._open_blocks = max(0, self._open_blocks - 1)
            is_owed = has_entered or self._is_close_owed
            self._is_close_owed = is_owed and self._open_blocks > 0
            return not self._open_blocks and (is_owed or self._is_unpublished())

        is_to_close = call_locked(self._lock, uncount)
        if is_to_close and self._is_own_worker():  # It cannot wait for its own end.
            self.close_unattended()
            return False
        return is_to_close

    def _is_own_worker(self) -> bool:
        return (life := self._life) is not None and life.pool.own_worker() is not None

    def _is_unpublished(self) -> bool:
        """Whether a start is under way that nobody has seen through."""
        is_starting = self._life is not None and self.modes.scheduler is None and not self._closed
        return is_starting and not self._starts_on_demand and not self._is_own_worker()

    # Changing

    async def reconfigure(self, changes: dict[str, Any], topology: Topology | None) -> None:
        self.settings.updated(**changes)  # Refuse bad values before anything else happens.
        await self._on_control(lambda: self._configure(changes, topology))

    async def refresh(self) -> None:
        await self._on_control(lambda: self.adopt(self.probe()))

    async def _on_control(self, chore: Callable[[], None]) -> None:
        running_loop()
        if self.needs_start:
            await self.start(for_a_call=True)
        pool = self.pool()
        pool.refuse_own_worker(unless_relieved=False)
        if pool.scheduler.refusal is not None:
            raise RuntimeClosed(pool.scheduler.refusal)

        def defer_trouble_and_call() -> None:
            pool.trouble.deferred = True
            chore()

        done = pool.control.call(defer_trouble_and_call)
        try:
            await wait_for_thread(done)
            done.result()
        finally:
            _raise_pin_warning(pool)

    # On the control thread

    def probe(self) -> Topology:
        """The machine as it is now, with the overrides. One that is not live stays as it is."""
        assert self._life is not None
        former, watch = self.topology, self._life.watch

        def read() -> Topology:
            return read_blocking() if former is None else read_again(former)

        return watch.probe(read) if watch and (former is None or is_live(former)) else read()

    def adopt(self, topology: Topology) -> None:
        """Keep the settings, and bend those that the machine has outgrown."""
        self._configure({}, topology, lenient=True)

    def _configure(
        self, changes: dict[str, Any], topology: Topology | None, *, lenient: bool = False
    ) -> None:
        assert self._life is not None
        pool, settings = self._life.pool, self.settings.updated(**changes)
        # Settings that a refresh has already had to bend must not fail an unrelated change.
        lenient |= self.modes.scheduler is not None and topology is None and "cpus" not in changes
        mask = process_mask()
        if topology is None and mask and has_stepped_aside(mask, pool.scheduler.router.layout):
            mask = set(pool.scheduler.router.layout.given)
        elif mask:
            set_mask(mask)  # New threads inherit its mask, and the process's may have changed.
        topology = topology or self.topology
        assert topology is not None
        pool.configure(Layout(topology, settings, mask, lenient=lenient))
        self.settings, self.topology = settings, topology

    # Closing

    async def close(self, *, abort: bool = False, unless_entered: bool = False) -> None:
        if self._life is not None and not self._life.pool.forked:
            loop = running_loop()
            readings = [each for each in self._readings.copy() if each.get_loop() is loop]
            try:
                if readings and not abort:
                    await asyncio.wait(readings)
            except asyncio.CancelledError:
                await self.close(abort=True, unless_entered=unless_entered)
                raise
        if (life := call_locked(self._lock, lambda: self._mark_closed(unless_entered))) is None:
            return
        pool = life.pool
        try:
            if not abort:
                pool.close()
                if not pool.closed.done():
                    await waiter_for(pool.closed)
        except asyncio.CancelledError:
            await _end_threads(life)
            raise
        await _end_threads(life)

    def close_blocking(self, *, abort: bool = False, unless_entered: bool = False) -> None:
        if (life := call_locked(self._lock, lambda: self._mark_closed(unless_entered))) is None:
            return
        pool = life.pool
        try:
            if not abort:
                pool.close()
                if asyncio._get_running_loop() is not None:  # Its batchers can submit no more.
                    pool.abort(spare=lambda job: True)
                pool.closed.wait()
        finally:
            if not pool.closed.done():
                pool.abandon()
                pool.closed.wait()
            life.end()

    def _mark_closed(self, unless_entered: bool) -> _Life | None:
        life = self._life
        if (life is not None and life.pool.forked) or (unless_entered and self._open_blocks):
            return None
        if life is not None:
            life.pool.refuse_own_worker(unless_relieved=False)
            if life.pool.is_calling_back():
                raise RuntimeError(
                    "a future's done-callback cannot close its runtime, which waits for the "
                    "callback. Close it from the loop, or from another thread."
                )
            life.pool.start()  # in case starting was interrupted
        self._closed, self.needs_start = True, self._starts_on_demand
        self.last_outbox = _no_outbox
        return life

    def close_unattended(self) -> None:
        """Close without waiting. What is left to do is done when the pool has closed."""
        self._closed, self.needs_start = True, self._starts_on_demand
        self.last_outbox = _no_outbox
        if self._life is not None:
            self._life.close_unattended()

    def _after_fork(self) -> None:
        self._lock, self.last_outbox = threading.RLock(), _no_outbox
        self.batchers.clear()
        self.totals = Totals()
        self._open_blocks = 0  # The child need not ever leave its parent's.
        self._is_close_owed, self._readings = False, set()
        if self._starts_on_demand:
            self.modes.scheduler, self.needs_start = None, True


def _no_outbox() -> None:
    return None


async def _end_threads(life: _Life) -> None:
    try:
        if not life.pool.closed.done():
            life.pool.abandon()
            await wait_for_thread(life.pool.closed)
    finally:
        life.end()


def _close_unattended(pool: Pool, outboxes: Outboxes) -> None:
    if not pool.forked:
        pool.close()
        pool.closed.add_done_callback(outboxes.close)


def _raise_pin_warning(pool: Pool) -> None:
    pool.trouble.deferred = False
    pool.trouble.warn()


def _renew_after_fork() -> None:
    for session in _sessions:
        session._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_after_fork)

"""Start, reconfigure and close a runtime's pool from the loop, safely under cancellation."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
import weakref
from collections.abc import Callable
from sys import get_asyncgen_hooks
from typing import Any

from .._errors import RuntimeClosed
from .._loop.outbox import Outbox, Outboxes
from .._loop.scopes import raise_if_cancelled
from .._loop.waiting import running_loop, wait_for_thread, waiter_for
from .._placement.layout import Layout
from .._placement.settings import Settings
from .._sched import Route
from .._system.locking import call_locked
from .._system.masks import process_mask
from .._workers.control import CLOSED
from .._workers.pool import Pool
from ..topology import Topology
from .modes import NOT_STARTED, Modes
from .options import Power
from .probing import read_again, read_blocking


class Session:
    """Whatever can start work holds it, and collecting it closes the pool.

    Once started, `settings` and `topology` change on the control thread only.
    """

    def __init__(
        self, settings: Settings, topology: Topology | None, modes: Modes, make: Callable[[], Pool]
    ) -> None:
        self.settings = settings
        self.topology = topology
        self.modes = modes
        self.last_outbox: Callable[[], Outbox | None] = lambda: None  # a weak reference
        self._make_pool = make
        self._lock = threading.RLock()
        self._pool: Pool | None = None
        self._outboxes: Outboxes | None = None
        self._starting: concurrent.futures.Future[None] | None = None
        self._finalizer: weakref.finalize[..., Session] | None = None
        self._closed = False

    # For jobs

    def pool(self) -> Pool:
        if self._pool is None or self.modes.scheduler is None:
            raise RuntimeClosed(CLOSED if self._closed else NOT_STARTED)
        return self._pool

    def outbox(self) -> Outbox:
        """The running loop's. A worker that calls in has a new loop, and is caught here."""
        outbox = self.last_outbox()
        if outbox is not None and outbox.run_token is get_asyncgen_hooks()[0]:
            return outbox
        loop, pool, outboxes = running_loop(), self.pool(), self._outboxes
        assert outboxes is not None
        outbox = outboxes.get(loop)
        if outbox is None:
            pool.refuse_own_worker()
            if pool.scheduler.refusal is not None:
                raise RuntimeClosed(pool.scheduler.refusal)
            outbox = outboxes.add(loop)
        outbox.note_running_here()
        self.last_outbox = weakref.ref(outbox)
        return outbox

    def locate(self, power: Power) -> tuple[Route, Outbox]:
        """Where a job may run, and how it gets back to the caller's loop."""
        return self.modes.for_job(power), self.outbox()

    # Starting and changing

    async def start(self) -> None:
        running_loop()
        is_first = self._pool is None
        try:
            await raise_if_cancelled()
            is_first, pool, starting = call_locked(self._lock, self._start_once)
            if pool.scheduler.refusal is not None:
                raise RuntimeClosed(pool.scheduler.refusal)
            if not starting.done():
                await waiter_for(starting)
            starting.result()
            self.modes.scheduler = pool.scheduler
            _raise_pin_warning(pool)
        except BaseException as error:
            if is_first and not isinstance(error, GeneratorExit):
                await self.close(abort=True)
            raise

    def _start_once(self) -> tuple[bool, Pool, concurrent.futures.Future[None]]:
        if self._closed:
            raise RuntimeClosed(CLOSED)
        is_first = self._starting is None
        if self._pool is None or self._starting is None:
            self._pool = self._pool or self._make_pool()
            self._outboxes = Outboxes(self._pool.scheduler)
            self._finalizer = weakref.finalize(self, _close_unattended, self._pool, self._outboxes)
            self._finalizer.atexit = False
            self._pool.start()
            self._starting = self._pool.control.call(lambda: self._configure({}, None))
        return is_first, self._pool, self._starting

    async def reconfigure(self, changes: dict[str, Any], topology: Topology | None) -> None:
        self.settings.updated(**changes)  # Refuse bad values before anything else happens.
        await self._on_control(lambda: self._configure(changes, topology))

    async def refresh(self) -> None:
        def probe_and_configure() -> None:
            assert self.topology is not None
            self._configure({}, read_again(self.topology), lenient=True)

        await self._on_control(probe_and_configure)

    async def _on_control(self, chore: Callable[[], None]) -> None:
        running_loop()
        pool = self.pool()
        pool.refuse_own_worker()
        if pool.scheduler.refusal is not None:
            raise RuntimeClosed(pool.scheduler.refusal)
        done = pool.control.call(chore)
        try:
            await wait_for_thread(done)
            done.result()
        finally:
            _raise_pin_warning(pool)

    def _configure(
        self, changes: dict[str, Any], topology: Topology | None, *, lenient: bool = False
    ) -> None:
        assert self._pool is not None
        settings = self.settings.updated(**changes)
        # Settings that a refresh has already had to bend must not fail an unrelated change.
        lenient |= self.modes.scheduler is not None and topology is None and "cpus" not in changes
        topology = topology or self.topology or read_blocking()
        self._pool.trouble.deferred = True
        self._pool.configure(Layout(topology, settings, process_mask(), lenient=lenient))
        self.settings, self.topology = settings, topology

    # Closing

    async def close(self, *, abort: bool = False) -> None:
        if self._pool is not None:
            if self._pool.forked:
                return
            running_loop()
            self._pool.refuse_own_worker()
        pool = call_locked(self._lock, self._mark_closed)
        if pool is None:
            return
        try:
            if not abort:
                pool.close()
                if not pool.closed.done():
                    await waiter_for(pool.closed)
        except asyncio.CancelledError:
            await self._end_threads(pool)
            raise
        await self._end_threads(pool)

    def _mark_closed(self) -> Pool | None:
        self._closed = True
        if self._pool is not None:
            self._pool.start()  # in case starting was interrupted
        return self._pool

    async def _end_threads(self, pool: Pool) -> None:
        try:
            if not pool.closed.done():
                pool.abort()
                await wait_for_thread(pool.closed)
        finally:
            if pool.closed.done():
                pool.control.thread.join()  # It has only to return.
                if self._finalizer is not None:
                    self._finalizer()

    def close_unattended(self) -> None:
        """Close without waiting. What is left to do is done when the pool has closed."""
        self._closed = True
        if self._finalizer is not None:
            self._finalizer()


def _close_unattended(pool: Pool, outboxes: Outboxes) -> None:
    if not pool.forked:
        pool.close()
        pool.closed.add_done_callback(lambda _: outboxes.close())


def _raise_pin_warning(pool: Pool) -> None:
    pool.trouble.deferred = False
    pool.trouble.warn()

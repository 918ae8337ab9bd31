"""Start, reconfigure and close a runtime's pool from the loop, safely under cancellation."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

from ._errors import RuntimeClosed
from ._modes import NOT_STARTED, Modes
from ._placement.layout import Layout
from ._placement.settings import Settings
from ._pool.pool import CLOSED, Pool
from ._pool.waiting import see_through, watch
from ._probe import read_again, read_blocking
from ._system.masks import process_mask
from .topology import Topology


class Life:
    """Once started, `settings` and `topology` change on the control thread only."""

    def __init__(
        self, settings: Settings, topology: Topology | None, modes: Modes, make: Callable[[], Pool]
    ) -> None:
        self.settings = settings
        self.topology = topology
        self.pool: Pool | None = None
        self._modes = modes
        self._make_pool = make
        self._lock = threading.Lock()
        self._starting: concurrent.futures.Future[None] | None = None
        self._closed = False

    def running_pool(self) -> Pool:
        if self.pool is None or self._modes.scheduler is None:
            raise RuntimeClosed(CLOSED if self._closed else NOT_STARTED)
        return self.pool

    async def start(self) -> None:
        with self._lock:
            if self._closed:
                raise RuntimeClosed(CLOSED)
            is_first = self.pool is None
            if self.pool is None:
                self.pool = self._make_pool()
                self._starting = self.pool.on_control(lambda: self._configure({}, None))
            pool, starting = self.pool, self._starting
        assert starting is not None
        if pool.scheduler.refusal is not None:
            raise RuntimeClosed(pool.scheduler.refusal)
        try:
            if not starting.done():
                await watch(starting)
            starting.result()
            self._modes.scheduler = pool.scheduler
            _raise_pin_warning(pool)
        except BaseException as error:
            if is_first and not isinstance(error, GeneratorExit):
                await self.close(abort=True)
            raise

    async def reconfigure(self, changes: dict[str, Any], topology: Topology | None) -> None:
        self.settings.updated(**changes)  # Refuse bad values before anything else happens.
        await self._on_control(lambda: self._configure(changes, topology))

    async def refresh(self) -> None:
        def probe_and_configure() -> None:
            assert self.topology is not None
            self._configure({}, read_again(self.topology), lenient=True)

        await self._on_control(probe_and_configure)

    async def _on_control(self, chore: Callable[[], None]) -> None:
        pool = self.running_pool()
        done = pool.on_control(chore)
        try:
            await see_through(done)
            done.result()
        finally:
            _raise_pin_warning(pool)

    def _configure(
        self, changes: dict[str, Any], topology: Topology | None, *, lenient: bool = False
    ) -> None:
        assert self.pool is not None
        settings = self.settings.updated(**changes)
        # Settings that a refresh has already had to bend must not fail an unrelated change.
        lenient |= self._modes.scheduler is not None and topology is None and "cpus" not in changes
        topology = topology or self.topology or read_blocking()
        self.pool.trouble.deferred = True
        self.pool.configure(Layout(topology, settings, process_mask(), lenient=lenient))
        self.settings, self.topology = settings, topology

    async def close(self, *, abort: bool = False) -> None:
        pool = self.pool
        if pool is not None and pool.forked:
            return
        if pool is not None:
            pool.refuse_own_worker()
        with self._lock:
            self._closed, pool = True, self.pool
        if pool is None:
            return
        try:
            if not abort:
                pool.close()
                if not pool.closed.done():
                    await watch(pool.closed)
        except asyncio.CancelledError:
            await self._finish(pool)
            raise
        await self._finish(pool)

    @staticmethod
    async def _finish(pool: Pool) -> None:
        try:
            if not pool.closed.done():
                pool.abort()
                await see_through(pool.closed)
        finally:
            pool.control.thread.join()  # It has only to return.
            pool.close_outboxes(asyncio.get_running_loop())

    def abandon(self) -> None:
        """The runtime was collected."""
        if self.pool is not None and not self._closed:
            self.pool.close_unattended()


def _raise_pin_warning(pool: Pool) -> None:
    pool.trouble.deferred = False
    pool.trouble.warn()

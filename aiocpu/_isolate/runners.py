"""Run a job's function in the worker's companion process."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from .._checks import name_of
from .._reporting import glimpse
from .._sched import Call, SplitSlot
from .._workers.local import LocalHost
from .._workers.runners import CallRunner, ItemJob, ItemRunner
from .exchange import TURN_SECONDS, Exchange, Undelivered
from .pickling import can_pack
from .request import Style
from .shipment import Shipment, unpicklable
from .terms import Isolation

_LONG_SECONDS = 0.06
_LATE_SECONDS = 0.09
_LIGHT_BYTES = 256 * 1024


def require_support() -> None:
    if os.name != "posix":
        raise NotImplementedError(
            f"isolate=True needs a POSIX system, and this is {os.name!r}. "
            "Use a ProcessPoolExecutor here, or a free-threaded Python without isolate."
        )


class IsolatedCallRunner(CallRunner):
    is_isolated = True

    def __init__(self, terms: Isolation) -> None:
        self._terms = terms

    def run(self, call: Call, worker: LocalHost) -> int:
        if call.is_cancelled():
            return 0
        shipment = Shipment(call.fn, is_reused=False)
        out: list[Any] = []

        def fail(error: BaseException) -> bool:
            worker.fail(call, error)
            return False

        def name_arguments() -> str:
            return glimpse(call.args).removeprefix(": ").strip("(,)")

        exchange = Exchange(worker, call, shipment, self._terms, out, fail, name_arguments)
        try:
            while not (exchange.run([call.args], Style.ARGUMENTS) or exchange.is_cut):
                pass  # A cut that was meant for the worker's last chunk has stopped it.
        except Undelivered as undelivered:
            exchange.fail(_blame_argument(call, undelivered.error))
        finally:
            shipment.release()
        if out:
            call.result = out[0]
        return int(bool(out) or exchange.is_over)


def _blame_argument(call: Call, error: BaseException) -> BaseException:
    for position, argument in enumerate(call.args, 1):
        if not can_pack(argument):
            return unpicklable(
                f"argument {position} of {name_of(call.fn)}", error.__cause__ or error
            )
    return error


class IsolatedItemRunner(ItemRunner):
    """Sends each chunk whole. What a chunk does not reach goes back to the job when it ends.

    A boundary costs up to 0.5 ms. So a map of light items takes long chunks while nobody waits for
    its cores or for news of it, and cuts one short if that changes, if it runs late, or if another
    worker has run out of items.
    """

    is_isolated = True
    chunk_seconds = TURN_SECONDS

    def __init__(self, fn: Callable[..., Any], terms: Isolation, *, star: bool = False) -> None:
        super().__init__(star=star)
        self._shipment, self._terms = Shipment(fn, is_reused=True), terms
        self._busy: dict[SplitSlot, Exchange] = {}

    def call_items(
        self, job: ItemJob, slot: SplitSlot, items: list[Any], worker: LocalHost
    ) -> None:
        chunk, out = items[:], slot.out  # A cut clears `items`.
        exchange = self._busy[slot] = Exchange(
            *(worker, slot, self._shipment, self._terms, out),
            on_error=lambda error: job.on_error(slot, error, worker),
            name_item=lambda: f"item {slot.span[len(out)]}{glimpse(chunk[len(out)])}",
        )
        is_contested = partial(worker.shared.scheduler.has_waiting_work, slot.route.lane)
        may_be_long = job.chunk_size is None and job.news is None
        if may_be_long and len(chunk) > 1:
            late_at = slot.began + _LATE_SECONDS
            exchange.must_yield = lambda: (
                is_contested()
                or perf_counter() > late_at
                or bool(job.dormant and not job.unclaimed)
            )
        try:
            if items:  # Publish, then look; a cut clears them, then looks for an exchange.
                _deliver(exchange, chunk, Style.ARGUMENTS if self.star else Style.ITEM)
        finally:
            del self._busy[slot]
            chunk.clear()
        is_light = exchange.bytes_sent < _LIGHT_BYTES
        self.is_bold = may_be_long and is_light and not is_contested()
        self.chunk_seconds = _LONG_SECONDS if self.is_bold else TURN_SECONDS

    def is_up_to_date(self, slot: SplitSlot) -> bool:
        exchange = self._busy.get(slot)
        return exchange is not None and exchange.is_up_to_date

    def cut(self, slot: SplitSlot) -> None:
        if (exchange := self._busy.get(slot)) is not None:
            exchange.cut()

    def release(self) -> None:
        self._shipment.release()


def _deliver(exchange: Exchange, items: list[Any], style: Style) -> None:
    """Items travel together, so that what they share is copied once. If that fails, they split."""
    parts = [items]
    while parts and not exchange.is_cut:
        part = parts.pop()
        try:
            if exchange.run(part, style) < len(part):
                return
        except Undelivered as undelivered:
            if len(part) == 1:
                exchange.fail(undelivered.error)
                continue
            size = 1 if undelivered.was_costly else -(-len(part) // 2)
            parts += reversed([part[at : at + size] for at in range(0, len(part), size)])

"""Run a job's function in the worker's companion process."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

from .._checks import name_of
from .._sched import Call, SplitSlot
from .._workers.local import LocalHost
from .._workers.runners import CallRunner, ItemJob, ItemRunner
from .companion import Companion, Shipment, unpicklable
from .wire import Parts, can_pack, pack


def require_support() -> None:
    if os.name != "posix":
        raise NotImplementedError(
            f"isolate=True needs a POSIX system, and this is {os.name!r}. "
            "Use a ProcessPoolExecutor here, or a free-threaded Python without isolate."
        )


class IsolatedCallRunner(CallRunner):
    def run(self, call: Call, worker: LocalHost) -> int:
        if call.is_cancelled():
            return 0
        shipment = Shipment(call.fn)
        shipment.parts()
        items = _pack_arguments(call.fn, call.args)
        companion = Companion.of(worker)
        if call.is_cancelled():  # The steps above can take long.
            return 0
        out, error = companion.run(worker, call, shipment, items, star=True, stoppable=False)
        if error is None:
            call.result = out[0]
        else:
            worker.fail(call, error)
        return 1


def _pack_arguments(fn: object, args: tuple[Any, ...]) -> Parts:
    try:
        return pack([args], outbound=True)
    except Exception as error:
        position = next((i for i, arg in enumerate(args, 1) if not can_pack(arg)), 1)
        raise unpicklable(f"argument {position} of {name_of(fn)}", error) from error


class IsolatedItemRunner(ItemRunner):
    """Sends each chunk whole. What a chunk does not reach goes back to the job when it ends."""

    chunk_seconds = 0.015  # A round trip costs up to 0.3 ms.
    reports_each_item = False

    def __init__(self, fn: Callable[..., Any], *, star: bool = False) -> None:
        super().__init__(star=star)
        self._shipment: Shipment | None = Shipment(fn)
        self._busy: dict[SplitSlot, Companion] = {}

    def call_items(
        self, job: ItemJob, slot: SplitSlot, items: list[Any], worker: LocalHost
    ) -> None:
        shipment = self._shipment
        assert shipment is not None
        shipment.parts()  # A function that cannot travel fails the job, not one item.
        try:
            parts = _pack_leading(items[:])
        except TypeError as error:
            job.on_error(slot, error, worker)
            return
        companion = Companion.of(worker)
        companion.stop_flag[0] = 0
        self._busy[slot] = companion
        try:
            if not items:  # Publish, then look; a cut clears them, then looks for a companion.
                return
            out, failure = companion.run(
                worker, slot, shipment, parts, star=self.star, stoppable=True
            )
        finally:
            del self._busy[slot]
        slot.out.extend(out)
        if failure is not None:
            job.on_error(slot, failure, worker)

    def cut(self, slot: SplitSlot) -> None:
        # A late write only cuts that companion's next chunk short, and nothing of it is lost.
        if (companion := self._busy.get(slot)) is not None:
            with contextlib.suppress(ValueError):  # It has just died.
                companion.stop_flag[0] = 1

    def release(self) -> None:
        self._shipment = None


def _pack_leading(items: list[Any]) -> Parts:
    """Pack the items before the first that cannot be pickled; if that is the first, raise."""
    try:
        return pack(items, outbound=True)
    except Exception as error:
        if good := next((i for i, item in enumerate(items) if not can_pack(item)), 0):
            return pack(items[:good], outbound=True)
        raise unpicklable("the item", error) from error

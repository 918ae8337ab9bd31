"""Jobs whose function runs in the lane's companion process."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._checks import name_of
from .companion import Companion, Shipment, unpicklable
from .job import Call, awaitable_error
from .runners import Runner
from .wire import Parts, can_pack, pack

if TYPE_CHECKING:
    from .lane import Lane
    from .split import SplitSlot


def require_support() -> None:
    if os.name != "posix":
        raise NotImplementedError(
            f"isolate=True needs a POSIX system, and this is {os.name!r}. "
            "Use a ProcessPoolExecutor here, or a free-threaded Python without isolate."
        )


class IsolatedCall(Call):
    __slots__ = ()

    def execute(self, lane: Lane) -> int:
        try:
            shipment = Shipment(self.fn)
            shipment.parts()
            items = _pack_arguments(self.fn, self.args)
            if self.is_cancelled():
                return 0
            companion = Companion.of(lane)
            out, error = companion.run(lane, self, shipment, items, star=True, stoppable=False)
        except BaseException as raised:
            out, error = [], raised
        if error is None:
            self.result = out[0]
        else:
            self.fail(awaitable_error(error, self.fn), lane)
            del error  # Its traceback may hold this frame.
        return 1


def _pack_arguments(fn: object, args: tuple[Any, ...]) -> Parts:
    try:
        return pack([args], outbound=True)
    except Exception as error:
        position = next((i for i, arg in enumerate(args, 1) if not can_pack(arg)), 1)
        raise unpicklable(f"argument {position} of {name_of(fn)}", error) from error


class IsolatedRunner(Runner):
    """Sends each chunk whole. What a chunk does not reach goes back to the job when it settles."""

    chunk_seconds = 0.015  # A round trip costs up to 0.3 ms.
    reports_each_item = False

    def __init__(self, fn: Callable[..., Any], *, star: bool = False) -> None:
        super().__init__(star=star)
        self._shipment: Shipment | None = Shipment(fn)
        self._busy: dict[SplitSlot, Companion] = {}

    def run(self, slot: SplitSlot, items: list[Any], lane: Lane) -> None:
        shipment, job = self._shipment, slot.job
        assert shipment is not None
        shipment.parts()  # A function that cannot travel fails the job, not one item.
        try:
            parts = _pack_leading(items[:])
        except TypeError as error:
            job.on_error(slot, error, lane)
            return
        companion = Companion.of(lane)
        companion.stop_flag[0] = 0
        self._busy[slot] = companion
        try:
            if not items:  # Read after publishing; `interrupt` clears them before it looks.
                return
            out, failure = companion.run(
                lane, slot, shipment, parts, star=self.star, stoppable=True
            )
        finally:
            del self._busy[slot]
        slot.out.extend(out)
        if failure is not None:
            job.on_error(slot, failure, lane)

    def interrupt(self, slot: SplitSlot) -> None:
        # A late write only cuts that companion's next chunk short, and nothing of it is lost.
        if (companion := self._busy.get(slot)) is not None:
            with contextlib.suppress(ValueError):  # It has just died.
                companion.stop_flag[0] = 1

    def close(self) -> None:
        self._shipment = None


def _pack_leading(items: list[Any]) -> Parts:
    """Pack the items before the first that cannot be pickled; if that is the first, raise."""
    try:
        return pack(items, outbound=True)
    except Exception as error:
        if good := next((i for i, item in enumerate(items) if not can_pack(item)), 0):
            return pack(items[:good], outbound=True)
        raise unpicklable("the item", error) from error

"""The stage that spreads each item's elements out."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from ...._containers import require_rows
from ...._loop.outbox import Outbox
from ...._reporting import awaitable_error
from ...._sched import Admission
from ...._session.options import INHERITED
from ...._session.session import Session
from .flat_map import FlatMapStage
from .maps import MapSpec
from .stage import Stage

# Iterating one of these runs no Python code, and cannot block.
_PLAIN = {list, tuple, range, str, bytes, bytearray, set, frozenset, dict, deque}
_PLAIN |= {type({}.keys()), type({}.values()), type({}.items())}


class UnbatchStage(FlatMapStage):
    """It works on the loop until it meets a batch that is not plain, such as a generator.

    From then on it is a `flat_map`, in the mode of the stage that made the batches.
    """

    def __init__(self, name: str, buffer: int | None, session: Session) -> None:
        super().__init__(name, buffer, MapSpec(unbatch, 1, True, False, None, INHERITED), session)

    def prepare(self, earlier: list[Stage], outbox: Outbox) -> None:
        super().prepare(earlier, outbox)
        self.route = earlier[-1].route or self.route

    def open(self) -> None:
        """Most batches are plain, so no thread is asked for until one is needed."""

    async def run(self) -> None:
        await self._spread_plain_batches()
        if not self.input.is_exhausted:
            # The pipeline has been entered, so it is too late for `max_streams` to refuse it.
            self._open_threads(Admission.CONTINUED)
            await super().run()

    async def _spread_plain_batches(self) -> None:
        """It holds at most ``buffer`` items and the rest of one batch."""
        upstream = self.input
        rest: Iterator[Any] = iter(())
        while True:
            room = self.output.room()
            items: list[Any] = []
            try:
                items.extend(itertools.islice(rest, room))
                while len(items) < room and upstream.ready:
                    if not _is_plain(upstream.ready[0]):
                        return
                    rest = unbatch(upstream.take(1)[0])
                    items.extend(itertools.islice(rest, room - len(items)))
            except BaseException as error:
                raise self.blame(awaitable_error(error, rest))  # noqa: B904
            finally:
                self.put(items)
            if len(items) < room and upstream.is_exhausted:
                return
            await self.pause("starved" if len(items) < room else "blocked")


def _is_plain(batch: object) -> bool:
    return type(batch) in _PLAIN or type(batch) is getattr(sys.modules.get("numpy"), "ndarray", ())


def unbatch(batch: Any) -> Iterator[Any]:
    if type(batch) is not list:
        require_rows(batch, "unbatch() got")
    try:
        return iter(batch)  # type: ignore[no-any-return]
    except TypeError:
        raise TypeError(
            f"unbatch() got a {type(batch).__name__}, which is not iterable. "
            "Have the stage before it return a list of items."
        ) from None

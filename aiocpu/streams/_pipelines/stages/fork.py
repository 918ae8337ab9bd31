"""`Pipeline.fork`: a stage that gives each item to several maps, and one that pairs their results.

In a run's list of stages those *branches* lie between the two. Neither of the two is in the stats.
"""

from __future__ import annotations

from typing import Any

from ..._channel.channel import Channel
from .maps import SKIPPED
from .stage import CutShort, Stage


class _Tee(Channel):
    """What is put in it goes to each branch's input."""

    taps: list[Channel]

    def room(self) -> int:
        return min(tap.room() for tap in self.taps)

    def put_all(self, items: list[Any]) -> None:
        for tap in self.taps:
            tap.put_all(items)

    def end(self, error: BaseException | None = None) -> None:
        for tap in self.taps:
            tap.end(error)


class SplitStage(Stage):
    is_shown = False

    def __init__(self, name: str, buffer: int | None, branches: list[Stage], latest: bool) -> None:
        super().__init__(name, buffer, latest=latest)
        self.output = tee = _Tee(0)
        self._taps = tee.taps = [self.new_channel() for _ in branches]
        self._branches = branches
        self.unjoined = 0  # items that it has passed on, and whose results have not been paired
        for place, (branch, tap) in enumerate(zip(branches, self._taps, strict=True)):
            branch.input, branch.siblings_before = tap, place

    def connect(self, earlier: list[Stage]) -> None:
        super().connect(earlier)
        for tap in self._taps:
            tap.wake_writer = self.changed.wake

    def abandon(self) -> None:
        for tap in self._taps:
            tap.ready.clear()
            tap.error = None

    async def run(self) -> None:
        while True:
            room = self.output.room()
            if self.is_latest:
                room = min(room, min(each.concurrency for each in self._branches) - self.unjoined)
            self.put(items := self.input.take(room))
            self.unjoined += len(items)
            for branch, tap in zip(self._branches, self._taps, strict=True):
                branch.counters.dropped, tap.is_waiting = self.counters.dropped, True
            if self.input.is_exhausted:
                return
            await self.pause(None)


class JoinStage(Stage):
    is_shown = False

    def __init__(
        self, name: str, buffer: int | None, split: SplitStage, branches: list[Stage]
    ) -> None:
        super().__init__(name, buffer)
        self._split, self._inputs = split, [branch.output for branch in branches]
        self.input = self._inputs[0]

    def connect(self, earlier: list[Stage]) -> None:
        for each in self._inputs:
            each.wake_reader = self.changed.wake

    async def run(self) -> None:
        inputs = self._inputs
        while True:
            if count := min(self.output.room(), *(len(each.ready) for each in inputs)):
                rows = zip(*(each.take(count) for each in inputs), strict=True)
                self.put([row for row in rows if not any(each is SKIPPED for each in row)])
                self._split.unjoined -= count
                self._split.changed.wake()
                continue
            if (ended := self._deciding_input()) is not None:
                self.input = ended  # Its end, and its error, become this stage's.
                if ended.error is not None:
                    self.on_failure(ended.error)  # which stops the other branches
                return
            for each in inputs:
                each.is_wanted = True
            await self.pause(None)

    def _deciding_input(self) -> Channel | None:
        """A branch that fails cuts the others' input short, and that must not hide its error."""
        ended = [each for each in self._inputs if each.is_exhausted]
        failed = [each for each in ended if each.error is not None]
        for each in failed:
            if not isinstance(each.error, CutShort):
                return each
        is_any_open = any(each.is_open for each in self._inputs)
        return None if is_any_open else next(iter(failed or ended), None)

"""The input of a stage with ``latest``."""

from __future__ import annotations

from typing import Any

from ..._channel.channel import Channel
from ..stats import Counters


class Newest(Channel):
    """It holds the newest item of another channel, and keeps that one empty.

    An item that was left there would fill a channel of one, and no newer item could then come.
    """

    def __init__(self, source: Channel, counters: Counters) -> None:
        super().__init__(1)
        self._source, self._counters = source, counters

    def pull(self) -> None:
        """The stage calls this each time that it wakes. The order is that of any reader."""
        source = self._source
        source.is_wanted, has_ended = True, not source.is_open
        if items := source.take(len(source.ready)):
            self._counters.dropped += len(self.ready) + len(items) - 1
            self.ready.clear()
            self.ready.append(items[-1])
        if has_ended:
            self.end(source.error)

    def take(self, limit: int) -> list[Any]:
        self.pull()
        return super().take(limit)

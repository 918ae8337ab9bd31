"""How a channel's thread wakes a loop, without keeping that loop alive.

A program may drop a loop with a stream still open on it. If the stream's thread referred to the
loop, neither would ever go. So the thread has only a weak reference to a `Listener`, which the
loop's side owns. Collecting the loop collects the listener, and that can stop the thread.
"""

from __future__ import annotations

import weakref

from ..._loop.outbox import Outbox, Receipt


class Listener:
    def __init__(self, outbox: Outbox, receipt: Receipt | None = None) -> None:
        self.outbox = outbox
        self.receipt = receipt  # None while nobody waits, so that the loop is not woken in vain


class WeakSink(weakref.ref[Listener]):
    """The thread's reference to a listener. It also serves as the sink of a stream's job."""

    __slots__ = ()

    outlives_loop = runs_callbacks = is_answered = False

    def is_closed(self) -> bool:
        listener = self()
        return listener is None or listener.outbox.is_closed()

    def expect(self) -> None:
        pass

    def deliver(self, receipt: object = None) -> None:
        """A job's own receipt would refer to the loop, so the listener's is delivered instead."""
        if (listener := self()) is not None and (current := listener.receipt) is not None:
            listener.outbox.deliver(current)

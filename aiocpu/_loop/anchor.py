"""Keep an open block's tasks and listeners whole while the collector finds the block itself.

A web framework may drop a response's async generator inside a reference cycle. asyncio then revives
it, to run its clean-up. But by then the collector has cleared the weak references to all that only
the generator held, and has closed the tasks among that. Leaving the block would wait for ever.

Threads refer to those things only weakly, so that they go with a dead loop. So the loop holds them.
"""

import asyncio
import weakref
from contextvars import Context

_FOR_EVER = 1e9  # seconds


class Anchor:
    """Has ``loop`` keep ``parts`` until `lift`, or until ``block`` is collected."""

    def __init__(self, loop: asyncio.AbstractEventLoop, block: object, parts: object) -> None:
        held = self._held = [parts]
        # The collector calls back only if the reference itself is not garbage.
        held.append(weakref.ref(block, lambda _: held.clear()))
        self._timer = loop.call_later(_FOR_EVER, held.clear, context=Context())

    def lift(self) -> None:
        self._held.clear()
        if asyncio._get_running_loop() is not None:  # Else the block is going with a dead loop.
            self._timer.cancel()

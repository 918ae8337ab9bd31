"""Keep an open block's tasks and listeners whole while the collector finds the block itself.

A web framework may drop a response's async generator inside a reference cycle. asyncio then revives
it, to run its clean-up. But by then the collector has cleared the weak references to all that only
the generator held, and has closed the tasks among that. Leaving the block would wait for ever.

Threads refer to those things only weakly, so that they go with a dead loop. So the loop holds them.
"""

from __future__ import annotations

import asyncio
import functools
import weakref
from collections.abc import Callable
from contextvars import Context

from .._sched import do_nothing

_FOR_EVER = 1e9  # seconds


class Anchors:
    """What one loop keeps for its open blocks. It does so as the argument of a distant timer."""

    def __init__(self, loop: asyncio.AbstractEventLoop, owner: object) -> None:
        """The loop keeps ``owner`` too, which is to `close` this."""
        self._held: dict[object, object] = {}
        self._is_closed = False
        self._timer = loop.call_later(_FOR_EVER, do_nothing, self, owner, context=Context())

    def hold(self, block: object, parts: object) -> Callable[[], object]:
        """Keep ``parts`` until the result is called, or until ``block`` is collected."""
        key = object()
        # The collector calls back only if the reference itself is not garbage, so we keep that too.
        # The callback is built in, since Ctrl-C in one of Python's would be swallowed.
        self._held[key] = parts, weakref.ref(block, functools.partial(self._held.pop, key))
        return functools.partial(self._lift, key)

    def _lift(self, key: object) -> None:
        self._held.pop(key, None)
        # With no running loop, the block is being collected along with a dead one.
        if self._is_closed and asyncio._get_running_loop() is not None:
            self.close()

    def close(self) -> None:
        """On the loop. A block that outlives its runtime keeps its parts until it is left."""
        self._is_closed = True
        if not self._held:
            self._timer.cancel()

"""Carry items from a writer, which may be on another thread, to a reader on an event loop.

A stream, a pipeline's source, every stage and `as_completed` all hand on their items through this
one class. It takes no lock, and keeps three invariants:

1. A reader never sleeps beside an item, or beside the end, unless a wake-up is on its way.
2. A writer never sleeps beside room, or beside input that it waits for, unless one is on its way.
3. The end, and the error with it, comes after every item.

It assumes that one attribute store, and one method of a deque or a set, is atomic, and that other
threads see them in program order. CPython gives that with and without the GIL.

Waking the other side costs a system call, so each side does it only if a flag says that the other
may be asleep. In each handshake both sides write first and look second, so one must see the other:

- The writer appends an item, and looks at `is_wanted`. The reader sets `is_wanted`, and looks for
  items. Swap either pair, and the writer can find the flag clear just after the reader has found
  the buffer empty. The item is then held back until the next one, which may never come.
- The writer sets `is_waiting`, and looks for room. The reader takes an item, and looks at
  `is_waiting`. Swap either pair, and the reader can find the flag clear just after the writer has
  found the buffer full. The writer then sleeps for ever beside a free buffer.

Whoever finds a flag set clears it, and then wakes the other side. Swap those two, and the woken
side can set the flag again in between, only to have that request wiped out.

For the end, the writer appends its last item, stores `error`, and then clears `is_open`. The reader
looks in the opposite order. If it looked for items first, the last one could arrive between its two
looks, and would be lost. `tests/streams/test_handshakes.py` forces all of these.
"""

from __future__ import annotations

import queue
from collections import deque
from collections.abc import Callable
from typing import Any

from ..._sched import do_nothing
from .scale import Scale

# A channel holds no more than this, whatever it is allowed: reading further ahead gains nothing.
MAX_BUFFER = 1_000_000


class Channel:
    """A bounded buffer. Adding to it never waits: the writer waits for room before it makes more.

    So each kind of writer can wait in its own way. A stream's thread gives up its core, a task
    awaits, and any other thread calls `block_until`.
    """

    def __init__(self, capacity: int, wake_reader: Callable[[], object] = do_nothing) -> None:
        self.ready: deque[Any] = deque()  # The writer appends, and the reader pops.
        self.capacity = min(capacity, MAX_BUFFER)
        self.scale: Scale | None = None  # If there is one, it sets the capacity as items are added.
        self.is_open = True  # The writer clears it, once no item can follow.
        self.error: BaseException | None = None  # what it ended with, until the reader takes it
        self.stopped = False  # The reader sets it, when it wants no more.
        self.is_wanted = True  # The reader sets it, and the writer clears it.
        self.is_waiting = False  # The writer sets it, and the reader clears it.
        self.wake_reader = wake_reader  # The writer calls it, so it must be safe on that thread.
        self.wake_writer: Callable[[], object] = do_nothing
        self.blocked: set[queue.SimpleQueue[None]] = set()  # a bell for each `block_until`

    # The writer's side

    def room(self) -> int:
        return max(0, self.capacity - len(self.ready))

    def has_room(self) -> bool:
        return len(self.ready) < self.capacity

    def put(self, item: Any) -> bool:
        """Add an item, and return whether there is room for another."""
        if self.scale is not None:
            self.capacity = self.scale.weigh(item)
        self.ready.append(item)
        if self.is_wanted:
            self.announce()
        return len(self.ready) < self.capacity

    def put_all(self, items: list[Any]) -> None:
        if items:
            if self.scale is not None:
                self.capacity = self.scale.weigh_all(items)
            self.ready.extend(items)
            self.announce()

    def announce(self) -> None:
        """Wake the reader, if it has asked for that since it was last woken."""
        if self.is_wanted:
            self.is_wanted = False
            self.wake_reader()

    def end(self, error: BaseException | None = None) -> None:
        """Only the first end counts. A later one wakes the reader again, in case of Ctrl-C."""
        if self.is_open:
            self.error = error
            self.is_open = False
        self.wake_reader()

    def ask_for(self, condition: Callable[[], object]) -> object:
        """Return ``condition()``. If that is false, the writer may sleep until the next `nudge`.

        The first look only spares the reader a needless wake-up. The second is the handshake's.
        """
        if condition():
            return True
        self.is_waiting = True
        return condition()

    def block_until(self, condition: Callable[[], object]) -> None:
        """Sleep on a thread that has no core to give up. Stopping the channel ends the sleep too.

        Several threads may do so at once, so each has a bell of its own, and all are rung.
        """
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.blocked.add(bell)
        try:
            while not (self.stopped or self.ask_for(condition)):
                bell.get()
        finally:
            self.blocked.discard(bell)

    # The reader's side

    @property
    def is_exhausted(self) -> bool:
        return not self.is_open and not self.ready

    def want(self) -> bool:
        """Return whether there is an item or an end. If not, the reader may sleep until woken."""
        self.is_wanted = True
        return bool(self.ready) or not self.is_open

    def take(self, limit: int) -> list[Any]:
        pop = self.ready.popleft
        items = [pop() for _ in range(min(limit, len(self.ready)))]
        if items:
            self.nudge()
        return items

    def take_error(self) -> BaseException:
        """Its traceback may lead back here, so keeping it would make a reference cycle."""
        error, self.error = self.error, None
        assert error is not None
        return error

    def nudge(self) -> None:
        """Call this after making room, or after giving the writer input."""
        if self.is_waiting:
            self.is_waiting = False
            self.wake_writer()
            if self.blocked:
                self.unblock()

    def unblock(self) -> None:
        for bell in self.blocked.copy():
            bell.put(None)

    def stop(self) -> None:
        self.stopped = True
        self.unblock()

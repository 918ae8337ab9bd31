"""Where slots wait: one queue per priority and set of permits, ordered by each slot's turn."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import OrderedDict
from typing import Any

_tiebreakers = itertools.count()


class RunQueue:
    """A call's turn is its arrival, so calls need no sorting. A split slot's may be any time.

    A split slot's ``entry`` is its ``[turn, tiebreaker, slot]`` in the heap. Removing it blanks the
    slot there. A blank is never on top, and blanks never outnumber the rest.
    """

    __slots__ = ("calls", "heap", "splits")

    def __init__(self) -> None:
        self.calls: OrderedDict[Any, None] = OrderedDict()
        self.heap: list[list[Any]] = []
        self.splits = 0

    def head(self) -> tuple[float, Any]:
        """The next slot, after its turn."""
        turn, slot = math.inf, None
        if self.heap:
            turn, _, slot = self.heap[0]
        if self.calls and (call := next(iter(self.calls))).queued_at < turn:
            return call.queued_at, call
        return turn, slot

    def add_split(self, slot: Any, turn: float) -> None:
        slot.entry = [turn, next(_tiebreakers), slot]
        heapq.heappush(self.heap, slot.entry)
        self.splits += 1

    def remove_split(self, slot: Any) -> None:
        slot.entry[2] = None
        slot.entry = None
        self.splits -= 1
        while self.heap and self.heap[0][2] is None:
            heapq.heappop(self.heap)
        if len(self.heap) > 2 * self.splits:
            self.drop_blanks()

    def drop_blanks(self) -> None:
        self.heap = sorted(entry for entry in self.heap if entry[2] is not None)
        self.splits = len(self.heap)

    def split_slots(self) -> list[Any]:
        return [slot for _, _, slot in self.heap.copy() if slot is not None]


class Level:
    """One priority: its queues, by the bits of the permits that may serve them."""

    __slots__ = ("idle_relief", "queues", "rejected")

    def __init__(self) -> None:
        self.rejected = 0  # jobs that were given `Overloaded`
        self.queues: dict[int, RunQueue] = {}  # never holds an empty queue
        self.idle_relief: dict[Any, None] = {}  # its idle relief permits, the longest idle first

    def add_call(self, call: Any, bits: int) -> None:
        self._queue_for(bits).calls[call] = None

    def add_split(self, slot: Any, bits: int, turn: float) -> None:
        self._queue_for(bits).add_split(slot, turn)

    def _queue_for(self, bits: int) -> RunQueue:
        queue = self.queues.get(bits)
        if queue is None:
            queue = self.queues[bits] = RunQueue()
        return queue

    def holds(self, call: Any) -> bool:
        queue = self.queues.get(call.route.bits)
        return queue is not None and call in queue.calls

    def remove(self, slot: Any, bits: int) -> None:
        """Take a slot out of its queue, if it is there."""
        queue = self.queues.get(bits)
        if queue is None:
            return
        if slot in queue.calls:
            del queue.calls[slot]
        elif slot.entry is not None:
            queue.remove_split(slot)
        if not (queue.calls or queue.heap):
            del self.queues[bits]

    def next_for(self, idle: int) -> Any:
        """The slot with the earliest turn among those that one of ``idle`` may run, or None."""
        earliest, chosen = math.inf, None
        for bits, queue in self.queues.items():
            if bits & idle:
                turn, slot = queue.head()
                if turn < earliest:
                    earliest, chosen = turn, slot
        return chosen

    def next_unseated(self, bits: int) -> Any:
        """The queue's next slot that is not for one particular worker, or None."""
        queue = self.queues.get(bits)
        if queue is None:
            return None
        slot = queue.head()[1]
        if slot.route.seat is None:
            return slot
        others = [slot for slot in queue.split_slots() if slot.route.seat is None]
        return next(iter(queue.calls or others), None)

    def rivals_for(self, bit: int, now: float, seconds: float) -> tuple[float, float]:
        """How many wait for this permit, and how long the oldest call among them has.

        Calls that are quicker than a chunk of ``seconds`` count as fewer rivals, and at least one.
        Else a flood of tiny calls would leave a map next to nothing.
        """
        rivals = backlog = 0.0
        for bits, queue in self.queues.items():
            if bits & bit:
                rivals += queue.splits
                if queue.calls:
                    age = now - next(iter(queue.calls)).queued_at
                    rivals += min(len(queue.calls), max(1.0, age / max(seconds, 1e-9)))
                    backlog = max(backlog, age)
        return rivals, backlog

    def slots(self) -> list[Any]:
        queues = list(self.queues.values())
        return [slot for queue in queues for slot in (*queue.calls, *queue.split_slots())]

    def repair(self) -> None:
        for bits, queue in list(self.queues.items()):
            queue.drop_blanks()
            if not (queue.calls or queue.heap):
                del self.queues[bits]

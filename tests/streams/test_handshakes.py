"""A channel's writer and its reader share no lock, so a wake-up could be lost between two lines.

One side is paused before one of its lines, while the other goes as far as it can. That is repeated
for every line. Wherever the pause was, every item must then arrive, with no later item or end to
set things going again.
"""

import asyncio
import contextlib
import itertools
import os
import queue
import sys
import threading
import time
from typing import ClassVar

import pytest

import aiocpu

from ..support import PACKAGE, PATIENCE, turns

STREAMS = os.path.join(PACKAGE, "streams")
ITEMS = [0, 1]
ALL_STEPS = len(ITEMS) + 1


class Bell(queue.SimpleQueue):
    """Stands in for every `SimpleQueue`, to tell exactly when a thread sleeps on one."""

    sleepers: ClassVar = {}
    race = None

    def __init__(self):
        self.unheard = []

    def put(self, item):
        # The pool's own threads ring a stream for reasons of their own, which would hide a fault.
        is_stray = item is None and threading.current_thread() is not threading.main_thread()
        if not (is_stray and self.race and self.sleepers.get(self.race.writer) is self):
            self.unheard.append(item)
            super().put(item)

    def get(self, block=True, timeout=None):
        self.sleepers[thread := threading.current_thread()] = self
        try:
            item = super().get(block, timeout)
        finally:
            del self.sleepers[thread]
        self.unheard.pop()
        return item


@pytest.fixture(autouse=True)
def _watch_the_bells(monkeypatch):
    monkeypatch.setattr(queue, "SimpleQueue", Bell)


class Race:
    """Pauses one side before its line number ``point``, counting the lines of `streams/` alone."""

    def __init__(self, paused_side, point, items, fails):
        self.writer = None
        self.has_input = asyncio.Event()
        self.was_paused = self._is_over = False
        self._paused_side, self._point, self._items, self._fails = paused_side, point, items, fails
        self._lines = itertools.count()
        self._may_step, self._may_go_on, self._may_end = Bell(), Bell(), Bell()

    def write(self, inputs=None):
        """The generator behind the channel. Each item, and the end, is a step of its own."""
        self.writer = threading.current_thread()
        yield "warm-up"  # It uses up any ring from the start, which would hide a lost one.
        self._may_step.get()
        if self._paused_side == "writer":
            self._trace_this_thread()
        for item in inputs or self._items:
            yield item
            self._may_step.get()
        if self._fails:
            raise KeyError
        self._may_end.get()

    async def run(self, items, has_head_start):
        """With a head start, the side that is not paused takes one step before the other begins."""

        async def read():
            self.has_input.set()
            assert [await anext(items) for _ in self._items] == self._items
            if self._fails:
                with pytest.raises(KeyError):
                    await anext(items)

        try:
            while not self._writer_sleeps_on():
                await asyncio.sleep(0)
            assert await anext(items) == "warm-up"
            while self._writer_sleeps_on() is not self._may_step:
                await asyncio.sleep(0)
            Bell.race = self
            await turns()
            if self._paused_side == "writer":
                reading = asyncio.create_task(read()) if has_head_start else None
                await turns()
                self._let_the_writer_run()
                reading = reading or asyncio.create_task(read())
            else:
                if has_head_start:
                    self._let_the_writer_run(steps=1)
                self._trace_this_thread()
                reading = asyncio.create_task(read())
            await turns()
            self._end_the_pauses()
            await reading
        finally:
            self._end_the_pauses()
            Bell.race = None
            self._may_end.put(None)

    async def leave(self, stream):
        """The writer is in the middle of a step, and leaving waits for it to unwind."""
        while self._writer_sleeps_on() is not self._may_step:
            await asyncio.sleep(0)
        self._may_end.put(None)
        self._trace_this_thread()
        try:
            leaving = asyncio.create_task(stream.__aexit__(None, None, None))
            await turns()
        finally:
            self._end_the_pauses()
        await leaving

    def _end_the_pauses(self):
        self._is_over = True
        sys.settrace(None)
        self._may_go_on.put(None)
        for _ in range(ALL_STEPS):
            self._may_step.put(None)

    def _let_the_writer_run(self, steps=ALL_STEPS):
        """Hold the loop still until the writer is paused, is asleep or has gone."""
        for _ in range(steps):
            self._may_step.put(None)
        deadline = time.monotonic() + PATIENCE
        while self.writer.is_alive() and not self._writer_sleeps_on():
            assert time.monotonic() < deadline
            time.sleep(0.0001)

    def _writer_sleeps_on(self):
        bell = Bell.sleepers.get(self.writer)
        is_asleep = bell and not bell.unheard and Bell.sleepers.get(self.writer) is bell
        return bell if is_asleep else None

    def _trace_this_thread(self):
        sys.settrace(self._trace)
        frame = sys._getframe()
        while frame := frame.f_back:  # These began before the tracing did.
            frame.f_trace = self._trace

    def _trace(self, frame, event, arg):
        if self._is_over:  # The thread may be kept for another stream.
            sys.settrace(None)
        elif frame.f_code.co_filename.startswith(STREAMS):
            if event == "line" and next(self._lines) == self._point:
                self._pause()
            return self._trace
        return None

    def _pause(self):
        self.was_paused = True
        if self._paused_side == "reader":
            self._let_the_writer_run()
            return
        with contextlib.suppress(queue.Empty):  # The loop may be joining this thread.
            self._may_go_on.get(timeout=0.1)


def a_stream(runtime, race, buffer):
    return runtime.stream(race.write, buffer=buffer)


def a_librarys_thread(runtime, race, buffer):
    def delegate():
        emit = aiocpu.current_worker().emit
        thread = threading.Thread(target=lambda: [emit(item) for item in race.write()])
        thread.start()
        thread.join()

    return runtime.stream(delegate, buffer=buffer)


def a_source(runtime, race, buffer):
    return runtime.pipeline(race.write(), buffer)


def a_source_before_a_batch(runtime, race, buffer):
    """The stage passes nothing on for the first item, so only the source can wake it again."""
    pipeline = runtime.pipeline(race.write(), buffer)
    return pipeline.batch(2, max_cost=1, cost=lambda batch: batch.count("warm-up")).unbatch()


def a_source_before_a_map(runtime, race, buffer):
    async def same(item):
        return item

    return runtime.pipeline(race.write(), buffer).map(same)


def a_flat_map(runtime, race, buffer):
    return runtime.pipeline([ITEMS], buffer).flat_map(race.write)


def a_transform_that_waits_for_input(runtime, race, buffer):
    async def source():
        await race.has_input.wait()
        for item in ITEMS:
            yield item
        await asyncio.Event().wait()

    pipeline = runtime.pipeline(source(), buffer)
    return pipeline.transform(lambda items: race.write(itertools.islice(items, len(ITEMS))))


def at_every_pause(block, paused_side, *, buffer, items=ITEMS, fails=False):
    async def race_at(runtime, point, has_head_start):
        race = Race(paused_side, point, items, fails)
        async with block(runtime, race, buffer) as results, asyncio.timeout(PATIENCE):
            await race.run(results, has_head_start)
        return race.was_paused

    async def main():
        async with aiocpu.Runtime(threads=1) as runtime:
            for has_head_start in (False, True):
                point = 0
                while await race_at(runtime, point, has_head_start):
                    point += 1
                assert point

    asyncio.run(main())


either_side = pytest.mark.parametrize("paused_side", ["writer", "reader"])
every_writer = pytest.mark.parametrize(
    "block",
    [
        a_stream,
        a_librarys_thread,
        a_source,
        a_source_before_a_batch,
        a_flat_map,
        a_transform_that_waits_for_input,
    ],
)


@either_side
@every_writer
def test_an_item_is_never_held_back(block, paused_side):
    at_every_pause(block, paused_side, buffer=len(ITEMS) + 1)


@either_side
@every_writer
def test_a_writer_never_sleeps_beside_room_or_input(block, paused_side):
    at_every_pause(block, paused_side, buffer=1)


@either_side
@pytest.mark.parametrize("block", [a_stream, a_source, a_source_before_a_map])
@pytest.mark.parametrize("count", [1, 2])
def test_the_end_comes_with_its_error_and_overtakes_no_item(block, paused_side, count):
    at_every_pause(block, paused_side, buffer=count + 1, items=ITEMS[:count], fails=True)


async def test_leaving_hears_of_an_end_that_comes_as_it_begins_to_wait(solo):
    for point in itertools.count():
        race = Race("reader", point, ITEMS, fails=False)
        await (stream := a_stream(solo, race, 8)).__aenter__()
        await race.leave(stream)
        assert not solo.stats().streams
        if not race.was_paused:
            break
    assert point

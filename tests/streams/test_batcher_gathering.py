"""``max_wait="auto"``: whom a batch waits for."""

import asyncio
import dataclasses

import pytest

import aiocpu
from aiocpu.streams._batchers import batch, gathering

from ..support import PATIENCE, same, started, turns


@pytest.fixture
def endless_waits(monkeypatch):
    """Any wait by the clock outlasts the test, as if after a very long batch."""
    note_answers = gathering.Auto.note_answers

    def note_a_long_batch(self, ended: batch.Batch, now):
        ended.seconds = 20 * PATIENCE
        note_answers(self, ended, now)

    monkeypatch.setattr(gathering, "LONGEST_WAIT", 10 * PATIENCE)
    monkeypatch.setattr(gathering.Auto, "note_answers", note_a_long_batch)


@dataclasses.dataclass
class Steps:
    batches: list = dataclasses.field(default_factory=list)

    def __call__(self, items):
        self.batches.append(sorted(items))
        return items


@pytest.mark.usefixtures("endless_waits")
async def test_callers_that_never_come_back_are_not_waited_for(runtime):
    async def call_and_stay(item):
        answers.put_nowait(await infer(item))
        await may_end.wait()

    answers, may_end = asyncio.Queue(), asyncio.Event()
    async with runtime.batcher(same) as infer, asyncio.TaskGroup() as group:
        for item in range(5):
            group.create_task(call_and_stay(item))
            assert await asyncio.wait_for(answers.get(), PATIENCE) == item
        may_end.set()


async def test_a_burst_is_one_batch(runtime):
    async with runtime.batcher(steps := Steps()) as infer:
        await asyncio.gather(*map(infer, range(20)))
    assert steps.batches == [list(range(20))]


@pytest.mark.usefixtures("endless_waits")
@pytest.mark.parametrize("concurrency", [None, 1])
async def test_callers_that_loop_advance_together_and_leave_by_stopping(runtime, concurrency):
    async def loop(name, count):
        for step in range(count):
            await infer(name)
            if step and name == "slow":
                await asyncio.sleep(0.005)
            await turns(name == "b")

    async with runtime.batcher(steps := Steps(), concurrency=concurrency) as infer:
        await asyncio.gather(loop("a", 2), loop("b", 4), loop("slow", 6))
    assert steps.batches == [["a", "b", "slow"]] * 2 + [["b", "slow"]] * 2 + [["slow"]] * 2


@pytest.mark.usefixtures("endless_waits")
async def test_a_caller_joins_the_next_step(solo, gate):
    async def loop(name, count):
        for _ in range(count):
            await infer(name)

    async with solo.batcher(gate, concurrency=1) as infer:
        first = await started(loop("a", 3))
        await gate.reached()
        second = await started(loop("b", 3))
        gate.open()
        await asyncio.gather(first, second)
    assert list(map(sorted, gate.arrived)) == [["a"], ["a", "b"], ["a", "b"], ["b"]]


async def test_a_looping_caller_that_stalls_holds_nobody_for_long(runtime):
    async def loop(count, then):
        for step in range(count):
            assert await infer(step) == step
        await then.wait()

    freezegun = pytest.importorskip("freezegun")
    stall, no_stall = asyncio.Event(), asyncio.Event()
    no_stall.set()
    async with runtime.batcher(same) as infer:
        with freezegun.freeze_time("2020-01-01"):  # The loop's timers never fire.
            stalled = asyncio.create_task(loop(3, stall))
            await loop(10, no_stall)
        stall.set()
        await stalled


async def test_a_short_batch_beside_another_borrows_no_cores(runtime, monkeypatch):
    def width(items):
        return [aiocpu.current_worker().native_threads]

    def note_route(self, runner, tickets, route, *others):
        asked.append(route.request.native_threads)
        begin(self, runner, tickets, route, *others)

    asked, begin = [], batch.Batch.__init__
    monkeypatch.setattr(gathering, "_SHORT_BATCH_SECONDS", PATIENCE)
    monkeypatch.setattr(batch.Batch, "__init__", note_route)
    async with runtime.batcher(width, 1) as infer:
        assert await infer(0) == 2
        assert (await asyncio.gather(infer(1), infer(2)))[1] == 1
    assert asked == [None, None, 1]

"""Whatever users' code raises, wherever it is called from, costs no worker and hangs nobody."""

import asyncio
import concurrent.futures
import logging
import threading

import pytest

import aiocpu

from ..support import PATIENCE, cancelled, same, started, turns


@pytest.fixture(params=[SystemExit, KeyboardInterrupt, GeneratorExit, asyncio.CancelledError])
def kind(request):
    return request.param


@pytest.fixture
def throw(kind):
    def throw(*_):
        raise kind

    return throw


def as_raised(kind):
    return pytest.raises(RuntimeError if kind is asyncio.CancelledError else kind)


async def test_progress(solo, kind, throw):
    with as_raised(kind):
        await solo.parallel_map(same, range(999), progress=throw)
    assert solo.stats().running == 0


async def test_on_cancel(solo, gate, kind, throw, caplog):
    def work():
        aiocpu.current_worker().on_cancel(throw)
        gate()

    task = await started(solo.run(work))
    await gate.reached()
    task.cancel()
    await turns()
    assert not task.done()
    gate.open()
    await cancelled(task)
    assert caplog.records[0].exc_info[0] is kind


@pytest.mark.parametrize("option", ["cost", "sort_key"])
async def test_a_batchers_functions(solo, kind, throw, option):
    def picky(what):
        return throw() if "bad" in what else 1

    options = {"cost": picky, "max_cost": 9} if option == "cost" else {"sort_key": picky}
    async with solo.batcher(same, **options) as infer:
        with as_raised(kind):
            await infer("bad")
        assert await infer("good") == "good"


@pytest.mark.parametrize("stage", ["cost", "unbatch"])
async def test_a_stages_functions(solo, kind, throw, stage):
    class Batch:
        __iter__ = throw

    pipeline = solo.pipeline([Batch()])
    pipeline = pipeline.batch(2, max_cost=1, cost=throw) if stage == "cost" else pipeline.unbatch()
    with as_raised(kind) as caught:
        async with pipeline as results:
            [item async for item in results]
    assert "raised in pipeline stage" in caught.value.__notes__[0]


async def test_a_done_callback(solo, gate, kind, throw, caplog):
    later = threading.Event()
    future = solo.executor().submit(gate, 1)
    future.add_done_callback(throw)
    future.add_done_callback(lambda _: later.set())
    gate.open()
    assert later.wait(PATIENCE)
    assert (await solo.run(same, 2), caplog.records[0].exc_info[0]) == (2, kind)


@pytest.mark.parametrize("name", ["aiocpu", "concurrent.futures"])
async def test_a_log_filter(solo, gate, throw, name, monkeypatch):
    monkeypatch.setattr(logging.getLogger(name), "filters", [throw])
    if name == "aiocpu":
        task = await started(solo.run(lambda: 1 / gate(0), abandon_on_cancel=True))
        await gate.reached()
        task.cancel()
        await cancelled(task)
    else:
        solo.executor().submit(gate).add_done_callback(lambda _: 1 / 0)
    gate.open()
    assert await solo.run(same, 1) == 1


async def test_the_name_of_a_function_and_the_repr_of_an_item(solo, throw):
    class Nameless:
        __name__ = property(throw)

        def __call__(self, item):
            raise concurrent.futures.BrokenExecutor

    class Unprintable(int):
        __repr__ = throw

    with pytest.raises(concurrent.futures.BrokenExecutor):
        await solo.parallel_map(Nameless(), [Unprintable()])

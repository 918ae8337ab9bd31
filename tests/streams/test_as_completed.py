import asyncio
import operator
import os

import pytest

import aiocpu

from ..support import cancelled, cpu, same, started, turns, until
from .helpers import collect


@pytest.mark.parametrize("options", [{}, {"buffer": 1}, {"chunk_size": 7, "buffer": 2}])
@pytest.mark.parametrize("count", [0, 1, 1000])
async def test_every_item_comes_once_with_its_index(runtime, count, options):
    pairs = await collect(runtime.as_completed(operator.add, range(count), [5] * count, **options))
    assert sorted(pairs) == [(i, i + 5) for i in range(count)]


async def test_results_pass_a_stalled_item(runtime, gate):
    async with runtime.as_completed(lambda i: gate(i) if i == 300 else i, range(999)) as results:
        assert len({await anext(results) for _ in range(998)}) == 998
        gate.open()
        assert [pair async for pair in results] == [(300, 300)]


async def test_a_stalled_reader_bounds_what_runs(solo):
    ran = []
    async with solo.as_completed(ran.append, range(999), buffer=4) as results:
        for taken in range(2):
            await until(lambda: len(ran) >= 5 + taken and not solo.stats().running)
            assert await solo.run(len, ran) == 5 + taken
            await anext(results)


async def test_the_first_error_follows_what_had_finished_and_stops_the_rest(solo):
    seen, ran = [], []
    with pytest.raises(ZeroDivisionError) as caught:
        async with solo.as_completed(lambda i: ran.append(i) or 1 / (i - 3), range(99)) as results:
            async for index, _ in results:
                seen.append(index)
    assert (seen, ran) == ([0, 1, 2], [0, 1, 2, 3])
    assert "item 3" in caught.value.__notes__[0]


@pytest.mark.parametrize("isolate", [False, True])
async def test_errors_can_be_results(runtime, isolate):
    block = runtime.as_completed(int, "1x3", return_exceptions=True, isolate=isolate)
    results = dict(await collect(block))
    assert (results[0], type(results[1]), results[2]) == (1, ValueError, 3)


async def test_it_takes_the_options_of_a_map(duo):
    assert await collect(duo.as_completed(cpu, [0], mode="low")) == [(0, *duo.topology.little)]
    ((_, pid),) = await collect(duo.as_completed(lambda _: os.getpid(), [0], isolate=True))
    assert pid != os.getpid()


@pytest.mark.parametrize("abandon", [False, True])
async def test_leaving_waits_for_the_running_item_and_starts_no_other(solo, gate, abandon):
    task = await started(collect(solo.as_completed(gate, range(9), abandon_on_cancel=abandon)))
    await gate.reached()
    task.cancel()
    await turns()
    assert task.done() == abandon
    gate.open()
    await cancelled(task)
    await solo.run(int)
    assert gate.arrived == [0]


async def test_an_error_that_nobody_reads_is_logged(solo, caplog):
    ran = []
    async with solo.as_completed(lambda i: ran.append(i) or 1 / i, [1, 0]):
        await until(lambda: len(ran) == 2 and not solo.stats().running)
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


async def test_only_entering_can_be_refused(pair, gate):
    async with aiocpu.Runtime(topology=pair, max_pending=0, max_queue_wait=0.005) as runtime:
        async with runtime.as_completed(same, range(9), buffer=1) as results:
            await until(lambda: not runtime.stats().running)
            busy = await started(runtime.broadcast(gate))
            with pytest.raises(aiocpu.Overloaded):
                await collect(runtime.as_completed(same, [1]))
            reading = await started(asyncio.gather(*(anext(results) for _ in range(9))))
            await asyncio.sleep(0.05)  # Nothing announces a deadline that should not apply.
            gate.open()
            assert len(set(await reading)) == 9
        await busy


async def test_closing_the_runtime_runs_all_that_was_accepted(runtime):
    async with runtime.as_completed(same, range(500), buffer=2) as results:
        await runtime.aclose()
        assert len([pair async for pair in results]) == 500


async def test_mistakes_are_named(runtime):
    with pytest.raises(TypeError, match="at least one iterable"):
        runtime.as_completed(same)
    with pytest.raises(ValueError, match="buffer=0"):
        runtime.as_completed(same, [], buffer=0)
    with pytest.raises(TypeError, match="async with"):
        aiter(block := runtime.as_completed(same, [1]))
    await collect(block)
    with pytest.raises(RuntimeError, match="entered before"):
        await collect(block)

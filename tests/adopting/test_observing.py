"""What `stats`, `observe` and `diagnose` tell of running functions."""

import asyncio
import hashlib
import sys
import threading
import time

import pytest

import aiocpu
from aiocpu._system import is_running
from aiocpu._workers.monitor import diagnosis

from ..support import PATIENCE, linux_only, own_threads, same, started, until

needs_the_gil = pytest.mark.skipif(
    not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="needs a GIL"
)


def fetch(gate):
    gate()


def parse(may_end):
    while not may_end.is_set():
        sum(range(1000))


def digest(may_end, data=bytes(1 << 24)):
    while not may_end.is_set():
        hashlib.sha256(data)


def logged(caplog, words):
    return [record.getMessage() for record in caplog.records if words in record.getMessage()]


async def test_stats_name_the_running_function_and_its_age(solo, gate):
    before = time.perf_counter()
    call = await started(solo.run(fetch, gate))
    await gate.reached()
    (first,), (second,) = solo.stats().workers, solo.stats().workers
    assert (first.function, first.relief) == ("fetch", False)
    assert 0 < first.running_seconds <= second.running_seconds <= time.perf_counter() - before
    gate.open()
    await call
    await until(lambda: not solo.stats().workers[0].busy)
    (idle,) = solo.stats().workers
    assert (idle.function, idle.running_seconds) == (None, 0)


async def test_stats_count_an_open_batchers_items(solo, gate):
    async with solo.batcher(gate, max_size=2, max_wait=None) as call:
        results = asyncio.gather(*map(call, range(5)))
        await gate.reached()
        (stats,) = solo.stats().batchers
        assert (stats, stats.pending, stats.batches) == (call.stats(), 3, 0)
        gate.open()
    assert await results == [*range(5)]
    assert (call.stats().batches, call.stats().items, solo.stats().batchers) == (3, 5, ())


async def test_an_observer_hears_of_each_chunk_with_its_wait(solo, gate):
    chunks = []
    with solo.observe(chunks.append):
        busy = await started(solo.run(fetch, gate))
        waiting = await started(solo.parallel_map(abs, range(900), priority="high"))
        await gate.reached()
        began = time.perf_counter()
        await asyncio.sleep(0.002)
        waited = time.perf_counter() - began
        gate.open()
        await asyncio.gather(busy, waiting)
    await solo.run(int)
    first, second, *_ = chunks
    assert (first.function, first.priority, first.items) == ("fetch", "normal", 1)
    assert (second.function, second.priority) == ("abs", "high")
    assert min(first.run_seconds, second.wait_seconds) >= waited
    assert sum(chunk.items for chunk in chunks) == 901


async def test_an_observer_outlasts_restarts_and_its_first_error_is_logged(pair, caplog):
    runtime, chunks = aiocpu.Runtime(topology=pair), []
    with runtime.observe(lambda chunk: 1 / 0), runtime.observe(chunks.append):
        for i in range(2):
            async with runtime:
                assert await runtime.run(same, i) == i
    assert (len(chunks), len(logged(caplog, "observer"))) == (2, 1)


@pytest.mark.parametrize("how", ["option", "debug mode"])
async def test_a_stuck_call_is_logged_once_with_its_stack(pair, gate, how, caplog, monkeypatch):
    monkeypatch.setattr(diagnosis, "STUCK_SECONDS", 0.02)
    asyncio.get_running_loop().set_debug(how == "debug mode")
    async with aiocpu.Runtime(topology=pair, diagnose=how == "option") as runtime:
        calls = [await started(runtime.run(fetch, gate))]
        await until(lambda: logged(caplog, "seems stuck"))
        calls.append(await started(runtime.run(gate)))
        await until(lambda: len(logged(caplog, "seems stuck")) == 2)
        gate.open()
        await asyncio.gather(*calls)
    first, second = logged(caplog, "seems stuck")
    assert first.startswith(f"fetch ({__file__}:")
    assert f'It is at:\n  File "{__file__}"' in first
    assert "in fetch\n    gate()" in first
    assert "fetch" not in second


async def test_a_chunk_whose_items_go_on_is_not_stuck(pair, gate, caplog, monkeypatch):
    def tick(_):
        is_over.wait(0.001)

    monkeypatch.setattr(diagnosis, "STUCK_SECONDS", 0.5)
    is_over = threading.Event()
    async with aiocpu.Runtime(topology=pair, diagnose=True) as runtime:
        items = range(1000 * PATIENCE)
        mapped = await started(runtime.parallel_map(tick, items, chunk_size=len(items)))
        stuck = await started(runtime.run(fetch, gate))
        await until(lambda: logged(caplog, "seems stuck"))
        is_over.set()
        gate.open()
        await asyncio.gather(mapped, stuck)
    assert [line.split()[0] for line in logged(caplog, "seems stuck")] == ["fetch"]


@linux_only
@needs_the_gil
async def test_the_function_that_holds_the_gil_is_named_and_its_neighbour_is_not(pair, caplog):
    may_end = threading.Event()
    async with aiocpu.Runtime(topology=pair, diagnose=True) as runtime:
        calls = asyncio.gather(runtime.run(digest, may_end), runtime.run(parse, may_end))
        try:
            await until(lambda: logged(caplog, "holds the GIL"))
        finally:
            may_end.set()
        await calls
    assert [line.split()[0] for line in logged(caplog, "holds the GIL")] == ["parse"]
    assert "isolate=True" in caplog.text


@linux_only
async def test_a_victim_that_has_had_more_cpu_than_the_holder_is_not_blamed(gate):
    threads = [threading.Thread(target=gate) for _ in range(3)]
    for thread in threads:
        thread.start()
    await gate.reached(3)
    victim, holder, sleeper = (thread.native_id for thread in threads)
    await until(lambda: not any(map(is_running, (victim, holder, sleeper))))
    records = {
        victim: diagnosis._Record(used=0.05, free=0.02),
        holder: diagnosis._Record(used=0.02),
        sleeper: diagnosis._Record(used=0.0001),
    }
    used = {victim: 0.012, holder: 0.004, sleeper: 0.0001}
    assert diagnosis._likeliest_holder(records, used) == holder


@linux_only
@needs_the_gil
async def test_a_loop_that_holds_the_gil_is_not_blamed_on_a_worker(pair, caplog):
    may_end = threading.Event()
    async with aiocpu.Runtime(topology=pair, diagnose=True) as runtime:
        call = await started(runtime.run(digest, may_end))
        end = time.thread_time() + 10 * diagnosis._HOLDING_SECONDS
        while time.thread_time() < end:
            sum(range(1000))
        may_end.set()
        await call
    assert not logged(caplog, "holds the GIL")


async def test_nothing_is_diagnosed_unless_asked_and_closing_ends_it(pair):
    asyncio.get_running_loop().set_debug(False)
    for diagnose in (False, True):
        async with aiocpu.Runtime(topology=pair, diagnose=diagnose) as runtime:
            await runtime.run(int)
            assert len(runtime._observers) == diagnose
        assert not (runtime._observers or own_threads())

"""What a call is granted, on real workers. tests/sched/test_wide.py has the fine print."""

import asyncio
import dataclasses
import json
import sys

import pytest

import aiocpu
from aiocpu._workers.monitor.readings import NOTHING_SEEN, Readings

from ..support import cancelled, cores, mask, needs_pins, started, turns, until


def width(*_):
    return aiocpu.current_worker().native_threads


def grant(*_):
    worker = aiocpu.current_worker()
    return worker.native_threads, worker.cpus, mask()


@needs_pins
@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("asked", [2, 3, sys.maxsize, 10**30, "auto", " Auto"])
async def test_a_wide_call_has_its_cores_and_the_next_call_has_one(narrow, asked, isolate):
    both = narrow.topology.allowed
    for _ in range(2):
        assert await narrow.run(grant, native_threads=asked, isolate=isolate) == (2, both, {*both})
        count, cpus, held = await narrow.run(grant, isolate=isolate)
        assert (count, len(cpus), held) == (1, 1, {*cpus})


async def test_it_is_inherited_like_priority(pair):
    async with aiocpu.Runtime(topology=pair, native_threads=2) as runtime:
        assert await runtime.run(width) == 2
        assert await runtime.run(width, threads=1) == 1
        with runtime.power(native_threads=1), runtime.power("high"):
            assert await asyncio.create_task(runtime.run(width)) == 1
            assert await runtime.run(width, native_threads=2) == 2
        assert await asyncio.wrap_future(runtime.executor().submit(width)) == 2
        assert await runtime.run(width, priority="low") == 2


@pytest.mark.parametrize("asked", [2, "auto"])
async def test_maps_stages_and_batchers_take_it(runtime, asked):
    assert await runtime.parallel_map(width, [0], native_threads=asked) == [2]
    async with runtime.pipeline([0]).map(width, native_threads=asked) as results:
        assert [result async for result in results] == [2]
    async with runtime.batcher(lambda _: [width()], native_threads=asked) as infer:
        assert await infer(0) == 2


async def test_work_that_is_split_already_has_one_core_a_piece(pair):
    async with aiocpu.Runtime(topology=pair, native_threads=2) as runtime:
        assert await runtime.broadcast(width) == [1, 1]
        assert set(await runtime.parallel_for(width, 8, strategy="static")) == {1}
        assert list(await runtime.map_array(lambda x: x * width(), [1, 1])) == [1, 1]
        with pytest.raises(TypeError, match="'native_threads'"):
            await runtime.parallel_for(width, 8, native_threads=2)


async def test_a_count_waits_for_its_cores_and_later_calls_wait_for_it(runtime, gate):
    order = []
    first = await started(runtime.run(gate))
    await gate.reached()
    wide = await started(runtime.run(order.append, "wide", native_threads=2))
    later = await started(runtime.run(order.append, "later"))
    await runtime.run(order.append, "urgent", priority="high")
    assert runtime.stats().pending == 2
    gate.open()
    await asyncio.gather(first, wide, later)
    assert order == ["urgent", "wide", "later"]


async def test_cancelling_a_waiting_wide_call_frees_what_was_kept_for_it(runtime, gate):
    first = await started(runtime.run(gate))
    wide = await started(runtime.run(gate, native_threads=2))
    later = await started(runtime.run(int))
    wide.cancel()
    await cancelled(wide)
    await later
    gate.open()
    await first
    assert gate.arrived == [None]


async def test_a_wide_call_that_fails_gives_its_cores_back(runtime):
    for asked in (2, "auto"):
        with pytest.raises(ZeroDivisionError):
            await runtime.run(divmod, 1, 0, native_threads=asked)
        assert await runtime.run(width, native_threads="auto") == 2


async def test_nothing_waits_for_the_extra_cores_of_auto(runtime, gate, monkeypatch):
    # The gate stands for a call that computes. One that is seen to sleep gives up its cores.
    monkeypatch.setattr(Readings, "look", lambda *_: NOTHING_SEEN)
    lone = await started(runtime.run(lambda: gate(width()), native_threads="auto"))
    await gate.reached()
    assert await runtime.run(width, native_threads="auto") == 1
    assert sorted((w.native_threads, w.busy) for w in runtime.stats().workers) == [
        (0, False),
        (2, True),
    ]
    gate.open()
    assert await lone == 2


async def test_a_wide_map_and_batcher_run_one_at_a_time_on_two_cores(runtime, gate):
    async with runtime.batcher(gate, 2, 0, native_threads=2) as infer:
        calls = [await started(infer(i)) for i in range(3)]
        await gate.reached()
        await turns()
        gate.open()
        await asyncio.gather(*calls)
    assert gate.arrived == [[0], [1, 2]]
    counts = await runtime.parallel_map(
        lambda _: aiocpu.current_worker().count, range(9), native_threads=2
    )
    assert set(counts) == {1}


async def test_a_quota_cuts_it(pair):
    topology = dataclasses.replace(pair, quota=1.5)
    async with aiocpu.Runtime(topology=topology, pin="core") as runtime:
        assert [await runtime.run(width, native_threads=n) for n in (2, "auto")] == [1, 1]


async def test_stats_and_traces_show_it(narrow, gate, tmp_path):
    with narrow.trace(path := tmp_path / "trace.json"):
        wide = await started(narrow.run(gate, native_threads=2))
        await gate.reached()
        stats = narrow.stats()
        gate.open()
        await wide
        await narrow.run(int)
    helper, leader = sorted(stats.workers, key=lambda worker: worker.native_threads)
    assert (leader.native_threads, leader.held_by, stats.running) == (2, None, 1)
    assert (helper.native_threads, helper.held_by, helper.busy) == (0, leader.name, True)
    await until(lambda: not any(worker.busy for worker in narrow.stats().workers))
    assert all(worker.busy_seconds > 0 for worker in narrow.stats().workers)
    bars = [e["args"] for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X"]
    assert [(bar.get("native_threads"), bar.get("cpus")) for bar in bars] == [
        (2, cores(2)),
        (None, None),
    ]


@pytest.mark.parametrize("bad", [0, -1, 1.5, True, "all", "2", ""])
async def test_a_bad_value_is_named(runtime, bad):
    for attempt in (aiocpu.Runtime, runtime.power, lambda **o: runtime.batcher(list, **o)):
        with pytest.raises((TypeError, ValueError), match=f"native_threads={bad!r}.*Pass"):
            attempt(native_threads=bad)

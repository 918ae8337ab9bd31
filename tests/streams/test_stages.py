"""filter, flat_map and transform, and unbatching what runs code."""

import asyncio
import contextlib
import contextvars
import itertools
import os
import queue
import random
import threading

import numpy as np
import pytest

import aiocpu

from ..support import PATIENCE, cancelled, cpu, same, started, turns, until
from .helpers import Counting, collect, same_async


def repeat(number):
    for _ in range(number % 4):
        yield number


async def repeat_async(number):
    for item in repeat(number):
        await asyncio.sleep(0)
        yield item


async def listed_async(number):
    return list(repeat(number))


def repeat_by_emit(number):
    for item in repeat(number):
        aiocpu.current_worker().emit(item)


def triples(items):
    held = []
    for item in items:
        held.append(item)
        if len(held) == 3:
            yield held
            held = []
    if held:
        yield held


async def triples_async(items):
    held = []
    async for item in items:
        held.append(item)
        if len(held) == 3:
            yield held
            held = []
    if held:
        yield held


def on_loop(fn):
    async def wrapper(item):
        for each in fn(item):
            yield each

    return wrapper


both_kinds = pytest.mark.parametrize("kind", [same, on_loop], ids=["threaded", "on-loop"])


@pytest.mark.parametrize(
    ("test", "options"), [(same, {}), (same_async, {"concurrency": 3}), (same, {"isolate": True})]
)
async def test_filter_passes_on_the_items_themselves(runtime, test, options):
    items = [[1], [], "a", 0, None, [2]] * 9
    kept = await collect(runtime.pipeline(items).filter(test, **options))
    assert list(map(id, kept)) == [id(item) for item in items if item]


async def test_filter_skips_an_item_whose_answer_has_no_truth(runtime, caplog):
    pipeline = runtime.pipeline([1, 2, 1]).filter(np.ones, on_error="skip", name="loud")
    assert await collect(pipeline) == [1, 1]
    assert "'loud' skips item 1" in caplog.text


@pytest.mark.parametrize("fn", [repeat, repeat_async, listed_async, repeat_by_emit])
@pytest.mark.parametrize(("buffer", "concurrency"), [(1, 1), (1, 3), (64, 2)])
async def test_flat_map_keeps_the_order(runtime, fn, buffer, concurrency):
    pipeline = runtime.pipeline(range(200), buffer).flat_map(fn, concurrency=concurrency)
    assert await collect(pipeline) == [item for i in range(200) for item in repeat(i)]


@both_kinds
async def test_an_items_context_variables_reach_no_other_item(solo, kind):
    variable = contextvars.ContextVar("variable")

    def mark(item):
        yield variable.get()
        variable.set(item)
        yield variable.get()

    variable.set("entry")
    seen = await collect(solo.pipeline(range(3)).flat_map(kind(mark)))
    assert (seen, variable.get()) == (["entry", 0, "entry", 1, "entry", 2], "entry")


async def test_flat_map_in_companions(runtime):
    pids = await collect(runtime.pipeline([2]).flat_map(lambda n: [os.getpid()] * n, isolate=True))
    assert len(pids) == 2 and os.getpid() not in pids
    assert await collect(runtime.pipeline([3]).flat_map(range, isolate=True)) == [0, 1, 2]


async def test_unordered_flat_map_passes_a_stalled_item(runtime, gate):
    pipeline = runtime.pipeline(range(99), 2).flat_map(
        lambda i: [gate(i) if i == 9 else i] * 2, concurrency=2, ordered=False
    )
    async with pipeline as results:
        assert 9 not in [await anext(results) for _ in range(196)]
        gate.open()
        assert [item async for item in results] == [9, 9]


@both_kinds
@pytest.mark.parametrize("on_error", ["raise", "skip"])
async def test_a_flat_maps_error_follows_what_it_gave(runtime, kind, on_error, caplog):
    def inverses(number):
        yield from (1 // each for each in (1, number))

    seen = []
    pipeline = runtime.pipeline([1, 0, 1]).flat_map(
        kind(inverses), on_error=on_error, concurrency=2, name="invert"
    )
    try:
        async with pipeline as results:
            async for item in results:
                seen.append(item)
    except ZeroDivisionError as error:
        seen += error.__notes__
    note = "aiocpu: raised in pipeline stage 'invert', on item 1: 0"
    assert seen == [1, 1, 1] + ([note] if on_error == "raise" else [1, 1])
    assert (pipeline.stats().stages[1].errors, len(caplog.records)) == (1, on_error == "skip")


@pytest.mark.parametrize("stage", ["flat_map", "transform", "unbatch"])
@pytest.mark.parametrize("route", ["break", "cancel", "later error"])
async def test_an_endless_generator_is_bounded_off_the_loop_and_closed(solo, stage, route, caplog):
    counting, source = Counting(), solo.pipeline([0], buffer=4)
    if stage == "unbatch":
        pipeline = source.map(counting).unbatch()
    else:
        pipeline = getattr(source, stage)(counting)

    async def consume():
        async with pipeline.map(lambda i: 1 / (i < 12 or route != "later error")) as results:
            await until(lambda: counting.made >= 4 + 4 + 5 and not solo.stats().running)
            assert await solo.run(lambda: counting.made) == 13 or route == "later error"
            if route == "cancel":
                asyncio.current_task().cancel()
            async for _ in results:
                if route == "break":
                    break

    (outcome,) = await asyncio.gather(consume(), return_exceptions=True)
    expected = {"cancel": asyncio.CancelledError, "later error": ZeroDivisionError}
    assert type(outcome) is expected.get(route, type(None))
    assert counting.threads == {counting.closed_on} != {threading.current_thread()}
    assert (solo.stats().streams, caplog.records) == (0, [])


async def test_a_generator_that_is_unbatched_runs_in_the_mode_of_its_stage(duo):
    pipeline = duo.pipeline([2]).map(lambda n: map(cpu, range(n)), mode="low").unbatch()
    assert await collect(pipeline) == [*duo.topology.little] * 2


async def test_plain_and_other_batches_mix(solo):
    batches = [[0, 1], range(2, 4), iter([4, 5]), (6,), [], iter([7])]
    assert await collect(solo.pipeline(batches, 1).unbatch()) == list(range(8))


@pytest.mark.parametrize("fn", [triples, triples_async])
@pytest.mark.parametrize("buffer", [1, 64])
@pytest.mark.parametrize("count", [0, 2, 301])
async def test_transform_keeps_state_and_flushes(solo, fn, buffer, count):
    pipeline = solo.pipeline(iter(range(count)), buffer).map(same).transform(fn).map(same)
    assert await collect(pipeline) == list(triples(range(count)))


async def test_transform_holds_no_core_and_no_item_while_it_waits(solo):
    feed = queue.SimpleQueue()
    source = iter(lambda: feed.get(timeout=PATIENCE), None)
    async with solo.pipeline(source).transform(itertools.accumulate) as results:
        for total in range(1, 30):
            feed.put(await solo.run(same, 1))
            assert await anext(results) == total
        feed.put(None)


async def test_a_transform_that_returns_stops_the_stages_before_it(runtime):
    counting = Counting()
    pipeline = runtime.pipeline(counting()).map(same).transform(lambda x: itertools.islice(x, 3))
    async with pipeline as results:
        assert [item async for item in results] == [0, 1, 2]
        await until(lambda: counting.closed_on)


@pytest.mark.parametrize("fn", [triples, triples_async])
async def test_an_earlier_error_reaches_a_transform_in_place_of_the_end(runtime, fn, caplog):
    pipeline = runtime.pipeline([1, 1, 1, 1, 0]).map(lambda i: 1 // i).transform(fn).transform(fn)
    with pytest.raises(ZeroDivisionError) as caught:
        async with pipeline as results:
            await anext(results)
    assert len(caught.value.__notes__) == 1
    assert [stage.items for stage in pipeline.stats().stages[2:]] == [1, 0]
    assert not caplog.text


async def test_a_transform_may_catch_it_to_flush_and_it_still_reaches_the_consumer(runtime):
    def total(items):
        held = 0
        with contextlib.suppress(ZeroDivisionError):
            for item in items:
                held += item
        yield held

    async with runtime.pipeline([1, 1, 0]).map(lambda i: 1 // i).transform(total) as results:
        assert await anext(results) == 2
        with pytest.raises(ZeroDivisionError):
            await anext(results)


async def test_a_transform_may_raise_another_error_for_it(runtime):
    def parse(items):
        try:
            yield from items
        except ZeroDivisionError as error:
            raise KeyError from error

    with pytest.raises(KeyError) as caught:
        await collect(runtime.pipeline([1, 0]).map(lambda i: 1 / i).transform(parse))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


async def test_a_transform_that_returns_early_does_not_fail_for_unread_items(runtime, gate):
    def first(items):
        yield gate(next(items))

    pipeline = runtime.pipeline([1, 1, 0]).map(lambda i: 1 // i).transform(first)
    task = await started(collect(pipeline))
    await until(lambda: pipeline.stats().stages[1].errors)
    await turns()
    gate.open()
    assert await task == [1]


@pytest.mark.parametrize("stage", ["map", "flat_map"])
async def test_an_error_stops_earlier_stages_and_is_logged_while_a_sibling_runs(
    duo, gate, stage, caplog
):
    def work(item):
        if item:
            return [gate()]
        assert has_sibling.wait(PATIENCE)
        raise ValueError("the first failed")

    counting, has_sibling = Counting(), threading.Event()
    async with getattr(duo.pipeline(counting()), stage)(work, concurrency=2):
        await gate.reached()
        has_sibling.set()
        await until(lambda: counting.closed_on)
        asyncio.get_running_loop().call_later(0.01, gate.open)
    assert caplog.text.count("ValueError: the first failed") == 1


async def test_an_error_that_meets_leaving_is_logged(solo, gate, caplog, monkeypatch):
    monkeypatch.setattr("aiocpu.streams._pipelines.stages.flat_map.glimpse", lambda _: gate(""))
    async with solo.pipeline([0]).flat_map(lambda item: [1 / item]):
        await gate.reached()
        asyncio.get_running_loop().call_later(0.01, gate.open)
    assert caplog.text.count("ZeroDivisionError") == 1


async def test_a_stage_whose_task_never_begins_gives_up_its_thread(solo):
    others = asyncio.all_tasks()
    async with (pipeline := solo.pipeline([1]).flat_map(repeat)):
        for task in asyncio.all_tasks() - others:
            task.cancel()
    assert (solo.stats().streams, len(pipeline.stats().stages)) == (0, 2)


async def test_a_refused_pipeline_keeps_no_place(pair):
    async with aiocpu.Runtime(topology=pair, max_streams=1) as runtime:
        for _ in range(20):
            with pytest.raises(aiocpu.Overloaded):
                await collect(runtime.pipeline([1]).flat_map(repeat).flat_map(repeat))
            assert await collect(runtime.stream(repeat, 1)) == [1]


async def test_an_async_function_in_flat_map_is_like_a_plain_one(runtime, caplog):
    async def given(item):
        return item

    for fn in (same, given):
        pipeline = runtime.pipeline([[1], None, 5, [2]]).flat_map(fn, on_error="skip", name="f")
        assert await collect(pipeline) == [1, 2]
        assert all(stage.name.startswith("f") for stage in pipeline.stats().stages[1:])
    assert caplog.text.count("returned 5, which is not iterable") == 2


async def test_a_transform_that_drains_its_input_and_returns_does_not_hide_an_error(runtime):
    for _ in range(20):
        with pytest.raises(ZeroDivisionError):
            await collect(runtime.pipeline([1, 0]).map(lambda i: 1 / i).transform(sorted))


async def test_leaving_does_not_flush(runtime, gate):
    flushed = []

    def framer(items):
        yield from items
        flushed.append(True)

    async def source():
        yield 1
        await asyncio.Event().wait()

    async with runtime.pipeline(source()).transform(framer) as results:
        await anext(results)
    assert not flushed


async def test_a_transforms_error_names_its_stage(runtime):
    def faulty(items):
        yield next(items)
        raise KeyError

    async with runtime.pipeline(range(999)).transform(faulty) as results:
        assert await anext(results) == 0
        with pytest.raises(KeyError) as caught:
            await anext(results)
    assert "faulty" in caught.value.__notes__[0]


@pytest.mark.parametrize("stage", ["flat_map", "transform"])
async def test_leaving_waits_for_a_running_step(solo, gate, stage):
    task = await started(collect(getattr(solo.pipeline([1]), stage)(lambda _: map(gate, "ab"))))
    await gate.reached()
    task.cancel()
    await turns()
    assert not task.done()
    gate.open()
    await cancelled(task)
    assert gate.arrived == ["a"]


@pytest.mark.parametrize("stage", ["flat_map", "transform"])
async def test_closing_the_runtime_ends_it_with_an_error(runtime, stage, monkeypatch, caplog):
    monkeypatch.setattr("aiocpu._workers.threads.stream_pool.CLOSING_SECONDS", 0.01)
    counting = Counting()
    task = await started(collect(getattr(runtime.pipeline([1]), stage)(counting)))
    await until(lambda: counting.made)
    await runtime.aclose()
    with pytest.raises(aiocpu.RuntimeClosed):
        await task
    assert counting.closed_on and not caplog.records


async def test_random_chains_give_what_plain_python_does(duo):
    rng = random.Random(8)
    for _ in range(40):
        expected, in_order = list(range(60)), True
        pipeline = duo.pipeline(iter(expected), buffer=rng.choice([1, 3, 64]))
        for _ in range(rng.randint(1, 4)):
            mode, ordered = rng.choice([None, "low", "high"]), rng.random() < 0.7
            options = {"mode": mode, "ordered": ordered, "concurrency": rng.randint(1, 3)}
            stage = rng.choice(["filter", "flat_map", "transform"])
            if stage == "filter":
                pipeline = pipeline.filter(lambda i: i % 5, **options)
                expected = [i for i in expected if i % 5]
            elif stage == "flat_map":
                fn = rng.choice([repeat, repeat_async, listed_async, repeat_by_emit])
                pipeline = pipeline.flat_map(fn, **options)
                expected = [item for i in expected for item in repeat(i)]
            else:
                fn = rng.choice([triples, triples_async])
                pipeline = pipeline.transform(fn, mode=mode).unbatch()
            in_order &= ordered or stage == "transform"
        results = await collect(pipeline)
        assert (results if in_order else sorted(results)) == expected


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda p: p.filter(None), "not callable"),
        (lambda p: p.filter(repeat_async), "flat_map"),
        (lambda p: p.filter(lambda item: listed_async(item)), "functools.partial"),
        (lambda p: p.filter(repeat), "always true"),
        (lambda p: p.flat_map(lambda item: repeat_async(item)), "functools.partial"),
        (lambda p: p.flat_map(abs), "returned 1, which is not iterable"),
        (lambda p: p.flat_map(repeat, size=1), "size"),
        (lambda p: p.transform(triples, concurrency=2), "concurrency"),
        (lambda p: p.transform(triples, isolate=True), "isolate"),
        (lambda p: p.transform(listed_async), "does not yield"),
        (lambda p: p.transform(sum), "not iterable"),
    ],
)
async def test_mistakes_are_named(runtime, build, words):
    with pytest.raises(TypeError, match=words):
        await collect(build(runtime.pipeline([1])))

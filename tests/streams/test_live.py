"""`latest`, the buffers of single stages, and the default bound in bytes."""

import asyncio
import dataclasses
import itertools
import queue
import types

import numpy as np
import pytest

from aiocpu.streams._channel.scale import DEFAULT_BYTES, DEFAULT_ITEMS, size_of

from ..support import same, turns, until
from .helpers import Counting, collect, same_async

FRAME = np.broadcast_to(np.uint8(0), (1080, 1920, 3))  # It says 6 MB, and takes one byte.
FIT = DEFAULT_BYTES // FRAME.nbytes


def each(items):
    yield from items


async def each_async(items):
    async for item in items:
        yield item


def stages(pipeline):
    return pipeline.stats().stages


async def settled(pipeline):
    """Every stage has been waiting for room for a while."""
    counts = None
    while counts != (counts := [stage.items for stage in stages(pipeline)]):
        await asyncio.sleep(0.05)
    await until(lambda: stages(pipeline)[0].blocked_seconds)
    return [stage.items for stage in stages(pipeline)]


@pytest.mark.parametrize("kind", ["map", "async", "filter", "flat_map", "transform", "fork"])
@pytest.mark.parametrize("buffer", [None, 1])
async def test_latest_takes_the_newest_item_and_never_holds_up_the_source(
    runtime, gate, kind, buffer
):
    async def on_the_loop(item):
        return await asyncio.to_thread(gate, item)

    camera = queue.SimpleQueue()
    source = runtime.pipeline(iter(camera.get, None), buffer)
    pipeline = {
        "map": lambda: source.map(gate, latest=True),
        "async": lambda: source.map(on_the_loop, latest=True),
        "filter": lambda: source.filter(gate, latest=True),
        "flat_map": lambda: source.flat_map(lambda item: [gate(item)], latest=True),
        "transform": lambda: source.transform(lambda items: map(gate, items), latest=True),
        "fork": lambda: source.fork(gate, same, latest=True).map(max),
    }[kind]()
    async with pipeline as results:
        camera.put(1)
        await gate.reached()
        for frame in range(2, 1001):
            camera.put(frame)
        await until(lambda: stages(pipeline)[1].dropped == 998)
        camera.put(None)
        gate.open()
        assert [item async for item in results] == [1, 1000]
    assert (stages(pipeline)[1].items, stages(pipeline)[1].dropped) == (2, 998)


async def test_behind_latest_few_results_wait_for_a_slow_reader(runtime):
    async def camera():
        for frame in range(500):
            yield frame
            await asyncio.sleep(0)

    pipeline = runtime.pipeline(camera()).map(same_async, latest=True).map(same_async)
    async with pipeline as results:
        await until(lambda: stages(pipeline)[0].items == 500)
        seen = [item async for item in results]
    assert seen == sorted(seen) and len(seen) <= 5 and seen[-1] == 499
    assert len(seen) + stages(pipeline)[1].dropped == 500


async def test_under_latest_an_error_still_follows_the_last_item(runtime):
    def camera():
        yield from range(100)
        raise OSError

    seen = []
    with pytest.raises(OSError):
        await runtime.pipeline(camera()).map(seen.append, latest=True).run()
    assert seen[-1] == 99


@pytest.mark.parametrize(
    ("add", "held"),
    [
        (lambda p, **o: p.map(same, **o), 3),
        (lambda p, **o: p.map(same_async, **o), 3),
        (lambda p, **o: p.filter(lambda _: True, **o), 3),
        (lambda p, **o: p.flat_map(lambda item: [item], **o), 2),
        (lambda p, **o: p.transform(each, **o), 2),
        (lambda p, **o: p.batch(1, **o), 2),
        (lambda p, **o: p.batch(1).unbatch(**o), 2),
    ],
)
async def test_a_stages_own_buffer_overrides_the_pipelines(runtime, add, held):
    pipeline = add(runtime.pipeline(Counting()(), buffer=10), buffer=2)
    async with pipeline as results:
        await until(lambda: stages(pipeline)[-1].items >= held)
        assert (await settled(pipeline))[-1] == held
        await anext(results)


@pytest.mark.parametrize(
    "add",
    [
        lambda p: p.map(same),
        lambda p: p.map(same_async),
        lambda p: p.flat_map(lambda item: [item]),
        lambda p: p.transform(each),
        lambda p: p.transform(each_async),
        lambda p: p.batch(2).unbatch(),
        lambda p: p.fork(same, same),
    ],
)
async def test_by_default_large_items_are_bounded_in_bytes(runtime, add):
    pipeline = add(runtime.pipeline(itertools.repeat(FRAME)))
    async with pipeline as results:
        await anext(results)
        assert (await settled(pipeline))[0] <= 4 * FIT + 4


async def test_a_stage_that_makes_large_items_of_small_ones_is_bounded_from_its_start(runtime):
    pipeline = runtime.pipeline(range(1000)).map(lambda _: FRAME, concurrency=2)
    async with pipeline as results:
        await anext(results)
        await until(lambda: stages(pipeline)[1].items >= FIT + 3)
        assert (await settled(pipeline))[1] == FIT + 3


async def test_a_buffer_that_is_given_counts_items_alone(runtime):
    pipeline = runtime.pipeline(itertools.repeat(FRAME), buffer=40)
    async with pipeline as results:
        await until(lambda: stages(pipeline)[0].items == 40)
        await anext(results)


async def test_after_a_huge_item_small_ones_get_the_whole_buffer_again(runtime):
    huge = types.SimpleNamespace(nbytes=1 << 40)
    pipeline = runtime.pipeline(itertools.chain([huge], itertools.count())).map(same)
    async with pipeline as results:
        for _ in range(400):
            await anext(results)
        await until(lambda: stages(pipeline)[0].items == 400 + 2 * DEFAULT_ITEMS + 1)


def test_items_say_their_size_in_several_ways():
    @dataclasses.dataclass(slots=True)
    class Shot:
        picture: object

    class Picture:
        width, height = 1920, 1080

    class Broken:
        nbytes = property(lambda self: 1 / 0)

    endless = []
    endless.append(endless)
    for item in (FRAME, (1, FRAME), {"a": [FRAME]}, Shot(FRAME), Picture(), bytes(FRAME.nbytes)):
        assert size_of(item) == FRAME.nbytes
    assert size_of(types.SimpleNamespace(a={"m": [(1, FRAME)]})) == FRAME.nbytes
    assert size_of({**dict.fromkeys(range(40), 1), "last": FRAME}) == FRAME.nbytes
    assert size_of([FRAME] * 1000) == 1000 * FRAME.nbytes
    assert list(map(size_of, [Broken(), endless, object(), np.ndarray, Shot])) == [0] * 5


@pytest.mark.parametrize("options", [{"buffer": 0}, {"buffer": "2"}, {"latest": "no"}])
async def test_a_bad_option_is_named(runtime, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        runtime.pipeline([]).map(same, **options)


async def test_run_counts_the_items_and_raises_a_stages_error(runtime):
    seen = []
    assert await runtime.pipeline(range(200)).map(seen.append).run() == len(seen) == 200
    with pytest.raises(ZeroDivisionError):
        await runtime.pipeline([1, 0]).map(lambda number: 1 / number).run()


async def test_a_block_that_is_never_read_says_so(runtime, caplog):
    assert await collect(runtime.pipeline([])) == []
    assert not caplog.records
    async with runtime.pipeline(range(3)).map(same):
        await turns()
    assert "pipeline.run()" in caplog.text

import asyncio
import functools
import itertools
import sys

import pytest

import aiocpu
from aiocpu import Topology, Window
from aiocpu._work import inputs
from aiocpu.streams._channel import channel

from ..support import linux_only, run_script, same, until


def endless():
    yield from itertools.count()


DEEP = functools.reduce(lambda inner, _: [inner], range(3000), [])


@pytest.mark.parametrize(
    "make",
    [lambda: itertools.repeat(2), lambda: itertools.count(2), lambda: itertools.cycle([2, 3])],
)
@pytest.mark.parametrize("finite", [list, iter])
async def test_itertools_endless_iterators_end_with_the_others_as_in_map(runtime, make, finite):
    assert await runtime.parallel_map(pow, finite([1, 2, 3]), make()) == list(
        map(pow, [1, 2, 3], make())
    )
    assert await runtime.parallel_map(pow, make(), finite([1, 2])) == list(map(pow, make(), [1, 2]))


@pytest.mark.parametrize("count", [0, 1023, 1024, 1025, 5000])
async def test_iterators_of_one_length_are_read_whole(runtime, count):
    columns = iter(range(count)), itertools.repeat(1, count)
    assert await runtime.parallel_map(max, *columns) == [max(i, 1) for i in range(count)]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ([1, 2], endless()), "unequal lengths"),
        (lambda: (endless(), iter([1, 2])), "unequal lengths"),
        (lambda: (iter(range(1024)), iter(range(1025))), "unequal lengths"),
        (lambda: ([1, 2], itertools.cycle([])), r"unequal lengths \[2, 0\]"),
        (lambda: ([1, 2], itertools.repeat(2, 3)), "unequal lengths"),
        (lambda: (itertools.count(), itertools.repeat(1)), "never ends.*pipeline"),
        (lambda: (endless(),), "more than 5,000 items.*pipeline"),
        (lambda: (range(10**12),), "more than 1,000,000,000 items"),
        (lambda: (range(10**30),), "more than 1,000,000,000 items"),
    ],
)
async def test_endless_or_huge_iterables_are_refused(runtime, monkeypatch, make, words):
    monkeypatch.setattr(inputs, "MAX_LISTED", 5000)
    ran = []
    with pytest.raises(ValueError, match=words):
        await runtime.parallel_map(lambda *args: ran.append(args), *make())
    assert not ran
    assert len(await runtime.parallel_map(same, iter(range(5000)))) == 5000


async def test_an_object_that_is_read_by_index_ends_at_its_length(runtime):
    class Dataset:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            assert index < 3
            return index

    assert await runtime.parallel_map(same, Dataset()) == [0, 1, 2]


async def test_a_generators_own_memory_error_arrives_as_it_is(runtime):
    with pytest.raises(MemoryError):
        await runtime.parallel_map(len, (bytearray(size) for size in (1, sys.maxsize // 2)))


async def test_an_async_source_that_never_waits_lets_the_loop_turn(runtime):
    async def eager():
        while True:
            yield 1

    pipeline = runtime.pipeline(eager(), buffer=sys.maxsize)
    async with pipeline as results:
        await anext(results)
        assert pipeline.stats().stages[0].items < 10_000


@linux_only
def test_a_generator_that_exhausts_memory_is_refused():
    assert "filled the memory" in run_script("""
        import asyncio, itertools, resource, aiocpu

        async def main():
            async with aiocpu.Runtime() as runtime:
                size = int(open_file.read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (size + (200 << 20),) * 2)
                try:
                    await runtime.parallel_map(len, (bytes(9999) for _ in itertools.count()))
                except ValueError as error:
                    print(error)

        with open("/proc/self/statm") as open_file:
            asyncio.run(main())
    """)


def scratch(shape):
    aiocpu.current_worker().scratch(shape, "u1")


@pytest.mark.parametrize(
    "use",
    [
        lambda runtime: Window(10**30),
        lambda runtime: Window(10**12).split(10**12),
        lambda runtime: Window(10**9, 10**9, 10**9).tiles(1),
        lambda runtime: Window(4).tiles(endless()),
        lambda runtime: runtime.parallel_for(same, (10**9, 10**9, 10**9), tile=1),
        lambda runtime: runtime.run(scratch, itertools.repeat(1)),
        lambda runtime: runtime.run(int, threads=-(10**5000)),
        lambda runtime: runtime.run(int, priority=DEEP),
        lambda runtime: runtime.power(cpus=itertools.repeat(0)),
        lambda runtime: runtime.reconfigure(cpus=endless()),
        lambda runtime: aiocpu.Runtime(topology=Topology.synthetic(big=range(9000))).start(),
    ],
)
async def test_absurd_arguments_are_refused(runtime, use):
    with pytest.raises(ValueError, match=r"(Pass|Ask|Stay|Choose) "):
        await use(runtime)


@pytest.mark.parametrize(
    "damage",
    [
        {"version": DEEP},
        {"tiers": DEEP},
        {"soc": DEEP},
        {"tiers": ["0-65535"] * 10**5},
        {"tiers": ["0-65535"] * 10**4},
        {"tiers": itertools.repeat([])},
        {"quota": 10**400},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_an_absurd_stored_topology_is_refused(damage):
    with pytest.raises(aiocpu.TopologyError):
        Topology.from_dict(Topology.synthetic(big=[0]).to_dict() | damage)


@pytest.mark.parametrize("most", [sys.maxsize, 10**400], ids=["maxsize", "larger"])
async def test_a_huge_number_means_no_limit(pair, most):
    async def later(item):
        return item

    settings = {"threads": most, "max_pending": most, "rotate_every": most, "native_threads": most}
    async with aiocpu.Runtime("rand_high", topology=pair, **settings) as runtime:
        assert await runtime.parallel_map(same, range(3), chunk_size=most) == [0, 1, 2]
        assert await runtime.parallel_for(same, 3, tile=most, threads=most) == [Window(3)]
        assert (await runtime.map_array(same, [1], chunk_size=most)).tolist() == [1]
        pipeline = runtime.pipeline(iter(range(3)), buffer=most).map(same, concurrency=most)
        pipeline = pipeline.map(later, concurrency=most).batch(most, most).unbatch()
        async with pipeline as results:
            assert [item async for item in results] == [0, 1, 2]
        limits = {"max_cost": most, "cost": len, "max_pending": most, "sort_key": abs}
        async with runtime.batcher(same, most, 0, **limits) as infer:
            assert await asyncio.gather(infer(2), infer(1)) == [2, 1]


async def test_an_unlimited_buffer_does_not_fill_with_an_endless_source(runtime, monkeypatch):
    monkeypatch.setattr(channel, "MAX_BUFFER", 500)
    pipeline = runtime.pipeline(endless(), buffer=sys.maxsize).map(same)
    async with pipeline:
        await until(lambda: [stage.items for stage in pipeline.stats().stages] == [1001, 501])
        await until(lambda: pipeline.stats().stages[0].blocked_seconds > 0.05)
        assert pipeline.stats().stages[0].items == 1001


async def test_endless_results_fail_their_batch(runtime):
    async with runtime.batcher(lambda items: endless(), max_size=1) as infer:
        with pytest.raises(ValueError, match="too many results"):
            await infer(1)

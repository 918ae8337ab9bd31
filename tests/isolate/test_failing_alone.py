"""Each item runs at most once, and fails alone."""

import asyncio
import functools
import itertools
import logging
import os
import threading
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import aiocpu
from aiocpu._isolate.errors import Unpicklable
from aiocpu._isolate.parent import companion

from ..support import IS_WINE, cores, until
from . import ways
from .systems import posix_only
from .ways import DEADLY_WAYS, ENDLESS_WAYS, HARMLESS_WAYS, WAYS


class Trial:
    def __init__(self, folder, plan):
        self.plan, self.log = plan, folder
        for path in folder.glob("*.log"):
            path.unlink()
        self.fn = functools.partial(ways.work, self.log)
        self.items = [ways.make_item(number, way) for number, way in enumerate(plan)]
        self.options = {"isolate": True, "timeout": 1 if ENDLESS_WAYS.keys() & plan else None}

    def runs(self):
        return ways.noted(self.log)

    def check_runs(self):
        assert self.runs() == [n for n, way in enumerate(self.plan) if not way or WAYS[way][1]]

    def check(self, results):
        self.check_runs()
        for number, (way, result) in enumerate(zip(self.plan, results, strict=True)):
            if way is None:
                assert result == ways.good_result(number)
                continue
            assert type(result) is WAYS[way][2], (way, result)
            if not way.startswith("raises"):
                assert f"(item {number})" in " ".join(
                    [str(result), *vars(result).get("__notes__", ())]
                )

    def map(self, blocking, chunk_size):
        options = {"chunk_size": chunk_size, "return_exceptions": True, **self.options}
        self.check(blocking.parallel_map(self.fn, self.items, **options))

    async def stage(self, runtime, **options):
        stage = runtime.pipeline(self.items).map(
            self.fn, on_error="skip", **options, **self.options
        )
        async with stage as results:
            kept = [result async for result in results]
        self.check_runs()
        assert kept == [ways.good_result(n) for n, way in enumerate(self.plan) if way is None]


def alone_at(position, way, count):
    return [way if number == position else None for number in range(count)]


@pytest.mark.parametrize("way", HARMLESS_WAYS)
def test_at_every_position_and_chunk_size(way, blocking, tmp_path):
    for position, chunk_size in itertools.product(range(5), (None, 1, 2, 3, 4, 5)):
        Trial(tmp_path, alone_at(position, way, 5)).map(blocking, chunk_size)


@pytest.mark.parametrize("way", DEADLY_WAYS)
def test_a_death_first_in_the_middle_and_last_in_its_chunk(way, blocking, tmp_path):
    plan = [way, None, None, None, way, None, None, None, way, None]
    Trial(tmp_path, plan[3:6] if IS_WINE and way != "exits" else plan).map(blocking, 3)


@pytest.mark.parametrize("way", ENDLESS_WAYS)
def test_a_timeout_in_the_middle_of_a_chunk(way, blocking, tmp_path):
    Trial(tmp_path, alone_at(1, way, 3)).map(blocking, 3)


@pytest.fixture(scope="module")
def lasting():
    with aiocpu.Runtime(topology=aiocpu.Topology.synthetic(big=cores(2))) as runtime:
        yield runtime


@settings(max_examples=4 if IS_WINE else 25, suppress_health_check=list(HealthCheck))
@given(
    count=st.integers(1, 60),
    harmless=st.lists(st.tuples(st.integers(0, 59), st.sampled_from(list(HARMLESS_WAYS)))),
    deadly=st.lists(st.tuples(st.integers(0, 59), st.sampled_from(list(DEADLY_WAYS))), max_size=1),
    chunk_size=st.none() | st.integers(1, 60),
    is_stage=st.booleans(),
)
def test_any_mixture(lasting, tmp_path, count, harmless, deadly, chunk_size, is_stage):
    failing = {position % count: way for position, way in harmless + deadly}
    trial = Trial(tmp_path, [failing.get(number) for number in range(count)])
    if is_stage:
        asyncio.run(trial.stage(lasting, concurrency=2))
    else:
        trial.map(lasting.blocking, chunk_size)


async def test_every_way_in_one_stage(runtime, tmp_path, caplog):
    plan = [each for way in WAYS for each in (None, None, way)]
    await Trial(tmp_path, plan).stage(runtime, concurrency=2)
    errors = [record.exc_info[0] for record in caplog.records if record.levelno == logging.WARNING]
    assert errors == [error for _, _, error in WAYS.values()]


async def test_as_completed_gives_each_error_its_own_index(runtime, tmp_path):
    trial = Trial(tmp_path, [each for way in (*HARMLESS_WAYS, "exits") for each in (way, None)])
    options = {"chunk_size": 7, "return_exceptions": True, **trial.options}
    async with runtime.as_completed(trial.fn, trial.items, **options) as results:
        by_index = {index: result async for index, result in results}
    trial.check([by_index[index] for index in range(len(trial.items))])


@pytest.mark.parametrize("way", [*HARMLESS_WAYS, "is killed", "dies as it loads"])
def test_an_error_that_is_not_captured_names_its_item_and_repeats_nothing(way, blocking, tmp_path):
    trial = Trial(tmp_path, alone_at(3, way, 6))
    with pytest.raises(WAYS[way][2]) as caught:
        blocking.parallel_map(trial.fn, trial.items, chunk_size=6, isolate=True)
    assert "aiocpu: raised by work on item 3" in caught.value.__notes__
    runs = trial.runs()
    assert runs == list(range(len(runs)))
    assert len(runs) >= 3 if way == "result cannot be loaded" else len(runs) in (3, 4)


def test_results_survive_a_crash_however_full_the_journal_was(blocking):
    def numbers(count):
        return lambda number: ways.die() if number == count else float(number)

    count = 250_000  # At 9 bytes each, they fill it once.
    results = blocking.parallel_map(
        numbers(count), range(count + 2), chunk_size=count + 2, isolate=True, return_exceptions=True
    )
    assert isinstance(results.pop(count), aiocpu.WorkerCrashed)
    assert results == [*range(count), count + 1]


def test_a_chunk_that_is_cut_while_it_loads_shrinks(blocking):
    items = [*range(300), *(ways.LoadsAs(ways.dawdle) for _ in range(400))]
    assert blocking.parallel_map(bool, items, isolate=True) == [
        False,
        *[True] * 299,
        *[False] * 400,
    ]


def test_items_that_turn_large_are_not_all_pickled_at_once():
    pickled, most = [], []

    class Large:
        def __reduce__(self):
            pickled.append(threading.get_ident())
            return len, (bytes(500_000),)

    with aiocpu.Runtime() as runtime, runtime.observe(lambda _: most.append(len(pickled))):
        items = [*range(300), *(Large() for _ in range(300))]
        results = runtime.blocking.parallel_map(abs, items, isolate=True, threads=1)
    assert results == [*range(300), *[500_000] * 300]
    assert next(count for count in most if count) <= 6


def test_an_item_that_dies_as_it_loads_costs_few_companions(blocking):
    items = [*range(30_000), ways.LoadsAs(ways.die), *range(9_000)]
    with mock.patch.object(companion, "launch", wraps=companion.launch) as launch:
        results = blocking.parallel_map(abs, items, isolate=True, return_exceptions=True)
    assert isinstance(results.pop(30_000), aiocpu.WorkerCrashed)
    assert results == [*range(30_000), *range(9_000)]
    assert launch.call_count <= 9


def test_a_result_is_taken_as_its_item_left_it(blocking):
    seen = []
    results = blocking.parallel_map(
        lambda n: seen.append(n) or seen, range(3), chunk_size=3, isolate=True
    )
    assert results == [[0], [0, 1], [0, 1, 2]]


def test_results_keep_their_exact_types(blocking):
    class Text(str):
        pass

    values = [
        True,
        1,
        1 << 200,
        -0.0,
        "\ud800é",
        b"",
        bytearray(b"a"),
        (),
        (1, Text("a")),
        [1],
        [b"a"],
    ]
    values += [Text("a"), "a" * 3_000_000, ("a" * 3_000_000, 1), None, 1j]
    results = blocking.parallel_map(lambda value: value, values, chunk_size=99, isolate=True)
    assert repr(results) == repr(values)
    assert [*map(type, results), type(results[8][1])] == [*map(type, values), Text]


@pytest.mark.parametrize(
    ("load", "error", "words"),
    [(ways.explode, ValueError, "could not be loaded"), (ways.die, aiocpu.WorkerCrashed, "before")],
)
def test_a_function_that_cannot_be_loaded_fails_the_job_not_each_item(blocking, load, error, words):
    cargo = ways.LoadsAs(load)
    with pytest.raises(error, match=words):
        blocking.parallel_map(lambda _: cargo, range(999), isolate=True, return_exceptions=True)
    assert blocking.run(abs, -1, isolate=True) == 1


def test_an_error_that_cannot_be_formatted_does_not_kill_its_companion(blocking):
    (error,) = blocking.parallel_map(
        lambda _: ways.throw(ways.Touchy("why")), [0], isolate=True, return_exceptions=True
    )
    assert (type(error), error.args) == (ways.Touchy, ("why",))


def test_a_group_of_errors_keeps_its_awkward_members(blocking):
    class Awkward(Exception):
        def __init__(self, code, detail):
            super().__init__(f"{code} {detail}")

    def work():
        raise ExceptionGroup("both", [Awkward(1, "a"), ExceptionGroup("inner", [KeyError(2)])])

    with pytest.raises(ExceptionGroup, match="both") as caught:
        blocking.run(work, isolate=True)
    first, inner = caught.value.exceptions
    assert (type(first), first.args, inner.exceptions[0].args) == (Awkward, ("1 a",), (2,))
    assert f'File "{__file__}"' in str(caught.value.__cause__)


def test_the_variable_that_cannot_be_pickled_is_found_behind_helpers_and_methods(blocking):
    connection = threading.Lock()

    def helper():
        return connection

    class Service:
        def serve(self):
            pass

    service = Service()
    service.lock = connection
    for fn, words in (
        (lambda: helper(), "'connection', which helper"),
        (service.serve, "self.lock"),
    ):
        with pytest.raises(TypeError, match=words):
            blocking.run(fn, isolate=True)


@posix_only("needs fork")
def test_a_child_that_an_item_forks_does_not_run_the_later_items(blocking, tmp_path):
    log = tmp_path / "log"

    def work(number):
        with open(log, "a") as file:
            file.write(f"{number}")
        if number == 0 and (child := os.fork()):
            os.waitpid(child, 0)

    blocking.parallel_map(work, range(3), chunk_size=3, isolate=True)
    assert log.read_text() == "012"


async def test_a_stuck_item_holds_back_neither_earlier_results_nor_later_items(runtime, tmp_path):
    def work(number):
        if number == 500:
            ways.wait_for(tmp_path / "go")
        ways.note(tmp_path, number)

    await runtime.broadcast(ways.wait_for, tmp_path, isolate=True)
    done = []
    task = asyncio.create_task(
        runtime.parallel_map(work, range(2000), isolate=True, progress=done.append)
    )
    try:
        await until(lambda: sum(done) == 1999)
    finally:
        (tmp_path / "go").touch()
    await task
    assert ways.noted(tmp_path) == list(range(2000))


async def test_in_a_batch_what_cannot_travel_fails_alone_and_a_crash_fails_all(solo, tmp_path):
    plan = [None, "cannot be sent", "cannot be loaded", "result cannot be sent", None]
    trial = Trial(tmp_path, [*plan, "result cannot be loaded", None])
    work = trial.fn
    async with solo.batcher(lambda items: map(work, items), 7, 60, isolate=True) as batch:
        results = await asyncio.gather(*map(batch, trial.items), return_exceptions=True)
        trial.check_runs()
        expected = [
            WAYS[way][2] if way else type(ways.good_result(n)) for n, way in enumerate(trial.plan)
        ]
        assert list(map(type, results)) == expected
        trial = Trial(tmp_path, alone_at(3, "exits", 7))
        results = await asyncio.gather(*map(batch, trial.items), return_exceptions=True)
        assert set(map(type, results)) == {aiocpu.WorkerCrashed}
        assert trial.runs() == [0, 1, 2, 3]


def test_an_isolated_executor_outlives_a_crash():
    with aiocpu.Runtime() as runtime, runtime.executor(isolate=True) as executor:
        futures = [executor.submit(fn) for fn in (os.getpid, ways.die, threading.Lock, os.getpid)]
        errors = [type(future.exception()) for future in futures]
        assert errors == [type(None), aiocpu.WorkerCrashed, Unpicklable, type(None)]
        assert os.getpid() not in (futures[0].result(), futures[3].result())
        assert executor.submit(int, "ff", base=16).result() == 255
        assert list(executor.map(lambda a, b: a * b, [2, 3], [4, 5])) == [8, 15]

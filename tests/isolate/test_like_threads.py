"""An isolated job gives the result that it would on threads, or an error."""

import asyncio
import collections
import decimal
import functools
import os
import random
import sys
import threading
import time

import numpy as np
import pytest

import aiocpu

from ..native.watching import in_fresh_process, same_as
from ..streams.helpers import collect
from ..support import PATIENCE, require, started, until
from . import ways

MAKERS = [random.Random, np.random.default_rng, np.random.RandomState]


def isolated(blocking, fn, *args):
    return blocking.run(fn, *args, isolate=True)


def draw(generator):
    return generator.random()


# Writes to copies


class Tally:
    def __init__(self):
        self.counts = collections.Counter()

    def add(self, item):
        self.counts[item] += 1


class Last:
    _item = None

    def keep(self, item):
        self._item = item


def writers():
    array, large, results, total = np.zeros(4), np.zeros(1 << 20), [], 0

    def add_up(item):
        nonlocal total
        total += item

    def write_last(item):
        large[-1] = item == 3

    methods = results.append, Tally().add, Last().keep
    return [lambda i: array.__setitem__(i, 1), add_up, write_last, *methods]


def test_a_job_that_only_writes_to_what_it_captured_raises(blocking):
    for fn in writers():
        with pytest.raises(ValueError, match=r"that it captured and returned only None.*share"):
            blocking.parallel_map(fn, range(4), isolate=True)
        with pytest.raises(ValueError, match="change is lost"):
            isolated(blocking, fn, 3)


async def test_so_does_one_that_writes_to_its_items_whatever_runs_it(solo):
    async def batched():
        async with solo.batcher(lambda items: list(map(list.clear, items)), isolate=True) as clear:
            await clear([1])

    for job in (
        solo.run(np.ndarray.sort, np.array([2, 1]), isolate=True),
        solo.parallel_map(list.clear, [[], [], [1]], isolate=True),
        collect(solo.as_completed(list.clear, [[1], []], isolate=True)),
        collect(solo.pipeline([[], [1]]).map(list.clear, isolate=True)),
        batched(),
    ):
        with pytest.raises(ValueError, match="changed its argument"):
            await job


def test_a_job_with_results_or_without_changes_is_left_alone(blocking, tmp_path):
    cache, table, shared = {}, {"a": {1, 2}, "b": np.ones(99_999)}, aiocpu.share(np.zeros(9))
    remember = functools.cache(lambda item: item)

    def find(item):
        cache[item] = True
        return item if item == 8 else None

    def save(item):
        (tmp_path / str(remember(item))).write_text(str(len(table["b"])))
        shared[item] = 1

    assert blocking.parallel_map(find, range(9), isolate=True) == [None] * 8 + [8]
    assert blocking.parallel_map(save, range(9), isolate=True) == [None] * 9
    assert shared.all()


def test_errors_that_are_returned_are_no_results(blocking):
    found = []
    with pytest.raises(ValueError, match="change is lost"):
        blocking.parallel_map(
            lambda i: found.append(1 / i), range(4), isolate=True, return_exceptions=True
        )


def test_a_librarys_caches_are_no_change_but_its_data_is(blocking):
    require("pandas")
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"v": range(5)}, index=pandas.date_range("2020", periods=5))

    class Scale:
        factor = functools.cached_property(lambda self: 2)

    def read(scale):
        frame.loc["2020-01-02":].v.resample("2D").sum() * scale.factor

    assert isolated(blocking, read, Scale()) is None
    for write in (lambda: frame.insert(0, "w", 1), lambda: frame.iloc.__setitem__((0, 0), 7)):
        with pytest.raises(ValueError, match="change is lost"):
            isolated(blocking, write)


# Random numbers


@pytest.mark.parametrize("make", MAKERS, ids=lambda f: f.__name__)
def test_a_captured_generator_raises_and_an_argument_advances(blocking, make):
    generator, twin = make(1), make(1)
    assert isolated(blocking, lambda: bool(generator))  # Holding one is no fault.
    for fn in (generator.random, lambda: generator.random()):
        with pytest.raises(ValueError, match=r"has captured.*draws repeat"):
            isolated(blocking, fn)
    draws = [
        isolated(blocking, draw, generator),
        isolated(blocking, functools.partial(draw, generator=generator)),
        *blocking.parallel_map(lambda item: draw(item["rng"]), [{"rng": generator}], isolate=True),
        draw(generator),
    ]
    assert draws == [draw(twin) for _ in range(4)]


def test_a_generator_that_items_share_raises_and_one_for_each_does_not(blocking):
    def draw_or_die(generator):
        return draw(generator) if generator else os._exit(1)

    generators = np.random.default_rng(0).spawn(6)
    options = {"isolate": True, "chunk_size": 4, "return_exceptions": True}
    first = blocking.parallel_map(draw_or_die, [None, *generators], **options)
    assert len({*first, *blocking.parallel_map(draw_or_die, generators, **options)}) == 13
    with pytest.raises(ValueError, match="draws repeat"):
        blocking.parallel_map(draw_or_die, generators[:1] * 6, **options)


async def test_a_draw_from_an_argument_that_is_used_meanwhile_raises(solo, tmp_path):
    def wait_and_draw(generator):
        (tmp_path / "begun").touch()
        ways.wait_for(tmp_path / "go")
        return draw(generator)

    task = await started(solo.run(wait_and_draw, generator := random.Random(0), isolate=True))
    await until((tmp_path / "begun").exists)
    draw(generator)
    (tmp_path / "go").touch()
    with pytest.raises(ValueError, match="other items or calls"):
        await task


def test_a_crash_does_not_take_back_earlier_items_draws(blocking):
    def draw_or_crash(number, generator):
        return os._exit(1) if number == 2 else generator.random()

    generators = np.random.default_rng(0).spawn(3)
    drawn = blocking.parallel_map(
        draw_or_crash, range(3), generators, isolate=True, return_exceptions=True, chunk_size=3
    )
    assert drawn[0] != generators[0].random()


def test_a_quasi_random_sequence_goes_on(blocking):
    require("scipy")
    qmc = pytest.importorskip("scipy.stats.qmc")
    engine, twin = qmc.Halton(1, seed=0), qmc.Halton(1, seed=0)
    assert [isolated(blocking, draw, engine) for _ in "ab"] == [twin.random() for _ in "ab"]
    with pytest.raises(ValueError, match="draws repeat"):
        isolated(blocking, engine.random)


def test_a_seed_sequence_does_not_spawn_the_same_child_twice(blocking):
    def spawn(sequence):
        return sequence.spawn(1)[0].spawn_key

    sequence = np.random.SeedSequence(0)
    assert [isolated(blocking, spawn, sequence) for _ in range(2)] == [(0,), (1,)]


def test_a_librarys_own_generator_is_not_cloned(blocking):
    for fn in (random.random, np.random.rand):
        assert isolated(blocking, fn) != isolated(blocking, fn)


def test_what_a_module_seeds_does_not_repeat(blocking, tmp_path, monkeypatch):
    (tmp_path / "dice.py").write_text(
        "import random\n"
        "random.seed(0)\n"
        "seeded, unseeded = random.Random(0), random.Random()\n"
        "def roll(name): return globals()[name].random()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    roll = __import__("dice").roll
    assert isolated(blocking, roll, "random") != random.Random(0).random()
    assert isolated(blocking, roll, "unseeded") != isolated(blocking, roll, "unseeded")
    with pytest.raises(ValueError, match=r"dice\.seeded"):
        isolated(blocking, roll, "seeded")
    del sys.modules["dice"]


# Settings


def test_decimal_settings_travel_and_do_not_stay(blocking):
    def compute():
        return decimal.Decimal(2) / 3, decimal.Decimal(1) / 0

    with decimal.localcontext(prec=3, rounding=decimal.ROUND_DOWN, traps=[]):
        assert isolated(blocking, compute) == compute()
    with pytest.raises(decimal.DivisionByZero):
        isolated(blocking, compute)


@pytest.mark.skipif(np.__version__ < "2.1", reason="threads do not inherit them either")
def test_numpys_settings_travel_and_do_not_stay(blocking):
    with np.errstate(under="raise"), pytest.raises(FloatingPointError):
        isolated(blocking, np.exp, -1000)
    with np.printoptions(precision=2):
        assert isolated(blocking, str, np.array([1 / 3])) == "[0.33]"
    assert isolated(blocking, lambda: str(np.exp([-1000, -1]))) == "[0.         0.36787944]"


@in_fresh_process(needs=["torch"])
async def test_pytorchs_dtype_travels_and_does_not_stay():
    import torch

    async with aiocpu.Runtime(threads=1) as runtime:
        for dtype in (torch.float64, torch.float32):
            torch.set_default_dtype(dtype)
            same_as((await runtime.run(torch.ones, 1, isolate=True)).dtype, dtype)


# A stage's state


class Tracker:
    seen = 0

    def __call__(self, frame):
        self.seen += 1
        return self.seen, os.getpid(), aiocpu.current_worker().cpu.id


class Camera(asyncio.Queue):
    async def __aiter__(self):
        while True:
            yield await self.get()

    async def step(self, results, frame=None):
        self.put_nowait(frame)
        return await asyncio.wait_for(anext(results), PATIENCE)


async def test_a_serial_stage_keeps_one_state_whichever_core_is_free(runtime, gate):
    camera = Camera()
    async with runtime.pipeline(camera).map(Tracker(), isolate=True) as results:
        first, pid, cpu = await camera.step(results)
        async with runtime.power(cpus=[cpu]):
            other = await started(runtime.run(gate))
        await gate.reached()
        second, same_pid, other_cpu = await camera.step(results)
        gate.open()
        await other
        assert (first, second, same_pid) == (1, 2, pid)
        assert other_cpu != cpu
        assert len(set(await runtime.broadcast(os.getpid, isolate=True))) == 2


async def test_a_worker_whose_companion_is_borrowed_takes_another(runtime, gate, tmp_path):
    def track(path):
        if path:
            ways.announce_and_hang(path)
        return aiocpu.current_worker().cpu.id

    camera = Camera()
    async with runtime.pipeline(camera).map(track, isolate=True, kill_on_cancel=True) as results:
        cpu = await camera.step(results)
        with runtime.power(cpus=[cpu]):
            other = await started(runtime.run(gate))
            await gate.reached()
            camera.put_nowait(tmp_path)
            await until((tmp_path / "pid").exists)
            gate.open()
            await other
            pid = await asyncio.wait_for(runtime.run(os.getpid, isolate=True), PATIENCE)
        assert pid != int((tmp_path / "pid").read_text())


async def test_two_serial_stages_do_not_share_a_process(runtime):
    def add_pid(pids):
        return *pids, os.getpid()

    pipeline = runtime.pipeline(camera := Camera()).map(add_pid, isolate=True)
    async with pipeline.map(add_pid, isolate=True) as results:
        pids = await camera.step(results, ())
    assert len(set(pids)) == 2
    assert set(await runtime.broadcast(os.getpid, isolate=True)) == set(pids)


@pytest.mark.parametrize("has_state", [False, True])
async def test_a_stage_outlives_another_jobs_crash(solo, has_state):
    camera = Camera()
    async with solo.pipeline(camera).map(Tracker() if has_state else str, isolate=True) as results:
        await camera.step(results)
        with pytest.raises(aiocpu.WorkerCrashed):
            await solo.run(os._exit, 1, isolate=True)
        assert (await camera.step(results))[0] == (2 if has_state else "N")


async def test_a_stage_fails_if_its_state_is_lost(solo):
    track, camera = Tracker(), Camera()
    pipeline = solo.pipeline(camera).map(
        lambda dies: os._exit(1) if dies else track(0), isolate=True, on_error="skip"
    )
    async with pipeline as results:
        await camera.step(results)
        camera.put_nowait(True)
        with pytest.raises(aiocpu.WorkerCrashed, match="held the state of"):
            await camera.step(results)


def test_closing_waits_for_the_threads_that_a_function_has_started(tmp_path, monkeypatch):
    def save():
        time.sleep(0.5)
        (tmp_path / "saved").touch()

    monkeypatch.setattr("aiocpu._isolate.parent.companion._EXIT_SECONDS", 0.3)
    with aiocpu.Runtime(threads=1) as runtime:
        isolated(runtime.blocking, lambda: threading.Thread(target=save).start())
    assert (tmp_path / "saved").exists()

"""A split that would change `map_array`'s answer is noticed, and no other is."""

import logging

import numpy as np
import pytest

import aiocpu
from aiocpu._work.arrays.timings import Timings

from ..support import PATIENCE
from .array_functions import DATA, DEPENDENT, INDEPENDENT
from .test_array_answers import Recorded, same_as

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X = np.random.default_rng(0).normal(size=(400, 9))


@pytest.fixture(scope="module")
def blocking():
    with aiocpu.Runtime() as runtime:
        yield runtime.blocking


def cases(functions):
    for number, (kind, make) in enumerate(DATA.items()):
        x = make(np.random.default_rng(number), [(6000, 16), (400, 250), (50_000, 2)][number % 3])
        yield from ((f"{name}, {kind}", fn, x) for name, fn in functions.items())


def test_under_one_in_a_hundred_independent_functions_is_called_whole(blocking, caplog):
    caplog.set_level(logging.INFO, "aiocpu")
    alarms = {}
    for name, fn, x in cases(INDEPENDENT):
        caplog.clear()
        blocking.map_array(fn, x.copy("K"), chunk_size=len(x) // 4)
        alarms[name] = bool(caplog.records)
    assert sum(alarms.values()) < 0.01 * len(alarms), [name for name in alarms if alarms[name]]


def test_under_three_in_a_hundred_dependent_functions_give_a_wrong_answer(blocking):
    is_wrong = {}
    for name, fn, x in cases(DEPENDENT):
        try:
            found = blocking.map_array(fn, x.copy("K"), chunk_size=len(x) // 4)
            is_wrong[name] = not np.allclose(found, fn(x.copy("K")), atol=1e-6, equal_nan=True)
        except ValueError:
            is_wrong[name] = "in place" not in name
    assert sum(is_wrong.values()) < 0.03 * len(is_wrong), [n for n in is_wrong if is_wrong[n]]


@pytest.mark.parametrize("name", ["fill with the mean", "fill a marker", "flag outliers"])
def test_a_single_rare_element_is_found(blocking, name):
    x = np.random.default_rng(0).random((5000, 40))
    x[3777, 5] = {"fill with the mean": np.nan, "fill a marker": -999, "flag outliers": 1.7}[name]
    lengths = []
    found = blocking.map_array(
        lambda p: lengths.append(len(p)) or DEPENDENT[name](p), x, chunk_size=500
    )
    same_as(found, DEPENDENT[name](x))
    assert lengths[-1] == len(x)


@pytest.mark.parametrize(
    ("fn", "x", "options"),
    [
        (lambda x: x - x.mean(), X.T, {"axis": 1}),
        (lambda x: x.cumsum(), np.arange(400), {}),
        (lambda x: x - x.min(), np.arange(400).astype("M8[D]"), {}),
        (lambda x: np.gradient(np.gradient(x, axis=0), axis=0), X, {"halo": 1}),
        (lambda x: np.roll(x, 1, axis=0), X, {"halo": 1}),
        (lambda x: x[::-1], X[:, 0].astype(object), {}),
        (lambda x: x / x.max(), X, {"progress": lambda done: None}),
        (lambda x: x / x.max(), X, {"out": np.empty_like(X)}),
        (lambda x: np.convolve(x, np.ones(50), "same")[: len(x)], X[:, 0], {}),
    ],
)
def test_a_dependent_function_gives_the_direct_calls_answer(blocking, fn, x, options):
    same_as(blocking.map_array(fn, x, chunk_size=64, **options), fn(x))


def test_each_result_and_each_input_counts(blocking):
    first, second = blocking.map_array(lambda a, b: (a + 1, a - b.mean()), X, -X, chunk_size=64)
    same_as(first, X + 1)
    same_as(second, X + X.mean())


def test_stored_rows_are_read_once_unless_the_split_fails(blocking):
    stored = Recorded(X)
    same_as(blocking.map_array(lambda x: x + 1, stored, chunk_size=64), X + 1)
    assert sum(span.stop - span.start for span, _ in stored.reads) == len(X)
    same_as(blocking.map_array(lambda x: x - x.mean(), stored, chunk_size=64), X - X.mean())


def test_a_stored_array_that_would_not_fit_is_not_read_whole(pair):
    small = aiocpu.Topology.from_dict(pair.to_dict() | {"memory": X.nbytes})
    with aiocpu.Runtime(topology=small) as runtime, pytest.raises(ValueError, match="too large"):
        runtime.blocking.map_array(lambda x: x - x.mean(), Recorded(X), chunk_size=64)


def test_it_raises_where_the_input_has_been_overwritten(blocking):
    def centre(x):
        x -= x.mean()
        return x + 0

    x = X.copy()
    same_as(blocking.map_array(lambda x: x * 2, x, out=x, chunk_size=64), X * 2)
    for fn, out in ((centre, None), (lambda x: x - x.mean(), x)):
        x[:] = X
        with pytest.raises(ValueError, match=r"may now hold wrong values.*check=False"):
            blocking.map_array(fn, x, out=out, chunk_size=64)


def test_without_the_check_each_row_is_seen_once(blocking):
    lengths = []
    blocking.map_array(lambda x: lengths.append(len(x)) or x - x[0], X, chunk_size=100, check=False)
    assert lengths == [100] * 4


def test_a_function_that_has_written_to_rare_elements_is_not_called_again(blocking):
    def fill_and_centre(x):
        x[np.isnan(x)] = np.nanmean(x)
        return x - x.mean()

    x = np.linspace(0, 100, 40_000)
    x[[11, 17_003]] = np.nan
    with pytest.raises(ValueError, match="may now hold wrong values"):
        blocking.map_array(fill_and_centre, x, chunk_size=20_000)


def test_a_row_that_was_cleaned_in_place_raises_no_alarm(blocking):
    def clean_and_flag(x):
        if (is_bad := x > 2).any():
            x[is_bad] = 0
        return is_bad

    x = np.random.default_rng(0).random(40_000)
    x[[11, 17_003]] = 9
    wanted = x > 2
    same_as(blocking.map_array(clean_and_flag, x, chunk_size=20_000), wanted)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (np.maximum.accumulate, 1.7e9 + X.ravel()),
        (lambda x: 1.7e9 + np.arange(len(x)) / 48_000, X),
        (lambda x: x - x.mean() + np.float32(288), (288 + X).astype("f4")),
    ],
)
def test_a_large_offset_hides_no_difference(blocking, fn, x):
    assert np.array_equal(blocking.map_array(fn, x, chunk_size=64), fn(x))


def test_a_trial_keeps_the_memory_layout(blocking):
    x = np.asfortranarray(X.T[:8])
    wanted = x * np.resize([1, -1], (8, 1))
    blocking.map_array(
        lambda p: p.T.view(complex).conj().view(float).T, x, axis=1, out=x, chunk_size=64
    )
    same_as(x, wanted)


@pytest.mark.parametrize(("split", "whole"), [(1, 2), (2, 1), (9, 1)])
def test_the_quicker_way_is_taken_and_the_other_is_tried_again(split, whole):
    timings, ways = Timings(), []
    for call in range(256):
        ways.append(is_split := timings.is_to_split())
        was_delayed = call % 4 == 1
        timings.note((split if is_split else whole) / 1000 + was_delayed, was_split=is_split)
    if split == 9:  # It takes too long for a split's own cost to matter.
        assert all(ways)
    else:
        assert ways[:8] == ways[128:136] == [True] * 4 + [False] * 4
        assert set(ways[8:128]) == {split < whole}


@pytest.mark.parametrize("check", [True, False])
def test_only_a_checked_function_is_tried_whole(pair, check, monkeypatch):
    monkeypatch.setattr("aiocpu._work.arrays.timings._CLEAR_GAIN_SECONDS", PATIENCE)
    monkeypatch.setattr("aiocpu._work.arrays.tiling.timings_of", lambda *_: timings)
    x, lengths, timings = np.ones((128, 1024)), [], Timings()
    with aiocpu.Runtime(topology=pair) as runtime:
        for _ in range(8):
            runtime.blocking.map_array(lambda p: lengths.append(len(p)) or -p, x, check=check)
    assert lengths.count(len(x)) == (4 if check else 0)

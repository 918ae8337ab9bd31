import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiocpu import Window

ranges = st.builds(
    lambda start, span, step: range(start, start + span, step),
    st.integers(-9, 9),
    st.integers(-2, 14),
    st.integers(1, 4),
)
windows = st.lists(ranges, min_size=1, max_size=3).map(lambda dims: Window(*dims))


def points(*pieces):
    return sorted(point for piece in pieces for point in itertools.product(*piece.ranges))


def check_cover(window, pieces):
    assert points(*pieces) == points(window)
    assert all(piece.size for piece in pieces)
    assert all(
        r.stop <= whole.stop
        for piece in pieces
        for r, whole in zip(piece.ranges, window.ranges, strict=True)
    )
    starts = [[r.start for r in piece.ranges] for piece in pieces]
    assert starts == sorted(starts)


@given(windows, st.integers(1, 20), st.data())
def test_split_is_an_exact_even_cover(window, parts, data):
    axis = data.draw(st.integers(-len(window.shape), len(window.shape) - 1))
    pieces = window.split(parts, axis)
    check_cover(window, pieces)
    assert len(pieces) == (min(parts, window.shape[axis]) if window.size else 0)
    sizes = [piece.shape[axis] for piece in pieces]
    assert not sizes or max(sizes) - min(sizes) <= 1


@given(windows, st.data())
def test_tiles_are_an_exact_cover(window, data):
    shape = [data.draw(st.integers(1, 6)) for _ in window.shape]
    pieces = window.tiles(shape)
    check_cover(window, pieces)
    assert not pieces or pieces[0].shape == tuple(map(min, shape, window.shape))


def test_a_window_indexes_arrays_and_is_a_value():
    window = Window(3, range(1, 8, 2))
    assert (window.shape, window.size) == ((3, 4), 12)
    assert np.arange(80).reshape(8, 10)[window.slices][2].tolist() == [21, 23, 25, 27]
    assert {window} == {Window(range(3), range(1, 9, 2))}
    assert window.tiles(2) == window.tiles((2, 2))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Window, "needs a dimension"),
        (lambda: Window(-1), "-1"),
        (lambda: Window(1.5), "1.5"),
        (lambda: Window((2, 3)), "Unpack"),
        (lambda: Window(range(5, 0, -1)), "positive step"),
        (lambda: Window(4).split(0), "parts=0"),
        (lambda: Window(4).split(2, axis=-2), "axis=-2"),
        (lambda: Window(4, 4).tiles([2]), "Give 2 sizes"),
        (lambda: Window(4).tiles([0]), "=0"),
    ],
)
def test_bad_windows_are_refused(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()

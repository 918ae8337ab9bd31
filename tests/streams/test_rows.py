"""Nothing takes a container's columns, keys or fields for its rows."""

import asyncio
import collections

import numpy as np
import pytest

from ..support import require, same
from .helpers import collect

Pair = collections.namedtuple("Pair", "labels scores")


@pytest.fixture
def frame():
    require("pandas")
    return pytest.importorskip("pandas").DataFrame({"label": ["a", "b"], "score": [1, 2]})


async def batch_of_two(runtime, result):
    async with runtime.batcher(lambda items: result, max_size=2, max_wait=None) as infer:
        return await asyncio.gather(infer(0), infer(1))


SPLITTERS = {
    "batcher": batch_of_two,
    "unbatch": lambda runtime, result: collect(runtime.pipeline([result]).unbatch()),
    "flat_map": lambda runtime, result: collect(runtime.pipeline([result]).flat_map(same)),
    "transform": lambda runtime, result: collect(runtime.pipeline([]).transform(lambda _: result)),
    "stream": lambda runtime, result: collect(runtime.stream(same, result)),
}
splitters = pytest.mark.parametrize("split", SPLITTERS.values(), ids=SPLITTERS)


@splitters
async def test_a_table_is_not_split_by_columns(solo, split, frame):
    with pytest.raises(TypeError, match=r"DataFrame.*not its rows.*to_dict"):
        await split(solo, frame)
    assert await split(solo, frame["score"]) == [1, 2]


@splitters
async def test_nor_is_a_mapping_or_a_named_tuple(solo, split):
    for result in ({"labels": [0, 1], "scores": [2, 3]}, Pair([0, 1], [2, 3])):
        with pytest.raises((TypeError, ValueError), match=r"dict|Pair|labels"):
            await split(solo, result)
    assert await split(solo, (Pair(0, 1), Pair(2, 3))) == [(0, 1), (2, 3)]
    assert np.array_equal(await split(solo, np.eye(2)), np.eye(2))


async def test_a_batchs_tuple_of_columns_is_refused_even_when_its_length_fits(solo):
    scores = np.ones(2)
    for result in (
        (["a", "b"], scores),
        (scores, scores),
        (("a", "b"), (0.1, 0.2)),
        (scores, None),
        (np.array(0.5), scores),
    ):
        with pytest.raises(ValueError, match="seems to hold columns"):
            await batch_of_two(solo, result)
    for rows in ((("a", 0.1), ("b", 0.2)), ((0, 1), (2, 3)), ([0, 1], [2]), (("a", 1), None)):
        assert await batch_of_two(solo, rows) == list(rows)


async def test_a_table_is_refused_as_an_input(solo, frame):
    for use in (
        lambda: solo.parallel_map(same, frame),
        lambda: asyncio.to_thread(solo.blocking.parallel_map, max, [1, 2], frame),
        lambda: collect(solo.as_completed(same, frame)),
        lambda: collect(solo.pipeline(frame)),
    ):
        with pytest.raises(TypeError, match=r"not its rows.*\.columns"):
            await use()
    assert await solo.parallel_map(same, frame.columns) == ["label", "score"]

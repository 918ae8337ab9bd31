"""An executor's ``map`` with a ``chunksize``: each chunk is one call in a companion."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextvars import copy_context
from typing import Any, NamedTuple

from ..._checks import name_of
from ..pickles.pickling import Parts
from ..pickles.remote_errors import pack_error, unpack_error


class _Failed(NamedTuple):
    results: list[Any]  # of the items before the one that raised
    error: Parts


class _EachOf:
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__wrapped__, self.__name__ = fn, name_of(fn)

    def __call__(self, chunk: list[tuple[Any, ...]]) -> list[Any] | _Failed:
        fn, results = self.__wrapped__, []
        try:
            for arguments in chunk:
                results.append(copy_context().run(fn, *arguments))
        except BaseException as error:
            return _Failed(results, pack_error(error))
        return results


def map_in_chunks(
    map_each: Callable[..., Any],
    fn: Callable[..., Any],
    iterables: tuple[Iterable[Any], ...],
    size: int,
) -> Iterator[Any]:
    """``map_each`` is `Executor.map`, which makes a call of each item."""

    def results(outcomes: Generator[Any, None, None]) -> Iterator[Any]:
        with contextlib.closing(outcomes):  # which cancels the chunks that have not begun
            for outcome in outcomes:
                if type(outcome) is _Failed:
                    yield from outcome.results
                    raise unpack_error(outcome.error)
                yield from outcome

    rows = zip(*iterables, strict=False)
    chunks = iter(lambda: list(itertools.islice(rows, size)), [])
    return results(map_each(_EachOf(fn), chunks))

"""Snapshot the iterables of a map, so that workers can take any stretch of them."""

import sys
from collections.abc import AsyncIterable, Iterable, Sequence
from typing import Any

from ._pool.maps import Inputs


def snapshot(iterables: tuple[Iterable[Any], ...]) -> Inputs:
    """With several iterables, each item is a tuple of arguments."""
    if not iterables:
        raise TypeError(
            "parallel_map got nothing to map over. Pass at least one iterable after fn."
        )
    columns = [_column(iterable) for iterable in iterables]
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise ValueError(
            f"the iterables have unequal lengths {lengths}, so items would be dropped. "
            "Make them equally long, or bind a constant argument with functools.partial."
        )
    first = columns[0]
    if len(columns) > 1:
        return Inputs(
            len(first), lambda s: list(zip(*[c[s.start : s.stop] for c in columns], strict=True))
        )
    if isinstance(first, list):
        return Inputs(len(first), lambda span: first[span.start : span.stop], first)
    return Inputs(len(first), lambda span: list(first[span.start : span.stop]))


def _column(iterable: Any) -> Sequence[Any]:
    numpy = sys.modules.get("numpy")
    is_array = isinstance(iterable, getattr(numpy, "ndarray", ()))
    if type(iterable) in (tuple, range) or (is_array and iterable.ndim):
        return iterable  # type: ignore[no-any-return]
    try:
        iterator = iter(iterable)
    except TypeError as error:
        if isinstance(iterable, AsyncIterable):
            raise TypeError(
                f"{type(iterable).__name__} is an async iterable, which parallel_map cannot "
                "snapshot. Stream it with runtime.pipeline(source).map(fn)."
            ) from None
        raise TypeError(
            f"{iterable!r:.80} is not iterable ({error}). Pass a collection of items, "
            "or use runtime.run for a single call."
        ) from None
    return list(iterable if type(iterable) is list else iterator)

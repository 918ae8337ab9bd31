"""Snapshot the iterables of a map, so that workers can take any stretch of them."""

import itertools
import operator
import sys
from collections import deque
from collections.abc import (
    AsyncIterable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Sequence,
    Sized,
)
from typing import Any, NamedTuple, TypeVar

from .._checks import MAX_ITEMS, MAX_LISTED, brief
from .._containers import refuse_table

T = TypeVar("T")

# It yields None after each item that may have blocked, so that its driver can pause or give up.
_Steps = Generator[None, None, T]

_FIRST_BLOCK = 1024
_COLLECTIONS: list[Any] = [[], (), range(0), "", b"", set(), frozenset(), deque(), {}]
_COLLECTIONS += {}.keys(), {}.values(), {}.items()
_IN_MEMORY = {kind for each in _COLLECTIONS for kind in (type(each), type(iter(each)))}
_IN_MEMORY |= {itertools.count, itertools.repeat}


class Inputs(NamedTuple):
    total: int
    items_of: Callable[[range], list[Any]]  # a new list each time
    item_at: Callable[[int], Any]
    own_list: list[Any] | None = None  # all the items, if the job may overwrite them


def is_in_memory(iterable: object) -> bool:
    """Whether reading it runs no Python code, and cannot block."""
    return type(iterable) in _IN_MEMORY or _is_sliceable(iterable)


def snapshot(iterables: tuple[Iterable[Any], ...]) -> Inputs:
    """With several iterables, each item is a tuple of arguments."""
    if len(iterables) == 1 and type(iterables[0]) in (list, tuple, range):
        _require_few_enough(only := iterables[0])
        return _inputs([only.copy() if type(only) is list else only])  # type: ignore[list-item]
    return next(filter(None, read_in_steps(iterables)))


def read_in_steps(iterables: tuple[Iterable[Any], ...]) -> Iterator[Inputs | None]:
    """Give None after each item that may have blocked, and last the `snapshot`.

    The collections among them are copied before this returns, while no other task can change them.
    """
    if not iterables:
        raise TypeError("there is nothing to map over. Pass at least one iterable after fn.")
    columns: dict[int, Sequence[Any]] = {}
    for position, iterable in enumerate(iterables):
        refuse_table(iterable, "the map was given")
        if is_in_memory(iterable) and _require_few_enough(iterable):
            columns[position] = iterable if _is_sliceable(iterable) else list(iterable)  # type: ignore[assignment]
    return _read_the_rest(iterables, columns)


def _inputs(columns: list[Sequence[Any]]) -> Inputs:
    first = columns[0]
    if len(columns) > 1:
        return Inputs(
            len(first),
            lambda span: list(zip(*[c[span.start : span.stop] for c in columns], strict=True)),
            lambda index: tuple([column[index] for column in columns]),
        )
    if isinstance(first, list):
        return Inputs(
            len(first), lambda span: first[span.start : span.stop], first.__getitem__, first
        )
    return Inputs(len(first), lambda span: list(first[span.start : span.stop]), first.__getitem__)


def _read_the_rest(
    iterables: tuple[Iterable[Any], ...], columns: dict[int, Sequence[Any]]
) -> Iterator[Inputs | None]:
    unsized: dict[int, Iterator[Any]] = {}
    endless: dict[int, Iterator[Any]] = {}
    for position, iterable in enumerate(iterables):
        if position in columns:
            continue
        iterator = _iterator(iterable)
        if _is_endless(iterator):
            endless[position] = iterator
        elif _require_few_enough(iterable):
            columns[position] = yield from _read_sized(iterable, iterator)
        else:
            unsized[position] = iterator
    if not (columns or unsized):
        raise ValueError(
            f"{brief(iterables[0])} never ends, and a map needs all its items first. Add "
            "an iterable that ends, or stream it with runtime.pipeline(source).map(fn)."
        )
    columns |= yield from _read_abreast(unsized, min(map(len, columns.values()), default=None))
    shortest = min(map(len, columns.values()))
    for position, iterator in endless.items():  # As in map(), these end with the others.
        column = columns[position] = list[Any]()
        yield from _extend(column, iterator, shortest)
    ordered = [columns[position] for position in range(len(iterables))]
    if len(set(map(len, ordered))) > 1:
        lengths = [
            f"{len(column)}{' or more' if i in unsized and len(column) > shortest else ''}"
            for i, column in enumerate(ordered)
        ]
        raise ValueError(
            f"the iterables have unequal lengths [{', '.join(lengths)}], so items would be "
            "dropped. Make them equally long, or give a constant as itertools.repeat(value)."
        )
    yield _inputs(ordered)


def _extend(column: list[Any], iterator: Iterator[Any], count: int) -> _Steps[None]:
    items = itertools.islice(iterator, count)
    if type(iterator) in _IN_MEMORY:
        column += items
    else:
        yield from map(column.append, items)


def _read_sized(iterable: Any, iterator: Iterator[Any]) -> _Steps[list[Any]]:
    column: list[Any] = []
    yield from _extend(column, iterator, len(iterable))
    # Its length may be only an estimate, unless it is read by index: that may never say IndexError.
    if hasattr(iterable, "__iter__"):
        column += (yield from _read_abreast({0: iterator}, None))[0]
    return column


def _read_abreast(
    iterators: dict[int, Iterator[Any]], known: int | None
) -> _Steps[dict[int, list[Any]]]:
    """Read until one ends, or all have passed the ``known`` length: any of them may be endless."""
    columns: dict[int, list[Any]] = {position: [] for position in iterators}
    limit = (MAX_LISTED if known is None else known) + 1
    wanted = 0
    try:
        while columns and wanted < limit and all(len(c) == wanted for c in columns.values()):
            wanted = min(limit, max(_FIRST_BLOCK, 2 * wanted))
            for position in columns:
                missing = wanted - len(columns[position])
                yield from _extend(columns[position], iterators[position], missing)
    except MemoryError as error:
        if wanted <= _FIRST_BLOCK:  # So few items are not what filled it.
            raise
        for column in columns.values():  # The traceback holds them too.
            column.clear()
        raise _maybe_endless(iterators, f"filled the memory with over {wanted // 2:,}") from error
    if known is None and all(len(column) == limit for column in columns.values()):
        columns.clear()
        raise _maybe_endless(iterators, f"has more than {MAX_LISTED:,}")
    return columns


def _maybe_endless(iterators: dict[int, Iterator[Any]], cause: str) -> ValueError:
    return ValueError(
        f"{brief(next(iter(iterators.values())))} {cause} items, and may never end. Stream it "
        "with runtime.pipeline(source).map(fn), or pass a list."
    )


def _is_sliceable(iterable: Any) -> bool:
    is_array = isinstance(iterable, getattr(sys.modules.get("numpy"), "ndarray", ()))
    return type(iterable) in (tuple, range) or bool(is_array and iterable.ndim)


def _is_endless(iterator: Iterator[Any]) -> bool:
    if type(iterator) is itertools.repeat:
        return operator.length_hint(iterator, -1) < 0
    return type(iterator) in (itertools.count, itertools.cycle)


def _require_few_enough(iterable: Any) -> bool:
    """Return whether it tells its length."""
    if not isinstance(iterable, Sized):
        return False
    try:
        if len(iterable) <= MAX_ITEMS:
            return True
    except OverflowError:
        pass
    except (TypeError, NotImplementedError):  # as from a wrapper around a generator
        return False
    raise ValueError(
        f"{brief(iterable)} has more than {MAX_ITEMS:,} items, and a map keeps a result "
        "for each. Map over larger pieces, or stream it with runtime.pipeline(source).map(fn)."
    )


def _iterator(iterable: Any) -> Iterator[Any]:
    try:
        return iter(iterable)  # type: ignore[no-any-return]
    except TypeError as error:
        if isinstance(iterable, AsyncIterable):
            raise TypeError(
                f"{type(iterable).__name__} is an async iterable, which a map cannot "
                "snapshot. Stream it with runtime.pipeline(source).map(fn)."
            ) from None
        raise TypeError(
            f"{brief(iterable)} is not iterable ({error}). Pass a collection of items, "
            "or use runtime.run for a single call."
        ) from None

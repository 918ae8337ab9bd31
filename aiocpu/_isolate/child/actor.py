"""In an actor's companion: its one object, and the stream that is being read from that."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import Context, copy_context
from itertools import islice
from typing import Any

from ..._checks import brief, name_of
from ..._containers import require_rows
from ..._workers.functions.current import this_thread
from ..._workers.functions.owned import Owned

_owned: list[Owned] = []
_streams: list[tuple[Iterator[Any], Context]] = []  # All its steps share one context.


class Request:
    """``action(fn, *args)`` as a function of ``args``, under ``fn``'s name."""

    def __init__(self, action: Callable[..., Any], fn: Any, name: str | None = None) -> None:
        self._action, self.__wrapped__, self.__name__ = action, fn, name or name_of(fn)

    def __call__(self, *args: Any) -> Any:
        return self._action(self.__wrapped__, *args)


# All but `call` return something, which tells the parent that no change to a copy is lost.


def make(factory: Callable[[], Any], is_lifted: bool) -> bool:
    assert this_thread.worker is not None
    if is_lifted:
        with this_thread.worker.lift_pin():
            return make(factory, False)
    _owned[:] = [Owned(factory)]
    return True


def call(fn: Callable[..., Any], *args: Any) -> Any:
    return _owned[0].call(fn, args)


def begin_stream(fn: Callable[..., Any], *args: Any) -> bool:
    context = copy_context()
    items = context.run(fn, _owned[0].instance, *args)
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping):
        raise TypeError(
            f"{name_of(fn)} returned {brief(items)} and gave no items. Have it yield them; for one "
            "result, use actor.run."
        )
    require_rows(items, f"{name_of(fn)} returned")
    _streams[:] = [(iter(items), context)]
    return True


def next_item(_: None) -> tuple[Any, ...]:
    """It is empty at the end."""
    items, context = _streams[0]
    return context.run(tuple, islice(items, 1))


def end_stream() -> bool:
    items, context = _streams.pop()
    if callable(close := getattr(items, "close", None)):
        context.run(close)
    return True


def clean_up() -> bool:
    _owned.pop().clean_up()
    return True

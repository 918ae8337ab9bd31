"""Call a user's function, and refuse a result that is not what the stage or batcher needs."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable
from types import GeneratorType
from typing import Any

from .._checks import brief, name_of
from .._containers import require_rows


class Named:
    """``helper(fn, item)`` as a function of the item, under ``fn``'s name. It can be pickled."""

    def __init__(self, helper: Callable[[Any, Any], Any], fn: Callable[[Any], Any]) -> None:
        self._helper, self.__wrapped__ = helper, fn
        self.__name__ = self.__qualname__ = name_of(fn)

    def __call__(self, item: Any) -> Any:
        return self._helper(self.__wrapped__, item)


def truth_of(fn: Callable[[Any], Any], item: Any) -> bool:
    answer = fn(item)
    if type(answer) is not bool:
        refuse_async(answer, fn)
        if isinstance(answer, Generator):
            raise TypeError(
                f"{name_of(fn)} returned a generator, which is always true. Have it return True "
                "or False, or use .flat_map()."
            )
    return bool(answer)


def refuse_async(result: object, fn: object) -> None:
    if isinstance(result, Coroutine):
        result.close()  # Else Python would also warn that it was never awaited.
    if isinstance(result, Coroutine | AsyncGenerator):
        raise TypeError(
            f"{name_of(fn)} is a plain function that returned {brief(result)}, and nothing would "
            "await that. Pass the async function itself; bind its arguments with functools.partial."
        )


def items_in(result: Any, fn: object) -> Iterable[Any]:
    if result is None:  # A function that gives its items to `emit` may have had none to give.
        return ()
    if type(result) not in (list, GeneratorType):
        require_rows(result, f"{name_of(fn)} returned")
    if isinstance(result, Iterable) or hasattr(result, "__getitem__"):
        return result  # type: ignore[no-any-return]
    refuse_async(result, fn)
    raise TypeError(
        f"{name_of(fn)} returned {brief(result)}, which is not iterable. Have it yield its items, "
        "or return a list of them; if it emits them, return None."
    )


def list_of(fn: Callable[[Any], Any], item: Any) -> list[Any]:
    return list(items_in(fn(item), fn))


async def awaited_items(fn: Callable[[Any], Any], item: Any) -> Iterable[Any]:
    return items_in(await fn(item), fn)

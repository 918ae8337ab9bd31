"""Argument checks whose errors name the value, the cause and the cure."""

import contextlib
import functools
import inspect
import itertools
import math
import operator
import reprlib
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any

ASYNC_FLAGS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

# docs/api.md states these.
MAX_ITEMS = 1_000_000_000  # in one job; their results alone take 8 GB
MAX_LISTED = 20_000_000  # objects that are made one by one, to fill a list
MAX_DIMENSIONS = 64  # as in NumPy

_repr = reprlib.Repr()
_repr.maxlevel = 3
_repr.maxstring = _repr.maxother = 120


def brief(value: object, width: int = 80) -> str:
    """A value for a message, at little cost however large or deep it is."""
    try:
        return as_text(_repr.repr(value)[:width])
    except ValueError:  # an int of thousands of digits
        return f"<a huge {type(value).__name__}>"


def as_text(text: str) -> str:
    """With escapes for the characters that would drive a terminal, or that it cannot show."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def at_most(limit: int, name: str, values: Iterable[Any]) -> list[Any]:
    """``list(values)``, for values that might never end."""
    taken = list(itertools.islice(values, limit + 1))
    if len(taken) > limit:
        raise ValueError(f"{name}={brief(values)} has over {limit:,} entries. Pass fewer.")
    return taken


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return ``value`` as an int, refusing bools, floats and anything below ``minimum``."""
    if type(value) is int and value >= minimum:
        return value
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            f"{name}={brief(value)} is not a whole number. Pass an int, {minimum} or more."
        ) from None
    if number < minimum:
        raise ValueError(f"{name}={brief(number)} is too small. Pass {minimum} or more.")
    return number


def flag(name: str, value: Any) -> bool:
    """Text is refused, since "false" from a file or a variable would be true."""
    if isinstance(value, str | bytes):
        raise TypeError(f"{name}={brief(value)} is text. Pass True or False.")
    return bool(value)


def optional_number(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else whole_number(name, value, minimum)


def non_negative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name}={brief(value)} is not a number. Pass an int or a float.")
    if not value >= 0:
        raise ValueError(f"{name}={brief(value)} is out of range. Pass zero or more.")
    try:
        return float(value)
    except OverflowError:
        return math.inf


def optional_seconds(name: str, value: Any) -> float | None:
    return None if value is None else non_negative(name, value)


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    """Return the choice that ``value`` spells, in any letter case."""
    if isinstance(value, str) and value.lower() in choices:
        return value.lower()
    raise ValueError(
        f"{name}={brief(value)} is not known. Pass one of {', '.join(map(repr, choices))}."
    )


def name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    try:
        return as_text(str(fn.__name__))
    except BaseException:
        # A proxy may raise anything, and workers call this while reporting errors.
        return type(fn).__name__


def full_name_of(fn: Any) -> str:
    """A name that tells a function from its namesakes."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    try:
        name, code = str(fn.__qualname__), getattr(inspect.unwrap(fn), "__code__", None)
        return name if code is None else f"{name} ({code.co_filename}:{code.co_firstlineno})"
    except BaseException:
        return name_of(fn)


def _code_flags(fn: Any) -> int:
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(fn, "__code__", None)
    if code is None and not isinstance(fn, type):
        code = getattr(type(fn).__call__, "__code__", None)
    flags = getattr(code, "co_flags", 0)
    return flags if isinstance(flags, int) else 0


def is_async(fn: Any) -> bool:
    """Whether calling ``fn`` only creates a coroutine or an async generator."""
    return bool(_code_flags(fn) & ASYNC_FLAGS)


def is_async_generator(fn: Any) -> bool:
    return bool(_code_flags(fn) & inspect.CO_ASYNC_GENERATOR)


def is_generator(fn: Any) -> bool:
    return bool(_code_flags(fn) & inspect.CO_GENERATOR)


def require_callable(name: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(
            f"{name}={brief(fn)} is not callable. Pass the function itself, without calling it."
        )


def require_sync(fn: Any, name: str = "fn") -> None:
    """Refuse what a worker thread cannot run. The common kinds of callable exit early."""
    kind = type(fn)
    if (
        kind is BuiltinFunctionType
        or kind is type
        or (kind is FunctionType and not fn.__code__.co_flags & ASYNC_FLAGS)
    ):
        return
    require_callable(name, fn)
    if is_async(fn):
        raise TypeError(
            f"{name}={name_of(fn)} is an async function, and nothing here would await it. "
            "Await it yourself, or pass a plain function."
        )


def require_factory(factory: Any, cure: str = "") -> None:
    require_sync(factory, "factory")
    with contextlib.suppress(ValueError):  # Some built-in types have no signature.
        try:
            inspect.signature(factory).bind()
        except TypeError as error:
            raise TypeError(
                f"factory={name_of(factory)} will be called with no arguments ({error}). Bind them "
                f"with functools.partial{cure}."
            ) from None


def name_or(name: object, fn: Any) -> str:
    """What to call a block in stats and errors."""
    if not isinstance(name, str | None):
        raise TypeError(f"name={brief(name)} is not text. Pass a str, or omit it.")
    return as_text(name) if name else name_of(fn)

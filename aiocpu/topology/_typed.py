"""Check the values of a stored machine, which someone may have edited. Nothing is coerced."""

import sys
from collections.abc import Mapping
from typing import Any

from .._checks import at_most, brief
from .._cpulist import MAX_CPU, cpu_ids

_MAX_FEATURES = 10_000


def mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} is {brief(value)}, not an object")
    return value


def items(name: str, value: Any, limit: int = MAX_CPU + 1) -> list[Any]:
    if not isinstance(value, list | tuple | range | set | frozenset):
        raise TypeError(f"{name}={brief(value)} is not a list")
    return at_most(limit, name, value)


def ids(name: str, value: Any) -> tuple[int, ...]:
    """From a list of numbers, or from text such as ``"0-3,8"``."""
    if isinstance(value, str):
        return cpu_ids(name, value)
    found = cpu_ids(name, listed := items(name, value))
    if len(found) != len(listed):
        raise ValueError(f"{name}={brief(value)} names a CPU twice")
    return found


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}={brief(value)} is neither true nor false")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name}={brief(value)} is not text")
    return value


def optional_text(name: str, value: Any) -> str | None:
    return None if value is None else text(name, value)


def count(name: str, value: Any, minimum: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ValueError(f"{name}={brief(value)} is not a whole number, {minimum} or more")
    return value


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value)


def quota(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"quota={brief(value)} is not a number")
    if not 0 < value <= sys.float_info.max:
        raise ValueError(f"quota={brief(value)} is not a finite number above 0")
    return value


def features(value: Any) -> frozenset[str]:
    names = [text("a feature", name) for name in items("features", value, _MAX_FEATURES)]
    if wrong := [name for name in names if name.split() != [name]]:
        raise ValueError(f"the feature {brief(wrong[0])} is not one word")
    return frozenset(names)

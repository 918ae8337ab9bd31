"""Notice when a function draws from a random generator that was cloned along with it."""

from __future__ import annotations

import inspect
import random
import sys
import warnings
from typing import Any

import cloudpickle

from .._checks import name_of
from .._errors import AiocpuWarning

_KINDS = {"numpy.random": ("Generator", "RandomState", "BitGenerator"), "torch": ("Generator",)}
_warned: dict[Any, Any] = {}  # the registry by which the default filter shows each text once


def is_generator_type(kind: type) -> bool:
    """Whether it is a seeded random generator. This imports no library."""
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    for module_name, names in _KINDS.items():
        module = sys.modules.get(module_name)
        if module and issubclass(kind, tuple(getattr(module, name, ()) for name in names)):
            return True
    return False


def reduce_generator(generator: object) -> Any:
    """``from random import random`` captures the process's own, and the receiver has one too."""
    if generator is _process_generator("random"):
        return _process_generator, ("random",)
    if "numpy.random" in sys.modules and generator is _process_generator("numpy"):
        return _process_generator, ("numpy",)
    return NotImplemented


def _process_generator(library: str) -> object:
    if library == "random":
        return vars(random)["_inst"]
    import numpy.random

    return vars(numpy.random.mtrand)["_rand"]


class DrawWatch:
    """In a companion. Models often hold a generator that they never use, and that does no harm."""

    def __init__(self, generators: list[Any]) -> None:
        self._states = [(each, cloudpickle.dumps(each)) for each in generators]
        self._chunks = 0

    def look(self) -> str | None:
        """After a chunk: name a generator that has been drawn from, once."""
        self._chunks += 1
        if self._chunks.bit_count() == 1:  # Ever more rarely, as there may be many.
            for generator, state in self._states:
                if cloudpickle.dumps(generator) != state:
                    self._states = []
                    return type(generator).__name__
        return None


class Repeats:
    """In the parent: find a generator that comes with several of a job's chunks."""

    def __init__(self) -> None:
        self._last: tuple[range, dict[int, object]] = range(0), {}

    def among(self, span: range | None, generators: list[object]) -> list[object]:
        """Those of this chunk's generators that the last chunk had too."""
        if span is None:
            return []
        (before, seen), self._last = self._last, (span, {id(each): each for each in generators})
        # What a chunk does not reach is sent again, in one that overlaps it.
        is_apart = span.start not in before and before.start not in span
        return [each for each in generators if is_apart and id(each) in seen]


def warn_of_draws(fn: Any, kind: str) -> None:
    """The warning points at the function's definition."""
    message = (
        f"{name_of(fn)} draws from a random {kind} that it captured, or that its items share. "
        "isolate=True clones that for each job and companion, so the draws repeat. Make the items "
        "seeds or generators of their own: parallel_map(fn, rng.spawn(n))."
    )
    code = getattr(inspect.unwrap(fn), "__code__", None)
    file, line = ("aiocpu", 0) if code is None else (code.co_filename, code.co_firstlineno)
    warnings.warn_explicit(message, AiocpuWarning, file, line, registry=_warned)

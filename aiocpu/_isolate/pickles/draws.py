"""Keep a random generator's draws from repeating, although companions have clones of it.

One that is an item's own argument is *lent*: the state that its clone ends in is given to the
original. That is right only if nobody else has drawn from that state meanwhile, which the parent
checks. A draw from any other clone fails the job. Merely holding one, as models do, is no fault.
"""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import random
import sys
from types import ModuleType
from typing import Any, NamedTuple

from ..._system.locking import lock_between_forks

_KINDS = {
    "numpy.random": ("Generator", "RandomState", "BitGenerator", "SeedSequence"),
    "scipy.stats.qmc": ("QMCEngine",),
    "torch": ("Generator",),
}
_CURE = "Give each item a generator of its own, as in parallel_map(fn, rng.spawn(n))."

_giving_back = lock_between_forks()
_first_users: dict[bytes, object] = {}  # of modules' generators, by the state that each began in


def generator_types() -> tuple[type, ...]:
    """Those of the libraries that are loaded."""
    found = [getattr(sys.modules.get(home), name, None) for home in _KINDS for name in _KINDS[home]]
    return random.Random, *filter(None, found)


def is_generator_type(kind: type, kinds: tuple[type, ...] = ()) -> bool:
    """Whether it is a seeded random generator. Passing `generator_types` only saves time."""
    return issubclass(kind, kinds or generator_types()) and not issubclass(
        kind, random.SystemRandom
    )


def state_of(generator: Any) -> bytes:
    generator = getattr(generator, "bit_generator", generator)
    state: object
    if isinstance(generator, random.Random):
        state = generator.getstate()
    elif hasattr(generator, "n_children_spawned"):
        state = generator.entropy, generator.spawn_key, generator.n_children_spawned
    elif hasattr(generator, "num_generated"):
        state = generator.num_generated
    elif hasattr(generator, "manual_seed"):
        state = bytes(generator.get_state().tolist())
    else:
        state = generator.state if hasattr(generator, "state") else generator.get_state(False)
    return pickle.dumps(state)


def _set_state(generator: Any, pickled: bytes) -> None:
    generator, state = getattr(generator, "bit_generator", generator), pickle.loads(pickled)
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "n_children_spawned"):  # That is read-only.
        generator.spawn(state[-1] - generator.n_children_spawned)
    elif hasattr(generator, "num_generated"):
        generator.fast_forward(max(0, state - generator.num_generated))
    elif hasattr(generator, "manual_seed"):
        generator.set_state(generator.get_state().new_tensor(list(state)))
    elif hasattr(generator, "state"):
        generator.state = state
    else:
        generator.set_state(state)


def reduce_generator(generator: object) -> Any:
    """``from random import random`` captures the process's own, and the receiver has one too."""
    for library in ("random", "numpy.random", "torch"):
        if library in sys.modules and generator is _process_generator(library):
            return _process_generator, (library,)
    return NotImplemented


def _process_generator(library: str) -> object:
    if library == "random":
        return _owner_of(random.getstate)
    if library == "torch":
        return __import__("torch").default_generator
    import numpy.random

    return _owner_of(numpy.random.get_state)


def _owner_of(function: Any) -> object:
    """These modules' functions are the bound methods of one hidden generator."""
    return function.__self__


# In a companion


class Clones:
    def __init__(self, generators: list[Any]) -> None:
        self._generators = generators
        self._states = list(map(state_of, generators))

    def drawn_from(self) -> dict[int, bytes]:
        """The new states of those that have been since the last look, by position."""
        before, self._states = self._states, list(map(state_of, self._generators))
        return {at: state for at, state in enumerate(self._states) if state != before[at]}


class ModuleGenerator(NamedTuple):
    module: str
    name: str
    beginning: bytes  # a digest of its state after the import


class Imports:
    """A module that seeds a generator as it is imported does so alike in every companion."""

    def __init__(self) -> None:
        self._modules = set(sys.modules)
        self._count = len(sys.modules)
        self._found: dict[int, tuple[ModuleGenerator, Clones]] = {}

    def look(self) -> None:
        """Seed the libraries' own generators afresh, and note those that new modules hold."""
        if len(sys.modules) == self._count:
            return
        modules, kinds = sys.modules.copy(), generator_types()
        for module in modules.keys() - self._modules:
            for name, value in _globals_of(modules[module]).items():
                if (
                    is_generator_type(type(value), kinds)
                    and reduce_generator(value) is NotImplemented
                ):
                    with contextlib.suppress(Exception):  # A subclass may have no state to read.
                        where = ModuleGenerator(module, name, _digest(value))
                        self._found.setdefault(id(value), (where, Clones([value])))
        self._modules, self._count = set(modules), len(modules)
        for library in ("random", "numpy.random"):
            if library in modules:
                modules[library].seed()
        if "torch" in modules:
            modules["torch"].default_generator.seed()

    def drawn_from(self) -> list[ModuleGenerator]:
        return [where for where, clones in self._found.values() if clones.drawn_from()]


def _globals_of(module: object) -> dict[str, Any]:
    """Asked in the usual way, a lazy module would load."""
    is_module = issubclass(type(module), ModuleType)
    return dict(object.__getattribute__(module, "__dict__")) if is_module else {}


def _digest(generator: object) -> bytes:
    return hashlib.sha256(state_of(generator)).digest()


# In the parent


class Repeats:
    """Find a generator that comes with several of a job's chunks."""

    def __init__(self) -> None:
        self._last: tuple[range, dict[int, object]] = range(0), {}

    def among(self, span: range | None, lent: list[tuple[object, bytes]]) -> set[int]:
        """The positions of those of this chunk's generators that the last chunk had too."""
        if span is None or not lent:
            return set()
        (before, seen), self._last = self._last, (span, {id(each): each for each, _ in lent})
        # What a chunk does not reach is sent again, in one that overlaps it.
        is_apart = span.start not in before and before.start not in span
        return {at for at, (each, _) in enumerate(lent) if is_apart and id(each) in seen}


def give_back(lent: list[tuple[object, bytes]], states: dict[int, bytes]) -> bool:
    """``lent`` has each generator's state as it was sent. Return False if one has moved on."""
    with _giving_back:
        if any(state_of(lent[at][0]) != lent[at][1] for at in states):
            return False
        for at, state in states.items():
            _set_state(lent[at][0], state)
    return True


def is_repeated(generator: ModuleGenerator, companion: object) -> bool:
    """Whether another process has one in the same state, which only a seed can bring about."""
    ours = getattr(sys.modules.get(generator.module), generator.name, None)
    if is_generator_type(type(ours)) and _digest(ours) == generator.beginning:
        return True
    return _first_users.setdefault(generator.beginning, companion) != companion


def repeats_error(name: str, which: str) -> ValueError:
    return ValueError(
        f"{name} draws from a random generator that {which}. isolate=True clones that for each "
        f"process, so the draws repeat. {_CURE}"
    )

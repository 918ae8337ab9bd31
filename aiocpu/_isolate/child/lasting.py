"""In an actor's companion: let the script's globals and class attributes last from call to call.

Each call brings its function, with the parent's values of the globals and classes that it uses.
They would overwrite what the factory and earlier calls have left. So a value that arrives takes
effect only if the parent has changed it since it last arrived.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

from ..pickles.draws import Clones
from ..pickles.pickling import Parts, received_classes, unpack
from ..pickles.script_objects import NAMESPACES
from .fingerprints import digest_of

_MISSING = object()
_CODE = (FunctionType, staticmethod, classmethod, property)  # The newest is always right.


class Lasting:
    def __init__(self) -> None:
        self._arrived: dict[int, dict[str, int | None]] = {}  # digests, by the id of their home
        self._clones: list[Clones] = []  # of the parent's random generators, which now last too
        self._has_begun = False

    def unpack(
        self, parts: Parts, while_importing: Callable[[], AbstractContextManager[None]]
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        is_factory, self._has_begun = not self._has_begun, True
        before = {id(home): (home, dict(names)) for home, names in _homes()}
        try:
            unpacked = unpack(parts, while_importing)
        finally:
            homes = list(_homes())
            news = [
                self._merge(home, names, before.get(id(home), (0, {}))[1]) for home, names in homes
            ]
        if unpacked[1] and (any(news) or is_factory):
            self._clones.append(Clones(unpacked[1]))
        return unpacked

    def _merge(self, home: Any, names: Any, before: dict[str, Any]) -> bool:
        """Return whether any value has taken effect."""
        if id(home) not in self._arrived and isinstance(home, type):
            weakref.finalize(home, self._arrived.pop, id(home), None)
        arrived, has_news = self._arrived.setdefault(id(home), {}), False
        for name, value in list(names.items()):
            if value is before.get(name, _MISSING) or name.startswith("__") or type(value) in _CODE:
                continue
            former, arrived[name] = arrived.get(name, _MISSING), digest_of(value)
            # One that was set here before it first arrived is newer than the parent's, too.
            if name not in before or former not in (arrived[name], _MISSING):
                has_news = True
            elif isinstance(home, type):
                setattr(home, name, before[name])
            else:
                home[name] = before[name]
        return has_news

    def has_drawn(self) -> bool:
        return any([clones.drawn_from() for clones in self._clones])  # noqa: C419 - Each must look.


def _homes() -> Iterator[tuple[Any, Any]]:
    yield from ((names, names) for names in NAMESPACES.values())
    yield from ((cls, vars(cls)) for cls in list(received_classes))

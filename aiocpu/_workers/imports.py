"""Lift a worker's pin while it imports: libraries count the cores, and start threads, as they load.

The finder does nothing on other threads, or within an import that is lifted already. It stays in
`sys.meta_path`, since taking it out would make another thread's walk of that list skip an entry.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .worker import Host, this_thread


class LiftingFinder:
    def __init__(self) -> None:
        self._asking: set[tuple[Host, str]] = set()  # Other finders may ask all the rest in turn.

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        host = this_thread.host
        if host is None or not host.lifts_imports() or (host, name) in self._asking:
            return None
        self._asking.add((host, name))
        try:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if not hasattr(finder, "find_spec"):  # Leave the old protocol to importlib.
                    break
                if (spec := finder.find_spec(name, path, target)) is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _LiftingLoader(spec)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._asking.discard((host, name))


class _LiftingLoader:
    """Stands in for a spec's loader until the module runs, which then sees only the real one."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for those who call `importlib.util.find_spec`
        return type(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return _call_lifted(self._loader.create_module, spec)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            self._spec.loader = self._loader
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        _call_lifted(self._loader.exec_module, module)


def _call_lifted(step: Any, argument: object) -> Any:
    host = this_thread.host
    if host is None or not host.lifts_imports():
        return step(argument)
    try:
        with host.lift_pin(fully=True):
            return step(argument)
    finally:
        host.after_import()


@functools.cache
def install() -> None:
    import threadpoolctl  # noqa: F401 - First, since what follows each lifted import needs it.

    sys.meta_path.insert(0, LiftingFinder())

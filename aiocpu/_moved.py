"""Open the pickles of the first two releases, which name private modules.

Each of those modules answers with what `aiocpu` has under the name, wherever that is defined. If
the module itself is gone, an empty one stands in for it. The list is closed, since later pickles
name only `aiocpu` (see `_exports`).
"""

import functools
import sys
from collections.abc import Collection
from types import ModuleType

FORMER_HOMES = (
    # The first release's alone
    "aiocpu._pool.stats",
    "aiocpu._pool.worker",
    "aiocpu._probe",
    "aiocpu._schedule",
    # Both releases'
    "aiocpu.streams._batcher",
    "aiocpu.streams._pipeline",
    "aiocpu.streams._stage",
    "aiocpu.topology._model",
    # The second release's alone
    "aiocpu._blocking",
    "aiocpu._default",
    "aiocpu._isolate.sharing",
    "aiocpu._session.probing",
    "aiocpu._work.schedule",
    "aiocpu._work.steps.step",
    "aiocpu._workers.instances",
    "aiocpu._workers.observers",
    "aiocpu._workers.stats",
    "aiocpu._workers.worker",
    "aiocpu.streams._completions",
    "aiocpu.streams._stream",
)
_RENAMED = {"CpuTable": "_CpuTable"}


def register_former_homes(exported: Collection[str]) -> None:
    """Call it after `aiocpu`'s own imports, so that no stand-in takes a real module's place."""
    for home in FORMER_HOMES:
        vars(_module(home))["__getattr__"] = functools.partial(_find, exported, home)


def _find(exported: Collection[str], home: str, name: str) -> object:
    if (present_name := _RENAMED.get(name, name)) not in exported:
        raise AttributeError(f"module {home!r} has no attribute {name!r}")
    return getattr(sys.modules["aiocpu"], present_name)


def _module(name: str) -> ModuleType:
    """If a pickle is what first imports `aiocpu`, Python asks for each package on the way too."""
    if name not in sys.modules:
        _module(name.rpartition(".")[0])
        sys.modules[name] = ModuleType(name)
    return sys.modules[name]

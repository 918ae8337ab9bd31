"""Open the pickles of the first two releases, which name private modules.

Where such a module is gone, an empty one stands in for it, and answers with what `aiocpu` has under
the name. The list is closed, since later pickles name only `aiocpu` (see `_exports`).
"""

import functools
import sys
from collections.abc import Collection
from types import ModuleType

_GONE = (
    # The first release's alone
    "aiocpu._pool.stats",
    "aiocpu._pool.worker",
    "aiocpu._probe",
    "aiocpu._schedule",
    # Both releases'
    "aiocpu.streams._batcher",
    "aiocpu.streams._pipeline",
    "aiocpu.streams._stage",
    # The second release's alone
    "aiocpu._isolate.sharing",
    "aiocpu._workers.instances",
    "aiocpu._workers.observers",
    "aiocpu._workers.stats",
    "aiocpu._workers.worker",
)
_GONE_PACKAGES = ("aiocpu._pool",)
# These still exist, so a stand-in would hide them. Those that `import aiocpu` loads answer as a
# stand-in does. The others are loaded on demand, and must keep the names that pickles ask them for.
_STILL_THERE = (
    "aiocpu._blocking",
    "aiocpu._default",
    "aiocpu._session.probing",
    "aiocpu._work.schedule",
    "aiocpu._work.steps.step",
    "aiocpu.streams._completions",
    "aiocpu.streams._stream",
    "aiocpu.topology._model",
)
FORMER_HOMES = (*_GONE, *_STILL_THERE)
_RENAMED = {"CpuTable": "_CpuTable"}


def register_former_homes(exported: Collection[str]) -> None:
    """If a pickle is what first imports `aiocpu`, Python asks for each package on the way too."""
    for name in (*_GONE_PACKAGES, *_GONE):
        sys.modules.setdefault(name, ModuleType(name))
    for home in FORMER_HOMES:
        if home in sys.modules:
            vars(sys.modules[home])["__getattr__"] = functools.partial(_find, exported, home)


def _find(exported: Collection[str], home: str, name: str) -> object:
    if (present_name := _RENAMED.get(name, name)) not in exported:
        raise AttributeError(f"module {home!r} has no attribute {name!r}")
    return getattr(sys.modules["aiocpu"], present_name)

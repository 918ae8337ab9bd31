"""Pickles name the module that defined a value. These modules have moved, and still answer."""

import sys
from collections.abc import Callable
from types import ModuleType

from ._session.probing import probe
from ._work.schedule import Chunk, KernelJob
from ._workers.stats import QueueStats, Stats, WorkerStats
from ._workers.worker import Worker, current_worker, unpinned

_FORMER_HOMES: dict[str, tuple[type | Callable[..., object], ...]] = {
    "aiocpu._pool": (),
    "aiocpu._pool.stats": (QueueStats, Stats, WorkerStats),
    "aiocpu._pool.worker": (Worker, current_worker, unpinned),
    "aiocpu._probe": (probe,),
    "aiocpu._schedule": (Chunk, KernelJob),
}


def register_former_homes() -> None:
    for name, members in _FORMER_HOMES.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update({member.__name__: member for member in members}, __path__=[])

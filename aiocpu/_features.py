"""What `Runtime`'s methods need beyond a single call. Each part is imported at its first use.

Write ``features.name``, in annotations too. After that first use it costs one attribute lookup,
where an import statement in the method would cost a microsecond on every call.
"""

import functools
import sys
from typing import TYPE_CHECKING

from ._exports import on_demand

_HOMES = {
    "Actor": ".streams._actors.actor",
    "Batcher": ".streams._batchers.batcher",
    "Blocking": "._blocking",
    "ChunkStats": "._workers.observing.callbacks",
    "Completions": ".streams._completions",
    "Kernel": "._work.kernels",
    "KernelJob": "._work.schedule",
    "Pipeline": ".streams._pipelines.pipeline",
    "PowerBlock": "._session.blocks",
    "RuntimeExecutor": "._work.executor",
    "Step": "._work.steps.step",
    "Stream": ".streams._stream",
    "WindowLike": "._work.kernels",
    "broadcast_job": "._work.maps",
    "chain_job": "._work.steps.chain",
    "call_runner": "._work.runners",
    "check_map": "._work.maps",
    "is_in_memory": "._work.inputs",
    "map_job": "._work.maps",
    "observing": "._workers.observing.callbacks",
    "on_a_thread": "._work.reading",
    "refuse_isolate": "._work.kernels",
    "snapshot": "._work.inputs",
    "snapshot_without_blocking": "._work.reading",
    "stats": "._workers.observing.stats",
    "tiling": "._work.arrays.lazy",
    "tracing": "._workers.observing.trace",
}

if TYPE_CHECKING:
    from ._blocking import Blocking as Blocking
    from ._session.blocks import PowerBlock as PowerBlock
    from ._work.arrays.lazy import tiling as tiling
    from ._work.executor import RuntimeExecutor as RuntimeExecutor
    from ._work.inputs import is_in_memory as is_in_memory
    from ._work.inputs import snapshot as snapshot
    from ._work.kernels import Kernel as Kernel
    from ._work.kernels import WindowLike as WindowLike
    from ._work.kernels import refuse_isolate as refuse_isolate
    from ._work.maps import broadcast_job as broadcast_job
    from ._work.maps import check_map as check_map
    from ._work.maps import map_job as map_job
    from ._work.reading import on_a_thread as on_a_thread
    from ._work.reading import snapshot_without_blocking as snapshot_without_blocking
    from ._work.runners import call_runner as call_runner
    from ._work.schedule import KernelJob as KernelJob
    from ._work.steps.chain import chain_job as chain_job
    from ._work.steps.step import Step as Step
    from ._workers.observing import stats as stats
    from ._workers.observing.callbacks import ChunkStats as ChunkStats
    from ._workers.observing.callbacks import observing as observing
    from ._workers.observing.trace import tracing as tracing
    from .streams._actors.actor import Actor as Actor
    from .streams._batchers.batcher import Batcher as Batcher
    from .streams._completions import Completions as Completions
    from .streams._pipelines.pipeline import Pipeline as Pipeline
    from .streams._stream import Stream as Stream
else:
    __getattr__, __dir__ = on_demand(globals(), _HOMES)


@functools.cache
def load_all() -> None:
    """For a runtime that the program starts itself, and so means to keep.

    Later, an import would hold up a loop that is serving. It would also fail if by then the process
    had run out of file descriptors, or given up the right to read the package.
    """
    for name in _HOMES:
        getattr(sys.modules[__name__], name)

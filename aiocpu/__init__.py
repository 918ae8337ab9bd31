"""An asyncio-native CPU runtime: pinned per-core workers, power modes, kernels and streams."""

from typing import TYPE_CHECKING

from ._default import default_runtime, offload, set_default_runtime, to_thread
from ._errors import AiocpuError, AiocpuWarning, Overloaded, RuntimeClosed, TopologyError
from ._exports import export as _export
from ._exports import make_forks_wait_for_loading as _make_forks_wait_for_loading
from ._exports import on_demand as _on_demand
from ._moved import register_former_homes as _register_former_homes
from ._session.probing import probe
from ._workers.functions.current import Worker, current_worker, unpinned
from .power import Plan, PowerMode, plan
from .runtime import Runtime
from .topology import Cpu, Device, Topology
from .topology._model import _CpuTable as _CpuTable
from .window import Window

__version__ = "0.1.0"

__all__ = [
    "Actor",
    "ActorStats",
    "AiocpuError",
    "AiocpuWarning",
    "Batcher",
    "BatcherStats",
    "Blocking",
    "Chunk",
    "ChunkStats",
    "Completions",
    "Cpu",
    "Device",
    "Installation",
    "KernelJob",
    "Overloaded",
    "PerWorker",
    "Pipeline",
    "PipelineStats",
    "Plan",
    "PowerMode",
    "QueueStats",
    "Runtime",
    "RuntimeClosed",
    "StageStats",
    "Stats",
    "Step",
    "Stream",
    "Topology",
    "TopologyError",
    "Window",
    "Worker",
    "WorkerCrashed",
    "WorkerStats",
    "asgi",
    "current_worker",
    "default_runtime",
    "install",
    "offload",
    "per_worker",
    "plan",
    "probe",
    "set_default_runtime",
    "share",
    "to_thread",
    "unpinned",
]

# A single call needs none of these, so each is imported when it is first named.
_HOMES = {
    "Actor": ".streams",
    "ActorStats": "._workers.observing.stats",
    "Batcher": ".streams",
    "BatcherStats": "._workers.observing.stats",
    "Blocking": "._blocking",
    "Chunk": "._work.schedule",
    "ChunkStats": "._workers.observing.callbacks",
    "Completions": ".streams",
    "Installation": "._install.installation",
    "KernelJob": "._work.schedule",
    "PerWorker": "._workers.functions.instances",
    "Pipeline": ".streams",
    "PipelineStats": ".streams",
    "QueueStats": "._workers.observing.stats",
    "StageStats": ".streams",
    "Stats": "._workers.observing.stats",
    "Step": "._work.steps.step",
    "Stream": ".streams",
    "WorkerCrashed": "._isolate.errors",
    "WorkerStats": "._workers.observing.stats",
    "_rebuild": "._work.steps.step",
    "_receive": "._workers.functions.instances",
    "asgi": ".asgi",
    "install": "._install.installation",
    "per_worker": "._workers.functions.instances",
    "share": "._isolate.memory.sharing",
    "streams": ".streams",
}

if TYPE_CHECKING:
    from . import asgi
    from . import streams as streams
    from ._blocking import Blocking
    from ._install.installation import Installation, install
    from ._isolate.errors import WorkerCrashed
    from ._isolate.memory.sharing import share
    from ._work.schedule import Chunk, KernelJob
    from ._work.steps.step import Step
    from ._work.steps.step import _rebuild as _rebuild
    from ._workers.functions.instances import PerWorker, per_worker
    from ._workers.functions.instances import _receive as _receive
    from ._workers.observing.callbacks import ChunkStats
    from ._workers.observing.stats import ActorStats, BatcherStats, QueueStats, Stats, WorkerStats
    from .streams import Actor, Batcher, Completions, Pipeline, PipelineStats, StageStats, Stream
else:
    __getattr__, __dir__ = _on_demand(globals(), _HOMES)

# Stored pickles of a Topology, a Step and a PerWorker name these, so they must keep their names.
_NAMED_BY_PICKLES = ("_CpuTable", "_rebuild", "_receive")
_EXPORTED = [*__all__, *_NAMED_BY_PICKLES]

for _name in _EXPORTED:
    if _name not in _HOMES:
        _export(globals()[_name])
_register_former_homes(_EXPORTED)
_make_forks_wait_for_loading()

"""An asyncio-native CPU runtime: pinned per-core workers, power modes, kernels and streams."""

from . import asgi
from ._blocking import Blocking
from ._default import default_runtime, offload, set_default_runtime, to_thread
from ._errors import (
    AiocpuError,
    AiocpuWarning,
    Overloaded,
    RuntimeClosed,
    TopologyError,
    WorkerCrashed,
)
from ._exports import export as _export
from ._isolate.memory.sharing import share
from ._moved import register_former_homes as _register_former_homes
from ._session.probing import probe
from ._work.schedule import Chunk, KernelJob
from ._work.steps.step import Step, _rebuild
from ._workers.functions.current import Worker, current_worker, unpinned
from ._workers.functions.instances import PerWorker, _receive, per_worker
from ._workers.observing.observers import ChunkStats
from ._workers.observing.stats import BatcherStats, QueueStats, Stats, WorkerStats
from .power import Plan, PowerMode, plan
from .runtime import Runtime
from .streams import Batcher, Completions, Pipeline, PipelineStats, StageStats, Stream
from .topology import Cpu, Topology
from .topology._model import _CpuTable
from .window import Window

__version__ = "0.1.0"

__all__ = [
    "AiocpuError",
    "AiocpuWarning",
    "Batcher",
    "BatcherStats",
    "Blocking",
    "Chunk",
    "ChunkStats",
    "Completions",
    "Cpu",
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
    "offload",
    "per_worker",
    "plan",
    "probe",
    "set_default_runtime",
    "share",
    "to_thread",
    "unpinned",
]

# Stored pickles of a Topology, a Step and a PerWorker name these, so they must keep their names.
_NAMED_BY_PICKLES = (_CpuTable, _rebuild, _receive)
_EXPORTED = [*__all__, *(each.__name__ for each in _NAMED_BY_PICKLES)]

for _name in _EXPORTED:
    _export(globals()[_name])
_register_former_homes(_EXPORTED)

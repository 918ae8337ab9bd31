"""Streams, pipelines and batchers: flows of items, run as jobs on the one scheduler."""

from typing import TYPE_CHECKING

from .._exports import on_demand

__all__ = ["Batcher", "Completions", "Pipeline", "PipelineStats", "StageStats", "Stream"]

_HOMES = {
    "Batcher": "._batchers.batcher",
    "Completions": "._completions",
    "Pipeline": "._pipelines.pipeline",
    "PipelineStats": "._pipelines.stats",
    "StageStats": "._pipelines.stats",
    "Stream": "._stream",
}

if TYPE_CHECKING:
    from ._batchers.batcher import Batcher
    from ._completions import Completions
    from ._pipelines.pipeline import Pipeline
    from ._pipelines.stats import PipelineStats, StageStats
    from ._stream import Stream
else:
    __getattr__, __dir__ = on_demand(globals(), _HOMES)

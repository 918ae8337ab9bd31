"""Streams, pipelines, batchers and actors: blocks whose work runs as jobs on the one scheduler."""

from typing import TYPE_CHECKING

from .._exports import on_demand

__all__ = ["Actor", "Batcher", "Completions", "Pipeline", "PipelineStats", "StageStats", "Stream"]

_HOMES = {
    "Actor": "._actors.actor",
    "Batcher": "._batchers.batcher",
    "Completions": "._completions",
    "Pipeline": "._pipelines.pipeline",
    "PipelineStats": "._pipelines.stats",
    "StageStats": "._pipelines.stats",
    "Stream": "._stream",
}

if TYPE_CHECKING:
    from ._actors.actor import Actor
    from ._batchers.batcher import Batcher
    from ._completions import Completions
    from ._pipelines.pipeline import Pipeline
    from ._pipelines.stats import PipelineStats, StageStats
    from ._stream import Stream
else:
    __getattr__, __dir__ = on_demand(globals(), _HOMES)

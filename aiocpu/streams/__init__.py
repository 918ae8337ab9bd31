"""Streams, pipelines and batchers: flows of items, run as jobs on the one scheduler."""

from ._batchers.batcher import Batcher
from ._completions import Completions
from ._pipelines.pipeline import Pipeline
from ._pipelines.stats import PipelineStats, StageStats
from ._stream import Stream

__all__ = ["Batcher", "Completions", "Pipeline", "PipelineStats", "StageStats", "Stream"]

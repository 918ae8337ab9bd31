"""Streams, pipelines and batchers: flows of items, turned into jobs for the one scheduler."""

from ._batcher import Batcher
from ._completions import Completions
from ._pipeline import Pipeline
from ._stage import PipelineStats, StageStats
from ._stream import Stream

__all__ = ["Batcher", "Completions", "Pipeline", "PipelineStats", "StageStats", "Stream"]

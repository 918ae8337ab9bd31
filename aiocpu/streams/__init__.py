"""Pipelines and batchers: streams of items, turned into jobs for the one scheduler."""

from ._batcher import Batcher
from ._pipeline import Pipeline
from ._stage import PipelineStats, StageStats

__all__ = ["Batcher", "Pipeline", "PipelineStats", "StageStats"]

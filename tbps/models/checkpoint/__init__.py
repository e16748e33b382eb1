"""Checkpoints: the one place that reads and writes them. docs/files.md describes the format."""

from tbps.models.checkpoint.format import FORMAT_VERSION, Checkpoint, write_checkpoint
from tbps.models.checkpoint.opening import NotACheckpoint, find_checkpoint, open_checkpoint, selection
from tbps.models.checkpoint.state import Best, DataRecord, EpochState, TrainingState

__all__ = [
    "FORMAT_VERSION",
    "Best",
    "Checkpoint",
    "DataRecord",
    "EpochState",
    "NotACheckpoint",
    "TrainingState",
    "find_checkpoint",
    "open_checkpoint",
    "selection",
    "write_checkpoint",
]

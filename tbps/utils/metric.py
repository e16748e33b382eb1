"""The losses and metrics, under NAFS's import path."""

# ruff: noqa: F401
from tbps.evaluation.metrics import retrieval_metrics
from tbps.evaluation.table import rerank, visual_neighbours
from tbps.losses import *  # noqa: F403
from tbps.methods.nafs.local_scoring import local_score

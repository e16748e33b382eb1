"""The losses and metrics, under NAFS's import path."""

# ruff: noqa: F401
from tbps.evaluation.metrics import retrieval_metrics
from tbps.evaluation.table import rerank, visual_neighbours
from tbps.losses import (
    c_itc,
    cmpc,
    cmpm,
    cosines,
    identity_nce,
    identity_spread,
    image_nce,
    infonce,
    n_itc,
    projection_matching,
    r_itc,
    sdm,
    triplet_alignment,
)
from tbps.methods.nafs.local_scoring import local_score

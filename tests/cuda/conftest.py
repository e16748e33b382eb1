import os
import warnings
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from tbps.settings import RECIPES

REAL = os.environ.get("TBPS_CUDA_CHECKS") == "real"


# These differ from another recipe only in their numbers. Pretend GPUs are slow, and would run the same code again.
VARIANTS = () if REAL else ("best_v1", "fast", "pretrain", "clip", "cmpm", "tbps_clip_simplified")


@pytest.fixture(params=[name for name in RECIPES if name not in VARIANTS])
def recipe(request):
    return request.param


@pytest.fixture(params=RECIPES if REAL else ["nafs", "demo", "best", "rde", "market"])
def scoring_recipe(request):
    """One for each way of scoring. The others differ from these only within a step."""
    return request.param


@pytest.fixture
def gpus(request, monkeypatch):
    """As many GPUs as the module's `GPUS`. Gives a context manager that counts the host's waits by place."""
    monkeypatch.setattr("tbps.utils.devices.PAIRS_PER_GPU", 8)  # so that the tests' small batches are divided
    if REAL:
        yield _real_waits
        return
    from tests.cuda.pretend_cuda import pretend_gpus

    with pretend_gpus(request.module.GPUS) as seen:

        @contextmanager
        def waits():
            seen.clear()
            yield (found := Counter())
            found.update({place: count for (kind, place), count in seen.items() if kind == "wait"})

        yield waits


@contextmanager
def _real_waits():
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield (found := Counter())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found.update(f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message))

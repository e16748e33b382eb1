"""Prepares the environment before PyTorch is imported, and orders the tests. The fixtures are in fixtures.py."""

import os
from collections import Counter

# No test needs a network. One thread each keeps parallel tests from fighting over the cores.
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", HF_HUB_CACHE=os.devnull)
os.environ.update(ORT_DISABLE_TELEMETRY="1", SE_AVOID_STATS="true", WANDB_ERROR_REPORTING="false")
# Most tests compare bit for bit, which holds only on the CPU. test_cuda.py hands the GPUs back to the CUDA checks.
os.environ.setdefault("TBPS_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
if "TBPS_CUDA_CHECKS" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

MARKED_SECONDS = {"gpus": 60, "slow": 15, "browser": 3, "database": 2}  # roughly; any other test takes 0.5


def pytest_configure(config):
    # The fixtures import PyTorch. The process that only starts xdist's workers would make them all wait for that.
    if not config.getoption("numprocesses", None) or hasattr(config, "workerinput"):
        config.pluginmanager.import_plugin("tests.fixtures")


def pytest_collection_modifyitems(config, items):
    """Under xdist, the longest files start first, so that no worker is left alone with one at the end."""
    if hasattr(config, "workerinput"):
        seconds = Counter()
        for item in items:
            seconds[item.path] += max([0.5, *(MARKED_SECONDS.get(mark.name, 0) for mark in item.iter_markers())])
        items.sort(key=lambda item: (-seconds[item.path], item.path))

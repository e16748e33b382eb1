"""Starts the CUDA checks: on real GPUs where there are enough, and else on pretend ones."""

import os
import sys
from functools import cache
from subprocess import check_output

GROUPS = {"one_gpu": 1, "two_gpus": 2}  # each is a module here, with the GPUs that it needs


def _environment(real):
    environment = dict(os.environ)
    visible = environment.get("TBPS_TEST_GPUS", environment.get("CUDA_VISIBLE_DEVICES", "all")) if real else ""
    environment["CUDA_VISIBLE_DEVICES"] = visible
    if visible == "all":
        del environment["CUDA_VISIBLE_DEVICES"]
    return environment | {"TBPS_CUDA_CHECKS": "real" if real else "pretend"}


@cache
def real_gpus():
    if _environment(real=True).get("CUDA_VISIBLE_DEVICES") == "":
        return 0
    code = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    return int(check_output([sys.executable, "-c", code], env=_environment(real=True)))


def processes():
    """The groups for each process. Without a GPU they share one, since setting up pretend GPUs takes long."""
    return [[group] for group in GROUPS] if real_gpus() else [list(GROUPS)]


def checks(groups):
    """The command line that runs these groups from the repository's root, and its environment."""
    files = [f"tests/cuda/{group}.py" for group in groups]
    line = [sys.executable, "-m", "pytest", *files, "-q", "-p", "no:cacheprovider", "--tb=short"]
    return line, _environment(real=real_gpus() >= max(map(GROUPS.get, groups)))

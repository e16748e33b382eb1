import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cuda.launch import GROUPS, real_gpus
from tests.helpers import ROOT

pytestmark = pytest.mark.gpus


def gpu_check(*arguments):
    line = ["bash", ROOT / "scripts/gpu_check.sh", *arguments]
    return subprocess.run(line, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True)


@pytest.mark.slow
def test_the_cuda_checks_pass():
    if torch.__version__ < "2.14" and real_gpus() < max(GROUPS.values()):
        pytest.skip("pretend GPUs need PyTorch 2.14")
    done = gpu_check("--pretend", "--seconds", "3000", "--benchmarks", "start_up")
    found = json.loads(Path("gpu_check.json").read_text())
    for group in GROUPS:
        assert found["tests"][group]["outcome"] == "passed", found["tests"][group]["output"]
        assert list(found["tests"][group]["tests"].values()).count("passed") > 20
    timed = found["benchmarks"]["start_up"]
    assert timed["start_up"]["help_seconds"] > 0 and timed["setup"]["torch"] == torch.__version__
    assert done.returncode == 0 and found["passed"]


def test_the_gpu_check_ends_at_its_time_limit_and_says_so(monkeypatch):
    monkeypatch.setenv("TBPS_TEST_GPUS", "")
    assert gpu_check("--pretend", "--seconds", "0").returncode == 1
    found = json.loads(Path("gpu_check.json").read_text())
    assert {part["outcome"] for part in (*found["tests"].values(), *found["benchmarks"].values())} == {"out of time"}

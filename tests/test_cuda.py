import subprocess

import pytest
import torch

from tests.cuda.launch import GROUPS, checks
from tests.helpers import ROOT


@pytest.mark.parametrize("group", GROUPS)
def test_the_cuda_checks_pass(group):
    line, environment = checks(group)
    if environment["TBPS_CUDA_CHECKS"] == "pretend" and torch.__version__ < "2.14":
        pytest.skip("pretend GPUs need PyTorch 2.14")
    done = subprocess.run(line, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]

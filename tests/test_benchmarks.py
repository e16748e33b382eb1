import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.common import agreement, caption_lengths

RUN = Path(__file__).parents[1] / "benchmarks" / "run.py"


def test_json_output_is_one_object_with_both_sides(tmp_path):
    command = [sys.executable, RUN, "local_score", "--repeats", "1", "--json"]
    results = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    found = results["local_score"]
    assert found["ratio"] == pytest.approx(found["plain"] / found["tuned"], rel=2e-3)
    assert results["setup"]["tuned_configuration"]["precision"] == "auto"


@pytest.mark.parametrize("tuned", [1.1, float("nan")])
def test_sides_that_disagree_fail_the_benchmark(tuned):
    with pytest.raises(SystemExit, match="differ"):
        agreement([1.0], [tuned], 1e-3)


def test_captions_have_the_lengths_of_cuhk_pedes():
    lengths = caption_lengths(10_000)
    assert (min(lengths), round(sum(lengths) / len(lengths)), max(lengths) <= 90) == (10, 24, True)

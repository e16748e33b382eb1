"""`--dry_run` estimates a run."""

from pathlib import Path

import pytest

from tbps.training.api import train
from tests import tiny


@pytest.mark.parametrize("method", ["cmpm", "rde"])
def test_a_dry_run_gives_the_plan_and_leaves_nothing(method, tbps, trained, models, data):
    flags, size = tiny.flags_for(method, models, data), (trained(method) / "last.pth.tar").stat().st_size
    said = tbps("train", **flags, dry_run=True).out
    assert all(part in said for part in ("2 epochs of 4 steps", "Expected time", "Peak memory", "Disk needed"))
    assert ("The published rde run has" in said) == (method == "rde")
    assert train(**flags, save_every=1, dry_run=True).disk_bytes == pytest.approx(6 * size, rel=0.1)
    assert not list(Path().iterdir())

"""Resuming a run whose images have changed."""

import shutil
from pathlib import Path

import pytest

from tbps import train
from tests.helpers import images_that_are_checked, load


def test_resuming_reads_only_the_images_that_changed(demo, data, monkeypatch):
    flags = demo | {"image_dir": shutil.copytree(data, "set")}
    train(**flags)
    read = images_that_are_checked(monkeypatch)
    monkeypatch.setenv("TBPS_CACHE", "as_on_another_machine")
    image = Path("set/imgs/camera_1/00003.png")
    image.write_bytes(image.read_bytes() + b"repaired")
    train(**flags | {"num_epoches": 2}, resume=True)
    assert read == ["00003.png"] and len(load("run/last.pth.tar")["data"]["seen_before"]) == 1


@pytest.mark.parametrize("many", [False, True])
def test_resuming_notices_a_picture_that_changed_and_kept_its_size(many, tbps, demo, data, monkeypatch):
    monkeypatch.setattr("tbps.datasets.scan.MANY_IMAGES", 19 if many else 100)
    flags = demo | {"image_dir": shutil.copytree(data, "set")}
    train(**flags)
    image = Path("set/imgs/camera_1/00003.png")
    image.write_bytes(image.read_bytes()[:-1] + b"x")
    assert "1 of the run's images have changed" in tbps("train", **flags | {"num_epoches": 2}, resume=True).out

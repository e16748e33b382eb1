"""Resuming a run whose images have changed."""

import shutil
from pathlib import Path

import pytest
import torch

from tbps import train
from tests.helpers import images_that_are_checked, load


def test_among_very_many_images_resuming_reads_only_those_that_changed(demo, data, monkeypatch):
    flags = demo | {"image_dir": shutil.copytree(data, "set")}
    train(**flags)
    saved = load("run/last.pth.tar")
    del saved["data"]["images_digest"]  # as after a stop for repairs, and in earlier releases
    torch.save(saved, "run/last.pth.tar")
    read = images_that_are_checked(monkeypatch)
    monkeypatch.setenv("TBPS_CACHE", "as_on_another_machine")
    for module in ("data", "saving"):
        monkeypatch.setattr(f"tbps.training.{module}.MANY_IMAGES", 19)
    image = Path("set/imgs/camera_1/00003.png")
    image.write_bytes(image.read_bytes() + b"repaired")
    train(**flags | {"num_epoches": 2}, resume=True)
    assert read == ["00003.png"] and len(load("run/last.pth.tar")["data"]["seen_before"]) == 1


@pytest.mark.parametrize("change", ["very many", "another machine", "validation", "validate_on", "swap"])
def test_resuming_refuses_a_picture_that_changed_even_if_it_kept_its_size(change, refused, demo, data, monkeypatch):
    monkeypatch.setattr("tbps.datasets.scan.MANY_IMAGES", 19 if change == "very many" else 100)
    flags = demo | {"batch_size": 32, "image_dir": shutil.copytree(data, "set")}
    flags |= {"image_dir": data, "validate_on": "set"} if change == "validate_on" else {}
    train(**flags)
    if change == "another machine":
        monkeypatch.setenv("TBPS_CACHE", "another_cache")
    image = Path("set/imgs/camera_1", "00009.png" if change.startswith("validat") else "00003.png")
    content = image.read_bytes()
    if change == "swap":
        image.with_name("00004.png").replace(image)
        image.with_name("00004.png").write_bytes(content)
    else:
        image.write_bytes(content[:-1] + b"x")
    assert "Cannot resume with changed images" in refused("train", **flags | {"num_epoches": 2}, resume=True)

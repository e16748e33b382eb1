"""What is fetched from the hub, with a folder standing in for it."""

import os
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

from tbps import load_model
from tbps.models import hub
from tests import tiny
from tests.helpers import load


@pytest.mark.parametrize("damage", ["rename", "drop one", "reshape one"])
def test_a_backbone_whose_weights_do_not_fit_is_refused(damage, refused, models, data, tmp_path):
    file = shutil.copytree(models / "clip", tmp_path / "clip") / "model.safetensors"
    weights = safetensors.torch.load_file(file)
    if damage == "rename":
        weights = {f"other.{number}": tensor for number, tensor in enumerate(weights.values())}
    elif damage == "drop one":
        del weights["text_projection.weight"]
    else:
        weights["text_projection.weight"] = torch.zeros(3, 3)
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in weights.items()}, file, {"format": "pt"})
    assert "would stay random" in refused("test", backbone="clip", image_dir=data)


def test_a_revision_is_pinned_recorded_and_downloaded_once(tbps, models, data, tmp_path, monkeypatch):
    snapshot, asked, loaded = shutil.copytree(models / "clip", tmp_path / "snapshots/abc123"), [], []

    def download(repository, file, revision):
        asked.append((repository, revision))
        return snapshot / file

    def from_snapshot(original):
        def from_pretrained(repository, revision=None, **options):
            if repository != snapshot and repository != str(snapshot):  # the library also calls itself
                loaded.append((repository, revision, os.environ.get(hub.NO_CONVERSION), options.get("use_kernels")))
            return original(snapshot, **options)

        return from_pretrained

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for auto in (transformers.AutoConfig, transformers.AutoModel, transformers.AutoTokenizer):
        monkeypatch.setattr(auto, "from_pretrained", from_snapshot(auto.from_pretrained))
    tbps("train", **tiny.flags_for("clip", models, data, backbone="maker/clip@v2", checkpoint_dir="run"))
    assert asked == [("maker/clip", "v2")]
    assert loaded == [("maker/clip", "abc123", "1", kernels) for kernels in (None, False, None)]
    assert load("run/last.pth.tar")["parts"]["revisions"] == {"maker/clip": "abc123"}


def test_loading_leaves_the_settings_of_transformers_as_they_were(models):
    transformers.logging.set_verbosity_warning()
    load_model(backbone=str(models / "clip"))
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING and hub.NO_CONVERSION not in os.environ


@pytest.mark.parametrize(("weights", "name"), [("a1", "timm/resnet18.a1_in1k"), ("tv", "timm/resnet18.tv_in1k")])
def test_imagenet_weights_chooses_the_repository(weights, name, refused, demo):
    flags = demo | {"image_model": "resnet18", "pretrained": True, "imagenet_weights": weights}
    assert f"Cannot download or open {name}" in refused("train", **flags)

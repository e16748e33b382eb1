"""What is fetched from the hub, with a folder standing in for it."""

import os
import random
import shutil

import huggingface_hub
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

from tbps import Index, load_model
from tbps.inference.pytorch import TorchEncoder
from tbps.models import pretrained as hub
from tbps.models.dual_encoder import CLIP_STATISTICS
from tbps.models.tokenizer import Tokenizer
from tbps.search.indexing import Indexer
from tbps.utils import cache
from tests import tiny
from tests.helpers import load, run_python


@pytest.mark.parametrize("damage", ["rename", "drop one", "reshape one", "add an adapter"])
def test_a_backbone_whose_weights_do_not_fit_is_refused(damage, refused, models, data, tmp_path):
    file = shutil.copytree(models / "clip", tmp_path / "clip") / "model.safetensors"
    weights = safetensors.torch.load_file(file)
    if damage == "rename":
        weights = {f"other.{number}": tensor for number, tensor in enumerate(weights.values())}
    elif damage == "drop one":
        del weights["text_projection.weight"]
    elif damage == "add an adapter":
        weights["vision_model.encoder.layers.0.adapter.weight"] = torch.ones(2, 2)
    else:
        weights["text_projection.weight"] = torch.zeros(3, 3)
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in weights.items()}, file, {"format": "pt"})
    reason = "holds vision_model.encoder.layers.0.adapter.weight" if "adapter" in damage else "would stay random"
    assert reason in refused("test", backbone="clip", image_dir=data)


@pytest.fixture
def on_the_hub(models, tmp_path, monkeypatch):
    """Makes every hub id stand for one commit of a tiny SigLIP, and lists what is downloaded and what is loaded."""
    snapshot, asked, loaded = shutil.copytree(models / "siglip", tmp_path / "snapshots/abc123"), [], []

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
    return asked, loaded


def test_a_revision_is_pinned_recorded_and_downloaded_once(tbps, models, data, on_the_hub):
    asked, loaded = on_the_hub
    tbps("train", **tiny.flags_for("clip", models, data, backbone="maker/clip@v2", checkpoint_dir="run"))
    assert asked == [("maker/clip", "v2")]
    assert loaded == [("maker/clip", "abc123", "1", kernels) for kernels in (None, False, None)]
    assert load("run/last.pth.tar")["parts"]["revisions"] == {"maker/clip": "abc123"}


def test_a_commit_is_hashed_and_its_tokenizer_is_read_only_once(data, on_the_hub, monkeypatch):
    def record(out, **flags):
        return Indexer(data / "imgs", out, settings=flags).prepare().store.info().model

    first = record("first")
    assert first.origin == {"backbone": "google/siglip2-base-patch16-224@abc123"}
    assert record("smaller", image_size="32x16").fingerprint != first.fingerprint
    monkeypatch.setattr(TorchEncoder, "fingerprint", None)
    monkeypatch.setattr(Tokenizer, "describe", None)
    monkeypatch.setattr("tbps.models.towers.find_registers", None)
    assert record("second") == first and Index("first").model.origin == first.origin


def test_what_a_model_yielded_is_forgotten_when_its_code_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "PACKAGE", tmp_path)
    monkeypatch.setattr(cache, "model_code_digest", cache.model_code_digest.__wrapped__)  # as in a new process
    for edit, (folder, expected) in enumerate([("models", 0), ("cli", 0), ("methods", 2), ("models", 3)]):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "code.py").write_text(f"edit = {edit}")
        assert cache.remembered("backbones", "key", lambda edit=edit: edit) == expected


def test_a_backbones_own_mean_and_deviation_are_used_and_kept(tbps, models, data):
    backbone = shutil.copytree(models / "clip", "backbone")
    flags = tiny.flags_for("clip", models, data, backbone=backbone)
    Index.build(data / "imgs", "index", load_model(backbone=backbone, pixel_statistics="family"))
    shutil.rmtree("index/model.0")  # earlier releases kept no copy
    transformers.CLIPImageProcessor(image_mean=[0.5] * 3, image_std=[0.25] * 3).save_pretrained(backbone)
    assert Index("index").model.model.inputs.statistics == CLIP_STATISTICS
    tbps("train", **flags, checkpoint_dir="run")
    untuned = load_model(backbone=backbone)
    shutil.rmtree(backbone)
    assert untuned.model.inputs.statistics == load_model("run").model.inputs.statistics == ((0.5,) * 3, (0.25,) * 3)


def test_no_library_reports_on_its_use():
    code = "import os, tbps; print(os.environ['ORT_DISABLE_TELEMETRY'], os.environ['HF_HUB_DISABLE_TELEMETRY'])"
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert run_python("-c", code, env=environment).stdout.split() == ["1", "1"]


def test_loading_leaves_the_settings_of_transformers_as_they_were(models):
    transformers.logging.set_verbosity_warning()
    load_model(backbone=str(models / "clip"))
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING and hub.NO_CONVERSION not in os.environ


@pytest.mark.parametrize(
    ("weights", "name"), [({"imagenet_weights": "a1"}, "timm/resnet18.a1"), ({}, "timm/resnet18.tv")]
)
def test_imagenet_weights_chooses_the_repository(weights, name, refused, demo):
    flags = demo | {"image_model": "resnet18", "pretrained": True} | weights
    assert f"Cannot download or open {name}" in refused("train", **flags)


def test_the_shorter_tokenizer_for_ascii_gives_the_same_ids():
    sentences = ["a red coat", "A RED Coat, 2 bags", "un caf\xe9 r\xe9cent", "\u7ea2\u8272 coat"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.train_from_iterator(sentences, tokenizers.trainers.BpeTrainer(special_tokens=["<unk>"]))
    state = Tokenizer.describe_words({}) | {"pieces": backend.to_str(), "cleaning": "lower"}
    del state["words"]
    tokenizer = Tokenizer(state)
    jumbled = [" ".join("".join(random.Random(seed).choices(sentences[1], k=20)).split()) for seed in range(50)]
    for text in [*jumbled, *sentences]:
        assert tokenizer.encode(text) == backend.encode(text.lower()).ids
    assert tokenizer._ascii_pieces.get_vocab_size() < tokenizer.size == backend.get_vocab_size()

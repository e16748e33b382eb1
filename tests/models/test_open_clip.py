"""Backbones of open_clip, against that library's own outputs."""

import json
from unittest.mock import patch

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
from PIL import Image

from tbps import Index, UserError, export_model, load_model, train
from tests import tiny

TEXT = {"context_length": 20, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2}
SMALL = {"embed_dim": 32, "depth": 2, "num_heads": 2}
NO_PROJECTION = {"timm_proj": None, "image_size": 64}
MODELS = {  # the kinds of OpenAI's CLIP, CLIPA, EVA-CLIP, PE-Core, MobileCLIP 2 and SigLIP
    "plain": {"vision_cfg": {"image_size": 64, "layers": 2, "width": 32, "head_width": 16, "patch_size": 16}},
    "clipa": {"vision_cfg": {"image_size": 64, "layers": 1, "width": 32, "head_width": 16, "patch_size": 32}},
    "resnet": {"vision_cfg": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 4, "head_width": 32}},
    "eva": {"timm_model_name": "eva02_base_patch16_clip_224", "timm_pool": "token", "kwargs": SMALL},
    "pe": {"timm_model_name": "vit_pe_core_tiny_patch16_384", "timm_pool": "map", "kwargs": SMALL},
    "mobile": {"timm_model_name": "fastvit_t8", "timm_pool": "avg", "kwargs": {"layers": [1, 1, 1, 1]}},
    "siglip": {"timm_model_name": "vit_base_patch16_siglip_224", "timm_pool": "map", "kwargs": SMALL},
}
SENTENCES = ["A woman in a RED t-shirt, with no bag!", "someone's  café_2 &amp; " + "blue shorts and " * 9]


def write_model(folder, kind):
    folder.mkdir()
    model = {"embed_dim": 24, "text_cfg": TEXT, **MODELS[kind]}
    if "vision_cfg" not in model:
        vision = dict(MODELS[kind])
        options = vision.pop("kwargs") | ({} if kind == "mobile" else {"img_size": 64})
        vision |= NO_PROJECTION | {"timm_model_kwargs": options}
        text = TEXT | {"no_causal_mask": kind in ("mobile", "siglip")}
        model = {"embed_dim": 24, "vision_cfg": vision, "text_cfg": text, "custom_text": True}
    if kind == "siglip":
        tiny.write_backbone(folder, "siglip")
        (folder / "config.json").unlink()
        model["text_cfg"] |= {"hf_tokenizer_name": "x/y", "tokenizer_kwargs": {"clean": "canonicalize"}}
        model["text_cfg"] |= {"pool_type": "last", "vocab_size": 40}
        (folder / "model.safetensors").unlink()
    if kind == "clipa":
        tiny.write_bert(folder)
        for name in ("config.json", "model.safetensors"):
            (folder / name).unlink()
        tokenizer = {"hf_tokenizer_name": "x/y", "tokenizer_kwargs": {"strip_sep_token": True}, "vocab_size": 50}
        model["text_cfg"] = TEXT | tokenizer | {"pool_type": "last", "no_causal_mask": True}
    statistics = {"mean": [0, 0, 0], "std": [1, 1, 1]} if kind == "mobile" else {}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": model, "preprocess_cfg": statistics}))
    torch.manual_seed(0)
    weights = open_clip.create_model(f"local-dir:{folder}").state_dict()
    weights = {name: x + 0.05 * torch.rand(x.shape) if x.is_floating_point() else x for name, x in weights.items()}
    safetensors.torch.save_file(weights, folder / "open_clip_model.safetensors")
    return folder


@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_features_equal_those_of_open_clip(kind, tmp_path):
    name = f"local-dir:{write_model(tmp_path / kind, kind)}"
    theirs, _, prepare = open_clip.create_model_and_transforms(name)
    ours = load_model(backbone=name, precision="fp32")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    expected = theirs.eval().encode_image(prepare(image)[None], normalize=True)
    torch.testing.assert_close(ours.encode_images(image)["embedding"], expected)
    expected = theirs.encode_text(open_clip.get_tokenizer(name)(SENTENCES), normalize=True)
    torch.testing.assert_close(ours.encode_texts(SENTENCES)["embedding"], expected)

    upright = torch.rand(2, 3, 128, 64)
    output, tower = ours.model.image_model(upright, details=True), ours.model.image_model
    torch.testing.assert_close(output.pooled, tower(upright).pooled)
    assert output.tokens.shape[2] == tower.token_width
    stripes = torch.nn.functional.adaptive_avg_pool1d(output.tokens.mT, 3).mT
    with patch("torch.nn.functional.adaptive_avg_pool1d", None):  # on MPS it needs divisible sizes
        torch.testing.assert_close(tower.stripes(output, (128, 64), 3), stripes)
    if kind == "clipa":
        with pytest.raises(UserError, match="cannot take 48x24"):
            load_model(backbone=name, image_size="48x24")
    if kind == "plain":
        resized = open_clip.create_model(name, force_image_size=(128, 64)).eval()
        torch.testing.assert_close(output.pooled, resized.encode_image(upright), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["plain", "mobile"])
def test_best_trains_on_one_and_the_run_then_needs_no_backbone(kind, data, tmp_path):
    folder = write_model(tmp_path / kind, kind)
    start = load_model(backbone=folder).model.state_dict()
    flags = {"image_size": "64x32", "batch_size": 8, "num_epoches": 1, "frozen_layers": 1, "select_on": "last"}
    run = train("best", backbone=folder, image_dir=data, frozen_text_layers=1, **flags)
    folder.rename(tmp_path / "gone")
    changed = [name for name, x in run.model().model.state_dict().items() if name in start and not x.equal(start[name])]
    assert any("resblocks.1." in name for name in changed) and any(name.startswith("image_") for name in changed)
    assert not [name for name in changed if "resblocks.0." in name or "_embedding" in name or "running_" in name]
    export_model(run.folder, "bundle")
    assert len(Index.build(data / "imgs", "index", model_path="bundle").search("a red jacket", 3)) == 3
    second = train("rerank", init_from=run.folder, image_dir=data, batch_size=8, num_epoches=1, matcher_width=32)
    assert second.history[0]["loss"]["matching"] > 0


def test_a_tower_with_fixed_positions_refuses_another_size(tmp_path):
    vision = {"timm_model_name": "vitamin_small_224", "timm_pool": "", "timm_model_kwargs": {"depth": 1}}
    model = {"embed_dim": 24, "custom_text": True, "vision_cfg": vision, "text_cfg": TEXT}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": model}))
    weights = open_clip.create_model(f"local-dir:{tmp_path}").state_dict()
    safetensors.torch.save_file(weights, tmp_path / "open_clip_model.safetensors")
    with pytest.raises(UserError, match="cannot take 256x128"):
        load_model(backbone=tmp_path, image_size="256x128")


def test_what_cannot_work_is_refused_by_name(data, tmp_path, refused):
    folder = write_model(tmp_path / "plain", "plain")
    flags = {"backbone": folder, "image_dir": data, "batch_size": 8}
    assert "--method irra does not work" in refused("train", recipe="irra", **flags)
    assert "transformers cannot run" in refused("export", backbone=folder, out="out", format="transformers")
    (folder / "open_clip_model.safetensors").unlink()
    assert "has no weights" in refused("train", recipe="best", nsave="other", **flags)
    config = {"model_cfg": {"vision_cfg": {}, "text_cfg": {"hf_model_name": "roberta-base"}}}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    assert "another model of the hub" in refused("train", recipe="best", nsave="third", **flags)

"""NAFS, against its plain version and its own files."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks import plain
from tbps import load_model
from tbps.methods.nafs import Nafs
from tbps.models.model import Model
from tbps.models.two_branch import BERT_KINDS
from tbps.settings import resolve
from tests import tiny
from tests.helpers import assert_same_gradients, load, reference


@pytest.mark.parametrize("kind", BERT_KINDS)
def test_nafs_has_the_plain_versions_loss_and_gradients(kind, models, data, tmp_path):
    tiny.write_bert(tmp_path / kind, kind)
    stepper, batch = tiny.build(tiny.flags_for("nafs", models, data, language_model=tmp_path / kind))
    model = stepper.model.eval().double()
    slow = plain.Nafs(model).eval()
    (expected := slow(batch)).backward()
    (loss := sum(model.losses(model(batch) | {"label": batch["label"]}, stepper.settings, 0).values())).backward()
    torch.testing.assert_close(loss, expected)
    found, wanted = (
        {n: p.grad for n, p in m.named_parameters() if p.requires_grad} for m in (stepper.model, slow.model)
    )
    assert_same_gradients(found, wanted)


def test_nafs_cuts_captions_and_sub_sentences(models, data):
    inputs = tiny.build(tiny.flags_for("nafs", models, data, max_length=6))[0].model.inputs
    red, blue = inputs.tokenizer.encode("red blue")
    text = inputs.text("red red red red red red")
    assert text["tokens"].tolist() == [2, *[red] * 5] and text["sentence_lengths"].tolist() == [6, 3]
    assert text["sentences"][1, :3].tolist() == [2, 0, 3]
    assert inputs.text("; blue. red")["sentences"][:, :3].tolist() == [[2, 3, 0], [2, blue, 3]]
    assert 3 not in inputs.tokenizer.encode("[SEP]")


def test_shuffled_stripes_return_to_their_places(models, data):
    cnn = tiny.build(tiny.flags_for("nafs", models, data))[0].model.image_model.eval()
    images = torch.randn(2, 3, 96, 32)
    in_order, cnn.training = cnn(images)[0], True
    assert any(not torch.equal(cnn(images, seed)[0], in_order) for seed in range(3))
    rows = torch.arange(6.0).view(1, 1, 6, 1)
    for seed in range(6):
        assert torch.cat(cnn._branch(rows, 3, torch.Generator().manual_seed(seed))).tolist() == [[0.5], [2.5], [4.5]]


def write_nafs_file(ours, path):
    """Our NAFS checkpoint under the original's names, in its pre-zip format."""
    names = {"language_model.encoder": "language_model.textExtractor", "image_head.0": "conv_images"}
    names |= {"image_head.1": "bottleneck_image", "text_head.0": "conv_text", "text_head.1": "bottleneck_text"}
    stripes = ["fc_p2_list%s.0", "fc_p2_list%s.1", "fc_p2_list%s.2", "fc_p3_list%s.0", "fc_p3_list%s.1"]
    names |= {f"stripe_heads.{i}": name % "" for i, name in enumerate(stripes)}
    for ours_name, word in (("image_queries", "query"), ("image_values", "value")):
        names |= {f"{ours_name}.{i}": n % f"_{word}" for i, n in enumerate(["global_image%s", *stripes])}
    for word in ("key", "value"):
        names |= {f"text_{word}s.0": f"local_fc_text_{word}", f"text_{word}s.1": f"local_bottleneck_text_{word}"}
    network = {"module.language_model.textExtractor.pooler.dense.bias": torch.zeros(32)}
    for key, tensor in ours.items():
        key = re.sub("|".join(map(re.escape, names)), lambda match: names[match[0]], key, count=1)
        network[f"module.{key}"] = tensor[..., None, None] if re.match(r"conv_\w+.weight", key) else tensor
    content = {"network": network, "W": torch.nn.Parameter(network.pop("module.objective.W")), "epoch": 0}
    torch.save(content | {"optimizer": {"state": {}, "param_groups": []}}, path, _use_new_zipfile_serialization=False)


def test_the_keys_that_nafs_really_saves_fill_every_tensor_of_ours(models, tmp_path):
    """Shapes alone, so that the full-size networks take no memory."""
    transformers.BertConfig().save_pretrained(shutil.copytree(models / "bert", tmp_path / "base"))
    with torch.device("meta"):
        imported = Nafs.import_checkpoint(
            {"network": {key: torch.empty(n) for key, n in reference("nafs_keys").items()}}
        )
        ours = Model(resolve(imported.settings | {"language_model": tmp_path / "base", "pretrained": False}))
    expected = {key: tensor.shape for key, tensor in ours.state_dict().items() if key != "objective.W"}
    assert {key: tensor.shape for key, tensor in imported.weights.items()} == expected


def test_a_file_that_nafs_wrote_is_tested_resumed_and_searched(tbps, refused, models, data):
    flags = tiny.flags_for("nafs", models, data, image_model="resnet18", num_classes=8)
    weights = tiny.build(flags | {"pretrained": False})[0].model.state_dict()
    Path("theirs").mkdir()
    write_nafs_file(weights, "theirs/best_model.pth.tar")
    own = {"language_model": models / "bert", "image_size": "64x32"}
    opened = load_model("theirs", **own).model.state_dict()
    assert all(torch.equal(opened[key], weights[key]) for key in weights if key != "objective.W")
    assert "written by NAFS" in tbps("test", model_path="theirs", image_dir=data, **own).out
    write_nafs_file(weights | {"image_model.adapter.weight": torch.ones(2)}, "adapted.pth.tar")
    for losses in ({}, {"CMPM": True}):
        assert "image_model.adapter.weight" in refused(
            "test", model_path="adapted.pth.tar", image_dir=data, **own | losses
        )
    tbps("index", data / "imgs", out="index", model_path="theirs", **own)
    assert len(tbps("search", "index", "red jacket").out.splitlines()) == 10
    log = tbps("train", **flags, lr=1e-12, resume=True, model_path="theirs/best_model.pth.tar", log_dir="run").out
    assert "fresh optimizer" in log and "Epoch 1" in log and "Epoch 0" not in log
    torch.testing.assert_close(load("run/last.pth.tar")["network"]["objective.W"], weights["objective.W"])

"""The CMPM baseline and its branches."""

import json
from pathlib import Path

import pytest
import torch

from tbps import load_model
from tbps.models.model import Model
from tbps.models.tokenizer import Tokenizer
from tbps.models.two_branch import BiLstm
from tbps.settings import resolve
from tests import tiny
from tests.helpers import metrics


def test_the_bilstm_is_pytorchs_on_packed_captions():
    ours, theirs = BiLstm(9, 4), torch.nn.LSTM(4, 4, batch_first=True, bidirectional=True)
    theirs.load_state_dict(
        ours.forwards.state_dict() | {f"{k}_reverse": v for k, v in ours.backwards.state_dict().items()}
    )
    tokens = torch.randint(9, (2, 7))
    torch.testing.assert_close(ours(tokens, torch.tensor([7, 3]))[1, :3], theirs(ours.embedding(tokens[1, :3]))[0])


def test_the_cmpm_recipe_builds_mobilenet(data):
    model = Model(resolve({"recipe": "cmpm", "pretrained": False, "image_dir": str(data)}))
    assert model.image_features(torch.randn(2, 3, 64, 32))["image"].shape == (2, 512)


@pytest.mark.parametrize("method", ["cmpm", "clip"])
def test_a_trainable_text_encoder_runs_even_if_no_loss_reads_it(method, models, data):
    stepper, batch = tiny.build(tiny.flags_for(method, models, data, losses="image_nce"))
    assert stepper.model(batch)["text"].requires_grad  # or several processes would wait for its gradients


@pytest.mark.parametrize("pooling", ["max", "mean"])
def test_the_baseline_pools_a_caption_without_its_padding(pooling, models, data):
    stepper, batch = tiny.build(
        tiny.flags_for("cmpm", models, data, language_model=models / "bert", text_pooling=pooling)
    )
    model = stepper.model.eval()
    assert len(batch["length"].unique()) > 1
    for found, tokens, length in zip(model.text_features(batch)["text"], batch["tokens"], batch["length"], strict=True):
        hidden = model.language_model(tokens[None, :length], length[None])[0]
        pooled = hidden.mean(0) if pooling == "mean" else hidden.amax(0)
        torch.testing.assert_close(found, model.text_projection(pooled))


@pytest.mark.parametrize(("stages", "shape"), [(1, (16, 16, 8)), (3, (64, 4, 2)), (4, (128, 2, 1))])
def test_the_baseline_keeps_the_first_stages_of_its_resnet(stages, shape, models, data):
    stepper, _ = tiny.build(tiny.flags_for("cmpm", models, data, cnn_stages=stages))
    cnn = stepper.model.image_model
    assert cnn(torch.zeros(2, 3, 64, 32)).shape[1:] == shape
    assert (cnn.width, len(cnn.blocks())) == (shape[0], stages)


def test_chinese_is_read_as_if_it_had_spaces_and_unknown_words_are_reported(data, models, tbps, demo, signal_after):
    rows = json.loads((data / "reid_raw.json").read_text())
    for name, gap in (("plain", ""), ("spaced", " ")):
        captions = [{"captions": [gap.join(f"一个穿着{chr(0x7EA2 + row['id'] % 3)}色上衣的行人。")]} for row in rows]
        Path(f"{name}.json").write_text(json.dumps([row | own for row, own in zip(rows, captions, strict=True)]))
        assert "unknown" not in tbps("train", **demo | {"checkpoint_dir": name}, anno_dir=f"{name}.json").out
    assert metrics(Path("plain"))[0]["loss"] == metrics(Path("spaced"))[0]["loss"]
    assert load_model("plain").tokenizer.unknown_words("紫色上衣") == ["紫"]
    assert Tokenizer(Tokenizer.describe_words({"红色": 0, "的": 1})).encode("红色 的") == [2, 3]  # split by the user

    english = {"anno_dir": "plain.json", "language_model": models / "bert"}
    signal_after(1)
    assert "words are unknown" in tbps("train", **demo | english, status=138).out
    assert "words are unknown" in tbps("check", image_dir=data, **english).out
    assert "words are unknown" not in tbps("check", image_dir=data, anno_dir="plain.json", recipe="demo").out

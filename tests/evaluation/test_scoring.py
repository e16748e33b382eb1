"""`tbps test`: its flags, and the scores that it saves."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import plain
from tbps import evaluate_scores, load_model
from tbps import test as score
from tbps.evaluation import table
from tbps.evaluation.evaluator import cost
from tests.helpers import load


def test_saved_scores_are_in_annotation_order_for_a_gallery_of_three(tbps, trained, data, tmp_path):
    records = json.loads((data / "reid_raw.json").read_text())[:-4:-1]
    (tmp_path / "only test").write_text(json.dumps(records))
    place = {"model_path": trained("nafs"), "image_dir": data, "anno_dir": "only test"}
    tbps("test", **place, save_scores="s.npy", json="r.json", reranking=True)
    model = load_model(trained("nafs"))
    texts = model.encode_texts([caption for record in records for caption in record["captions"]])
    expected = model.score(texts, model.encode_images([data / "imgs" / record["file_path"] for record in records]))
    np.testing.assert_allclose(np.load("s.npy"), expected, atol=1e-5)
    result, ids = json.loads((tmp_path / "r.json").read_text()), torch.tensor([record["id"] for record in records])
    assert result["t2i"] == pytest.approx(plain.metrics(expected, ids.repeat_interleave(2), ids))
    assert result["i2t"] == pytest.approx(plain.metrics(expected.T, ids, ids.repeat_interleave(2)))


@pytest.mark.parametrize("method", ["best", "rde", "tracks"])  # each embedding is more than the towers' feature
def test_saved_features_give_the_tests_own_scores(method, tbps, trained, data):
    records = [record | {"split": "test"} for record in json.loads((data / "reid_raw.json").read_text())[::-2]]
    Path("all.json").write_text(json.dumps(records))
    files = {"save_features": "f.npz", "save_scores": "s.npy", "json": "r.json"}
    tbps("test", model_path=trained(method), image_dir=data, anno_dir="all.json", **files)
    saved = np.load("f.npz")
    scores = saved["text"] @ saved["image"].T
    np.testing.assert_allclose(scores, np.load("s.npy"), atol=1e-6)
    assert saved["image_id"].tolist() == saved["text_id"][::2].tolist() == [record["id"] for record in records]
    expected = json.loads(Path("r.json").read_text())["t2i"]
    assert evaluate_scores(scores, saved["text_id"], saved["image_id"])["t2i"] == pytest.approx(expected)


def test_the_cost_is_of_what_scoring_uses(trained, data):
    irra, clip, cmpm = (score(trained(method), image_dir=data)["cost"] for method in ("irra", "clip", "cmpm"))
    assert irra == clip  # IRRA's further layers are for training
    encoder = load_model(trained("clip"))
    first, *others = encoder.model.parameters()
    assert clip["parameters"] == sum(map(torch.numel, (first, *others)))
    first.requires_grad_(False)
    assert cost(encoder) == clip and not first.requires_grad and all(one.requires_grad for one in others)

    def block(queries, tokens):  # multiplications: of width 32, with an MLP of width 48
        return 2 * tokens * 32 * 32 + queries * (2 * 32 * 32 + 2 * tokens * 32 + 2 * 32 * 48)

    towers = sum(block(tokens, tokens) + block(1, tokens) + 32 * 24 for tokens in (1 + 4 * 2, 77))
    assert clip["flops"] == 2 * (8 * 3 * 16 * 16 * 32 + towers + 24)
    assert cmpm["flops"] > 2 * 100 * 2 * 8 * 64 * 64  # of its two LSTMs, for 100 words


def test_the_reranked_scores_are_those_of_the_saved_matrix(tbps, trained, data):
    records = [record | {"split": "test"} for record in json.loads((data / "reid_raw.json").read_text())]
    Path("all.json").write_text(json.dumps(records))
    place = {"model_path": trained("cmpm"), "image_dir": data, "anno_dir": "all.json"}
    tbps("test", **place, save_scores="s.npy", json="r.json", reranking=True, rerank_weight=0.5)
    gallery = load_model(trained("cmpm")).encode_images([data / "imgs" / record["file_path"] for record in records])
    scores = table.rerank(torch.from_numpy(np.load("s.npy")), table.visual_neighbours(gallery["embedding"]), 0.5)
    result, ids = json.loads(Path("r.json").read_text()), torch.tensor([record["id"] for record in records])
    assert result["t2i_reranked"] == pytest.approx(plain.metrics(scores, ids.repeat_interleave(2), ids))
    assert result["t2i_reranked"] != result["t2i"]


def test_damaged_weights_give_no_result(refused, trained, data, tmp_path):
    checkpoint = load(trained("cmpm") / "last.pth.tar")
    checkpoint["network"]["text_projection.bias"][0] = torch.nan
    torch.save(checkpoint, "nan.pth.tar")
    assert "not finite" in refused("test", model_path="nan.pth.tar", image_dir=data, json="r.json")
    assert not (tmp_path / "r.json").exists()


@pytest.mark.parametrize(
    "flag",
    [
        {"focal_type": "equal"},
        {"lambda_softmax": 3},
        {"CMPM": True},
        {"image_size": "96x32"},
        {"flip_test": True},
        {"precision": "bf16"},
    ],
)
def test_scoring_flags_change_the_scores(flag, tbps, trained, data):
    for name, flags in (("plain.npy", {}), ("changed.npy", flag)):
        tbps("test", model_path=trained("nafs"), image_dir=data, save_scores=name, **flags)
    assert not np.array_equal(np.load("plain.npy"), np.load("changed.npy"))


def test_test_takes_nafs_flags_unless_they_contradict_the_checkpoint(tbps, refused, trained, data):
    place = {"model_path": trained("nafs"), "image_dir": data}
    assert "--lr" in tbps("test", **place, feature_size=32, lr=1, gpus=0, log_dir="logs", CMPM=True, CONT=True).out
    assert "--part2 5" in refused("test", **place, part2=5)

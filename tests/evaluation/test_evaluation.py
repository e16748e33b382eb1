import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import plain
from tbps import load_model
from tbps.evaluation import metrics, table
from tbps.evaluation.metrics import retrieval_metrics
from tbps.utils.errors import UserError
from tests.helpers import load, reference


@pytest.mark.parametrize("function", [retrieval_metrics, plain.metrics])
def test_metrics_match_irra(function):
    expected = reference("metrics")
    scores, captions, images = (torch.tensor(expected[name]) for name in ("scores", "caption_ids", "image_ids"))
    assert function(scores, captions, images) == pytest.approx(expected["t2i"], rel=1e-5)
    assert function(scores.T, images, captions) == pytest.approx(expected["i2t"], rel=1e-5)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(0, 10**6), st.integers(1, 20), st.integers(1, 20))
def test_ties_rank_behind_and_queries_without_a_match_are_left_out(seed, queries, gallery):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(4, (queries, gallery), generator=generator).float()
    query_ids, gallery_ids = (torch.randint(5, (count,), generator=generator) for count in (queries, gallery))
    query_ids[0] = gallery_ids[0]
    relevant = query_ids[:, None] == gallery_ids
    expected = plain.metrics((scores - 0.5 * relevant)[relevant.any(1)], query_ids[relevant.any(1)], gallery_ids)
    assert retrieval_metrics(scores, query_ids, gallery_ids) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_is_an_error(value):
    with pytest.raises(UserError, match="not finite"):
        retrieval_metrics([[1.0, value]], [0], [0, 1])


@pytest.mark.parametrize("images", [3, 23])
def test_reranking_matches_its_definition(images, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_SCORES", 100)
    torch.manual_seed(0)
    scores, gallery = torch.randn(7, images), torch.nn.functional.normalize(torch.randn(images, 4))

    def best(row):
        return set(row.argsort(descending=True)[:5].tolist())

    overlap = [[len(best(a) & best(b)) / len(best(a) | best(b)) for b in gallery @ gallery.T] for a in scores]
    found = table.rerank(scores, table.visual_neighbours(gallery), 0.7)
    torch.testing.assert_close(found, scores + 0.7 * torch.tensor(overlap))


@pytest.mark.parametrize("kept", [0, 10**6])
def test_a_table_in_blocks_ranks_as_the_whole_matrix(kept, monkeypatch):
    monkeypatch.setattr(table, "KEPT_SCORES", kept)
    monkeypatch.setattr(table, "BLOCK_SCORES", 300)
    monkeypatch.setattr(metrics, "BLOCK_SCORES", 90)
    torch.manual_seed(0)
    texts, images = torch.randn(50, 8), torch.randn(31, 8)
    text_ids, image_ids = torch.arange(50) % 9, torch.arange(31) % 9
    batches = [{"embedding": part} for part in texts.split(4)]
    sizes = [len(batch["embedding"]) for batch in batches]
    scores = table.ScoreTable(
        lambda a, b: a["embedding"] @ b["embedding"].T, batches.__getitem__, sizes, {"embedding": images}
    )
    ranked = scores.rank(text_ids.numpy(), image_ids.numpy())
    assert metrics.summarise(ranked["t2i"].ranked) == pytest.approx(
        plain.metrics(texts @ images.T, text_ids, image_ids)
    )
    assert metrics.summarise(ranked["i2t"].ranked) == pytest.approx(
        plain.metrics(images @ texts.T, image_ids, text_ids)
    )


def test_intervals_count_identities_and_not_queries():
    ranked = np.array([[1, 1, 1], [2, 0.5, 0.5]] * 50)
    alone = metrics.intervals(ranked, np.arange(100))
    assert alone["rank1"] == pytest.approx([40.2, 59.8], abs=1.5)  # 1.96 standard errors
    repeated = metrics.intervals(ranked.repeat(10, axis=0), np.arange(100).repeat(10))
    assert repeated["rank1"] == alone["rank1"] and repeated["mAP"] == pytest.approx(alone["mAP"])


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

"""The metrics, their intervals, and ranking in blocks, against slow and obvious versions."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import plain
from tbps import evaluate_scores
from tbps.evaluation import metrics, table
from tbps.evaluation.compare import paired_difference
from tbps.evaluation.metrics import retrieval_metrics
from tbps.utils.errors import UserError
from tests.helpers import reference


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

    def score(some_texts, some_images):
        return some_texts["embedding"] @ some_images["embedding"].T

    scores = table.ScoreTable(score, lambda rows: {"embedding": rows}, texts, 4, {"embedding": images})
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


def test_no_interval_is_given_that_means_nothing():
    few, many = (evaluate_scores(np.eye(count), range(count), range(count))["intervals"]["t2i"] for count in (4, 50))
    assert few == {"rank1": None, "mAP": None} and many["rank1"] == pytest.approx([92.9, 100], abs=0.05)
    sums, queries = np.random.default_rng(0).random((2, 3, 50)), np.ones(50)
    for seeds, people, has_one in ((1, 50, False), (2, 50, False), (3, 4, False), (3, 50, True)):
        found = paired_difference(*sums[:, :seeds, :people], queries[:people], same_seeds=True)
        assert bool(found["interval"]) == has_one

"""The losses, against their originals and their formulas."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks import plain
from tbps import losses
from tbps.losses import centre_nce
from tbps.methods.nafs import local_scoring as fast
from tests.helpers import reference

EXPECTED = reference("losses")
X = SimpleNamespace(**{name: torch.tensor(value) for name, value in EXPECTED["inputs"].items()})
SCORES = losses.cosines(X.image, X.text)
PAIRS = range(len(X.labels))


def close(expected):
    return pytest.approx(expected, rel=1e-5)


def target(i, j):
    return float(X.labels[i] == X.labels[j]) / (X.labels == X.labels[i]).sum().item()


def softmax(row):
    return [math.exp(value) / sum(map(math.exp, row.tolist())) for value in row.tolist()]


def test_losses_match_the_originals():
    assert losses.cmpm(X.image, X.text, X.labels).item() == close(EXPECTED["cmpm"])
    assert losses.cmpc(X.image, X.text, X.labels, X.W).item() == close(EXPECTED["cmpc"])
    assert losses.sdm(SCORES / 0.02, X.labels).item() == close(EXPECTED["sdm_tau_0.02"])
    assert losses.infonce(SCORES / 0.02).item() == close(EXPECTED["infonce_tau_0.02"])
    pair_losses = losses.triplet_alignment(SCORES, X.labels, 0.1, 0.015)
    assert pair_losses.tolist() == close(EXPECTED["tal_per_pair_margin_0.1_tau_0.015"])


def as_in_the_paper(image_query, image_value, text_key, text_value, text_length, *options):
    return fast.plain_local_score(locals(), *options)


@pytest.mark.parametrize("score", [fast.local_score, as_in_the_paper, plain.local_score])
@pytest.mark.parametrize("focal_type", ["none", "equal", "prob"])
def test_local_score_matches_nafs(score, focal_type):
    expected = EXPECTED[f"local_focal_{focal_type}"]
    found = score(X.image_query, X.image_value, X.text_key, X.text_value, X.text_length, 20, focal_type).T
    torch.testing.assert_close(found, torch.tensor(expected["score"]), rtol=1e-5, atol=1e-6)
    assert losses.projection_matching(20 * found, X.labels).item() == close(expected["cont_before_lambda_cont"])


@pytest.mark.parametrize("focal_type", ["none", "equal", "prob"])
def test_local_score_in_blocks_has_the_loops_values_and_gradients(focal_type, monkeypatch):
    monkeypatch.setattr(fast, "IMAGE_BLOCK", 4)
    torch.manual_seed(0)
    inputs = [torch.randn(size, dtype=torch.double, requires_grad=True) for size in [(9, 3, 8)] * 2 + [(37, 12, 8)] * 2]
    lengths = torch.randint(3, 13, (37,))
    found, expected = (score(*inputs, lengths, 20, focal_type) for score in (fast.local_score, plain.local_score))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(scores.square().sum(), inputs) for scores in (found, expected)))


@pytest.mark.parametrize("softness", [0, 0.3])
def test_n_itc_matches_its_formula(softness):
    def one_way(logits, teacher):
        return -sum(
            (softness * softmax(teacher[i])[j] + (1 - softness) * target(i, j)) * math.log(softmax(logits[i])[j])
            for i in PAIRS
            for j in PAIRS
        ) / len(PAIRS)

    logits, teacher = 10 * SCORES, 7 * SCORES.flip(0)
    expected = (one_way(logits, teacher) + one_way(logits.T, teacher.T)) / 2
    assert losses.n_itc(logits, teacher, X.labels, softness).item() == close(expected)
    if not softness:
        assert losses.identity_nce(logits, X.labels).item() == close(expected)


def test_r_itc_and_c_itc_match_their_formulas():
    def reverse(logits):
        return sum(p * math.log(p / (target(i, j) + 0.01)) for i in PAIRS for j, p in enumerate(softmax(logits[i]))) / 6

    assert losses.r_itc(10 * SCORES, X.labels).item() == close((reverse(10 * SCORES) + reverse(10 * SCORES.T)) / 2)
    v, t = F.normalize(X.image), F.normalize(X.text)
    terms = [(v[i] @ v[j] - t[i] @ t[j]) ** 2 + (v[i] @ t[j] - v[j] @ t[i]) ** 2 for i in PAIRS for j in PAIRS]
    assert losses.c_itc(X.image, X.text).item() == close(0.25 * sum(terms).item() / 36)


def test_image_nce_and_identity_spread_match_their_formulas():
    v, same = F.normalize(X.image), [(i, j) for i in PAIRS for j in PAIRS if i != j and target(i, j)]
    picks = [
        -math.log(math.exp(v[i] @ v[j] / 0.1) / sum(math.exp(v[i] @ v[k] / 0.1) for k in PAIRS if k != i))
        for i, j in same
    ]
    assert losses.image_nce(X.image, X.labels, 0.1).item() == close(sum(picks) / len(picks))
    distances = [(X.image[i] - X.image[j]).square().sum().item() for i, j in same]
    assert losses.identity_spread(X.image, X.labels).item() == close(sum(distances) / len(distances))


def test_a_batch_without_negatives_or_without_positives_has_no_loss():
    scores = SCORES.clone().requires_grad_()
    loss = losses.triplet_alignment(scores, torch.zeros(6), 0.1, 0.015).sum()
    assert loss == 0 and not torch.autograd.grad(loss, scores)[0].any()
    assert losses.identity_spread(X.image, torch.arange(6)) == losses.image_nce(X.image, torch.arange(6), 0.1) == 0


def test_centre_nce_is_its_formula():
    features, labels = torch.randn(5, 3, generator=torch.Generator().manual_seed(0)), [0, 0, 1, 1, 3]
    centres = torch.tensor([[1.0, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 0]])  # 1 and 3 have none yet
    terms = []
    for number, (feature, label) in enumerate(zip(features, labels, strict=True)):
        others = [(features[i], labels[i]) for i in range(5) if i != number] + [(centres[0], 0), (centres[2], 2)]
        weights = [(torch.cosine_similarity(feature, other, 0).div(0.5).exp(), own == label) for other, own in others]
        wrong = sum(weight for weight, is_own in weights if not is_own)
        terms.append(np.mean([-(weight / (weight + wrong)).log() for weight, is_own in weights if is_own] or [0]))
    assert centre_nce(features, torch.tensor(labels), centres, 0.5).item() == pytest.approx(np.mean(terms))

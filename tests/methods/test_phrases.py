"""The phrase head of the recipe `best`, against scikit-learn's plain versions of its steps."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler, normalize

from tbps import load_model, test, train
from tbps.methods.phrases import LEAST_CAPTIONS, NONE, RIDGE, WHITENING, PhraseHead
from tbps.training import scored_features
from tests import tiny

PEOPLE = 12
FILLERS = torch.tensor([0, 1])


def head_for(parts, image_people, tokens, text_people):
    head = PhraseHead(parts.shape[1])
    fitted = PhraseHead.fitted(parts, image_people, tokens, text_people, FILLERS)
    head.fillers = FILLERS
    head.load_state_dict(fitted, strict=bool(fitted))
    return head


@pytest.fixture
def made_up():
    torch.manual_seed(0)
    people = torch.arange(PEOPLE)
    return torch.randn(3 * PEOPLE, 20) * 3 + 1, people.repeat(3), torch.randint(9, (6 * PEOPLE, 10)), people.repeat(6)


def test_it_is_a_ridge_regression_to_each_persons_mean_tf_idf(made_up):
    parts, image_people, tokens, text_people = made_up
    captions = [" ".join(f"w{token}" for token in row) for row in tokens.tolist()]
    vectorizer = TfidfVectorizer(binary=True, ngram_range=(1, 2), min_df=LEAST_CAPTIONS, stop_words=["w0", "w1"])
    vectors = vectorizer.fit_transform(captions).toarray()
    means = np.stack([vectors[text_people == person].mean(0) for person in range(PEOPLE)])
    components = PCA(PEOPLE - 1).fit(means)
    gains = components.singular_values_**-WHITENING
    inputs = StandardScaler().fit_transform(parts) / parts.shape[1] ** 0.5
    predicted = Ridge(RIDGE).fit(inputs, (components.transform(means) * gains)[image_people]).predict(inputs)
    expected = components.transform(vectors) * gains @ normalize(predicted).T

    head = head_for(*made_up)
    np.testing.assert_allclose(head.text(tokens) @ head.image(parts).T, expected / expected.std(ddof=1), atol=2e-3)


def test_a_sentence_with_no_known_phrase_is_left_to_the_towers(made_up):
    head = head_for(*made_up)
    assert not head.text(torch.tensor([[1, 99, 0, 0]])).any() and head.text(torch.tensor([[1, 2, 0, 0]])).any()


def test_captions_that_are_all_alike_give_a_head_with_no_effect(made_up):
    parts, image_people, tokens, text_people = made_up
    head = head_for(parts, image_people, tokens[:1].expand_as(tokens), text_people)
    assert (head.phrases == NONE).all() and not head.image(parts).any()


def test_it_tells_which_garment_has_which_colour():
    red, blue, shirt, trousers = 2, 3, 4, 5
    outfits = torch.tensor([[red, shirt, 1, blue, trousers], [blue, shirt, 1, red, trousers]])
    people = torch.arange(2).repeat(LEAST_CAPTIONS)
    head = head_for(torch.eye(2)[people], people, outfits[people], people)
    scores = head.text(torch.tensor([[red, 1, shirt], [red, 1, trousers]])) @ head.image(torch.eye(2)).T
    assert scores.argmax(1).tolist() == [0, 1]


def test_a_run_ends_with_a_fitted_head_that_a_weight_of_zero_leaves_out(trained, data):
    last = trained("best") / "last.pth.tar"
    images = sorted(data.rglob("*.png"))[:6]
    scores = {}
    for weight in (0, 0.025, 0.05):
        model = load_model(last, phrase_weight=weight)
        text = model.encode_texts(["a red jacket and blue trousers"])
        tower_length = text["embedding"][:, : model.model.width + 1].norm()
        scores[weight] = model.score(text, model.encode_images(images)) / tower_length * (2**0.5 if weight else 1)
    added = scores[0.025] - scores[0]
    assert added.std() > 1e-3
    torch.testing.assert_close(scores[0.05], scores[0] + 2 * added, atol=1e-5, rtol=0)
    assert test(last, image_dir=data)["scored_with"]["phrase_weight"] == 0.025


def test_a_best_model_from_before_the_fit_gets_a_warning(models, data, monkeypatch, caplog):
    scores = iter([[0], [2], [1]])  # before training, and after each epoch
    monkeypatch.setattr("tbps.training.trainer.selection_score", lambda *_: next(scores))
    train(**tiny.flags_for("best", models, data))
    assert "the best model lacks that fit" in caplog.text


def test_a_large_data_set_is_refitted_on_some_of_its_people(monkeypatch):
    monkeypatch.setattr(scored_features, "MOST_REFIT_IMAGES", 300)
    dataset = SimpleNamespace(image_labels=np.arange(1000).repeat(4))
    drawn = scored_features.images_for_refitting(SimpleNamespace(refit_images=3), dataset, 0)
    assert 200 < len(drawn) < 400 and set(np.unique(dataset.image_labels[drawn], return_counts=True)[1]) == {3}

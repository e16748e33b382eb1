"""The cross-encoder, look-alikes, and the correction for hubs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tbps import Index, load_model, test, train
from tbps.inference.pytorch import TorchEncoder
from tbps.inference.reranking import Stage, rerank_in_place, with_look_alikes
from tbps.models.hubness import CAPTIONS, NEAREST, Hubness
from tests import tiny

QUERY = "a person in a red jacket"


@pytest.fixture(scope="module")
def second(trained, data, tmp_path_factory):
    flags = {"batch_size": 8, "num_epoches": 2, "matcher_width": 32, "matcher_weight": 1, "lr": 0.01, "shortlist": 6}
    flags |= {"precision": "fp32"}  # as the first stage has
    folder = tmp_path_factory.mktemp("second")
    return train("rerank", init_from=trained("best"), image_dir=data, checkpoint_dir=folder, select_on="last", **flags)


def test_adding_it_leaves_the_first_stage_as_it_was(second, trained, data):
    images, first, both = sorted(data.rglob("*.png"))[:3], trained("best"), second
    for encode in (lambda model: model.encode_images(images), lambda model: model.encode_texts([QUERY])):
        torch.testing.assert_close(encode(both.model())["embedding"], encode(load_model(first))["embedding"])
    assert both.test(shortlist=1)["t2i"] == test(first, image_dir=data)["t2i"]


def test_a_search_looks_again_at_its_shortlist_alone_and_stores_no_patches(second, data, monkeypatch, tmp_path):
    shutil.copytree(data / "imgs", "crops")
    index, looked, own = Index.build("crops", "index", model_path=second.folder), [], TorchEncoder.embed_images
    assert [path.name for path in (tmp_path / "index").glob("*.f32")] == ["embedding.f32"]
    monkeypatch.setattr(
        TorchEncoder, "embed_images", lambda self, images: looked.append(len(images)) or own(self, images)
    )
    matches = index.search(QUERY, 20)
    assert looked == [6] and len(matches) == 20
    assert [match.score for match in matches] == sorted((match.score for match in matches), reverse=True)

    model = second.model()
    text, images = model.encode_texts([QUERY]), model.encode_images([match.path for match in matches])
    first, full = (text["embedding"] @ images["embedding"].T)[0], model.score(text, images)[0]
    np.testing.assert_allclose([match.score for match in matches[:6]], full[:6], atol=1e-5)
    assert first[:6].min() >= first[6:].max() and (first[6:].diff() <= 1e-6).all()
    assert (full - first).std() > 1e-3


def test_the_evaluator_orders_the_same_shortlist(second, data, tbps):
    tbps("test", model_path=second.folder, image_dir=data, save_scores="scores.npy", shortlist=3)
    records = [row for row in json.loads((data / "reid_raw.json").read_text()) if row["split"] == "test"]
    model = second.model()
    texts = model.encode_texts([caption for row in records for caption in row["captions"]])
    images = model.encode_images([data / "imgs" / row["file_path"] for row in records])
    best = (texts["embedding"] @ images["embedding"].T).topk(3).indices
    found = torch.from_numpy(np.load("scores.npy"))
    torch.testing.assert_close(found.gather(1, best), model.score(texts, images).gather(1, best), atol=1e-4, rtol=0)
    assert found.topk(3).indices.sort().values.equal(best.sort().values)


def test_its_loss_sets_each_pair_against_the_hardest_of_other_people(models, data):
    stepper, batch = tiny.build(tiny.flags_for("cross_encoder", models, data))
    model, labels = stepper.model, batch["label"]
    torch.nn.init.normal_(model.matcher.head.weight)
    features = model(batch) | {"label": labels}
    cosines, terms = F.normalize(features["image"]) @ F.normalize(features["text"]).T, []

    def logit(image, caption):
        words = features["words"][caption, : batch["length"][caption]]
        return model.matcher(words[None], features["patches"][image, None])

    for own in range(len(labels)):
        others = [one for one in range(len(labels)) if labels[one] != labels[own]]
        images = [(one, own) for one in sorted(others, key=lambda one: -cosines[one, own])[:3]]
        captions = [(own, one) for one in sorted(others, key=lambda one: -cosines[own, one])[:3]]
        terms += [-torch.cat([logit(*pair) for pair in [(own, own), *x]]).log_softmax(0)[0] for x in (images, captions)]
    torch.testing.assert_close(model.losses(features, stepper.settings, 0)["matching"], torch.stack(terms).mean())


def test_it_learns_to_tell_a_pair_from_its_hard_negatives(models, data):
    stepper, batch = tiny.build(tiny.flags_for("cross_encoder", models, data, backbone=models / "siglip", lr=3e-3))
    losses = []
    for step in range(60):
        losses.append(stepper.gradients(batch, step, 0, stepper.settings)["matching"])
        stepper.update()
    assert losses[0] == pytest.approx(np.log(4)) and losses[-1] < 0.5


def test_a_picture_rises_with_its_look_alike():
    people = np.eye(5)[[0, 1, 2, 0, 3, 4]] + 3
    scores = np.array([0.5, 0.32, 0.31, 0.3, 0.2, 0.1])
    mixed = with_look_alikes(scores, people)
    assert np.argsort(-mixed)[:2].tolist() == [0, 3] and mixed.min() >= 0.1
    assert mixed[3] == pytest.approx(0.6 * 0.3 + 0.4 * 0.5, abs=1e-3)


def test_a_short_stage_that_changes_no_score_does_not_change_what_look_alikes_do():
    random = np.random.default_rng(0)
    images = {"embedding": random.normal(size=(30, 8))}
    unchanged = Stage(lambda candidates: candidates.scores, 5)
    mix = Stage(lambda them: with_look_alikes(them.scores, them.images["embedding"]), 20, replaces_scores=False)
    alone, after = np.tile(random.random(30), (2, 1))
    rerank_in_place(alone, [mix], {}, images)
    rerank_in_place(after, [unchanged, mix], {}, images)
    np.testing.assert_allclose(after, alone)


def test_search_and_test_rank_look_alikes_in_the_same_way(trained, data, tbps):
    records = [row for row in json.loads((data / "reid_raw.json").read_text()) if row["split"] == "test"]
    Path("crops").mkdir()
    records[0]["captions"][0] = QUERY  # a drawn figure's own caption may have a negation
    Path("test.json").write_text(json.dumps(records))
    for number, row in enumerate(records):
        shutil.copy(data / "imgs" / row["file_path"], f"crops/{number}.png")
    plain, mixed = (
        test(trained("cmpm"), image_dir=data, anno_dir="test.json", save_scores=f"{flag}.npy", look_alikes=flag)
        for flag in (False, True)
    )
    assert plain["i2t"] == mixed["i2t"] and mixed["scored_with"]["look_alikes"]
    assert not np.allclose(np.load("True.npy"), np.load("False.npy"), atol=1e-3)
    Index.build("crops", "index", model_path=trained("cmpm"))
    found = json.loads(tbps("search", "index", QUERY, look_alikes=True, json=True).out)
    scores = [match["score"] for match in sorted(found, key=lambda match: match["path"])]
    np.testing.assert_allclose(scores, np.load("True.npy")[0], atol=1e-4)


def test_a_picture_that_suits_every_caption_loses_its_first_place():
    torch.manual_seed(0)
    common, hubness = F.normalize(torch.randn(1, 64)), Hubness(64, 0.5)
    own = F.normalize(torch.randn(CAPTIONS + 50, 64))
    captions, images = (
        F.normalize(common + own),
        torch.cat([common, F.normalize(own[:20] + 0.02 * torch.randn(20, 64))]),
    )
    plain = captions[:20] @ images.T
    assert (hubness.text(captions[:20]) @ hubness.image(images).T).argsort().equal(plain.argsort())
    for batch in captions.split(32):
        hubness.remember(batch)
    scores = hubness.text(captions[:20]) @ hubness.image(images).T
    assert (plain.argmax(1) == 0).sum() > 10 and scores.argmax(1).equal(torch.arange(1, 21))
    bias = (images @ hubness.captions.T).sort().values[:, -NEAREST:].mean(1)
    torch.testing.assert_close(scores, (plain - 0.5 * bias) / (1.25 * (1 + bias**2)).sqrt())
    assert (hubness.captions @ captions[:32].T).max() < 0.99  # the oldest have made room


def test_an_update_records_look_alikes_and_the_models_onnx_export_keeps_them(trained, data, tbps):
    tbps("index", data / "imgs", model_path=trained("cmpm"), out="index")
    origin = Index("index").store.info().model.origin
    tbps("index", data / "imgs", out="index", look_alikes=True)
    assert Index("index").model.look_alikes and Index("index").store.info().model.origin == origin
    tbps("export", trained("cmpm"), format="onnx", out="onnx")
    assert Index("index", "onnx").model.look_alikes
    tbps("index", data / "imgs", model_path="onnx", out="other", look_alikes=True)
    assert Index("other").model.look_alikes

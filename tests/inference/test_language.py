"""How a search honours negations and outfits, and says whether a match fits."""

import csv
import itertools
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks import sentences as benchmark
from tbps import Index, export_model, load_model, train
from tbps.datasets import words
from tbps.evaluation.calibration import fitted_limits
from tbps.evaluation.reading import auc, reading_scores
from tbps.inference.encoder import EmbeddedFiles, ModelRecord
from tbps.inference.language.description import PROMPTS, Description, Limits, Prompts
from tbps.search import contact_sheets
from tbps.search.index import GREY_PICTURES, Query
from tbps.search.pictures import read_picture
from tbps.search.query import blend
from tbps.search.server.app import create_app
from tbps.settings import resolve
from tbps.training.launch import new_model
from tests import tiny


class Careless:
    """Has the faults of a real untuned model: it ignores "no", and hardly notices which garment has which colour.

    A picture's first pixel says who it shows.
    """

    rescores, shortlist, unstored, look_alikes, checks_outfits = False, 0, (), False, True
    decoders, max_length = 1, 64
    tokenizer = SimpleNamespace(count_cut=lambda *_: 0, unknown_words=re.compile("sombrero|shorts|skirt|dress").findall)
    WORDS = (*words.BASIC_COLOURS, "backpack", "hat", "vest", "firefighter")
    PEOPLE = tuple(itertools.product(("white", "black", "red"), ("white", "black", "blue"), ("", "backpack", "vest")))

    def __init__(self):
        self.read = []
        self.verdict_limits = {"margin": 1.0}

    def vector(self, top, bottom, others):
        found = np.zeros((3, len(self.WORDS) + 1), np.float32)
        found[0, -1] = 4  # a person
        for row, names, weight in ((0, [*top, *bottom, *others], 1), (1, top, 0.5), (2, bottom, 0.5)):
            found[row, [self.WORDS.index(name) for name in names if name in self.WORDS]] += weight
        return found.ravel() / np.linalg.norm(found)

    def embed_texts(self, texts):
        self.read += texts
        rows = []
        for text in texts:
            text = text.replace("black and white photo", "white shirt")  # that is how grey looks to it
            top, bottom = (re.findall(rf"(\w+) (?:{nouns})", text) for nouns in ("shirt|top", "trousers"))
            said = [word for word in re.findall(r"\w+", text) if word not in top + bottom]
            rows.append(self.vector([], [], said + top + bottom) if top and bottom else self.vector(top, bottom, said))
        return {"embedding": np.array(rows)}

    def embed_people(self, people):
        return {"embedding": np.array([self.vector([top], [bottom], [thing]) for top, bottom, thing in people])}

    def embed_files(self, folder, names):
        people = [self.PEOPLE[Image.open(folder / name).getpixel((0, 0))[0]] for name in names]
        yield EmbeddedFiles(list(range(len(names))), self.embed_people(people), [])

    def rescore(self, text, images):
        return images["embedding"] @ text["embedding"][0]

    def record(self):
        return ModelRecord({"backbone": "careless"}, "careless", "", {"embedding": [3 * len(self.WORDS) + 3]}, {})


@pytest.fixture
def index(monkeypatch):
    Path("crops").mkdir()
    for number, person in enumerate(Careless.PEOPLE):
        Image.new("RGB", (8, 16), (number, 0, 255)).save(f"crops/{'-'.join(person)}.png")
    model = Careless()
    monkeypatch.setattr("tbps.search.indexing.models.load_recorded", lambda *_, **__: model)
    return Index.build("crops", "index", model)


def people_in(matches):
    return [tuple(Path(match.path).stem.split("-")) for match in matches]


@pytest.mark.parametrize("thing", ["backpack", "vest"])  # the search has a phrase for the one, but not for the other
def test_a_negation_puts_those_who_have_the_thing_last(thing, index):
    assert people_in(index.search(f"a person with a {thing}", 1))[0][2] == thing
    found = index.search(f"a person without a {thing}", 27)
    assert [person[2] == thing for person in people_in(found)] == [False] * 18 + [True] * 9
    assert [match.misfits for match in found[18:]] == [(f"NOT a {thing}",)] * 9
    found = people_in(index.search(f"a person who has no {thing}, in a red shirt", 6))
    assert all(top == "red" and own != thing for top, _, own in found)


@pytest.mark.parametrize(
    "sentence",
    [
        "a woman with curly blonde hair",
        "a bald man",
        "a person in a red shirt, not tall",
        "a firefighter",
        "a red shirt and a yellow hat",
        "a person in a red shirt carrying a black bag",
        "two people, one in red, the other in green",
    ],
)
def test_nobody_is_said_to_fit_what_cannot_be_judged_and_the_best_match_is_not_refused(sentence, index, caplog):
    index.model.verdict_limits = {}
    found = index.search(sentence, 27)
    assert found[0].fits is None and not any(match.fits for match in found) and "None of these" not in caplog.text
    assert all(bool(match.misfits) == (match.fits is False) for match in found)


@pytest.mark.parametrize(
    ("sentence", "tops"),
    [("a person in red", {"red"}), ("a person in yellow", set()), ("a white or a red shirt", {"white", "red"})],
)
def test_a_bare_colour_and_each_alternative_are_judged(sentence, tops, index):
    found = index.search(sentence, 27)
    assert {top for top, _, _ in people_in(match for match in found if match.fits)} == tops
    assert not tops & {top for top, _, _ in people_in(match for match in found if match.fits is False)}


def test_a_photo_alone_gets_no_verdict(index):
    assert {match.fits for match in index.search(like=index.search("a red shirt", 1))} == {None}


@pytest.mark.parametrize("tint", [0, 9])
def test_a_grey_picture_gets_no_verdict_on_colours_and_is_warned_of_even_if_it_ranks_low(tint, index):
    assert not index.answer(Query("a red shirt"), 27).warnings
    Image.new("RGB", (8, 16), (0, tint, 0)).save("crops/night-.png")  # the model takes it for someone in white
    index = Index.build("crops", "index", index.model)
    with patch("tbps.search.index.read_picture", wraps=read_picture) as reading:
        answer = index.answer(Query("a red shirt"), 28)
    assert reading.call_count == 28  # each picture once
    verdicts = {Path(match.path).stem: match.fits for match in answer.matches}
    assert (verdicts["night-"], verdicts["white-white-"], verdicts["red-white-"]) == (None, False, True)
    assert answer.warnings == [GREY_PICTURES] == index.answer(Query("a red shirt"), 1).warnings
    assert not index.answer(Query("a backpack"), 28).warnings


def test_a_liked_picture_lifts_the_person_and_not_their_camera():
    generator = np.random.default_rng(0)
    people, cameras = np.arange(120) // 2, np.arange(120) % 2
    pictures = generator.normal(size=(60, 96))[people] + 2 * generator.normal(size=(2, 96))[cameras]
    weights = blend(sentence := generator.normal(size=96), [pictures[0]], [], pictures)
    assert set(np.argsort(pictures @ weights.examples)[-2:]) == {0, 1}
    assert weights.text_weight * (pictures @ sentence).std() > (pictures @ weights.examples).std()


@pytest.mark.parametrize("scale", [1, 50])
def test_fitted_limits_keep_their_promise_on_new_people_at_any_scale_of_scores(scale):
    model = Careless()

    def split_of(seed):
        generator = np.random.default_rng(seed)
        people = [(*outfit, "") for outfit in itertools.combinations(words.BASIC_COLOURS, 2)] * 3
        captions = [f"the tall one that we saw there has a {top} shirt and {low} trousers" for top, low, _ in people]
        clean = model.embed_people(people)["embedding"]
        return captions, scale * clean, clean + generator.normal(0, 0.03, clean.shape)

    captions, texts, images = split_of(0)
    order = np.arange(len(captions))
    ids = order % 55
    split = SimpleNamespace(captions=captions, caption_order=order, image_order=order, labels=ids, image_labels=ids)
    table = SimpleNamespace(height=len(order), spans=[order], images={"embedding": images})
    table.caption = lambda row: {"embedding": texts[[row]]}
    model.verdict_limits = fitted_limits(SimpleNamespace(split=split, table=table), model)._asdict()
    json.dumps(model.verdict_limits, allow_nan=False)

    captions, texts, images = split_of(1)
    prompts = Prompts(model)
    described = [
        (Description(captions[row], model, prompts, False, {"embedding": texts[[row]]}), row) for row in range(55)
    ]
    found = benchmark.measure(benchmark.Encoded(described, texts[:55], images, ids))
    assert found["right_said_not_to_fit"] <= 5 and found["verdicts_that_are_right"] >= 90, found
    assert found["with_a_verdict"] >= 50 and found["said_to_fit"] > 0, found


def test_limits_travel_with_a_checkpoint_its_export_and_its_index_but_not_into_a_new_run(models, data, monkeypatch):
    limits = Limits(1.5, [1.0, 2.0, 3.0, 4.0], 5.0, -6.0)
    monkeypatch.setattr("tbps.training.trainer.fitted_limits", lambda *_: limits)
    flags = tiny.flags_for("best", models, data, num_epoches=1, checkpoint_dir="run", log_dir="run")
    train(**flags)
    export_model("run", "bundle")
    Index.build(data / "imgs", "index", model_path="run")
    for model in (load_model("run"), load_model("bundle"), Index("index").model):
        assert Limits(**model.verdict_limits) == limits
    assert "verdict_limits" not in new_model(resolve(flags | {"init_from": "run"}), ["a man"]).parts


def test_the_benchmark_gives_the_same_from_saved_features(trained, data, tbps, capsys):
    run = str(trained("best"))
    for split in ("val", "test"):
        tbps("test", model_path=run, image_dir=data, split=split, save_features=f"{split}.npz")
    results = []
    for saved in ([], ["--features", "test.npz", "--val_features", "val.npz"]):
        benchmark.main(["--model_path", run, "--image_dir", str(data), "--fit", *saved])
        results.append(json.loads(capsys.readouterr().out))
    assert results[0] == results[1] and results[0]["searches"] == 10 * results[0]["descriptions"] > 0


def test_a_negation_holds_with_examples_and_with_any_reranker(index):
    class Loud:
        shortlist = 27

        def rerank(self, candidates):
            assert candidates.sentence == "a person in a red shirt"
            return 1000 * index.model.rescore(candidates.text, candidates.images)

    sentence = "a person in a red shirt with no backpack"
    example = index.search("a red shirt and a backpack", 1)
    assert people_in(example)[0][::2] == ("red", "backpack")
    for found in (Index("index", reranker=Loud()).search(sentence, 6), index.search(sentence, 4, like=example)):
        assert all(top == "red" and thing != "backpack" for top, _, thing in people_in(found)), people_in(found)


@pytest.mark.parametrize("negated", ["not without a backpack", "no sombrero"])
def test_a_negation_that_cannot_be_honoured_is_named_and_does_not_turn_round(negated, index):
    answer = index.answer(Query(f"a red shirt, {negated}"), 27)
    plain = index.search("a red shirt", 27)  # which it ranks alike, though nobody can be said to fit all of it
    assert answer.matches == [replace(match, fits=None) if match.fits else match for match in plain]
    assert "IGNORED" in answer.understood
    assert (
        len(answer.warnings) == 1 and "did not understand" in answer.warnings[0] and negated[4:] in answer.warnings[0]
    )


@pytest.mark.parametrize("outfit", [("white", "black"), ("black", "white")])
def test_the_reverse_outfit_is_marked_down_and_does_not_fit(outfit, index):
    sentence = "{} top, {} trousers".format(*outfit)
    found = index.search(sentence, 27)
    assert {person[:2] for person in people_in(found[:3])} == {outfit} and all(match.fits for match in found[:3])
    assert not any(one.fits for one, person in zip(found, people_in(found), strict=True) if person[:2] == outfit[::-1])
    index.model.checks_outfits = False
    assert {person[:2] for person in people_in(index.search(sentence, 3))} >= {outfit[::-1]}
    assert {match.score for match in found[:3]} <= {match.score for match in index.search(sentence, 27)}


def test_a_match_names_the_part_that_does_not_fit(index):
    found = index.search("a red shirt and blue trousers", 27)
    for match, (top, bottom, _) in zip(found, people_in(found), strict=True):
        assert bool(match.fits) == ((top, bottom) == ("red", "blue"))
        if top != "blue" and bottom != "red":
            assert set(match.misfits) == {"red shirt"} - {f"{top} shirt"} | {"blue trousers"} - {f"{bottom} trousers"}


@pytest.mark.parametrize("sentence", ["a person in yellow", "a green shirt, no hat"])
def test_every_output_says_first_that_nobody_fits(sentence, index, tbps, monkeypatch, caplog):
    said = "None of these matches fits"
    assert not any(match.fits for match in index.search(sentence)) and said in caplog.text
    written, wrapped = [], contact_sheets.wrapped
    monkeypatch.setattr(contact_sheets, "wrapped", lambda text, *more: written.append(text) or wrapped(text, *more))
    done = tbps("search", "index", sentence, top_k=3, csv="found.csv", sheet="found.png")
    assert done.err.startswith(said) and "Rank 3 likely does not fit" in done.err and len(done.out.splitlines()) == 3
    assert ("Understood as: a green shirt; NOT hat" in done.err) == ("hat" in sentence)
    rows = list(csv.DictReader(Path("found.csv").read_text("utf-8-sig").splitlines()))
    assert (
        all(row["fits"] == "unlikely" and row["note"].startswith(said) for row in rows) and rows[0]["note"] in written
    )
    assert [one["fits"] for one in json.loads(tbps("search", "index", sentence, json=True).out)] == [False] * 10

    page = TestClient(create_app(index), "http://127.0.0.1")
    answer = page.get("/api/search", params={"q": sentence, "top_k": 3}).json()
    assert answer["nobody_fits"].startswith(said)
    chosen = {
        "matches": [[one["key"], one["score"], rank, sentence] for rank, one in enumerate(answer["results"], 1)],
        "judgements": {one["key"]: one for one in answer["results"]},
    }
    assert page.post("/api/save/csv", json=chosen).content == Path("found.csv").read_bytes()


def test_a_negation_that_the_prompts_take_for_what_is_wanted_is_ignored(index):
    answer = index.answer(Query("a person in a red shirt, not a red jacket"), 9)
    assert {top for top, _, _ in people_in(answer.matches)} == {"red"} and "not a red jacket" in answer.warnings[0]


def test_a_query_can_start_with_a_minus_after_two_dashes(index, tbps):
    assert "NOT backpack" in tbps("search", "index", "--top_k", "3", "--", "-backpack").err
    assert "NOT hat" in tbps("search", "index", "--", "-hat").err


def test_too_many_negations_are_refused(refused):
    assert "limit of 20" in refused("search", "index", "a man " + ", ".join(f"-thing{number}" for number in range(21)))


def test_nothing_is_said_when_someone_fits(index, tbps):
    assert tbps("search", "index", "a red shirt", top_k=9).err == ""


def test_a_query_encodes_only_itself_and_a_damaged_cache_is_made_again(index, monkeypatch):
    assert index.model.read == PROMPTS  # while it was indexed
    expected = index.search("white top, black trousers, no backpack")
    assert index.model.read == [*PROMPTS, "white top, black trousers"]
    (kept,) = Path(os.environ["TBPS_CACHE"], "phrases").glob("[0-9a-f]" * 32)
    kept.write_bytes(kept.read_bytes()[:200])
    assert Index("index").search("white top, black trousers, no backpack") == expected


def test_only_a_backbone_has_its_outfits_checked(trained):
    assert load_model(trained("best")).checks_outfits and not load_model(trained("cmpm")).checks_outfits
    assert not load_model(trained("best"), check_outfits=False).checks_outfits


def test_the_auc_is_the_librarys():
    scores, is_right = np.random.default_rng(0).integers(0, 9, 200), np.arange(200) % 3 == 0
    assert auc(scores[is_right], scores[~is_right]) == pytest.approx(roc_auc_score(is_right, scores))


def test_the_reading_scores_show_the_models_faults_and_what_the_search_makes_of_them():
    model, people = Careless(), Careless.PEOPLE * 2
    usual = dict.fromkeys(words.ATTRIBUTES, "no")
    labels = [
        usual | {"top_colour": top, "bottom_colour": bottom, "backpack": "yes" if thing == "backpack" else "no"}
        for top, bottom, thing in people
    ]
    found = reading_scores(model, model.embed_people(people), labels, np.arange(len(people)))
    assert [len(found[kind]["queries"]) for kind in ("negated_things", "negated_colours", "binding")] == [1, 6, 1]
    assert found["negated_things"]["as_written"] == 0 and found["negated_colours"]["as_written"] < 0.2
    assert found["binding"]["as_written"] <= 0.5 and all(score["in_search"] > 0.9 for score in found.values())


def test_the_binding_loss_sets_each_swapped_caption_against_its_own(models, data):
    stepper, batch = tiny.build(tiny.flags_for("best", models, data, word_dropout=0, losses="binding:0.5"))
    model, rows = stepper.model, batch["is_swapped"]
    assert 0 < rows.sum() < len(rows)
    features = model(batch) | {"label": batch["label"]}
    swapped = model.text_features({"tokens": batch["swapped_tokens"], "length": batch["swapped_length"]})["text"]
    choices = torch.stack([torch.cosine_similarity(features["image"], x) for x in (features["text"], swapped)], 1)
    expected = -(choices[rows] / 0.05).log_softmax(1)[:, 0].mean()
    torch.testing.assert_close(model.losses(features, stepper.settings, 0)["binding"], 0.5 * expected)


def test_the_swapped_captions_are_read_in_batches_of_few_sizes(models, data):
    stepper, batch = tiny.build(tiny.flags_for("best", models, data, batch_size=16, losses="binding"))
    model, sizes = stepper.model, set()
    every = model.text_features({"tokens": batch["swapped_tokens"], "length": batch["swapped_length"]})["text"]
    model.language_model.register_forward_pre_hook(lambda _, inputs: sizes.add(len(inputs[0])))
    for count in range(17):
        rows = torch.randperm(16) < count
        torch.testing.assert_close(model(batch | {"is_swapped": rows})["swapped_text"][rows], every[rows])
    assert sizes == {8, 16}

"""How a search honours negations and outfits, and says whether a match fits."""

import csv
import itertools
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image
from sklearn.metrics import roc_auc_score

from tbps import Index, load_model
from tbps.datasets import words
from tbps.evaluation.reading import auc, reading_scores
from tbps.inference.encoder import EmbeddedFiles, ModelRecord
from tbps.inference.language.description import PHRASES
from tbps.search import saving
from tbps.search.searcher import Query
from tbps.search.server.app import create_app
from tests import tiny


class Careless:
    """Has the faults of a real untuned model: it ignores "no", and hardly notices which garment has which colour.

    A picture's first pixel says who it shows.
    """

    rescores, shortlist, unstored, look_alikes, checks_outfits = False, 0, (), False, True
    is_student = False
    WORDS = (*words.BASIC_COLOURS, "backpack", "hat", "vest", "firefighter")
    PEOPLE = tuple(itertools.product(("white", "black", "red"), ("white", "black", "blue"), ("", "backpack", "vest")))

    def __init__(self):
        self.read = []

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
            top, bottom = (re.findall(rf"(\w+) (?:{nouns})", text) for nouns in ("shirt|top", "trousers"))
            said = [word for word in re.findall(r"\w+", text) if word not in top + bottom]
            rows.append(self.vector([], [], said + top + bottom) if top and bottom else self.vector(top, bottom, said))
        return {"embedding": np.array(rows)}

    def embed_people(self, people):
        return {"embedding": np.array([self.vector([top], [bottom], [thing]) for top, bottom, thing in people])}

    def embed_files(self, folder, names):
        people = [self.PEOPLE[Image.open(folder / name).getpixel((0, 0))] for name in names]
        yield EmbeddedFiles(list(range(len(names))), self.embed_people(people), [])

    def rescore(self, text, images):
        return images["embedding"] @ text["embedding"][0]

    def record(self):
        return ModelRecord({"backbone": "careless"}, "careless", "", {"embedding": [3 * len(self.WORDS) + 3]}, {})

    def cuts(self, text):
        return False

    def unknown_words(self, text):
        return re.findall("sombrero", text)


@pytest.fixture
def index(monkeypatch):
    Path("crops").mkdir()
    for number, person in enumerate(Careless.PEOPLE):
        Image.new("L", (8, 16), number).save(f"crops/{'-'.join(person)}.png")
    model = Careless()
    monkeypatch.setattr("tbps.search.api.load_recorded", lambda *_, **__: model)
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


def test_a_student_is_judged_by_a_z_score_of_its_own(index, monkeypatch):
    monkeypatch.setattr("tbps.inference.language.description.LEAST_Z_SCORE_OF_A_STUDENT", -99)
    assert not index.search("a firefighter", 1)[0].fits
    index.model.is_student = True
    assert index.search("a firefighter", 1)[0].fits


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
    assert answer.matches == index.search("a red shirt", 27) and "IGNORED" in answer.understood
    assert len(answer.warnings) == 1 and "cannot honour" in answer.warnings[0] and negated[4:] in answer.warnings[0]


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
        assert match.fits == ((top, bottom) == ("red", "blue"))
        if top != "blue" and bottom != "red":
            assert set(match.misfits) == {"red shirt"} - {f"{top} shirt"} | {"blue trousers"} - {f"{bottom} trousers"}


@pytest.mark.parametrize("sentence", ["a firefighter", "a green shirt, no hat"])
def test_every_output_says_first_that_nobody_fits(sentence, index, tbps, monkeypatch, caplog):
    said = "None of these matches fits"
    assert not any(match.fits for match in index.search(sentence)) and said in caplog.text
    written, wrapped = [], saving.wrapped
    monkeypatch.setattr(saving, "wrapped", lambda text, *more: written.append(text) or wrapped(text, *more))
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


def test_too_many_negations_are_refused(refused):
    assert "limit of 20" in refused("search", "index", ", ".join(f"no thing{number}" for number in range(21)))


def test_nothing_is_said_when_someone_fits(index, tbps):
    assert tbps("search", "index", "a red shirt", top_k=9).err == ""


def test_a_query_encodes_only_itself_and_a_damaged_cache_is_made_again(index, monkeypatch):
    assert index.model.read == PHRASES  # while it was indexed
    expected = index.search("white top, black trousers, no backpack")
    assert index.model.read == [*PHRASES, "white top, black trousers"]
    (kept,) = Path(os.environ["TBPS_CACHE"], "phrases").glob("[0-9a-f]" * 32)
    kept.write_bytes(kept.read_bytes()[:200])
    assert Index("index").search("white top, black trousers, no backpack") == expected


def test_only_a_backbone_has_its_outfits_checked(trained):
    assert load_model(trained("best")).checks_outfits and not load_model(trained("cmpm")).checks_outfits
    assert load_model(trained("student")).is_student and not load_model(trained("best")).is_student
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
    stepper, batch = tiny.build(tiny.flags_for("best", models, data, word_dropout=0))
    model, rows = stepper.model, batch["is_swapped"]
    assert 0 < rows.sum() < len(rows)
    features = model(batch) | {"label": batch["label"]}
    swapped = model.text_features({"tokens": batch["swapped_tokens"], "length": batch["swapped_length"]})["text"]
    choices = torch.stack([torch.cosine_similarity(features["image"], x) for x in (features["text"], swapped)], 1)
    expected = -(choices[rows] / 0.05).log_softmax(1)[:, 0].mean()
    torch.testing.assert_close(model.losses(features, stepper.settings, 0)["binding"], 0.5 * expected)

"""Negation, which colour belongs to which garment, and whether a match fits."""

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
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import roc_auc_score

from tbps import Index, load_model
from tbps.datasets import words
from tbps.datasets.claims import claims_of, only_claim, with_colours_swapped
from tbps.evaluation.reading import auc, reading_scores
from tbps.inference.language import negation
from tbps.inference.language.description import PHRASES
from tbps.inference.language.negation import understand
from tbps.inference.protocol import EmbeddedFiles, ModelRecord
from tbps.search import output
from tbps.search.searcher import Query
from tbps.search.server.app import create_app
from tests import tiny

READINGS = {
    "no backpack": "a person; NOT backpack",
    "A man without a safety vest": "A man; NOT a safety vest",
    "a woman in a red coat, no backpack, black trousers": "a woman in a red coat, black trousers; NOT backpack",
    "man no backpack red shirt": "man red shirt; NOT backpack",
    "a man who isn\u2019t wearing a hat or carrying a bag walks by": "a man walks by; NOT a hat; NOT a bag",
    "a man with neither hat nor bag in a white shirt": "a man in a white shirt; NOT hat; NOT bag",
    "without a hat, a bag or a backpack, in blue jeans": "in blue jeans; NOT a hat; NOT a bag; NOT a backpack",
    "no hat, red shirt, blue or black jeans": "red shirt, blue or black jeans; NOT hat",
    "a man with no backpack and a red shirt": "a man and a red shirt; NOT backpack",
    "a man without a hat and glasses": "a man; NOT a hat; NOT glasses",
    "a man with a backpack but no hat": "a man with a backpack; NOT hat",
    "a blue shirt, not a red one": "a blue shirt; NOT a red shirt",
    "a shirt that is neither red nor blue": "a shirt; NOT red shirt; NOT blue shirt",
    "not wearing a red or blue shirt": "a person; NOT a red shirt; NOT blue shirt",
    "a person without a black and white shirt": "a person; NOT a black and white shirt",
    "a person not in a long-sleeved top": "a person; NOT a long-sleeved top",
    "a woman in a skirt rather than trousers": "a woman in a skirt; NOT trousers",
    "a man not riding a bicycle, in a blue cap": "a man, in a blue cap; NOT riding a bicycle",
    "a woman (no bag) in a pink dress": "a woman in a pink dress; NOT bag",
    "A MAN WITH NO HAT ON": "A MAN; NOT HAT",
    "a man, but not the one with the backpack": "a man; NOT the backpack",
    "a boy who isn't carrying any kind of bag": "a boy; NOT bag",
    "a backpack-less man": "a man; NOT backpack",
    "a hatless man": "a man; NOT a hat",
    "a tall man. He does not appear to have a bag on his shoulder.": "a tall man; NOT a bag",
    "a girl who is not carrying anything": "a girl; NOT a bag; NOT a backpack",
    "a boy, a backpack is not visible": "a boy; NOT backpack",
    "man, hat: no, red shirt": "man, red shirt; NOT hat",
    "A man. I'm not sure if he had a hat. Red shoes": "A man. Red shoes; IGNORED I'm not sure if he had a hat",
    "a woman, not without a hat": "a woman; IGNORED not without a hat",
}


@pytest.mark.parametrize("sentence", READINGS)
def test_how_a_negation_is_read(sentence):
    assert str(understand(sentence)) == READINGS[sentence]


@pytest.mark.parametrize(
    "sentence", ["a no. 7 jersey", 'a shirt that says "no fear"', "not only tall but thin", "a notebook,  and a knot. "]
)
def test_a_sentence_with_no_negation_stays_as_it_is(sentence):
    assert understand(sentence) == (sentence, (), ())


VOCABULARY = sorted(
    {
        *negation.NEGATIONS,
        *negation.LINKS,
        *negation.PHRASE_ENDS,
        *negation.STAND_INS,
        *words.NOUNS,
        *words.COLOURS,
        *",.:-(",
    }
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*VOCABULARY, *["no", "not", "or", "and", ","] * 20]), min_size=1, max_size=12))
def test_no_negation_is_left_for_the_model_to_read(some):
    understood = understand(sentence := " ".join(some))
    assert understood.wanted == sentence or understood.unwanted or understood.left_out
    if "nothing but" not in sentence:
        assert not negation.NEGATIONS & set(re.findall(r"[\w/]+", " ".join([understood.wanted, *understood.unwanted])))
    for phrase in (understood.wanted, *understood.unwanted):
        assert all(claim.words in phrase and claim.answers for claim in claims_of(phrase))


@pytest.mark.parametrize(
    ("sentence", "top", "bottom"),
    [
        ("white top, black trousers", ("white",), ("black",)),
        ("black hair white short-sleeved polo shirt blue denim shorts red shoes", ("white",), ("blue",)),
        ("His shirt is dark blue and his trousers are white", ("blue", "black"), ("white",)),
        ("a red and white striped T-shirt with a green logo, and jeans", ("red", "white"), None),
        ("a blue jacket over a grey shirt, pink sneakers and shorts", ("blue", "gray"), None),
        ("a yellow dress", ("yellow",), ("yellow",)),
    ],
)
def test_a_colour_goes_with_its_own_garment(sentence, top, bottom):
    found = {claim.question: claim.answers for claim in claims_of(sentence)}
    assert (found.get("top colour"), found.get("bottom colour")) == (top, bottom)


def test_a_negation_rules_out_no_more_than_it_says():
    assert only_claim("a backpack").question == "backpack" and only_claim("a red shirt").answers == ("red",)
    assert not any(map(only_claim, ["a red backpack", "jeans", "a safety vest", "a dark bag"]))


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

    def cut_warning(self, text):
        return None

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
    written, wrapped = [], output.wrapped
    monkeypatch.setattr(output, "wrapped", lambda text, *more: written.append(text) or wrapped(text, *more))
    done = tbps("search", "index", sentence, top_k=3, csv="found.csv", sheet="found.png")
    assert done.err.startswith(said) and "Rank 3 does not fit" in done.err and len(done.out.splitlines()) == 3
    assert ("Understood as: a green shirt; NOT hat" in done.err) == ("hat" in sentence)
    rows = list(csv.DictReader(Path("found.csv").read_text("utf-8-sig").splitlines()))
    assert all(row["fits"] == "no" and row["note"].startswith(said) for row in rows) and rows[0]["note"] in written
    assert [one["fits"] for one in json.loads(tbps("search", "index", sentence, json=True).out)] == [False] * 10

    page = TestClient(create_app(index), "http://127.0.0.1")
    answer = page.get("/api/search", params={"q": sentence, "top_k": 3}).json()
    assert answer["nobody_fits"].startswith(said)
    judged = {"understood": answer["understood"] or ""}
    chosen = {
        "matches": [[one["key"], one["score"], rank, sentence] for rank, one in enumerate(answer["results"], 1)],
        "judgements": {one["key"]: one | judged for one in answer["results"]},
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


@pytest.mark.parametrize(
    ("caption", "swapped"),
    [
        ("A man in a light blue polo shirt and Black jeans.", "A man in a Black polo shirt and light blue jeans."),
        ("Her skirt is red, with a gray and white top", "Her skirt is gray and white, with a red top"),
        ("a green bag, a white coat, pink shorts", "a green bag, a pink coat, white shorts"),
        ("a navy jacket and blue jeans", None),
        ("a red dress and black shoes", None),
        ("a white shirt and dark trousers", None),
    ],
)
def test_colours_are_swapped_only_where_that_makes_the_caption_wrong(caption, swapped):
    assert with_colours_swapped(caption) == swapped


def test_the_binding_loss_sets_each_swapped_caption_against_its_own(models, data):
    stepper, batch = tiny.build(tiny.flags_for("best", models, data, word_dropout=0))
    model, rows = stepper.model, batch["is_swapped"]
    assert 0 < rows.sum() < len(rows)
    features = model(batch) | {"label": batch["label"]}
    swapped = model.text_features({"tokens": batch["swapped_tokens"], "length": batch["swapped_length"]})["text"]
    choices = torch.stack([torch.cosine_similarity(features["image"], x) for x in (features["text"], swapped)], 1)
    expected = -(choices[rows] / 0.05).log_softmax(1)[:, 0].mean()
    torch.testing.assert_close(model.losses(features, stepper.settings, 0)["binding"], 0.5 * expected)

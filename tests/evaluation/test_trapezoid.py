"""mAP by the trapezoid rule of Market-1501's own kit, against the obvious loop."""

import json
from pathlib import Path

import numpy as np
import pytest

from tbps import compare, load_model, train
from tbps import test as score
from tbps.datasets.annotations import load_annotations
from tbps.evaluation.metrics import Gallery, trapezoid_map
from tbps.evaluation.results import describe
from tbps.evaluation.split import eval_split
from tests.market import write_market


def slow_trapezoid_map(rankings):
    """Each ranking is a list of (score, is a hit). A hit ranks behind what ties with it."""
    averages = []
    for ranking in rankings:
        hits = [hit for _, hit in sorted(ranking, key=lambda item: (-item[0], item[1]))]
        area, found, before = 0, 0, 1
        for rank, hit in enumerate(hits, 1):
            found += hit
            if hit:
                area += (before + found / rank) / 2 / sum(hits)
            before = found / rank
        if found:
            averages.append(area)
    return pytest.approx(100 * np.mean(averages))


def test_by_hand():
    ranked = Gallery([1, 0, 1, 2]).rank([[4, 3, 2, 1]] * 2, [1, 2])
    assert ranked[:, 3] == pytest.approx([(1 + (1 / 2 + 2 / 3) / 2) / 2, (0 + 1 / 4) / 2])


def test_with_ties_cameras_and_queries_without_a_match():
    generator = np.random.default_rng(0)
    scores = generator.integers(6, size=(40, 25))
    people, cameras = generator.integers(5, size=(2, 25))
    query_people, query_cameras = generator.integers(6, size=(2, 40))
    ranked = Gallery(people, cameras).rank(scores, query_people, query_cameras)
    assert trapezoid_map(ranked) == slow_trapezoid_map(
        [(row[i], people[i] == person) for i in range(25) if (people[i], cameras[i]) != (person, camera)]
        for row, person, camera in zip(scores, query_people, query_cameras, strict=True)
    )


def test_both_of_markets_protocols_record_and_print_it(tbps, models):
    write_market(Path("market"))
    model = {"backbone": models / "clip", "image_size": "64x32"}
    said = tbps("test", **model, image_dir="market", json="r.json", report="page.html", save_scores="s.npy").out
    result = json.loads(Path("r.json").read_text())
    found = result["mAP_trapezoid"]
    assert list(found) == ["t2i", "t2i_seen", "t2i_unseen", "i2i"]
    assert all(found[direction] <= result[direction]["mAP"] for direction in found)
    for text in (said, Path("page.html").read_text()):
        assert "mAP_trapezoid" in text and f"image to image: {found['i2i']:.2f}" in text

    split = eval_split(load_annotations("market"), "test")
    assert found["t2i"] == slow_trapezoid_map(
        zip(row, split.image_labels == label, strict=True)
        for row, label in zip(np.load("s.npy"), split.labels, strict=True)
    )
    paths = [split.image_root / path for path in (*split.paths, *split.distractors)]
    vectors, photos = load_model(**model).embed_images(paths)["embedding"], split.photos
    assert found["i2i"] == slow_trapezoid_map(
        [
            (vectors[query] @ vectors[image], photos.people[image] == photos.people[query])
            for image in np.flatnonzero(photos.in_gallery)
            if (photos.people[image], photos.views[image]) != (photos.people[query], photos.views[query])
        ]
        for query in np.flatnonzero(photos.is_query)
    )


def test_other_data_sets_have_none(trained, data):
    assert "mAP_trapezoid" not in score(trained("cmpm"), image_dir=data)


def test_an_older_result_without_it_is_shown_and_compared(demo):
    write_market(Path("market"))
    result = train(**demo | {"image_dir": "market"}).test(json="run/new.json")
    del result["mAP_trapezoid"]
    (new,) = compare("run", split="test")
    Path("run/new.json").write_text(json.dumps(result))
    (old,) = compare("run", baseline="run", split="test")
    assert new["scores"] == old["scores"] and old["difference"]["mAP"]["mean"] == 0
    assert "mAP_trapezoid" not in describe(result)

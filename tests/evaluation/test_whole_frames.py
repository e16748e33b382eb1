"""Scores on whole frames, in which the people have to be found first."""

import json
from pathlib import Path

import numpy as np
import pytest

from tbps import evaluate_scores, load_model
from tbps.evaluation.frames import Detections, least_overlap, rank_detections
from tests.videos import (
    WALKERS,
    box_of,
    scene_at,
)


def test_the_protocol_for_whole_frames_by_hand():
    person, elsewhere = (0, 0, 40, 100), (200, 0, 240, 100)
    boxes = [person, (2, 0, 42, 100), elsewhere, elsewhere, (0, 0, 40, 90), elsewhere]
    detections = Detections(np.array(boxes), {"a": range(3), "b": range(3, 5), "c": range(5, 6), "d": range(6, 6)})
    scores = np.array([0.6, 0.8, 0.9, 0.1, 0.5, 0.7])  # the hits rank 2nd and 5th; the double in `a` is a miss
    assert rank_detections(scores, dict.fromkeys("ab", person), detections) == pytest.approx(
        [2, (1 / 2 + 2 / 5) / 2, 2 / 5]
    )
    assert rank_detections(scores, dict.fromkeys("abcd", person), detections) == pytest.approx(
        [2, (1 / 2 + 2 / 5) / 4, 0]
    )
    assert rank_detections(scores, {"c": person}, detections)[0] > 10
    assert (least_overlap(person), least_overlap((0, 0, 10, 30))) == (0.5, 300 / 800)


def test_whole_frames_are_scored_as_their_crops_would_be(blobs, tbps, refused, trained):
    Path("frames").mkdir()
    rows, crops = [], []
    for seconds in (1, 2, 4, 7, 9, 10):
        scene_at(seconds).save(f"frames/{seconds}.png")
        boxes = {name: box for name in WALKERS if (box := box_of(name, seconds))}
        rows += [f"{seconds}.png;{name};a {name} jacket;{box[0]};{box[1]};20;56" for name, box in boxes.items()]
        rows += [] if boxes else [f"{seconds}.png;;;;;;"]
        crops += [(name, scene_at(seconds).crop(box)) for name, box in boxes.items()]
    Path("frames/boxes.csv").write_text("\n".join(["Image;Person ID;Description;X;Y;Width;Height", *rows]))
    flags = {"model_path": trained("nafs"), "image_dir": "frames"}
    assert "8 detections, which find 100.0%" in tbps("test", **flags, detect=True, json="frames.json").out
    result, model = json.loads(Path("frames.json").read_text()), load_model(trained("nafs"))
    scores = model.score(
        model.encode_texts([f"a {name} jacket" for name in WALKERS]), model.encode_images([c for _, c in crops])
    )
    assert result["t2i"] == pytest.approx(evaluate_scores(scores, list(WALKERS), [name for name, _ in crops])["t2i"])
    assert (result["images"], result["captions"], result["seen_in_training"]) == (6, 3, None)

    assert "does not apply" in refused("test", **flags, detect=True, reranking=True)
    for header, row, message in (
        ("image,id,caption,bbox", "1.png,a,red,1 2 3 4", "corner or in a size"),
        ("image,id,caption,box", "1.png,a,red,9 9 3 4", "empty box"),
        ("image,id,caption", "1.png,a,red", "no box"),
    ):
        Path("frames/boxes.csv").write_text(f"{header}\n{row}")
        assert message in refused("test", **flags, detect=True)

"""Scores on whole frames, in which the people have to be found first."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from tbps import evaluate_scores, load_model
from tbps import test as score
from tbps.evaluation.frames import candidates, least_overlap, rank_detections
from tbps.evaluation.results import how_scored
from tbps.inference.reranking import with_look_alikes
from tests.videos import WALKERS, box_of, scene_at

SENTENCES = [f"a {name} jacket" for name in WALKERS]


def test_the_protocol_for_whole_frames_by_hand():
    person, elsewhere = (0, 0, 40, 100), (200, 0, 240, 100)
    boxes = [person, (2, 0, 42, 100), elsewhere, elsewhere, (0, 0, 40, 90), elsewhere]
    rows_of_frames = [(0, 1, 2), (3, 4), (5,), ()]
    a, b, c, d = (candidates(person, {row: boxes[row] for row in rows}) for rows in rows_of_frames)
    scores = np.array([0.6, 0.8, 0.9, 0.1, 0.5, 0.7])  # the hits rank 2nd and 5th; the double in `a` is a miss
    assert rank_detections(scores, [a, b]) == pytest.approx([2, (1 / 2 + 2 / 5) / 2, 2 / 5])
    assert rank_detections(scores, [a, b, c, d]) == pytest.approx([2, (1 / 2 + 2 / 5) / 4, 0])
    assert rank_detections(scores, [c])[0] > 10
    assert (least_overlap(person), least_overlap((0, 0, 10, 30))) == (0.5, 300 / 800)


def write_frames(*times):
    """Writes annotated frames into `frames`, and gives the name and the crop of everyone in them."""
    Path("frames").mkdir()
    rows, crops = [], []
    for seconds in times:
        scene_at(seconds).save(f"frames/{seconds}.png")
        boxes = {name: box for name in WALKERS if (box := box_of(name, seconds))}
        rows += [f"{seconds}.png;{name};a {name} jacket;{box[0]};{box[1]};20;56" for name, box in boxes.items()]
        rows += [] if boxes else [f"{seconds}.png;;;;;;"]
        crops += [(name, scene_at(seconds).crop(box)) for name, box in boxes.items()]
    Path("frames/boxes.csv").write_text("\n".join(["Image;Person ID;Description;X;Y;Width;Height", *rows]))
    return tuple(zip(*crops, strict=True))


def test_whole_frames_are_scored_as_their_crops_would_be(blobs, tbps, refused, trained):
    names, crops = write_frames(1, 2, 4, 7, 9, 10)
    flags = {"model_path": trained("nafs"), "image_dir": "frames"}
    assert "8 detections, which find 100.0%" in tbps("test", **flags, detect=True, json="frames.json").out
    result, model = json.loads(Path("frames.json").read_text()), load_model(trained("nafs"))
    scores = model.score(model.encode_texts(SENTENCES), model.encode_images(crops))
    assert result["t2i"] == pytest.approx(evaluate_scores(scores, list(WALKERS), names)["t2i"])
    assert (result["images"], result["captions"], result["seen_in_training"]) == (6, 3, None)

    assert "does not apply" in refused("test", **flags, detect=True, reranking=True)
    for header, row, message in (
        ("image,id,caption,bbox", "1.png,a,red,1 2 3 4", "corner or in a size"),
        ("image,id,caption,box", "1.png,a,red,9 9 3 4", "empty box"),
        ("image,id,caption", "1.png,a,red", "no box"),
    ):
        Path("frames/boxes.csv").write_text(f"{header}\n{row}")
        assert message in refused("test", **flags, detect=True)


def test_a_detectors_folder_is_not_handed_on():
    assert how_scored({"scored_with": {"detector": "/home/someone/nano.onnx"}}) == "detector=nano.onnx"
    assert how_scored({"scored_with": {"detector": "facebook/detr"}}) == "detector=facebook/detr"


def test_look_alikes_apply_to_whole_frames(blobs, trained):
    _, crops = write_frames(1, 9)  # each walker once, since identical pictures have nothing to share
    model = load_model(trained("cmpm"))
    images = model.embed_images(crops)["embedding"]
    plain = model.embed_texts(sorted(SENTENCES))["embedding"] @ images.T
    with patch("tbps.evaluation.frames.rank_detections", wraps=rank_detections) as ranking:
        result = score(trained("cmpm"), image_dir="frames", detect=True, look_alikes=True)
    ranked = np.sort([call.args[0] for call in ranking.call_args_list])  # people are found in another order
    np.testing.assert_allclose(ranked, np.sort([with_look_alikes(row, images) for row in plain]), atol=1e-5)
    assert not np.allclose(ranked, np.sort(plain), atol=1e-4) and result["scored_with"]["look_alikes"]

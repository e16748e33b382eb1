"""`tbps adapt` and `tbps distil`: from crops with no labels to a model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tbps import Index, Run, adapt, distil, export_model, load_model, train
from tbps.adaptation.adapting import Adapted
from tbps.adaptation.crops import Crops, find_tracks, hold_out_tracks
from tbps.datasets.sample import write_sample
from tests.helpers import assert_same_run, load, metrics
from tests.videos import write_video

SMALL = {"batch_size": 8, "frozen_layers": 1, "precision": "fp32", "num_workers": 0}


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    """30 people pass two cameras. A track has a drawn figure, and two shifted copies of it."""
    folder = tmp_path_factory.mktemp("adapting")
    write_sample(folder / "people", 30)
    for path in (folder / "people/imgs").rglob("*.png"):
        (track := folder / "crops" / path.parent.name / path.stem).mkdir(parents=True)
        for shift in range(3):
            Image.fromarray(np.roll(Image.open(path), shift, (0, 1))).save(track / f"{shift}.png")
    return folder / "crops"


def test_one_command_adapts_a_model_and_goes_on_after_an_interruption(crops, trained, tbps, signal_after):
    flags = {"init_from": trained("best"), "track_folders": True, "per_track": 2, **SMALL}
    said = tbps("adapt", crops, out="whole", **flags).out
    assert "48 tracks to learn from, and 12 held out" in said and "the held-out people" in said
    signal_after(15)
    tbps("adapt", crops, out="cut", status=138, **flags)
    outcome = adapt(crops, "cut", **flags)
    assert_same_run(Path("whole"), Path("cut"))
    assert str(outcome).replace("cut", "whole") in said and outcome.after >= outcome.before
    assert outcome.after == max(outcome.before, *(line["val"]["t2i"]["mAP"] for line in metrics(Path("cut"))))
    reports = [Path("cut/report.html").read_text()]
    train("cut/settings.toml", resume=True).test(split="val", report="tested.html")
    reports += [Path(name).read_text() for name in ("cut/report.html", "tested.html")]
    assert all("Scored with" in report and "image/jpeg" not in report for report in reports)
    assert set(Run("cut").history[0]["loss"]) == {"total", "centre_nce", "keeping"}

    rows = [json.loads(line) for line in Path("cut/data/labels.jsonl").read_text().splitlines()]
    held_out = [row for row in rows if row["split"] == "val"]
    assert {Path(row["image"]).name for row in held_out} == {"1.png", "2.png"}  # the caption is that of 0.png

    start, adapted = load_model(trained("best")), load_model("cut/last.pth.tar")
    before, after = (model.encode_texts("a red jacket")["embedding"] for model in (start, adapted))
    torch.testing.assert_close(after[:, : before.shape[1]], before)
    assert adapted.settings.flip_test and adapted.settings.image_size == start.settings.image_size
    assert len(Index.build(crops / "camera_1", "index", adapted).search("a red jacket")) == 10


def test_if_it_does_harm_the_user_is_told_and_keeps_the_starting_model(crops, trained, data, monkeypatch):
    scores = iter([50, 40])
    monkeypatch.setattr("tbps.training.trainer.selection_score", lambda *_: [next(scores)])
    outcome = adapt(crops, "run", init_from=trained("best"), validate_on=data, num_epoches=1, per_track=2, **SMALL)
    assert not outcome.helped and "It did not help" in str(outcome)
    images = sorted(crops.rglob("0.png"))[:4]
    for model in (models := [load_model(trained("best")), load_model(outcome.model)]):
        model.found = model.encode_images(images)
    torch.testing.assert_close(*(model.score(model.encode_texts("red"), model.found) for model in models))
    torch.testing.assert_close(*(model.found["embedding"] @ model.found["embedding"].T for model in models))


def test_an_untuned_model_learns_from_footage_and_from_captions(models, data, blobs, refused):
    flags = SMALL | {"backbone": models / "siglip", "image_size": "64x32", "num_epoches": 1, "detect": True}
    for camera, tracks in (("gate", 3), ("yard", 6)):  # each piece of its advice is taken
        write_video(f"clips/{camera}/1.mp4")
        assert f"{tracks} tracks have several crops" in refused("adapt", "clips", out="run", **flags)
    refused("adapt", "clips", out="run", validate_on=data, captioner=Path("missing").absolute(), **flags)
    blobs.seen = 0
    adapt("clips", "run", validate_on=data, **flags)
    assert not blobs.seen
    rows = [json.loads(line) for line in Path("run/data/labels.jsonl").read_text().splitlines()]
    assert len(rows) == 24 and len({row["id"].rpartition("/")[0] for row in rows}) == 2
    assert (
        "identity_nce" in Run("run").history[0]["loss"] and "model-labelled" in load("run/last.pth.tar")["data"]["name"]
    )


def test_a_student_learns_its_teachers_features_and_shares_its_sentences(crops, trained, tbps, signal_after, refused):
    flags = {"init_from": trained("best"), "student_layers": 1, "image_size": "32x16", "batch_size": 8, "lr": 3e-3}
    flags |= {"precision": "fp32", "num_workers": 0, "num_epoches": 4}
    tbps("distil", crops / "camera_1", out="whole", **flags)
    signal_after(15)
    tbps("distil", crops / "camera_1", out="cut", status=138, **flags)
    run = distil(crops / "camera_1", "cut", **flags)
    assert_same_run(Path("whole"), Path("cut"))
    assert run.history[-1]["loss"]["imitation"] < run.history[0]["loss"]["imitation"] / 2

    teacher, student = load_model(trained("best"), phrase_weight=0), load_model("cut")
    assert len(student.model.image_model.layers) == 1 and not student.settings.flip_test
    torch.testing.assert_close(student.encode_texts("a red jacket"), teacher.encode_texts("a red jacket"))
    rows = [json.loads(line) for line in Path("cut/data/labels.jsonl").read_text().splitlines()]
    wanted = teacher.encode_images([crops / "camera_1" / row["image"] for row in rows])["embedding"][:, :-1]
    targets = load("cut/last.pth.tar")["network"]["objective.teacher_features"]
    assert len(targets) == 90 and (F.normalize(wanted) @ targets.T).amax(1).min() > 1 - 1e-5
    assert "a CNN has none" in refused("distil", crops, out="cnn", init_from=trained("cmpm"))
    assert "was begun with" in refused("adapt", crops / "camera_1", out="cut", init_from=trained("best"))


def test_what_cannot_be_adapted_is_refused(crops, trained, refused):
    flags = {"init_from": trained("best"), **SMALL}
    assert "add --track_folders" in refused("adapt", crops, out="a", **flags)
    assert "method cmpm, which cannot be adapted" in refused("adapt", crops, out="b", init_from=trained("cmpm"))
    assert "already holds something" in refused("adapt", crops, out=trained("best"), **flags)
    assert "Choose one kind" in refused("adapt", crops, out="c", detect=True, track_folders=True)
    Path("a/data/labels.jsonl").touch()
    other = shutil.copytree(crops / "camera_1", "other")
    assert "was begun with the source" in refused("adapt", other, out="a", **flags)


def test_the_last_tracks_of_each_camera_are_held_out():
    names = [f"{camera}/{track:02}/{crop}.jpg" for camera in "ab" for track in range(30) for crop in range(5)]
    training, held_out = hold_out_tracks(find_tracks(Crops(Path(), names), in_folders=True))
    assert [track.crops for track in held_out] == [
        [f"{camera}/{track}/{crop}.jpg" for crop in (0, 2, 4)] for camera in "ab" for track in range(24, 30)
    ]
    assert len(training) == 48


def test_many_cameras_with_two_tracks_each_still_give_a_fifth():
    names = [f"{camera}/{track}/{crop}.jpg" for camera in range(100) for track in "ab" for crop in range(2)]
    training, held_out = hold_out_tracks(find_tracks(Crops(Path(), names), in_folders=True))
    assert len(training) == 160 and len(held_out) == 40
    assert all("/b/" in track.crops[0] for track in held_out)


def test_a_folder_is_one_camera_whatever_its_files_are_called_and_loose_files_go_by_their_names():
    sources = ["gate/event_9f3a2c.mp4", "gate/event_b1.mp4", "site/yard/1.mp4", "site/door/1.mp4"]
    sources += [f"2026030{day}/ch0{channel}_140000.mp4" for channel in (1, 2) for day in (1, 2)]
    columns = {str(number): {"id": str(number), "source": source} for number, source in enumerate(sources)}
    cameras = [track.camera for track in find_tracks(Crops(Path(), list(columns), columns), in_folders=False)]
    assert [cameras.index(camera) for camera in cameras] == [0, 0, 2, 3, 4, 4, 6, 6]


def test_micro_batches_leave_the_stored_captions_alone(crops, trained):
    flags = {"init_from": trained("best"), "captioner": trained("best"), "track_folders": True, "num_epoches": 1}
    adapt(crops, "run", micro_batch_size=4, **flags, **SMALL)
    before = load(trained("best") / "model_best/best_model.pth.tar")["network"]["hubness.captions"]
    assert load("run/last.pth.tar")["network"]["hubness.captions"].equal(before)


def test_validating_on_the_crops_that_it_trains_on_shows_no_gain(crops, trained):
    flags = {"init_from": trained("best"), "track_folders": True, "num_epoches": 1}
    outcome = adapt(crops, "run", validate_on=crops.parent / "people", **flags, **SMALL)
    with_a_gain = replace(outcome, interval=[1, 5], is_changed=True)
    assert not with_a_gain.helped and f"training on {outcome.seen_images} of the validation images" in str(with_a_gain)


def test_a_gain_counts_only_if_chance_cannot_explain_it():
    sure, unsure = (Adapted(Path("run"), 50, 53, interval, True) for interval in ([1, 5], [-1, 7]))
    assert sure.helped and str(sure).startswith("It helped") and not unsure.helped and "chance" in str(unsure)


def test_a_model_of_tbps_clip_keeps_its_own_preprocessing(crops, trained, data, monkeypatch):
    start = trained("tbps_clip")
    monkeypatch.setattr("tbps.training.trainer.selection_score", lambda *_: [0])  # so the starting model stays the best
    outcome = adapt(crops, "run", init_from=start, validate_on=data, num_epoches=1, per_track=2, **SMALL)
    export_model(outcome.model, "bundle")
    images = sorted(crops.rglob("0.png"))[:4]
    expected, *found = (
        model.score(model.encode_texts("A red jacket; and (blue) jeans!"), model.encode_images(images))
        for model in (load_model(path, precision="fp32") for path in (start, outcome.model, "bundle"))
    )
    torch.testing.assert_close(found, [expected] * 2)

    model = load_model(outcome.model)
    fingerprint = model.fingerprint()
    del model.model.parts["preprocessing_of"]  # as an earlier release adapted it
    assert model.fingerprint() != fingerprint
    noisy = train("rde", init_from=outcome.model, image_dir=data, num_epoches=1, **SMALL).model()
    assert not noisy.model.inputs.drops_punctuation  # its training captions keep theirs

"""From crops with no captions to a fine-tuned model."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tbps import UserError, caption
from tbps.adaptation import captioners
from tbps.datasets.annotations import load_annotations
from tests import tiny
from tests.helpers import assert_same_run, load, metrics
from tests.videos import write_video


@pytest.fixture
def crops(data):
    return Path(shutil.copytree(data / "imgs", "crops"))


class Counting:
    """A captioner of one's own, which can be told to stop."""

    name, batch_size = "counting", 5

    def __init__(self, batches=99):
        self.left, self.seen = batches, 0

    def describe(self, images, count, seed):
        if not self.left:
            raise KeyboardInterrupt
        self.left, self.seen = self.left - 1, self.seen + len(images)
        return [[f"A person in coat {seed + i}, style {n}." for n in range(count)] for i in range(len(images))]


@pytest.mark.parametrize("kind", ["llava", "qwen", "blip"])
def test_a_generative_model_describes_crops_for_training(kind, crops, tbps, models, monkeypatch):
    asked, original = [], captioners.GenerativeCaptioner._inputs
    monkeypatch.setattr(captioners.GenerativeCaptioner, "_inputs", lambda *a: asked.append(a[2]) or original(*a))
    (crops / "broken.jpg").write_text("no picture")
    shown = tbps("caption", crops, out="labels.jsonl", captioner=models / kind, per_image=3, batch_size=25)
    found = load_annotations(str(crops), "labels.jsonl")
    assert f"{len(found.records.captions)} model-labelled captions" in shown.out and "broken.jpg" in shown.err
    assert len(found.records) > 20 and found.records.model_labelled.all() and found.records.caption_counts.max() == 3
    assert all(len(set(prompts)) == 3 for prompts in zip(*asked, strict=True)) and len(set(asked[0])) > 3
    assert str(models) not in Path("labels.jsonl").read_text()


def test_captioning_goes_on_after_an_interruption(crops, refused, models):
    caption(crops, "whole.jsonl", captioner=Counting(), per_image=2)
    with pytest.raises(KeyboardInterrupt):
        caption(crops, "labels.jsonl", captioner=Counting(3), per_image=2)
    journal = Path(".labels.jsonl.unfinished/0.jsonl")
    journal.write_bytes(journal.read_bytes()[:-9])  # as a kill may leave it
    assert "begun with the captioner counting" in refused(
        "caption", crops, out="labels.jsonl", captioner=models / "blip"
    )
    assert caption(crops, "labels.jsonl", captioner=(rest := Counting()), per_image=2).captions == 48
    assert rest.seen == 14 and Path("labels.jsonl").read_text() == Path("whole.jsonl").read_text()
    assert not journal.parent.exists() and "already exists" in refused("caption", crops, out="labels.jsonl")


def test_every_format_holds_the_same_records(crops):
    shutil.copy(next(crops.rglob("*.png")), crops / "=é.png")
    found = []
    for suffix in (".jsonl", ".json", ".csv", ".parquet"):
        caption(crops, f"labels{suffix}", captioner=Counting())
        found.append(load_annotations(str(crops), f"labels{suffix}"))
    assert all([*one.records] == [*found[0].records] and one.records.model_labelled.all() for one in found)
    assert len(found[0].records) == 25 and "\n./=é.png," in Path("labels.csv").read_text("utf-8-sig")


@pytest.mark.parametrize("name", ["captions.csv", "labels.parquet"])
def test_the_identities_of_crop_are_kept(name, tbps, models):
    write_video("clips/a.mp4", np.arange(20) / 2)
    tbps("crop", "clips", out="people", detector=models / "detr")
    with Path("people/captions.csv").open() as file:
        identities = {row["image"]: row["id"] for row in csv.DictReader(file)}
    caption("people", Path("people", name), captioner=Counting())
    assert {record.path: record.identity for record in load_annotations("people").records} == identities
    assert len(set(identities.values())) < len(identities)


def test_a_column_that_the_user_added_to_the_table_of_crop_is_not_overwritten(tbps, blobs):
    tbps("crop", write_video("a.mp4"), out="people")
    table = Path("people/captions.csv")
    header, *rows = table.read_text().splitlines()
    table.write_text(typed := "\n".join([f"{header},split", *(f"{row},test" for row in rows)]))
    with pytest.raises(UserError, match="already exists"):
        caption("people", table, captioner=Counting())
    assert table.read_text() == typed


def test_crops_whose_rows_were_deleted_stay_out_and_a_strip_stops_nothing(tbps, blobs):
    tbps("crop", write_video("a.mp4"), out="people")
    header, *rows = Path("people/captions.csv").read_text().splitlines()
    Path("people/captions.csv").write_text("\n".join([header, *rows[5:]]))
    for name, size in (("mine", (8, 16)), ("strip", (2, 500))):
        Image.new("RGB", size).save(f"people/imgs/{name}.png")
    assert "too narrow" in caption("people", "people/captions.csv", captioner=Counting()).messages[-1]
    assert {r.path for r in load_annotations("people").records} == {"mine.png", *(x.split(",")[0] for x in rows[5:])}


def test_a_cnn_model_is_pretrained_by_its_own_method(tbps, crops, trained, data):
    caption(crops, "labels.jsonl", captioner=Counting(), per_image=1)
    flags = {"image_dir": crops, "anno_dir": "labels.jsonl", "validate_on": data}
    tbps("train", recipe="pretrain", init_from=trained("cmpm"), **flags)
    assert load("runs/pretrain/last.pth.tar")["settings"]["method"] == "cmpm"


def test_bad_input_is_refused_before_a_model_is_fetched(crops, refused, models):
    Path("empty").mkdir()
    assert "not a folder" in refused("caption", "nowhere", out="a.jsonl")
    assert "has no images" in refused("caption", "empty", out="a.jsonl")
    assert ".parquet" in refused("caption", crops, out="a.txt")
    assert "--per_image is 0" in refused("caption", crops, out="a.jsonl", per_image=0)
    assert "There is no" in refused("caption", crops, out="a.jsonl", captioner="nowhere")
    assert "image-to-text" in refused("caption", crops, out="a.jsonl", captioner=models / "bert")
    assert "does not apply" in refused("caption", crops, out="a.jsonl", captioner=models / "blip", image_size="64x32")


@pytest.fixture
def noise():
    Path("crops").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(24, 4, 2, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"crops/{number}.png")


def test_a_run_can_be_the_captioner(noise, tbps, trained):
    tbps("caption", "crops", out="crops/labels.parquet", captioner=trained("best"))
    records = load_annotations("crops").records
    assert len(records) >= 8 and records.model_labelled.all()


def test_caption_pretrain_and_fine_tune(noise, tbps, refused, models, data, signal_after):
    tbps("caption", "crops", out="crops/labels.parquet", captioner=models / "siglip")
    flags = tiny.recipe_flags("pretrain", models, "crops", validate_on=data, precision="fp32")
    assert "Scores on the people val split" in tbps("train", **flags, checkpoint_dir="whole").out
    signal_after(1)
    tbps("train", **flags, checkpoint_dir="run", status=138)
    tbps("train", **flags, checkpoint_dir="run", resume=True)
    assert_same_run(Path("whole"), Path("run"))
    validation, record = metrics(Path("run"))[0]["val"], load("run/last.pth.tar")["data"]
    assert record["identities"] == len(load_annotations("crops").records) and not record["made"]
    assert validation["seen_in_training"]["images"] == 0 and "caption_source" not in validation

    shown = tbps("test", model_path="run", image_dir=data, split="val", json="run/people.json").out
    assert "trained on crops (model-labelled)" in shown
    assert json.loads(Path("run/people.json").read_text())["t2i"] == validation["t2i"]
    assert "model-labelled captions" in tbps("test", model_path="run", image_dir="crops", json="run/crops.json").out
    assert "crops test (model-labelled)" in tbps("compare", "run").out
    assert "trains on" in refused("train", **flags | {"validate_on": "crops"})
    shared = {"image_dir": data, "validate_on": "crops", "also_train_on": "crops"}
    assert "would share its images" in refused("train", **flags | shared)

    shown = tbps(
        "train", recipe="fast", init_from="run", image_dir=data, batch_size=8, frozen_layers=1, image_size="64x32"
    ).out
    assert all(name.startswith("phrase_head.") for name in shown.split("New: ")[1].splitlines()[0].split(", "))
    assert load("runs/fast/last.pth.tar")["settings"]["validate_on"] == ""

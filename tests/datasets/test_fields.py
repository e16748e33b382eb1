"""The data path of a plug-in: further fields of the annotations, and augmentations."""

import csv
import json
import random
import runpy
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tbps import Options, UserError, check, register_augmentation, register_loss, register_method, train
from tbps.datasets import formats
from tbps.datasets.pedes import PairDataset
from tbps.settings import resolve
from tbps.training.launch import prepare_run
from tests import tiny
from tests.helpers import ROOT, assert_same_run, metrics

pytestmark = pytest.mark.usefixtures("own_registry")
FIELDS = "rewritten,gender,age,box,tags"


def write_fields(data, folder):
    """Copies the data set, shuffled, with fields that tell which picture and caption they belong to."""
    shutil.copytree(data / "imgs", folder / "imgs")
    rows = json.loads((data / "reid_raw.json").read_text())
    for number, row in enumerate(rows):
        if row["split"] == "train":  # no other split needs them
            row["rewritten"] = [caption[::-1].lower() for caption in row["captions"]]
            row |= {"Gender": row["file_path"], "age": row["id"], "box": [row["id"], 0.5, 1, 2]}
            row["tags"] = ["hat"] * (number % 4)
    random.Random(0).shuffle(rows)
    (folder / "reid_raw.json").write_text(json.dumps(rows))
    return rows


def train_the_example(models, folder, **flags):
    """Trains it, and checks in the loss that every pair has its own fields. Gives how many pairs were checked."""
    example = runpy.run_path(ROOT / "examples/rewritten.py", run_name="rewritten")["Rewritten"]
    flags = tiny.flags_for("irra", models, folder, fields=FIELDS, num_epoches=1, **flags)
    flags["losses"] = "sdm,id,mlm,rewritten,attended"
    pairs = prepare_run(resolve(flags | {"method": "rewritten"})).pairs
    checked = []

    @register_method("checked")
    class Checked(example):
        def forward(self, batch, seed=0):
            return super().forward(batch, seed) | {"read": batch["rewritten_tokens"]}

        def loss(self, name, batch):
            index = batch.features["index"].tolist()
            rewritten = [pairs.captions[pairs.caption_of_pair[pair]][::-1].lower() for pair in index]
            assert batch.fields["rewritten"] == rewritten
            assert batch.features["read"].equal(torch.stack([self.inputs.text(one)["tokens"] for one in rewritten]))
            assert batch.fields["Gender"] == [pairs.paths[pairs.image_of_pair[pair]] for pair in index]
            assert batch.fields["age"].equal(batch.labels + 1) and batch.fields["box"][:, 0].equal(batch.labels + 1.0)
            checked.extend(index)
            return super().loss(name, batch)

    train(**flags, method="checked")
    return len(set(checked))


def test_the_examples_fields_are_right_for_every_pair_in_chunks_and_under_noise(models, data):
    write_fields(data, Path("set"))
    assert train_the_example(models, "set", micro_batch_size=3, caption_noise=0.5) == 32
    assert metrics(Path("runs/irra"))[0]["loss"]["attended"] > 0
    assert len((ROOT / "examples/rewritten.py").read_text().splitlines()) < 60


def fields_by_pair(folder, **flags):
    pairs: PairDataset = prepare_run(resolve({"recipe": "demo", "image_dir": folder, "fields": FIELDS} | flags)).pairs
    pairs.views = lambda image, caption, paraphrase, fields: {"caption": caption}
    return sorted((sample["caption"], sample["fields"]) for sample in map(pairs.__getitem__, range(len(pairs))))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_every_format_gives_the_same_fields_also_from_the_cache(suffix, data, monkeypatch):
    rows = write_fields(data, Path("set"))
    expected = [(caption, json.loads(fields)) for caption, fields in fields_by_pair("set")]
    names = ["file_path", "id", "split", "captions", "rewritten", "Gender", "age", "box", "tags"]
    rows = [{name: row.get(name) for name in names} for row in rows]
    if suffix == "csv":
        with Path("rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([names, *(row.values() for row in rows)])
    elif suffix == "jsonl":
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    monkeypatch.setattr(formats, "LARGE_BYTES", 1)
    monkeypatch.setattr(formats, "LINES_AT_ONCE", 10)
    prepare_run(resolve({"recipe": "demo", "image_dir": "set", "anno_dir": f"rows.{suffix}"}))  # caches no fields
    for _ in range(2):
        found = fields_by_pair("set", anno_dir=f"rows.{suffix}")
        assert [(caption, json.loads(fields)) for caption, fields in found] == expected


def test_a_further_set_brings_its_fields_and_a_table_keeps_its_keys(data):
    for name in ("one", "other"):
        rows = [row | {"looks": {"set": name}} for row in write_fields(data, Path(name))]
        Path(name, "reid_raw.json").write_text(json.dumps(rows))
    found = [json.loads(fields) for _, fields in fields_by_pair("one", fields="looks", also_train_on="other")]
    assert [found.count({"looks": {"set": name}}) for name in ("one", "other")] == [32, 32]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"age": None}, "'age' is missing for "),
        ({"age": float("nan")}, "'age' is missing for "),
        ({"Gender": ""}, "'gender' is missing for "),
        ({"rewritten": ["only one"]}, "'rewritten' is missing for "),
        ({"age": "old"}, "'age' is of mixed kinds"),
        ({"box": [1, 2, 3]}, "3 times a number for "),
        ({"box": [1, 2, 3, "4"]}, "4 times a number or text for "),
    ],
)
def test_a_field_that_is_missing_or_of_mixed_kinds_is_named(change, message, refused, data):
    rows = write_fields(data, Path("set"))
    (row := next(row for row in rows if row["split"] == "train")).update(change)
    Path("set/reid_raw.json").write_text(json.dumps(rows))
    said = refused("train", recipe="demo", image_dir="set", fields=FIELDS)
    assert message in said and row["file_path"] in said and not Path("runs").exists()
    (fault,) = check("set", recipe="demo", fields=FIELDS).faults
    assert message in fault.message and row["file_path"] in fault.message


def test_check_wants_the_fields_only_of_training_rows(data):
    rows = write_fields(data, Path("set"))
    next(row for row in rows if row["split"] == "test")["age"] = None
    Path("set/reid_raw.json").write_text(json.dumps(rows))
    audit = check("set", recipe="demo", fields=FIELDS)
    assert not audit.faults and "further fields from 'rewritten'" in audit.description


def test_a_field_must_be_kept_and_cannot_change_under_a_run(demo, data, refused, tbps, signal_after):
    register_loss("aged")(lambda batch: (batch.cosines * batch.fields["age"]).mean())
    rows = write_fields(data, Path("set"))
    flags = demo | {"image_dir": "set", "losses": "aged", "resume": True}
    assert "'age'. Add it to --fields" in refused("train", **flags)
    assert "'aeg' is missing" in refused("train", **flags, fields="aeg")
    signal_after(1)
    tbps("train", **flags, fields="age", status=138)
    Path("set/reid_raw.json").write_text(json.dumps([row | {"age": 7} for row in rows]))
    assert "fields of the train split" in refused("train", **flags, fields="age")


def test_an_augmentation_has_settings_and_resumes_exactly(demo, data, tbps, refused, signal_after, own_registry):
    class NoiseOptions(Options):
        noise: int = 9

    @register_augmentation("noise", options=NoiseOptions)
    def noise(pixels, settings):
        assert pixels.dtype == torch.uint8 and pixels.shape == (3, 96, 32)
        draws = np.random.randint(settings.noise) + random.randrange(9) + torch.randint(9, pixels.shape)
        return pixels // 2 + draws.to(torch.uint8)

    flags = demo | {"augment": "flip,noise", "noise": 99, "resume": True}
    tbps("train", **flags | {"checkpoint_dir": "whole"})
    signal_after(2)
    tbps("train", **flags, status=138)
    tbps("train", **flags)
    assert_same_run(Path("whole"), Path("run"))
    tbps("train", **flags | {"checkpoint_dir": "other", "noise": 9})
    assert metrics(Path("other"))[0]["loss"] != metrics(Path("run"))[0]["loss"]

    del own_registry["augmentation noise"]
    tbps("test", model_path="run", image_dir=data)
    assert "--plugin" in refused("train", recipe="run/settings.toml", resume=True)
    assert "choose from flip" in refused("train", **demo | {"augment": "nois"})


@pytest.mark.parametrize("method", ["nafs", "tbps_clip"])
def test_an_augmentation_reaches_every_method_and_must_keep_the_pixels_form(method, models, data):
    register_augmentation("dark")(lambda pixels: pixels * 0)
    register_augmentation("floats")(lambda pixels: pixels / 255)
    batch = tiny.build(tiny.flags_for(method, models, data, augment="dark"))[1]
    assert not batch["pixels"].any() and not batch.get("second_pixels", batch["pixels"]).any()
    with pytest.raises(UserError, match=r"'floats' must return a uint8 tensor of the shape \[3, 64, 32\]"):
        tiny.build(tiny.flags_for(method, models, data, augment="floats"))
    with pytest.raises(UserError, match="'flip' exists already"):
        register_augmentation("flip")(abs)

"""Which people a made split holds out, and when a benchmark keeps its name."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tbps import test as score
from tbps import train
from tbps.datasets.annotations import load_annotations
from tbps.datasets.sources import benchmarks
from tbps.datasets.splits import hold_out
from tbps.settings import resolve
from tests.videos import COLOURS, scene


def unsplit(record):
    return record | {"split": ""}


@pytest.mark.parametrize("ids", ["tracks", "none", "none, and accents that the disk spells in two characters"])
def test_people_who_come_back_stay_on_one_side_of_a_made_split(ids):
    rows = []
    Path("set").mkdir()
    in_table, on_disk = ("\xe9", "e\u0301") if "accents" in ids else ("", "")
    for number, colour in enumerate(list(COLOURS) * 10):
        scene({colour: (number % 3, 0, 20, 56)}).crop((0, 0, 20, 56)).save(f"set/{on_disk}{number:02}.jpg")
        origin = {"id": number, "source_box": "0 0 20 56"} if ids == "tracks" else {}
        rows.append({"image": f"{in_table}{number:02}.jpg", "caption": colour, **origin})
    Path("set/captions.json").write_text(json.dumps(rows))
    made = hold_out(load_annotations("set"), resolve({}))[0]
    assert sorted(split for split, _ in {(r.split, *r.captions) for r in made.records}) == [
        "test",
        "train",
        "train",
        "val",
    ]
    as_released = hold_out(load_annotations("set"), resolve({"group_repeats": False}))[0]
    assert len({(record.split, *record.captions) for record in as_released.records}) > 4


def test_the_tracks_that_are_held_out_follow_each_other_in_time():
    Path("set").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(40, 4, 1, 3), dtype=np.uint8)):
        Image.fromarray(pixels).resize((8, 32), Image.Resampling.NEAREST).save(f"set/{number:02}.png")
    Path("set/a.csv").write_text("image,caption,id,source_box\n" + "".join(f"{n:02}.png,x,{n},-\n" for n in range(40)))
    splits = [record.split for record in hold_out(load_annotations("set"), resolve({}))[0].records]
    assert "test " * 4 + "val " * 4 in " ".join(splits * 2)


def test_a_benchmarks_name_goes_only_with_its_official_split(demo, data, monkeypatch):
    records = [unsplit(record) for record in json.loads((data / "reid_raw.json").read_text())]
    shutil.copytree(data / "imgs", "CUHK-PEDES/imgs")
    Path("CUHK-PEDES/caption_all.json").write_text(json.dumps(records))
    flags = demo | {"image_dir": "CUHK-PEDES"}
    assert train(**flags).test()["tested_on"] == "CUHK-PEDES (unofficial)"
    counts, last_ids = load_annotations(str(data)).counts(), {"train": 8, "val": 10, "test": 12}
    monkeypatch.setattr(benchmarks, "CUHK_PEDES", replace(benchmarks.CUHK_PEDES, counts=counts, last_ids=last_ids))
    result = train(**flags | {"checkpoint_dir": "official"}).test()
    assert result["tested_on"] == "CUHK-PEDES" and result["data_digest"] == score("run", image_dir=data)["data_digest"]
    assert len(train(**flags | {"num_epoches": 2}, resume=True).history) == 2  # with the splits that it began with


def test_cuhk_pedes_is_divided_by_its_ids():
    records, first = [], 1
    for identities, images, _ in benchmarks.CUHK_PEDES.counts.values():
        records += [{"id": first + n % identities, "file_path": f"{first}_{n}", "captions": "a"} for n in range(images)]
        first += identities
    Path("caption_all.json").write_text(json.dumps(records))
    assert [counts[:2] for counts in load_annotations(".").counts().values()] == [
        (11003, 34054),
        (1000, 3078),
        (1000, 3074),
    ]

"""`tbps check`, and a run's quicker check of its images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tbps import train
from tbps.datasets import scan
from tbps.datasets.annotations import load_annotations
from tests.datasets.files import lay_out, with_sample_images
from tests.helpers import assert_same_run, images_that_are_checked, load, metrics


def test_check_reports_everything_at_once_and_changes_nothing(tbps, data, records, models):
    assert "0 faults" in tbps("check", image_dir=data, recipe="demo").out
    records[0]["split"], records[2]["captions"], records[4]["captions"] = "dev", ["Same."], ["same.", "red " * 200]
    images = with_sample_images(data, "set", {"reid_raw.json": records}) / "imgs"
    shutil.copy(images / "camera_1/00002.png", images / "camera_1/00012.png")
    (images / "camera_1/00005.png").unlink()
    (images / "camera_1/00006.png").write_bytes((images / "camera_1/00006.png").read_bytes()[:300])
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    found = json.loads(tbps("check", image_dir="set", language_model=models / "bert", json=True, status=2).out)
    assert [fault["kind"] for fault in found["faults"]] == ["bad_record", "missing_images", "unreadable_image"]
    assert {warning["kind"] for warning in found["warnings"]} == {
        "unofficial_counts",
        "identical_images",
        "shared_caption",
    }
    assert found["cut_captions"]["captions"] == 1
    text = tbps("check", image_dir="set", status=2).out
    assert all(fault["message"] in text for fault in found["faults"]) and "were not counted" in text
    assert before == {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


def findings(tbps, status):
    found = json.loads(tbps("check", image_dir="set", recipe="demo", json=True, status=status).out)
    return [[finding["kind"] for finding in found[part]] for part in ("faults", "warnings")]


def test_warnings_of_one_kind_are_counted_with_three_examples(tbps):
    names = [f"{n}.png" for n in range(7)]
    lay_out({"a.json": [{"image": name, "caption": f"<b>{name}"} for name in names]}, names)
    text = tbps("check", image_dir="set", recipe="demo").out
    assert text.count("holds HTML markup") == 3 and "There are 7 of the kind markup_in_caption" in text


def test_check_lists_every_fault(tbps):
    lay_out({"a.csv": 'image,caption,id\na.png,x,1,9\na.png,y,1,9\nb.png,u,\nc.png,v,\nd.png,w,1\ne,"z"z,1\nf,t,2\n'})
    assert findings(tbps, 2)[0] == ["bad_record"] * 5 + ["missing_images"] * 2
    Path("set/a.csv").unlink()
    lay_out({"a.jsonl": '{"image": "a.png", "caption": "x"}\n{"image"\n{broken}\n{"image": "b.png"}\n'})
    assert findings(tbps, 2)[0] == ["bad_record"] * 3


def test_check_warns_of_noisy_captions_and_of_a_placeholder_id(tbps):
    captions = [["red", ""], "gr\ufffdn", "blue</div>", "caf\xc3\xa9", "caf\xe9, 3 < 4 & more"]
    ids = ["unknown", "unknown", 1, 2, 3]
    lay_out(
        {"a.json": [{"image": f"{n}.png", "caption": captions[n], "id": ids[n]} for n in range(5)]},
        [f"{n}.png" for n in range(5)],
    )
    assert sorted(findings(tbps, 0)[1]) == [
        "empty_caption",
        "garbled_caption",
        "garbled_caption",
        "markup_in_caption",
        "placeholder_id",
    ]


def test_only_the_images_of_the_splits_in_use_are_checked(tbps, refused, demo, data):
    Path(shutil.copytree(data, "set"), "imgs/camera_1/00012.png").write_bytes(b"")
    tbps("train", **demo | {"image_dir": "set"})
    assert "00012.png: the file is empty" in refused("test", model_path="run", image_dir="set")


@pytest.mark.parametrize("many", [False, True])
def test_images_are_checked_once(many, demo, data, monkeypatch):
    flags, read = (
        demo | {"image_dir": shutil.copytree(data, "set"), "overwrite": True},
        images_that_are_checked(monkeypatch),
    )
    train(**flags)
    first = load("run/last.pth.tar")["data"]["training_digest"]
    assert len(read) == 20
    read.clear()
    image = Path("set/imgs/camera_1/00003.png")
    image.write_bytes(image.read_bytes() + b"changed")
    monkeypatch.setattr(scan, "MANY_IMAGES", 19 if many else 100)
    train(**flags)
    assert read == ([] if many else ["00003.png"])  # among very many, its first bytes show that it is a PNG
    assert load("run/last.pth.tar")["data"]["training_digest"] != first


def test_processes_check_very_many_images_as_threads_do(data, monkeypatch):
    table = load_annotations(str(shutil.copytree(data, "set"))).records
    Path("set/imgs", table.paths[3]).write_text("no picture")
    found = []
    for many in (100, 0):
        monkeypatch.setattr(scan, "MANY_IMAGES", many)
        monkeypatch.setenv("TBPS_CACHE", str(Path(f"cache_{many}").resolve()))
        found.append(scan.scan_changed_images(Path("set/imgs").resolve(), table.paths, np.arange(len(table))))
    np.testing.assert_array_equal(*found)
    assert np.flatnonzero(found[0][1] == 0).tolist() == [3]


def test_a_run_goes_on_without_a_cache(demo, tbps, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("TBPS_CACHE", str(Path("file").resolve()))
    assert "Set TBPS_CACHE" in tbps("train", **demo).out


def test_unreadable_images_are_skipped_up_to_a_share_and_counted(demo, data, tbps, refused, signal_after):
    images, flags = Path(shutil.copytree(data, "set"), "imgs/camera_1"), demo | {"image_dir": "set", "num_epoches": 2}
    (images / "00001.png").unlink()
    (images / "00002.png").write_bytes(b"")
    (images / "00003.png").write_bytes((images / "00003.png").read_bytes()[:300])  # its header is sound
    assert "add --skip_unreadable" in refused("train", **flags)
    assert "More than --skip_unreadable 0.1" in refused("train", **flags, skip_unreadable=0.1)
    shown = tbps("train", **flags | {"checkpoint_dir": "whole"}, skip_unreadable=0.2).out
    assert "Skipped 2 unreadable" in shown and shown.count("00003.png, which cannot be read (3 so far)") == 1
    assert metrics(Path("whole"))[-1]["skipped_images"] == 3

    assert "3 training images cannot be read" in refused("train", **flags, skip_unreadable=0.15)
    shutil.copy(data / "imgs/camera_1/00001.png", images)  # a repair must not change the run's pairs
    signal_after(3)
    tbps("train", **flags, skip_unreadable=0.2, resume=True, status=138)
    tbps("train", **flags, skip_unreadable=0.2, resume=True, num_workers=1)
    assert_same_run(Path("whole"), Path("run"))
    (images / "00009.png").unlink()  # of the validation split
    assert "00009.png" in refused("train", **flags, skip_unreadable=0.5, overwrite=True)

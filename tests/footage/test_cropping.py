"""`tbps crop`: from footage to a data set."""

import csv
import json
from pathlib import Path

from PIL import Image

from tbps.footage import scanning
from tests.videos import (
    colour_of,
    write_video,
)


def test_crop_writes_a_data_set_that_trains_once_it_has_captions(clips, tbps, refused, blobs, monkeypatch):
    monkeypatch.setattr(scanning, "SEGMENT_SECONDS", 0)
    assert "14 crops of 5 people" in tbps("crop", clips, out="whole").out
    blobs.seen, blobs.stop_after = 0, 17
    tbps("crop", clips, out="set", status=130)
    blobs.stop_after = None
    assert "per_track 4" in refused("crop", clips, out="set", per_track=2)
    tbps("crop", clips, out="set")
    assert Path("set/captions.csv").read_text() == Path("whole/captions.csv").read_text()
    assert "already holds" in refused("crop", clips, out="set")
    assert "has no caption" in refused("train", recipe="demo", image_dir="set")

    rows = list(csv.DictReader(Path("set/captions.csv").read_text().splitlines()))
    for row in rows:
        row["caption"] = f"a {colour_of(Image.open(Path('set/imgs', row['image'])))} coat"
    assert len({(row["id"], row["caption"]) for row in rows}) == 5
    with Path("set/captions.csv").open("w") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    assert "3 identities" in tbps("train", recipe="demo", image_dir="set", num_epoches=1, batch_size=4).out


def test_crop_starts_a_video_again_if_it_has_changed_meanwhile(blobs, tbps, refused, monkeypatch):
    monkeypatch.setattr(scanning, "SEGMENT_SECONDS", 0)
    blobs.stop_after = 15
    tbps("crop", write_video("a.mp4"), out="set", status=130)
    blobs.stop_after = None
    assert "Nobody was found" in refused("crop", write_video("a.mp4", who=[]), out="set")
    assert not list(Path("set").rglob("*.jpg"))


def test_crop_takes_over_a_journal_that_starts_with_the_options(blobs, tbps, refused):
    status = write_video("a.mp4").stat()
    options = {"detector": "blobs", "detection_threshold": 0.5, "fps": 2.0, "per_track": 4}
    step = {"file": ["a.mp4", status.st_size, status.st_mtime_ns], "progress": None, "problem": ""}
    step["rows"] = [["000/000001_1.jpg", "", 1, "a.mp4", 0, 0.0, "1 2 3 4"]]
    lines = [options | {"source": str(Path("a.mp4").resolve())}, step]
    Path("set").mkdir()
    Path("set/.unfinished.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines) + '{"file": [')
    assert "per_track 4" in refused("crop", "a.mp4", out="set", per_track=2)
    assert "1 crops of 1 people" in tbps("crop", "a.mp4", out="set").out and not blobs.seen
    assert not list(Path("set").glob(".unfinished*"))

"""A `caption` or `crop` that a release began goes on, and repeats no work."""

import json
from pathlib import Path

from tbps import caption, crop
from tests.release.interface import Numbering
from tests.videos import Blobs


def test_interrupted_captioning_goes_on(restore):
    restore("data", "jobs/*captions*")
    captioner = Numbering()
    caption("data/imgs", "jobs/captions.jsonl", captioner=captioner, per_image=2)
    assert captioner.images_seen == 24 - 15
    assert Path("jobs/captions.jsonl").read_text() == Path("jobs/captions_when_finished.jsonl").read_text()


def test_cropping_that_was_interrupted_within_a_video_goes_on(restore):
    restore("clips", "jobs/crop*")
    released = json.loads(Path("jobs/crop_when_finished.json").read_text())
    detector = Blobs()
    crop("clips", "jobs/crop", detector=detector)
    assert detector.seen == released["frames_detected"]
    assert Path("jobs/crop/captions.csv").read_text() == released["table"]
    rows = released["table"].splitlines()[1:]
    assert {row.split(",")[0] for row in rows} == {f"000/{file.name}" for file in Path("jobs/crop").rglob("*.jpg")}

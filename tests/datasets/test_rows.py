"""The check of each row, and of the rows together."""

import json
from pathlib import Path

import pytest

from tbps.datasets.annotations import load_annotations
from tbps.datasets.frames import read_frames
from tbps.datasets.pedes import CuhkPedes
from tbps.utils import limits
from tbps.utils.errors import UserError
from tests.datasets.files import SPLIT, csv_text, lay_out, read, rows_of, with_sample_images
from tests.tiny import flags_for


def test_spreadsheet_numbers_and_spaces_are_read_as_typed(data):
    Path("a.csv").write_bytes(
        "image,caption,id\na.png,red\N{NO-BREAK SPACE}bag,7.0\na.png,blue,7\nb.png,hat,007".encode()
    )
    found = [(record.identity, record.captions) for record in load_annotations(str(data), "a.csv").records]
    assert found == [("7", ["red bag", "blue"]), ("007", ["hat"])]


def test_back_translations_replace_captions(data, records, models):
    from tests.tiny import build

    Path("a.json").write_text(json.dumps([record | {"captions_bt": ["red", ""]} for record in records]))
    inputs = build(flags_for("cmpm", models, data, back_translation=1))[0].model.inputs
    dataset = CuhkPedes(data, "a.json", "train", 100, views=inputs)
    assert dataset[0]["length"] == 1 and dataset[1]["length"] == inputs.text(dataset.captions[1])["length"]


def test_each_back_translation_stays_with_its_caption():
    rows = [
        {"image": "a.png", "captions": ["red", "", "hat"], "captions_bt": ["crimson", "lost", "cap", "spare"]},
        {"image": "b.png", "captions": ["pink", "bag"], "captions_bt": "rose"},
        {"image": "c.png", "captions": "blue"},
    ]
    lay_out({"a.json": rows})
    found = [(record.captions, record.paraphrases) for record in load_annotations("set").records]
    assert found == [(["red", "hat"], ["crimson", "cap"]), (["pink", "bag"], ["rose", ""]), (["blue"], None)]


def test_the_rows_of_frames_get_the_same_check_but_need_no_caption():
    text = "image,id,caption,split,box\n./a.png,7.0,red,Test,1 2 3 4\nb.png,,,{},\n"
    lay_out({"a.csv": text.format("test")})
    frames = read_frames("set", "", "test")
    assert (frames.paths, frames.queries) == (["a.png", "b.png"], [("7", "red")])
    assert frames.boxes == {"7": {"a.png": (1, 2, 3, 4)}}
    lay_out({"a.csv": text.format("dev")})
    with pytest.raises(UserError, match=r"line 3 \(b\.png\) has the unknown split 'dev'"):
        read_frames("set", "", "test")


def test_frames_may_lie_in_a_folder_for_each_split():
    text = "file_name,id,caption,box\na.png,7,red,1 2 3 4\n"
    lay_out({"train/metadata.csv": text, "test/metadata.csv": text})
    assert read_frames("set", "", "test").boxes == {"7": {"test/a.png": (1, 2, 3, 4)}}


def test_the_size_of_a_frame_is_not_taken_for_that_of_a_box():
    lay_out({"a.csv": "image,width,height,x,y,w,h,id,caption\na.png,1920,1080,100,200,50,120,7,red"})
    assert read_frames("set", "", "test").boxes == {"7": {"a.png": (100, 200, 150, 320)}}


def last_changed(**changes):
    return lambda records: {"a.json": [*records[:-1], records[-1] | changes]}


FAULTS = [
    (last_changed(split="dev"), "record 24 (camera_2/00012.png) has the unknown split 'dev'"),
    (last_changed(id=1), "Identity '1' is in both train (camera_1/00001.png) and test"),
    (last_changed(captions=[" "]), "(camera_2/00012.png) has no caption"),
    (last_changed(captions=[7]), "not text"),
    (last_changed(captions="x" * 10_001), "limit of 10,000"),
    (last_changed(id=None), "has no id"),
    (last_changed(file_path="camera_1/00001.png"), "an earlier row gave '1'"),
    (lambda rs: {"a.json": [r | {"file_path": "gone/" + r["file_path"]} for r in rs]}, "gone/camera_1"),
    (lambda rs: {"a.json": [r | {"split": "val"} for r in rs]}, "is empty"),
    (lambda rs: {"a.json": ""}, "a.json is empty"),
    (lambda rs: {"a.json": "[]"}, "no records"),
    (lambda rs: {"a.json": '[\n{"id": 1},\n{"id" 2}]'}, "line 3"),
    (lambda rs: {"a.jsonl": json.dumps(rs[0]) + "\n\n{broken"}, "line 3"),
    (lambda rs: {"a.csv": csv_text(rows_of(rs), ("image", "remark", "id", "split"))}, "no caption column"),
    (lambda rs: {"a.csv": "image,caption\na.png,red, blue\n"}, "line 2 has more values"),
    (lambda rs: {"a.csv": 'image,caption\na.png,"red\nb.png,blue\n'}, "line 2 cannot be read"),
    (lambda rs: {"a.csv": "", "b.json": ""}, "--anno_dir"),
    (lambda rs: {}, "no annotation file"),
]


@pytest.mark.parametrize(("files", "message"), FAULTS)
def test_faults_are_found_before_any_model_is_fetched(files, message, refused, trained, data, records):
    folder = with_sample_images(data, "set", files(records))
    assert message in refused("train", image_dir=folder, language_model="nobody/nothing")
    assert message in refused("test", image_dir=folder, model_path=trained("cmpm"))


@pytest.mark.parametrize("limit", ["ANNOTATION_BYTES", "IMAGE_PIXELS"])
def test_input_past_a_limit_is_refused(limit, refused, demo, monkeypatch):
    monkeypatch.setattr(limits, limit, 1000)
    assert "limit" in refused("train", **demo)


def test_a_public_set_may_have_one_blank_caption_and_one_repeated_path():
    records = [{"file_path": f"{n}.png", "captions": [c], "id": int(i), "split": s} for n, i, s, c in SPLIT]
    odd = [records[0] | {"id": 9}, records[0] | {"file_path": "d.png", "captions": [""]}]
    lay_out({"ICFG-PEDES.json": records + odd})
    assert read() == SPLIT and len(load_annotations("set").warnings) == 2
    lay_out({"ICFG-PEDES.json": records + odd + odd[1:]})
    with pytest.raises(UserError, match="no caption"):
        read()

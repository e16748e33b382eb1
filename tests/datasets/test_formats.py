import csv
import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tbps.datasets.annotations import load_annotations
from tbps.datasets.images import load_image
from tbps.datasets.pedes import CuhkPedes
from tbps.utils import limits
from tests.helpers import assert_same_run, load, metrics
from tests.tiny import flags_for


@pytest.fixture
def records(data):
    return json.loads((data / "reid_raw.json").read_text())


def lay_out(data, folder, files, images="imgs"):
    shutil.copytree(data / "imgs", Path(folder, images))
    for name, content in files.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return Path(folder)


def rows_of(records):
    return [[r["file_path"], caption, r["id"], r["split"]] for r in records for caption in r["captions"]]


def table(rows, header=("image", "caption", "id", "split"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def without_val(records):
    return [record | {"split": record["split"].replace("val", "train")} for record in records]


def by_split(records, pattern):
    return {pattern.format(s): [r for r in records if r["split"] == s] for s in ("train", "val", "test")}


LAYOUTS = {
    "CUHK-PEDES": lambda rs: {"reid_raw.json": [r | {"processed_tokens": [["a"]]} for r in rs], "caption_all.json": []},
    "ICFG-PEDES": lambda rs: {"ICFG_PEDES.json": without_val(rs)},
    "RSTPReid": lambda rs: {"data_captions.json": [{"img_path": r.pop("file_path"), **r} for r in rs]},
    "UFine6926": lambda rs: {
        "UFine6926_Annotations.json": [r | {"file_path": "images/" + r["file_path"]} for r in without_val(rs)]
    },
    "cmpm": lambda rs: by_split(rs, "{}_reid.json"),
    "rasa": lambda rs: by_split(rs, "processed_data/{}.json"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_needs_only_image_dir(name, tbps, demo, data, records):
    folder = lay_out(data, f"sets/{name}", LAYOUTS[name](records), "images" if name == "UFine6926" else "imgs")
    log = tbps("train", **demo | {"image_dir": folder}).out
    official = name not in ("cmpm", "rasa")
    assert f"recognised as {name if official else 'your own data'}" in log and "  test: 2 identities, 4 images" in log
    first_of_test = load_image(data / "imgs/camera_1/00011.png")
    assert ("held out" in log) == (name in ("ICFG-PEDES", "UFine6926"))
    for place in (folder, next(folder.glob("im*")), *[folder.parent] * official):
        assert CuhkPedes(place, None, "test", 100).load(0).tobytes() == first_of_test.tobytes()
    tbps("test", model_path="run", image_dir=folder, split="val", json="val.json")
    assert json.loads(Path("val.json").read_text())["t2i"] == metrics(Path("run"))[0]["val"]["t2i"]
    tbps("test", model_path="run", image_dir=data, json="other.json")
    result = json.loads(Path("other.json").read_text())
    assert (result["trained_on"], result["tested_on"]) == (name, "people")


def test_selecting_the_last_epoch_or_on_test(tbps, demo, data, records):
    flags = demo | {"image_dir": lay_out(data, "set", {"ICFG-PEDES.json": without_val(records)}), "num_epoches": 2}
    tbps("train", **flags, select_on="last")
    assert [(line["step"], line["val"]) for line in metrics(Path("run"))] == [(5, None), (10, None)]
    assert load("run/model_best/best_model.pth.tar")["epoch"] == 1
    shown = [tbps("train", **flags, select_on="test", overwrite=True).out, Path("run/report.html").read_text()]
    shown += [tbps("test", model_path="run", image_dir="set").out, tbps("compare", "run").out]
    assert all("SELECTED ON TEST" in text for text in shown)


def test_a_file_with_no_ids_and_no_splits(tbps, demo, data, records):
    rows = [row[1::-1] for row in rows_of(records)]
    folder = lay_out(data, "set", {"mine.csv": table(rows, ("Captions", "IMG_PATH"))})
    tbps("train", **demo | {"image_dir": folder}, split_seed=4)
    made = json.loads(Path("run/splits.json").read_text())
    assert sorted(made.values()) == ["test"] * 2 + ["train"] * 20 + ["val"] * 2
    tbps("test", model_path="run", image_dir=folder, report=True)
    shown = [path for path in made if path in Path("run/report.html").read_text()]
    assert [made[path] for path in shown] == ["test", "test"]
    Path("other.csv").write_text(table([[f"Other. {caption}", path] for caption, path in rows], ("caption", "image")))
    assert "4 captions, 2 images" in tbps("test", model_path="run", image_dir=folder, anno_dir="other.csv").out
    tbps("train", **demo | {"image_dir": folder}, overwrite=True)
    assert json.loads(Path("run/splits.json").read_text()) != made


def test_a_file_as_people_save_it_trains_the_same_run(tbps, trained, models, data, records):
    rows = [[f" {p.replace('/', chr(92))} ", f"{c} ", f" {i}", s.upper()] for p, c, i, s in reversed(rows_of(records))]
    rows.insert(5, ["", "", "", ""])
    text = table(rows, (" File_Path", "Caption ", "ID", "Split"), delimiter=";", lineterminator="\r\n")
    folder = lay_out(data, "données 人", {"notes.csv": f"\ufeffOur people; March\r\n\r\n{text}\r\n"})
    tbps("train", **flags_for("cmpm", models, folder, checkpoint_dir="run"))
    assert_same_run(trained("cmpm"), Path("run"))


NAMES = st.text("abcXYZ019é人 _", min_size=1, max_size=6).map(str.strip).filter(bool)
CAPTIONS = st.text("ab Cé人🙂,;\t'\"\n.{}", min_size=1, max_size=20).map(lambda text: f"x{text}x")


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.dictionaries(NAMES, st.tuples(NAMES | st.integers(), st.lists(CAPTIONS, min_size=1, max_size=3)), min_size=1),
    st.sampled_from(["json", "jsonl", ",", ";", "\t"]),
    st.sets(st.sampled_from(["bom", "crlf", "title", "blank", "spaces", "upper", "backslash", "quoted", "unnamed"])),
    st.randoms(),
)
def test_any_records_in_any_form_read_back_the_same(images, form, habits, random):
    expected = {
        f"dir/{name}.png": (str(identity), ("train", "val", "test")[len(str(identity)) % 3], sorted(captions))
        for name, (identity, captions) in images.items()
    }
    cased, padded = (str.upper if "upper" in habits else str), (" {} " if "spaces" in habits else "{}").format
    columns = [
        cased(random.choice(names))
        for names in (["file_path", "img_path", "image"], ["caption", "captions"], ["id"], ["split"])
    ]
    rows = [
        [
            padded(path.replace("/", "\\") if "backslash" in habits else path),
            padded(caption),
            padded(identity),
            cased(split),
        ]
        for path, (identity, split, captions) in expected.items()
        for caption in captions
    ]
    random.shuffle(rows)
    order = random.sample(range(4), 4)
    columns, *rows = ([row[i] for i in order] for row in (columns, *rows))
    objects = [json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False) for row in rows]
    if form in ("json", "jsonl"):
        text = (
            "[" + ",\n".join(objects) + "]" if form == "json" else ("\n\n" if "blank" in habits else "\n").join(objects)
        )
    else:
        quoting = csv.QUOTE_ALL if "quoted" in habits else csv.QUOTE_MINIMAL
        text = "People, 2024\n\n" * ("title" in habits)
        text += table([[], [""] * 4] * ("blank" in habits) + rows, columns, delimiter=form, quoting=quoting)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "a" if "unnamed" in habits else f"a.{form if 'json' in form else 'csv'}")
        file.write_text(text, "utf-8-sig" if "bom" in habits else "utf-8", newline="\r\n" if "crlf" in habits else "\n")
        found = load_annotations(folder, str(file)).records
    assert {record.path: (record.identity, record.split, sorted(record.captions)) for record in found} == expected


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


def test_images_load_as_they_look():
    grey = Image.linear_gradient("L").resize((8, 16))
    colour = Image.merge("RGB", (grey, grey.rotate(180), Image.new("L", grey.size, 9)))
    turned = Image.Exif()
    turned[0x0112] = 6
    for name, saved, options, expected in (
        ("grey.png", grey, {}, grey),
        ("palette.png", colour.quantize(), {}, colour),
        ("rgba.png", colour.convert("RGBA"), {}, colour),
        ("clear.png", Image.new("RGBA", grey.size), {}, Image.new("RGB", grey.size, "white")),
        ("cmyk.tif", colour.convert("CMYK"), {}, colour),
        ("deep.png", Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}, grey),
        ("turned.png", colour.rotate(90, expand=True), {"exif": turned}, colour),
    ):
        saved.save(name, **options)
        np.testing.assert_array_equal(load_image(Path(name)), expected.convert("RGB"), err_msg=name)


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
    (lambda rs: {"a.csv": table(rows_of(rs), ("image", "remark", "id", "split"))}, "no caption column"),
    (lambda rs: {"a.csv": "image,caption\na.png,red, blue\n"}, "line 2 has more values"),
    (lambda rs: {"a.csv": 'image,caption\na.png,"red\nb.png,blue\n'}, "line 2 cannot be read"),
    (lambda rs: {"a.csv": "", "b.json": ""}, "--anno_dir"),
    (lambda rs: {}, "no annotation file"),
]


@pytest.mark.parametrize(("files", "message"), FAULTS)
def test_faults_are_found_before_any_model_is_fetched(files, message, refused, trained, data, records):
    folder = lay_out(data, "set", files(records))
    assert message in refused("train", image_dir=folder, language_model="nobody/nothing")
    assert message in refused("test", image_dir=folder, model_path=trained("cmpm"))


def test_text_that_is_not_utf8_is_named(refused, data):
    Path("a.csv").write_bytes("image,caption\na.png,café\n".encode("cp1252"))
    assert "Save it again as UTF-8" in refused("train", image_dir=data, anno_dir="a.csv")


def test_only_the_images_of_the_splits_in_use_are_checked(tbps, refused, demo, data):
    Path(shutil.copytree(data, "set"), "imgs/camera_1/00012.png").write_bytes(b"")
    tbps("train", **demo | {"image_dir": "set"})
    assert "00012.png: the file is empty" in refused("test", model_path="run", image_dir="set")


@pytest.mark.parametrize("limit", ["ANNOTATION_BYTES", "IMAGE_PIXELS"])
def test_input_past_a_limit_is_refused(limit, refused, demo, monkeypatch):
    monkeypatch.setattr(limits, limit, 1000)
    assert "limit" in refused("train", **demo)


def test_check_reports_everything_at_once_and_changes_nothing(tbps, data, records, models):
    assert "0 faults" in tbps("check", image_dir=data, recipe="demo").out
    records[0]["split"], records[2]["captions"], records[4]["captions"] = "dev", ["Same."], ["same.", "red " * 200]
    images = lay_out(data, "set", {"reid_raw.json": records}) / "imgs"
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

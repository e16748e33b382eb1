"""Annotation files as people really have them, and which of their columns holds what."""

import csv
import json
import tempfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tbps.datasets.annotations import load_annotations
from tbps.utils.errors import UserError
from tests.datasets.files import (
    COCO,
    NO_IDS,
    ONE_ROW,
    SPLIT,
    TWO_PEOPLE,
    csv_text,
    lay_out,
    read,
    rows_of,
    three_rows,
    with_sample_images,
)
from tests.helpers import assert_same_run
from tests.tiny import flags_for

CASES = {
    "person id": ({"a.csv": three_rows("Image,Caption,Person ID", "112")}, TWO_PEOPLE),
    "typed": ({"a.csv": three_rows("File Name,Description,PersonID", "112")}, TWO_PEOPLE),
    "APTM": (
        {"a.json": [{"image": f"{n}.png", "caption": [c], "image_id": i} for n, i, _, c in TWO_PEOPLE]},
        TWO_PEOPLE,
    ),
    "image ids": ({"a.csv": three_rows("image,caption,image_id", "789")}, NO_IDS),
    "own names win": ({"a.csv": three_rows("image,caption,id,person,title", "112", "xyz", "uvw")}, TWO_PEOPLE),
    "OpenCLIP": ({"a.csv": three_rows("filepath,title").replace(",", "\t")}, NO_IDS),
    "imagefolder": ({"metadata.csv": three_rows("file_name,text")}, NO_IDS),
    "title like a header": ({"a.csv": "Photo,Description\n" + three_rows("image,caption")}, NO_IDS),
    "subset": ({"a.csv": three_rows("image,caption,id,subset", "123", ("Training", "validation", "test"))}, SPLIT),
    "a subset that is no split": ({"a.csv": three_rows("image,caption,subset", ("in", "out", "in"))}, NO_IDS),
    "caption 2": (
        {"a.csv": "image,caption,caption 2,id\na.png,x,y,1\nb.png,z,,2"},
        [("a", "1", "", "x", "y"), ("b", "2", "", "z")],
    ),
    "only numbered": ({"a.csv": "image,Caption1,Caption2,id\na.png,x,y,1"}, [("a", "1", "", "x", "y")]),
    "a title": ({"a.csv": "image,title,caption_1,caption_2,id\na.png,IMG 1,x,y,1"}, [("a", "1", "", "x", "y")]),
    "a worse name": (
        {"a.csv": "image,text,description 1,description 2,id\na.png,OCR,x,y,1"},
        [("a", "1", "", "x", "y")],
    ),
    "a better name": ({"a.csv": "image,text 1,description,id\na.png,OCR,x,1"}, [("a", "1", "", "x")]),
    "saved by R": (
        {"a.csv": '"","image","caption1","caption2","id"\n"1","a.png","x",NA,"NA"\n"2","b.png","N/A","NASA cap","2"'},
        [("a", "NA", "", "x"), ("b", "2", "", "NASA cap")],
    ),
    "lists in cells": (
        {
            "a.tsv": "image\tcaption\tid\na.png\t['x, null' \"y's\"]\t1\n"
            "b.png\t['z' nan None None]\t2\nc.png\t['v', 'w']\t3"
        },
        [("a", "1", "", "x, null", "y's"), ("b", "2", "", "z"), ("c", "3", "", "v", "w")],
    ),
    "JSON in a cell": (
        {"a.tsv": 'image\tcaption\tid\na.png\t["x\\/y", "\\ud83d\\ude42"]\t1'},
        [("a", "1", "", "x/y", "🙂")],
    ),
    "a blank of pandas": (
        {"a.json": [{"image": "a.png", "caption_1": "x", "caption_2": float("nan"), "id": 1}]},
        [("a", "1", "", "x")],
    ),
    "COCO": ({"captions_train.json": COCO}, NO_IDS),
    "parts": (
        {f"annotation/part_{i}.json": {"image": f"{n}.png", "caption": c} for i, (n, _, _, c) in enumerate(NO_IDS)},
        NO_IDS,
    ),
    "validation": ({f"{s.replace('val', 'validation')}.csv": ONE_ROW.format(n, c, i) for n, i, s, c in SPLIT}, SPLIT),
    "prefixed splits": ({f"cuhk_{s}.csv": ONE_ROW.format(n, c, i) for n, i, s, c in SPLIT}, SPLIT),
    "a workbook's export": ({"a.csv": three_rows("image,caption"), "a.xlsx": "unread"}, NO_IDS),
    "inner quotes": (
        {"a.csv": 'image,caption,id\na.png,"a ""NY"" , cap" ,1\nb.png,6\' 2" , 2'},
        [("a", "1", "", 'a "NY" , cap'), ("b", "2", "", "6' 2\"")],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_is_read_as_it_was_meant(name):
    files, expected = CASES[name]
    lay_out(files)
    assert read() == expected


def test_a_file_as_people_save_it_trains_the_same_run(tbps, trained, models, data, records):
    rows = [[f" {p.replace('/', chr(92))} ", f"{c} ", f" {i}", s.upper()] for p, c, i, s in reversed(rows_of(records))]
    rows.insert(5, ["", "", "", ""])
    text = csv_text(rows, (" File_Path", "Caption ", "ID", "Split"), delimiter=";", lineterminator="\r\n")
    folder = with_sample_images(data, "données 人", {"notes.csv": f"\ufeffOur people; March\r\n\r\n{text}\r\n"})
    tbps("train", **flags_for("cmpm", models, folder, checkpoint_dir="run"))
    assert_same_run(trained("cmpm"), Path("run"))


NAMES = st.text("abcXYZ019é人 _", min_size=1, max_size=6).map(str.strip).filter(bool)
TEXTS = st.text("ab Cé人🙂,;\t'\"\n.{}", min_size=1, max_size=20).map(lambda text: f"x{text}x")


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.dictionaries(NAMES, st.tuples(NAMES | st.integers(), st.lists(TEXTS, min_size=1, max_size=3)), min_size=1),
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
        text += csv_text([[], [""] * 4] * ("blank" in habits) + rows, columns, delimiter=form, quoting=quoting)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "a" if "unnamed" in habits else f"a.{form if 'json' in form else 'csv'}")
        file.write_text(text, "utf-8-sig" if "bom" in habits else "utf-8", newline="\r\n" if "crlf" in habits else "\n")
        found = load_annotations(folder, str(file)).records
    assert {record.path: (record.identity, record.split, sorted(record.captions)) for record in found} == expected


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, cells in sheets.items():
        sheet = book.create_sheet(title)
        for row in cells:
            sheet.append(row)
    lay_out({})
    book.save("set/people.xlsx")


def test_a_failed_formula_is_refused_only_in_a_column_that_is_read():
    workbook(People=[["image", "caption", "id", "age"], ["a.png", "red", 1, "#REF!"], ["b.png", "pink", "#N/A", 3]])
    with pytest.raises(UserError, match="3 has the failed formula #N/A"):
        read()


def test_a_column_without_a_header_is_named_in_the_log_and_can_be_chosen():
    lay_out({"a.csv": "image,captions,,id,\na.png,x,y,1,"})
    assert load_annotations("set").describe().endswith("ignored 'untitled 3'")
    assert read(caption="captions+untitled 3") == [("a", "1", "", "x", "y")]


def test_a_repeated_header_is_skipped_also_when_its_columns_have_to_be_named():
    lay_out({"a.csv": ",Bild,Oben,Wer\n0,a.png,x,1\n,Bild,Oben,Wer\n0,b.png,y,2"})
    assert read(image="Bild", caption="Oben", id="Wer") == [("a", "1", "", "x"), ("b", "2", "", "y")]


def test_a_named_column_that_occurs_twice_is_refused():
    lay_out({"a.csv": "image,Oben,Oben\na.png,x,y"})
    with pytest.raises(UserError, match="two columns named oben"):
        read(caption="Oben")


def test_a_workbook():
    header = ["File name", "Description", "Person ID", "Seen on"]
    cells = [
        ["Our people"],
        [],
        header,
        ["a.png", "red", 1],
        [],
        ["b.png", "pink ", 1.0, "May"],
        ["c.png", "blue", "2"],
    ]
    workbook(Notes=[["Ask Kim"]], People=cells)
    assert read() == TWO_PEOPLE and "ignored the sheets 'Notes'" in load_annotations("set").describe()
    workbook(**{split.title(): [header, [f"{name}.png", caption, n]] for name, n, split, caption in SPLIT})
    assert read() == SPLIT
    workbook(People=cells, Copy=cells)
    with pytest.raises(UserError, match="'People', 'Copy'"):
        read()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"test.json": {"image": "c.png", "caption": "m"}, "all.csv": three_rows("image,caption")},
            r"test\.json, all\.csv",
        ),
        ({"a.tsv": 'image\tcaption\tid\na.png\t"red\t1\nb.png\t6 ft 2"\t2\n'}, "line 2 opens a quote"),
        ({"a.tsv": 'caption\timage\n"red\ta.png\n6 ft 2"\tb.png\n'}, "line 2 opens a quote"),
        ({"a.csv": three_rows("image,caption,id,Person", "123", "112")}, "'id' or 'Person'.*--columns"),
        ({"a.csv": "Foto,Beschreibung\na.png,rot"}, "no path column, only Foto, Beschreibung"),
        ({"a.csv": "a.png,red\nb.png,blue"}, "no header row"),
        ({"a.json": "[" * 100_000}, "nested too deeply"),
        ({"a.xlsx": "not a workbook"}, "Cannot read the workbook"),
    ],
)
def test_what_is_ambiguous_is_refused(files, message):
    lay_out(files)
    with pytest.raises(UserError, match=message):
        read()


def test_columns_names_the_headers_and_the_log_says_what_was_taken(tbps, refused):
    lay_out({"a.csv": three_rows("Foto,Text A,Wer,Text B,id", "112", "xyz", "789")})
    assert read(image="foto", caption="Text A + Text B", id="Wer")[2] == ("c", "2", "", "blue", "z")
    said = tbps("check", image_dir="set", recipe="demo", columns="image=Foto, caption=Text A, id=Wer").out
    assert "image from 'Foto', caption from 'Text A', id from 'Wer'; ignored 'Text B', 'id'" in said
    assert "no column 'bild'" in refused("train", image_dir="set", columns="image=Bild")
    assert "only image, caption" in refused("train", image_dir="set", columns="colour=Foto")


def test_text_that_is_not_utf8_is_named(refused, data):
    Path("a.csv").write_bytes("image,caption\na.png,café\n".encode("cp1252"))
    assert "Save it again as UTF-8" in refused("train", image_dir=data, anno_dir="a.csv")

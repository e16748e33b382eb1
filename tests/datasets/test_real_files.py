"""Annotation files and pictures as people really have them."""

import io
import json
import struct
import unicodedata
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import Image, ImageCms

from tbps.datasets.annotations import load_annotations
from tbps.datasets.images import load_image
from tbps.utils.errors import UserError


def lay_out(files, images=("a.png", "b.png", "c.png")):
    for name, content in files.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    for number, name in enumerate(images):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 16), (number, 0, 0)).save(Path("set", name))


def read(anno_dir="", **columns):
    found = load_annotations("set", anno_dir, columns=columns)
    assert all((found.image_root / record.path).is_file() for record in found.records)
    return sorted((Path(r.path).stem, r.identity, r.split, *r.captions) for r in found.records)


def rows(header, *more):
    lines = zip(("a.png,red", "b.png,pink", "c.png,blue"), *more, strict=True)
    return "\n".join([header, *(",".join(line) for line in lines)])


TWO_PEOPLE = [("a", "1", "", "red"), ("b", "1", "", "pink"), ("c", "2", "", "blue")]
NO_IDS = [("a", "a.png", "", "red"), ("b", "b.png", "", "pink"), ("c", "c.png", "", "blue")]
SPLIT = [("a", "1", "train", "red"), ("b", "2", "val", "pink"), ("c", "3", "test", "blue")]
ONE_ROW = "image,caption,id\n{}.png,{},{}"
COCO = {
    "info": {"description": "ours"},
    "images": [{"id": n, "file_name": f"{name}.png"} for n, name in enumerate("abc")],
    "annotations": [{"id": 9, "image_id": n, "caption": text} for n, text in enumerate(("red", "pink", "blue"))],
}
CASES = {
    "person id": ({"a.csv": rows("Image,Caption,Person ID", "112")}, TWO_PEOPLE),
    "typed": ({"a.csv": rows("File Name,Description,PersonID", "112")}, TWO_PEOPLE),
    "APTM": (
        {"a.json": [{"image": f"{n}.png", "caption": [c], "image_id": i} for n, i, _, c in TWO_PEOPLE]},
        TWO_PEOPLE,
    ),
    "image ids": ({"a.csv": rows("image,caption,image_id", "789")}, NO_IDS),
    "own names win": ({"a.csv": rows("image,caption,id,person,title", "112", "xyz", "uvw")}, TWO_PEOPLE),
    "OpenCLIP": ({"a.csv": rows("filepath,title").replace(",", "\t")}, NO_IDS),
    "imagefolder": ({"metadata.csv": rows("file_name,text")}, NO_IDS),
    "title like a header": ({"a.csv": "Photo,Description\n" + rows("image,caption")}, NO_IDS),
    "subset": ({"a.csv": rows("image,caption,id,subset", "123", ("Training", "validation", "test"))}, SPLIT),
    "a subset that is no split": ({"a.csv": rows("image,caption,subset", ("in", "out", "in"))}, NO_IDS),
    "caption 2": (
        {"a.csv": "image,caption,caption 2,id\na.png,x,y,1\nb.png,z,,2"},
        [("a", "1", "", "x", "y"), ("b", "2", "", "z")],
    ),
    "only numbered": ({"a.csv": "image,Caption1,Caption2,id\na.png,x,y,1"}, [("a", "1", "", "x", "y")]),
    "COCO": ({"captions_train.json": COCO}, NO_IDS),
    "parts": (
        {f"annotation/part_{i}.json": {"image": f"{n}.png", "caption": c} for i, (n, _, _, c) in enumerate(NO_IDS)},
        NO_IDS,
    ),
    "validation": ({f"{s.replace('val', 'validation')}.csv": ONE_ROW.format(n, c, i) for n, i, s, c in SPLIT}, SPLIT),
    "prefixed splits": ({f"cuhk_{s}.csv": ONE_ROW.format(n, c, i) for n, i, s, c in SPLIT}, SPLIT),
    "a workbook's export": ({"a.csv": rows("image,caption"), "a.xlsx": "unread"}, NO_IDS),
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


def test_a_folder_for_each_split():
    folders = {"train": "train", "val": "validation", "test": "test"}
    files = {f"{folders[s]}/metadata.jsonl": {"file_name": f"{n}.png", "text": c, "id": i} for n, i, s, c in SPLIT}
    lay_out(files, [f"{folders[split]}/{name}.png" for name, _, split, _ in SPLIT])
    assert read() == SPLIT


def test_cocos_own_folders():
    def part(number):
        return {key: COCO[key][number : number + 1] for key in ("images", "annotations")}

    files = {"annotations/captions_train2017.json": part(0), "annotations/captions_val2017.json": part(1)}
    lay_out(files | {"annotations/instances_val2017.json": {}}, ["train2017/a.png", "val2017/b.png"])
    assert [record[2:] for record in read()] == [("train", "red"), ("val", "pink")]


def test_a_pattern_joins_files_of_any_names():
    lay_out({f"{name}.csv": ONE_ROW.format(name, caption, identity) for name, identity, _, caption in TWO_PEOPLE})
    assert read("set/*.csv") == TWO_PEOPLE


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, cells in sheets.items():
        sheet = book.create_sheet(title)
        for row in cells:
            sheet.append(row)
    lay_out({})
    book.save("set/people.xlsx")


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
        ({"test.json": {"image": "c.png", "caption": "m"}, "all.csv": rows("image,caption")}, r"test\.json, all\.csv"),
        ({"a.tsv": 'image\tcaption\tid\na.png\t"red\t1\nb.png\t6 ft 2"\t2\n'}, "line 2 opens a quote"),
        ({"a.tsv": 'caption\timage\n"red\ta.png\n6 ft 2"\tb.png\n'}, "line 2 opens a quote"),
        ({"a.csv": rows("image,caption,id,Person", "123", "112")}, "'id' or 'Person'.*--columns"),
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
    lay_out({"a.csv": rows("Foto,Text A,Wer,Text B,id", "112", "xyz", "789")})
    assert read(image="foto", caption="Text A + Text B", id="Wer")[2] == ("c", "2", "", "blue", "z")
    said = tbps("check", image_dir="set", recipe="demo", columns="image=Foto, caption=Text A, id=Wer").out
    assert "image from 'Foto', caption from 'Text A', id from 'Wer'; ignored 'Text B', 'id'" in said
    assert "no column 'bild'" in refused("train", image_dir="set", columns="image=Bild")
    assert "only image, caption" in refused("train", image_dir="set", columns="colour=Foto")


def test_a_name_is_found_however_its_accent_is_spelled(refused):
    lay_out({"a.csv": ONE_ROW.format("caf\xe9", "red", 1)}, [unicodedata.normalize("NFD", "caf\xe9.png"), "b.png"])
    assert len(read()) == 1
    lay_out({"a.csv": "image,caption,split\nB.PNG,red,test"})
    assert "is there as b.png" in refused("test", image_dir="set", backbone="any")


def findings(tbps, status):
    found = json.loads(tbps("check", image_dir="set", recipe="demo", json=True, status=status).out)
    return [[finding["kind"] for finding in found[part]] for part in ("faults", "warnings")]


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


def test_a_public_set_may_have_one_blank_caption_and_one_repeated_path():
    records = [{"file_path": f"{n}.png", "captions": [c], "id": int(i), "split": s} for n, i, s, c in SPLIT]
    odd = [records[0] | {"id": 9}, records[0] | {"file_path": "d.png", "captions": [""]}]
    lay_out({"ICFG-PEDES.json": records + odd})
    assert read() == SPLIT and len(load_annotations("set").warnings) == 2
    lay_out({"ICFG-PEDES.json": records + odd + odd[1:]})
    with pytest.raises(UserError, match="no caption"):
        read()


def test_a_tag_that_a_camera_got_wrong_does_not_stop_an_image_from_turning():
    # The orientation, and a resolution that is text where it should be a number.
    entries = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72\0\0")
    Image.new("RGB", (16, 8)).save("a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))
    assert load_image(Path("a.jpg")).size == (8, 16)


def test_a_colour_profile_is_applied_unless_it_is_srgb_or_damaged():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")  # red is its green
    for profile, expected in ((srgb, (20, 170, 40)), (swapped, (170, 20, 40)), (b"junk", (20, 170, 40))):
        Image.new("RGB", (2, 2), (20, 170, 40)).save("a.png", icc_profile=profile)
        assert load_image(Path("a.png")).getpixel((0, 0)) == pytest.approx(expected, abs=int(profile is swapped))


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_a_float_tiff_has_its_greys(white):
    Image.fromarray(np.array([[0, 0.2, 1]], np.float32) * white).save("a.tif")
    assert np.asarray(load_image(Path("a.tif")))[0, :, 0].tolist() == [0, 51, 255]


def test_index_names_what_it_cannot_read_and_counts_what_it_passes_over(tbps, trained):
    lay_out(
        {"._a.jpg": "", "phone.HEIC": "", "notes.txt": ""}, ["a.png", ".Trashes/1/gone.png", "@eaDir/a.png/thumb.png"]
    )
    Image.effect_noise((64, 64), 50).convert("RGB").save(whole := io.BytesIO(), "AVIF")
    header = whole.getvalue().index(b"mdat") + 4
    Path("set/damaged.avif").write_bytes(whole.getvalue()[:header].ljust(len(whole.getvalue()), b"\xff"))
    done = tbps("index", "set", model_path=trained("cmpm"), out="index")
    assert "damaged.avif" in done.err and "1 unreadable" in done.out
    for count in ("2 hidden or system folders", "1 hidden files", "1 .heic pictures", "1 files that are not pictures"):
        assert count in done.err
    names = {Path(match["path"]).name for match in json.loads(tbps("search", "index", "red", json=True).out)}
    assert names == {"a.png"}

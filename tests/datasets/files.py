"""Small data sets that the tests of this folder write and read."""

import csv
import io
import json
import shutil
from pathlib import Path

from PIL import Image

from tbps.datasets.annotations import load_annotations

TWO_PEOPLE = [("a", "1", "", "red"), ("b", "1", "", "pink"), ("c", "2", "", "blue")]
NO_IDS = [("a", "a.png", "", "red"), ("b", "b.png", "", "pink"), ("c", "c.png", "", "blue")]
SPLIT = [("a", "1", "train", "red"), ("b", "2", "val", "pink"), ("c", "3", "test", "blue")]
ONE_ROW = "image,caption,id\n{}.png,{},{}"
COCO = {
    "info": {"description": "ours"},
    "images": [{"id": n, "file_name": f"{name}.png"} for n, name in enumerate("abc")],
    "annotations": [{"id": 9, "image_id": n, "caption": text} for n, text in enumerate(("red", "pink", "blue"))],
}


def with_sample_images(data, folder, files, images="imgs"):
    shutil.copytree(data / "imgs", Path(folder, images))
    for name, content in files.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return Path(folder)


def rows_of(records):
    return [[r["file_path"], caption, r["id"], r["split"]] for r in records for caption in r["captions"]]


def csv_text(rows, header=("image", "caption", "id", "split"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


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


def three_rows(header, *more):
    lines = zip(("a.png,red", "b.png,pink", "c.png,blue"), *more, strict=True)
    return "\n".join([header, *(",".join(line) for line in lines)])

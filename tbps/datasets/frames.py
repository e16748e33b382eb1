"""Annotations of whole frames. Each row is one person's box in one frame, and may describe that person."""

import math
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tbps.datasets.columns import CAPTION_COLUMNS, PATH_COLUMNS, SPLIT_NAMES, Row, cell_text
from tbps.datasets.layout import find_image_root, find_layout
from tbps.datasets.records import Record
from tbps.datasets.row_parsing import caption_texts, identity_text
from tbps.datasets.tables import read_rows
from tbps.utils import limits
from tbps.utils.errors import UserError

CORNERS = (("left", "top", "right", "bottom"), ("x1", "y1", "x2", "y2"), ("xmin", "ymin", "xmax", "ymax"))
CORNER_AND_SIZE = (("left", "top", "width", "height"), ("x", "y", "width", "height"), ("x", "y", "w", "h"))
BOX_COLUMNS = tuple(dict.fromkeys(("box", "bbox", *(name for names in CORNERS + CORNER_AND_SIZE for name in names))))
FIX = "Give the columns left, top, right and bottom, or x, y, width and height, or one `box` of the former four."

TrueBox = tuple[float, float, float, float]  # left, top, right and bottom


@dataclass
class Frames:
    """One split. Every frame is in the gallery, also those in which nobody is described."""

    name: str
    image_root: Path
    notes: list[str]
    paths: list[str] = field(default_factory=list)
    boxes: dict[str, dict[str, TrueBox]] = field(default_factory=dict)  # by identity, and then by frame
    queries: list[tuple[str, str]] = field(default_factory=list)  # identity and caption


def read_frames(image_dir: str, anno_dir: str, split: str, columns: Mapping[str, str] | None = None) -> Frames:
    """The frames of one split, or all of them if the file has no splits."""
    layout, notes = find_layout(image_dir, anno_dir), list[str]()
    rows = []
    for file, file_split in layout.files.items():
        for place, row in read_rows(file, columns=columns, notes=notes, also=BOX_COLUMNS):
            try:
                rows.append((f"{file}, {place}", *_parse(row, file_split)))
            except UserError as error:
                raise UserError(f"{file}, {place} {error}") from None
    if any(record.split for _, record, _ in rows):
        if place := next((place for place, record, _ in rows if not record.split), ""):
            raise UserError(f"{place} has no split, though other rows have one. Fill it in.")
        rows = [row for row in rows if row[1].split == split]

    records = [record for _, record, _ in rows]
    frames = Frames(layout.folder.resolve().name, find_image_root(image_dir, layout, records), notes)
    for place, record, box in rows:
        if box and record.identity and frames.boxes.setdefault(record.identity, {}).setdefault(record.path, box) != box:
            raise UserError(f"{place} gives person {record.identity} a second box in {record.path}. Keep one.")
    frames.paths = sorted({record.path for record in records})
    frames.queries = sorted({(record.identity, caption) for record in records for caption in record.captions})
    if not frames.queries:
        raise UserError(f"The {split} split of {', '.join(map(str, layout.files))} has no captions. Add some.")
    return frames


def _parse(row: Row, file_split: str) -> tuple[Record, TrueBox | None]:
    path = next(filter(None, (cell_text(row.get(name)) for name in PATH_COLUMNS)), "")
    if not path or "\0" in path:
        raise UserError("has no image path. Fill it in.")
    captions = list(filter(None, caption_texts(next(filter(None, map(row.get, CAPTION_COLUMNS)), None))))
    if any(len(caption) > limits.CAPTION_CHARACTERS for caption in captions):
        raise UserError(f"has a caption past the limit of {limits.CAPTION_CHARACTERS:,} characters. Shorten it.")
    identity, box, split = identity_text(row.get("id")), _box(row), (cell_text(row.get("split")) or file_split).lower()
    if captions and not (box and identity):
        raise UserError("has a caption but no id. Fill it in." if box else f"has a caption but no box. {FIX}")
    if split and split not in SPLIT_NAMES:
        raise UserError(f"has the unknown split {split!r}. Use train, val or test.")
    return Record(posixpath.normpath(path.replace("\\", "/")), identity, SPLIT_NAMES.get(split, ""), captions), box


def _box(row: Row) -> TrueBox | None:
    names = next((names for names in CORNERS + CORNER_AND_SIZE if all(name in row for name in names)), ())
    if not names and "box" not in row and "bbox" in row:
        raise UserError(f"has a bbox, which could end in a corner or in a size. {FIX}")
    # A cell of its own may have a decimal comma, but 1,210 could be either. In one `box`, commas separate the numbers.
    cells = [re.sub(r",(?!\d{3}$)", ".", cell_text(row[name])) for name in names]
    cells = cells or re.split(r"[\s,;]+", cell_text(row.get("box")).strip("[]() "))
    if not any(cells):
        return None
    try:
        left, top, right, bottom = map(float, cells)
    except ValueError:
        raise UserError(f"has a box that is not four numbers. {FIX}") from None
    if names in CORNER_AND_SIZE:
        right, bottom = left + right, top + bottom
    if not (-math.inf < left < right < math.inf and -math.inf < top < bottom < math.inf):
        raise UserError(f"has an empty box. {FIX}")
    return left, top, right, bottom

"""Reads a data set of whole frames. Each row is one person's box in one frame, and may describe that person."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from tbps.datasets import raise_first
from tbps.datasets.columns import named_roles
from tbps.datasets.formats import AnnotationFile
from tbps.datasets.layout import find_image_root, find_layout
from tbps.datasets.records import Record
from tbps.datasets.rows import check_rows
from tbps.utils import UserError

CORNERS = (("left", "top", "right", "bottom"), ("x1", "y1", "x2", "y2"), ("xmin", "ymin", "xmax", "ymax"))
# Beside w and h, a width and a height are the frame's.
CORNER_AND_SIZE = (("x", "y", "w", "h"), ("left", "top", "width", "height"), ("x", "y", "width", "height"))
BOX_COLUMNS = tuple(dict.fromkeys(("box", "bbox", *(name for names in CORNERS + CORNER_AND_SIZE for name in names))))
BOX_FIX = "Give the columns left, top, right and bottom, or x, y, width and height, or one `box` of the former four."

TrueBox = tuple[float, float, float, float]  # left, top, right and bottom


@dataclass
class Frames:
    """One split of whole frames. Every frame is in the gallery, also those in which nobody is described."""

    name: str
    image_root: Path
    notes: list[str]
    paths: list[str]
    boxes: dict[str, dict[str, TrueBox]]  # by identity, and then by frame
    queries: list[tuple[str, str]]  # identity and caption


def read_frames(image_dir: str, anno_dir: str, split: str, columns: Mapping[str, str] | None = None) -> Frames:
    """Reads the frames of one split, or all of them if the file has no splits."""
    layout = find_layout(image_dir, anno_dir)
    notes: list[str] = []
    rows: list[tuple[str, Record, TrueBox | None]] = []
    for path, file_split in layout.files.items():
        file = AnnotationFile(path, named_roles(columns or {}), BOX_COLUMNS, notes=notes)
        rows += _frame_rows(file, file_split, layout.image_prefix(path))
    if any(record.split for _, record, _ in rows):
        if place := next((place for place, record, _ in rows if not record.split), ""):
            raise UserError(f"{place} has no split, though other rows have one. Fill it in.")
        rows = [row for row in rows if row[1].split == split]

    boxes: dict[str, dict[str, TrueBox]] = {}
    for place, record, box in rows:
        if box and record.identity and boxes.setdefault(record.identity, {}).setdefault(record.path, box) != box:
            raise UserError(f"{place} gives person {record.identity} a second box in {record.path}. Keep one.")
    paths = sorted({record.path for _, record, _ in rows})
    queries = sorted({(record.identity, caption) for _, record, _ in rows for caption in record.captions})
    if not queries:
        raise UserError(f"The {split} split of {', '.join(map(str, layout.files))} has no captions. Add some.")
    return Frames(layout.folder.resolve().name, find_image_root(image_dir, layout, paths), notes, paths, boxes, queries)


def _frame_rows(file: AnnotationFile, file_split: str, folder: str) -> Iterator[tuple[str, Record, TrueBox | None]]:
    """Yields each row's place in the file, its record and its box. The first fault is raised."""
    for raw in file.parts():
        records, _, faults = check_rows(raw, file_split, folder, needs_captions=False)
        raise_first([fault for fault in faults if fault.kind != "empty_caption"][:1])
        box_columns = {key: raw.texts(key) for key in BOX_COLUMNS if key in raw.columns}
        for row, record in enumerate(records):
            place = raw.place(row)
            box = _box(place, {key: cells[row] for key, cells in box_columns.items()})
            if record.captions and not box:
                raise UserError(f"{place} has a caption but no box. {BOX_FIX}")
            if record.captions and not record.identity:
                raise UserError(f"{place} has a caption but no id. Fill it in.")
            yield place, record, box


def _box(place: str, row: dict[str, str]) -> TrueBox | None:
    names = next((names for names in CORNERS + CORNER_AND_SIZE if all(name in row for name in names)), ())
    if not names and "box" not in row and "bbox" in row:
        raise UserError(f"{place} has a bbox, which could end in a corner or in a size. {BOX_FIX}")
    # A cell of its own may have a decimal comma, but 1,210 could be either. In one `box`, commas separate the numbers.
    cells = [re.sub(r",(?!\d{3}$)", ".", row[name]) for name in names]
    cells = cells or re.split(r"[\s,;]+", row.get("box", "").strip("[]() "))
    if not any(cells):
        return None
    try:
        left, top, right, bottom = map(float, cells)
    except ValueError:
        raise UserError(f"{place} has a box that is not four numbers. {BOX_FIX}") from None
    if names in CORNER_AND_SIZE:
        right += left
        bottom += top
    if not (-math.inf < left < right < math.inf and -math.inf < top < bottom < math.inf):
        raise UserError(f"{place} has an empty box. {BOX_FIX}")
    return left, top, right, bottom

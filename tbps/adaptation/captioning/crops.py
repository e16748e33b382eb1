"""Finds the crops to describe, and what `tbps crop` knew about them."""

import os
import posixpath
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tbps.datasets.columns import Row, cell_text
from tbps.datasets.layout import CROP_TABLE
from tbps.datasets.row_parsing import identity_text
from tbps.datasets.tables import read_rows
from tbps.footage.cropping import CROP_NAME, HEADER
from tbps.footage.files import describe_kinds, find_files, nothing_found
from tbps.utils.errors import UserError

ORIGIN_COLUMNS = HEADER[3:]  # the file, frame, time and box that a crop came from


@dataclass
class Crops:
    """The images below a folder."""

    root: Path
    names: list[str]  # in order, each starting from `root`
    columns: dict[str, Row] = field(
        default_factory=dict
    )  # for each name in the table of `tbps crop`, its id and origin
    messages: list[str] = field(default_factory=list)


def find_crops(folder: Path) -> Crops:
    """In a folder that `tbps crop` wrote, these are the images in its `imgs/`, with the identities in its table."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the crops.")
    top = folder.resolve().parent if folder.resolve().name == "imgs" else folder
    was_cropped = (top / CROP_TABLE).is_file() and (top / "imgs").is_dir()
    root, passed_over, messages = top / "imgs" if was_cropped else folder, Counter[str](), list[str]()
    names = sorted(os.fsdecode(file.name) for file in find_files(root, root, False, passed_over, messages))
    if unwritable := [name for name in names if not _can_stand_in_a_table(name)]:
        messages.append(
            f"Passed over {len(unwritable):,} image(s) whose name a table cannot hold, such as {unwritable[0]!a}."
        )
        names = [name for name in names if _can_stand_in_a_table(name)]
    if not names:
        raise nothing_found(folder, False, passed_over)
    crops = Crops(root, names, messages=[*messages, *filter(None, [describe_kinds(passed_over)])])
    if was_cropped:
        listed = set()
        for _, row in read_rows(top / CROP_TABLE, also=ORIGIN_COLUMNS):
            listed.add(name := posixpath.normpath(cell_text(row.get("image")).replace("\\", "/")))
            if identity := identity_text(row.get("id")):
                origin = {key: cell_text(row[key]) for key in ORIGIN_COLUMNS if key in row}
                crops.columns[name] = {"id": identity, **origin}
        # An image with a name of the user's own was added by hand, and so never had a row.
        crops.names = [name for name in names if name in listed or not CROP_NAME.fullmatch(name)]
        if deleted := len(names) - len(crops.names):
            crops.messages.append(f"Left out {deleted:,} crop(s) whose rows were deleted from {CROP_TABLE}.")
        if not crops.names:
            raise UserError(f"Every row of {top / CROP_TABLE} has been deleted, so there is nothing to describe.")
    return crops


def _can_stand_in_a_table(name: str) -> bool:
    return name.isprintable() and name == name.strip() and "\\" not in name

"""Decides which column of a file holds the image, the caption, the identity and the split. These are the roles."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tbps.datasets import SPLITS
from tbps.utils import UserError

Row = dict[str, Any]  # a row as a file has it, by its columns' keys
Cells: TypeAlias = Sequence[object] | pa.Array  # a column as a file has it
Roles = dict[str, list[str]]  # the keys of the columns that fill each role

SOURCE_COLUMN = "caption_source"  # who wrote the captions; a value that starts with "model" marks them
PARAPHRASE_COLUMN = "captions_bt"
NOTE_COLUMNS = {PARAPHRASE_COLUMN: "back-translation", SOURCE_COLUMN: "the captions' source"}
NEEDED = "a path column (such as image or file_path) and a caption column (such as caption or description)"

# A role's own names are always taken. Its other names are taken only in their absence, the earlier groups first.
OWN_NAMES = {
    "image": ("file_path", "img_path", "image"),
    "caption": ("captions", "caption"),
    "id": ("id",),
    "split": ("split",),
}
OTHER_NAMES = {
    "image": ("filepath|imagepath|imgpath|path", "file(name)?|(image|img|photo|picture)(file|filename|name)?"),
    "caption": ("descriptions?", "texts?|sentences?", "title"),
    "id": ("(person|identity|pedestrian|subject|individual)(id|no|number)?|pid", "trackid", "imageid"),
    "split": ("subset|set|partition|phase|splitname|datasplit",),
}
CAPTION_WORDS = ("caption", "description", "text", "sentence", "title")  # the better names first, numbered or not
NUMBERED_CAPTION = re.compile(r"(caption|description|text|sentence)\d+")
SPLIT_NAMES = {split: split for split in SPLITS} | {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
}


@dataclass
class RawRows:
    """Some rows of a file, unchecked. Their columns go by the keys that `column_key` gives."""

    path: Path
    label: str  # what a row of this file is called, such as "line"
    numbers: np.ndarray  # of the rows, within the file
    headers: dict[str, str]  # each key's header, as it was typed
    columns: Mapping[str, Cells]
    roles: Roles = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, row: int) -> str:
        """Names a row for a message, as in "a.csv, line 3"."""
        return f"{self.path}, {self.label} {self.numbers[row]}"

    def cells(self, key: str) -> Cells:
        """Gives one column. It is blank if these rows lack it."""
        return self.columns[key] if key in self.columns else pa.nulls(len(self))

    def texts(self, key: str) -> list[str]:
        """Gives one column as text."""
        return [cell_text(cell) for cell in as_list(self.cells(key))]


def as_list(cells: Cells) -> Sequence[object]:
    """Gives the cells as Python's objects."""
    return cells.to_pylist() if isinstance(cells, pa.Array) else cells


def cell_text(value: object) -> str:
    """Gives a cell's text without the spaces around it. A blank cell gives ""."""
    return "" if value is None or value != value else str(value).strip()  # NaN is pandas's blank


def identity_text(value: object) -> str:
    """Gives a cell's identity. Spreadsheets and pandas may have saved 7 as 7.0."""
    text = cell_text(value)
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


@lru_cache(maxsize=1024)
def column_key(header: str) -> str:
    """Turns a header such as `File Path` into the key `file_path`."""
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def _letters(key: str) -> str:
    return re.sub(r"[\W_]+", "", key)


def _by_other_names(role: str, keys: list[str]) -> list[list[str]]:
    """Gives the keys that are in each group of the role's other names."""
    return [[key for key in keys if re.fullmatch(pattern, _letters(key))] for pattern in OTHER_NAMES[role]]


@lru_cache(maxsize=1024)
def role_of(key: str) -> str:
    """Gives the role that a column of this name may have, or ""."""
    if NUMBERED_CAPTION.fullmatch(_letters(key)):
        return "caption"
    return next((role for role, names in OWN_NAMES.items() if key in names or any(_by_other_names(role, [key]))), "")


def named_roles(named: Mapping[str, str]) -> Roles:
    """Turns the headers that `--columns` names into keys. Several caption columns are joined by a plus."""
    return {role: [column_key(header) for header in text.split("+") if header.strip()] for role, text in named.items()}


def choose_columns(raw: RawRows, named: Roles) -> Roles:
    """Finds the columns that fill each role. Those that `--columns` has `named` override the guess."""
    headers = ", ".join(raw.headers.values())
    taken = [key for keys in named.values() for key in keys]
    if absent := [key for key in taken if key not in raw.headers]:
        raise UserError(f"{raw.path} has no column {absent[0]!r}, only {headers}. Correct --columns.")
    free = [key for key in raw.headers if key not in taken]
    roles = dict(named)
    for role, names in OWN_NAMES.items():
        if role not in named:
            roles[role] = [key for key in names if key in free] or _guess(raw, role, free, roles)
    if "caption" not in named:  # "caption 2" goes with "caption" or "caption 1"
        keys = roles["caption"] + [key for key in free if NUMBERED_CAPTION.fullmatch(_letters(key))]
        groups = ([key for key in keys if _letters(key).startswith(word)] for word in CAPTION_WORDS)
        roles["caption"] = next(filter(None, groups), [])
    for role, word in (("image", "path"), ("caption", "caption")):
        if not roles[role]:
            raise UserError(
                f"{raw.path} has no {word} column, only {headers}. It needs {NEEDED}. "
                f"Rename one, or name it with --columns {role}=HEADER."
            )
    if roles["id"] == ["id"] and "id" not in named and (others := _by_other_names("id", free)[0]):
        # This `id` may only number the rows, beside a column such as `person`.
        image = roles["image"][0]
        if not _joins_images(raw, "id", image) and _joins_images(raw, others[0], image):
            raise _ambiguous(raw, "id", ["id", others[0]])
    return roles


def _guess(raw: RawRows, role: str, free: list[str], roles: Roles) -> list[str]:
    """Looks for a column that has one of the role's other names."""
    for keys in _by_other_names(role, free):
        if role == "split":  # a `subset` of indoor and outdoor pictures is no split
            keys = [key for key in keys if not SPLIT_NAMES.keys().isdisjoint(map(str.lower, raw.texts(key)))]
        if role == "id" and roles["image"]:  # APTM's `image_id` is a person, but most files' is an image
            keys = [key for key in keys if _letters(key) != "imageid" or _joins_images(raw, key, roles["image"][0])]
        if any(raw.texts(key) != raw.texts(keys[0]) for key in keys[1:]):
            raise _ambiguous(raw, role, keys)
        if keys:
            return keys[:1]
    return []


def _joins_images(raw: RawRows, id_key: str, image_key: str) -> bool:
    """Says whether any id of this column stands beside two different images."""
    pairs = {pair for pair in zip(raw.texts(id_key), raw.texts(image_key), strict=True) if pair[0]}
    return len(pairs) > len({identity for identity, _ in pairs})


def _ambiguous(raw: RawRows, role: str, keys: list[str]) -> UserError:
    headers = [raw.headers[key] for key in keys]
    return UserError(
        f"In {raw.path}, the {role} could be in the column {' or '.join(map(repr, headers))}. "
        f'Choose one, as in --columns "{role}={headers[-1]}".'
    )


def describe_columns(raw: RawRows, further_keys: Iterable[str]) -> str:
    """Says for the log which column was taken for what, and which were ignored."""
    taken = {role: raw.roles[role] for role in OWN_NAMES}
    taken["further fields"] = [key for key in further_keys if key in raw.headers]
    taken |= {title: [key] for key, title in NOTE_COLUMNS.items() if key in raw.headers}
    text = ", ".join(
        f"{role} from {' + '.join(repr(raw.headers[key]) for key in keys)}" for role, keys in taken.items() if keys
    )
    if ignored := [header for key, header in raw.headers.items() if not any(key in keys for keys in taken.values())]:
        text += f"; ignored {', '.join(map(repr, ignored[:30]))}"
    return text if raw.roles["id"] else f"{text}. With no id column, each image counts as a different person"

"""Decides which column of a table holds the image, the caption, the identity and the split."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from tbps.utils.errors import UserError

Row = dict[str, Any]
Column: TypeAlias = Sequence[object] | pa.Array
Chosen = dict[str, list[str]]  # the keys that fill each role
Report = Callable[[str], None]  # takes the message about a faulty row; reading then goes on

PATH_COLUMNS = ("file_path", "img_path", "image")
CAPTION_COLUMNS = ("captions", "caption")
SOURCE_COLUMN = "caption_source"  # who wrote the captions; a value that starts with "model" marks them
NOTE_COLUMNS = {"captions_bt": "back-translation", SOURCE_COLUMN: "the captions' source"}
COLUMNS = frozenset((*PATH_COLUMNS, *CAPTION_COLUMNS, "id", "split", *NOTE_COLUMNS))
NEEDED = "a path column (such as image or file_path) and a caption column (such as caption or description)"

# A role's own names are always taken. Its other names are taken only in their absence, the earlier groups first.
OWN_NAMES = {"image": PATH_COLUMNS, "caption": CAPTION_COLUMNS, "id": ("id",), "split": ("split",)}
OTHER_NAMES = {
    "image": ("filepath|imagepath|imgpath|path", "file(name)?|(image|img|photo|picture)(file|filename|name)?"),
    "caption": ("descriptions?", "texts?|sentences?", "title"),
    "id": ("(person|identity|pedestrian|subject|individual)(id|no|number)?|pid", "trackid", "imageid"),
    "split": ("subset|set|partition|phase|splitname|datasplit",),
}
NUMBERED_CAPTION = re.compile(r"(caption|description|text|sentence)\d+")
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


@dataclass
class Table:
    """A part of a file. Its keys are as `column_key` gives them."""

    label: str  # what its rows are called, such as "line"
    numbers: Sequence[int]  # of its rows
    headers: dict[str, str]  # each key's header, as it was typed
    columns: Mapping[str, Column]

    def values(self, key: str) -> list[str]:
        """One column, as text."""
        column = self.columns.get(key, [None] * len(self.numbers))
        return list(map(cell_text, column.to_pylist() if isinstance(column, pa.Array) else column))

    def rows(self, places: Sequence[int]) -> Iterator[Row]:
        """The rows at these places."""
        cells = [
            column.take(pa.array(places, pa.int64())).to_pylist()
            if isinstance(column, pa.Array)
            else [column[place] for place in places]
            for column in self.columns.values()
        ]
        return (
            (dict(zip(self.columns, row, strict=True)) for row in zip(*cells, strict=True))
            if cells
            else ({} for _ in places)
        )


def header_keys(path: Path, header: Sequence[object]) -> list[str]:
    """The key of each of a header's cells."""
    keys = [column_key(cell_text(cell)) for cell in header]
    if twice := [key for key in keys if role_of(key) and keys.count(key) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}. Keep one, or number them, as in caption 2.")
    return keys


@lru_cache(maxsize=1024)
def column_key(header: str) -> str:
    """`File Path` as `file_path`."""
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def cell_text(value: object) -> str:
    """A cell without the spaces around it. A blank one is ""."""
    return "" if value is None or value != value else str(value).strip()  # NaN is pandas's blank


def _letters(key: str) -> str:
    return re.sub(r"[\W_]+", "", key)


def _others(role: str, keys: list[str]) -> list[list[str]]:
    """For each group of the role's other names, the keys that are in it."""
    return [[key for key in keys if re.fullmatch(pattern, _letters(key))] for pattern in OTHER_NAMES[role]]


@lru_cache(maxsize=1024)
def role_of(key: str) -> str:
    """The role that a column of this name may have, or ""."""
    if NUMBERED_CAPTION.fullmatch(_letters(key)):
        return "caption"
    return next((role for role, names in OWN_NAMES.items() if key in names or any(_others(role, [key]))), "")


def named_keys(named: Mapping[str, str]) -> Chosen:
    """What `--columns` names, as keys. Several caption columns are joined by a plus."""
    return {role: [column_key(header) for header in text.split("+") if header.strip()] for role, text in named.items()}


def choose_columns(path: Path, table: Table, named: Mapping[str, str]) -> Chosen:
    """The keys that fill each role. `named` comes from `--columns`, and overrides the guess."""
    chosen = named_keys(named)
    if absent := [key for keys in chosen.values() for key in keys if key not in table.headers]:
        raise UserError(
            f"{path} has no column {absent[0]!r}, only {', '.join(table.headers.values())}. Correct --columns."
        )
    free = [key for key in table.headers if not any(key in keys for keys in chosen.values())]
    for role, names in OWN_NAMES.items():
        if role not in chosen:
            chosen[role] = [key for key in names if key in free] or _guess(path, table, role, free, chosen)
    if "caption" not in named:
        numbered = [key for key in free if NUMBERED_CAPTION.fullmatch(_letters(key))]
        stem = _letters((chosen["caption"] or numbered or [""])[0]).rstrip("s0123456789")
        chosen["caption"] += [key for key in numbered if _letters(key).startswith(stem)]
    for role, word in (("image", "path"), ("caption", "caption")):
        if not chosen[role]:
            raise UserError(
                f"{path} has no {word} column, only {', '.join(table.headers.values())}. It needs {NEEDED}. "
                f"Rename one, or name it with --columns {role}=HEADER."
            )
    if chosen["id"] == ["id"] and "id" not in named and (others := _others("id", free)[0]):
        images = table.values(chosen["image"][0])
        if not _joins_images(images, table.values("id")) and _joins_images(images, table.values(others[0])):
            raise _ambiguous(path, table, "id", ["id", others[0]])
    return chosen


def _guess(path: Path, table: Table, role: str, free: list[str], chosen: Chosen) -> list[str]:
    for keys in _others(role, free):
        if role == "split":  # a `subset` of indoor and outdoor pictures is no split
            keys = [key for key in keys if not SPLIT_NAMES.keys().isdisjoint(map(str.lower, table.values(key)))]
        if role == "id" and chosen["image"]:  # APTM's `image_id` is a person, but most files' is an image
            images = table.values(chosen["image"][0])
            keys = [key for key in keys if _letters(key) != "imageid" or _joins_images(images, table.values(key))]
        if any(table.values(key) != table.values(keys[0]) for key in keys[1:]):
            raise _ambiguous(path, table, role, keys)
        if keys:
            return keys[:1]
    return []


def _joins_images(images: list[str], ids: list[str]) -> bool:
    """Whether any id stands beside two different images."""
    pairs = {pair for pair in zip(ids, images, strict=True) if pair[0]}
    return len(pairs) > len({identity for identity, _ in pairs})


def _ambiguous(path: Path, table: Table, role: str, keys: list[str]) -> UserError:
    headers = [table.headers[key] for key in keys]
    return UserError(
        f"In {path}, the {role} could be in the column {' or '.join(map(repr, headers))}. "
        f'Choose one, as in --columns "{role}={headers[-1]}".'
    )


def standard_row(row: Row, chosen: Chosen) -> Row:
    """The row under the names in `COLUMNS`."""
    found = {key: row[key] for key in NOTE_COLUMNS if key in row}
    for role, keys in chosen.items():
        if all(key in OWN_NAMES[role] for key in keys):
            found |= {key: row[key] for key in keys if key in row}
        elif role == "caption" and len(keys) > 1:
            cells = [row[key] for key in keys if row.get(key)]
            found["captions"] = [text for cell in cells for text in (cell if isinstance(cell, list) else [cell])]
        else:
            found[role] = row.get(keys[0])
    return found


def describe_columns(table: Table, chosen: Chosen, box: Sequence[str] = ()) -> str:
    """For the log: which column was taken for what, and which were ignored."""
    taken = {role: chosen[role] for role in OWN_NAMES if chosen[role]}
    if box:
        taken["box"] = list(box)
    taken |= {title: [key] for key, title in NOTE_COLUMNS.items() if key in table.headers}
    text = ", ".join(
        f"{role} from {' + '.join(repr(table.headers[key]) for key in keys)}" for role, keys in taken.items()
    )
    if ignored := [header for key, header in table.headers.items() if not any(key in keys for keys in taken.values())]:
        text += f"; ignored {', '.join(map(repr, ignored[:30]))}"
    return text if chosen["id"] else f"{text}. With no id column, each image counts as a different person"

"""Turns rows into records, one an image."""

import ast
import posixpath
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tbps import limits
from tbps.datasets.columns import CAPTION_COLUMNS, NEEDED, PATH_COLUMNS, SOURCE_COLUMN, SPLIT_NAMES, cell_text
from tbps.errors import UserError

SPLITS = ("train", "val", "test")


class Record(NamedTuple):
    """One image, with all of its captions."""

    path: str
    identity: str  # "" until `read_records` has seen that the file has no ids
    split: str  # "" where the file has no splits
    captions: list[str]
    paraphrases: list[str] | None = None  # back-translations, parallel to `captions`


class Fault(NamedTuple):
    """Something that is wrong or odd in a data set."""

    kind: str
    message: str


def identity_order(identity: str) -> tuple[int, str]:
    """Sorts whole numbers by value, so that CUHK-PEDES's identity n gets NAFS's class n - 1."""
    return len(identity), identity


class _BlankCaption(UserError):
    pass


class _RepeatedPath(UserError):
    pass


def read_records(
    files: Iterable[tuple[Path, str, Iterable[tuple[str, Any]]]],
    faults: list[Fault],
    *,
    warnings: list[Fault] | None = None,
    public: bool = False,
    model_labelled: set[str] | None = None,
) -> list[Record]:
    """Joins the rows of each image. `files` gives each file, the split that its name implies, and its rows.

    Users should not have to edit a `public` data set, so one blank caption or repeated path is only a warning.
    `model_labelled` gains the paths of the images that have a caption which a model wrote.
    """
    warnings = [] if warnings is None else warnings
    forgiven: set[type] = {_BlankCaption, _RepeatedPath} if public else set()
    records: dict[str, Record] = {}
    without: dict[str, list[str]] = {"id": [], "split": []}
    for file, file_split, rows in files:
        for place, row in rows:
            try:
                record, blanks = parse_row(row, file_split)
                if record.path in records:
                    _join(records, record)
            except UserError as error:
                if type(error) in forgiven:
                    forgiven.remove(type(error))
                    warnings.append(Fault("skipped_record", f"Skipped one record: {file}, {place} {error}"))
                else:
                    faults.append(Fault("bad_record", f"{file}, {place} {error}"))
                continue
            if blanks:
                warnings.append(Fault("empty_caption", f"{file}, {place} has an empty caption, which is left out."))
            records.setdefault(record.path, record)
            if model_labelled is not None and is_model_labelled(row):
                model_labelled.add(record.path)
            for column, value in (("id", record.identity), ("split", record.split)):
                if not value:
                    without[column].append(f"{file}, {place} ({record.path})")
    for column, places in without.items():
        if any(record.identity if column == "id" else record.split for record in records.values()):
            fix = f"has no {column}, though other rows have one. Fill it in, or remove that column from every row."
            faults += [Fault("bad_record", f"{place} {fix}") for place in places]
    found = [record if record.identity else record._replace(identity=record.path) for record in records.values()]
    faults.extend(_identities_in_two_splits(found))
    return found


def identity_text(value: Any) -> str:
    """Spreadsheets and pandas may save 7 as 7.0."""
    text = cell_text(value)
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


def caption_texts(value: Any) -> list[str]:
    """A cell's captions, blank ones included."""
    if isinstance(value, str) and value.lstrip().startswith(("['", '["', "[]")):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):  # a list that was saved into one cell
            value = ast.literal_eval(value.strip())
    texts = value if isinstance(value, list) else [value]
    if not all(text is None or isinstance(text, str) for text in texts):
        raise UserError("has a caption that is not text. Give one string, or a list of strings.")
    return [cell_text(text).replace("\N{NO-BREAK SPACE}", " ") for text in texts]


def is_model_labelled(row: dict[str, Any]) -> bool:
    """Whether the row says that a model wrote its captions."""
    return SOURCE_COLUMN in row and cell_text(row[SOURCE_COLUMN]).lower().startswith("model")


def parse_row(row: Any, file_split: str) -> tuple[Record, int]:
    """The row's record, and the number of empty captions beside the others."""
    if not isinstance(row, dict):
        raise UserError(f"is not a record. Each needs {NEEDED}.")
    path = next(filter(None, map(cell_text, map(row.get, PATH_COLUMNS))), "")
    if not path or "\0" in path:
        raise UserError(f"has no image path. Each record needs {NEEDED}.")
    path = posixpath.normpath(path.replace("\\", "/"))
    written = caption_texts(next(filter(None, map(row.get, CAPTION_COLUMNS)), None))
    captions = list(filter(None, written))
    if not captions:
        raise _BlankCaption(f"({path}) has no caption. Write one, or remove the record.")
    paraphrases = None
    if row.get("captions_bt"):
        given = caption_texts(row["captions_bt"]) + [""] * len(written)
        paraphrases = [paraphrase for caption, paraphrase in zip(written, given, strict=False) if caption]
    if (longest := max(map(len, captions + (paraphrases or [])))) > limits.CAPTION_CHARACTERS:
        raise UserError(
            f"({path}) has a caption of {longest:,} characters. Shorten it to the limit of "
            f"{limits.CAPTION_CHARACTERS:,}."
        )
    split = cell_text(row.get("split")) or file_split
    if split and split.lower() not in SPLIT_NAMES:
        raise UserError(f"({path}) has the unknown split {split!r}. Use train, val or test.")
    if isinstance(row.get("id"), list | dict):
        raise UserError(f"({path}) has an id that is neither text nor a number. Give it one of those.")
    return Record(path, identity_text(row.get("id")), SPLIT_NAMES.get(split.lower(), ""), captions, paraphrases), len(
        written
    ) - len(captions)


def _join(records: dict[str, Record], later: Record) -> None:
    first = records[later.path]
    for column, one, other in (("id", first.identity, later.identity), ("split", first.split, later.split)):
        if one != other:
            raise _RepeatedPath(
                f"gives {later.path} the {column} {other!r}, but an earlier row gave {one!r}. Keep one."
                + (" Whole frames with boxes are for `tbps test --detect`." if column == "id" else "")
            )
    if later.paraphrases and not first.paraphrases:
        first = records[later.path] = first._replace(paraphrases=[""] * len(first.captions))
    if first.paraphrases:
        first.paraphrases.extend(later.paraphrases or [""] * len(later.captions))
    first.captions.extend(later.captions)


def _identities_in_two_splits(records: list[Record]) -> list[Fault]:
    first: dict[str, Record] = {}
    faults = {}
    for record in records:
        earlier = first.setdefault(record.identity, record)
        if earlier.split != record.split and earlier.split and record.split:
            faults[record.identity] = Fault(
                "identity_in_two_splits",
                f"Identity {record.identity!r} is in both {earlier.split} ({earlier.path}) and {record.split} "
                f"({record.path}). Keep each person in one split, and give different people different ids.",
            )
    return list(faults.values())

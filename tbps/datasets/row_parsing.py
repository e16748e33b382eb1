"""Turns a row into a record."""

import ast
import posixpath
from contextlib import suppress

from tbps.datasets.columns import CAPTION_COLUMNS, NEEDED, PATH_COLUMNS, SOURCE_COLUMN, SPLIT_NAMES, Row, cell_text
from tbps.datasets.records import Record
from tbps.utils import limits
from tbps.utils.errors import UserError


class BlankCaption(UserError):
    """A row has no caption at all."""


def identity_text(value: object) -> str:
    """Spreadsheets and pandas may save 7 as 7.0."""
    text = cell_text(value)
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


def caption_texts(value: object) -> list[str]:
    """A cell's captions, blank ones included."""
    if isinstance(value, str) and value.lstrip().startswith(("['", '["', "[]")):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):  # a list that was saved into one cell
            value = ast.literal_eval(value.strip())
    texts = value if isinstance(value, list) else [value]
    if not all(text is None or isinstance(text, str) for text in texts):
        raise UserError("has a caption that is not text. Give one string, or a list of strings.")
    return [cell_text(text).replace("\N{NO-BREAK SPACE}", " ") for text in texts]


def is_model_labelled(row: Row) -> bool:
    """Whether the row says that a model wrote its captions."""
    return SOURCE_COLUMN in row and cell_text(row[SOURCE_COLUMN]).lower().startswith("model")


def parse_row(row: Row, file_split: str) -> tuple[Record, int]:
    """The row's record, and the number of empty captions beside the others."""
    path = next(filter(None, map(cell_text, map(row.get, PATH_COLUMNS))), "")
    if not path or "\0" in path:
        raise UserError(f"has no image path. Each record needs {NEEDED}.")
    path = posixpath.normpath(path.replace("\\", "/"))
    written = caption_texts(next(filter(None, map(row.get, CAPTION_COLUMNS)), None))
    captions = list(filter(None, written))
    if not captions:
        raise BlankCaption(f"({path}) has no caption. Write one, or remove the record.")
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

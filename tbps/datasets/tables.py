"""Reads the rows of a JSON, JSON Lines, CSV or TSV file."""

import csv
import io
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from tbps import limits
from tbps.errors import UserError
from tbps.utils.directory import read_text

Row = dict[str, Any]

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
PATH_COLUMNS = ("file_path", "img_path", "image")
CAPTION_COLUMNS = ("captions", "caption")
COLUMNS = frozenset((*PATH_COLUMNS, *CAPTION_COLUMNS, "id", "split", "captions_bt"))
NEEDED = "a path column (file_path, img_path or image) and a caption column (caption or captions)"
DELIMITERS = ",;\t|"
TITLE_LINES = 100  # how far down the header may be


def read_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Each row with its place in the file, such as "line 3". A row holds only the known columns, in lower case."""
    if path.stat().st_size > limits.ANNOTATION_BYTES:
        raise UserError(f"{path} is larger than the limit of {limits.ANNOTATION_BYTES >> 30} GiB. Use a part of it.")
    text = read_text(path)
    if not (start := re.search(r"\S", text)):
        raise UserError(f"{path} is empty. Copy or download it again.")
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv") or (suffix not in SUFFIXES and start[0] not in "[{"):
        return _table_rows(path, text)
    if start[0] == "{":
        return _json_objects(path, text)
    return _json_list(path, text)


@lru_cache(maxsize=1024)
def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _known_columns(pairs: list[tuple[str, Any]]) -> Row:
    # Runs as each object is parsed, so that CUHK-PEDES's `processed_tokens` never pile up.
    return {column: value for name, value in pairs if (column := _column(name)) in COLUMNS}


def _malformed(path: Path, error: json.JSONDecodeError) -> UserError:
    return UserError(
        f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
        "Correct it there, or download the file again."
    )


def _json_list(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    try:
        rows = json.loads(text, object_pairs_hook=_known_columns)
    except json.JSONDecodeError as error:
        raise _malformed(path, error) from None
    if not isinstance(rows, list):
        raise UserError(f"{path} must hold a list of records, each with {NEEDED}.")
    return ((f"record {number}", row) for number, row in enumerate(rows, 1))


def _json_objects(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    decoder, blank = json.JSONDecoder(object_pairs_hook=_known_columns), re.compile(r"\S")
    line, start, end = 1, 0, 0
    while found := blank.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _malformed(path, error) from None
        yield f"line {line}", row


def _find_header(path: Path, lines: io.StringIO) -> tuple[int, str, list[str]]:
    """Reads up to the header. Returns its line number, its delimiter and its columns."""
    best: list[str] = []
    for number in range(1, TITLE_LINES + 1):
        line = lines.readline()[: csv.field_size_limit()]
        for delimiter in DELIMITERS:
            columns = [_column(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if set(columns) & set(PATH_COLUMNS) and set(columns) & set(CAPTION_COLUMNS):
                return number, delimiter, columns
            best = max(best, columns, key=lambda found: len(COLUMNS.intersection(found)))
    if not best:
        raise UserError(f"{path} has no header row. Add one, with {NEEDED}.")
    missing = "caption" if set(best) & set(PATH_COLUMNS) else "path"
    raise UserError(f"{path} has no {missing} column, only {', '.join(best)}. Its header needs {NEEDED}.")


def _table_rows(path: Path, text: str) -> Iterator[tuple[str, Row]]:
    lines = io.StringIO(text)
    header_line, delimiter, columns = _find_header(path, lines)
    if twice := [column for column in COLUMNS if columns.count(column) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}. Keep one, and give each caption its own row.")
    # Strict reading catches an unclosed quote, but not spaces after a closed one: remove those first.
    spaces = re.compile(f'" +(?=[{delimiter}]|$)')
    reader = csv.reader(
        (spaces.sub('"', line) for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line = header_line + 1
    try:
        for cells in reader:
            place, line = f"line {line}", header_line + reader.line_num + 1
            if "".join(cells[len(columns) :]).strip():
                raise UserError(
                    f"{path}, {place} has more values than the header has columns. "
                    f"Put quotes around a caption that holds {delimiter!r}."
                )
            row = {column: cell for column, cell in zip(columns, cells, strict=False) if column in COLUMNS}
            repeats_header = all(len(cell) < 30 and _column(cell) == column for column, cell in row.items())
            if "".join(cells).strip() and not repeats_header:
                yield place, row
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line} cannot be read: {error}. Check its quotes: inside a quoted value, write " as "".'
        ) from None

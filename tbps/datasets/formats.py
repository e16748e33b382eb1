"""Reads an annotation file into cells, part by part: CSV, TSV, Excel, JSON, JSON Lines, COCO's captions or Parquet."""

import csv
import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice, repeat
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from tbps.datasets import Fault
from tbps.datasets.columns import (
    NEEDED,
    NOTE_COLUMNS,
    OWN_NAMES,
    SPLIT_NAMES,
    RawRows,
    Roles,
    Row,
    cell_text,
    choose_columns,
    column_key,
    describe_columns,
    role_of,
)
from tbps.datasets.sources import Reader
from tbps.utils import UserError, limits, opened_text, refusing

STREAMED_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
SUFFIXES = (".json", *STREAMED_SUFFIXES)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")  # the last two are recognised only in order to say so
LARGE_BYTES = 32 * 1024**2  # a smaller text file is one part, so its columns are chosen by all of its rows
LARGE_ROWS = 100_000  # of Parquet files, which are compressed
LINES_AT_ONCE = 2**15
PARQUET_ROWS_AT_ONCE = 100_000
DELIMITERS = ",;\t|"
TITLE_LINES = 100  # how far down the header may be
FORMULA_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"}
UNTITLED = "untitled"  # with its number, this names a column that has no header
IMAGE_NAME = r"\.(jpe?g|png|bmp|webp|tiff?|gif|avif)"

SheetRow = tuple[int, list[str]]  # a row's number, and its cells
JsonRow = tuple[int, object]  # a row's number, and what should be a dict

_csv_reader = partial(csv.reader, skipinitialspace=True)


@dataclass
class AnnotationFile:
    """One file to read. With a list of `faults`, reading goes on past a faulty row, which is added to it."""

    path: Path
    named: Roles = field(default_factory=dict)  # by `--columns`
    also: Collection[str] = ()  # the keys of further columns that are needed
    faults: list[Fault] | None = None
    notes: list[str] = field(default_factory=list)  # how it was read

    def report(self, message: str) -> None:
        """Notes a faulty row, or raises it."""
        if self.faults is None:
            raise UserError(message) from None
        self.faults.append(Fault("bad_record", message))

    def parts(self) -> Iterator[RawRows]:
        """Yields the file's rows part by part, each with the columns that fill its roles."""
        roles: Roles = {}
        headers: dict[str, str] = {}
        for raw in _read_any_format(self):
            raw.roles = roles
            if raw.headers.keys() - headers.keys():  # a JSON file may use a key only far down
                raw.headers = headers = headers | raw.headers
                raw.roles = roles = choose_columns(raw, self.named)
                self.notes.append(f"{self.path.name}: {describe_columns(raw, self.also)}")
            if raw:
                yield raw

    def parts_from_plugin(self, read: Reader) -> list[RawRows]:
        """Gives the rows that a plug-in reads. Their keys must be the roles' own names."""
        raw = _from_dicts(self, "row", list(enumerate(read(self.path), 1)))
        raw.roles = {role: [key for key in keys if key in raw.headers] for role, keys in OWN_NAMES.items()}
        return [raw] if raw else []


def are_large(paths: Collection[Path]) -> bool:
    """Says whether these files can be read in parts, and together are large enough to be worth caching."""
    if not all(path.suffix.lower() in STREAMED_SUFFIXES for path in paths):
        return False
    rows = 0
    for path in paths:
        if path.suffix.lower() == ".parquet":
            with _opened_parquet(path) as parquet:
                rows += parquet.metadata.num_rows
    return rows >= LARGE_ROWS or sum(path.stat().st_size for path in paths) >= LARGE_BYTES


def _read_any_format(file: AnnotationFile) -> Iterable[RawRows]:
    suffix = file.path.suffix.lower()
    size = file.path.stat().st_size
    limit = limits.WORKBOOK_BYTES if suffix in WORKBOOK_SUFFIXES else limits.ANNOTATION_BYTES
    if suffix not in STREAMED_SUFFIXES and size > limit:
        raise UserError(f"{file.path} is larger than the limit of {limit >> 20:,} MiB. Divide it into parts.")
    if suffix in WORKBOOK_SUFFIXES:
        return _read_workbook(file)
    if suffix == ".parquet":
        return _read_parquet(file)
    return _read_text(file, suffix, LINES_AT_ONCE if size >= LARGE_BYTES and suffix in STREAMED_SUFFIXES else None)


def _read_text(file: AnnotationFile, suffix: str, at_once: int | None) -> Iterator[RawRows]:
    with opened_text(file.path) as text:
        blocks = iter(lambda: text.read(4096), "")
        if not (start := next(filter(None, map(str.strip, blocks)), "")):
            raise UserError(f"{file.path} is empty. Copy or download it again.")
        text.seek(0)
        try:
            if suffix in (".csv", ".tsv") or (suffix not in SUFFIXES and start[0] not in "[{"):
                yield from _read_csv(file, text, at_once)
            elif start[0] == "{":
                yield from _read_json_objects(file, text, at_once)
            elif isinstance(rows := _json_decoder(file).decode(text.read()), list):
                yield _from_dicts(file, "record", list(enumerate(rows, 1)))
            else:
                raise UserError(f"{file.path} must hold a list of records, each with {NEEDED}.")
        except json.JSONDecodeError as error:
            raise UserError(_malformed(file.path, error)) from None
        except RecursionError:
            fix = "Check that it is the right file."
            raise UserError(f"{file.path} is nested too deeply to be a list of records. {fix}") from None


def _header_keys(file: AnnotationFile, header: Sequence[str]) -> list[str]:
    keys = [column_key(cell) for cell in header]
    if twice := [key for key in keys if (role_of(key) or key in chain(*file.named.values())) and keys.count(key) > 1]:
        raise UserError(f"{file.path} has two columns named {twice[0]}. Keep one, or number them, as in caption 2.")
    return keys


# CSV, TSV and Excel


def _header_score(cells: Sequence[str], named: Roles) -> tuple[bool, int, int]:
    """Scores how much a row looks like the header. The score starts with whether it has the roles that are needed."""
    keys = set(map(column_key, cells))
    roles = {role for role, wanted in named.items() if wanted and wanted[0] in keys}
    roles |= {role_of(key) for key in keys} - {""}
    if {"image", "caption"} <= roles:
        has_own_names = not keys.isdisjoint(OWN_NAMES["image"]) and not keys.isdisjoint(OWN_NAMES["caption"])
        return True, has_own_names, 0
    return False, len(roles), len(keys - {""})


def _from_sheet(file: AnnotationFile, label: str, header: Sequence[str], rows: Iterable[SheetRow]) -> RawRows:
    """Gathers the rows below a header, except those that are empty or repeat it."""
    header = [cell.strip() or f"{UNTITLED} {number}" for number, cell in enumerate(header, 1)]
    keys = _header_keys(file, header)
    telling = [place for place, key in enumerate(keys) if role_of(key) or key in chain(*file.named.values())]
    kept = {}
    for number, cells in rows:
        cells += [""] * (len(keys) - len(cells))
        texts = ((cells[place].strip(), keys[place]) for place in telling)
        if len(cells) > len(keys) and "".join(cells[len(keys) :]).strip():
            file.report(
                f"{file.path}, {label} {number} has more values than the header has columns. "
                "Put quotes around a caption that holds the separator."
            )
        elif errors := FORMULA_ERRORS.intersection(cells[place] for place in telling):
            file.report(
                f"{file.path}, {label} {number} has the failed formula {min(errors)}. Correct or empty that cell."
            )
        elif "".join(cells).strip() and not all(len(text) < 30 and column_key(text) == key for text, key in texts):
            kept[number] = cells
    columns = dict(zip(keys, zip(*kept.values(), strict=False), strict=False))
    headers = {
        key: cell for key, cell in zip(keys, header, strict=True) if UNTITLED not in key or any(columns.get(key, ()))
    }
    return RawRows(file.path, label, np.fromiter(kept, np.int32), headers, columns)


def _read_csv(file: AnnotationFile, text: TextIO, at_once: int | None) -> Iterator[RawRows]:
    """Finds the header and the separator, and reads the rows below, so many at a time.

    `pyarrow.csv` would be quicker, but there an unclosed quote silently swallows all later rows.
    """
    top = list(islice(text, TITLE_LINES))
    candidates = [
        (number, delimiter, next(_csv_reader([line[: csv.field_size_limit()]], delimiter=delimiter)))
        for number, line in enumerate(top, 1)
        for delimiter in DELIMITERS
    ]
    number, delimiter, header = max(candidates, key=lambda found: _header_score(found[2], file.named))
    if not any(header) or any(re.search(rf"{IMAGE_NAME}\s*$", cell, re.IGNORECASE) for cell in header):
        raise UserError(f"{file.path} has no header row. Add one, with {NEEDED}.")
    rows = _csv_rows(file, chain(top[number:], text), delimiter, number)
    yield _from_sheet(file, "line", header, islice(rows, at_once))
    for first in rows:
        yield _from_sheet(file, "line", header, islice(chain([first], rows), at_once))


def _csv_rows(file: AnnotationFile, lines: Iterator[str], delimiter: str, lines_above: int) -> Iterator[SheetRow]:
    """Splits lines into rows of cells.

    Strict reading catches an unclosed quote. It also refuses spaces after a closed one, so such rows are read again.
    """
    row_lines: list[str] = []  # of the row that is being read

    def noted() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    source = noted()
    strict = _csv_reader(source, delimiter=delimiter, strict=True)
    spaces_after_a_quote = re.compile(rf'" +([{delimiter}\n]|$)')
    ends_an_image_name = re.compile(rf"{IMAGE_NAME} *[{delimiter}\n]", re.IGNORECASE)
    fix = 'Check its quotes: a value that starts with " must end with one, and inside it " is written as "".'
    while True:
        lines_above += len(row_lines)
        row_lines.clear()
        try:
            cells = next(strict)
        except StopIteration:
            return
        except csv.Error as error:
            if "expected after" not in str(error) or not spaces_after_a_quote.search(row_lines[-1]):
                file.report(f"{file.path}, line {lines_above + 1} cannot be read: {error}. {fix}")
                continue
            cells = next(_csv_reader(chain(row_lines.copy(), source), delimiter=delimiter))
        if len(row_lines) > 1 and any("\n" in x and delimiter in x and ends_an_image_name.search(x) for x in cells):
            file.report(f"{file.path}, line {lines_above + 1} opens a quote that swallows the next row. {fix}")
        else:
            yield lines_above + 1, cells


def _read_workbook(file: AnnotationFile) -> Iterable[RawRows]:
    """Reads the one sheet that has a header, or else the sheets that are named after the splits."""
    sheets = _visible_sheets(file.path)
    found = {}
    for title, rows in sheets.items():
        scores = [_header_score(row, file.named) for row in rows[:TITLE_LINES]]
        top = scores.index(max(scores))
        if scores[top][0] or len(sheets) == 1:
            width = len(rows[top])  # notes to the right of the table have no header, and are no fault
            numbered = enumerate((row[:width] for row in rows[top + 1 :]), top + 2)
            found[title] = _from_sheet(file, f"sheet {title!r}, row", rows[top], numbered)
    if not found:
        raise UserError(
            f"No sheet of {file.path} has a header with {NEEDED}. Rename them, or name them with --columns."
        )
    if ignored := [repr(title) for title in sheets if title not in found]:
        file.notes.append(f"{file.path.name}: ignored the sheets {', '.join(ignored)}, which have no such header")
    if len(found) > 1:
        if not all(column_key(title) in SPLIT_NAMES for title in found):
            raise UserError(
                f"{file.path} has captions in the sheets {', '.join(map(repr, found))}. Keep them in one sheet and "
                "hide or delete the others, or name the sheets train, val and test."
            )
        for title, raw in found.items():
            raw.headers = {"split": "the sheets' names"} | raw.headers
            raw.columns = {"split": [title] * len(raw), **raw.columns}
    return found.values()


def _visible_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Gives the cells of each sheet that has any, as text. A formula gives the value that was last saved with it."""
    from openpyxl import load_workbook  # slow to import

    sheets = {}
    with (
        refusing(f"Cannot read the workbook {path}", "Save it again as .xlsx or CSV."),
        warnings.catch_warnings(action="ignore"),  # of styles and other extras
        path.open("rb") as file,
    ):
        for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
            if sheet.sheet_state == "visible":
                sheet.reset_dimensions()  # some programs record a wrong size
                sheets[sheet.title] = [list(map(cell_text, row)) for row in sheet.iter_rows(values_only=True)]
    return {title: rows for title, rows in sheets.items() if any(map(any, rows))}


# JSON, JSON Lines and COCO's captions


def _from_dicts(file: AnnotationFile, label: str, rows: Sequence[JsonRow]) -> RawRows:
    """Gathers rows that should each be a dict."""
    dicts = [row for _, row in rows if isinstance(row, dict)]
    for number, row in rows:
        if not isinstance(row, dict):
            file.report(f"{file.path}, {label} {number} is not a record. Each needs {NEEDED}.")
    numbers = np.array([number for number, row in rows if isinstance(row, dict)], np.int32)
    headers: dict[str, str] = {}
    columns: dict[str, list[object]] = {}
    for header in dict.fromkeys(chain.from_iterable(dicts)):
        headers.setdefault(key := column_key(str(header)), header)
        earlier = columns.get(key) or repeat(None)  # under another spelling
        columns[key] = [row.get(header, value) for row, value in zip(dicts, earlier, strict=False)]
    return RawRows(file.path, label, numbers, headers, columns)


def _json_decoder(file: AnnotationFile) -> json.JSONDecoder:
    """Makes a decoder that drops unused values at once, so that CUHK-PEDES's `processed_tokens` never pile up."""
    kept = {*NOTE_COLUMNS, "images", "annotations"}.union(*file.named.values())

    @cache
    def is_used(header: str) -> bool:
        return bool(role_of(key := column_key(header)) or file.also) or key in kept  # a field may hold any keys

    return json.JSONDecoder(object_pairs_hook=lambda pairs: {key: x if is_used(key) else None for key, x in pairs})


def _malformed(path: Path, error: json.JSONDecodeError, lines_above: int = 0) -> str:
    return (
        f"{path} is not valid JSON at line {lines_above + error.lineno}, column {error.colno}: {error.msg}. "
        "Correct it there, or download the file again."
    )


def _read_json_objects(file: AnnotationFile, text: TextIO, at_once: int | None) -> Iterator[RawRows]:
    """Reads JSON Lines, so many at a time, or the one object of COCO's format."""
    for lines_above, lines in _whole_records(text, at_once) if at_once else [(0, [text.read()])]:
        rows: list[JsonRow] = []
        if at_once:
            with suppress(ValueError):  # with an object to each line, this is several times as fast
                rows = [(n, from_json(line)) for n, line in enumerate(lines, lines_above + 1) if line.strip()]
        rows = rows or list(_json_values(file, "".join(lines), lines_above))
        if len(rows) == 1 and not lines_above and isinstance(content := rows[0][1], dict) and _is_coco(content):
            yield _from_dicts(file, "annotation", list(_coco_rows(file, _by_key(content))))
        else:
            yield _from_dicts(file, "line", rows)


def _whole_records(text: TextIO, at_once: int) -> Iterator[tuple[int, list[str]]]:
    """Cuts the lines into parts where a record starts. Each part comes with the number of lines above it."""
    lines_above = 0
    lines: list[str] = []
    for line in text:
        if len(lines) >= at_once and line.startswith("{"):
            yield lines_above, lines
            lines_above += len(lines)
            lines = []
        lines.append(line)
    yield lines_above, lines


def _json_values(file: AnnotationFile, text: str, lines_above: int) -> Iterator[JsonRow]:
    """Yields the values that follow each other in a text. After a malformed one, it goes on at the next record."""
    decoder = _json_decoder(file)
    next_value = re.compile(r"\S")
    next_record = re.compile(r"^\{", re.MULTILINE)
    line = lines_above + 1
    start = end = failures = 0
    while found := next_value.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if (failures := failures + 1) > 100:  # each error counts the lines from the top again
                raise UserError(_malformed(file.path, error, lines_above)) from None
            file.report(_malformed(file.path, error, lines_above))
            end = following.start() if (following := next_record.search(text, start + 1)) else len(text)
        else:
            yield line, row


def _by_key(row: Row) -> Row:
    return {column_key(header): value for header, value in row.items()}


def _is_coco(content: Row) -> bool:
    parts = [_by_key(content).get(name) for name in ("images", "annotations")]
    return all(isinstance(part, list) and all(isinstance(item, dict) for item in part) for part in parts)


def _coco_rows(file: AnnotationFile, content: Row) -> Iterator[JsonRow]:
    """Joins each caption with its image. COCO's `id` and `image_id` only link the two: neither is a person."""
    images = {str(image.get("id")): image for image in map(_by_key, content["images"])}
    for number, annotation in enumerate(map(_by_key, content["annotations"]), 1):
        if image := images.get(str(annotation.get("image_id"))):
            yield number, {key: value for key, value in (image | annotation).items() if key not in ("id", "image_id")}
        else:
            file.report(
                f"{file.path}, annotation {number} has an image_id that is not among its images. Correct or remove it."
            )


# Parquet


@contextmanager
def _opened_parquet(path: Path) -> Iterator["pa.parquet.ParquetFile"]:
    from pyarrow.parquet import ParquetFile  # slow to import

    errors = (pa.ArrowException, OSError, UnicodeDecodeError)
    with (
        refusing(f"Cannot read the Parquet file {path}", "Write or copy it again.", *errors),
        ParquetFile(path, buffer_size=2**20, pre_buffer=False) as parquet,
    ):
        yield parquet


def _read_parquet(file: AnnotationFile) -> Iterator[RawRows]:
    with _opened_parquet(path := file.path) as parquet:
        schema = parquet.schema_arrow
        keys = _header_keys(file, schema.names)
        if "image" in keys and pa.types.is_struct(schema.field(keys.index("image")).type):
            raise UserError(f"{path} holds the images themselves. Save them as files, and give their paths instead.")
        headers = dict(zip(keys, schema.names, strict=True))
        first = 1
        for batch in parquet.iter_batches(PARQUET_ROWS_AT_ONCE, use_threads=False):
            batch.validate(full=True)
            numbers = np.arange(first, first + len(batch), dtype=np.int32)
            first += len(batch)
            yield RawRows(path, "record", numbers, headers, dict(zip(keys, batch.columns, strict=True)))

"""Reads CSV and TSV files, and Excel workbooks."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from tbps.datasets.columns import (
    CAPTION_COLUMNS,
    NEEDED,
    PATH_COLUMNS,
    SPLIT_NAMES,
    Report,
    Table,
    cell_text,
    column_key,
    header_keys,
    named_keys,
    role_of,
)
from tbps.utils.errors import UserError, first_line

DELIMITERS = ",;\t|"
TITLE_LINES = 100  # how far down the header may be
IMAGE_NAME = r"\.(jpe?g|png|bmp|webp|tiff?|gif|avif)"

Numbered = tuple[int, list[str]]  # a row's number, and its cells


def _likeness(cells: Sequence[str], named: Mapping[str, str]) -> tuple[bool, int, int]:
    """How much a row looks like the header. The first of the most alike rows is taken."""
    keys = {column_key(cell_text(cell)) for cell in cells}
    roles = {role for role, wanted in named_keys(named).items() if wanted and wanted[0] in keys}
    roles |= {role_of(key) for key in keys} - {""}
    if {"image", "caption"} <= roles:
        return True, not keys.isdisjoint(PATH_COLUMNS) and not keys.isdisjoint(CAPTION_COLUMNS), 0
    return False, len(roles), len(keys - {""})


def _table(path: Path, label: str, header: Sequence[str], rows: Iterable[Numbered], report: Report) -> Table:
    keys, numbers, kept = header_keys(path, header), [], []
    telling = [place for place, key in enumerate(keys) if role_of(key)] or range(len(keys))
    for number, cells in rows:
        cells += [""] * (len(keys) - len(cells))
        texts = ((cells[place].strip(), keys[place]) for place in telling)
        if len(cells) > len(keys) and "".join(cells[len(keys) :]).strip():
            report(
                f"{path}, {label} {number} has more values than the header has columns. "
                "Put quotes around a caption that holds the separator."
            )
        elif "".join(cells).strip() and not all(len(text) < 30 and column_key(text) == key for text, key in texts):
            numbers.append(number)  # it is not empty, and does not repeat the header
            kept.append(cells)
    headers = {key: cell.strip() for key, cell in zip(keys, header, strict=True) if key}
    return Table(label, numbers, headers, dict(zip(keys, zip(*kept, strict=False), strict=False)))


def read_csv(
    path: Path, file: TextIO, at_once: int | None, named: Mapping[str, str], report: Report
) -> Iterator[Table]:
    """Finds the header and the separator, and reads the rows below, so many at a time."""
    lines = list(islice(file, TITLE_LINES))
    candidates = [
        (
            number,
            delimiter,
            next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)),
        )
        for number, line in enumerate(lines, 1)
        for delimiter in DELIMITERS
    ]
    number, delimiter, header = max(candidates, key=lambda found: _likeness(found[2], named))
    if not any(header) or any(re.search(rf"{IMAGE_NAME}\s*$", cell, re.IGNORECASE) for cell in header):
        raise UserError(f"{path} has no header row. Add one, with {NEEDED}.")
    rows = _csv_rows(path, chain(lines[number:], file), delimiter, number, report)
    yield _table(path, "line", header, islice(rows, at_once), report)
    for first in rows:
        yield _table(path, "line", header, islice(chain([first], rows), at_once), report)


def _csv_rows(path: Path, lines: Iterator[str], delimiter: str, done: int, report: Report) -> Iterator[Numbered]:
    """Strict reading catches an unclosed quote. It refuses spaces after a closed one, so such rows are read again."""
    record: list[str] = []  # the lines of the row that is being read

    def noted() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    source = noted()
    strict = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=True)
    spaces_after_a_quote = re.compile(rf'" +([{delimiter}\n]|$)')
    ends_an_image_name = re.compile(rf"{IMAGE_NAME} *[{delimiter}\n]", re.IGNORECASE)
    fix = 'Check its quotes: a value that starts with " must end with one, and inside it " is written as "".'
    while True:
        done += len(record)
        record.clear()
        try:
            cells = next(strict)
        except StopIteration:
            return
        except csv.Error as error:
            if "expected after" not in str(error) or not spaces_after_a_quote.search(record[-1]):
                report(f"{path}, line {done + 1} cannot be read: {error}. {fix}")
                continue
            cells = next(csv.reader(chain(record.copy(), source), delimiter=delimiter, skipinitialspace=True))
        if len(record) > 1 and any("\n" in x and delimiter in x and ends_an_image_name.search(x) for x in cells):
            report(f"{path}, line {done + 1} opens a quote that swallows the next row. {fix}")
        else:
            yield done + 1, cells


def read_workbook(path: Path, named: Mapping[str, str], report: Report, notes: list[str]) -> list[Table]:
    """The one sheet that has a header, or else the sheets that are named after the splits."""
    sheets = _visible_sheets(path)
    found = {}
    for title, rows in sheets.items():
        likeness = [_likeness(row, named) for row in rows[:TITLE_LINES]]
        top = likeness.index(max(likeness))
        if likeness[top][0] or len(sheets) == 1:
            width = len(rows[top])  # notes to the right of the table have no header, and are no fault
            numbered = enumerate((row[:width] for row in rows[top + 1 :]), top + 2)
            found[title] = _table(path, f"sheet {title!r}, row", rows[top], numbered, report)
    if not found:
        raise UserError(f"No sheet of {path} has a header with {NEEDED}. Rename them, or name them with --columns.")
    if ignored := [repr(title) for title in sheets if title not in found]:
        notes.append(f"{path.name}: ignored the sheets {', '.join(ignored)}, which have no such header")
    if len(found) > 1 and not all(column_key(title) in SPLIT_NAMES for title in found):
        raise UserError(
            f"{path} has captions in the sheets {', '.join(map(repr, found))}. Keep them in one sheet and hide or "
            "delete the others, or name the sheets train, val and test."
        )
    for title, table in found.items() if len(found) > 1 else ():
        table.headers = {"split": "the sheets' names"} | table.headers
        table.columns = {"split": [title] * len(table.numbers), **table.columns}
    return list(found.values())


def _visible_sheets(path: Path) -> dict[str, list[list[str]]]:
    """The cells of each sheet that has any, as text. A formula gives the value that was last saved with it."""
    from openpyxl import load_workbook  # slow to import

    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # of styles and other extras
            for sheet in load_workbook(file, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs record a wrong size
                    sheets[sheet.title] = [list(map(cell_text, row)) for row in sheet.iter_rows(values_only=True)]
    except Exception as error:  # a damaged archive can raise anything
        raise UserError(
            f"Cannot read the workbook {path}: {first_line(error)}. Save it again as .xlsx or CSV."
        ) from None
    return {title: rows for title, rows in sheets.items() if any(map(any, rows))}

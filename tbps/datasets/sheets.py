"""Reads CSV and TSV files, and Excel workbooks."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from tbps.datasets.columns import (
    CAPTION_COLUMNS,
    NEEDED,
    PATH_COLUMNS,
    SPLIT_NAMES,
    Table,
    cell_text,
    column_key,
    named_keys,
    role_of,
)
from tbps.errors import UserError, first_line

DELIMITERS = ",;\t|"
TITLE_LINES = 100  # how far down the header may be
IMAGE_NAME = r"\.(jpe?g|png|bmp|webp|tiff?|gif|avif)"

Report = Callable[[str], None]  # takes the message about a faulty row; reading then goes on


def _likeness(cells: Sequence[Any], named: Mapping[str, str]) -> tuple[bool, int, int]:
    """How much a row looks like the header. The first of the most alike rows is taken."""
    keys = {column_key(cell_text(cell)) for cell in cells}
    roles = {role for role, wanted in named_keys(named).items() if wanted and wanted[0] in keys}
    roles |= {role_of(key) for key in keys} - {""}
    if {"image", "caption"} <= roles:
        return True, not keys.isdisjoint(PATH_COLUMNS) and not keys.isdisjoint(CAPTION_COLUMNS), 0
    return False, len(roles), len(keys - {""})


def _table(path: Path, header: Sequence[Any], rows: Iterable[tuple[str, Sequence[Any]]], report: Report) -> Table:
    keys = [column_key(cell_text(cell)) for cell in header]
    if twice := [key for key in keys if role_of(key) and keys.count(key) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}. Keep one, or number them, as in caption 2.")
    table = Table(headers={key: cell_text(cell) for key, cell in zip(keys, header, strict=True) if key})
    telling = [key for key in keys if role_of(key)] or keys
    for place, cells in rows:
        row = dict(zip(keys, cells, strict=False))
        texts = {key: cell_text(row.get(key)) for key in telling}
        repeats_header = all(len(text) < 30 and column_key(text) == key for key, text in texts.items())
        if any(map(cell_text, cells[len(keys) :])):
            report(
                f"{path}, {place} has more values than the header has columns. "
                "Put quotes around a caption that holds the separator."
            )
        elif any(map(cell_text, cells)) and not repeats_header:
            table.rows.append((place, row))
    return table


def read_csv(path: Path, text: str, named: Mapping[str, str], report: Report) -> Table:
    """Finds the header and the separator, and reads the rows below."""
    lines = list(islice(io.StringIO(text), TITLE_LINES))
    number, delimiter, header = find_header(path, lines, named)
    body = text[sum(map(len, lines[:number])) :]
    return _table(path, header, _csv_rows(path, body, delimiter, number, report), report)


def find_header(path: Path, lines: Sequence[str], named: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """From a file's first lines: the header's line number, the separator, and the header's cells."""
    candidates = [
        (
            number,
            delimiter,
            next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)),
        )
        for number, line in enumerate(lines[:TITLE_LINES], 1)
        for delimiter in DELIMITERS
    ]
    number, delimiter, header = max(candidates, key=lambda found: _likeness(found[2], named))
    if not any(header) or any(re.search(rf"{IMAGE_NAME}\s*$", cell, re.IGNORECASE) for cell in header):
        raise UserError(f"{path} has no header row. Add one, with {NEEDED}.")
    return number, delimiter, header


def _csv_rows(path: Path, body: str, delimiter: str, above: int, report: Report) -> Iterator[tuple[str, list[str]]]:
    # Strict reading catches an unclosed quote, but it also refuses spaces after a closed one: remove those first.
    body = re.sub(rf'(?<![^{delimiter}\n]) *("(?:[^"]++|"")*+") *', r"\1", body)
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    ends_an_image_name = re.compile(rf"{IMAGE_NAME} *[{delimiter}\n]", re.IGNORECASE)
    fix = 'Check its quotes: a value that starts with " must end with one, and inside it " is written as "".'
    while True:
        place = f"line {above + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            report(f"{path}, {place} cannot be read: {error}. {fix}")
            continue
        if any("\n" in cell and delimiter in cell and ends_an_image_name.search(cell) for cell in cells):
            report(f"{path}, {place} opens a quote that swallows the next row. {fix}")
        else:
            yield place, cells


def read_workbook(path: Path, named: Mapping[str, str], report: Report, notes: list[str]) -> Table:
    """The one sheet that has a header, or else the sheets that are named after the splits."""
    sheets = _visible_sheets(path)
    found = {}
    for title, rows in sheets.items():
        likeness = [_likeness(row, named) for row in rows[:TITLE_LINES]]
        top = likeness.index(max(likeness))
        if likeness[top][0] or len(sheets) == 1:
            width = len(rows[top])  # notes to the right of the table have no header, and are no fault
            places = [(f"sheet {title!r}, row {n}", row[:width]) for n, row in enumerate(rows[top + 1 :], top + 2)]
            found[title] = _table(path, rows[top], places, report)
    if not found:
        raise UserError(f"No sheet of {path} has a header with {NEEDED}. Rename them, or name them with --columns.")
    if ignored := [repr(title) for title in sheets if title not in found]:
        notes.append(f"{path.name}: ignored the sheets {', '.join(ignored)}, which have no such header")
    if len(found) == 1:
        return next(iter(found.values()))
    if not all(column_key(title) in SPLIT_NAMES for title in found):
        raise UserError(
            f"{path} has captions in the sheets {', '.join(map(repr, found))}. Keep them in one sheet and hide or "
            "delete the others, or name the sheets train, val and test."
        )
    joined = Table(headers={"split": "the sheets' names"})
    for title, table in found.items():
        joined.headers |= table.headers
        joined.rows += [(place, {"split": title} | row) for place, row in table.rows]
    return joined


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

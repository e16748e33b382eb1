"""Reads an annotation file of any format and size, part by part."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from tbps.datasets.columns import Chosen, Report, Row, Table, choose_columns, describe_columns, named_keys, standard_row
from tbps.datasets.json_tables import read_json
from tbps.datasets.parquet import read_parquet
from tbps.datasets.sheets import read_csv, read_workbook
from tbps.datasets.strings import AT_ONCE
from tbps.utils import limits
from tbps.utils.directory import opened_text
from tbps.utils.errors import UserError

STREAMED_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
SUFFIXES = (".json", *STREAMED_SUFFIXES)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")  # the last two are recognised only in order to say so
LARGE_BYTES = 32 * 1024**2  # a smaller text file is one part, so its columns are chosen by all of its rows


def _refuse(message: str) -> None:
    raise UserError(message)


def _parts(
    path: Path, columns: Mapping[str, str], report: Report, notes: list[str], also: Collection[str]
) -> Iterator[Table]:
    suffix, size = path.suffix.lower(), path.stat().st_size
    limit = limits.WORKBOOK_BYTES if suffix in WORKBOOK_SUFFIXES else limits.ANNOTATION_BYTES
    if suffix not in STREAMED_SUFFIXES and size > limit:
        raise UserError(f"{path} is larger than the limit of {limit >> 20:,} MiB. Divide it into parts.")
    if suffix in WORKBOOK_SUFFIXES:
        yield from read_workbook(path, columns, report, notes)
    elif suffix == ".parquet":
        yield from read_parquet(path)
    else:
        with opened_text(path) as file:
            if not (start := next(filter(None, map(str.strip, iter(lambda: file.read(4096), ""))), "")):
                raise UserError(f"{path} is empty. Copy or download it again.")
            file.seek(0)
            rows = AT_ONCE if size >= LARGE_BYTES and suffix in STREAMED_SUFFIXES else None
            if suffix in (".csv", ".tsv") or (suffix not in SUFFIXES and start[0] not in "[{"):
                yield from read_csv(path, file, rows, columns, report)
            else:
                kept = {*also}.union(*named_keys(columns).values())
                yield from read_json(path, file, rows if start[0] == "{" else None, kept, report)


def read_tables(
    path: Path, columns: Mapping[str, str], report: Report, notes: list[str], also: Collection[str] = ()
) -> Iterator[tuple[Table, Chosen]]:
    """Each part of the file, with the columns that fill each role. `columns` names the header of any role.

    A faulty row's message goes to `report`. `notes` gains a line that says which column was taken for what.
    """
    chosen, headers = Chosen(), dict[str, str]()
    for table in _parts(path, columns, report, notes, also):
        if table.headers.keys() - headers.keys():  # a JSON file may use a key only far down
            table.headers = headers = headers | table.headers
            chosen = choose_columns(path, table, columns)
            notes.append(f"{path.name}: {describe_columns(table, chosen, [key for key in also if key in headers])}")
        if table.numbers:
            yield table, chosen


def read_rows(
    path: Path,
    *,
    columns: Mapping[str, str] | None = None,
    report: Report = _refuse,
    notes: list[str] | None = None,
    also: Collection[str] = (),
) -> Iterator[tuple[str, Row]]:
    """Each row with its place in the file, such as "line 3". A row holds only the names in `COLUMNS` and `also`."""
    for table, chosen in read_tables(path, columns or {}, report, [] if notes is None else notes, also):
        for number, row in zip(table.numbers, table.rows(range(len(table.numbers))), strict=True):
            yield f"{table.label} {number}", standard_row(row, chosen) | {key: row[key] for key in also if key in row}

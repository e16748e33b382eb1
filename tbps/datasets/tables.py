"""Reads the rows of an annotation file, whatever its format."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from tbps import limits
from tbps.datasets.columns import (
    choose_columns,
    describe_columns,
    named_keys,
    standard_row,
)
from tbps.datasets.json_tables import read_json
from tbps.datasets.parquet import read_parquet
from tbps.datasets.sheets import Report, read_csv, read_workbook
from tbps.errors import UserError
from tbps.utils.directory import read_text

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")  # the last two are recognised only in order to say so


def _refuse(message: str) -> None:
    raise UserError(message)


def read_rows(
    path: Path,
    *,
    columns: Mapping[str, str] | None = None,
    report: Report = _refuse,
    notes: list[str] | None = None,
    also: Collection[str] = (),
) -> Iterator[tuple[str, Any]]:
    """Each row with its place in the file, such as "line 3". A row holds only the names in `COLUMNS` and `also`.

    `columns` names the header of any role. A faulty row's message goes to `report`. `notes` gains a line that says
    which column was taken for what.
    """
    columns, notes, suffix = columns or {}, [] if notes is None else notes, path.suffix.lower()
    limit = limits.WORKBOOK_BYTES if suffix in WORKBOOK_SUFFIXES else limits.ANNOTATION_BYTES
    if path.stat().st_size > limit:
        raise UserError(f"{path} is larger than the limit of {limit >> 20:,} MiB. Divide it into parts.")
    if suffix in WORKBOOK_SUFFIXES:
        table = read_workbook(path, columns, report, notes)
    elif suffix == ".parquet":
        table = read_parquet(path)
    elif not (start := re.search(r"\S", text := read_text(path))):
        raise UserError(f"{path} is empty. Copy or download it again.")
    elif suffix in (".csv", ".tsv") or (suffix not in SUFFIXES and start[0] not in "[{"):
        table = read_csv(path, text, columns, report)
    else:
        table = read_json(path, text, {*also}.union(*named_keys(columns).values()), report)
    if not table.headers:
        return iter(())
    chosen = choose_columns(path, table, columns)
    kept = [key for key in also if key in table.headers]
    notes.append(f"{path.name}: {describe_columns(table, chosen, kept)}")
    return ((place, standard_row(row, chosen) | {key: row.get(key) for key in kept}) for place, row in table.rows)

"""Writes captions as a table that training reads."""

import codecs
import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from tbps.datasets.columns import Row
from tbps.datasets.layout import awaits_captions
from tbps.utils.directory import atomic_file, check_writable
from tbps.utils.errors import UserError
from tbps.utils.spreadsheets import as_text

SUFFIXES = (".jsonl", ".json", ".csv", ".parquet")
ROWS_AT_ONCE = 50_000


def check_output(out: Path) -> None:
    """Refuses a file of an unknown kind, and any that exists but the still empty table of `tbps crop`."""
    check_writable(out, "--out")
    if out.suffix.lower() not in SUFFIXES:
        raise UserError(f"--out {out} has to end in one of {', '.join(SUFFIXES)}. Rename it.")
    if out.exists() and not awaits_captions(out):
        raise UserError(f"--out {out} already exists, and may hold captions. Choose another name, or delete it.")


def write_rows(out: Path, rows: Iterator[Row]) -> None:
    """Writes at least one row, whole or not at all. The rows all have the same keys, and text for their values."""
    writers = {".jsonl": _write_lines, ".json": _write_list, ".csv": _write_csv, ".parquet": _write_parquet}
    with atomic_file(out) as file:
        writers[out.suffix.lower()](file, rows)


def _write_lines(file: IO[bytes], rows: Iterable[Row]) -> None:
    file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)


def _write_list(file: IO[bytes], rows: Iterable[Row]) -> None:
    file.writelines(f"{',' if number else '['}\n{json.dumps(row)}".encode() for number, row in enumerate(rows))
    file.write(b"\n]\n")


def _write_csv(file: IO[bytes], rows: Iterator[Row]) -> None:
    file.write(codecs.BOM_UTF8)  # or Excel would not take it for UTF-8
    first, text = next(rows), io.TextIOWrapper(file, "utf-8", newline="")  # type: ignore[type-var]
    writer = csv.DictWriter(text, first)
    writer.writeheader()
    for row in chain([first], rows):
        # An apostrophe would change a path. A leading "./" keeps it from being a formula, and names the same file.
        path = row["image"] if as_text(row["image"]) == row["image"] else f"./{row['image']}"
        writer.writerow({key: as_text(value) for key, value in row.items()} | {"image": path})
    text.detach()


def _write_parquet(file: IO[bytes], rows: Iterator[Row]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    tables = map(pa.Table.from_pylist, iter(lambda: list(islice(rows, ROWS_AT_ONCE)), []))
    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)

"""Reads Parquet files."""

from pathlib import Path
from typing import Any

from tbps.datasets.columns import Table, column_key, role_of
from tbps.errors import UserError, first_line


def damaged(path: Path, error: Exception) -> UserError:
    """The error for a file that Arrow cannot read."""
    return UserError(f"Cannot read the Parquet file {path}: {first_line(error).rstrip('.')}. Write or copy it again.")


def open_parquet(path: Path) -> Any:
    """The file, of which only the description has been read."""
    import pyarrow.parquet  # slow to import

    try:
        return pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise damaged(path, error) from None


def read_parquet(path: Path) -> Table:
    """All the rows of a small file."""
    import pyarrow

    try:
        return as_table(path, open_parquet(path).read())
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(path, error) from None


def as_table(path: Path, rows: Any) -> Table:
    """The rows of an Arrow table."""
    keys = [column_key(name) for name in rows.schema.names]
    if twice := [key for key in keys if role_of(key) and keys.count(key) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]}. Keep one, or number them, as in caption 2.")
    for key, field in zip(keys, rows.schema, strict=True):
        if key == "image" and str(field.type).startswith("struct"):
            raise UserError(f"{path} holds the images themselves. Save them as files, and give their paths instead.")
    found = [(f"record {number}", row) for number, row in enumerate(rows.rename_columns(keys).to_pylist(), 1)]
    return Table(found, dict(zip(keys, rows.schema.names, strict=True)))

"""Reads Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from tbps.datasets.columns import Table, header_keys
from tbps.utils.errors import UserError, first_line

ROWS_AT_ONCE = 100_000


@contextmanager
def opened_parquet(path: Path) -> Iterator["pa.parquet.ParquetFile"]:
    """The file, of which only the description has been read."""
    from pyarrow.parquet import ParquetFile  # slow to import

    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = first_line(error).rstrip(".")
        raise UserError(f"Cannot read the Parquet file {path}: {reason}. Write or copy it again.") from None


def read_parquet(path: Path) -> Iterator[Table]:
    """Its columns stay Arrow's."""
    with opened_parquet(path) as file:
        schema, done = file.schema_arrow, 0
        keys = header_keys(path, schema.names)
        if "image" in keys and pa.types.is_struct(schema.field(keys.index("image")).type):
            raise UserError(f"{path} holds the images themselves. Save them as files, and give their paths instead.")
        for batch in file.iter_batches(ROWS_AT_ONCE, use_threads=False):
            batch.validate(full=True)
            headers, columns = dict(zip(keys, schema.names, strict=True)), dict(zip(keys, batch.columns, strict=True))
            yield Table("record", range(done + 1, done + len(batch) + 1), headers, columns)
            done += len(batch)

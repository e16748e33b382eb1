"""Reads a large Parquet, JSON Lines or CSV file with Arrow, some thousands of rows at a time.

A row that is in its usual form never becomes a Python object. Any other goes through `parse_row`, as the rows of a
small file do, so both ways give the same records.
"""

import posixpath
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbps import limits
from tbps.datasets.columns import (
    SOURCE_COLUMN,
    SPLIT_NAMES,
    Table,
    choose_columns,
    column_key,
    describe_columns,
    named_keys,
    standard_row,
)
from tbps.datasets.json_tables import read_json
from tbps.datasets.parquet import as_table, open_parquet
from tbps.datasets.record_table import SPLIT_CODES
from tbps.datasets.records import Fault, is_model_labelled, parse_row
from tbps.datasets.sheets import IMAGE_NAME, find_header
from tbps.datasets.strings import AT_ONCE, to_array
from tbps.errors import UserError

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".csv", ".tsv")
SAMPLE_ROWS = 5_000  # the columns are chosen by these
BLOCK_BYTES = 2**22
ROWS = pa.schema(
    {
        "path": pa.large_binary(),
        "identity": pa.large_binary(),
        "split": pa.int8(),
        "model_labelled": pa.bool_(),
        "captions": pa.list_(pa.large_binary()),
    }
)


class Irregular(Exception):
    """Only the reader for small files can make sense of this one."""


def _irregular(message: str) -> None:
    raise Irregular(message)


def read_large_file(
    path: Path,
    file_split: str,
    prefix: str,
    columns: Mapping[str, str],
    notes: list[str],
    faults: list[Fault],
    warnings: list[Fault],
) -> Iterator[pa.RecordBatch]:
    """The sound rows, with the columns of `ROWS`. `prefix` is the folder that their paths start from."""
    suffix = path.suffix.lower()
    reader = _Parquet(path) if suffix == ".parquet" else (_Csv if suffix.endswith("sv") else _JsonLines)(path, columns)
    if "captions_bt" in reader.sample.headers:
        raise Irregular("it has back-translations")
    chosen = choose_columns(path, reader.sample, columns)
    notes.append(f"{path.name}: {describe_columns(reader.sample, chosen)}")
    keys = {key for keys in chosen.values() for key in keys} | ({SOURCE_COLUMN} & reader.sample.headers.keys())
    done = 0
    for batch in reader.batches(sorted(keys)):
        rows, is_usual = _usual_rows(batch, chosen, file_split, prefix)
        parsed, others = {}, np.flatnonzero(~is_usual)
        for number, row in zip(others.tolist(), batch.take(others).to_pylist(), strict=True):
            place = f"{path}, record {done + number + 1}"
            try:
                record, blanks = parse_row(row := standard_row(row, chosen), file_split)
            except UserError as error:
                faults.append(Fault("bad_record", f"{place} {error}"))
                continue
            if blanks:
                warnings.append(Fault("empty_caption", f"{place} has an empty caption, which is left out."))
            name = posixpath.normpath(posixpath.join(prefix, record.path))
            texts = to_array([name, record.identity, *record.captions]).to_pylist()
            values = (*texts[:2], SPLIT_CODES.index(record.split), is_model_labelled(row), texts[2:])
            parsed[number] = dict(zip(ROWS.names, values, strict=True))
        if len(others):
            both = pa.concat_batches([rows.filter(is_usual), pa.RecordBatch.from_pylist([*parsed.values()], ROWS)])
            rows = both.take(np.argsort([*np.flatnonzero(is_usual), *parsed]))
        done += len(batch)
        yield rows


def _usual_rows(
    batch: pa.RecordBatch, chosen: Mapping[str, list[str]], file_split: str, prefix: str
) -> tuple[pa.RecordBatch, np.ndarray]:
    """Every row as `parse_row` would give it if the row were in its usual form, and whether it is."""
    usual = np.full(len(batch), all(len(chosen[role]) <= 1 for role in ("image", "id", "split")))

    def cells(keys: list[str]) -> pa.Array:
        kind = batch[keys[0]].type if keys and keys[0] in batch.schema.names else None
        if kind and (_is_text(kind) or pa.types.is_integer(kind)):
            return pc.utf8_trim_whitespace(batch[keys[0]].cast(pa.string())).fill_null("")
        usual[:] &= kind is None
        return pa.repeat("", len(batch))

    paths, identities, splits = (cells(chosen[role]) for role in ("image", "id", "split"))
    usual &= ~_matches(paths, r"[\\\x00]|//|(^|/)\.\.?(/|$)|/$|^$" + ("|^/" if prefix else ""))
    usual &= ~pc.ends_with(identities, ".0").to_numpy(False)
    names = {**SPLIT_NAMES, "": file_split}
    places = pc.index_in(pc.ascii_lower(splits), pa.array(names)).fill_null(-1).to_numpy()
    usual &= places >= 0
    captions, has_usual_captions = _captions(batch, chosen["caption"])
    rows = [
        pc.binary_join_element_wise(prefix, paths, "/") if prefix else paths,
        identities,
        pa.array(np.array([SPLIT_CODES.index(split) for split in names.values()], np.int8)[places]),
        pc.starts_with(cells([SOURCE_COLUMN]), "model", ignore_case=True),
        captions,
    ]
    return pa.record_batch(rows, ROWS.names).cast(ROWS), usual & has_usual_captions


def _captions(batch: pa.RecordBatch, keys: list[str]) -> tuple[pa.Array, np.ndarray]:
    """Each row's list of captions, and whether those are in their usual form."""
    columns, count = [batch[key] for key in keys], len(batch)
    is_list = pa.types.is_list(kind := columns[0].type) or pa.types.is_large_list(kind)
    if len(keys) == 1 and is_list and _is_text(kind.value_type):
        texts, counts = columns[0].flatten(), pc.list_value_length(columns[0]).fill_null(0).to_numpy()
    elif all(_is_text(column.type) for column in columns) and not {"caption", "captions"} <= set(keys):
        texts, counts = pa.concat_arrays([one.cast(pa.string()) for one in columns]), np.full(count, len(keys))
        texts = texts.take(np.arange(len(texts)).reshape(-1, count).T.flatten())
    else:
        texts, counts = pa.array([], pa.string()), np.zeros(count, int)
    texts = pc.utf8_trim_whitespace(texts.cast(pa.string())).fill_null("")
    lengths = pc.binary_length(texts).to_numpy()
    unusual = (lengths == 0) | (lengths > limits.CAPTION_CHARACTERS) | _matches(texts, r"^\[|\x{A0}")
    usual = counts > 0
    usual[np.repeat(np.arange(count), counts)[unusual]] = False
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(counts)).astype(np.int32), texts), usual


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(False)


def _by_key(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.rename_columns([column_key(name) for name in batch.schema.names])


def _first_lines(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return list(islice(iter(lambda: file.readline(BLOCK_BYTES), ""), SAMPLE_ROWS))


class _Parquet:
    def __init__(self, path: Path) -> None:
        self._file = open_parquet(path)
        first = next(self._file.iter_batches(SAMPLE_ROWS), None)
        self.sample = as_table(path, first or self._file.schema_arrow.empty_table())

    def batches(self, keys: list[str]) -> Iterator[pa.RecordBatch]:
        names = [name for name in self._file.schema_arrow.names if column_key(name) in keys]
        return map(_by_key, self._file.iter_batches(AT_ONCE, columns=names, use_threads=False))


class _JsonLines:
    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        self._path, text = path, "".join(_first_lines(path))
        if not text.lstrip().startswith("{"):
            raise Irregular("it does not have one record a line")
        self.sample = read_json(path, text, set[str]().union(*named_keys(columns).values()), _irregular)

    def batches(self, keys: list[str]) -> Iterator[pa.RecordBatch]:
        from pyarrow import json

        def kind(key: str) -> pa.DataType:
            found = pa.array([row.get(key) for _, row in self.sample.rows]).type
            return pa.string() if pa.types.is_null(found) else found

        late = [key for key in ("id", "split", SOURCE_COLUMN) if key not in self.sample.headers]
        schema = pa.schema({self.sample.headers.get(key, key): kind(key) for key in (*keys, *late)})
        options = json.ParseOptions(schema, unexpected_field_behavior="ignore")
        for batch in json.open_json(self._path, json.ReadOptions(False, BLOCK_BYTES), options):
            if started := [key for key in late if batch[key].null_count < len(batch)]:
                raise Irregular(f"only some of its records have the key {started[0]}")
            yield _by_key(batch)


class _Csv:
    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        self._path, lines = path, _first_lines(path)
        if not lines:
            raise UserError(f"{path} is empty. Copy or download it again.")
        self._above, self._delimiter, header = find_header(path, lines, columns)
        self._keys = [column_key(cell) for cell in header]
        if len(set(self._keys)) < len(header):
            raise Irregular("two of its columns have the same name")
        rows = next(self.batches(self._keys), pa.record_batch({}))[:SAMPLE_ROWS].to_pylist()
        self.sample = Table([("", row) for row in rows], dict(zip(self._keys, map(str.strip, header), strict=True)))

    def batches(self, keys: list[str]) -> Iterator[pa.RecordBatch]:
        from pyarrow import csv

        options: list[Any] = [
            csv.ReadOptions(use_threads=False, block_size=BLOCK_BYTES, skip_rows=self._above, column_names=self._keys),
            csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=True),
            csv.ConvertOptions(include_columns=keys, column_types=dict.fromkeys(keys, pa.string())),
        ]
        for batch in csv.open_csv(self._path, *options):
            cells = pa.concat_arrays(batch.columns)
            if _matches(cells, rf'^ +"|\r|(?is)\n.*{IMAGE_NAME}').any():
                raise Irregular("it has spaces before a quote, or a quote that spans several rows")
            trimmed = [pc.utf8_trim_whitespace(column) for column in batch.columns]
            is_blank = np.all([pc.binary_length(column).to_numpy() == 0 for column in trimmed], axis=0)
            as_key = pc.replace_substring_regex(pc.utf8_lower(trimmed[0]), r"[\s-]+", "_")
            if pc.any(pc.equal(as_key, keys[0])).as_py():
                raise Irregular("it repeats its header")
            if not is_blank.all():
                yield batch.filter(~is_blank)

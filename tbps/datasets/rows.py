"""Checks a table's rows, and brings them into one form.

Arrow handles the rows that are in their usual form, many thousands at a time. Any other goes through `parse_row`.
"""

import posixpath
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbps.datasets.columns import SOURCE_COLUMN, SPLIT_NAMES, Chosen, Column, Table, standard_row
from tbps.datasets.record_table import SPLIT_CODES
from tbps.datasets.row_parsing import is_model_labelled, parse_row
from tbps.datasets.strings import to_array
from tbps.utils import limits
from tbps.utils.errors import UserError

TEXTS = pa.list_(pa.large_binary())
ROWS = pa.schema(
    {
        "path": pa.large_binary(),
        "identity": pa.large_binary(),
        "split": pa.int8(),
        "model_labelled": pa.bool_(),
        "captions": TEXTS,
        "paraphrases": TEXTS,  # null where a row has none
        "number": pa.int32(),  # its place in its file
    }
)


class EmptyCaption(UserError):
    """One of a row's captions is blank. The row is kept with the others."""


def sound_rows(
    table: Table, chosen: Chosen, file_split: str, prefix: str, report: Callable[[int, UserError], None]
) -> pa.RecordBatch:
    """With the columns of `ROWS`. `prefix` is the folder that the paths start from.

    `report` is given the number of each row that is faulty, and what is wrong with it.
    """
    rows, is_usual = _usual_rows(table, chosen, file_split, prefix)
    parsed, others = {}, np.flatnonzero(~is_usual).tolist()
    for place, row in zip(others, table.rows(others), strict=True):
        try:
            record, blanks = parse_row(row := standard_row(row, chosen), file_split)
        except UserError as error:
            report(table.numbers[place], error)
            continue
        if blanks:
            report(table.numbers[place], EmptyCaption("has an empty caption, which is left out."))
        path = posixpath.normpath(posixpath.join(prefix, record.path))
        parsed[place] = {
            "path": path.encode(errors="surrogatepass"),
            "identity": record.identity.encode(errors="surrogatepass"),
            "split": SPLIT_CODES.index(record.split),
            "model_labelled": is_model_labelled(row),
            "captions": to_array(record.captions).to_pylist(),
            "paraphrases": record.paraphrases and to_array(record.paraphrases).to_pylist(),
            "number": table.numbers[place],
        }
    if not others:
        return rows
    both = pa.concat_batches([rows.filter(is_usual), pa.RecordBatch.from_pylist([*parsed.values()], ROWS)])
    return both.take(np.argsort([*np.flatnonzero(is_usual), *parsed]))


def _usual_rows(table: Table, chosen: Chosen, file_split: str, prefix: str) -> tuple[pa.RecordBatch, np.ndarray]:
    """Every row as `parse_row` would give it if the row were in its usual form, and whether it is."""
    count, has_one_each = len(table.numbers), all(len(chosen[role]) <= 1 for role in ("image", "id", "split"))
    usual = np.full(count, has_one_each and "captions_bt" not in table.columns)

    def cells(keys: list[str]) -> pa.Array:
        column = _as_array(table.columns[keys[0]]) if keys and keys[0] in table.columns else pa.nulls(count)
        if _is_text(column.type) or pa.types.is_integer(column.type):
            return pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")
        usual[:] &= column.is_null().to_numpy(False)
        return pa.repeat("", count)

    paths, identities, splits = (cells(chosen[role]) for role in ("image", "id", "split"))
    usual &= ~_matches(paths, r"[\\\x00]|//|(^|/)\.\.?(/|$)|/$|^$" + ("|^/" if prefix else ""))
    usual &= ~pc.ends_with(identities, ".0").to_numpy(False)
    names = {**SPLIT_NAMES, "": file_split}
    places = pc.index_in(pc.ascii_lower(splits), pa.array(names)).fill_null(-1).to_numpy()
    usual &= places >= 0
    captions, has_usual_captions = _captions(table, chosen["caption"])
    rows = [
        pc.binary_join_element_wise(prefix, paths, "/") if prefix else paths,
        identities,
        pa.array(np.array([SPLIT_CODES.index(split) for split in names.values()], np.int8)[places]),
        pc.starts_with(cells([SOURCE_COLUMN]), "model", ignore_case=True),
        captions,
        pa.nulls(count, TEXTS),
        pa.array(np.asarray(table.numbers)),
    ]
    return pa.record_batch(rows, ROWS.names).cast(ROWS), usual & has_usual_captions


def _captions(table: Table, keys: list[str]) -> tuple[pa.Array, np.ndarray]:
    """Each row's list of captions, and whether those are in their usual form."""
    count = len(table.numbers)
    columns = [_as_array(table.columns.get(key, [None] * count)) for key in keys] or [pa.nulls(count)]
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


def _as_array(column: Column) -> pa.Array:
    """Values of mixed kinds, which Arrow would convert or refuse, become true. That is no usual form of anything."""
    if not isinstance(column, pa.Array):
        if len(kinds := set(map(type, column)) - {type(None)}) <= 1 and kinds <= {str, int, list}:
            with suppress(pa.ArrowException, UnicodeError, OverflowError):
                if isinstance(converted := pa.array(column), pa.Array):  # past 2 GiB, it comes in chunks
                    return converted
        return pa.array([None if value is None else True for value in column], pa.bool_())
    return column


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(False)

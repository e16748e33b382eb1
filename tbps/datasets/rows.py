"""The one check of a row. It turns cells of any kind into a table of records, many thousands at a time."""

import ast
import json
import posixpath
import re
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from tbps.datasets import Fault
from tbps.datasets.columns import (
    NEEDED,
    OWN_NAMES,
    PARAPHRASE_COLUMN,
    SOURCE_COLUMN,
    SPLIT_NAMES,
    Cells,
    RawRows,
    as_list,
    cell_text,
    column_key,
    identity_text,
)
from tbps.datasets.records import BYTES, SPLIT_CODES, PackedStrings, RecordTable, text_lengths, to_bytes
from tbps.utils import UserError, limits

PER_CAPTION = 0.9  # a field is the captions' own if this share of its cells are lists with an entry for each
LIST_ITEM = re.compile(r"""(?:(?P<text>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|nan|NaN|None|null)\s*,?""")


def check_rows(
    raw: RawRows, file_split: str, folder: str, fields: Sequence[str] = (), *, needs_captions: bool = True
) -> tuple[RecordTable, np.ndarray, list[Fault]]:
    """Gives a record for each row, says which are sound, and lists the first fault of each row that has any.

    `file_split` is for the rows that name no split, and `folder` is the file's `Layout.image_prefix`. A row whose only
    fault is an "empty_caption" counts as sound.
    """
    written_paths = _first_text(raw, raw.roles["image"])
    paths = PackedStrings(tidy_paths(written_paths))
    ids = _column(raw, raw.roles["id"][0]) if raw.roles["id"] else pa.nulls(len(raw))
    split_names = _first_text(raw, raw.roles["split"])
    captions, caption_rows = _flat_texts(raw, raw.roles["caption"])
    given, given_rows = _flat_texts(raw, [PARAPHRASE_COLUMN])
    paraphrases = _beside(caption_rows, given, given_rows)
    lengths = text_lengths(captions)
    is_filled = lengths > 0
    longest = np.zeros(len(raw), np.int64)
    np.maximum.at(longest, caption_rows, np.maximum(lengths, text_lengths(paraphrases)) * is_filled)
    count_by_row = partial(np.bincount, minlength=len(raw))
    is_model_labelled = pc.starts_with(_first_text(raw, [SOURCE_COLUMN]), "model", ignore_case=True)
    records = RecordTable(
        paths=PackedStrings(tidy_paths(paths.under(folder).array())) if folder else paths,
        names=PackedStrings(_rewritten(_as_text(ids), r"\.0$", identity_text)),
        identities=np.arange(len(raw)),
        splits=_split_codes(split_names, file_split),
        model_labelled=np.asarray(is_model_labelled),
        has_paraphrases=count_by_row(given_rows) > 0,
        caption_counts=count_by_row(caption_rows[is_filled]).astype(np.int32),
        captions=PackedStrings(_filtered(captions, is_filled)),
        paraphrases=PackedStrings(_filtered(paraphrases, is_filled)),
        fields=PackedStrings(_filtered(_packed_fields(raw, fields, caption_rows), is_filled)),
    )

    are_not_text = count_by_row(np.append(caption_rows[captions.is_null()], given_rows[given.is_null()])) > 0
    are_too_long = longest > limits.CAPTION_CHARACTERS
    shorten = f"Shorten it to the limit of {limits.CAPTION_CHARACTERS:,}."
    rules = [  # the rows that break each, the kind of that fault, and its message
        (_matches(written_paths, r"^$|\x00"), "no_path", f"has no image path. Each record needs {NEEDED}."),
        (are_not_text, "bad_caption", "has a caption that is not text. Give one string, or a list of strings."),
        ((longest == 0) & needs_captions, "no_caption", "({path}) has no caption. Write one, or remove the record."),
        (are_too_long, "long_caption", "({path}) has a caption of {longest:,} characters. " + shorten),
        (records.splits < 0, "bad_split", "({path}) has the unknown split {split!r}. Use train, val or test."),
        (_are_nested(ids), "bad_id", "({path}) has an id that is neither text nor a number. Give it one of those."),
        (count_by_row(caption_rows[~is_filled]) > 0, "empty_caption", "has an empty caption, which is left out."),
    ]
    is_broken = np.array([rows for rows, _, _ in rules])
    faults = []
    for row in np.flatnonzero(is_broken.any(0)).tolist():
        _, kind, message = rules[is_broken[:, row].argmax()]
        message = message.format(path=records.paths[row], split=PackedStrings(split_names)[row], longest=longest[row])
        faults.append(Fault(kind, f"{raw.place(row)} {message}"))
    return records, is_broken[:-1].sum(0) == 0, faults


def check_fields(names: Sequence[str], records: RecordTable) -> None:
    """Refuses a field that some pair lacks, or whose values are not all of one kind."""
    first: dict[str, tuple[str, np.integer]] = {}  # each field's kind, and an image that has it
    for image, text in zip(np.repeat(np.arange(len(records)), records.caption_counts), records.fields, strict=True):
        for name, value in (dict.fromkeys(names) | dict(ChainMap(*json.loads(text or "[]")))).items():
            if value in (None, "") or value != value:
                fix = "Check --fields. Each training row needs one value, or a list with one for each caption."
                raise UserError(f"The field {name!r} is missing for {records.paths[image]}. {fix}")
            kind, other = first.setdefault(name, (_kind(value), image))
            if _kind(value) != kind:
                kinds = f"{kind} for {records.paths[other]}, but {_kind(value)} for {records.paths[image]}"
                raise UserError(f"The field {name!r} is of mixed kinds: {kinds}. Give every row the same kind.")


def _kind(value: object) -> str:
    inner = " or ".join(sorted(set(map(_kind, value)))) if isinstance(value, list) else ""
    if isinstance(value, list) and "number" in inner:  # they become a tensor, so their length counts
        return f"{len(value)} times {inner}"
    return {"str": "text", "list": "a list", "dict": "a table"}.get(type(value).__name__, "a number")


# From cells to text. Arrow converts a column of one plain kind at once, and Python any other cell by cell.


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null())


def _is_list_of_text(kind: pa.DataType) -> bool:
    return (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and _is_text(kind.value_type)


def _column(raw: RawRows, key: str) -> Cells:
    """Gives a column as an Arrow array if it is all text, all whole numbers or all lists of text, or else as a list."""
    array = cells = raw.cells(key)
    if not isinstance(cells, pa.Array) and set(map(type, cells)) - {NoneType} in ({str}, {int}, {list}):
        with suppress(pa.ArrowException, UnicodeError, OverflowError):
            array = pa.array(cells)  # past 2 GiB, this is no Array but comes in chunks
    is_plain = isinstance(array, pa.Array) and (
        _is_text(array.type) or pa.types.is_integer(array.type) or _is_list_of_text(array.type)
    )
    return array if is_plain else as_list(cells)


def _as_text(cells: Cells) -> pa.Array:
    """Applies `cell_text` to a column."""
    if isinstance(cells, pa.Array) and not _is_list_of_text(cells.type):
        return pc.utf8_trim_whitespace(cells.cast(pa.large_string())).fill_null("").cast(BYTES)
    return to_bytes(map(cell_text, as_list(cells)))


def _first_text(raw: RawRows, keys: list[str]) -> pa.Array:
    """Gives each row's first text among these columns, or ""."""
    texts = _as_text(_column(raw, keys[0]) if keys else pa.nulls(len(raw)))
    return pc.if_else(text_lengths(texts) > 0, texts, _first_text(raw, keys[1:])) if keys[1:] else texts


def _filtered(texts: pa.Array, is_kept: np.ndarray) -> pa.Array:
    return texts if is_kept.all() else texts.filter(is_kept)  # which would copy them


def _matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))


def _rewritten(texts: pa.Array, pattern: str, rewrite: Callable[[str], str]) -> pa.Array:
    """Applies a Python function to just the texts that match the pattern, which as a rule are few."""
    if not (needs_it := _matches(texts, pattern)).any():
        return texts
    return pc.replace_with_mask(texts, needs_it, to_bytes(map(rewrite, PackedStrings(texts.filter(needs_it)))))


def tidy_paths(paths: pa.Array) -> pa.Array:
    """Gives the paths with forward slashes, and without needless parts such as `./`."""
    return _rewritten(paths, r"\\|//|(^|/)\.\.?(/|$)|/$", lambda path: posixpath.normpath(path.replace("\\", "/")))


def _split_codes(names: pa.Array, file_split: str) -> np.ndarray:
    """Gives each split's place in `SPLIT_CODES`, or -1 for an unknown one."""
    known = {**SPLIT_NAMES, "": file_split}
    places = pc.index_in(pc.ascii_lower(names.view(pa.large_string())), pa.array(known)).fill_null(-1).to_numpy()
    return np.array([*map(SPLIT_CODES.index, known.values()), -1], np.int8)[places]


def _are_nested(cells: Cells) -> np.ndarray:
    if isinstance(cells, pa.Array):
        return np.asarray(cells.is_valid()) & _is_list_of_text(cells.type)
    return np.array([isinstance(cell, list | dict) for cell in cells])


def _flat_texts(raw: RawRows, keys: list[str]) -> tuple[pa.Array, np.ndarray]:
    """Gives the captions in these columns, blank ones included, and the row of each. One that is not text is null."""
    own_names = [key for key in OWN_NAMES["caption"] if key in keys]
    keys = own_names if len(own_names) == len(keys) else keys
    add_up = len(keys) > 1 and keys != own_names  # "caption 1" and "caption 2" do, but "caption" yields to "captions"
    texts, rows = _unfolded(_column(raw, keys[0]) if keys else pa.nulls(0), may_spell_lists=not add_up)
    for key in keys[1:]:
        more_texts, more_rows = _unfolded(_column(raw, key), may_spell_lists=not add_up)
        is_used = add_up | ~np.isin(more_rows, rows)
        rows = np.append(rows, more_rows[is_used])
        texts = pa.concat_arrays([texts, more_texts.filter(is_used)]).take(np.argsort(rows, kind="stable"))
        rows.sort()
    texts = _rewritten(texts, "^N/?A$", lambda _: "")  # as R saves a missing caption, and as people type one
    return _rewritten(texts, "\N{NO-BREAK SPACE}", lambda text: text.replace("\N{NO-BREAK SPACE}", " ")), rows


def _unfolded(cells: Cells, may_spell_lists: bool) -> tuple[pa.Array, np.ndarray]:
    """Gives the texts in one column, and the row of each. A cell holds a text, a list of them, or nothing."""
    rows = np.arange(len(cells))
    if isinstance(cells, pa.Array) and _is_list_of_text(cells.type):
        return _as_text(cells.flatten()), np.repeat(rows, pc.list_value_length(cells).fill_null(0))
    if isinstance(cells, pa.Array) and _is_text(cells.type):
        texts = _as_text(cells)
        if not _matches(texts, r"^\[['\"\]]").any():  # no cell spells a list
            is_filled = pc.binary_length(cells.cast(pa.large_string())).fill_null(0).to_numpy() > 0
            return _filtered(texts, is_filled), rows[is_filled]
    # NaN, which is pandas's blank, does not equal itself.
    lists = [_as_captions(cell, may_spell_lists) if cell and cell == cell else [] for cell in as_list(cells)]
    values = [value for one in lists for value in one]
    is_text = pa.array([isinstance(value, str | None) for value in values], pa.bool_())
    return pc.if_else(is_text, _as_text(values), None), np.repeat(rows, list(map(len, lists)))


def _as_captions(cell: object, may_spell_list: bool) -> list[object]:
    if may_spell_list and isinstance(cell, str) and cell.lstrip().startswith(("['", '["', "[]")):
        with suppress(ValueError):  # a list that was saved into one cell, as JSON or else by Python
            return from_json(cell, allow_inf_nan=False) or [""]
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            # NumPy writes no commas between the items, and nan and null have to become None.
            cell = ast.literal_eval(LIST_ITEM.sub(lambda item: f"{item['text']},", cell.strip())) or ""
    return cell if isinstance(cell, list) else [cell]


def _beside(caption_rows: np.ndarray, paraphrases: pa.Array, paraphrase_rows: np.ndarray) -> pa.Array:
    """Gives each caption the paraphrase that has the same place in the same row, or ""."""
    if not len(paraphrases):
        return pa.repeat(pa.scalar(b"", BYTES), len(caption_rows))
    place_in_row = np.arange(len(caption_rows)) - caption_rows.searchsorted(caption_rows)
    wanted = paraphrase_rows.searchsorted(caption_rows) + place_in_row
    is_past_the_row = wanted >= paraphrase_rows.searchsorted(caption_rows, "right")
    return paraphrases.take(pa.array(wanted, mask=is_past_the_row)).fill_null(b"")


def _packed_fields(raw: RawRows, names: Sequence[str], caption_rows: np.ndarray) -> pa.Array:
    """Gives each caption its entry of `RecordTable.fields`. `check_fields` checks them, once the splits are known."""
    if not names:
        return pa.repeat(pa.scalar(b"", BYTES), len(caption_rows))
    counts = np.bincount(caption_rows, minlength=len(raw)).tolist()
    places = np.arange(len(caption_rows)) - caption_rows.searchsorted(caption_rows)  # within their rows
    pairs: list[tuple[dict[str, object], ...]] = [({}, {}) for _ in caption_rows]
    for name in names:
        cells: Sequence[Any] = as_list(raw.cells(column_key(name)))
        if isinstance(cells, tuple):  # a sheet's, which are all text
            cells = [_spelled_value(str(cell).strip()) for cell in cells]
        fits = [isinstance(cell, list) and len(cell) == count for cell, count in zip(cells, counts, strict=True)]
        is_own = sum(fits) > PER_CAPTION * sum(cell is not None for cell in cells)
        for pair, row, place in zip(pairs, caption_rows.tolist(), places.tolist(), strict=True):
            pair[is_own][name] = (cells[row][place] if fits[row] else None) if is_own else cells[row]
    return to_bytes(json.dumps(pair, default=lambda x: getattr(x, "tolist", x.__str__)()) for pair in pairs)


def _spelled_value(text: str) -> object:
    """Reads the number or the list that a cell spells. Any other text stays as it is."""
    with suppress(ValueError):
        return text if text.startswith('"') else from_json(text)
    return _as_captions(text, True) if text.startswith("['") else text or None

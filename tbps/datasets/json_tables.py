"""Reads JSON, JSON Lines and COCO caption files."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import from_json

from tbps.datasets.columns import NEEDED, NOTE_COLUMNS, Report, Row, Table, column_key, role_of
from tbps.utils.errors import UserError

KEPT = (*NOTE_COLUMNS, "images", "annotations")  # besides the keys that may have a role

Numbered = tuple[int, Any]  # a row's number, and the row


def read_json(path: Path, file: TextIO, at_once: int | None, named: Collection[str], report: Report) -> Iterator[Table]:
    """JSON Lines can be read `at_once` so many lines. `named` are further keys to keep."""

    def as_row(pairs: list[tuple[str, object]]) -> Row:
        # Unused values are dropped as each object is parsed, so that CUHK-PEDES's `processed_tokens` never pile up.
        return {header: value if is_used(header) else None for header, value in pairs}

    @cache
    def is_used(header: str) -> bool:
        return bool(role_of(key := column_key(header))) or key in KEPT or key in named

    decoder = json.JSONDecoder(object_pairs_hook=as_row)
    try:
        for above, lines in _parts(file, at_once) if at_once else [(0, [file.read()])]:
            if not at_once and not re.match(r"\s*\{", lines[0]):
                yield as_table(path, "record", _list(path, lines.pop(), decoder), report)
                continue
            rows = _one_a_line(lines, above) if at_once else None
            rows = rows or list(_values(path, "".join(lines), above, decoder, report))
            if len(rows) == 1 and not above and _is_coco(rows[0][1]):
                yield as_table(path, "annotation", list(_coco(rows[0][1], report, path)), report)
            else:
                yield as_table(path, "line", rows, report)
    except RecursionError:
        raise UserError(
            f"{path} is nested too deeply to be a list of records. Check that it is the right file."
        ) from None


def as_table(path: Path, label: str, rows: list[Numbered], report: Report) -> Table:
    """The table of rows that should each be a dict."""
    for number in (number for number, row in rows if not isinstance(row, dict)):
        report(f"{path}, {label} {number} is not a record. Each needs {NEEDED}.")
    records = {number: row for number, row in enumerate(row for _, row in rows) if isinstance(row, dict)}
    headers, columns = dict[str, str](), dict[str, list[object]]()
    for header in dict.fromkeys(chain.from_iterable(records.values())):
        headers.setdefault(key := column_key(str(header)), header)
        earlier = columns.get(key) or repeat(None)  # under another spelling
        columns[key] = [row.get(header, value) for row, value in zip(records.values(), earlier, strict=False)]
    return Table(label, [rows[place][0] for place in records], headers, columns)


def _parts(file: TextIO, at_once: int) -> Iterator[tuple[int, list[str]]]:
    """Lines up to the start of a record, each time with the number of those above them."""
    above, lines = 0, list[str]()
    for line in file:
        if len(lines) >= at_once and line.startswith("{"):
            yield above, lines
            above, lines = above + len(lines), []
        lines.append(line)
    yield above, lines


def _one_a_line(lines: list[str], above: int) -> list[Numbered] | None:
    """The usual form, which is read several times as fast."""
    with suppress(ValueError):
        return [(number, from_json(line)) for number, line in enumerate(lines, above + 1) if line.strip()]
    return None


def _malformed(path: Path, error: json.JSONDecodeError, above: int = 0) -> str:
    return (
        f"{path} is not valid JSON at line {above + error.lineno}, column {error.colno}: {error.msg}. "
        "Correct it there, or download the file again."
    )


def _list(path: Path, text: str, decoder: json.JSONDecoder) -> list[Numbered]:
    try:
        rows = decoder.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(_malformed(path, error)) from None
    if not isinstance(rows, list):
        raise UserError(f"{path} must hold a list of records, each with {NEEDED}.")
    return list(enumerate(rows, 1))


def _values(path: Path, text: str, above: int, decoder: json.JSONDecoder, report: Report) -> Iterator[Numbered]:
    next_value, next_line = re.compile(r"\S"), re.compile(r"^\{", re.MULTILINE)
    line, start, end, failures = above + 1, 0, 0, 0
    while found := next_value.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if (failures := failures + 1) > 100:  # each error counts the lines from the top again
                raise UserError(_malformed(path, error, above)) from None
            report(_malformed(path, error, above))
            end = following.start() if (following := next_line.search(text, start + 1)) else len(text)
        else:
            yield line, row


def _is_coco(content: object) -> bool:
    parts = [_by_key(content).get(name) for name in ("images", "annotations")] if isinstance(content, dict) else [None]
    return all(isinstance(part, list) and all(isinstance(item, dict) for item in part) for part in parts)


def _by_key(row: Row) -> Row:
    return {column_key(header): value for header, value in row.items()}


def _coco(content: Row, report: Report, path: Path) -> Iterator[Numbered]:
    """COCO's `id` and `image_id` only link a caption to its image. Neither is a person."""
    images = {str(image.get("id")): image for image in map(_by_key, _by_key(content)["images"])}
    for number, annotation in enumerate(map(_by_key, _by_key(content)["annotations"]), 1):
        if image := images.get(str(annotation.get("image_id"))):
            row = image | annotation
            yield number, {key: value for key, value in row.items() if key not in ("id", "image_id")}
        else:
            report(f"{path}, annotation {number} has an image_id that is not among its images. Correct or remove it.")

"""Reads JSON, JSON Lines and COCO caption files."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from tbps.datasets.columns import NEEDED, NOTE_COLUMNS, Row, Table, column_key, role_of
from tbps.errors import UserError

KEPT = (*NOTE_COLUMNS, "images", "annotations")  # besides the keys that may have a role


def read_json(path: Path, text: str, named: Collection[str], report: Callable[[str], None]) -> Table:
    """`named` are further keys to keep. A faulty record is passed to `report`, and reading goes on."""
    headers: dict[str, str] = {}

    def as_row(pairs: list[tuple[str, Any]]) -> Row:
        # Unused values are dropped as each object is parsed, so that CUHK-PEDES's `processed_tokens` never pile up.
        row = {}
        for header, value in pairs:
            headers.setdefault(key := column_key(header), header)
            row[key] = value if role_of(key) or key in KEPT or key in named else None
        return row

    decoder, table = json.JSONDecoder(object_pairs_hook=as_row), Table()
    try:
        rows = list(_lines(path, text, decoder, report) if re.match(r"\s*\{", text) else _list(path, text, decoder))
    except RecursionError:
        raise UserError(
            f"{path} is nested too deeply to be a list of records. Check that it is the right file."
        ) from None
    if len(rows) == 1 and _is_coco(rows[0][1]):
        rows = list(_coco(rows[0][1], report, path))
    for place, row in rows:
        if isinstance(row, dict):
            table.rows.append((place, row))
        else:
            report(f"{path}, {place} is not a record. Each needs {NEEDED}.")
    table.headers = {key: headers[key] for key in dict.fromkeys(key for _, row in table.rows for key in row)}
    return table


def _malformed(path: Path, error: json.JSONDecodeError) -> str:
    return (
        f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
        "Correct it there, or download the file again."
    )


def _list(path: Path, text: str, decoder: json.JSONDecoder) -> Iterator[tuple[str, Any]]:
    try:
        rows = decoder.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(_malformed(path, error)) from None
    if not isinstance(rows, list):
        raise UserError(f"{path} must hold a list of records, each with {NEEDED}.")
    return ((f"record {number}", row) for number, row in enumerate(rows, 1))


def _lines(
    path: Path, text: str, decoder: json.JSONDecoder, report: Callable[[str], None]
) -> Iterator[tuple[str, Any]]:
    next_value, next_line = re.compile(r"\S"), re.compile(r"^\{", re.MULTILINE)
    line, start, end, failures = 1, 0, 0, 0
    while found := next_value.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            if (failures := failures + 1) > 100:  # each error counts the lines from the top again
                raise UserError(_malformed(path, error)) from None
            report(_malformed(path, error))
            end = following.start() if (following := next_line.search(text, start + 1)) else len(text)
        else:
            yield f"line {line}", row


def _is_coco(content: Any) -> bool:
    parts = [content.get(name) for name in ("images", "annotations")] if isinstance(content, dict) else [None]
    return all(isinstance(part, list) and all(isinstance(item, dict) for item in part) for part in parts)


def _coco(content: Row, report: Callable[[str], None], path: Path) -> Iterator[tuple[str, Row]]:
    """COCO's `id` and `image_id` only link a caption to its image. Neither is a person."""
    images = {str(image.get("id")): image for image in content["images"]}
    for number, annotation in enumerate(content["annotations"], 1):
        if image := images.get(str(annotation.get("image_id"))):
            row = image | annotation
            yield f"annotation {number}", {key: value for key, value in row.items() if key not in ("id", "image_id")}
        else:
            report(f"{path}, annotation {number} has an image_id that is not among its images. Correct or remove it.")

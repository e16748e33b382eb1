"""Matches as a table, and as a contact sheet."""

import io
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont, ImageOps

from tbps.errors import UserError
from tbps.footage.times import clock
from tbps.search.items import Match
from tbps.search.pictures import read_picture
from tbps.utils.spreadsheets import csv_bytes

CELL = (96, 224)
SHEET_COLUMNS = 10
SHEET_IMAGES = 500
LINE = 16  # pixels
LABELLED_WIDTH = 150
CSV_DETAILS = ("taken", "seen_from", "seen_to", "track", "frame", "time", "start", "end")


def shown_name(match: Match) -> str:
    """The match's file, from the indexed folder on."""
    return (match.item.file.name if match.item else os.fsencode(match.path)).decode(errors="replace")


def describe_query(text: str, like: Sequence[Any], unlike: Sequence[Any], **filters: Any) -> str:
    """A query in one line, for a table or a sheet."""
    parts = [text.strip(), *(f"like {one}" for one in like), *(f"unlike {one}" for one in unlike)]
    return "; ".join(filter(None, [*parts, *(f"{name} {value}" for name, value in filters.items() if value)]))


def matches_csv(answers: Sequence[tuple[str, Sequence[Match]]]) -> bytes:
    """A row for each match of each query."""
    rows: list[Sequence[Any]] = [
        ("query", "rank", "number", "score", "path", *CSV_DETAILS, "left", "top", "right", "bottom")
    ]
    for query, matches in answers:
        for rank, match in enumerate(matches, 1):
            details, box = map(match.details().get, CSV_DETAILS), match.box or [None] * 4
            rows.append((query, rank, match.number, round(match.score, 6), match.path, *details, *box))
    return csv_bytes(rows)


def sheet_format(path: Path) -> str:
    """Pillow's name for the format that a sheet's file name asks for."""
    if (kind := Image.registered_extensions().get(path.suffix.lower())) not in ("PNG", "JPEG", "WEBP"):
        raise UserError(f"--sheet {path}: end the name with .png, .jpg or .webp.")
    return str(kind)


def contact_sheet(matches: Sequence[Match], query: str, kind: str = "PNG") -> bytes:
    """A picture of the query, and below it each match over its rank, score, file and time.

    With no `query`, it has only the pictures, their ranks and their scores.
    """
    if not 0 < len(matches) <= SHEET_IMAGES:
        raise UserError(f"A contact sheet holds from 1 to {SHEET_IMAGES} images, not {len(matches)}. Change --top_k.")
    font, cell = _font(), (LABELLED_WIDTH if query else CELL[0], CELL[1])
    labels = [
        _label(rank, match, font) if query else [f"{rank}.  {match.score:.3f}"] for rank, match in enumerate(matches, 1)
    ]
    width, height = cell[0] + 8, cell[1] + 12 + LINE * max(map(len, labels))
    whole_width = width * min(max(len(matches), 3 if query else 1), SHEET_COLUMNS) + 8
    title = _wrapped(f"Query: {query}", font, whole_width - 16) if query else []
    top = 8 + (LINE * len(title) + 8 if title else 0)
    sheet = Image.new("RGB", (whole_width, top + height * -(-len(matches) // SHEET_COLUMNS)), "white")
    pen = ImageDraw.Draw(sheet)

    def write(lines: list[str], x: int, y: int) -> None:
        for number, line in enumerate(lines):
            pen.text((x, y + LINE * number), line, "black", font)

    write(title, 8, 8)
    for number, (match, label) in enumerate(zip(matches, labels, strict=True)):
        x, y = 8 + number % SHEET_COLUMNS * width, top + number // SHEET_COLUMNS * height
        try:
            sheet.paste(ImageOps.pad(read_picture(match, cell), cell, color="white", centering=(0, 1)), (x, y))
        except UserError:
            write(["file is gone", "or has changed"], x, y + cell[1] // 2)
        write(label, x, y + cell[1] + 3)
    sheet.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def _font() -> Any:
    """Matplotlib's font has most alphabets. The search-only installation has just Pillow's, with Latin letters."""
    if (package := find_spec("matplotlib")) and package.origin:
        return ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", 12)
    return ImageFont.load_default(12)


def _label(rank: int, match: Match, font: Any) -> list[str]:
    if len(name := _wrapped(shown_name(match), font, LABELLED_WIDTH)) > 4:
        name = [name[0], "...", *name[-2:]]
    lines = [f"Rank {rank}, score {match.score:.3f}", f"Number {match.number}", *name, *match.when().split(" ", 1)]
    return lines if match.time is None else [*lines, f"at {clock(match.time)} in the video"]


def _wrapped(text: str, font: Any, width: int) -> list[str]:
    lines = [""]
    for letter in text if text.isprintable() else ascii(text):
        if font.getlength(lines[-1] + letter) > width:
            lines.append("")
        lines[-1] += letter
    return lines

"""An earlier import path, kept for programs that use it."""

from pathlib import Path

from tbps.datasets.images import jpeg
from tbps.search.items import Match
from tbps.search.output import CELL, SHEET_COLUMNS, SHEET_IMAGES, contact_sheet, sheet_format
from tbps.utils.directory import write_bytes

__all__ = ["CELL", "SHEET_COLUMNS", "SHEET_IMAGES", "jpeg", "write_contact_sheet"]


def write_contact_sheet(matches: list[tuple[str, float]], path: Path) -> None:
    """Each image over its place and score."""
    write_bytes(path, contact_sheet([Match(file, score, 0) for file, score in matches], "", sheet_format(path)))

"""Matches as a table, and as a contact sheet."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageOps

from tbps.footage.video import timecode
from tbps.search.lettering import wrapped, write_line
from tbps.search.pictures import read_picture
from tbps.search.records import Match, nobody_fits
from tbps.search.searcher import Answer, Order
from tbps.utils.directory import csv_bytes
from tbps.utils.errors import UserError

CELL = (150, 224)
SHEET_COLUMNS = 10
SHEET_IMAGES = 500
LINE = 16  # pixels
CSV_DETAILS = ("taken", "seen_from", "seen_to", "track", "frame", "time", "start", "end")


class Ranked(NamedTuple):
    """A match, with the search that found it."""

    query: str  # see `describe_query`
    rank: int | None  # in that search, counted from 1. None where it is not known
    match: Match
    understood: str = ""  # see `Answer`


def ranked(query: str, answer: Answer, order: Order = "score") -> list[Ranked]:
    """The first matches of one search."""
    found = [Ranked(query, rank, match, answer.understood) for rank, match in enumerate(answer.matches, 1)]
    return sorted(found, key=lambda one: one.match.first_seen()) if order == "time" else found


def _notes(found: Sequence[Ranked]) -> dict[str, str]:
    """For each search, what a reader has to know before they look at its matches."""
    searches: dict[str, list[Ranked]] = {}
    for one in found:
        searches.setdefault(one.query, []).append(one)
    notes = {}
    for query, own in searches.items():
        understood = own[0].understood and f"Understood as: {own[0].understood}"
        notes[query] = f"{nobody_fits([one.match for one in own])} {understood}".strip()
    return notes


def shown_name(match: Match) -> str:
    """The match's file, from the indexed folder on."""
    return (match.site and f"{match.site}/") + match.file.name.decode(errors="replace")


def describe_query(text: str, like: Sequence[object], unlike: Sequence[object], **filters: object) -> str:
    """A query in one line, for a table or a sheet."""
    parts = [text.strip(), *(f"like {one}" for one in like), *(f"unlike {one}" for one in unlike)]
    return "; ".join(filter(None, [*parts, *(f"{name} {value}" for name, value in filters.items() if value)]))


def matches_csv(found: Sequence[Ranked]) -> bytes:
    """A row for each match."""
    sides = ("left", "top", "right", "bottom")
    header = ("query", "rank", "number", "score", "path", *CSV_DETAILS, *sides, "time_source")
    rows: list[Sequence[object]] = [(*header, "fits", "misfits", "note", "camera", "likely_same_as")]
    notes = _notes(found)
    for query, rank, match, _ in found:
        details, box = map(match.details().get, CSV_DETAILS), match.box or [None] * 4
        row = (query, rank, match.number, round(match.score, 6), match.path, *details, *box, match.time_source)
        verdict = "yes" if match.fits else "no", "; ".join(match.misfits), notes[query]
        rows.append((*row, *verdict, match.camera, match.likely_same_as))
    return csv_bytes(rows)


def sheet_format(path: Path) -> str:
    """Pillow's name for the format that a sheet's file name asks for."""
    if (kind := Image.registered_extensions().get(path.suffix.lower())) not in ("PNG", "JPEG", "WEBP"):
        raise UserError(f"--sheet {path}: end the name with .png, .jpg or .webp.")
    return str(kind)


def contact_sheet(found: Sequence[Ranked], kind: str = "PNG") -> bytes:
    """A picture of the searches, and below them each match over its rank, score, file and time."""
    if not 0 < len(found) <= SHEET_IMAGES:
        raise UserError(f"A contact sheet holds from 1 to {SHEET_IMAGES} images, not {len(found)}. Change --top_k.")
    cell, matches = CELL, [one.match for one in found]
    queries = list(dict.fromkeys(one.query for one in found))
    names = {query: f"Query {number}" if len(queries) > 1 else "Query" for number, query in enumerate(queries, 1)}
    labels = [[names[one.query]] * (len(queries) > 1) + _label(one.rank, one.match) for one in found]
    width, height = cell[0] + 8, cell[1] + 12 + LINE * max(map(len, labels))
    whole_width = width * min(max(len(matches), 3), SHEET_COLUMNS) + 8
    headings = [text for query, note in _notes(found).items() for text in (f"{names[query]}: {query}", note) if text]
    title = [line for text in headings for line in wrapped(text, whole_width - 16)]
    top = 16 + LINE * len(title)
    sheet = Image.new("RGB", (whole_width, top + height * -(-len(matches) // SHEET_COLUMNS)), "white")
    pen = ImageDraw.Draw(sheet)

    def write(lines: list[str], x: int, y: int) -> None:
        for number, line in enumerate(lines):
            write_line(pen, line, x, y + LINE * number)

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


def _label(rank: int | None, match: Match) -> list[str]:
    if len(name := wrapped(shown_name(match), CELL[0])) > 4:
        name = [name[0], "...", *name[-2:]]
    day, _, rest = match.when().partition(" ")
    hours, _, source = rest.partition(" (")
    hours, _, offset = hours.rpartition(" ")
    score = f"Rank {rank}, score {match.score:.3f}" if rank else f"Score {match.score:.3f}"
    misfit = [] if match.fits else wrapped(match.misfit(), CELL[0])[:3]
    lines = [score, *misfit, f"Number {match.number}", *name, f"{day} {offset}", hours, f"({source}"]
    return lines if match.time is None else [*lines, f"at {timecode(match.time)} in the video"]

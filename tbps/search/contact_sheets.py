"""Draws matches on a contact sheet, with labels in any alphabet that this machine has a font for."""

import io
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from tbps.footage.video import timecode
from tbps.search.pictures import read_picture
from tbps.search.records import Match
from tbps.search.saving import Ranked, shown_name
from tbps.utils import UserError

CELL = (150, 224)  # a picture's width and height
MARGIN = 8
SHEET_COLUMNS = 10
SHEET_IMAGES = 500
LINE_HEIGHT = 16  # pixels
FONT_SIZE = 12
# For Chinese, Japanese and Korean, on Linux, Windows and macOS. Pillow looks for them among the system's fonts.
SYSTEM_FONTS = ("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "msyh.ttc", "malgun.ttf", "Arial Unicode.ttf")
NO_LETTER = "\U0010ffff"  # every font draws its box for this

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def contact_sheet(found: Sequence[Ranked], suffix: str = ".png") -> bytes:
    """Draws the searches, and below them each match over its rank, score, file and time."""
    if not 0 < len(found) <= SHEET_IMAGES:
        raise UserError(f"A contact sheet holds from 1 to {SHEET_IMAGES} images, not {len(found)}. Change --top_k.")
    queries = list(dict.fromkeys(one.query for one in found))
    is_several = len(queries) > 1
    names = {query: f"Query {number}" if is_several else "Query" for number, query in enumerate(queries, 1)}
    labels = [([names[one.query]] if is_several else []) + _label(one.rank, one.match) for one in found]
    cell_width = CELL[0] + MARGIN
    cell_height = CELL[1] + 12 + LINE_HEIGHT * max(map(len, labels))
    width = cell_width * min(max(len(found), 3), SHEET_COLUMNS) + MARGIN
    notes = dict.fromkeys((one.query, one.note) for one in found)
    headings = [text for query, note in notes for text in (f"{names[query]}: {query}", note) if text]
    title = [line for text in headings for line in wrapped(text, width - 2 * MARGIN)]
    top = 2 * MARGIN + LINE_HEIGHT * len(title)
    sheet = Image.new("RGB", (width, top + cell_height * math.ceil(len(found) / SHEET_COLUMNS)), "white")
    pen = ImageDraw.Draw(sheet)
    _write_lines(pen, title, MARGIN, MARGIN)
    for number, (one, label) in enumerate(zip(found, labels, strict=True)):
        row, column = divmod(number, SHEET_COLUMNS)
        x = MARGIN + column * cell_width
        y = top + row * cell_height
        try:
            sheet.paste(ImageOps.pad(read_picture(one.match, CELL), CELL, color="white", centering=(0, 1)), (x, y))
        except UserError:
            _write_lines(pen, ["file is gone", "or has changed"], x, y + CELL[1] // 2)
        _write_lines(pen, label, x, y + CELL[1] + 3)
    buffer = io.BytesIO()
    sheet.save(buffer, Image.registered_extensions()[suffix.lower()])
    return buffer.getvalue()


def _label(rank: int, match: Match) -> list[str]:
    """Makes the lines below a match's picture."""
    if len(name := wrapped(shown_name(match), CELL[0])) > 4:
        name = [name[0], "...", *name[-2:]]
    score = "other sighting" if math.isnan(match.score) else f"score {match.score:.3f}"
    said = [line for text in (match.verdict(), match.likely_same()) if text for line in wrapped(text, CELL[0])[:4]]
    lines = [f"Rank {rank}, {score}", *said, f"Number {match.number}", *name, *wrapped(match.when(), CELL[0])]
    return lines if match.time is None else [*lines, f"at {timecode(match.time)} in the video"]


@cache
def _fonts() -> list[Font]:
    """Loads the fonts. Matplotlib's has most alphabets. The search-only installation has just Pillow's Latin one."""
    fonts: list[Font] = [ImageFont.load_default(FONT_SIZE)]
    if (package := find_spec("matplotlib")) and package.origin:
        fonts = [ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", FONT_SIZE)]
    for name in SYSTEM_FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, FONT_SIZE))
    return fonts


@cache
def _font_of(letter: str) -> Font | None:
    having = (font for font in _fonts() if bytes(font.getmask(letter)) != bytes(font.getmask(NO_LETTER)))
    return next(having, None) if letter.isprintable() else None


def _runs(line: str) -> list[tuple[Font, str]]:
    """Splits a line into the runs of letters that one font draws."""
    return [(font or _fonts()[0], "".join(letters)) for font, letters in groupby(line, _font_of)]


def wrapped(text: str, width: int) -> list[str]:
    """Breaks a text into lines of `width` pixels. A letter that no font has is given by its number, as in \\u95e8."""
    lines = [""]
    for letter in text:
        shown = letter if _font_of(letter) else ascii(letter)[1:-1]
        if sum(font.getlength(run) for font, run in _runs(lines[-1] + shown)) > width:
            before, _, word = lines[-1].rpartition(" ")
            lines[-1:] = [before, word] if before else [lines[-1], ""]
        lines[-1] += shown
    return lines


def _write_lines(pen: ImageDraw.ImageDraw, lines: list[str], left: int, top: int) -> None:
    """Draws the lines that `wrapped` has made."""
    for number, line in enumerate(lines):
        x: float = left
        for font, run in _runs(line):
            pen.text((x, top + LINE_HEIGHT * number + FONT_SIZE), run, "black", font, "ls")
            x += font.getlength(run)

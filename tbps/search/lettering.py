"""Writes names and sentences on a picture, in any alphabet that this machine has a font for."""

from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from PIL import ImageDraw, ImageFont

SIZE = 12
# For Chinese, Japanese and Korean, on Linux, Windows and macOS. Pillow looks for them among the system's fonts.
SYSTEM_FONTS = ("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "msyh.ttc", "malgun.ttf", "Arial Unicode.ttf")
NO_LETTER = "\U0010ffff"  # every font draws its box for this

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@cache
def _fonts() -> list[Font]:
    """Matplotlib's has most alphabets. The search-only installation has just Pillow's, with Latin letters."""
    fonts: list[Font] = [ImageFont.load_default(SIZE)]
    if (package := find_spec("matplotlib")) and package.origin:
        fonts = [ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", SIZE)]
    for name in SYSTEM_FONTS:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, SIZE))
    return fonts


@cache
def _font_of(letter: str) -> Font | None:
    having = (font for font in _fonts() if bytes(font.getmask(letter)) != bytes(font.getmask(NO_LETTER)))
    return next(having, None) if letter.isprintable() else None


def _runs(line: str) -> list[tuple[Font, str]]:
    return [(font or _fonts()[0], "".join(letters)) for font, letters in groupby(line, _font_of)]


def wrapped(text: str, width: int) -> list[str]:
    """Lines of at most so many pixels. A letter that no font has is given by its number, as in \\u95e8."""
    lines = [""]
    for letter in text:
        shown = letter if _font_of(letter) else ascii(letter)[1:-1]
        if sum(font.getlength(run) for font, run in _runs(lines[-1] + shown)) > width:
            lines.append("")
        lines[-1] += shown
    return lines


def write_line(pen: ImageDraw.ImageDraw, line: str, left: float, top: int) -> None:
    """Draws one of `wrapped`'s lines."""
    for font, run in _runs(line):
        pen.text((left, top + SIZE), run, "black", font, "ls")
        left += font.getlength(run)

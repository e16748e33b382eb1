"""Reads a match's picture from its file, provided that the file is still the one that was indexed."""

from functools import lru_cache
from pathlib import Path

from PIL import Image, ImageDraw

from tbps.datasets.images import load_image
from tbps.errors import UnreadableImage
from tbps.footage.files import FoundFile, file_digest
from tbps.footage.video import read_frame
from tbps.gallery.records import Match


@lru_cache(maxsize=4096)
def _digest(path: Path, version: FoundFile) -> int:
    return file_digest(path)


def file_problem(match: Match) -> str:
    """Why the match's file cannot be shown, such as "is gone". "" if it is as it was indexed."""
    path, file = Path(match.path), match.file
    try:
        if not path.is_file():
            return "is gone"
        now = FoundFile.of(file.name, path.stat())
        if (now.size, now.modified) == (file.size, file.modified) and file.stamp in (now.stamp, None):
            return ""
        # Copying a folder gives its files new times, so the bytes decide.
        is_same = now.size == file.size and (file.digest is None or file.digest == _digest(path, now))
        return "" if is_same else "has changed since it was indexed"
    except OSError:
        return "cannot be read"


def read_picture(match: Match, size: tuple[int, int] | None = None, *, whole_frame: bool = False) -> Image.Image:
    """The person, or the `whole_frame` with their box drawn. With a `size`, it is shrunk to fit that."""
    if problem := file_problem(match):
        raise UnreadableImage(f"{match.path} {problem}. Run `tbps index` again.")
    path, box, mark = Path(match.path), match.box, match.sighting.mark
    image = read_frame(path, mark) if mark else load_image(path, enough=None if box else size)
    if box and not whole_frame:
        image = image.crop(box)
    width = image.width
    if size:
        image.thumbnail(size)
    if box and whole_frame:
        scale, pen = image.width / width, ImageDraw.Draw(image)
        line = max(2, round(max(image.size) / 400))
        left, top, right, bottom = (scale * side for side in box)
        for margin, colour in ((line + 1, "black"), (line, "yellow")):  # shows on any background
            pen.rectangle((left - margin, top - margin, right + margin - 1, bottom + margin - 1), None, colour, line)
    return image

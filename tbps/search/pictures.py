"""Reads a match's picture from its file, provided that the file is still the one that was indexed."""

from functools import lru_cache
from pathlib import Path

from PIL import Image, ImageDraw

from tbps.datasets.images import load_image
from tbps.footage.files import FoundFile
from tbps.footage.tracks import Box
from tbps.footage.video import has_frames, read_frame
from tbps.search.records import Match
from tbps.utils import UnreadableImage, file_digest


@lru_cache(maxsize=4096)
def _digest(path: Path, version: FoundFile) -> int:
    """Reads a file's digest once for each `version` of it."""
    return file_digest(path)


def file_problem(match: Match) -> str:
    """Says why the match's file cannot be shown, such as "is gone", or gives "" if it is as it was indexed."""
    file = match.file
    try:
        if not (path := Path(match.path)).is_file():
            return "is gone"
        with path.open("rb") as opened:
            opened.read(1)  # a drive may list a file that it cannot read
        now = FoundFile.of(file.name, path.stat())
        if (mark := match.sighting.frame_ref) and now.size > file.size and has_frames(path, [mark]):
            return ""  # it is still being recorded
        # Copying a folder gives its files new times, and then the bytes decide.
        is_untouched = now.modified == file.modified and file.stamp in (now.stamp, None)
        is_same = now.size == file.size and (is_untouched or file.digest is None or file.digest == _digest(path, now))
        return "" if is_same else "has changed since it was indexed"
    except OSError:
        return "cannot be read"


def check_file(match: Match) -> None:
    """Refuses a file that has a problem."""
    if problem := file_problem(match):
        raise UnreadableImage(f"{match.path} {problem}. Run `tbps index` again.")


def read_whole(match: Match, enough: tuple[int, int] | None = None) -> Image.Image:
    """Reads a match's frame or picture as it is. See `load_image` for `enough`."""
    check_file(match)
    ref = match.sighting.frame_ref
    return read_frame(Path(match.path), ref) if ref else load_image(Path(match.path), enough=enough)


def read_picture(match: Match, size: tuple[int, int] | None = None, *, whole_frame: bool = False) -> Image.Image:
    """Reads the person, or the `whole_frame` with their box drawn. With a `size`, it is shrunk to fit that."""
    image = read_whole(match, None if match.box else size)
    if match.box and not whole_frame:
        image = image.crop(match.box)
    shrink_and_mark(image, size or image.size, match.box if whole_frame else None, Image.Resampling.BICUBIC)
    return image


def shrink_and_mark(image: Image.Image, size: tuple[int, int], box: Box | None, resample: Image.Resampling) -> None:
    """Shrinks an image to fit `size`, and draws any `box`, which is given in the pixels of the full image."""
    width = image.width
    image.thumbnail(size, resample)
    if box:
        pen = ImageDraw.Draw(image)
        line = max(2, round(max(image.size) / 400))
        left, top, right, bottom = (image.width / width * side for side in box)
        for margin, colour in ((line + 1, "black"), (line, "yellow")):  # shows on any background
            pen.rectangle((left - margin, top - margin, right + margin - 1, bottom + margin - 1), None, colour, line)

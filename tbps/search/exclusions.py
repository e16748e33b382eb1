"""Recognises what has been forgotten, so that an update leaves it out. It holds digests and boxes, and nothing else."""

import json
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tbps.datasets.digests import digest
from tbps.datasets.images import load_image
from tbps.errors import UnreadableImage
from tbps.footage.detection import Box, overlaps
from tbps.footage.video import Mark
from tbps.search.store import Store

SAME_BOX = 0.5  # intersection over union


class Exclusion(NamedTuple):
    """A whole file, or with a `box` one person in it.

    It applies to any file with the same `content`, and to a video's frame with the same `pixels`. It also applies to a
    file of the same `name`, unless that is a picture with other `pixels`: cameras use their file names again.
    """

    name: int | None  # a digest, like `content`
    content: int | None
    pixels: int | None = None  # a checksum
    frame: int | None = None
    box: Box | None = None

    def save(self, catalogue: sqlite3.Connection) -> None:
        """Adds it to an index's catalogue."""
        catalogue.execute(
            "INSERT INTO forgotten VALUES (?, ?, ?, ?, ?)", (*self[:4], self.box and json.dumps(self.box))
        )


def pixel_checksum(path: Path) -> int | None:
    """Stays the same when a picture is saved again without loss, or its tags are edited."""
    try:
        return zlib.crc32(load_image(path).tobytes())
    except UnreadableImage:
        return None


class Exclusions:
    """All of an index's."""

    def __init__(self, store: Store) -> None:
        self._by_digest: dict[int | None, list[Exclusion]] = defaultdict(list)
        self._by_frame: dict[tuple[int, int], list[Exclusion]] = defaultdict(list)
        with store.reading() as catalogue:
            for name, content, pixels, frame, box in catalogue.execute("SELECT * FROM forgotten"):
                one = Exclusion(name, content, pixels, frame, box and json.loads(box))
                for key in filter(None, (name, content)):
                    self._by_digest[key].append(one)
                if frame is not None:
                    self._by_frame[frame, pixels].append(one)

    def knows_name(self, name: bytes) -> bool:
        """Whether anything was ever forgotten under this name."""
        return digest(name) in self._by_digest

    def _of_file(self, path: Path, name: bytes, content: int | None) -> list[Exclusion]:
        named = [one for one in self._by_digest.get(digest(name), []) if one.content != content]
        pixels = pixel_checksum(path) if any(one.pixels is not None and one.frame is None for one in named) else None
        same = [one for one in named if one.frame is not None or one.pixels in (None, pixels)]
        return [*self._by_digest.get(content, []), *same]

    def has_file(self, path: Path, name: bytes, content: int | None) -> bool:
        """Whether the whole file must stay out."""
        return any(not one.box for one in self._of_file(path, name, content))

    def of_people(self, path: Path, name: bytes, content: int | None) -> Callable[[Box, Mark | None], bool]:
        """A test of whether a box in this file, or in one of its frames, is that of a forgotten person."""
        own = [one for one in self._of_file(path, name, content) if one.box]

        def is_forgotten(box: Box, mark: Mark | None) -> bool:
            found = [one for one in own if one.frame == (mark and mark.frame)]
            found += self._by_frame.get((mark.frame, mark.checksum), []) if mark else []
            return bool(found and overlaps(np.array([box]), np.array([one.box for one in found])).max() >= SAME_BOX)

        return is_forgotten


def drop_if_empty(catalogue: sqlite3.Connection, name: bytes) -> int:
    """Erases the name of a file in which only forgotten people were found. The same bytes are not scanned again."""
    empty = "files WHERE name = ? AND progress IS NULL AND NOT EXISTS (SELECT 1 FROM items WHERE file = id)"
    for (content,) in catalogue.execute(f"SELECT digest FROM {empty}", [name]).fetchall():
        Exclusion(None, content).save(catalogue)
    return catalogue.execute(f"DELETE FROM {empty}", [name]).rowcount

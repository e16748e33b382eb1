"""Recognises what has been forgotten in the files that an update reads."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
from PIL import Image

from tbps.datasets.digests import digest
from tbps.datasets.looks import are_copies, are_dressed_alike, as_rows, is_look_of, look_of, mirrored_look_of
from tbps.footage.detection import overlaps
from tbps.footage.tracks import Mark, Track
from tbps.search.records import Erasure

SAME_BOX = 0.5  # intersection over union
FRAME_TOLERANCE = 1.6  # a small part of a video changes more than a picture does when it is encoded again


class ForgottenVideo(Exception):
    """The frame is one of a video that was forgotten as a whole."""


def pixel_checksum(picture: Image.Image) -> int:
    """Stays the same when a picture is saved again without loss, or its tags are edited."""
    return zlib.crc32(picture.tobytes())


def folder_digest(name: bytes) -> int:
    """The `name` of a folder's erasure."""
    return digest(name + b"/")


class Erasures:
    """All of an index's, arranged for looking up."""

    def __init__(self, erasures: Sequence[Erasure]) -> None:
        self.are_any = bool(erasures)
        self.by_digest, self.by_frame = defaultdict[int | None, list[Erasure]](list), defaultdict(list)
        for one in erasures:
            for key in filter(None, {one.name, one.content}):
                self.by_digest[key].append(one)
            if one.frame is not None:
                self.by_frame[one.pixels].append(one)
        self.crop_looks = _looks(one for one in erasures if not one.box)
        self.placed = [one for one in erasures if one.region]
        self.regions = np.array([one.region for one in self.placed]).reshape(-1, 4)

    def has_path(self, name: bytes) -> bool:
        """Whether this very path was given to `forget`."""
        named = self.by_digest.get(digest(name), [])
        return any(one.whole_file and one.pixels is None and one.number is None for one in named)

    def has_folder_of(self, name: bytes) -> bool:
        """Whether a folder above this file was given to `forget`."""
        folders = accumulate(name.split(b"/")[:-1], lambda above, part: above + b"/" + part)
        return any(folder_digest(folder) in self.by_digest for folder in folders)


def _looks(erasures: Iterable[Erasure]) -> np.ndarray:
    return as_rows(b"".join(one.look for one in erasures if one.look))


class Screening:
    """Looks for the forgotten in one file. It is a `scanning.Screen`.

    Someone who was erased from a file of this name is expected in it. If they are not found, it may be another
    recording, or the same one after editing. Then only a file with nobody like them is safe.
    """

    def __init__(self, erasures: Erasures, name: bytes, content: int) -> None:
        self._all, self._content = erasures, content
        self._own = [*erasures.by_digest.get(digest(name), []), *erasures.by_digest.get(content, [])]
        self._expected = list(self._own)
        self.is_forgotten = erasures.has_path(name) or any(x.whole_file and x.content == content for x in self._own)

    @property
    def is_settled(self) -> bool:
        """Whether everyone who was expected has been found."""
        return not self._expected

    def is_forgotten_crop(self, picture: Image.Image) -> bool:
        """Whether this crop is a copy of a forgotten one."""
        if self._own and pixel_checksum(picture) in {one.pixels for one in self._own}:
            return True
        looks = as_rows(look_of(picture) + mirrored_look_of(picture))
        return any(are_copies(self._all.crop_looks, look[None]).any() for look in looks)

    def __call__(self, picture: Image.Image, mark: Mark | None, people: np.ndarray) -> list[bool]:
        """For each detection, whether it is someone who has been forgotten."""
        found = np.zeros(len(people), bool)
        for erasure, is_them in (*self._by_pixels(picture, mark, people), *self._by_look(picture, people)):
            if erasure.whole_file:
                raise ForgottenVideo
            found |= is_them
            self._expected = [one for one in self._expected if _person(one) != _person(erasure)]
        return found.tolist()

    def _by_pixels(
        self, picture: Image.Image, mark: Mark | None, people: np.ndarray
    ) -> Iterable[tuple[Erasure, np.ndarray]]:
        """The erasures of this very picture or frame, each with the detections that lie in its box."""
        frame = mark.frame if mark else None
        signs = [one for one in self._own if one.box and one.content == self._content and one.frame == frame]
        if mark:
            signs += [one for one in self._all.by_frame.get(mark.checksum, []) if one.box or one.frame == frame]
        elif self._own:
            signs += [one for one in self._own if one.box and one.pixels == pixel_checksum(picture)]
        for one in signs:
            is_them = overlaps(np.array([one.box]), people)[0] >= SAME_BOX if one.box else np.ones(len(people), bool)
            if is_them.any() or not one.box:
                yield one, is_them

    def _by_look(self, picture: Image.Image, people: np.ndarray) -> Iterable[tuple[Erasure, np.ndarray]]:
        """The same, for erasures whose part of the picture looks the same here, at whatever size."""
        boxes = self._all.regions * np.tile(picture.size, 2)
        are_them = overlaps(boxes, people) >= SAME_BOX
        for number in np.flatnonzero(are_them.any(1)):
            one, box = self._all.placed[number], tuple(boxes[number].round())
            if one.look and is_look_of(one.look, picture.crop(box), FRAME_TOLERANCE):
                yield one, are_them[number]

    def is_in_doubt(self, tracks: Iterable[Track]) -> bool:
        """Whether any of these could be someone who was expected and not found."""
        crops = [one.crop for track in tracks for one in track.sightings if one.crop] if self._expected else []
        described = {_person(one) for one in self._expected if one.look}
        if any(_person(one) not in described for one in self._expected):
            return bool(crops)
        looks = _looks(self._expected)
        return any(are_dressed_alike(looks, as_rows(look_of(crop))).any() for crop in crops)


def _person(erasure: Erasure) -> tuple[int | None, int | None]:
    """The same for all the signs of one person in one file."""
    return erasure.content, erasure.person

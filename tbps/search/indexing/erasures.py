"""An erasure is what an index keeps of the forgotten, so that it can recognise them in the files of later updates.

`forget` leaves them (forgetting.py), and each update screens its files for them (adding.py). They hold digests, boxes
and perceptual hashes, but no whole name, no picture and no features. `Erasure` lists the six kinds.

A box is enough to keep out a whole track: the tracker marks each track that has such a box as `forgotten`.
"""

import json
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import accumulate, compress

import numpy as np
from PIL import Image

from tbps.datasets.images import are_copies, are_dressed_alike, hash_both_ways, hash_rows, matches_hash, perceptual_hash
from tbps.footage.detection import as_box, box_iou
from tbps.footage.names import series_of
from tbps.footage.tracks import Appearance, Box, FrameRef
from tbps.search.records import ErasureRow, File
from tbps.utils import digest

SAME_BOX = 0.5  # intersection over union


# The fields of each kind are the columns of an `ErasureRow` that it fills.


@dataclass(frozen=True)
class ErasedFile:
    """Keeps out a whole file or folder, by its name or its bytes."""

    name: int | None = None  # a digest of a file's name, or the `folder_digest` of a folder's
    content: int | None = None  # a digest of the file's bytes


@dataclass(frozen=True)
class ErasedFrame:
    """Keeps out a whole video that has this very frame."""

    frame: int
    pixels: int | None  # the frame's checksum


@dataclass(frozen=True)
class ErasedEnding:
    """Keeps the forgotten who were in sight at a video's end out of the next one, once its `File.ending` has gone."""

    name: int  # a digest of the video's `series_of`
    frame: int  # when it ended, in milliseconds since 1970
    look: bytes  # as JSON: the `digits_of` the video, its length, and the tracker's state of those people


@dataclass(frozen=True, kw_only=True)
class PersonOrigin:
    """The file and the track of a person who was erased individually. A new scan of that file must find them.

    All of these are None in the erasures of a file that was forgotten as a whole. Those that `forget --before` leaves
    have only a `person`, which is minus its time. They count only in files whose own time is a guess.
    """

    name: int | None = None  # a digest of the file's name
    content: int | None = None  # a digest of its bytes
    person: int | None = None  # their track: see `Match.track_key`
    number: int | None = None  # of the match, in the one erasure that stands for it


@dataclass(frozen=True)
class ErasedCrop(PersonOrigin):
    """Keeps out a crop, also when it has been saved again, resized or mirrored."""

    pixels: int | None = None  # its `pixel_checksum`
    look: bytes | None = None  # its `perceptual_hash`


@dataclass(frozen=True)
class ErasedBox(PersonOrigin):
    """Keeps out whoever is in this box of this very picture or frame."""

    box: list[int]
    frame: int | None  # None in a still picture
    pixels: int | None  # the checksum of the frame, or of the picture if it could be read


@dataclass(frozen=True)
class ErasedAppearance(ErasedBox):
    """Keeps out whoever is in this box, also in a copy that has been encoded again, scaled or trimmed."""

    region: list[float]  # the box, in shares of the picture's width and height
    look: bytes  # the `perceptual_hash` of what the box shows
    whole_file: bool = False  # their video was forgotten as a whole, so all of a file that shows this stays out


Erasure = ErasedFile | ErasedFrame | ErasedEnding | ErasedCrop | ErasedBox | ErasedAppearance


def to_row(erasure: Erasure) -> ErasureRow:
    """Gives an erasure's stored form. In that, `whole_file` is also true for every kind that has no box."""
    return ErasureRow(whole_file=not isinstance(erasure, ErasedBox))._replace(**vars(erasure))


def from_row(row: ErasureRow) -> Erasure:
    """Reverses `to_row`. A row does not state its kind, so this goes by which of its columns are filled."""
    kind: type[Erasure] = ErasedCrop
    if row.box:
        kind = ErasedAppearance if row.region and row.look else ErasedBox
    elif row.frame is not None:
        kind = ErasedEnding if row.look else ErasedFrame
    elif row.pixels is None and row.look is None and row.number is None:
        kind = ErasedFile
    return kind(**{field.name: getattr(row, field.name) for field in fields(kind)})


def erased_endings(files: Iterable[File]) -> Iterator[ErasureRow]:
    """Gives the erasures that have to stay when these files' endings go."""
    for file in files:
        forgotten = [tracklet for tracklet in json.loads(file.ending or "[]") if tracklet["unwanted"]]
        if forgotten and file.length:
            end = round(1000 * (file.taken + file.length))
            state = json.dumps([digits_of(file), file.length, forgotten])
            yield to_row(ErasedEnding(series_digest(file), end, state.encode()))


def digits_of(file: File) -> str:
    """Gives the digits in a file's name and its folders. They hold its time, and any channel or counter."""
    return "".join(filter(str.isdigit, file.name.decode("ascii", "ignore")))


def series_digest(file: File) -> int:
    """Gives a digest that the files of one camera share."""
    return digest(os.fsencode(series_of(os.fsdecode(file.name))))


def pixel_checksum(picture: Image.Image) -> int:
    """Gives a checksum that stays the same when a picture is saved again without loss, or its tags are edited."""
    return zlib.crc32(picture.tobytes())


def folder_digest(name: bytes) -> int:
    """Gives the digest of a folder's name, which differs from that of a file of the same name."""
    return digest(name + b"/")


class Erasures:
    """All the erasures of an index, arranged for looking them up."""

    def __init__(self, rows: Iterable[ErasureRow]) -> None:
        erasures = list(map(from_row, rows))
        files = [erasure for erasure in erasures if isinstance(erasure, ErasedFile)]
        crops = [erasure for erasure in erasures if isinstance(erasure, ErasedCrop)]
        boxes = [erasure for erasure in erasures if isinstance(erasure, ErasedBox)]  # with the appearances
        self.are_any = bool(erasures)
        self.paths = {file.name for file in files}
        self.contents = ({file.content for file in files} | {crop.content for crop in crops}) - {None}
        self.frames = {erasure for erasure in erasures if isinstance(erasure, ErasedFrame)}
        self.endings = [erasure for erasure in erasures if isinstance(erasure, ErasedEnding)]
        self.crop_hashes = _hashes_of(crops)
        self.appearances = [erasure for erasure in boxes if isinstance(erasure, ErasedAppearance)]
        self.regions = np.array([erasure.region for erasure in self.appearances]).reshape(-1, 4)
        self.numbers = {erasure.number for erasure in crops + boxes}
        self.by_origin = defaultdict[int | None, list[ErasedCrop | ErasedBox]](list)  # by its name, and by its content
        for erasure in crops + boxes:
            for key in {erasure.name, erasure.content} - {None}:
                self.by_origin[key].append(erasure)
        self.by_frame_checksum = defaultdict[int | None, list[ErasedBox]](list)
        for erasure in boxes:
            if erasure.frame is not None:
                self.by_frame_checksum[erasure.pixels].append(erasure)

    def has_file(self, name: bytes, content: int | None = None) -> bool:
        """Says whether the file of this name, or one with these bytes, was forgotten as a whole."""
        return digest(name) in self.paths or content in self.contents

    def has_folder_of(self, name: bytes) -> bool:
        """Says whether a folder above this file was forgotten."""
        folders = accumulate(name.split(b"/")[:-1], lambda above, part: above + b"/" + part)
        return any(folder_digest(folder) in self.paths for folder in folders)

    def mentions(self, name: bytes) -> bool:
        """Says whether this file or folder was forgotten, or someone in this file."""
        return self.has_file(name) or folder_digest(name) in self.paths or digest(name) in self.by_origin

    def after_renaming(self, old: bytes, new: bytes) -> list[ErasureRow]:
        """Gives new erasures, so that whoever was forgotten in a file of footage is expected under its new name too."""
        boxes = [box for box in self.by_origin.get(digest(old), []) if isinstance(box, ErasedBox) and new != old]
        return [to_row(replace(box, name=digest(new))) for box in boxes]


class ForgottenVideo(Exception):
    """The picture is a frame of a video that was forgotten as a whole."""


class Screening:
    """Looks for the forgotten in one file. Call it with each picture or frame, as a `scanning.Screen`.

    Whoever was erased from a file of this name or content is expected in it. If they are not found, it may be another
    recording, or the same one after editing. It is then safe only if it shows nobody like them: see `is_in_doubt`.
    """

    def __init__(self, known: Erasures, name: bytes, content: int | None) -> None:
        self._known = known
        self._content = content
        self._own = known.by_origin.get(digest(name), []) + known.by_origin.get(content, [])
        self._missing = self._own  # the erasures of those who are expected, and have not been found yet

    def is_forgotten_crop(self, picture: Image.Image) -> bool:
        """Says whether this crop is a copy of a forgotten one."""
        if self._own and pixel_checksum(picture) in {erasure.pixels for erasure in self._own}:
            return True
        hashes = hash_rows(hash_both_ways(picture))
        return any(are_copies(self._known.crop_hashes, phash[None]).any() for phash in hashes)

    def knows_stored(self, appearance: Appearance, box: Box | None) -> bool:
        """Says whether an indexed sighting is a copy of a forgotten one, by just what the index has kept of it."""
        hashes = self._known.crop_hashes
        if box:
            is_there = _in_boxes(self._known.regions * np.tile(appearance.frame_size, 2), np.array([box]))[:, 0]
            hashes = _hashes_of(compress(self._known.appearances, is_there))
        return bool(are_copies(hashes, hash_rows(bytes.fromhex(appearance.hash))).any())

    def __call__(self, picture: Image.Image, ref: FrameRef | None, people: np.ndarray) -> list[bool]:
        """Says for each detection whether it is someone who has been forgotten. It may raise `ForgottenVideo`."""
        if ref and ErasedFrame(ref.frame, ref.checksum) in self._known.frames:
            raise ForgottenVideo
        is_forgotten = np.zeros(len(people), bool)
        found = [*self._found_by_pixels(picture, ref, people), *self._found_by_appearance(picture, people)]
        for erasure, is_in_box in found:
            if isinstance(erasure, ErasedAppearance) and erasure.whole_file:
                raise ForgottenVideo
            is_forgotten |= is_in_box
            self._missing = [other for other in self._missing if _person(other) != _person(erasure)]
        return is_forgotten.tolist()

    def _found_by_pixels(
        self, picture: Image.Image, ref: FrameRef | None, people: np.ndarray
    ) -> Iterator[tuple[ErasedBox, np.ndarray]]:
        """Gives the erasures of this very picture or frame that have someone in their box, and which detections do."""
        own = [erasure for erasure in self._own if isinstance(erasure, ErasedBox)]
        frame = ref.frame if ref else None
        erasures = [erasure for erasure in own if erasure.content == self._content and erasure.frame == frame]
        if ref:
            erasures += self._known.by_frame_checksum.get(ref.checksum, [])
        else:
            erasures += [erasure for erasure in own if erasure.pixels == pixel_checksum(picture)]
        for erasure in erasures:
            if (is_in_box := _in_boxes(np.array([erasure.box]), people)[0]).any():
                yield erasure, is_in_box

    def _found_by_appearance(self, picture: Image.Image, people: np.ndarray) -> Iterator[tuple[ErasedBox, np.ndarray]]:
        """Gives the erasures whose region has someone in it and looks the same here, and which detections are in it."""
        boxes = self._known.regions * np.tile(picture.size, 2)
        is_in_box = _in_boxes(boxes, people)
        for row in np.flatnonzero(is_in_box.any(1)):
            erasure = self._known.appearances[row]
            if matches_hash(erasure.look, picture.crop(as_box(boxes[row].round())), is_frame=erasure.frame is not None):
                yield erasure, is_in_box[row]

    @property
    def is_settled(self) -> bool:
        """Whether everyone who was expected has been found."""
        return not self._missing

    def is_in_doubt(self, crops: list[Image.Image]) -> bool:
        """Says whether any of these crops could show someone who was expected and not found."""
        if self.is_settled or not crops:
            return False
        with_hash = [one for one in self._missing if isinstance(one, ErasedCrop | ErasedAppearance) and one.look]
        if set(map(_person, self._missing)) != set(map(_person, with_hash)):
            return True  # there is no hash of one of them, so anyone could be them
        hashes = _hashes_of(with_hash)
        return any(are_dressed_alike(hashes, hash_rows(perceptual_hash(crop))).any() for crop in crops)


def _in_boxes(boxes: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Marks for each box the one detection that fills it best, if any does: [boxes, people]."""
    overlaps = box_iou(boxes, people)
    return overlaps >= overlaps.max(1, keepdims=True, initial=SAME_BOX)


def _hashes_of(erasures: Iterable[ErasedCrop | ErasedAppearance]) -> np.ndarray:
    return hash_rows(b"".join(erasure.look for erasure in erasures if erasure.look))


def _person(erasure: ErasedCrop | ErasedBox) -> tuple[int | None, int | None]:
    """Gives a key that all the erasures of one person in one file share."""
    return erasure.content, erasure.person

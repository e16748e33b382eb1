"""Erases people from an index for good, and leaves the `Erasure`s (erasures.py) by which later updates keep them out.

A `forget` holds the index's lock throughout, and has four steps:

1. Each target is checked and noted in a `_Plan`: a number as its whole track, and a path as its files.
2. The plans take in the copies of those under other names.
3. The erasures are taken from the files. For each indexed folder, one transaction stores them and removes the
   sightings.
4. The store is scrubbed, so that the sightings are nowhere on the disk. If that is cut short, the next command does it.
"""

import json
import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tbps.datasets.images import are_copies, are_dressed_alike, hash_rows, load_image, mirrored_hash, perceptual_hash
from tbps.datasets.scan import digest
from tbps.footage.detection import as_box, box_iou
from tbps.footage.files import file_digest, find_files
from tbps.footage.scanning import FrameChanges, sample_frames
from tbps.footage.tracking import mark_forgotten
from tbps.footage.tracks import Box, Sighting
from tbps.footage.video import Video, is_video
from tbps.search.indexing.erasures import (
    ErasedAppearance,
    ErasedBox,
    ErasedCrop,
    ErasedFile,
    ErasedFrame,
    Erasure,
    Erasures,
    folder_digest,
    pixel_checksum,
    to_row,
)
from tbps.search.pictures import file_problem, read_picture
from tbps.search.records import File, Filter, IndexInfo, Match
from tbps.search.stores.store import Store, StoreError, relative_name
from tbps.utils.directory import PathLike
from tbps.utils.errors import UnreadableImage, UnreadableVideo, UserError
from tbps.utils.logs import progress

log = logging.getLogger(__name__)

NEAREST_COPIES = 20  # among so many of a crop's nearest neighbours, its copies are sought
TRACKS_A_VIDEO = 4  # by which a video that is erased as a whole is recognised
FRAMES_A_VIDEO = 3  # the same for one in which nobody was indexed
SEARCHED_SECONDS = 300  # how far into it those are sought


class Forgotten(NamedTuple):
    """What `forget` erased. Both are empty if all of it had been erased before."""

    items: int
    files: list[str]  # the names of those that held them


def forget_in(store: Store, targets: Sequence[int | PathLike], before: float | None = None) -> Forgotten:
    """Erases the targets, and everyone who was seen `before` a time. See `tbps.forget`."""
    outcome = "Nobody was erased."
    try:
        with store.changing():
            plans = [_Plan(part) for part in store.parts()] if targets else []
            for target in targets:
                if not isinstance(target, os.PathLike) and str(target).removeprefix("#").isdecimal():
                    _add_number(plans, target)
                else:
                    _add_path(plans, str(target))
            originals = _Originals(plans)
            for plan in plans:
                plan.add_copies(originals)
            erased = []
            for plan in plans:
                erased.append(plan.carry_out())
                outcome = "Some of them may still be in the index. Repeat the command."
            if before is not None:
                info = store.info()
                store.set_info(replace(info, kept_from=max(before, info.kept_from or before)))
                erased.append(store.expire(before))
            outcome = "They are out of the index, but traces of them may be left on the disk. Repeat the command."
            store.scrub()
    except (StoreError, OSError) as error:
        raise UserError(f"{str(error).rstrip('.')}. {outcome}") from None
    names = {os.fsdecode(name) for _, files in erased for name in files}
    return Forgotten(sum(count for count, _ in erased), sorted(names))


def _add_number(plans: list["_Plan"], target: int | str) -> None:
    """Notes a match's track in the plan that has it. An unknown number is refused, unless it was erased earlier."""
    if isinstance(target, str) and target.isdecimal() and any((plan.root / target).exists() for plan in plans):
        raise UserError(f'{target} is both a number and a folder. Write "#{target}", or {target}/ for the folder.')
    number = int(str(target).removeprefix("#"))
    holders = [plan for plan in plans if plan.add_track(number)]
    if not holders and not any(number in plan.earlier.numbers for plan in plans):
        raise UserError(
            f"{plans[0].store} has no item {number}, so nothing was erased. A file that is indexed again gets new "
            "numbers: search again to see whether that person is still there."
        )


def _add_path(plans: list["_Plan"], path: str) -> None:
    """Notes a file or folder in the plan that has it. An unknown one is refused, unless it was erased earlier."""
    store = plans[0].store
    names = {plan: relative_name(plan.root, path) for plan in plans}  # b"" stands for a whole indexed folder
    if len(plans) == 1 and not names[plans[0]]:
        raise UserError(f"{path} is the whole indexed folder. Name the files or folders in it, or delete {store}.")
    if not (names := {plan: name for plan, name in names.items() if name or Path(path).resolve() == plan.root}):
        raise UserError(f"{path} is none of the indexed folders. Give the whole path of one.")
    holders = [plan.info.images for plan, name in names.items() if plan.add_files(name)]
    if len(holders) > 1:
        raise UserError(f"{path} could lie in {' or '.join(holders)}. Give the whole path, or a match's number.")
    if not holders and not any(plan.earlier.mentions(name) for plan, name in names.items()):
        raise UserError(f"{store} holds no file or folder {path}. Give a path that `tbps search` printed.")


class _Originals:
    """What the targets' copies are known by. A copy may lie in another indexed folder than its original."""

    def __init__(self, plans: list["_Plan"]) -> None:
        self.sizes: set[int] = set()  # of all the files concerned. Only others of these sizes are compared
        self.files = {content for plan in plans for content in plan.files.values() if content}  # their digests
        self.sightings: set[tuple[int, Sighting]] = set()  # each with its file's digest
        self.crops: list[tuple[np.ndarray, np.ndarray]] = []  # the embedding and the hashes of each
        for plan in plans:
            files = {match.file for match in plan.matches.values()}
            digests = {file: _digest_of(plan.info, file.name, file.digest) for file in files}
            self.sizes |= {file.size for file in (*files, *plan.store.files_named(plan.files))}
            self.sizes |= {path.stat().st_size for path in map(plan.info.path_of, plan.files) if path.is_file()}
            for match in plan.matches.values():
                if content := digests[match.file]:
                    self.sightings.add((content, match.sighting))
            for crop in plan.named_crops():
                if picture := _crop_picture(crop):
                    hashes = hash_rows(perceptual_hash(picture) + mirrored_hash(picture))
                    self.crops.append((plan.store.features([crop.number])["embedding"][0], hashes))


class _Plan:
    """What is to be erased from one indexed folder. Nothing is changed until `carry_out`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.info = store.info()
        self.root = Path(self.info.images)
        self.earlier = Erasures(store.erasures())
        self.matches: dict[int, Match] = {}  # the sightings of single people, by number
        self.files: dict[bytes, int | None] = {}  # the files that go as a whole, each with its digest
        self.folders: list[bytes] = []  # later files in these stay out too

    def add_track(self, number: int) -> bool:
        """Adds the track of this match, and says whether there is one."""
        track = self.store.track_of(number)
        self.matches |= {match.number: match for match in track}
        return bool(track)

    def add_files(self, name: bytes) -> bool:
        """Adds this file or those below this folder, be they indexed or only on the disk. Says if there are any."""
        files = {file.name: file.digest for file in self.store.files(name)}
        path = self.info.path_of(name)
        if path.exists() and path.resolve().is_relative_to(self.root):
            files = {file.name: None for file in find_files(path, self.root, True, Counter(), [])} | files
        self.files |= {file: _digest_of(self.info, file, content) for file, content in files.items()}
        if name and files and name not in files:
            self.folders.append(name)
        return bool(files)

    def named_crops(self) -> list[Match]:
        """Lists the crops that were named one by one. Seeking the copies of a whole folder's would take too long."""
        folders = tuple(name + b"/" for name in self.folders)
        names = [name for name in self.files if not name.startswith(folders)]
        return [] if self.info.detection else [*self.matches.values(), *self.store.sightings_in(names)]

    def add_copies(self, originals: _Originals) -> None:
        """Adds the same files and the same sightings under other names, and the crops that were saved again."""
        candidates = self.store.files_where("size IN ?", list(originals.sizes))
        digests = {file.name: _digest_of(self.info, file.name, file.digest) for file in candidates}
        self.files = {name: content for name, content in digests.items() if content in originals.files} | self.files
        with_sightings = {content for content, _ in originals.sightings}
        for match in self.store.sightings_in([name for name, content in digests.items() if content in with_sightings]):
            if (digests[match.file.name], match.sighting) in originals.sightings and match.number not in self.matches:
                self.add_track(match.number)  # a copy's track may go on in other files
        for embedding, hashes in originals.crops:
            for match in self.store.nearest(embedding, NEAREST_COPIES, Filter()):
                if (picture := _crop_picture(match)) and are_copies(hashes, hash_rows(perceptual_hash(picture))).any():
                    self.matches[match.number] = match

    def carry_out(self) -> tuple[int, set[bytes]]:
        """Leaves the erasures and removes the sightings. Gives their count, and the files that are newly affected."""
        names = {*self.files, *(match.file.name for match in self.matches.values())}
        if names and not self.root.is_dir():
            log.warning("%s cannot be read here, so copies that were saved again will not be recognised.", self.root)
        in_file = defaultdict[bytes, list[Match]](list)
        for match in self.store.sightings_in(names):
            in_file[match.file.name].append(match)

        erasures: list[Erasure] = [ErasedFile(folder_digest(name)) for name in self.folders]
        removed = set(self.files)
        for name in progress(sorted(names), "Erasing"):
            forgotten = [match for match in in_file[name] if match.number in self.matches]
            for track in _tracks(forgotten):
                erasures += _erasures_of_track(self.info, track)
            if name in self.files:  # the whole file is forgotten
                erasures += _erasures_of_file(self.info, name, self.files[name], in_file[name])
                continue
            file = forgotten[0].file
            if file.is_unfinished:  # its scan goes on later, and is screened then
                continue
            is_empty = len(forgotten) == len(in_file[name])
            if is_empty:
                erasures.append(ErasedFile(content=file.digest))
            # A walk that the file's end cuts off is kept out of the recorder's next file by this record's `ending`.
            if is_empty and not file.ending:
                removed.add(name)
            elif file.ending or file.progress:  # the record stays, with a tracker's state that has to be cleaned
                self.store.replace_files({name: _without_tracker_state(file, forgotten)})
        self.store.erase(removed, self.matches, map(to_row, erasures))

        erased = self.matches | {match.number: match for name in removed for match in in_file[name]}
        new = {name for name in self.files if not self.earlier.has_file(name) and not self.earlier.has_folder_of(name)}
        return len(erased), new | {match.file.name for match in erased.values()}


def _without_tracker_state(file: File, forgotten: list[Match]) -> File:
    """Takes these people's clothes out of a video's record. If it grows, it is screened from its start."""
    sightings = {match.sighting for match in forgotten}
    ending = file.ending and json.dumps(mark_forgotten(json.loads(file.ending), sightings))
    return replace(file, ending=ending, progress=None)


def _digest_of(info: IndexInfo, name: bytes, recorded: int | None) -> int | None:
    """Gives a file's digest as it was recorded, or else from the disk. None if the file is not there either."""
    return recorded or (file_digest(path) if (path := info.path_of(name)).is_file() else None)


def _crop_picture(crop: Match) -> Image.Image | None:
    """Reads a crop, unless its file is gone or has changed."""
    with suppress(UserError):
        return read_picture(crop)
    return None


def _tracks(matches: Iterable[Match]) -> list[list[Match]]:
    tracks = defaultdict[int, list[Match]](list)
    for match in matches:
        tracks[match.track_key].append(match)
    return list(tracks.values())


# Which erasures are left


def _erasures_of_track(info: IndexInfo, track: list[Match]) -> Iterator[Erasure]:
    """Gives the erasures of one person in one file: what the file shows of them, and then one for each sighting."""
    file = track[0].file
    shown: Sequence[ErasedCrop | ErasedAppearance] = []
    if track[0].box:
        shown = _appearances(info, track)
    elif picture := _crop_picture(track[0]):
        shown = [ErasedCrop(pixels=pixel_checksum(picture), look=perceptual_hash(picture))]
    # A file that shows nothing may have changed, so its bytes on the disk cannot stand in for a missing digest.
    content = _digest_of(info, file.name, file.digest) if shown else file.digest
    for erasure in [*shown, *map(_erasure_of_sighting, track)]:  # the latter need only the index
        yield replace(erasure, name=digest(file.name), content=content, person=track[0].track_key)


def _erasure_of_sighting(match: Match) -> ErasedBox | ErasedCrop:
    if not match.box:
        return ErasedCrop(number=match.number)
    ref = match.sighting.frame_ref
    return ErasedBox(list(match.box), match.frame, ref and ref.checksum, number=match.number)


def _erasures_of_file(info: IndexInfo, name: bytes, content: int | None, matches: list[Match]) -> Iterator[Erasure]:
    """Gives the erasures of a whole file: its name and its bytes, and for a copy that is saved again, what it shows."""
    path = info.path_of(name)
    yield ErasedFile(digest(name), content)
    with suppress(UnreadableImage, UnreadableVideo):
        if not is_video(path.name) and not info.detection:  # a crop
            yield ErasedCrop(look=perceptual_hash(load_image(path)))
        elif not is_video(path.name):  # a still picture
            for match in matches:
                yield from _appearances(info, [match])
        elif matches:
            yield from _erasures_of_video(info, matches)
        elif info.detection and path.is_file():
            yield from _first_changes(path, info.detection["fps"])


def _erasures_of_video(info: IndexInfo, matches: list[Match]) -> Iterator[Erasure]:
    """Gives the erasures of a video by its people. Only those who move give away the whole of it.

    Someone who sits still looks the same in the camera's next file, which must not be left out for that.
    """
    moving = [track for track in _tracks(matches) if _has_moved(track)]
    still = [track for track in _tracks(matches) if not _has_moved(track)]
    step = max(math.ceil(len(moving) / TRACKS_A_VIDEO), 1)
    for track in moving[::step]:
        yield from (replace(erasure, whole_file=True) for erasure in _appearances(info, track))
    for track in still[:TRACKS_A_VIDEO]:
        yield from _appearances(info, track)
    for match in matches:
        yield replace(_erasure_of_sighting(match), number=None)


def _has_moved(track: list[Match]) -> bool:
    return not box_iou(np.array([track[0].box]), np.array([track[-1].box])).any()


def _first_changes(path: Path, fps: float) -> list[ErasedFrame]:
    """Gives the erasures of a video by its first changes. Other recordings may begin with the same still frames."""
    has_changed = FrameChanges()
    with Video(path) as video:
        frames = takewhile(lambda frame: frame[1].time < SEARCHED_SECONDS, sample_frames(video, fps))
        changed = (ref for picture, ref in frames if has_changed(picture))
        return [ErasedFrame(ref.frame, ref.checksum) for ref in islice(changed, 1, 1 + FRAMES_A_VIDEO)]


def _appearances(info: IndexInfo, track: list[Match]) -> list[ErasedAppearance]:
    """Reads from its file how a person in footage looks. Gives nothing if the file is gone or has changed."""
    first = track[0]
    assert first.box and info.detection
    with suppress(UnreadableImage, UnreadableVideo):
        if file_problem(first):
            return []
        if first.sighting.frame_ref:
            return list(_appearances_in_video(track, min(1 / info.detection["fps"], 1)))
        picture = load_image(Path(first.path))
        return [_appearance(picture, first.box, None, pixel_checksum(picture))]
    return []


def _appearances_in_video(track: list[Match], seconds: float) -> Iterator[ErasedAppearance]:
    """Covers each frame within so many seconds after a sighting, since a trimmed copy is sampled elsewhere."""
    times = [match.sighting.time for match in track]
    sides = np.array([match.box for match in track]).T  # [4, sightings]
    with Video(Path(track[0].path)) as video:
        for ref in filter(None, (match.sighting.frame_ref for match in track)):
            at_sighting = None
            for frame in video.frames(ref):
                if frame.time >= ref.time + seconds:
                    break
                picture, own_ref = video.picture(frame, as_played=ref.as_played)
                box = as_box([np.interp(frame.time, times, side) for side in sides])
                erasure = _appearance(picture, box, frame.number, own_ref.checksum)
                at_sighting = at_sighting or erasure.look
                if are_dressed_alike(hash_rows(at_sighting), hash_rows(erasure.look)).all():  # or the box has lost them
                    yield erasure


def _appearance(picture: Image.Image, box: Box, frame: int | None, pixels: int) -> ErasedAppearance:
    region = (np.array(box) / np.tile(picture.size, 2)).tolist()
    return ErasedAppearance(list(box), frame, pixels, region, perceptual_hash(picture.crop(box)))

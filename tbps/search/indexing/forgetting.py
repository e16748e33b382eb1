"""Erases people from an index for good, and leaves the signs by which later updates keep them out."""

import json
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tbps.datasets.digests import digest
from tbps.datasets.images import load_image
from tbps.datasets.looks import are_copies, are_dressed_alike, as_rows, look_of, mirrored_look_of
from tbps.footage.detection import as_box, overlaps
from tbps.footage.files import file_digest, find_files
from tbps.footage.scanning import FrameChanges, sampled
from tbps.footage.tracking import with_unwanted
from tbps.footage.tracks import Box, Sighting
from tbps.footage.video import Video, is_video
from tbps.search.filters import Filter, relative_name
from tbps.search.indexing.erasures import Erasures, folder_digest, pixel_checksum
from tbps.search.pictures import file_problem, read_picture
from tbps.search.records import About, Erasure, Match
from tbps.search.stores.store import Store, StoreError
from tbps.utils.directory import PathLike
from tbps.utils.errors import UnreadableImage, UnreadableVideo, UserError
from tbps.utils.logs import progress

log = logging.getLogger(__name__)

NEAREST_COPIES = 20
TRACKS_A_VIDEO = 4  # by which a video that is erased as a whole is recognised
FRAMES_A_VIDEO, SEARCHED_SECONDS = 3, 300  # the same for one that was never indexed, and how far they are sought


class Forgotten(NamedTuple):
    """What `forget` erased. Both are empty if all of it had been erased before."""

    items: int
    files: list[str]  # the names of those that held them


@dataclass
class _Targets:
    matches: list[Match] = field(default_factory=list)  # every sighting of each track that was given by number
    files: dict[bytes, int | None] = field(default_factory=dict)  # the digest of each, by its name
    folders: list[bytes] = field(default_factory=list)

    def add(self, other: "_Targets") -> None:
        self.matches += other.matches
        self.files |= other.files
        self.folders += other.folders


class _NotHere(UserError):
    """One of the index's folders does not have the target."""


@dataclass
class _Originals:
    """What the copies of the targets are known by."""

    sizes: set[int] = field(default_factory=set)
    files: set[int | None] = field(default_factory=set)  # their digests
    places: set[tuple[int | None, Sighting]] = field(default_factory=set)  # each with its file's digest
    crops: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)  # the embedding and the looks of each

    def add(self, store: Store, targets: _Targets) -> None:
        root, on_disk = Path(store.about().images), map(os.fsdecode, targets.files)
        self.sizes |= {file.size for file in (*store.files_named(targets.files), *(x.file for x in targets.matches))}
        self.sizes |= {(root / name).stat().st_size for name in on_disk if (root / name).is_file()}
        self.files |= set(targets.files.values()) - {None}
        files = {match.file for match in targets.matches}
        digests = {file: file.digest or _digest_on_disk(root, file.name) for file in files}
        self.places |= {(digests[match.file], match.sighting) for match in targets.matches}
        if not store.about().detection:
            folders = tuple(name + b"/" for name in targets.folders)  # a scan for each of theirs would take too long
            named = store.sightings_in([name for name in targets.files if not name.startswith(folders)])
            for crop in (*targets.matches, *named):
                looks = as_rows(_looks_of_crop(crop, look_of, mirrored_look_of))
                self.crops.append((store.features([crop.number])["embedding"][0], looks))


def forget_in(store: Store, targets: Sequence[int | PathLike], before: float | None = None) -> Forgotten:
    """See `tbps.forget`."""
    outcome = "Nobody was erased."
    try:
        with store.changing():
            erased = _erase_everywhere(store, targets) if targets else Forgotten(0, [])
            outcome = "They are out of the index, but traces of them may be left on the disk. Repeat the command."
            if before is not None:
                about = store.about()
                store.describe(replace(about, kept_from=max(before, about.kept_from or before)))
                count, names = store.expire(before)
                erased = Forgotten(erased.items + count, sorted({*erased.files, *map(os.fsdecode, names)}))
            store.scrub()
    except (StoreError, OSError) as error:
        raise UserError(f"{str(error).rstrip('.')}. {outcome}") from None
    return erased


def _erase_everywhere(store: Store, targets: Sequence[int | PathLike]) -> Forgotten:
    """All targets are checked before anything is erased. Their copies may lie in any of the index's folders."""
    named = {part: _Targets() for part in store.parts()}
    finders = {part: _finder(part, is_alone=len(named) == 1) for part in named}
    for target in targets:
        found, errors = {}, []
        for part, find in finders.items():
            try:
                found[part] = find(target)
            except _NotHere as error:
                errors.append(error)
        if not found:
            raise errors[0]
        if len(holders := [part.about().images for part, own in found.items() if own.files]) > 1:
            raise UserError(f"{target} could lie in {' or '.join(holders)}. Give the whole path, or a match's number.")
        for part, own in found.items():
            named[part].add(own)
    originals = _Originals()
    for part, own in named.items():
        originals.add(part, own)
    whole = {part: _with_copies(part, own, originals) for part, own in named.items()}
    erased = [_erase(part, own) for part, own in whole.items()]
    return Forgotten(sum(one.items for one in erased), sorted(name for one in erased for name in one.files))


def _finder(store: Store, *, is_alone: bool) -> Callable[[int | PathLike], _Targets]:
    root, earlier = Path(store.about().images), store.erasures()
    numbers, names = {one.number for one in earlier}, {one.name for one in earlier}

    def find(target: int | PathLike) -> _Targets:
        if not isinstance(target, os.PathLike) and (number := str(target).removeprefix("#")).isdecimal():
            if isinstance(target, str) and target.isdecimal() and (root / target).exists():
                raise UserError(
                    f'{target} is both a number and a folder. Write "#{target}", or {target}/ for the folder.'
                )
            if not (track := store.get(int(number))) and int(number) not in numbers:
                raise _NotHere(
                    f"{store} has no item {number}, so nothing was erased. A file that is indexed again gets new "
                    "numbers: search again to see whether that person is still there."
                )
            return _Targets(track)
        if not (name := relative_name(root, str(target))) and is_alone:
            raise UserError(
                f"{target} is the whole indexed folder. Name the files or folders in it, or delete {store}."
            )
        if not name and Path(str(target)).resolve() != root:
            raise _NotHere(f"{target} is none of the indexed folders. Give the whole path of one.")
        path, files = root / os.fsdecode(name), {file.name: file.digest for file in store.files(name)}
        if path.exists() and path.resolve().is_relative_to(root):  # some of it may not have been indexed yet
            files = {file.name: None for file in find_files(path, root, True, Counter(), [])} | files
        if not files and names.isdisjoint([digest(name), folder_digest(name)]):
            raise _NotHere(f"{store} holds no file or folder {target}. Give a path that `tbps search` printed.")
        files = {one: content or _digest_on_disk(root, one) for one, content in files.items()}
        return _Targets([], files, [name] if name and files and name not in files else [])

    return find


def _digest_on_disk(root: Path, name: bytes) -> int | None:
    return file_digest(path) if (path := root / os.fsdecode(name)).is_file() else None


def _with_copies(store: Store, targets: _Targets, originals: _Originals) -> _Targets:
    """Adds the same files and the same sightings under other names."""
    root, places, alike = Path(store.about().images), originals.places, store.files_of_size(originals.sizes)
    contents = {file.name: file.digest or _digest_on_disk(root, file.name) for file in alike}
    shared = {content for content, _ in places} - {None}
    others = store.sightings_in([name for name, content in contents.items() if content in shared])
    matches = {one.number: one for one in others if (contents[one.file.name], one.sighting) in places}
    for one in list(matches.values()):  # a copy's track may go on in other files
        matches |= {other.number: other for other in store.get(one.number)} if one.track is not None else {}
    matches |= {one.number: one for one in (*targets.matches, *_saved_again(store, originals))}
    copies = {name: content for name, content in contents.items() if content in originals.files}
    return _Targets(list(matches.values()), copies | targets.files, targets.folders)


def _saved_again(store: Store, originals: _Originals) -> Iterator[Match]:
    """The crops that show the same picture as one that was named. Their features are among the nearest to its own."""
    for embedding, looks in originals.crops:
        for other in store.nearest(embedding, NEAREST_COPIES, Filter()):
            if (look := _looks_of_crop(other, look_of)) and are_copies(looks, as_rows(look)).any():
                yield other


def _looks_of_crop(crop: Match, *looks: Callable[[Image.Image], bytes]) -> bytes:
    """Empty if its file is gone or has changed."""
    with suppress(UserError):
        picture = read_picture(crop)
        return b"".join(look(picture) for look in looks)
    return b""


def _erase(store: Store, targets: _Targets) -> Forgotten:
    about, numbers = store.about(), {match.number for match in targets.matches}
    in_file = defaultdict[bytes, list[Match]](list)
    for match in store.sightings_in({*targets.files, *(match.file.name for match in targets.matches)}):
        in_file[match.file.name].append(match)
    erasures, names = [Erasure(folder_digest(name), whole_file=True) for name in targets.folders], list(targets.files)
    for name in progress(sorted({*targets.files, *in_file}), "Erasing"):
        own = in_file[name]
        erasures += _signs_of_people(about, [match for match in own if match.number in numbers])
        if name in targets.files:
            erasures += _signs_of_file(about, name, targets.files[name], own)
        elif all(match.number in numbers for match in own) and not own[0].file.is_unfinished:
            names.append(name)  # its name goes too, and the same bytes are not read again
            erasures.append(Erasure(content=own[0].file.digest, whole_file=True))
        elif ((file := own[0].file).ending or file.progress) and not file.is_unfinished:
            unwanted = {one.sighting for one in own if one.number in numbers}
            ending = file.ending and json.dumps(with_unwanted(json.loads(file.ending), unwanted))
            # If the file grows, it is then read from its start, so that they are recognised.
            store.replace_files({name: replace(file, ending=ending, progress=None)})
    if in_file and not Path(about.images).is_dir():
        log.warning("%s cannot be read here, so copies that were saved again will not be recognised.", about.images)
    known = Erasures(store.erasures())
    erased = [match for name, own in in_file.items() for match in own if name in names or match.number in numbers]
    new_paths = {name for name in targets.files if not known.has_path(name) and not known.has_folder_of(name)}
    store.erase(names, numbers, erasures)
    return Forgotten(len(erased), sorted(map(os.fsdecode, new_paths | {match.file.name for match in erased})))


def _signs_of_people(about: About, matches: list[Match]) -> Iterator[Erasure]:
    """For each of these sightings of one file, what can be known of it. Its file may be gone."""
    for track in _tracks(matches):
        file, seen = track[0].file, _seen(about, track)
        content = file.digest or (_digest_on_disk(Path(about.images), file.name) if seen else None)
        yield from (replace(one, name=digest(file.name), content=content, person=track[0].person) for one in seen)
        for match in track:
            mark = match.sighting.mark
            sign = Erasure(digest(file.name), content, mark and mark.checksum, match.frame, match.box)
            yield replace(sign, whole_file=not match.box, number=match.number, person=match.person)


def _signs_of_file(about: About, name: bytes, content: int | None, matches: list[Match]) -> Iterator[Erasure]:
    """A file is known by its name and its bytes, and a copy that was saved again by what it shows."""
    path = Path(about.images, os.fsdecode(name))
    yield Erasure(digest(name), content, whole_file=True)
    with suppress(UnreadableImage, UnreadableVideo):
        if not is_video(path.name) and not about.detection:
            yield Erasure(look=look_of(load_image(path)), whole_file=True)
        elif not is_video(path.name):
            yield from (sign for match in matches for sign in _seen(about, [match]))
        elif not matches and about.detection and path.is_file():
            yield from _first_changes(path, about.detection["fps"])
        else:
            # Someone who sits still looks the same in the camera's next file, which must not be left out for that.
            tracks = sorted(_tracks(matches), key=_has_moved, reverse=True)
            moving = sum(map(_has_moved, tracks))
            for track in [*tracks[: moving : -(-moving // TRACKS_A_VIDEO) or 1], *tracks[moving:][:TRACKS_A_VIDEO]]:
                yield from (replace(sign, whole_file=_has_moved(track)) for sign in _seen(about, track))
            for match in matches:
                assert match.sighting.mark
                yield Erasure(pixels=match.sighting.mark.checksum, frame=match.frame, box=match.box)


def _tracks(matches: list[Match]) -> list[list[Match]]:
    tracks = defaultdict[int, list[Match]](list)
    for match in matches:
        tracks[match.person].append(match)
    return list(tracks.values())


def _has_moved(track: list[Match]) -> bool:
    return not overlaps(np.array([track[0].box]), np.array([track[-1].box])).any()


def _first_changes(path: Path, fps: float) -> list[Erasure]:
    """Other recordings may begin with the same still frames, but not go on in the same way."""
    has_changed = FrameChanges()
    with Video(path) as video:
        frames = takewhile(lambda frame: frame[1].time < SEARCHED_SECONDS, sampled(video, fps))
        marks = islice((mark for picture, mark in frames if has_changed(picture)), 1, 1 + FRAMES_A_VIDEO)
        return [Erasure(pixels=mark.checksum, frame=mark.frame, whole_file=True) for mark in marks]


def _seen(about: About, track: list[Match]) -> list[Erasure]:
    """The signs that have to be read from the file. There are none if it has changed."""
    first = track[0]
    with suppress(UnreadableImage, UnreadableVideo):
        if file_problem(first):
            return []
        if first.sighting.mark and about.detection:
            return list(_in_frames(track, 1 / about.detection["fps"]))
        picture = load_image(Path(first.path))
        if first.box:
            return [_in_box(picture, first.box, pixel_checksum(picture))]
        return [Erasure(pixels=pixel_checksum(picture), look=look_of(picture), whole_file=True)]
    return []


def _in_frames(track: list[Match], period: float) -> Iterator[Erasure]:
    """The person in each frame for one sampling period after each sighting. A trimmed copy is sampled elsewhere."""
    times, boxes = [match.sighting.time for match in track], np.array([match.box for match in track])
    with Video(Path(track[0].path)) as video:
        for mark in filter(None, (match.sighting.mark for match in track)):
            sighted = None
            for frame in video.frames(mark):
                if frame.time >= mark.time + min(period, 1):
                    break
                picture, own = video.picture(frame, as_played=mark.as_played)
                box = as_box([np.interp(frame.time, times, side) for side in boxes.T])
                sign = _in_box(picture, box, own.checksum, frame.number)
                sighted = sighted or sign
                if are_dressed_alike(as_rows(sighted.look or b""), as_rows(sign.look or b"")).all():
                    yield sign


def _in_box(picture: Image.Image, box: Box, pixels: int, frame: int | None = None) -> Erasure:
    left, top, right, bottom = (np.array(box) / np.tile(picture.size, 2)).tolist()
    return Erasure(None, None, pixels, frame, box, (left, top, right, bottom), look_of(picture.crop(box)))

"""Erases people from an index for good, and leaves the `Erasure`s (erasures.py) by which later updates keep them out.

A `forget` holds the index's lock throughout, and has four steps:

1. Each target is checked and noted in a `_Plan`: a number as its whole track, and a path as its files.
2. The plans take in the copies of those, which have the same bytes, or which their erasures recognise.
3. For each indexed folder, one transaction stores the erasures and removes the sightings.
4. The store is scrubbed, so that the sightings are nowhere on the disk. If that is cut short, the next command does it.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache, partial
from itertools import chain, count, dropwhile, groupby, islice, product, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tbps.datasets.images import are_dressed_alike, hash_rows, load_image, matches_hash, perceptual_hash
from tbps.footage.clocks import GUESS, parse_cut_off
from tbps.footage.detection import as_box, box_iou
from tbps.footage.files import find_files
from tbps.footage.scanning import FrameChanges, sample_frames
from tbps.footage.tracking import mark_forgotten
from tbps.footage.tracks import Box, FrameRef
from tbps.footage.video import Video, is_video
from tbps.search.indexing.adding import without_people
from tbps.search.indexing.erasures import (
    ErasedAppearance,
    ErasedBox,
    ErasedCrop,
    ErasedFile,
    ErasedFrame,
    Erasure,
    Erasures,
    Screening,
    erased_endings,
    folder_digest,
    pixel_checksum,
    to_row,
)
from tbps.search.pictures import file_problem, read_whole
from tbps.search.records import LAST_STABLE, Filter, IndexInfo, Match
from tbps.search.stores import open_store
from tbps.search.stores.store import Store, StoreError, relative_name
from tbps.utils import PathLike, UnreadableImage, UnreadableVideo, UserError, digest, file_digest, log, progress

DAILY_SECONDS = 36 * 3600  # a daily `--before` moves its time on by less
RECOGNISED_EXPIRED = 500  # of the sightings that one `--before` erases. Each costs every later frame a comparison
NEAREST_COPIES = 20  # a sighting's copies are sought among so many nearest neighbours, and on while there are more
REACH = 30  # seconds before and after a sighting, in which each frame of a forgotten person is recognised
MARGIN = 0.5  # seconds before a track's first box and after its last
OVERLAP = 0.3  # where another person's box overlaps theirs by more, a frame could keep out that person
FRAMES_A_VIDEO = 3  # by which a video is recognised in which nobody was indexed
SEARCHED_SECONDS = 300  # how far into it those are sought

Look = ErasedCrop | ErasedAppearance


class Forgotten(NamedTuple):
    """What `forget` erased. Both are empty if all of it had been erased before."""

    items: int
    files: list[str]  # the names of those that held them


def forget(
    index: PathLike, *targets: int | PathLike, before: str | datetime | None = None, yes: bool = False
) -> Forgotten:
    """Erases matches by their numbers, and files or folders by their paths, as `tbps forget` does.

    A number stands for its whole track. Copies of a file are erased with it. The files themselves are not touched.
    `before` erases everyone who was seen before a time, or longer ago than a period such as "30d". If that is
    most of the index, it has to be confirmed with `yes`, except in a daily run.
    """
    if not targets and not before:
        raise UserError("Say what to forget: a match's number, a file or a folder, or a time with --before.")
    cut_off = parse_cut_off(before) if before else None
    store = open_store(index)
    outcome = "Nobody was erased."
    try:
        with store.changing():
            if cut_off:
                _date_copies(store, cut_off)
            is_unusual = cut_off is not None and cut_off - (store.info().kept_from or 0) > DAILY_SECONDS
            if cut_off and is_unusual and not yes and (items := store.seen_before(cut_off, 0)[0]) > store.count() / 2:
                raise UserError(f"--before would erase {items:,} of {store.count():,} items. To confirm, add --yes.")
            plans = [_Plan(part) for part in store.parts()] if targets else []
            for target in targets:
                if not isinstance(target, os.PathLike) and str(target).removeprefix("#").isdecimal():
                    _add_number(plans, target)
                else:
                    _add_path(plans, str(target))
            _add_copies(store, plans)
            erased = []
            for plan in plans:
                erased.append(plan.carry_out())
                outcome = "Some of them may still be in the index. Repeat the command."
            if cut_off is not None:
                _leave_erasures_of_expired(store, cut_off)
                erased.append(store.expire(cut_off))
                outcome = "They are out of the index, but an update could add them again. Repeat the command."
                store.set_info(replace(store.info(), kept_from=cut_off))
            outcome = "They are out of the index, but traces of them may be left on the disk. Repeat the command."
            store.scrub()
    except (StoreError, OSError) as error:
        raise UserError(f"{str(error).rstrip('.')}. {outcome}") from None
    names = {os.fsdecode(name) for _, files in erased for name in files}
    return Forgotten(sum(items for items, _ in erased), sorted(names))


def _date_copies(store: Store, before: float) -> None:
    """Gives each file that does not state its time that of an identical file from before this time."""
    is_copy = f"time_source = '{GUESS}' AND taken >= ? AND digest IN (SELECT digest FROM files WHERE taken < ?)"
    for part in store.parts():
        if copies := part.files_where(f"digest != 0 AND {is_copy}", before, before):
            originals = store.files_where("taken < ? AND digest IN ?", before, [file.digest for file in copies])
            times = {file.digest: file.taken for file in originals}
            part.replace_files({file.name: replace(file, taken=times[file.digest]) for file in copies})


def _leave_erasures_of_expired(store: Store, before: float) -> None:
    """Notes how the latest people before this time look, since a fresh copy of their file would seem to be new."""
    for part in store.parts():
        tracks = _tracks(part.seen_before(before, RECOGNISED_EXPIRED)[1])
        looks = [one for track in tracks for one in _looks(track) if track[0].time is None or _is_passing(one, track)]
        # In place of a track's number, `person` holds minus the time, by which `Store.expire` later drops the erasure.
        rows = [to_row(replace(look, person=-int(before))) for look in looks]
        ended = part.files_where("ending IS NOT NULL AND taken + length < ?", before)
        part.erase((), erasures=[*rows, *erased_endings(ended)])


def _add_number(plans: list["_Plan"], target: int | str) -> None:
    """Notes a match's track in the plan that has it. An unknown number is refused, unless it was erased earlier."""
    if isinstance(target, str) and target.isdecimal() and any((plan.root / target).exists() for plan in plans):
        raise UserError(f'{target} is both a number and a folder. Write "#{target}", or {target}/ for the folder.')
    number = int(str(target).removeprefix("#"))
    holders = [plan for plan in plans if plan.add_track(number)]
    if not holders and not any(number in plan.earlier.numbers for plan in plans):
        raise UserError(
            f"{plans[0].store} has no match {number}, so nothing was erased. A file that is indexed again gets new "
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
    # Two parts may have the same folder. If they share a file, it was indexed twice, and is not two machines' own.
    digests = [own for plan, name in names.items() if (own := {file.digest for file in plan.store.files(name)})]
    if len(set(holders)) > 1 or (digests and not set.intersection(*digests)):
        raise UserError(f"{path} could lie in {' or '.join(holders)}. Give the whole path, or a match's number.")
    if not holders and not any(plan.earlier.mentions(name) for plan, name in names.items()):
        raise UserError(f"{store} holds no file or folder {path}. Give a path that `tbps search` printed.")


def _add_copies(store: Store, plans: list["_Plan"]) -> None:
    """Adds the targets' copies, in whichever indexed folder. The other people in a copy of a video stay."""
    by_number = [match for plan in plans for match in plan.matches.values()]
    by_path = [track[0] for plan in plans for track in _tracks(plan.store.sightings_in(plan.files))]
    _add_identical_copies(plans, by_number)  # first, since they stand in for an original that cannot be read

    planned = [one for plan in plans for one in (*plan.matches.values(), *plan.store.sightings_in(plan.files))]
    readable = {match.file.digest for match in planned if not file_problem(match)}
    need_files = (match for match in planned if match.frame is not None or not match.sighting.appearance)
    if lost := next((match for match in need_files if match.file.digest not in readable), None):
        log.warning("%s %s, so not every kind of copy of it is recognised.", lost.path, file_problem(lost))

    # A re-encoded copy lies among its original's nearest neighbours, and the plans' erasures recognise it.
    # With `whole_file`, the screening would raise `ForgottenVideo` instead of answering.
    rows = [to_row(erasure) for plan in plans for erasure in plan.compute_erasures()]
    screening = Screening(Erasures(row._replace(whole_file=False) for row in rows if row.look), b"", None)
    is_copy = cache(partial(_shows_erased, store, screening))
    named = {match.path for match in by_path}
    for original in progress(by_number + by_path, "Finding copies"):
        embedding = store.features([original.number])["embedding"][0]
        for size in (NEAREST_COPIES * 2**doublings for doublings in count()):
            nearest = [replace(match, score=0) for match in store.nearest(embedding, size, Filter())]
            copies = [one for one in nearest if one.path != original.path and one.path not in named and is_copy(one)]
            if set(copies).isdisjoint(nearest[size // 2 :]):  # the farther half of the neighbours holds no copy
                break
        for plan, match in product(plans, copies):
            plan.add_track(match.number)


def _add_identical_copies(plans: list["_Plan"], sightings: list[Match]) -> None:
    """Adds each file with the same bytes as a planned one, and these sightings in each file with the same as theirs."""
    contents = {content for plan in plans for content in plan.files.values() if content}
    tokens = {match.token for match in sightings}
    for plan in plans:
        same = plan.store.files_where("digest IN ?", [*contents, *(match.file.digest for match in sightings)])
        plan.files |= {file.name: file.digest for file in same if file.digest in contents}
        for match in plan.store.sightings_in([file.name for file in same]):
            if match.token in tokens:
                plan.add_track(match.number)  # a copy's track may go on in other files


def _shows_erased(store: Store, screening: Screening, match: Match) -> bool:
    """Says whether the screening would have left out this sighting."""
    with suppress(UnreadableImage, UnreadableVideo):
        if not match.box:
            return screening.is_forgotten_crop(read_whole(match))
        boxes = [one.box for one in store.sightings_in([match.file.name]) if one.frame == match.frame]
        return screening(read_whole(match), None, np.array(boxes))[boxes.index(match.box)]
    return match.sighting.appearance is not None and screening.knows_stored(match.sighting.appearance, match.box)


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
        self._erasures: dict[int | bytes, list[Erasure]] = {}  # by a track's first number in a file, or a file's name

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

    def compute_erasures(self) -> list[Erasure]:
        """Reads the files for the plan's erasures, and returns all of them. Each track is read only once."""
        for name in progress({*self.files, *(match.file.name for match in self.matches.values())}, "Erasing"):
            tracks = _tracks(self.store.sightings_in([name]))
            for track in tracks:
                if (number := track[0].number) in self.matches and number not in self._erasures:
                    others = [other for other in tracks if other is not track]
                    self._erasures[number] = list(_erasures_of_track(self.info, track, others))
            if name in self.files and name not in self._erasures:
                self._erasures[name] = list(_erasures_of_file(self, name, tracks))
        return [*(ErasedFile(folder_digest(name)) for name in self.folders), *chain(*self._erasures.values())]

    def carry_out(self) -> tuple[int, set[bytes]]:
        """Leaves the erasures and removes the sightings. Gives their count, and the files that are newly affected."""
        erasures = self.compute_erasures()
        removed = set(self.files)
        # An interrupted scan may hold the rest of a forgotten walk, though it has stored no sighting of that yet.
        unfinished = self.store.files_where("progress NOT LIKE ?", f'%"{LAST_STABLE}":%')
        for file in {*unfinished, *(match.file for match in self.matches.values())}:
            matches = self.store.sightings_in([file.name])
            forgotten = [match.sighting for match in matches if match.number in self.matches]
            has_expired = file.taken < (self.info.kept_from or 0)  # a longer period may bring others back
            is_empty = len(forgotten) == len(matches) and not file.is_unfinished and not has_expired
            if is_empty:
                erasures.append(ErasedFile(content=file.digest))
            # A walk that the file's end cuts off is kept out of the recorder's next file by this record's `ending`.
            if is_empty and not json.loads(file.ending or "[]"):
                removed.add(file.name)
            elif file.ending or file.progress:  # the record stays, and these people's clothes have to leave it
                ending = file.ending and json.dumps(mark_forgotten(json.loads(file.ending), forgotten))
                state = file.progress and without_people(file.progress, forgotten, self.matches)
                self.store.replace_files({file.name: replace(file, ending=ending, progress=state)})
        erased = self.matches | {match.number: match for match in self.store.sightings_in(removed)}
        rows = [*map(to_row, erasures), *erased_endings(self.store.files_named(removed))]
        self.store.erase(removed, self.matches, rows)
        new = {name for name in self.files if not self.earlier.has_file(name) and not self.earlier.has_folder_of(name)}
        return len(erased), new | {match.file.name for match in erased.values()}


def _digest_of(info: IndexInfo, name: bytes, recorded: int | None) -> int | None:
    """Gives a file's digest as it was recorded, or else from the disk. None if the file is not there either."""
    return recorded or (file_digest(path) if (path := info.path_of(name)).is_file() else None)


def _tracks(matches: Iterable[Match]) -> list[list[Match]]:
    """Groups sightings, which are in the order of their numbers, by their file and their track."""
    return [list(track) for _, track in groupby(matches, lambda match: (match.path, match.track_key))]


# Which erasures are left


def _erasures_of_track(info: IndexInfo, track: list[Match], others: list[list[Match]]) -> Iterator[Erasure]:
    """Gives the erasures of one person in one file: what the file shows of them, and then one for each sighting."""
    file = track[0].file
    # The bytes on the disk stand in for a missing digest, unless the file has changed.
    content = file.digest if file_problem(track[0]) else _digest_of(info, file.name, file.digest)
    for erasure in [*_looks(track, REACH, others), *map(_erasure_of_sighting, track)]:
        yield replace(erasure, name=digest(file.name), content=content, person=track[0].track_key)


def _erasure_of_sighting(match: Match) -> ErasedBox | ErasedCrop:
    if not match.box:
        return ErasedCrop(number=match.number)
    ref = match.sighting.frame_ref
    return ErasedBox(list(match.box), match.frame, ref and ref.checksum, number=match.number)


def _erasures_of_file(plan: _Plan, name: bytes, tracks: list[list[Match]]) -> Iterator[Erasure]:
    """Gives the erasures of a whole file: its name and its bytes, and for a copy that is saved again, what it shows."""
    path = plan.info.path_of(name)
    yield ErasedFile(digest(name), plan.files[name])
    with suppress(UnreadableImage, UnreadableVideo):
        if not plan.info.detection and not is_video(path.name) and (not tracks or file_problem(tracks[0][0])):
            yield ErasedCrop(look=perceptual_hash(load_image(path)))
        elif plan.info.detection and is_video(path.name) and not tracks and path.is_file():
            yield from _first_changes(path, plan.info.detection["fps"])
    for track in tracks:
        reach = max(REACH / len(plan.files) / len(tracks), MARGIN / 2)  # or a large folder would take days
        for look in _looks(track, reach):
            yield replace(look, whole_file=_is_passing(look, track)) if isinstance(look, ErasedAppearance) else look
        yield from (replace(_erasure_of_sighting(match), number=None) for match in track if match.box)


def _is_passing(look: Look, track: list[Match]) -> bool:
    """Says whether the person is away from both ends of their walk. At those, the camera's next file looks the same."""
    return isinstance(look, ErasedBox) and not box_iou(np.array([look.box]), _waypoints(track)[[0, -1], 1:]).any()


def _first_changes(path: Path, fps: float) -> list[ErasedFrame]:
    """Gives the erasures of a video by its first changes. Other recordings may begin with the same still frames."""
    has_changed = FrameChanges()
    with Video(path) as video:
        frames = takewhile(lambda frame: frame[1].time < SEARCHED_SECONDS, sample_frames(video, fps))
        changed = (ref for picture, ref in frames if has_changed(picture))
        return [ErasedFrame(ref.frame, ref.checksum) for ref in islice(changed, 1, 1 + FRAMES_A_VIDEO)]


def _looks(track: list[Match], reach: float = 0, others: Sequence[list[Match]] = ()) -> Iterator[Look]:
    """Gives how a person looks at their sightings, and if their video can be read, within `reach` seconds of those."""
    with suppress(UnreadableImage, UnreadableVideo):
        for match in track:
            ref = match.sighting.frame_ref
            if (stored := match.sighting.appearance) and (not reach or file_problem(match)):
                look = bytes.fromhex(stored.hash)
                yield _erased(match.box, ref, stored.frame_size, look) if match.box else ErasedCrop(look=look)
                continue
            picture = read_whole(match)
            if not match.box:
                yield ErasedCrop(pixels=pixel_checksum(picture), look=perceptual_hash(picture))
                continue
            yield (seen := _appearance(picture, match.box, ref))
            for near in _looks_around(match, ref, reach, [track, *others]) if ref and reach else ():
                if are_dressed_alike(hash_rows(seen.look), hash_rows(near.look)).all():  # or the box has lost them
                    yield near


def _looks_around(match: Match, ref: FrameRef, reach: float, tracks: list[list[Match]]) -> Iterator[ErasedAppearance]:
    """Covers each frame of the first track that is nearest to this sighting, since a copy may be cut anywhere."""
    first, last = (_waypoints([match])[[0, -1], 0] + (-MARGIN, MARGIN)).clip(ref.time - reach, ref.time + reach)
    walks = [walk for walk in map(_waypoints, tracks) if walk[0, 0] < last and walk[-1, 0] > first]
    latest = None
    with Video(Path(match.path)) as video:
        frames = takewhile(lambda frame: frame.time <= last, video.frames(video.frame_before(ref, first)))
        for frame in dropwhile(lambda frame: frame.time < first, frames):
            boxes = np.array([[np.interp(frame.time, walk[:, 0], side) for side in walk.T[1:]] for walk in walks])
            picture, own_ref = video.picture(frame, as_played=ref.as_played)
            has_not_moved = latest and matches_hash(latest.look, picture.crop(as_box(latest.box)), is_frame=True)
            if not has_not_moved and not (box_iou(boxes[:1], boxes[1:]) > OVERLAP).any():
                yield (latest := _appearance(picture, as_box(boxes[0]), own_ref))


def _waypoints(track: list[Match]) -> np.ndarray:
    """Gives a track's times and boxes, [waypoints, 5]. An earlier release's index has only those of its sightings."""
    return np.vstack([np.array(one.sighting.trajectory or [one.sighting.time, *(one.box or ())]) for one in track])


def _appearance(picture: Image.Image, box: Box, ref: FrameRef | None) -> ErasedAppearance:
    erasure = _erased(box, ref, picture.size, perceptual_hash(picture.crop(box)))
    return erasure if ref else replace(erasure, pixels=pixel_checksum(picture))


def _erased(box: Box, ref: FrameRef | None, frame_size: Sequence[int], look: bytes) -> ErasedAppearance:
    region = (np.array(box) / np.tile(frame_size, 2)).tolist()
    return ErasedAppearance(list(box), ref and ref.frame, ref and ref.checksum, region, look)

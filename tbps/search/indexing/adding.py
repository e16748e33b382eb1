"""Adds files to a store: crops as they are, and footage by the people who are found in it.

Whoever has been forgotten stays out. Each file has to pass `_admit`, which goes by its name and its bytes, and then its
`Screening`, which goes by what it shows. Each sighting has to pass `_unexpired`.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image

from tbps.datasets.images import load_image, perceptual_hash
from tbps.footage.clocks import GUESS, local_time
from tbps.footage.detection import FRAME_SIZE, Detection
from tbps.footage.files import FoundFile, describe_kinds
from tbps.footage.names import camera_of
from tbps.footage.scanning import scan_pictures, scan_video
from tbps.footage.tracking import Tracker, mark_forgotten
from tbps.footage.tracks import Appearance, Sighting, Track
from tbps.footage.video import Video, is_video
from tbps.inference.encoder import Arrays, BaseEncoder
from tbps.search.indexing.erasures import Erasures, ForgottenVideo, Screening, digits_of, series_digest
from tbps.search.records import LAST_STABLE, File, TracksByFile
from tbps.search.stores.store import Store
from tbps.utils import UnreadableImage, UnreadableVideo, file_digest

FILE_GAP = 1.5  # seconds between one file's end and the next one's start, since clocks state whole seconds
STILL_WRITTEN = 60  # seconds. Hashing all of such a video each time that it grows would take longer than its new frames
# Why a file is held back:
IN_DOUBT = (
    "someone was forgotten in an earlier file of this name, and this one shows a person who could be them. "
    "If it is not them, give the file another name"
)
SAME_VIDEO = "it has frames of a video that was forgotten"
SAME_FOLDER = "its folder was forgotten. If it shows other people, move it to another folder"


class StartAgain(Exception):
    """The update has to compare the files again: it lets another command in, or it has marked some as unread."""


@dataclass
class Changes:
    """What an update did, in numbers of files."""

    encoded: int = 0
    unchanged: int = 0
    dropped: int = 0
    unreadable: list[str] = field(default_factory=list)  # a message each
    held_back: dict[Path, str] = field(default_factory=dict)  # why each may show someone who has been forgotten
    passed_over: Counter[str] = field(default_factory=Counter)  # what was not looked at, by kind
    people: int | None = None  # how many were detected; a track counts once. None for crops
    encoded_again: int = 0  # sightings, for a new model

    def messages(self) -> list[str]:
        """Lists what the user has to be told of the files that are not in the index, or not whole."""
        held_back = [f"Held back {path}: {reason}." for path, reason in self.held_back.items()]
        return list(filter(None, [*self.unreadable, *held_back, describe_kinds(self.passed_over)]))


@dataclass
class Adder:
    """Adds the files of one update, and notes the outcome in `changes`."""

    store: Store
    encoder: Callable[[], BaseEncoder]
    changes: Changes
    on_files: Callable[[int], object] = lambda _: None  # is told how many more are done

    def __post_init__(self) -> None:
        self.info = self.store.info()
        self.root = Path(self.info.images)
        self.erasures = Erasures(self.store.erasures())
        self.with_expired = cache(lambda: Erasures(self.store.erasures(with_expired=True)))
        self.kept_from = self.info.kept_from or -np.inf
        self.expired: dict[int | None, float] = {}  # the times of indexed files from before that, by their digests
        self.read_before: dict[bytes, float] = {}  # the times of the files that are to be read again, by their names

    def add(self, files: Sequence[FoundFile], detection: Detection | None) -> None:
        """Adds the people whom the `detection` finds in these files, or without one the files as crops."""
        earlier = self.store.files_where("digest = 0 AND name IN ?", [file.name for file in files])
        self.read_before = {file.name: file.taken for file in earlier}
        if self.info.kept_from:
            sizes = [file.size for file in files]
            alike = self.store.files_where("digest != 0 AND taken < ? AND size IN ?", self.kept_from, sizes)
            self.expired = {file.digest: file.taken for file in alike}
        if detection:
            self._add_footage(files, detection)
        else:
            self._add_crops(files)

    def _dated(self, file: File) -> File:
        """A file that does not state its time is as old as when it was first read, or as its expired original."""
        taken = self.read_before.get(file.name) or self.expired.get(file.digest, file.taken)
        return replace(file, taken=taken) if file.time_source == GUESS else file

    def _screening(self, file: File) -> Screening:
        """A file that does not state its time may also be a fresh copy of one that `forget --before` has erased."""
        may_be_fresh = file.time_source == GUESS and file.name not in self.read_before
        return Screening(self.with_expired() if may_be_fresh else self.erasures, file.name, file.digest)

    def _record(self, found: FoundFile) -> File | None:
        """Reads a file's digest and time, or gives None if it cannot be read. A video's time has yet to be set."""
        path = self.info.path_of(found.name)
        try:
            taken = self.info.clocks.taken(self.root, os.fsdecode(found.name))
            is_growing = time.time() - found.modified / 1e9 < STILL_WRITTEN and is_video(path.name)
            if is_growing and not self.erasures.are_any and self.store.files_named([found.name]):
                return File(*found._replace(stamp=0), None, *taken)  # an update that finds it unchanged adds its digest
            return self._dated(File(*found, file_digest(path), *taken))
        except OSError as error:
            self.changes.unreadable.append(f"Cannot read {path}: {error.strerror}.")
            return None

    def _admit(self, found: FoundFile) -> File | None:
        """Gives a file's record, or None if it cannot be read, or has to stay out whatever it shows."""
        if self.erasures.has_folder_of(found.name) and not self.erasures.has_file(found.name):
            self.changes.held_back[self.info.path_of(found.name)] = SAME_FOLDER
            return None
        file = None if self.erasures.has_file(found.name) else self._record(found)  # which reads all of it
        if self.erasures.has_file(found.name, file.digest if file else None):
            self.changes.passed_over["files that were forgotten"] += 1
            return None
        return file

    def _hold_back(self, file: File, reason: str) -> None:
        """Stores the file with no sightings, so that it is not read again until it changes."""
        self.store.add({replace(file, problem=reason, is_held_back=True, progress=None): ()}, {})

    def _unexpired(self, file: File, tracks: Sequence[Track]) -> list[Track]:
        """Leaves out the sightings that `forget --before` has ruled out. The file stays, so it is not read again."""
        start = self.kept_from - file.taken
        kept = []
        for track in tracks:
            if sightings := tuple(sighting for sighting in track.sightings if sighting.time >= start):
                kept.append(replace(track, sightings=sightings))
            else:
                self._note_expired("people", file)
        return kept

    def _note_expired(self, kind: str, file: File) -> None:
        clock = f"{local_time(file.taken):%Y-%m} by {camera_of(file.name) or self.root.name}"
        self.changes.passed_over[
            f"{kind} from before the time given to `forget` (dated {clock}; see --clock_offset)"
        ] += 1

    # Crops

    def _add_crops(self, files: Sequence[FoundFile]) -> None:
        """Encodes and stores crops. A thread writes each batch to the disk while the next one is encoded."""
        files = [file for file in files if not self.with_expired().are_any or self._screen_crop(file)]
        if not files:
            return
        with (
            ThreadPoolExecutor(self.encoder().decoders) as readers,
            ThreadPoolExecutor(1) as writer,
            closing(self.encoder().embed_files(self.root, [os.fsdecode(file.name) for file in files])) as batches,
        ):
            writing = writer.submit(lambda: None)  # the first batch has nothing to wait for
            for batch in batches:
                self.changes.unreadable += batch.errors
                found = [files[number] for number in batch.numbers]
                tracks = readers.map(self._track_of_crop, found)
                writing.result()
                writing = writer.submit(self._store_crops, found, tracks, batch.features)
                self.on_files(len(batch.numbers) + len(batch.errors))
            writing.result()

    def _screen_crop(self, found: FoundFile) -> bool:
        """Says whether the crop may be added."""
        if not (file := self._admit(found)):
            return False
        screening = self._screening(file)
        with suppress(UnreadableImage):  # the encoder will say so
            picture = load_image(self.info.path_of(file.name))
            if screening.is_forgotten_crop(picture):
                self.changes.passed_over["files that were forgotten"] += 1
                return False
            if screening.is_in_doubt([picture]):
                self._hold_back(file, IN_DOUBT)
                return False
        return True

    def _store_crops(self, found: list[FoundFile], tracks: Iterable[Track], features: Arrays) -> None:
        records = list(map(self._record, found))
        if files := {file: self._unexpired(file, [one]) for file, one in zip(records, tracks, strict=True) if file}:
            rows = [row for row, file in enumerate(records) if file and files[file]]
            self.store.add(files, {name: array[rows] for name, array in features.items()})
            self.changes.encoded += len(files)
        if self.store.is_wanted():
            raise StartAgain

    def _track_of_crop(self, file: FoundFile) -> Track:
        """Gives the one sighting that a crop is."""
        with suppress(UnreadableImage):  # it has gone since it was encoded
            crop = load_image(self.info.path_of(file.name), enough=(256, 256))
            return Track((Sighting(appearance=_appearance(crop)),))
        return Track((Sighting(),))

    # Footage

    def _add_footage(self, files: Sequence[FoundFile], detection: Detection) -> None:
        """Finds, encodes and stores the people in pictures, by the batch, and then in videos, one after another."""
        pictures = self._pictures([file for file in files if not is_video(os.fsdecode(file.name))])
        for first in pictures:  # asking for the batch size may load the detector, which forgotten files do not need
            self._add_pictures(dict([first, *islice(pictures, detection.detector.batch_size - 1)]), detection)
        for found in files:
            if is_video(os.fsdecode(found.name)):
                self._add_video(found, detection)
                self.on_files(1)

    def add_tracks(self, files: TracksByFile) -> None:
        """Encodes the crops of these tracks, and stores them."""
        files = {file: self._unexpired(file, tracks) for file, tracks in files.items()}
        tracks = list(chain(*files.values()))
        crops = _crops_of(tracks)
        self.store.add(files, self.encoder().embed_images(crops) if crops else {})
        self.changes.people = (self.changes.people or 0) + sum(track.continues is None for track in tracks)
        self.changes.encoded += sum(not file.is_unfinished for file in files)
        if self.store.is_wanted():
            raise StartAgain

    def _wanted(self, tracks: Sequence[Track]) -> list[Track]:
        """Leaves out the tracks in which a screening has found someone, and notes how the others look."""
        if forgotten := sum(track.forgotten for track in tracks):
            self.changes.passed_over["people who were forgotten"] += forgotten
        return [_with_appearances(track) for track in tracks if not track.forgotten]

    def _pictures(self, files: Sequence[FoundFile]) -> Iterator[tuple[File, Image.Image]]:
        """Opens each of these pictures that `_admit` lets in."""
        for found in files:
            self.on_files(1)
            try:
                if file := self._admit(found):
                    yield file, load_image(self.info.path_of(file.name))
            except UnreadableImage as error:
                self.changes.unreadable.append(str(error))

    def _add_pictures(self, pictures: dict[File, Image.Image], detection: Detection) -> None:
        wanted = {}
        for file, people in zip(pictures, scan_pictures(list(pictures.values()), detection.detector), strict=True):
            screening = self._screening(file)
            try:
                are_forgotten = screening(pictures[file], None, np.array([one.box for one in people]).reshape(-1, 4))
            except ForgottenVideo:
                self._hold_back(file, SAME_VIDEO)
                continue
            screened = [Track((one,), forgotten=is_so) for one, is_so in zip(people, are_forgotten, strict=True)]
            tracks = self._wanted(screened)
            if screening.is_in_doubt(_crops_of(tracks)):
                self._hold_back(file, IN_DOUBT)
            else:
                wanted[file] = tracks
        if wanted:
            self.add_tracks(wanted)

    def _add_video(self, found: FoundFile, detection: Detection) -> None:
        try:
            with Video(self.info.path_of(found.name)) as video:
                if file := self._admit(found):
                    self._scan(video, file, detection)
                elif self.erasures.are_any and self.store.files_named([found.name]):
                    self.store.erase([found.name])  # it has grown into a forgotten one
                    self.store.scrub()
        except (UnreadableVideo, FileNotFoundError) as error:  # a recorder may delete it meanwhile
            self.changes.unreadable.append(str(error))
        except ForgottenVideo:
            assert file
            self.store.erase([file.name])
            self.store.scrub()
            self._hold_back(file, SAME_VIDEO)

    def _timed(self, file: File, video: Video, length: float) -> File:
        taken, source = self.info.clocks.taken(self.root, os.fsdecode(file.name), video, length)
        return self._dated(replace(file, taken=taken, time_source=source, length=length))

    def _scan(self, video: Video, file: File, detection: Detection) -> None:
        """Stores a video's tracks segment by segment, from where an earlier scan of it stopped."""
        resumed = next((earlier.progress for earlier in self.store.files_named([file.name])), None)
        file = self._timed(file, video, video.duration or 0)
        if video.duration and file.taken + video.duration < self.kept_from and not resumed:
            self._note_expired("videos", file)
            self.store.add({file: ()}, {})
            return
        tracker = Tracker(detection)
        if resumed:  # a walk from the previous file may have been forgotten since the scan stopped
            resumed = without_people(resumed, tracks=self.erasures.numbers)
        else:
            self._carry_over(tracker, file)
        screening = self._screening(file)
        stored_progress = resumed
        unstored: list[Track] = []
        forgotten: list[Sighting] = []
        for tracks, progress in scan_video(video, detection, tracker, resumed, screening):
            unstored += self._wanted(tracks)
            forgotten += [sighting for track in tracks if track.forgotten for sighting in track.sightings]
            if progress and (resumed or screening.is_settled):  # until then, the file may have to be held back
                self.add_tracks({replace(file, progress=progress): unstored})
                stored_progress = progress
                unstored = []

        file = self._timed(file, video, video.length)
        file = replace(file, ending=json.dumps(tracker.state()), problem=video.damage())
        if not resumed and screening.is_in_doubt(_crops_of(unstored)):
            self._hold_back(file, IN_DOUBT)
            return
        if stored_progress and file.taken + video.length >= self.kept_from:
            # If the file grows, its scan goes on from there. The unstored tracks, which its end cut off, then go.
            kept = max((match.number for match in self.store.sightings_in([file.name])), default=-1)
            state = json.loads(without_people(stored_progress, forgotten))
            file = replace(file, progress=json.dumps(state | {LAST_STABLE: kept}))
        self.add_tracks({file: unstored})

    def _carry_over(self, tracker: Tracker, file: File) -> None:
        """Lets the tracks of the recorder's previous file go on in this one."""
        series = series_digest(file)
        ends_at_its_start = "ending IS NOT NULL AND taken + length BETWEEN ? AND ? ORDER BY abs(taken + length - ?)"
        ended = self.store.files_where(ends_at_its_start, file.taken - FILE_GAP, file.taken + FILE_GAP, file.taken)
        ended = [one for one in ended if series_digest(one) == series]
        for erased in self.erasures.endings:  # each stands in for a file that has been deleted, or has expired
            if erased.name == series and abs(erased.frame / 1000 - file.taken) <= FILE_GAP:
                digits, length, ending = json.loads(erased.look)
                ended.append(replace(file, name=digits.encode(), length=length, ending=json.dumps(ending)))
        # The number at a name's end may be a counter or a channel. So of several files, take the one that ends alike.
        ended.sort(key=lambda one: [a != b for a, b in zip(digits_of(one)[::-1], digits_of(file)[::-1], strict=False)])
        if ended and (earlier := ended[0]).ending and earlier.length:
            tracks = {match.sighting: match.track for match in self.store.sightings_in([earlier.name])}
            kept_from = self.kept_from - earlier.taken  # in seconds into that file
            tracker.carry_over(json.loads(earlier.ending), earlier.length, tracks.get, kept_from)


def without_people(progress: str, sightings: Collection[Sighting] = (), tracks: Collection[int | None] = ()) -> str:
    """Applies `mark_forgotten` to the tracker's state in a scan's progress."""
    state = json.loads(progress)
    return json.dumps(state | {"tracks": mark_forgotten(state["tracks"], sightings, tracks)})


def _appearance(crop: Image.Image) -> Appearance:
    return Appearance(perceptual_hash(crop).hex(), crop.info.get(FRAME_SIZE, crop.size))


def _with_appearances(track: Track) -> Track:
    sightings = (replace(one, appearance=_appearance(one.crop)) if one.crop else one for one in track.sightings)
    return replace(track, sightings=tuple(sightings))


def _crops_of(tracks: Sequence[Track]) -> list[Image.Image]:
    return [sighting.crop for track in tracks for sighting in track.sightings if sighting.crop]

"""Adds files to a store: crops as they are, and footage by the people who are found in it."""

import json
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tbps.datasets.images import load_image
from tbps.footage.detection import Detection
from tbps.footage.files import FoundFile, describe_kinds, file_digest
from tbps.footage.names import series_of
from tbps.footage.scanning import scan_pictures, scan_video
from tbps.footage.tracking import WalkTracker
from tbps.footage.tracks import Sighting, Track
from tbps.footage.video import Video, is_video
from tbps.inference.protocol import Arrays, ImageEncoder
from tbps.search.indexing.erasures import Erasures, ForgottenVideo, Screening
from tbps.search.indexing.growth import finished_progress
from tbps.search.records import Entry, Erasure, File
from tbps.search.stores.store import Store
from tbps.utils.errors import UnreadableImage, UnreadableVideo

FILE_GAP = 1.5  # seconds between one file's end and the next one's start, since clocks state whole seconds
STILL_WRITTEN = 60  # seconds. Hashing all of such a video each time that it grows would take longer than its new frames
EXPIRED = "people from before the time that was given to `forget`"
IN_DOUBT = (
    "someone was forgotten in an earlier file of this name, and this one shows a person who could be them. "
    "If it is not them, give the file another name"
)
SAME_VIDEO = "it has frames of a video that was forgotten"


@dataclass
class Changes:
    """What an update did, in numbers of files."""

    encoded: int = 0
    unchanged: int = 0
    dropped: int = 0
    unreadable: list[str] = field(default_factory=list)  # a message each
    held_back: list[str] = field(default_factory=list)  # likewise
    passed_over: Counter[str] = field(default_factory=Counter)  # what was not looked at, by kind
    people: int | None = None  # how many were detected; a track counts once. None for crops
    encoded_again: int = 0  # sightings, for a new model

    def messages(self) -> list[str]:
        """What the user has to be told of the files that are not in the index, or not whole."""
        return list(filter(None, [*self.unreadable, *self.held_back, describe_kinds(self.passed_over)]))


class Adder:
    """One update's work. `on_files` is told how many more files are done."""

    def __init__(
        self,
        store: Store,
        encoder: Callable[[], ImageEncoder],
        changes: Changes,
        on_files: Callable[[int], object] = lambda _: None,
    ) -> None:
        about = store.about()
        self.store, self.encoder, self.changes, self.on_files = store, encoder, changes, on_files
        self.root, self.clocks, self.erasures = Path(about.images), about.clocks, Erasures(store.erasures())
        self.kept_from = about.kept_from or -math.inf

    def _path(self, file: FoundFile | File) -> Path:
        return self.root / os.fsdecode(file.name)

    def _described(self, found: FoundFile) -> File | None:
        """None if it cannot be read. A video's time has yet to be set."""
        try:
            taken = self.clocks.taken(self.root, os.fsdecode(found.name))
            is_growing = time.time() - found.modified / 1e9 < STILL_WRITTEN and is_video(os.fsdecode(found.name))
            if is_growing and not self.erasures.are_any and self.store.files_named([found.name]):
                return File(*found._replace(stamp=0), None, *taken)  # an update that finds it unchanged adds its digest
            return File(*found, file_digest(self._path(found)), *taken)
        except OSError as error:
            self.changes.unreadable.append(f"Cannot read {self._path(found)}: {error.strerror}.")
            return None

    def _admitted(self, found: FoundFile) -> tuple[File, Screening] | None:
        """None if the file cannot be read, or has to stay out whatever it shows."""
        if not (file := self._described(found)):
            return None
        screening = Screening(self.erasures, file.name, file.digest or 0)
        if screening.is_forgotten:
            self.changes.passed_over["files that were forgotten"] += 1
        elif self.erasures.has_folder_of(file.name):
            reason = "its folder was forgotten. If it shows other people, move it to another folder"
            self.changes.held_back.append(held_back_message(self._path(file), reason))
        else:
            return file, screening
        return None

    def _hold_back(self, file: File, reason: str) -> None:
        self.store.add([Entry(replace(file, problem=reason, is_held_back=True, progress=None), ())], {})

    def _unexpired(self, entry: Entry) -> Entry:
        """Without the sightings that `forget --before` has ruled out. The file is noted, so it is not read again."""
        start = self.kept_from - entry.file.taken
        tracks = [replace(x, sightings=tuple(one for one in x.sightings if one.time >= start)) for x in entry.tracks]
        if expired := sum(not track.sightings for track in tracks):
            self.changes.passed_over[EXPIRED] += expired
        return entry._replace(tracks=[track for track in tracks if track.sightings])

    # Crops

    def add_crops(self, files: Sequence[FoundFile]) -> None:
        """A thread writes each batch to the disk while the next one is encoded."""
        files = [file for file in files if not self.erasures.are_any or self._is_other_crop(file)]
        if not files:
            return
        writing = None
        with (
            ThreadPoolExecutor(1) as writer,
            closing(self.encoder().embed_files(self.root, [os.fsdecode(file.name) for file in files])) as batches,
        ):
            for batch in batches:
                self.changes.unreadable += batch.errors
                if writing:
                    writing.result()
                writing = writer.submit(self._store_crops, [files[number] for number in batch.numbers], batch.features)
                self.on_files(len(batch.numbers) + len(batch.errors))
            if writing:
                writing.result()

    def _is_other_crop(self, found: FoundFile) -> bool:
        """Whether it is none of those that have been forgotten."""
        if not (admitted := self._admitted(found)):
            return False
        file, screening = admitted
        with suppress(UnreadableImage):  # the encoder will say so
            picture = load_image(self._path(file))
            if screening.is_forgotten_crop(picture):
                self.changes.passed_over["files that were forgotten"] += 1
                return False
            if screening.is_in_doubt([Track((Sighting(crop=picture),))]):
                self._hold_back(file, IN_DOUBT)
                return False
        return True

    def _store_crops(self, found: list[FoundFile], features: Arrays) -> None:
        if files := {row: file for row, one in enumerate(found) if (file := self._described(one))}:
            rows = [row for row, file in files.items() if file.taken >= self.kept_from]
            entries = [self._unexpired(Entry(file)) for file in files.values()]
            self.store.add(entries, {name: array[rows] for name, array in features.items()})
            self.changes.encoded += len(files)

    # Footage

    def add_footage(self, files: Sequence[FoundFile], detection: Detection) -> None:
        """Pictures go through the detector in batches, and videos one after another."""
        pictures = [file for file in files if not is_video(os.fsdecode(file.name))]
        size = detection.detector.batch_size if pictures else 1
        for start in range(0, len(pictures), size):
            self._add_pictures(pictures[start : start + size], detection)
            self.on_files(len(pictures[start : start + size]))
        for found in files:
            if is_video(os.fsdecode(found.name)):
                self._add_video(found, detection)
                self.on_files(1)

    def add_tracks(self, entries: Sequence[Entry]) -> None:
        """Encodes the crops of these tracks, and stores them."""
        entries = list(map(self._unexpired, entries))
        tracks = [track for entry in entries for track in entry.tracks]
        crops = [one.crop for track in tracks for one in track.sightings if one.crop]
        self.store.add(entries, self.encoder().embed_images(crops) if crops else {})
        self.changes.people = (self.changes.people or 0) + sum(track.continues is None for track in tracks)
        self.changes.encoded += sum(not entry.file.is_unfinished for entry in entries)

    def _wanted(self, tracks: Sequence[Track]) -> list[Track]:
        if unwanted := sum(track.unwanted for track in tracks):
            self.changes.passed_over["people who were forgotten"] += unwanted
        return [track for track in tracks if not track.unwanted]

    def _leave_no_name(self, file: File) -> None:
        """For a file in which only forgotten people were found. The same bytes are not scanned again."""
        self.store.erase([file.name], erasures=[Erasure(content=file.digest, whole_file=True)])
        self.store.scrub()

    def _add_pictures(self, found: Sequence[FoundFile], detection: Detection) -> None:
        readable, entries = [], []
        for file, screening in filter(None, map(self._admitted, found)):
            try:
                readable.append((file, screening, load_image(self._path(file))))
            except UnreadableImage as error:
                self.changes.unreadable.append(str(error))
        scanned = scan_pictures([picture for *_, picture in readable], detection.detector)
        for (file, screening, picture), people in zip(readable, scanned, strict=True):
            unwanted = screening(picture, None, np.array([one.box for one in people]).reshape(-1, 4))
            tracks = self._wanted([Track((one,), unwanted=is_so) for one, is_so in zip(people, unwanted, strict=True)])
            if screening.is_in_doubt(tracks):
                self._hold_back(file, IN_DOUBT)
            elif people and not tracks:
                self._leave_no_name(file)
            else:
                entries.append(Entry(file, tracks))
        self.add_tracks(entries)

    def _add_video(self, found: FoundFile, detection: Detection) -> None:
        try:
            with Video(self._path(found)) as video:
                if admitted := self._admitted(found):
                    self._scan(video, file := admitted[0], admitted[1], detection)
                elif self.erasures.are_any and self.store.files_named(
                    [found.name]
                ):  # it has grown into a forgotten one
                    self.store.erase([found.name])
                    self.store.scrub()
        except UnreadableVideo as error:
            self.changes.unreadable.append(str(error))
        except ForgottenVideo:
            self.store.erase([file.name])
            self.store.scrub()
            self._hold_back(file, SAME_VIDEO)

    def _scan(self, video: Video, file: File, screening: Screening, detection: Detection) -> None:
        def timed(length: float) -> File:
            taken, source = self.clocks.taken(self.root, os.fsdecode(file.name), video, length)
            return replace(file, taken=taken, time_source=source, length=length)

        resumed = next((one.progress for one in self.store.files_named([file.name])), None)
        file, tracker, waiting, has_forgotten = timed(video.duration or 0), WalkTracker(detection), [], False
        if video.duration and file.taken + video.duration < self.kept_from and not resumed:
            self.changes.passed_over["videos from before the time that was given to `forget`"] += 1
            self.store.add([Entry(file, ())], {})
            return
        if not resumed:
            self._carry_over(tracker, file)
        stored = resumed
        for tracks, progress in scan_video(video, detection, tracker, resumed, screening):
            waiting += self._wanted(tracks)
            has_forgotten |= any(track.unwanted for track in tracks)
            if progress and (resumed or screening.is_settled):  # until then, the file may have to be held back
                self.add_tracks([Entry(replace(file, progress=progress), waiting)])
                waiting, stored = [], progress
        in_sight = tracker.state()
        file = replace(timed(video.length), ending=json.dumps(in_sight) if in_sight else None, problem=video.damage())
        if not resumed and screening.is_in_doubt(waiting):
            self._hold_back(file, IN_DOUBT)
        elif has_forgotten and not waiting and not self.store.sightings_in([file.name]):
            self._leave_no_name(file)
        else:
            can_go_on = stored and not has_forgotten and file.taken >= self.kept_from
            reached = finished_progress(self.store, file, stored) if stored and can_go_on else None
            self.add_tracks([Entry(replace(file, progress=reached), waiting)])

    def _carry_over(self, tracker: WalkTracker, file: File) -> None:
        """Lets the walks of the recorder's previous file go on in this one."""
        series = series_of(os.fsdecode(file.name))
        for earlier in self.store.files_ending(file.taken - FILE_GAP, file.taken + FILE_GAP):
            if earlier.ending and earlier.length and series_of(os.fsdecode(earlier.name)) == series:
                tracks = {match.sighting: match.track for match in self.store.sightings_in([earlier.name])}
                tracker.carry_over(json.loads(earlier.ending), earlier.length, tracks.get)
                return


def held_back_message(path: Path, reason: str) -> str:
    """What to tell the user of a file that is not indexed, since it may show someone who has been forgotten."""
    return f"Held back {path}: {reason}."

"""Encodes files into a store: crops as they are, and footage by the people that are found in it."""

import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbps.encoders.protocol import Arrays, Embedder
from tbps.errors import UnreadableVideo
from tbps.footage.detection import Detection
from tbps.footage.files import ImageFile, file_digest
from tbps.footage.scanning import scan_pictures, scan_video
from tbps.footage.times import picture_time
from tbps.footage.tracking import Sighting
from tbps.footage.video import Video, is_video
from tbps.search.exclusions import Exclusions, drop_if_empty
from tbps.search.items import Content, Place
from tbps.search.store import Store

Person = list[tuple[Place, Sighting]]


@dataclass
class Changes:
    """What an update did, in numbers of files."""

    encoded: int = 0
    unchanged: int = 0
    dropped: int = 0
    unreadable: list[str] = field(default_factory=list)  # a message each
    passed_over: Counter[str] = field(default_factory=Counter)  # what was not looked at, by kind
    people: int | None = None  # how many were detected; a track counts once. None for crops


def describe_file(path: Path, file: ImageFile) -> Content:
    """A picture's digest and time."""
    return Content(file_digest(path), picture_time(path) or file.modified / 1e9)


class Encoding:
    """One update's work. `bar` counts the files."""

    def __init__(self, root: Path, store: Store, encoder: Embedder, changes: Changes, bar: Any) -> None:
        self.root, self.store, self.encoder, self.changes, self.bar = root, store, encoder, changes, bar
        self.exclusions = Exclusions(store)
        self._thinned: set[bytes] = set()  # the files in which forgotten people were found

    def _path(self, file: ImageFile) -> Path:
        return self.root / os.fsdecode(file.name)

    def _admit(self, file: ImageFile) -> Content | None:
        """The file's digest and time. None if it has been forgotten, or cannot be read."""
        path = self._path(file)
        try:
            content = Content(file_digest(path)) if is_video(path.name) else describe_file(path, file)
            if not self.exclusions.has_file(path, file.name, content.digest):
                return content
            self.changes.passed_over["files that were forgotten"] += 1
        except OSError as error:
            self.changes.unreadable.append(f"Cannot read {path}: {error.strerror}.")
        return None

    def add_crops(self, files: Sequence[ImageFile]) -> None:
        """A thread writes each batch to the disk while the next one is encoded."""
        files = [file for file in files if not self.exclusions.knows_name(file.name) or self._admit(file)]
        writing = None
        with (
            ThreadPoolExecutor(1) as writer,
            closing(self.encoder.embed_files(self.root, [os.fsdecode(file.name) for file in files])) as batches,
        ):
            for batch in batches:
                self.changes.unreadable += batch.errors
                if writing:
                    writing.result()
                writing = writer.submit(self._store_crops, [files[number] for number in batch.numbers], batch.features)
                self.bar.update(len(batch.numbers) + len(batch.errors))
            if writing:
                writing.result()

    def _store_crops(self, files: list[ImageFile], features: Arrays) -> None:
        if contents := {row: content for row, file in enumerate(files) if (content := self._admit(file))}:
            kept = {name: array[list(contents)] for name, array in features.items()}
            self.store.add([files[row] for row in contents], kept, list(contents.values()))
            self.changes.encoded += len(contents)

    def add_footage(self, files: Sequence[ImageFile], detection: Detection) -> None:
        """Pictures go through the detector in batches, and videos one after another."""
        pictures, size = [file for file in files if not is_video(os.fsdecode(file.name))], detection.detector.batch_size
        for start in range(0, len(pictures), size):
            self._add_pictures(pictures[start : start + size], detection)
            self.bar.update(len(pictures[start : start + size]))
        for file in files:
            if is_video(os.fsdecode(file.name)):
                try:
                    self._add_video(file, detection)
                except UnreadableVideo as error:
                    self.changes.unreadable.append(str(error))
                self.bar.update()

    def _add_pictures(self, files: Sequence[ImageFile], detection: Detection) -> None:
        contents = {file: content for file in files if (content := self._admit(file))}
        scanned = scan_pictures([self._path(file) for file in contents], detection.detector)
        readable = []
        for (file, content), found in zip(contents.items(), scanned, strict=True):
            if isinstance(found, str):
                self.changes.unreadable.append(found)
                continue
            is_forgotten = self.exclusions.of_people(self._path(file), file.name, content.digest)
            people = [[(Place(one.box), one)] for one in found if not is_forgotten(one.box, None)]
            self._count_forgotten(file, len(found) - len(people))
            readable.append((file, content, people))
        self._store_people(readable)

    def _add_video(self, file: ImageFile, detection: Detection) -> None:
        if not (content := self._admit(file)):
            return
        with self.store.reading() as catalogue:
            begun = catalogue.execute("SELECT progress, taken FROM files WHERE name = ?", [file.name]).fetchone()
        resumed, taken = begun or (None, None)
        is_forgotten = self.exclusions.of_people(self._path(file), file.name, content.digest)
        with Video(self._path(file)) as video:
            content = content._replace(taken=taken or video.started or file.modified / 1e9)
            for found, progress, damage in scan_video(video, detection, resumed, is_unwanted=is_forgotten):
                tracks = [track for track in found if not track.unwanted]
                self._count_forgotten(file, len(found) - len(tracks))
                people = [[(Place(one.box, one.mark, t.start, t.end), one) for one in t.sightings] for t in tracks]
                self._store_people([(file, content._replace(progress=progress, damage=damage), people)])

    def _count_forgotten(self, file: ImageFile, count: int) -> None:
        if count:
            self.changes.passed_over["people who were forgotten"] += count
            self._thinned.add(file.name)

    def _store_people(self, found: list[tuple[ImageFile, Content, list[Person]]]) -> None:
        contents, crops = [], []
        for _, content, people in found:
            contents.append(content._replace(people=[[place for place, _ in person] for person in people]))
            crops += [sighting.crop for person in people for _, sighting in person if sighting.crop]
        self.store.add([file for file, *_ in found], self.encoder.embed_images(crops) if crops else {}, contents)
        self.changes.people = (self.changes.people or 0) + sum(len(content.people) for content in contents)
        self.changes.encoded += sum(not content.progress for content in contents)
        for name in self._thinned.intersection(file.name for file, *_ in found):
            with self.store.writing() as catalogue:
                drop_if_empty(catalogue, name)

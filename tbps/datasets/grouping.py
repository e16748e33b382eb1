"""Reads the rows of a data set's files, and groups the sound ones into a record for each image.

The rows of large files are written into the cache, once, as an Arrow file. Later starts only map it into memory.
"""

import hashlib
import json
import logging
import shutil
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbps.datasets import Fault
from tbps.datasets.columns import named_roles
from tbps.datasets.formats import AnnotationFile, are_large
from tbps.datasets.layout import Layout
from tbps.datasets.records import (
    SPLIT_CODES,
    PackedStrings,
    RecordTable,
    inverse,
    number_identities,
    order_pairs,
    under_folder,
)
from tbps.datasets.rows import ROWS, check_rows, tidy_paths
from tbps.utils import limits
from tbps.utils.cache import cache_entry
from tbps.utils.directory import read_json, write_json
from tbps.utils.errors import UserError

log = logging.getLogger(__name__)

CACHE_VERSION = 3
MOST_FAULTS = 1000  # of large files; reading stops after so many


class RecordReader:
    """Reads the files of a data set. What is wrong with a row goes to `faults`, and the row is left out."""

    def __init__(self, layout: Layout, columns: Mapping[str, str], faults: list[Fault]) -> None:
        self.layout = layout
        self.columns = columns  # of `--columns`
        self.faults = faults
        self.warnings: list[Fault] = []
        self.notes: list[str] = []  # how the files were read
        self.are_tracks = False  # they have the columns that `tbps crop` writes
        # Users should not have to edit a public data set, so one fault of each of these kinds is only a warning there.
        self._forgiven = {"no_caption", "repeated_path"} if layout.source and layout.source.counts else set()
        self._most_faults = MOST_FAULTS if not layout.source and are_large(layout.files) else None
        self._parts: list[tuple[int, str]] = []  # the first row of each, and words such as "a.csv, line"

    def read(self) -> RecordTable:
        """Gives the sound records."""
        if self._most_faults:
            return self._read_through_cache()
        rows = pa.Table.from_batches(list(self._checked_rows()), ROWS)
        return _records(rows, self._group(rows)) if len(rows) else RecordTable.of([])

    def _read_through_cache(self) -> RecordTable:
        files = self.layout.files
        places = [(str(file.resolve()), split, self.layout.image_prefix(file)) for file, split in files.items()]
        versions = [[status.st_size, status.st_mtime_ns, status.st_ctime_ns] for status in map(Path.stat, files)]
        with cache_entry("tables", (CACHE_VERSION, places, sorted(self.columns.items())), list(files)) as folder:
            summary = folder / "summary.json"  # is written last, so a folder that has it is whole
            if summary.is_file() and (saved := read_json(summary))["versions"] == versions:
                self.notes = saved["notes"]
                self.warnings = [Fault(*warning) for warning in saved["warnings"]]
                self.are_tracks = saved["are_tracks"]
                return _cached_records(folder, saved["stamp"])

            log.info("Preparing a table of the annotations in %s. This is done once", folder)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            with pa.ipc.new_file(str(folder / "rows.arrow"), ROWS) as writer:
                for batch in self._checked_rows():
                    if len(self.faults) >= MOST_FAULTS:
                        return RecordTable.of([])
                    writer.write_batch(batch)
            if not len(_cached_rows(folder)):
                return RecordTable.of([])
            for name, array in self._group(_cached_rows(folder)).items():
                np.save(folder / name, array)
            pa.default_memory_pool().release_unused()
            stamp = self._stamp()
            if not self.faults:
                found = {"notes": self.notes, "warnings": self.warnings, "are_tracks": self.are_tracks}
                write_json(found | {"versions": versions, "stamp": stamp}, summary)
            return _cached_records(folder, stamp)

    def _stamp(self) -> str:
        digest = hashlib.sha256(json.dumps([*self.layout.files.values(), sorted(self.columns.items())]).encode())
        for path in self.layout.files:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _report(self, fault: Fault) -> None:
        if fault.kind == "empty_caption":
            self.warnings.append(fault)
        elif fault.kind in self._forgiven:
            self._forgiven.remove(fault.kind)
            self.warnings.append(Fault("skipped_record", f"Skipped one record: {fault.message}"))
        else:
            self.faults.append(Fault("bad_record", fault.message))

    def _checked_rows(self) -> Iterator[pa.RecordBatch]:
        plugin = self.layout.source and self.layout.source.read
        rows = pairs = 0
        for path, split in self.layout.files.items():
            file = AnnotationFile(path, named_roles(self.columns), faults=self.faults, notes=self.notes)
            for raw in file.parts_from_plugin(plugin) if plugin else file.parts():
                batch, faults = check_rows(raw, split)
                for fault in faults:
                    self._report(fault)
                if folder := self.layout.image_prefix(path):
                    batch = batch.set_column(0, "path", tidy_paths(under_folder(folder, batch["path"])))
                self.are_tracks |= "source_box" in raw.headers
                self._parts.append((rows, f"{path}, {raw.label}"))
                rows += len(batch)
                pairs += len(batch["captions"].flatten())
                if pairs > limits.PAIRS:
                    raise UserError(f"{path} brings the captions past the limit of {limits.PAIRS:,}. Use fewer.")
                yield batch

    def _group(self, rows: pa.Table) -> dict[str, np.ndarray]:
        """Groups the rows by image, in the order in which the images first appear, and gives what `_records` needs.

        The strings stay in the files' order. Only numbers are sorted.
        """
        paths = PackedStrings(rows["path"])
        ranks, first_of_rank = ranked = paths.ranks()
        has_ids = pc.max(pc.binary_length(rows["identity"])).as_py() > 0
        identities = PackedStrings(rows["identity"]) if has_ids else paths
        names, people = number_identities(identities, None if has_ids else ranked)
        is_kept = self._check_together(rows, names, people, first_of_rank[ranks])

        by_appearance = np.argsort(first_of_rank)
        first_rows = first_of_rank[by_appearance]
        image_of_rank = inverse(by_appearance)
        counts = pc.list_value_length(rows["captions"]).to_numpy()

        def sum_by_image(values: np.ndarray) -> np.ndarray:
            return np.bincount(ranks, values * is_kept)[by_appearance].astype(np.int32)

        def by_pair(images: np.ndarray) -> np.ndarray:
            return np.repeat(np.where(is_kept, images, len(first_rows)), counts)  # those left out sort to the end

        has_paraphrases = sum_by_image(rows["has_paraphrases"].to_numpy()) > 0
        by_image = np.argsort(by_pair(image_of_rank[ranks]), kind="stable").astype(np.int32)
        columns = ["captions", "paraphrases"] if has_paraphrases.any() else ["captions"]
        texts = [PackedStrings(pc.list_flatten(rows[column])) for column in columns]
        kept_pairs = counts[is_kept].sum()
        return {
            "path_rows": first_rows,
            "name_rows": np.asarray(names.rows),
            "has_ids": np.array(has_ids),  # without ids, the paths stand for them
            "caption_rows": by_image[:kept_pairs],  # places among all the rows' captions
            "identities": people[first_rows],
            "splits": rows["split"].to_numpy()[first_rows],
            "model_labelled": sum_by_image(rows["model_labelled"].to_numpy()) > 0,
            "has_paraphrases": has_paraphrases,
            "caption_counts": sum_by_image(counts),
            "sorted_images": image_of_rank,
            "sorted_pairs": inverse(by_image)[order_pairs(by_pair(ranks), *texts)[:kept_pairs]],
        }

    def _check_together(
        self, rows: pa.Table, names: PackedStrings, people: np.ndarray, first: np.ndarray
    ) -> np.ndarray:
        """Reports the rows that contradict others, and says which are kept. `first` is each one's image's first row."""
        paths = PackedStrings(rows["path"])
        splits = rows["split"].to_numpy()

        def report(row: int, kind: str, message: str) -> None:
            _, words = self._parts[bisect_right(self._parts, row, key=lambda part: part[0]) - 1]
            self._report(Fault(kind, f"{words} {rows['number'][row]} {message}"))

        is_kept = (people == people[first]) & (splits == splits[first])
        for row in np.flatnonzero(~is_kept)[: self._most_faults].tolist():
            if people[row] != people[first[row]]:
                values = f"id {names[people[row]]!r}, but an earlier row gave {names[people[first[row]]]!r}"
                fix = "Keep one. Whole frames with boxes are for `tbps test --detect`."
            else:
                earlier = SPLIT_CODES[splits[first[row]]]
                values = f"split {SPLIT_CODES[splits[row]]!r}, but an earlier row gave {earlier!r}"
                fix = "Keep one."
            report(row, "repeated_path", f"gives {paths[row]} the {values}. {fix}")

        lacks = {"id": (people == 0) & (names[0] == ""), "split": splits == SPLIT_CODES.index("")}
        for column, is_blank in lacks.items():
            if (is_kept & ~is_blank).any():
                fix = f"has no {column}, though other rows have one. Fill it in, or remove that column from every row."
                for row in np.flatnonzero(is_kept & is_blank)[: self._most_faults].tolist():
                    report(row, "bad_record", f"({paths[row]}) {fix}")

        complete = np.flatnonzero(is_kept & ~lacks["id"] & ~lacks["split"]).astype(np.int32)
        first_of_person = np.full(len(names), len(people), np.int32)
        np.minimum.at(first_of_person, people[complete], complete)
        strays = complete[splits[complete] != splits[first_of_person[people[complete]]]]
        for person, row in list({people[row]: row for row in strays}.items())[: self._most_faults]:
            places = [f"{SPLIT_CODES[splits[one]]} ({paths[one]})" for one in (first_of_person[person], row)]
            fix = "Keep each person in one split, and give different people different ids."
            message = f"Identity {names[person]!r} is in both {places[0]} and {places[1]}. {fix}"
            self.faults.append(Fault("identity_in_two_splits", message))
        return is_kept


def _records(rows: pa.Table, groups: dict[str, np.ndarray], stamp: str = "") -> RecordTable:
    """Makes the records of the grouped rows, without copying a string."""
    return RecordTable(
        PackedStrings(rows["path"], groups["path_rows"]),
        PackedStrings(rows["identity" if groups["has_ids"] else "path"], groups["name_rows"]),
        **{key: groups[key] for key in ("identities", "splits", "model_labelled", "has_paraphrases", "caption_counts")},
        captions=PackedStrings(pc.list_flatten(rows["captions"]), groups["caption_rows"]),
        paraphrases=PackedStrings(pc.list_flatten(rows["paraphrases"]), groups["caption_rows"]),
        stamp=stamp,
        sorted_order=(groups["sorted_images"], groups["sorted_pairs"]),
    )


def _cached_rows(folder: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow"))).read_all()


def _cached_records(folder: Path, stamp: str) -> RecordTable:
    """Maps a cache entry into memory. It is read from the disk as it is used, and processes share it."""
    groups = {path.stem: np.asarray(np.load(path, "r")) for path in folder.glob("*.npy")}
    return _records(_cached_rows(folder), groups, stamp)

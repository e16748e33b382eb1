"""Reads the rows of a data set's files, and groups the sound ones into a record for each image.

The records of large files are written into the cache, once. Later starts only map them into memory.
"""

import hashlib
import json
import shutil
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from tbps.datasets import Fault
from tbps.datasets.columns import column_key, named_roles
from tbps.datasets.formats import AnnotationFile, are_large
from tbps.datasets.layout import Layout
from tbps.datasets.records import (
    FACTS,
    SPLIT_CODES,
    STRINGS,
    PackedStrings,
    RecordTable,
    concatenate,
    inverse,
    mapped_strings,
    number_identities,
)
from tbps.datasets.rows import check_rows
from tbps.utils import UserError, limits, log, read_json, write_json
from tbps.utils.cache import cache_entry

CACHE_VERSION = 7
MOST_FAULTS = 1000  # of large files; reading stops after so many


class RecordReader:
    """Reads the files of a data set. What is wrong with a row goes to `faults`, and the row is left out."""

    def __init__(self, layout: Layout, columns: Mapping[str, str], fields: Sequence[str], faults: list[Fault]) -> None:
        self.layout = layout
        self.columns = columns  # of `--columns`
        self.fields = list(fields)
        self.faults = faults
        self.warnings: list[Fault] = []
        self.notes: list[str] = []  # how the files were read
        self.are_tracks = False  # they have the columns that `tbps crop` writes
        # Users should not have to edit a public data set, so one fault of each of these kinds is only a warning there.
        self._forgiven = {"no_caption", "repeated_path"} if layout.source and layout.source.counts else set()
        self._most_faults = MOST_FAULTS if not layout.source and are_large(layout.files) else None
        self._parts: list[tuple[int, str, np.ndarray]] = []  # first row, words such as "a.csv, line", and numbers

    def read(self) -> RecordTable:
        """Gives the sound records."""
        if self._most_faults:
            return self._read_through_cache()
        rows = concatenate(self._checked_rows())
        return _records([getattr(rows, name).strings for name in STRINGS], self._group(rows)) if rows else rows

    def _read_through_cache(self) -> RecordTable:
        files = self.layout.files
        places = [(str(file.resolve()), split, self.layout.image_prefix(file)) for file, split in files.items()]
        versions = [[status.st_size, status.st_mtime_ns, status.st_ctime_ns] for status in map(Path.stat, files)]
        key = (CACHE_VERSION, places, sorted(self.columns.items()), self.fields)
        with cache_entry("tables", key, list(files)) as folder:
            summary = folder / "summary.json"  # is written last, so a folder that has it is whole
            if summary.is_file() and (saved := read_json(summary))["versions"] == versions:
                self.notes = saved["notes"]
                self.warnings = [Fault(*warning) for warning in saved["warnings"]]
                self.are_tracks = saved["are_tracks"]
                return _cached_records(folder, saved["stamp"])

            log.info("Preparing a table of the annotations in %s. This is done once", folder)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            stamp = self._stamp()  # first, so that an edit meanwhile counts as a change
            rows = concatenate(self._checked_rows(), folder)
            if not rows or len(self.faults) >= MOST_FAULTS:
                return RecordTable.of([])
            for name, array in self._group(rows).items():
                np.save(folder / name, array)
            pa.default_memory_pool().release_unused()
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

    def _checked_rows(self) -> Iterator[RecordTable]:
        """Yields the sound rows of the files, part by part, each row as a record."""
        plugin = self.layout.source and self.layout.source.read
        count = pairs = 0
        for path, split in self.layout.files.items():
            file = AnnotationFile(
                path, named_roles(self.columns), [*map(column_key, self.fields)], self.faults, self.notes
            )
            for raw in file.parts_from_plugin(plugin) if plugin else file.parts():
                rows, is_sound, faults = check_rows(raw, split, self.layout.image_prefix(path), self.fields)
                for fault in faults:
                    self._report(fault)
                if self._most_faults and len(self.faults) >= self._most_faults:
                    return
                rows = rows.where(is_sound)
                self.are_tracks |= "source_box" in raw.headers
                self._parts.append((count, f"{path}, {raw.label}", raw.numbers[is_sound]))
                count += len(rows)
                pairs += len(rows.captions)
                if pairs > limits.PAIRS:
                    raise UserError(f"{path} brings the captions past the limit of {limits.PAIRS:,}. Use fewer.")
                yield rows

    def _group(self, rows: RecordTable) -> dict[str, np.ndarray]:
        """Groups the rows by image, in the order in which the images first appear, and gives what `_records` needs.

        The strings stay in the files' order. Only numbers are sorted.
        """
        ranks, first_of_rank = ranked = rows.paths.ranks()
        has_ids = rows.names.strings.total_values_length > 0
        names, people = number_identities(rows.names) if has_ids else number_identities(rows.paths, ranked)
        is_kept = self._check_together(replace(rows, names=names, identities=people), first_of_rank[ranks])

        by_appearance = np.argsort(first_of_rank)
        first_rows = first_of_rank[by_appearance]
        image_of_rank = inverse(by_appearance)

        def sum_by_image(values: np.ndarray) -> np.ndarray:
            return np.bincount(ranks, values * is_kept)[by_appearance].astype(np.int32)

        # The rows that are left out sort to the end.
        images = np.where(is_kept, image_of_rank[ranks], len(first_rows))
        by_image = np.argsort(np.repeat(images, rows.caption_counts), kind="stable").astype(np.int32)
        by_text = rows.order_pairs(np.where(is_kept, ranks, len(first_rows)))
        kept_pairs = rows.caption_counts[is_kept].sum()
        return {
            "path_rows": first_rows,
            "name_rows": np.asarray(names.rows),
            "caption_rows": by_image[:kept_pairs],  # places among all the rows' captions
            "identities": people[first_rows],
            "splits": rows.splits[first_rows],
            "model_labelled": sum_by_image(rows.model_labelled) > 0,
            "has_paraphrases": sum_by_image(rows.has_paraphrases) > 0,
            "caption_counts": sum_by_image(rows.caption_counts),
            "sorted_images": image_of_rank,
            "sorted_pairs": inverse(by_image)[by_text[:kept_pairs]],
        }

    def _check_together(self, rows: RecordTable, first: np.ndarray) -> np.ndarray:
        """Reports the rows that contradict others, and says which are kept. `first` is each one's image's first row."""
        people = rows.identities
        splits = rows.splits

        def report(row: int, kind: str, message: str) -> None:
            start, words, numbers = self._parts[bisect_right(self._parts, row, key=lambda part: part[0]) - 1]
            self._report(Fault(kind, f"{words} {numbers[row - start]} {message}"))

        is_kept = (people == people[first]) & (splits == splits[first])
        for row in np.flatnonzero(~is_kept)[: self._most_faults].tolist():
            if people[row] != people[first[row]]:
                values = f"id {rows.names[people[row]]!r}, but an earlier row gave {rows.names[people[first[row]]]!r}"
                fix = "Keep one. Whole frames with boxes are for `tbps test --detect`."
            else:
                earlier = SPLIT_CODES[splits[first[row]]]
                values = f"split {SPLIT_CODES[splits[row]]!r}, but an earlier row gave {earlier!r}"
                fix = "Keep one."
            report(row, "repeated_path", f"gives {rows.paths[row]} the {values}. {fix}")

        lacks = {"id": (people == 0) & (rows.names[0] == ""), "split": splits == SPLIT_CODES.index("")}
        for column, is_blank in lacks.items():
            if (is_kept & ~is_blank).any():
                fix = f"has no {column}, though other rows have one. Fill it in, or remove that column from every row."
                if column == "split" and any(self.layout.files.values()):
                    fix = (
                        "has no split, though another file's name gives one. Put a split into every name, or into none."
                    )
                for row in np.flatnonzero(is_kept & is_blank)[: self._most_faults].tolist():
                    report(row, "bad_record", f"({rows.paths[row]}) {fix}")

        complete = np.flatnonzero(is_kept & ~lacks["id"] & ~lacks["split"]).astype(np.int32)
        first_of_person = np.full(len(rows.names), len(rows), np.int32)
        np.minimum.at(first_of_person, people[complete], complete)
        strays = complete[splits[complete] != splits[first_of_person[people[complete]]]]
        for person, row in list({people[row]: row for row in strays}.items())[: self._most_faults]:
            places = [f"{SPLIT_CODES[splits[one]]} ({rows.paths[one]})" for one in (first_of_person[person], row)]
            fix = "Keep each person in one split, and give different people different ids."
            message = f"Identity {rows.names[person]!r} is in both {places[0]} and {places[1]}. {fix}"
            self.faults.append(Fault("identity_in_two_splits", message))
        return is_kept


def _records(strings: list[pa.Array], groups: dict[str, np.ndarray], stamp: str = "") -> RecordTable:
    """Makes the records from the rows' `STRINGS` and their groups, without copying a string."""
    paths, names, captions, paraphrases, fields = strings
    return RecordTable(
        PackedStrings(paths, groups["path_rows"]),
        PackedStrings(names if names.total_values_length else paths, groups["name_rows"]),  # paths stand in for ids
        **{name: groups[name] for name in ("identities", *FACTS)},
        captions=PackedStrings(captions, groups["caption_rows"]),
        paraphrases=PackedStrings(paraphrases, groups["caption_rows"]),
        fields=PackedStrings(fields, groups["caption_rows"]),
        stamp=stamp,
        sorted_order=(groups["sorted_images"], groups["sorted_pairs"]),
    )


def _cached_records(folder: Path, stamp: str) -> RecordTable:
    groups = {path.stem: np.asarray(np.load(path, "r")) for path in folder.glob("*.npy")}
    return _records([mapped_strings(folder / name) for name in STRINGS], groups, stamp)

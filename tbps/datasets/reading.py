"""Joins the rows of a data set's files into a table with one record for each image.

The table of large files is written into the cache, once. Later starts only map it into memory.
"""

import hashlib
import json
import logging
import shutil
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbps.datasets import tables
from tbps.datasets.columns import OWN_NAMES, Chosen, Table
from tbps.datasets.json_tables import as_table
from tbps.datasets.layout import Layout
from tbps.datasets.parquet import opened_parquet
from tbps.datasets.record_table import PER_IMAGE, SPLIT_CODES, RecordTable, inverse, number_identities, order_pairs
from tbps.datasets.records import Fault
from tbps.datasets.row_parsing import BlankCaption
from tbps.datasets.rows import EmptyCaption, sound_rows
from tbps.datasets.strings import PackedStrings, StringFile, StringList
from tbps.utils import limits
from tbps.utils.cache import cache_entry
from tbps.utils.directory import read_json, write_json
from tbps.utils.errors import UserError

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
LARGE_ROWS = 100_000  # of Parquet files
MOST_FAULTS = 1000  # of large files; reading stops after so many
ABOUT = "about.json"  # is written last, so a folder that has it is whole
STRINGS = ("path", "identity", "captions", "paraphrases")

Strings = Mapping[str, StringFile | StringList]


@dataclass
class Reading:
    """What there is to say about the files, besides their records."""

    faults: list[Fault]
    notes: list[str] = field(default_factory=list)  # how they were read
    warnings: list[Fault] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # of all their columns


class _RepeatedPath(UserError):
    pass


def read_table(layout: Layout, columns: Mapping[str, str], reading: Reading) -> RecordTable:
    """The sound records. `columns` names the header of any role."""
    if not _is_large(layout):
        strings = {name: StringList() for name in STRINGS}
        return _table(strings, _Joiner(layout, columns, strings, reading, None).arrays(), "")
    files = [(str(file.resolve()), split, layout.image_prefix(file)) for file, split in layout.files.items()]
    versions = [[status.st_size, status.st_mtime_ns, status.st_ctime_ns] for status in map(Path.stat, layout.files)]
    with cache_entry("tables", (FORMAT_VERSION, files, sorted(columns.items())), list(layout.files)) as folder:
        about = read_json(folder / ABOUT) if (folder / ABOUT).is_file() else {}
        on_disk = {name: StringFile(folder / name) for name in STRINGS}
        if about.get("versions") != versions:
            log.info("Preparing a table of the annotations in %s. This is done once", folder)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            for name, array in _Joiner(layout, columns, on_disk, reading, MOST_FAULTS).arrays().items():
                np.save(folder / name, array)
            pa.default_memory_pool().release_unused()
            about = vars(reading) | {"versions": versions, "stamp": _stamp(layout, columns)}
            if not reading.faults:
                write_json(about, folder / ABOUT)
        reading.notes, reading.keys = about["notes"], about["keys"]
        reading.warnings = [Fault(*warning) for warning in about["warnings"]]
        arrays = {path.stem: np.asarray(np.load(path, "r")) for path in folder.glob("*.npy")}
        return _table(on_disk, arrays, about["stamp"])


def _is_large(layout: Layout) -> bool:
    if layout.source or not all(file.suffix.lower() in tables.STREAMED_SUFFIXES for file in layout.files):
        return False
    rows = 0
    for path in (path for path in layout.files if path.suffix.lower() == ".parquet"):
        with opened_parquet(path) as file:
            rows += file.metadata.num_rows
    return rows >= LARGE_ROWS or sum(file.stat().st_size for file in layout.files) >= tables.LARGE_BYTES


def _stamp(layout: Layout, columns: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps([*layout.files.values(), sorted(columns.items())]).encode())
    for path in layout.files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _table(strings: Strings, arrays: dict[str, np.ndarray], stamp: str) -> RecordTable:
    if not arrays:
        return RecordTable.of([])

    def taken(name: str, rows: str) -> PackedStrings:
        return PackedStrings(strings[name].packed().array(), arrays[rows])

    return RecordTable(
        taken("path", "path_rows"),
        taken("identity" if arrays["has_ids"] else "path", "name_rows"),
        **{name: arrays[name] for name in PER_IMAGE},
        captions=taken("captions", "caption_rows"),
        paraphrases=taken("paraphrases", "caption_rows") if arrays["has_paraphrases"].any() else None,
        stamp=stamp,
        sorted_order=(arrays["sorted_images"], arrays["sorted_pairs"]) if "sorted_pairs" in arrays else None,
    )


class _Joiner:
    """The strings stay in the files' order. Only numbers are sorted."""

    def __init__(
        self, layout: Layout, columns: Mapping[str, str], strings: Strings, reading: Reading, most_faults: int | None
    ) -> None:
        self.layout, self.columns, self.strings = layout, columns, strings
        self.reading, self.most_faults = reading, most_faults
        # Users should not have to edit a public data set, so one of each of these is only a warning there.
        self._forgiven = {BlankCaption, _RepeatedPath} if layout.source and layout.source.counts else set[type]()
        self._starts, self._places = list[int](), list[str]()  # of each part: its first row, and such as "a.csv, line"
        self._numbers = np.empty(0, np.int32)  # of each row, within its file

    def _report(self, place: str, number: int, error: UserError) -> None:
        message = f"{place} {number} {error}"
        if isinstance(error, EmptyCaption):
            self.reading.warnings.append(Fault("empty_caption", message))
        elif type(error) in self._forgiven:
            self._forgiven.remove(type(error))
            self.reading.warnings.append(Fault("skipped_record", f"Skipped one record: {message}"))
        else:
            self.reading.faults.append(Fault("bad_record", message))

    def _report_row(self, row: int, error: UserError) -> None:
        self._report(self._places[bisect_right(self._starts, row) - 1], self._numbers[row], error)

    def _tables(self, path: Path) -> Iterator[tuple[Table, Chosen]]:
        def report(message: str) -> None:
            self.reading.faults.append(Fault("bad_record", message))

        if self.layout.source and self.layout.source.read:  # a plug-in's
            table = as_table(path, "row", list(enumerate(self.layout.source.read(path), 1)), report)
            chosen = {role: [key for key in keys if key in table.headers] for role, keys in OWN_NAMES.items()}
            return iter([(table, chosen)] if table.numbers else [])
        return tables.read_tables(path, self.columns, report, self.reading.notes)

    def _rows(self) -> dict[str, np.ndarray]:
        """Stores the sound rows' strings, and gives their numbers."""
        parts, rows, pairs, paraphrased = list[dict[str, np.ndarray]](), 0, 0, 0
        for path, split in self.layout.files.items():
            for table, chosen in self._tables(path):
                place, self.reading.keys = f"{path}, {table.label}", [*{*self.reading.keys, *table.headers}]
                batch = sound_rows(table, chosen, split, self.layout.image_prefix(path), partial(self._report, place))
                if self.most_faults and len(self.reading.faults) >= self.most_faults:
                    return {}
                counts = pc.list_value_length(batch["captions"]).to_numpy().copy()
                if pairs + counts.sum() > limits.PAIRS:
                    raise UserError(f"{path} brings the captions past the limit of {limits.PAIRS:,}. Use fewer.")
                self.strings["path"].append(batch["path"])
                self.strings["identity"].append(batch["identity"])
                self.strings["captions"].append(batch["captions"].flatten())
                has_paraphrases = batch["paraphrases"].is_valid().to_numpy(False)
                if paraphrased or has_paraphrases.any():  # from then on, every caption has one, if only a blank one
                    own = zip(batch["paraphrases"].to_pylist(), counts, strict=True)
                    texts = [b""] * (pairs - paraphrased) + [text for one, n in own for text in one or [b""] * n]
                    self.strings["paraphrases"].append(pa.array(texts, pa.large_binary()))
                    paraphrased += len(texts)
                numbers = {name: batch[name].to_numpy(False).copy() for name in ("split", "model_labelled", "number")}
                parts.append(numbers | {"count": counts, "has_paraphrases": has_paraphrases})
                self._starts.append(rows)
                self._places.append(place)
                rows, pairs = rows + len(batch), pairs + int(counts.sum())
        return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])} if rows else {}

    def arrays(self) -> dict[str, np.ndarray]:
        """Reads the files, and gives what `_table` needs. It is empty if they have no sound row."""
        if not (rows := self._rows()):
            return {}
        self._numbers, splits = rows["number"], rows["split"]
        paths, identities = self.strings["path"].packed(), self.strings["identity"].packed()
        ranks, first_of_rank = paths.ranks()
        has_ids = pc.max(pc.binary_length(identities.array())).as_py() > 0
        names, people = number_identities(identities) if has_ids else number_identities(paths, (ranks, first_of_rank))
        is_kept = self._check(paths, names, people, splits, first_of_rank[ranks])

        by_appearance = np.argsort(first_of_rank)
        first_rows, image_of_rank = first_of_rank[by_appearance], inverse(by_appearance)
        rank_of_pair = np.repeat(ranks, rows["count"])
        caption_rows = np.argsort(image_of_rank[rank_of_pair], kind="stable").astype(np.int32)

        def each_image(values: np.ndarray) -> np.ndarray:
            return np.bincount(ranks, values * is_kept)[by_appearance]

        arrays = {
            "path_rows": first_rows,
            "name_rows": names.rows,
            "has_ids": np.array(has_ids),
            "identities": people[first_rows],
            "splits": splits[first_rows],
            "model_labelled": each_image(rows["model_labelled"]) > 0,
            "has_paraphrases": each_image(rows["has_paraphrases"]) > 0,
            "caption_counts": each_image(rows["count"]).astype(np.int32),
        }
        if not is_kept.all():
            return arrays | {"caption_rows": caption_rows[np.repeat(is_kept, rows["count"])[caption_rows]]}
        kinds = ("captions", "paraphrases") if rows["has_paraphrases"].any() else ("captions",)
        sorted_pairs = inverse(caption_rows)[order_pairs(rank_of_pair, *(self.strings[x].packed() for x in kinds))]
        return arrays | {"caption_rows": caption_rows, "sorted_images": image_of_rank, "sorted_pairs": sorted_pairs}

    def _check(
        self, paths: PackedStrings, names: PackedStrings, people: np.ndarray, splits: np.ndarray, first: np.ndarray
    ) -> np.ndarray:
        """Reports the rows that contradict others, and gives whether each is kept. `first` is its image's first row."""
        is_kept = (people == people[first]) & (splits == splits[first])
        for row in np.flatnonzero(~is_kept)[: self.most_faults]:
            if people[row] != people[first[row]]:
                values = f"id {names[people[row]]!r}, but an earlier row gave {names[people[first[row]]]!r}"
                fix = "Keep one. Whole frames with boxes are for `tbps test --detect`."
            else:
                own, earlier = SPLIT_CODES[splits[row]], SPLIT_CODES[splits[first[row]]]
                values, fix = f"split {own!r}, but an earlier row gave {earlier!r}", "Keep one."
            self._report_row(row, _RepeatedPath(f"gives {paths[row]} the {values}. {fix}"))

        blanks = {"id": (people == 0) & (names[0] == ""), "split": splits == SPLIT_CODES.index("")}
        for column, is_blank in blanks.items():
            if (is_kept & ~is_blank).any():
                fix = f"has no {column}, though other rows have one. Fill it in, or remove that column from every row."
                for row in np.flatnonzero(is_kept & is_blank)[: self.most_faults]:
                    self._report_row(row, UserError(f"({paths[row]}) {fix}"))

        rows = np.flatnonzero(is_kept & ~blanks["id"] & ~blanks["split"]).astype(np.int32)
        first_of_person = np.full(len(names), len(people), np.int32)
        np.minimum.at(first_of_person, people[rows], rows)
        strays = rows[splits[rows] != splits[first_of_person[people[rows]]]]
        for row in list({people[row]: row for row in strays}.values())[: self.most_faults]:
            places = [f"{SPLIT_CODES[splits[one]]} ({paths[one]})" for one in (first_of_person[people[row]], row)]
            message = f"Identity {names[people[row]]!r} is in both {places[0]} and {places[1]}. Keep each person in "
            message += "one split, and give different people different ids."
            self.reading.faults.append(Fault("identity_in_two_splits", message))
        return is_kept

"""A whole data set, read and checked: the one way in for every command."""

import hashlib
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbps.datasets.layout import Layout, find_image_root, find_layout
from tbps.datasets.market import UNOFFICIAL_MARKET, Labels, read_market
from tbps.datasets.reading import Reading, read_table
from tbps.datasets.record_table import SPLIT_CODES, RecordTable
from tbps.datasets.records import Fault, Record
from tbps.datasets.sources import Source, known_sources
from tbps.datasets.strings import PackedStrings
from tbps.utils.cache import tidy_cache
from tbps.utils.errors import UserError

log = logging.getLogger(__name__)

PLACEHOLDER_IDS = ("unknown", "unk", "none", "null", "nan", "na", "n/a", "?", "-", "-1")


@dataclass(frozen=True)
class Annotations:
    """The records of a data set, and where its files lie."""

    layout: Layout
    image_root: Path
    records: Sequence[Record]  # a list, or a `RecordTable`
    notes: list[str] = field(default_factory=list)  # how the files were read
    warnings: list[Fault] = field(default_factory=list)
    split_by_id: bool = False  # the file has no splits, and the official ones follow from its ids
    market: Labels | None = None  # if this is Market-1501
    are_tracks: bool = False  # its ids are those that `tbps crop` gave, so one person may have several

    @cached_property
    def table(self) -> RecordTable:
        """The records as columns."""
        return RecordTable.of(self.records)

    @property
    def name(self) -> str:
        """The data set's name, which as a rule is its folder's."""
        return self.market.name if self.market else self.layout.folder.resolve().name

    def title(self, split: str) -> str:
        """The name that a score on this split carries. A benchmark's bare name goes only with its official split."""
        if self.market:  # which has no validation split of its own
            return self.market.name if split == "test" else UNOFFICIAL_MARKET
        for source in known_sources():
            named_so = re.sub(r"[\W_]", "", source.name.lower()) == re.sub(r"[\W_]", "", self.name.lower())
            if named_so and source.counts and not source.is_official(split, self.counts()[split]):
                return f"{self.name} (unofficial)"
        return self.name

    @property
    def files(self) -> str:
        """The annotation files, for a message."""
        return ", ".join(map(str, self.layout.files))

    def has(self, split: str) -> bool:
        """Whether any record is in this split. "" stands for the records that have none."""
        return bool(self.table.is_in(split).any())

    def split(self, split: str) -> list[Record]:
        """The records of one split, as a list. An empty split is an error."""
        return list(self.table_of(split))

    def table_of(self, split: str) -> RecordTable:
        """The records of one split, as columns. An empty split is an error."""
        if self.has(split):
            return self.table.where(self.table.is_in(split))
        raise UserError(
            f"The {split} split of {self.files} is empty (it has {', '.join(self.counts()) or 'no splits'}). "
            f"Add records whose split is {split}, or choose another split."
        )

    def is_model_labelled(self, split: str) -> bool:
        """Whether a model wrote any of the split's captions."""
        return bool(self.table.model_labelled[self.table.is_in(split)].any())

    def counts(self) -> dict[str, tuple[int, int, int]]:
        """Identities, images and captions of each split that has any."""
        table = self.table
        return {
            split or "no split": (
                int(table.has_identity(own).sum()),
                int(own.sum()),
                int(table.caption_counts[own].sum()),
            )
            for split in SPLIT_CODES
            if (own := table.is_in(split)).any()
        }

    def describe(self) -> str:
        """A few lines for the log: what was found, and how much."""
        kind = f"{self.layout.source.name}'s layout" if self.layout.source else "your own data"
        if self.market:
            kind = "pictures with attributes, which are put into sentences"
        lines = [f"Data set {self.name}, recognised as {kind}: {self.files}, images under {self.image_root}"]
        lines += [f"  {split}: {describe_counts(counts)}" for split, counts in self.counts().items()]
        if marked := int(self.table.model_labelled.sum()):
            lines.append(f"  The captions of {marked:,} images are model-labelled")
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])

    def sorted(self) -> Self:
        """The same records, in an order that does not depend on the file's."""
        return replace(self, records=self.table.sorted())

    def landmarks(self) -> set[int]:
        """A hash of each path with its caption, by which a checkpoint of format 1 recognises its data set."""
        pairs = (ascii((record.path, min(record.captions))).encode() for record in self.records)
        return {int.from_bytes(hashlib.sha256(pair).digest()[:7]) for pair in pairs}

    def fingerprint(self, split: str, *, by_record: bool = False) -> str:
        """Changes with any of the split's paths, identities or captions, but not with where the data set lies.

        For large files it changes with any of their bytes, unless it is made `by_record`, which takes far longer.
        """
        table, digest = self.table_of(split), hashlib.sha256()
        if table.stamp and not by_record:
            digest.update(table.stamp.encode())
            digest.update(table.captions.rows.data)
        else:
            for record in table:
                digest.update(json.dumps(record).encode())
        return f"{describe_counts(self.counts()[split])} (digest {digest.hexdigest()[:12]})"


def describe_counts(counts: tuple[int, int, int]) -> str:
    """A split's size, in words."""
    identities, images, captions = counts
    return f"{identities:,} identities, {images:,} images, {captions:,} captions"


def read_annotations(
    image_dir: str, anno_dir: str, faults: list[Fault], *, columns: Mapping[str, str] | None = None
) -> Annotations:
    """The sound records. What is wrong with the others goes to `faults`."""
    tidy_cache()
    layout, reading = find_layout(image_dir, anno_dir), Reading(faults)
    if (file := next(iter(layout.files))).suffix.lower() == ".mat":
        records, labels = read_market(layout.folder, file, faults, reading.warnings)
        if not records and not faults:
            faults.append(Fault("bad_file", f"{layout.folder} has no pictures. Unpack the released folder again."))
        notes = ["A score has one query for each category of attributes, whatever its number of captions"]
        return Annotations(layout, layout.folder, records, notes, reading.warnings, market=labels)

    table, source = read_table(layout, columns or {}, reading), layout.source
    root, notes, warnings = find_image_root(image_dir, layout, table), reading.notes, reading.warnings
    if not table.stamp and not all(map(str.isascii, table.paths)):
        table = replace(table, paths=PackedStrings(_as_on_disk(root, path) for path in table.paths), sorted_order=None)
    annotations = Annotations(layout, root, table, notes, warnings, are_tracks="source_box" in reading.keys)
    if layout.ignored:
        notes.append(f"Ignored the files {', '.join(path.name for path in layout.ignored[:30])}")
    warnings += _suspect_identities(annotations.table)
    if not annotations.records and not faults:
        faults.append(Fault("bad_file", f"{annotations.files} is empty: it has no records. Add some."))
    return _with_official_splits(annotations, source) if source and annotations.has("") else annotations


def _as_on_disk(root: Path, path: str) -> str:
    """An accent can be one character or two. macOS and other systems disagree, and only macOS finds both."""
    if path.isascii():
        return path
    spellings = [path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]
    return next((spelling for spelling in spellings if (root / spelling).exists()), path)


def _with_official_splits(annotations: Annotations, source: Source) -> Annotations:
    """Divides a public set by its ids, if that gives the official numbers of identities and images."""
    if not source.last_ids or not all(record.identity.isdecimal() for record in annotations.records):
        return annotations
    splits = [
        next((split for split, last in source.last_ids.items() if int(record.identity) <= last), "")
        for record in annotations.records
    ]
    records = replace(annotations.table, splits=np.array([*map(SPLIT_CODES.index, splits)], np.int8))
    note = f"The file has no splits, so {source.name}'s official ones were taken from its ids"
    divided = replace(annotations, records=records, notes=[*annotations.notes, note], split_by_id=True)
    fits = {split: n[:2] for split, n in divided.counts().items()} == {
        split: n[:2] for split, n in source.counts.items()
    }
    return divided if fits else annotations


def _suspect_identities(table: RecordTable) -> Iterator[Fault]:
    sizes = np.bincount(table.identities)
    if not len(shared := np.flatnonzero(sizes > 1)):
        return
    names = pc.ascii_lower(table.names.take(shared).array().view(pa.large_string()))
    is_placeholder = pc.is_in(names, pa.array(PLACEHOLDER_IDS, pa.large_string())).to_numpy(False)
    for identity in shared[is_placeholder | (sizes[shared] > max(4 * np.median(sizes), len(table) / 10))]:
        yield Fault(
            "placeholder_id",
            f"The id {table.names[identity]!r} is on {sizes[identity]:,} of {len(table):,} images, which all count as "
            "one person. If it stands for unknown people, give each their own id.",
        )


def load_annotations(image_dir: str, anno_dir: str = "", *, columns: Mapping[str, str] | None = None) -> Annotations:
    """Reads a data set. Its first fault is raised as a `UserError`."""
    faults: list[Fault] = []
    annotations = read_annotations(image_dir, anno_dir, faults, columns=columns)
    raise_first(faults)
    return annotations


def log_annotations(annotations: Annotations) -> None:
    """Logs what was found, and the first warning of each kind."""
    log.info("%s", annotations.describe())
    for kind, count in Counter(warning.kind for warning in annotations.warnings).items():
        first = next(warning.message for warning in annotations.warnings if warning.kind == kind)
        log.warning("%s", first if count == 1 else f"{first} `tbps check` lists {count - 1:,} more.")


def training_captions(image_dir: str, anno_dir: str = "") -> list[str]:
    """Every caption of the training split."""
    return list(load_annotations(image_dir, anno_dir).table_of("train").captions)


def raise_first(faults: list[Fault]) -> None:
    """Raises the first of the faults, if there is any."""
    if faults:
        more = f" `tbps check` lists this and {len(faults) - 1:,} more." if len(faults) > 1 else ""
        raise UserError(faults[0].message + more)

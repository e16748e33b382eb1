"""A whole data set of crops, read and checked: the one way in for every command."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbps.datasets import Fault, abridged, raise_first
from tbps.datasets.grouping import RecordReader
from tbps.datasets.layout import Layout, find_image_root, find_layout
from tbps.datasets.market import UNOFFICIAL_MARKET, Labels, read_market
from tbps.datasets.records import SPLIT_CODES, PackedStrings, RecordTable
from tbps.datasets.sources import Source, known_sources
from tbps.utils import UserError, log
from tbps.utils.cache import tidy_cache

PLACEHOLDER_IDS = ("unknown", "unk", "none", "null", "nan", "na", "n/a", "?", "-", "-1")
Headers = Mapping[str, str] | None  # those that `--columns` names


@dataclass(frozen=True)
class Annotations:
    """The records of a data set, and where its files lie."""

    layout: Layout
    image_root: Path
    records: RecordTable
    notes: list[str] = field(default_factory=list)  # how the files were read
    warnings: list[Fault] = field(default_factory=list)
    split_by_id: bool = False  # the file has no splits, and the official ones follow from its ids
    market: Labels | None = None  # if this is Market-1501
    are_tracks: bool = False  # its ids are those that `tbps crop` gave, so one person may have several

    @property
    def name(self) -> str:
        """The data set's name, which as a rule is its folder's."""
        return self.market.name if self.market else self.layout.folder.resolve().name

    @property
    def files(self) -> str:
        """The annotation files, for a message."""
        return ", ".join(map(str, self.layout.files))

    @property
    def report_root(self) -> Path | None:
        """The folder of the images that a report may show. None for `tbps adapt`'s data, which it must not outlive."""
        file = next(iter(self.layout.files)).resolve()
        return None if file.match("data/labels.jsonl") and file.with_name("options.json").exists() else self.image_root

    def title(self, split: str) -> str:
        """Names the data set for a score on this split. A benchmark's bare name goes only with its official split."""
        if self.market:  # which has no validation split of its own
            return self.market.name if split == "test" else UNOFFICIAL_MARKET
        for source in known_sources():
            named_so = re.sub(r"[\W_]", "", source.name.lower()) == re.sub(r"[\W_]", "", self.name.lower())
            if named_so and source.counts and not source.is_official(split, self.counts()[split]):
                return f"{self.name} (unofficial)"
        return self.name

    def has(self, split: str) -> bool:
        """Says whether any record is in this split. "" stands for the records that have none."""
        return bool(self.records.is_in(split).any())

    def table_of(self, split: str) -> RecordTable:
        """Gives the records of one split. An empty split is an error."""
        if self.has(split):
            return self.records.where(self.records.is_in(split))
        raise UserError(
            f"The {split} split of {self.files} is empty (it has {', '.join(self.counts()) or 'no splits'}). "
            f"Add records whose split is {split}, or choose another split."
        )

    def is_model_labelled(self, split: str) -> bool:
        """Says whether a model wrote any of the split's captions."""
        return bool(self.records.model_labelled[self.records.is_in(split)].any())

    def counts(self) -> dict[str, tuple[int, int, int]]:
        """Counts the identities, images and captions of each split that has any."""
        records = self.records
        return {
            name or "no split": (
                int(records.has_identity(own).sum()),
                int(own.sum()),
                int(records.caption_counts[own].sum()),
            )
            for name in SPLIT_CODES
            if (own := records.is_in(name)).any()
        }

    def describe(self) -> str:
        """Says in a few lines for the log what was found, and how much."""
        kind = f"{self.layout.source.name}'s layout" if self.layout.source else "your own data"
        if self.market:
            kind = "pictures with attributes, which are put into sentences"
        lines = [f"Data set {self.name}, recognised as {kind}: {self.files}, images under {self.image_root}"]
        lines += [f"  {split}: {describe_counts(counts)}" for split, counts in self.counts().items()]
        if marked := int(self.records.model_labelled.sum()):
            lines.append(f"  The captions of {marked:,} images are model-labelled")
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])

    def sorted(self) -> Self:
        """Puts the records into an order that does not depend on the file's."""
        return replace(self, records=self.records.sorted())

    def landmarks(self) -> set[int]:
        """Hashes each path with its caption. By these, a checkpoint of format 1 recognises its data set."""
        pairs = (ascii((record.path, min(record.captions))).encode() for record in self.records)
        return {int.from_bytes(hashlib.sha256(pair).digest()[:7]) for pair in pairs}

    def fingerprint(self, split: str, *, by_record: bool = False) -> str:
        """Sums up a split in a text that changes with any path, identity or caption, but not with where the set lies.

        For large files it changes with any of their bytes, unless it is made `by_record`, which takes far longer.
        """
        records = self.table_of(split)
        digest = hashlib.sha256()
        if records.stamp and not by_record:
            digest.update(records.stamp.encode())
            digest.update(np.asarray(records.captions.rows).data)
        else:
            for record in records:
                digest.update(json.dumps(record).encode())
        return f"{describe_counts(self.counts()[split])} (digest {digest.hexdigest()[:12]})"


def describe_counts(counts: tuple[int, int, int]) -> str:
    """Puts a split's size into words."""
    identities, images, captions = counts
    return f"{identities:,} identities, {images:,} images, {captions:,} captions"


def load_annotations(
    image_dir: str, anno_dir: str = "", *, columns: Headers = None, fields: Sequence[str] = ()
) -> Annotations:
    """Reads a data set. Its first fault is raised as a `UserError`."""
    faults: list[Fault] = []
    annotations = read_annotations(image_dir, anno_dir, faults, columns=columns, fields=fields)
    raise_first(faults)
    return annotations


def read_annotations(
    image_dir: str, anno_dir: str, faults: list[Fault], *, columns: Headers = None, fields: Sequence[str] = ()
) -> Annotations:
    """Reads the sound records of a data set. What is wrong with the others goes to `faults`."""
    tidy_cache()
    layout = find_layout(image_dir, anno_dir)
    if (file := next(iter(layout.files))).suffix.lower() == ".mat":
        warnings: list[Fault] = []
        pictures, labels = read_market(layout.folder, file, faults, warnings)
        if not pictures and not faults:
            faults.append(Fault("bad_file", f"{layout.folder} has no pictures. Unpack the released folder again."))
        notes = ["A score has one query for each category of attributes, whatever its number of captions"]
        return Annotations(layout, layout.folder, RecordTable.of(pictures), notes, warnings, market=labels)

    reader = RecordReader(layout, columns or {}, fields, faults)
    records = reader.read()
    root = find_image_root(image_dir, layout, records.paths)
    if not records.stamp and not all(map(str.isascii, records.paths)):
        paths = PackedStrings(_as_on_disk(root, path) for path in records.paths)
        records = replace(records, paths=paths, sorted_order=None)
    if layout.ignored:
        reader.notes.append(f"Ignored the files {', '.join(path.name for path in layout.ignored[:30])}")
    warnings = [*reader.warnings, *_suspect_identities(records)]
    annotations = Annotations(layout, root, records, reader.notes, warnings, are_tracks=reader.are_tracks)
    if not records and not faults:
        faults.append(Fault("bad_file", f"{annotations.files} is empty: it has no records. Add some."))
    return _with_official_splits(annotations, layout.source) if layout.source and annotations.has("") else annotations


def _as_on_disk(root: Path, path: str) -> str:
    """Spells a path as the disk does. An accent can be one character or two, and only macOS finds both."""
    if path.isascii():
        return path
    spellings = [path, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD"))]
    return next((spelling for spelling in spellings if os.path.lexists(root / spelling)), path)


def _with_official_splits(annotations: Annotations, source: Source) -> Annotations:
    """Divides a public set by its ids, if that gives the official numbers of identities and images."""
    if not source.last_ids or not all(record.identity.isdecimal() for record in annotations.records):
        return annotations
    splits = [
        next((split for split, last in source.last_ids.items() if int(record.identity) <= last), "")
        for record in annotations.records
    ]
    records = replace(annotations.records, splits=np.array([*map(SPLIT_CODES.index, splits)], np.int8))
    note = f"The file has no splits, so {source.name}'s official ones were taken from its ids"
    divided = replace(annotations, records=records, notes=[*annotations.notes, note], split_by_id=True)
    found, official = ({split: n[:2] for split, n in counts.items()} for counts in (divided.counts(), source.counts))
    return divided if found == official else annotations


def _suspect_identities(records: RecordTable) -> Iterator[Fault]:
    """Warns of the ids that seem to stand for unknown people, by their name or by their number of images."""
    sizes = np.bincount(records.identities)
    if not len(shared := np.flatnonzero(sizes > 1)):
        return
    names = pc.ascii_lower(records.names.take(shared).array().view(pa.large_string()))
    is_placeholder = np.asarray(pc.is_in(names, pa.array(PLACEHOLDER_IDS, pa.large_string())))
    for identity in shared[is_placeholder | (sizes[shared] > max(4 * np.median(sizes), len(records) / 10))]:
        yield Fault(
            "placeholder_id",
            f"The id {records.names[identity]!r} is on {sizes[identity]:,} of {len(records):,} images, which all count "
            "as one person. If it stands for unknown people, give each their own id.",
        )


def log_annotations(annotations: Annotations) -> None:
    """Logs what was found, and the first warnings of each kind."""
    log.info("%s", annotations.describe())
    for message in abridged(annotations.warnings):
        log.warning("%s", message)

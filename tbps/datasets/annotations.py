"""A whole data set, read and checked: the one way in for every command."""

import hashlib
import json
import logging
import posixpath
import re
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tbps.datasets.columns import PATH_COLUMNS, cell_text
from tbps.datasets.layout import Layout, find_image_root, find_layout
from tbps.datasets.records import SPLITS, Fault, Record, read_records
from tbps.datasets.sources import Source, known_sources
from tbps.datasets.tables import read_rows
from tbps.errors import UserError

log = logging.getLogger(__name__)

PLACEHOLDER_IDS = ("unknown", "unk", "none", "null", "nan", "na", "n/a", "?", "-", "-1")


@dataclass(frozen=True)
class Annotations:
    """The records of a data set, and where its files lie."""

    layout: Layout
    image_root: Path
    records: list[Record]
    notes: list[str] = field(default_factory=list)  # how the files were read
    warnings: list[Fault] = field(default_factory=list)
    split_by_id: bool = False  # the file has no splits, and the official ones follow from its ids

    @property
    def name(self) -> str:
        """The data set's name, which is its folder's."""
        return self.layout.folder.resolve().name

    def title(self, split: str) -> str:
        """The name that a score on this split carries. A benchmark's bare name goes only with its official split."""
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
        return any(record.split == split for record in self.records)

    def split(self, split: str) -> list[Record]:
        """The records of one split. An empty split is an error."""
        if records := [record for record in self.records if record.split == split]:
            return records
        raise UserError(
            f"The {split} split of {self.files} is empty (it has {', '.join(self.counts()) or 'no splits'}). "
            f"Add records whose split is {split}, or choose another split."
        )

    def counts(self) -> dict[str, tuple[int, int, int]]:
        """Identities, images and captions of each split that has any."""
        groups = {split or "no split": [r for r in self.records if r.split == split] for split in (*SPLITS, "")}
        return {
            split: (len({record.identity for record in group}), len(group), sum(len(r.captions) for r in group))
            for split, group in groups.items()
            if group
        }

    def describe(self) -> str:
        """A few lines for the log: what was found, and how much."""
        kind = f"{self.layout.source.name}'s layout" if self.layout.source else "your own data"
        lines = [f"Data set {self.name}, recognised as {kind}: {self.files}, images under {self.image_root}"]
        lines += [f"  {split}: {describe_counts(counts)}" for split, counts in self.counts().items()]
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])

    def sorted(self) -> Self:
        """The same records, in an order that does not depend on the file's."""

        def sort_captions(record: Record) -> Record:
            if not record.paraphrases:
                return record._replace(captions=sorted(record.captions))
            captions, paraphrases = zip(*sorted(zip(record.captions, record.paraphrases, strict=True)), strict=True)
            return record._replace(captions=list(captions), paraphrases=list(paraphrases))

        return replace(self, records=[sort_captions(record) for record in sorted(self.records, key=lambda r: r.path)])

    def landmarks(self) -> set[int]:
        """A hash of each path with its caption, by which a checkpoint of format 1 recognises its data set."""
        pairs = (ascii((record.path, min(record.captions))).encode() for record in self.records)
        return {int.from_bytes(hashlib.sha256(pair).digest()[:7]) for pair in pairs}

    def fingerprint(self, split: str) -> str:
        """Changes with any of the split's paths, identities or captions, but not with where the data set lies."""
        digest = hashlib.sha256()
        for record in self.split(split):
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
    layout, notes = find_layout(image_dir, anno_dir), list[str]()
    source, warnings = layout.source, list[Fault]()

    def rows(file: Path) -> Iterable[tuple[str, Any]]:
        if source and source.read is not read_rows:
            return source.read(file)
        found = read_rows(
            file, columns=columns, notes=notes, report=lambda text: faults.append(Fault("bad_record", text))
        )
        return _below(prefix, found) if (prefix := layout.image_prefix(file)) else found

    files = ((file, split, rows(file)) for file, split in layout.files.items())
    records = read_records(files, faults, warnings=warnings, public=bool(source and source.counts))
    if layout.ignored:
        notes.append(f"Ignored the files {', '.join(path.name for path in layout.ignored[:30])}")
    root = find_image_root(image_dir, layout, records)
    records = [record if record.path.isascii() else _as_on_disk(root, record) for record in records]
    annotations = Annotations(layout, root, records, notes, [*warnings, *_suspect_identities(records)])
    if not records and not faults:
        faults.append(Fault("bad_file", f"{annotations.files} is empty: it has no records. Add some."))
    return _with_official_splits(annotations, source) if source and annotations.has("") else annotations


def _below(folder: str, rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for place, row in rows:
        yield (
            place,
            row | {key: posixpath.join(folder, path) for key in PATH_COLUMNS if (path := cell_text(row.get(key)))},
        )


def _as_on_disk(root: Path, record: Record) -> Record:
    """An accent can be one character or two. macOS and other systems disagree, and only macOS finds both."""
    spellings = [record.path, *(unicodedata.normalize(form, record.path) for form in ("NFC", "NFD"))]
    return record._replace(path=next((path for path in spellings if (root / path).exists()), record.path))


def _with_official_splits(annotations: Annotations, source: Source) -> Annotations:
    """Divides a public set by its ids, if that gives the official numbers of identities and images."""
    if not source.last_ids or not all(record.identity.isdecimal() for record in annotations.records):
        return annotations
    records = [
        record._replace(
            split=next((split for split, last in source.last_ids.items() if int(record.identity) <= last), "")
        )
        for record in annotations.records
    ]
    note = f"The file has no splits, so {source.name}'s official ones were taken from its ids"
    divided = replace(annotations, records=records, notes=[*annotations.notes, note], split_by_id=True)
    fits = {split: n[:2] for split, n in divided.counts().items()} == {
        split: n[:2] for split, n in source.counts.items()
    }
    return divided if fits else annotations


def _suspect_identities(records: list[Record]) -> Iterator[Fault]:
    sizes = Counter(record.identity for record in records)
    usual = statistics.median(sizes.values()) if sizes else 0
    for identity, size in sizes.items():
        if (identity.lower() in PLACEHOLDER_IDS and size > 1) or size > max(4 * usual, len(records) / 10):
            yield Fault(
                "placeholder_id",
                f"The id {identity!r} is on {size:,} of {len(records):,} images, which all count as one person. "
                "If it stands for unknown people, give each their own id.",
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
    return [caption for record in load_annotations(image_dir, anno_dir).split("train") for caption in record.captions]


def raise_first(faults: list[Fault]) -> None:
    """Raises the first of the faults, if there is any."""
    if faults:
        more = f" `tbps check` lists this and {len(faults) - 1:,} more." if len(faults) > 1 else ""
        raise UserError(faults[0].message + more)

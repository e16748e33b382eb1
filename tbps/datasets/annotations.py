"""A whole data set, read and checked: the one way in for every command."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from tbps.datasets.layout import Layout, find_image_root, find_layout
from tbps.datasets.records import SPLITS, Fault, Record, read_records
from tbps.datasets.tables import read_rows
from tbps.errors import UserError


@dataclass(frozen=True)
class Annotations:
    """The records of a data set, and where its files lie."""

    layout: Layout
    image_root: Path
    records: list[Record]

    @property
    def name(self) -> str:
        """The data set's name, which is its folder's."""
        return self.layout.folder.resolve().name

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
        return "\n".join(lines)

    def sorted(self) -> Self:
        """The same records, in an order that does not depend on the file's."""

        def sort_captions(record: Record) -> Record:
            if not record.paraphrases:
                return record._replace(captions=sorted(record.captions))
            captions, paraphrases = zip(*sorted(zip(record.captions, record.paraphrases, strict=True)), strict=True)
            return record._replace(captions=list(captions), paraphrases=list(paraphrases))

        return replace(self, records=[sort_captions(record) for record in sorted(self.records, key=lambda r: r.path)])

    def landmarks(self) -> set[int]:
        """A hash of each path with its caption. Two data sets may share file names, but not these."""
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


def read_annotations(image_dir: str, anno_dir: str, faults: list[Fault]) -> Annotations:
    """The sound records. What is wrong with the others goes to `faults`."""
    layout = find_layout(image_dir, anno_dir)
    read = layout.source.read if layout.source else read_rows
    records = read_records(((file, split, read(file)) for file, split in layout.files.items()), faults)
    annotations = Annotations(layout, find_image_root(image_dir, layout, records), records)
    if not records and not faults:
        faults.append(Fault("bad_file", f"{annotations.files} is empty: it has no records. Add some."))
    return annotations


def load_annotations(image_dir: str, anno_dir: str = "") -> Annotations:
    """Reads a data set. Its first fault is raised as a `UserError`."""
    faults: list[Fault] = []
    annotations = read_annotations(image_dir, anno_dir, faults)
    raise_first(faults)
    return annotations


def training_captions(image_dir: str, anno_dir: str = "") -> list[str]:
    """Every caption of the training split."""
    return [caption for record in load_annotations(image_dir, anno_dir).split("train") for caption in record.captions]


def raise_first(faults: list[Fault]) -> None:
    """Raises the first of the faults, if there is any."""
    if faults:
        more = f" `tbps check` lists this and {len(faults) - 1:,} more." if len(faults) > 1 else ""
        raise UserError(faults[0].message + more)

"""Everything that is wrong or odd in a data set, at once."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tbps.datasets.annotations import Annotations
from tbps.datasets.digests import UNREADABLE, content_digests
from tbps.datasets.images import image_faults
from tbps.datasets.records import Fault, Record


@dataclass
class Audit:
    """What `tbps check` found."""

    description: str = ""
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)  # stop training or testing
    warnings: list[Fault] = field(default_factory=list)
    cut_captions: dict[str, str | float] = field(default_factory=dict)


def examine(annotations: Annotations, found: Audit) -> None:
    """Adds to `found` whatever is wrong or odd in the sound records and their images."""
    records, root = list(annotations.records), annotations.image_root
    distractors = annotations.market.distractors if annotations.market else []
    found.description = annotations.describe()
    names = ("identities", "images", "captions")
    found.counts = {split: dict(zip(names, numbers, strict=True)) for split, numbers in annotations.counts().items()}
    found.faults += image_faults(root, [record.path for record in records] + distractors, decode=True)
    found.warnings += [*annotations.warnings, *_unofficial_counts(annotations), *_identical_images(root, records)]
    if not annotations.market:  # there, people with the same attributes share a sentence
        found.warnings += [*_shared_captions(records), *_noisy_captions(records)]
    for split in ("train", "test"):
        if not annotations.has(split) and not annotations.has(""):
            found.warnings.append(Fault("empty_split", f"The {split} split is empty, and `tbps {split}` needs it."))


def _unofficial_counts(annotations: Annotations) -> Iterator[Fault]:
    if not (source := annotations.layout.source) or not source.counts:
        return
    counts, wording = annotations.counts(), "{:,} identities, {:,} images and {:,} captions"
    for split in source.counts | counts:
        here, official = counts.get(split, (0, 0, 0)), source.counts.get(split, (0, 0, 0))
        if here != official:
            message = (
                f"{split} has {wording.format(*here)}; the official {source.name} has {wording.format(*official)}."
            )
            yield Fault("unofficial_counts", message)


def _identical_images(root: Path, records: list[Record]) -> Iterator[Fault]:
    by_content = defaultdict(list)
    for record, digest in zip(records, content_digests(root, [record.path for record in records]), strict=True):
        if digest != UNREADABLE:  # `image_faults` reports those
            by_content[digest].append(record)
    for copies in by_content.values():
        if len({record.split for record in copies}) > 1:
            places = ", ".join(f"{record.path} ({record.split})" for record in copies)
            yield Fault("identical_images", f"Byte-identical images across splits: {places}.")


def _shared_captions(records: list[Record]) -> Iterator[Fault]:
    owners: dict[str, dict[str, str]] = defaultdict(dict)
    for record in records:
        for caption in record.captions:
            owners[" ".join(caption.lower().split())].setdefault(record.identity, caption)
    for identities in owners.values():
        if len(identities) > 1:
            caption = next(iter(identities.values()))
            yield Fault("shared_caption", f"The caption {caption!r} is under the identities {', '.join(identities)}.")


def _noisy_captions(records: list[Record]) -> Iterator[Fault]:
    from ftfy.badness import is_bad

    for record in records:
        for caption in record.captions:
            if "\N{REPLACEMENT CHARACTER}" in caption or (not caption.isascii() and is_bad(caption)):
                yield Fault("garbled_caption", f"A caption of {record.path} has garbled characters: {caption!r}.")
            if re.search(r"</?[a-zA-Z][^<>]*>|&(#\d+|[a-z]{2,6});", caption):
                yield Fault("markup_in_caption", f"A caption of {record.path} holds HTML markup: {caption!r}.")

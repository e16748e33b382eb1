"""`tbps.check`: finds everything that is wrong or odd in a data set.

Errors in the flags of `tbps check` must not wait for PyTorch, so nothing imports it at the top.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tbps.datasets import Fault, check_paths
from tbps.datasets.annotations import Annotations, describe_counts, read_annotations
from tbps.datasets.images import load_image
from tbps.datasets.records import Record
from tbps.datasets.rows import check_fields
from tbps.datasets.scan import UNREADABLE, Scan, scan_images
from tbps.settings import Flags, resolve
from tbps.utils import PathLike, UserError, progress


@dataclass
class Audit:
    """What `tbps check` found."""

    description: str = ""
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)  # stop training or testing
    warnings: list[Fault] = field(default_factory=list)
    cut_captions: dict[str, str | float] = field(default_factory=dict)


def check(
    image_dir: PathLike = "",
    anno_dir: PathLike | None = None,
    *,
    columns: str | dict[str, str] | None = None,
    recipe: PathLike | None = None,
    backbone: PathLike | None = None,
    language_model: PathLike | None = None,
    max_length: int | None = None,
    plugin: PathLike | Sequence[PathLike] | None = None,
    fields: str | Sequence[str] | None = None,
) -> Audit:
    """Finds every fault and warning of a data set, as `tbps check` does. Nothing is changed.

    `recipe`, `backbone` or `language_model` chooses the tokenizer with which cut captions are counted.
    """
    flags: Flags = {
        "image_dir": image_dir,
        "anno_dir": anno_dir,
        "columns": columns,
        "fields": fields,
        "plugin": plugin,
        "recipe": recipe,
        "max_length": max_length,
        "backbone": backbone,
        "language_model": language_model,
    }
    settings = resolve({name: value for name, value in flags.items() if value not in (None, "")})
    check_paths(settings.image_dir, settings.anno_dir)
    audit = Audit()
    try:
        annotations = read_annotations(
            settings.image_dir, settings.anno_dir, audit.faults, columns=settings.columns, fields=settings.fields
        )
        _examine(annotations, audit)
        check_fields(settings.fields, annotations.records.where(annotations.records.is_in("train", "")))
    except UserError as error:
        audit.faults.append(Fault("bad_file", str(error)))
        return audit
    if not (records := annotations.records):
        return audit

    from tbps.models.inputs import unknown_words_warning
    from tbps.models.pretrained import PretrainedParts

    parts = PretrainedParts(settings, captions=records.where(records.is_in("train")).captions or records.captions)
    try:
        tokenizer = parts.tokenizer()
        cut = tokenizer.count_cut(progress(records.captions, "Tokenising"), length := parts.text_length())
        percent = 100 * cut / len(records.captions)
        audit.cut_captions = {"tokenizer": parts.name, "max_length": length, "captions": cut, "percent": percent}
        if warning := unknown_words_warning(tokenizer, records):
            audit.warnings.append(Fault("unknown_words", warning))
    except UserError as error:
        audit.warnings.append(Fault("no_tokenizer", f"Cut captions were not counted. {error}"))
    return audit


def _examine(annotations: Annotations, audit: Audit) -> None:
    """Adds whatever is wrong or odd in the sound records and their images."""
    audit.description = annotations.describe()
    names = ("identities", "images", "captions")
    audit.counts = {split: dict(zip(names, numbers, strict=True)) for split, numbers in annotations.counts().items()}
    records = list(annotations.records)
    paths = [*annotations.records.paths, *(annotations.market.distractors if annotations.market else [])]
    # Only decoding finds all damage.
    scan = scan_images(annotations.image_root, paths, lambda path: load_image(path).size)
    audit.faults += scan.faults()
    audit.warnings += [*annotations.warnings, *_unofficial_counts(annotations), *_identical_images(records, scan)]
    if not annotations.market:  # there, people with the same attributes share a sentence
        audit.warnings += [*_shared_captions(records), *_noisy_captions(records)]
    for split in ("train", "test"):
        if not annotations.has(split) and not annotations.has(""):
            audit.warnings.append(Fault("empty_split", f"The {split} split is empty, and `tbps {split}` needs it."))


def _unofficial_counts(annotations: Annotations) -> Iterator[Fault]:
    if not (source := annotations.layout.source) or not source.counts:
        return
    counts = annotations.counts()
    for split in source.counts | counts:
        here = describe_counts(counts.get(split, (0, 0, 0)))
        official = describe_counts(source.counts.get(split, (0, 0, 0)))
        if here != official:
            yield Fault("unofficial_counts", f"{split} has {here}; the official {source.name} has {official}.")


def _identical_images(records: list[Record], scan: Scan) -> Iterator[Fault]:
    by_content = defaultdict(list)
    for record, digest in zip(records, scan.digests[: len(records)], strict=True):
        if digest != UNREADABLE:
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

"""Checks a data set: in full for `tbps.check`, and as far as a run needs it.

Errors in the flags of `tbps check` must not wait for PyTorch, so nothing imports it at the top.
"""

import json
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tbps.datasets import Fault, check_paths, raise_first
from tbps.datasets.annotations import Annotations, describe_counts, read_annotations
from tbps.datasets.images import load_image
from tbps.datasets.records import PackedStrings, Record, RecordTable
from tbps.datasets.scan import MANY_IMAGES, UNREADABLE, ImageTable, Scan, path_digests, scan_changed_images, scan_images
from tbps.settings import Settings, resolve
from tbps.utils import PathLike, UserError, log

if TYPE_CHECKING:
    from torch import Tensor

    from tbps.datasets.pedes import PairDataset
    from tbps.models.checkpoint import Checkpoint, DataRecord


EXPLAINED = 20_000  # unreadable images that are opened again for a run's message, at most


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
) -> Audit:
    """Finds every fault and warning of a data set, as `tbps check` does. Nothing is changed.

    `recipe`, `backbone` or `language_model` chooses the tokenizer with which cut captions are counted.
    """
    flags = {"image_dir": image_dir, "anno_dir": anno_dir, "columns": columns, "recipe": recipe, "plugin": plugin}
    flags |= {"backbone": backbone, "language_model": language_model}
    given = {name: value for name, value in flags.items() if value}
    settings = resolve(given if max_length is None else given | {"max_length": max_length})
    check_paths(settings.image_dir, settings.anno_dir)
    audit = Audit()
    try:
        annotations = read_annotations(settings.image_dir, settings.anno_dir, audit.faults, columns=settings.columns)
    except UserError as error:
        audit.faults.append(Fault("bad_file", str(error)))
        return audit
    _examine(annotations, audit)
    if not (records := annotations.records):
        return audit

    from tbps.models.inputs import cut_captions, unknown_words_warning
    from tbps.models.pretrained import PretrainedParts

    parts = PretrainedParts(settings, captions=records.where(records.is_in("train")).captions or records.captions)
    try:
        audit.cut_captions = cut_captions(parts, records.captions)
        if warning := unknown_words_warning(parts.tokenizer(), records):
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
    scan = scan_images(
        annotations.image_root, paths, lambda path: load_image(path).size
    )  # only decoding finds all damage
    audit.faults += scan.faults(each=True)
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


def check_fields(names: Sequence[str], records: RecordTable) -> None:
    """Refuses a field that some pair lacks, or whose values are not all of one kind."""
    first: dict[str, tuple[str, np.integer]] = {}  # each field's kind, and an image that has it
    for image, text in zip(np.repeat(np.arange(len(records)), records.caption_counts), records.fields, strict=True):
        for name, value in (dict.fromkeys(names) | dict(ChainMap(*json.loads(text or "[]")))).items():
            if value in (None, "") or value != value:
                fix = "Check --fields. Each training row needs one value, or a list with one for each caption."
                raise UserError(f"The field {name!r} is missing for {records.paths[image]}. {fix}")
            kind, other = first.setdefault(name, (_kind(value), image))
            if _kind(value) != kind:
                kinds = f"{kind} for {records.paths[other]}, but {_kind(value)} for {records.paths[image]}"
                raise UserError(f"The field {name!r} is of mixed kinds: {kinds}. Give every row the same kind.")


def _kind(value: object) -> str:
    inner = " or ".join(sorted(set(map(_kind, value)))) if isinstance(value, list) else ""
    if isinstance(value, list) and "number" in inner:  # they become a tensor, so their length counts
        return f"{len(value)} times {inner}"
    return {"str": "text", "list": "a list", "dict": "a table"}.get(type(value).__name__, "a number")


# The images of a run


@dataclass(frozen=True)
class CheckedImages:
    """What the images of a run hold."""

    table: ImageTable  # of the data set that is trained on
    scored: np.ndarray  # the digests of the images that are validated on
    skipped: np.ndarray  # digests of the paths that were left out


def check_run_images(
    settings: Settings,
    annotations: Annotations,
    other: Annotations | None,
    scored_split: str,
    made_splits: list[str],
    resumed: "Checkpoint | None",
) -> tuple[Annotations, CheckedImages]:
    """Checks the images that a run will open. `other` is a set to validate on.

    Gives the annotations without the images that `--skip_unreadable` leaves out, and the digests.
    """
    from tbps.utils.distributed import on_writer

    root = annotations.image_root
    own_split = scored_split if scored_split and not other else "train"
    is_recorded = annotations.records.is_in("train", own_split, *made_splits)
    records = annotations.records.where(is_recorded)
    path_keys = path_digests(records.paths)
    _refuse_if_mostly_missing(root, records.paths)
    known = resumed.images if resumed and len(records) > MANY_IMAGES else None  # it trusts the files' sizes
    sizes, contents = on_writer(lambda: scan_changed_images(root, records.paths, path_keys, known))

    is_trained = records.is_in("train")
    is_bad = contents == UNREADABLE
    is_skipped = is_bad & is_trained
    if resumed:  # the run keeps its pairs, even if an image has been repaired or damaged since it started
        is_skipped = np.isin(path_keys, resumed.data["skipped"].numpy() if "skipped" in resumed.data else [])
    if ((is_bad | is_skipped) & is_trained).sum() > settings.skip_unreadable * is_trained.sum():
        is_blamed = is_bad & is_trained & ~is_skipped if resumed else is_skipped
        if settings.skip_unreadable:
            allowed = f"More than --skip_unreadable {settings.skip_unreadable:g} of the training images cannot be read."
            _refuse(root, records.paths, is_blamed, before=f"{allowed} ")
        hint = " To train without them, add --skip_unreadable with the share that you accept, such as 0.01."
        _refuse(root, records.paths, is_blamed, after=hint)
    _refuse(root, records.paths, is_bad & ~is_trained & records.is_in(own_split))

    scored = contents[records.is_in(scored_split)] if scored_split and not other else contents[:0]
    if other:
        paths = other.table_of(scored_split).paths
        _, scored = on_writer(lambda: scan_changed_images(other.image_root, paths, path_digests(paths)))
        _refuse(other.image_root, paths, scored == UNREADABLE)
    table = ImageTable(path_keys, sizes, contents, np.array(records.splits))
    if is_skipped.any():
        table = ImageTable(**{name: column[~is_skipped] for name, column in vars(table).items()})
        is_kept = np.ones(len(is_recorded), bool)
        is_kept[is_recorded] = ~is_skipped
        annotations = replace(annotations, records=annotations.records.where(is_kept))
    return annotations, CheckedImages(table, scored, path_keys[is_skipped])


def _refuse_if_mostly_missing(root: Path, paths: PackedStrings) -> None:
    """Tries a sample of very many images first, so that a wrong folder does not take minutes to notice."""
    if len(paths) > MANY_IMAGES:
        sample = paths.take(np.arange(0, len(paths), len(paths) // 1000 + 1))
        is_missing = np.array([not (root / path).is_file() for path in sample])
        if is_missing.mean() > 0.6:
            _refuse(root, sample, is_missing, before="In a sample, ")


def _refuse(root: Path, paths: PackedStrings, is_bad: np.ndarray, *, before: str = "", after: str = "") -> None:
    """Raises the first fault of the bad images, if there are any, with these words around it."""
    if not len(rows := np.flatnonzero(is_bad)):
        return
    faults = scan_images(root, paths.take(rows[:EXPLAINED])).faults(total=len(paths))
    if len(rows) > EXPLAINED:
        before += f"{len(rows):,} images are missing or damaged. Counting only the first {EXPLAINED:,} of those: "
    raise_first([fault._replace(message=before + fault.message + after) for fault in faults])
    raise UserError(f"The image {root / paths[rows[0]]} changed while it was being checked. Start again.")


@dataclass
class UnreadableImages:
    """Counts the training images that `--skip_unreadable` leaves out.

    Some were left out at the start. Others have a sound header, and fail only when a loader decodes them.
    """

    dataset: "PairDataset"
    share: float
    data: "DataRecord"  # keeps the count, since the checkpoints hold it

    @property
    def total(self) -> int:
        """How many there have been so far."""
        return len(self.data["skipped"]) + len(self.data["unreadable"])

    def count(self, batch: "dict[str, Tensor]") -> str:
        """Takes note of those in a batch. Gives a message if they would be more than the share that is allowed."""
        from tbps.utils import distributed

        if "unreadable" not in batch:
            return ""
        own = {row for row in batch.pop("unreadable").tolist() if row >= 0 and row not in self.data["unreadable"]}
        if not distributed.largest(len(own))[0]:
            return ""
        found = sorted(set[int]().union(*distributed.gather_objects(own)))
        names = ", ".join(str(self.dataset.image_root / self.dataset.paths[image]) for image in found)
        if self.total + len(found) > self.share * (len(self.data["skipped"]) + len(self.dataset.paths)):
            return (
                f"With {names}, {self.total + len(found):,} training images cannot be read, which is more than "
                f"--skip_unreadable {self.share:g} allows. Replace them, or raise that share."
            )
        self.data["unreadable"] = sorted([*self.data["unreadable"], *found])
        if len(self.data["unreadable"]) - len(found) < 3:  # after these examples, each epoch's line counts them
            log.warning("Skipped %s, which cannot be read (%s so far)", names, f"{self.total:,}")
        return ""

"""Reads and checks the data of a run."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tbps.datasets.annotations import Annotations, load_annotations
from tbps.datasets.loaders import EpochSampler
from tbps.datasets.pedes import PairDataset
from tbps.datasets.records import SPLIT_CODES, PackedStrings, RecordTable
from tbps.datasets.rows import check_fields
from tbps.datasets.scan import MANY_IMAGES, UNREADABLE, ImageTable, path_digests, refuse_unreadable, scan_changed_images
from tbps.datasets.splits import apply_splits, hold_out
from tbps.models import legacy
from tbps.models.checkpoint import Checkpoint, DataRecord
from tbps.models.model import method_class
from tbps.settings import Settings
from tbps.utils import MODEL_LABELLED, UserError, digest, distributed, log
from tbps.utils.tensors import Features


@dataclass(frozen=True)
class CheckedImages:
    """What the images of a run hold."""

    table: ImageTable  # of the data set that is trained on
    scored: np.ndarray  # the digests of the images that are validated on
    skipped: np.ndarray  # digests of the paths that were left out


@dataclass(frozen=True)
class TrainingData:
    """A data set that has every split that the run needs."""

    annotations: Annotations  # with the training records of any further sets, and without any skipped images
    further_sets: list[Annotations]
    made: RecordTable  # the records whose split its files lacked
    made_splits: list[str]  # the names of those splits
    validation: Annotations  # the same set, or that of --validate_on
    scored_split: str  # of that set, which is scored after each epoch; "" if there is none
    images: CheckedImages
    name: str  # of all the sets that are trained on
    fingerprints: dict[str, str]  # of the annotations of each split in use


@dataclass(frozen=True)
class PreparedRun:
    """A run whose settings are final and whose data has been checked. It has no model yet."""

    settings: Settings
    data: TrainingData
    pairs: PairDataset
    sampler: EpochSampler
    resumed: Checkpoint | None
    started_from: str  # the --model_path of the run's first command


def read_training_data(settings: Settings, resumed: Checkpoint | None) -> TrainingData:
    """Reads the annotations, makes the missing splits, and checks the images that the run will open."""
    place = (settings.image_dir, settings.anno_dir)
    annotations = load_annotations(*place, columns=settings.columns, fields=settings.fields).sorted()
    if resumed:
        annotations = legacy.without_inferred_splits(annotations, resumed)
    if settings.validate_on:  # nobody has to be held out
        made = RecordTable.of([])
        annotations = apply_splits(annotations, {}, "train")
    else:
        annotations, made = hold_out(annotations, settings)
    other = _validation_set(settings, annotations) if settings.validate_on else None
    scored_split = _scored_split(settings, other or annotations)
    splits = {"train": annotations} | ({scored_split: other or annotations} if scored_split else {})
    fingerprints = {split: legacy.fingerprint(one, split, resumed) for split, one in splits.items()}
    further_sets = _further_sets(settings, annotations, other)
    sets = (annotations, *further_sets)
    name = " + ".join(f"{one.name} ({MODEL_LABELLED})" if one.is_model_labelled("train") else one.name for one in sets)
    for number, further in enumerate(further_sets, 2):
        fingerprints[f"train (set {number})"] = legacy.fingerprint(further, "train", resumed)
        table = annotations.records.joined(further.table_of("train"), further.image_root.as_posix(), f"\0{number} ")
        annotations = replace(annotations, records=table)
    if settings.fields:
        check_fields(settings.fields, trained := annotations.table_of("train"))
        fingerprints["fields of the train"] = f"digest {digest(''.join(trained.fields).encode()) % 2**48:012x}"
    method_class(settings.method).check_data(settings, annotations)

    made_splits = sorted(SPLIT_CODES[code] for code in np.flatnonzero(np.bincount(made.splits)))
    annotations, images = _check_images(settings, annotations, other, scored_split, made_splits, resumed)
    if 0 < settings.num_classes < (identities := annotations.counts()["train"][0]):
        raise UserError(f"--num_classes {settings.num_classes} is below the {identities} training identities. Drop it.")
    return TrainingData(
        annotations, further_sets, made, made_splits, other or annotations, scored_split, images, name, fingerprints
    )


def _other_set(flag: str, folder: str, unsplit_as: str, fields: tuple[str, ...] = ()) -> Annotations:
    if not Path(folder).is_dir():
        raise UserError(f"{flag} {folder} is not a folder. Give a data set's folder.")
    return apply_splits(load_annotations(folder, fields=fields).sorted(), {}, unsplit_as)


def _is_same_set(one: Annotations, other: Annotations) -> bool:
    return next(iter(one.layout.files)).samefile(next(iter(other.layout.files)))


def _validation_set(settings: Settings, trained_on: Annotations) -> Annotations:
    """Reads the set of `--validate_on`. One that has no splits is scored whole."""
    split = "test" if settings.select_on == "test" else "val"
    other = _other_set("--validate_on", settings.validate_on, split)
    if _is_same_set(other, trained_on):
        raise UserError(f"--validate_on {settings.validate_on} names the data set that the run trains on. Drop it.")
    if not other.has(split):
        raise UserError(
            f"--validate_on {settings.validate_on} has no {split} split, only {', '.join(other.counts())}. "
            "Give a data set that has one, or that has no splits at all."
        )
    return other


def _scored_split(settings: Settings, annotations: Annotations) -> str:
    if settings.select_on != "last":
        return settings.select_on
    if annotations.has("val"):
        return "val"
    watched = [settings.plateau_metric] if settings.scheduler == "plateau" else []
    if set(watched + ([settings.adapt_metric] if settings.adapt_setting else [])) - {"loss"}:
        raise UserError("With --select_on last this data set has no validation score for a plateau. Watch the loss.")
    if settings.eval_steps:
        raise UserError("With --select_on last this data set has no validation split for --eval_steps. Drop one flag.")
    return ""


def _further_sets(settings: Settings, first: Annotations, validation: Annotations | None) -> list[Annotations]:
    """Reads the sets of `--also_train_on`. One that has no splits is trained on whole."""
    found: list[Annotations] = []
    for folder in settings.also_train_on:
        other = _other_set("--also_train_on", folder, "train", settings.fields)
        if any(_is_same_set(other, one) for one in (first, *found)):
            raise UserError(f"--also_train_on {folder} names a data set that the run already has. Drop it.")
        if validation and _is_same_set(other, validation) and not validation.has("train"):
            raise UserError(f"{folder} has no splits, so --also_train_on and --validate_on would share its images.")
        found.append(other)
    return found


# The images of a run


def _check_images(
    settings: Settings,
    annotations: Annotations,
    other: Annotations | None,
    scored_split: str,
    made_splits: list[str],
    resumed: Checkpoint | None,
) -> tuple[Annotations, CheckedImages]:
    """Checks the images that a run will open. `other` is a set to validate on.

    Gives the annotations without the images that `--skip_unreadable` leaves out, and the digests.
    """
    root = annotations.image_root
    own_split = scored_split if scored_split and not other else "train"
    is_recorded = annotations.records.is_in("train", own_split, *made_splits)
    records = annotations.records.where(is_recorded)
    path_keys = path_digests(records.paths)
    _refuse_if_mostly_missing(root, records.paths)
    known = resumed.images if resumed and len(records) > MANY_IMAGES else None  # it trusts the files' sizes
    sizes, contents = distributed.on_writer(lambda: scan_changed_images(root, records.paths, path_keys, known))

    is_trained = records.is_in("train")
    is_bad = contents == UNREADABLE
    is_skipped = is_bad & is_trained
    if resumed:  # the run keeps its pairs, even if an image has been repaired or damaged since it started
        is_skipped = np.isin(path_keys, resumed.data["skipped"].numpy() if "skipped" in resumed.data else [])
    if ((is_bad | is_skipped) & is_trained).sum() > settings.skip_unreadable * is_trained.sum():
        is_blamed = is_bad & is_trained & ~is_skipped if resumed else is_skipped
        advice = "To train without them, add --skip_unreadable with the share that you accept, such as 0.01."
        if settings.skip_unreadable:
            advice = f"More than --skip_unreadable {settings.skip_unreadable:g} of the training images cannot be read."
        _refuse(root, records.paths, is_blamed, advice)
    _refuse(root, records.paths, is_bad & ~is_trained & records.is_in(own_split))

    scored = contents[records.is_in(scored_split)] if scored_split and not other else contents[:0]
    if other:
        paths = other.table_of(scored_split).paths
        _, scored = distributed.on_writer(lambda: scan_changed_images(other.image_root, paths, path_digests(paths)))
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
            _refuse(root, sample, is_missing, "Only a sample of the images was tried.")


def _refuse(root: Path, paths: PackedStrings, is_bad: np.ndarray, advice: str = "") -> None:
    refuse_unreadable(root, paths.take(np.flatnonzero(is_bad)), len(paths), advice)


@dataclass
class UnreadableImages:
    """Counts the training images that `--skip_unreadable` leaves out.

    Some were left out at the start. Others have a sound header, and fail only when a loader decodes them.
    """

    dataset: PairDataset
    share: float
    data: DataRecord  # keeps the count, since the checkpoints hold it

    @property
    def total(self) -> int:
        """How many there have been so far."""
        return len(self.data["skipped"]) + len(self.data["unreadable"])

    def count(self, batch: Features) -> str:
        """Takes note of those in a batch. Gives a message if they would be more than the share that is allowed."""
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

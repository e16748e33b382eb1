"""Checks the images of a run, and leaves out unreadable ones where that is allowed."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tbps.datasets.annotations import Annotations, raise_first
from tbps.datasets.digests import UNREADABLE, ImageTable, path_digests
from tbps.datasets.image_checks import MANY_IMAGES, check_images
from tbps.datasets.images import image_faults
from tbps.datasets.strings import PackedStrings
from tbps.models.checkpoint import Checkpoint
from tbps.settings import Settings
from tbps.utils import distributed
from tbps.utils.errors import UserError

EXPLAINED = 20_000  # unreadable images that are opened again for the message, at most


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
    resumed: Checkpoint | None,
) -> tuple[Annotations, CheckedImages]:
    """The annotations without the images that the run skips, and the digests. `other` is a set to validate on."""
    root, own_split = annotations.image_root, "train" if other else scored_split or "train"
    is_recorded = annotations.table.is_in("train", own_split, *made_splits)
    records = annotations.table.where(is_recorded)
    names, is_trained = path_digests(records.paths), records.is_in("train")
    _refuse_if_mostly_missing(root, records.paths)
    sizes, contents = _checked(root, records.paths, names, resumed.images if resumed else None)

    is_bad = contents == UNREADABLE
    if resumed:  # the run keeps its pairs, even if an image has been repaired or damaged since it started
        skipped = np.isin(names, resumed.data["skipped"].numpy() if "skipped" in resumed.data else [])
    else:
        skipped = is_bad & is_trained
    is_unusable = (is_bad | skipped) & is_trained
    if is_unusable.sum() > settings.skip_unreadable * is_trained.sum():
        allowed = f"More than --skip_unreadable {settings.skip_unreadable:g} of the training images cannot be read. "
        hint = " To train without them, add --skip_unreadable with the share that you accept, such as 0.01."
        before, after = (allowed, "") if settings.skip_unreadable else ("", hint)
        _refuse(root, records.paths, is_bad & is_trained & ~skipped if resumed else skipped, before, after)
    _refuse(root, records.paths, is_bad & ~is_trained & records.is_in(own_split))

    scored = contents[records.is_in(scored_split)] if scored_split and not other else contents[:0]
    if other:
        paths = other.table_of(scored_split).paths
        scored = _checked(other.image_root, paths, path_digests(paths), None)[1]
        _refuse(other.image_root, paths, scored == UNREADABLE)
    table = ImageTable(names, sizes, contents, np.array(records.splits))
    if skipped.any():
        table = ImageTable(**{name: column[~skipped] for name, column in vars(table).items()})
        is_kept = np.ones(len(is_recorded), bool)
        is_kept[is_recorded] = ~skipped
        annotations = replace(annotations, records=annotations.table.where(is_kept))
    return annotations, CheckedImages(table, scored, names[skipped])


def _checked(
    root: Path, paths: PackedStrings, names: np.ndarray, known: ImageTable | None
) -> tuple[np.ndarray, np.ndarray]:
    """One process reads the images for all."""
    with distributed.shared_errors():
        found = check_images(root, paths, names, known) if distributed.is_writer() else None
    return next(filter(None, distributed.gather_objects(found)))


def _refuse_if_mostly_missing(root: Path, paths: PackedStrings) -> None:
    """A wrong folder should not take minutes to find."""
    if len(paths) > MANY_IMAGES:
        sample = paths.take(np.arange(0, len(paths), len(paths) // 1000 + 1))
        is_missing = np.array([not (root / path).is_file() for path in sample])
        if is_missing.mean() > 0.6:
            _refuse(root, sample, is_missing, "In a sample, ")


def _refuse(root: Path, paths: PackedStrings, is_bad: np.ndarray, before: str = "", after: str = "") -> None:
    """Raises the first fault of these images, if there are any."""
    if not len(rows := np.flatnonzero(is_bad)):
        return
    faults = image_faults(root, paths.take(rows[:EXPLAINED]), total=len(paths))
    if len(rows) > EXPLAINED:
        before += f"{len(rows):,} images are missing or damaged. Counting only the first {EXPLAINED:,} of those: "
    raise_first([fault._replace(message=before + fault.message + after) for fault in faults])
    raise UserError(f"The image {root / paths[rows[0]]} changed while it was being checked. Start again.")

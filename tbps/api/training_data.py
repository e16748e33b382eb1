"""Reads and checks the data of a run."""

import logging
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from tbps.checkpoint import FORMAT_VERSION, Checkpoint, DataRecord, open_checkpoint
from tbps.datasets.annotations import Annotations, describe_counts, load_annotations, log_annotations, raise_first
from tbps.datasets.digests import ImageTable, SeenImages, digest
from tbps.datasets.images import image_faults
from tbps.datasets.splits import MadeSplits, apply_splits, make_splits
from tbps.errors import UserError
from tbps.evaluation.results import SELECTIONS
from tbps.run_folder import SPLITS
from tbps.settings import Settings
from tbps.settings.resolved import describe_settings
from tbps.utils import distributed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingData:
    """A data set that has every split that the run needs."""

    annotations: Annotations  # with the training records of any further sets
    further_sets: list[Annotations]
    made: MadeSplits  # the splits that its files lacked
    scored_split: str  # is scored after each epoch; "" if there is none
    record: DataRecord  # for the checkpoints; `add_digests` completes it


def read_training_data(settings: Settings, resumed: Checkpoint | None = None) -> TrainingData:
    """Reads the annotations, makes the missing splits, and checks the images that the run will open."""
    annotations = load_annotations(settings.image_dir, settings.anno_dir, columns=settings.columns).sorted()
    if annotations.split_by_id and resumed and "test" in [*resumed.made_splits.values(), *resumed.data.get("made", [])]:
        # The first release did not know that the ids give the official splits. A run that it started keeps its own.
        annotations = replace(annotations, records=[record._replace(split="") for record in annotations.records])
    made = make_splits(annotations, settings)
    annotations = apply_splits(annotations, made)
    scored_split = _scored_split(settings, annotations)
    splits = ["train", scored_split] if scored_split else ["train"]
    fingerprints = {split: annotations.fingerprint(split) for split in splits}
    further_sets = _further_sets(settings, annotations)
    for number, other in enumerate(further_sets, 2):
        fingerprints[f"train (set {number})"] = other.fingerprint("train")
        added = [
            record._replace(path=(other.image_root / record.path).as_posix(), identity=f"\0{number} {record.identity}")
            for record in other.split("train")
        ]
        annotations = replace(annotations, records=annotations.records + added)

    paths = [record.path for split in splits for record in annotations.split(split)]
    with distributed.shared_errors():
        raise_first(image_faults(annotations.image_root, paths) if distributed.is_writer() else [])
    identities = annotations.counts()["train"][0]
    if 0 < settings.num_classes < identities:
        raise UserError(f"--num_classes {settings.num_classes} is below the {identities} training identities. Drop it.")
    record = DataRecord(
        name=" + ".join(one.name for one in (annotations, *further_sets)),
        source=annotations.layout.source.name if annotations.layout.source else "",
        image_dir=str(Path(settings.image_dir).absolute()),
        anno_dir=str(Path(settings.anno_dir).absolute()) if settings.anno_dir else "",
        identities=identities,
        fingerprints=fingerprints,
        made=sorted(set(made.values())),
        started_from=settings.model_path,
        run_id=(resumed and resumed.data.get("run_id")) or distributed.gather_objects(uuid.uuid4().hex)[0],
        started_in_format=resumed.data.get("started_in_format", FORMAT_VERSION) if resumed else FORMAT_VERSION,
    )
    return TrainingData(annotations, further_sets, made, scored_split, record)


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


def _further_sets(settings: Settings, first: Annotations) -> list[Annotations]:
    """The sets of `--also_train_on`. One that has no splits is trained on whole."""
    found: list[Annotations] = []
    for folder in settings.also_train_on:
        if not Path(folder).is_dir():
            raise UserError(f"--also_train_on {folder} is not a folder. Give a data set's folder.")
        other = apply_splits(load_annotations(folder).sorted(), {}, "train")
        if any(next(iter(other.layout.files)).samefile(next(iter(one.layout.files))) for one in (first, *found)):
            raise UserError(f"--also_train_on {folder} names a data set that the run already has. Drop it.")
        found.append(other)
    return found


def add_digests(settings: Settings, data: TrainingData, resumed: Checkpoint | None) -> tuple[ImageTable, SeenImages]:
    """Records the run's images by content. A resumed run reads only those that its checkpoint does not know."""
    splits = {"train", data.scored_split, *data.made.values()}
    records = [record for record in data.annotations.records if record.split in splits]
    with distributed.shared_errors():
        before = _seen_before(settings, resumed)
        known = resumed.images if resumed else None
        found = ImageTable.read(data.annotations.image_root, records, known) if distributed.is_writer() else None
    images = next(filter(None, distributed.gather_objects(found)))
    trained = images.contents_of("train")
    annotated = "".join(text for split, text in data.record["fingerprints"].items() if split.startswith("train"))
    data.record["images"] = {name: torch.from_numpy(column) for name, column in vars(images).items()}
    data.record["seen_before"] = torch.from_numpy(np.setdiff1d(before.digests, trained))
    data.record["seen_completely"] = before.complete
    data.record["training_digest"] = f"{digest(annotated.encode() + trained.tobytes()) % 2**64:016x}"
    return images, before.including(trained)


def _seen_before(settings: Settings, resumed: Checkpoint | None) -> SeenImages:
    if resumed and (resumed.images or resumed.imported):
        return resumed.seen_images
    if resumed:  # of format 1: its own data has just been checked, but its ancestors are unknown
        return SeenImages.none(complete=not resumed.settings["init_from"])
    return open_checkpoint(settings.init_from).seen_images if settings.init_from else SeenImages.none()


def log_plan(settings: Settings, data: TrainingData) -> None:
    """Logs the settings, the data, and anything about them that the user should know."""
    log.info("Settings: %s", describe_settings(settings))
    log_annotations(data.annotations)
    for other in data.further_sets:
        log.info("The train split includes that of %s: %s", other.name, describe_counts(other.counts()["train"]))
        log_annotations(other)
    if "test" in data.made.values():
        log.info("The file has no splits, so they were made by identity (--split_seed). They are saved as %s", SPLITS)
    elif data.made:
        log.info(
            "There is no validation split, so %d training identities are held out as one. "
            "--select_on last trains on all of them",
            data.annotations.counts()["val"][0],
        )
    if settings.select_on == "test":
        log.warning("The best model will be %s", SELECTIONS["test"])
    if idle := settings.idle_flags():
        log.warning("With this method, losses and schedule, these flags have no effect: %s", ", ".join(idle))
    if not data.made and (idle := [f"--{name}" for name in ("holdout", "split_seed") if settings.given(name)]):
        log.warning("No split has to be made, so these flags have no effect: %s", ", ".join(idle))
    if settings.back_translation and not any(record.paraphrases for record in data.annotations.split("train")):
        log.warning("--back_translation has no effect, because the annotations have no column captions_bt")

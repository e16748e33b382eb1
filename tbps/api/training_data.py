"""Reads and checks the data of a run."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from tbps.checkpoint import DataRecord
from tbps.datasets.annotations import Annotations, load_annotations, raise_first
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

    annotations: Annotations
    made: MadeSplits  # the splits that its files lacked
    scored_split: str  # is scored after each epoch; "" if there is none
    record: DataRecord  # for the checkpoints


def read_training_data(settings: Settings) -> TrainingData:
    """Reads the annotations, makes the missing splits, and checks the images that the run will open."""
    annotations = load_annotations(settings.image_dir, settings.anno_dir).sorted()
    made = make_splits(annotations, settings)
    annotations = apply_splits(annotations, made)
    scored_split: str = settings.select_on
    if settings.select_on == "last":
        scored_split = "val" if annotations.has("val") else ""
    if not scored_split and _watches_a_score(settings):
        raise UserError("With --select_on last this data set has no validation score for a plateau. Watch the loss.")
    splits = ["train", scored_split] if scored_split else ["train"]
    paths = [record.path for split in splits for record in annotations.split(split)]
    with distributed.shared_errors():
        raise_first(image_faults(annotations.image_root, paths) if distributed.is_writer() else [])
    identities = annotations.counts()["train"][0]
    if 0 < settings.num_classes < identities:
        raise UserError(f"--num_classes {settings.num_classes} is below the {identities} training identities. Drop it.")
    record = DataRecord(
        name=annotations.name,
        source=annotations.layout.source.name if annotations.layout.source else "",
        image_dir=str(Path(settings.image_dir).absolute()),
        anno_dir=str(Path(settings.anno_dir).absolute()) if settings.anno_dir else "",
        identities=identities,
        fingerprints={split: annotations.fingerprint(split) for split in splits},
        made_splits=json.dumps(made),
        landmarks=sorted(annotations.landmarks())[:256],
        started_from=settings.model_path,
    )
    return TrainingData(annotations, made, scored_split, record)


def _watches_a_score(settings: Settings) -> bool:
    if settings.scheduler == "plateau" and settings.plateau_metric != "loss":
        return True
    return bool(settings.adapt_setting) and settings.adapt_metric != "loss"


def log_plan(settings: Settings, data: TrainingData) -> None:
    """Logs the settings, the data, and anything about them that the user should know."""
    log.info("Settings: %s", describe_settings(settings))
    log.info("%s", data.annotations.describe())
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

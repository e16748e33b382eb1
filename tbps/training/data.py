"""Reads and checks the data of a run."""

import shutil
import subprocess
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from tbps.datasets.annotations import Annotations, describe_counts, load_annotations, log_annotations
from tbps.datasets.loaders import EpochSampler
from tbps.datasets.market import sighting_digests
from tbps.datasets.pedes import PairDataset
from tbps.datasets.records import SPLIT_CODES, RecordTable
from tbps.datasets.scan import MANY_IMAGES, SeenImages, digest, perceptual_hashes
from tbps.datasets.splits import apply_splits, hold_out
from tbps.evaluation.results import SELECTIONS
from tbps.models import legacy
from tbps.models.checkpoint import Checkpoint, DataRecord, open_checkpoint
from tbps.models.model import method_class
from tbps.models.run_folder import SPLITS
from tbps.settings import ABOUT, Settings, describe_settings, listed
from tbps.training.checking import CheckedImages, check_fields, check_run_images
from tbps.utils import MODEL_LABELLED, UserError, distributed, log
from tbps.utils.devices import environment

LARGE_VALIDATION = 100_000  # images; every caption is scored against every one of them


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
        made = annotations.records[:0]
        annotations = apply_splits(annotations, {}, "train")
    else:
        annotations, made = hold_out(annotations, settings)
    other = _validation_set(settings, annotations) if settings.validate_on else None
    scored_split = _scored_split(settings, other or annotations)
    splits = {"train": annotations} | ({scored_split: other or annotations} if scored_split else {})
    fingerprints = {split: legacy.fingerprint(one, split, resumed) for split, one in splits.items()}
    further_sets = _further_sets(settings, annotations)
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
    annotations, images = check_run_images(settings, annotations, other, scored_split, made_splits, resumed)
    if 0 < settings.num_classes < (identities := annotations.counts()["train"][0]):
        raise UserError(f"--num_classes {settings.num_classes} is below the {identities} training identities. Drop it.")
    validation = other or annotations
    return TrainingData(
        annotations, further_sets, made, made_splits, validation, scored_split, images, name, fingerprints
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


def _further_sets(settings: Settings, first: Annotations) -> list[Annotations]:
    """Reads the sets of `--also_train_on`. One that has no splits is trained on whole."""
    found: list[Annotations] = []
    for folder in settings.also_train_on:
        other = _other_set("--also_train_on", folder, "train", settings.fields)
        if any(_is_same_set(other, one) for one in (first, *found)):
            raise UserError(f"--also_train_on {folder} names a data set that the run already has. Drop it.")
        found.append(other)
    return found


def describe_data(
    settings: Settings, data: TrainingData, resumed: Checkpoint | None, started_from: str, device: torch.device
) -> tuple[DataRecord, SeenImages]:
    """Makes the checkpoints' record of the data, and lists all the images that the model will have been trained on.

    Training adds only what it alone finds out: the score `before_training`, and the images that prove `unreadable`.
    """
    images = data.images.table
    trained = images.contents_of("train")
    with distributed.shared_errors():
        if resumed:
            before = legacy.seen_by_resumed(resumed)
        else:
            before = open_checkpoint(settings.init_from).seen_images if settings.init_from else SeenImages.none()
    sightings = sighting_digests(data.annotations.table_of("train").paths)
    before = before.including(sightings[sightings != 0])
    seen = before.including(trained, _new_hashes(data, before))
    if resumed and resumed.images and (changed := len(np.setdiff1d(images.content, resumed.images.content))):
        log.warning("%s of the run's images have changed since it was last saved", f"{changed:,}")

    earlier = resumed.data if resumed else DataRecord()
    contents = digest(trained.tobytes() + data.images.scored.tobytes())
    if earlier.get("images_digest", contents) != contents and not settings.skip_unreadable:
        raise UserError("Cannot resume with changed images. Restore them, or start a new run with --init_from.")
    source = data.annotations.layout.source
    annotated = "".join(text for split, text in data.fingerprints.items() if split.startswith("train"))
    record = DataRecord(
        name=data.name,
        source=source.name if source else "",
        identities=data.annotations.counts()["train"][0],
        fingerprints=data.fingerprints,
        images_digest=contents,
        made=data.made_splits,
        started_from=started_from,
        run_id=earlier.get("run_id") or distributed.gather_objects(uuid.uuid4().hex)[0],
        skipped=torch.from_numpy(data.images.skipped),
        unreadable=earlier.get("unreadable", []),
        images={name: torch.from_numpy(column) for name, column in vars(images).items()},
        seen_before=torch.from_numpy(before.without(trained)),
        seen_completely=before.complete,
        seen_looks=torch.from_numpy(seen.perceptual_hashes.copy()),
        training_digest=f"{digest(annotated.encode() + trained.tobytes()) % 2**64:016x}",
        environment=environment(device) | _commits(settings),
    )
    if "before_training" in earlier:
        record["before_training"] = earlier["before_training"]
    return record, seen


def _commits(settings: Settings) -> dict[str, str]:
    """Asks git at which commit tbps and each plug-in are. It adds "-dirty" if files have changed since."""
    found = {}
    for path in (Path(__file__).parents[1], *map(Path, settings.plugin)):
        if shutil.which("git") and "site-packages" not in path.parts:
            git = ["git", "-C", str(path.parent), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            found[f"commit of {path.name}"] = subprocess.run(git, capture_output=True, text=True).stdout.strip()
    return {name: commit for name, commit in found.items() if commit}


def _new_hashes(data: TrainingData, before: SeenImages) -> np.ndarray | None:
    """Computes the perceptual hashes of the training images that are new to the model, on one process for all."""
    paths = data.annotations.table_of("train").paths
    contents = data.images.table.contents_of("train")
    hashed = before.digests if len(before.perceptual_hashes) else contents[:0]
    rows = np.flatnonzero(~np.isin(contents, hashed))
    if len(rows) > MANY_IMAGES:
        log.warning("So many images are known only by their bytes, so no result can rule out that it has a copy of one")
        return None
    return distributed.on_writer(lambda: perceptual_hashes(data.annotations.image_root, paths.take(rows)))


def log_plan(settings: Settings, data: TrainingData) -> None:
    """Logs the settings, the data, and anything about them that the user should know."""
    log.info("Settings: %s", describe_settings(settings))
    schedule = {name: value for name, value in settings if name in ABOUT and ABOUT[name].in_schedule}
    schedule = {name: value for name, value in schedule.items() if value and ABOUT[name].used(settings)}
    plan = f"{settings.num_epoches} epochs, batch size {settings.batch_size}, learning rate {settings.lr:g}"
    log.info("Plan: %s, %s", plan, listed(schedule))
    last = settings.num_epoches - settings.given("epoches_decay")  # a recipe may have a milestone at its very end
    if late := [epoch for epoch in schedule.get("epoches_decay", ()) if epoch > last]:
        log.warning("The run ends before epoch %d, so that milestone of --epoches_decay has no effect", late[0])
    log_annotations(data.annotations)
    for other in data.further_sets:
        log.info("The train split includes that of %s: %s", other.name, describe_counts(other.counts()["train"]))
        log_annotations(other)
    if data.validation is not data.annotations:
        log.info("The run validates on %s:", data.validation.name)
        log_annotations(data.validation)
    if skipped := len(data.images.skipped):
        log.warning("Skipped %s unreadable training image(s). `tbps check` lists them", f"{skipped:,}")
    if len(data.images.scored) > LARGE_VALIDATION:
        log.warning(
            "Each validation scores %s images, which is slow. --validate_on takes a smaller set",
            f"{len(data.images.scored):,}",
        )
    if "test" in data.made_splits:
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
    if settings.back_translation and not data.annotations.table_of("train").has_paraphrases.any():
        log.warning("--back_translation has no effect, because the annotations have no column captions_bt")

"""Sets a run up with the builders, trains it, and reports on it."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import torch
from torch.utils.data import DataLoader

from tbps import config
from tbps.checkpoint import Checkpoint, open_checkpoint
from tbps.datasets.annotations import Annotations, load_annotations, raise_first
from tbps.datasets.images import image_faults
from tbps.datasets.pedes import CuhkPedes
from tbps.datasets.sample import write_sample
from tbps.datasets.splits import MadeSplits, apply_splits, make_splits
from tbps.errors import UserError
from tbps.evaluation.results import SELECTIONS
from tbps.models.model import method_class
from tbps.recipe import RECIPES, read_recipe, recipe_text, resolve, validate
from tbps.reports.report import write_report
from tbps.run_folder import BEST, REPORT, SETTINGS, SPLITS, refuse_to_replace, remove_earlier_run, run_folders
from tbps.settings import ABOUT, Settings
from tbps.training.placement import gpus_among, training_devices
from tbps.training.resume import bring_best, check_resumable, checkpoint_to_resume
from tbps.training.trainer import Trainer
from tbps.utils import distributed
from tbps.utils.devices import compute_dtype
from tbps.utils.directory import exclusive, write_json, write_text
from tbps.utils.logs import start_logging
from tbps.utils.seeds import derive

log = logging.getLogger(__name__)

LANDMARKS = 256  # kept with the run, to know its data set again after edits


def inherit(flags: dict[str, Any]) -> Settings:
    """For `--init_from`: the checkpoint gives the network's shape, and is the recipe too if no other is named."""
    place = validate({name: value for name, value in flags.items() if ABOUT[name].group == "run"})
    gone = place.resume and not Path(place.init_from).exists()  # a run that has started no longer needs it
    stored = ((checkpoint_to_resume(place) if gone else None) or open_checkpoint(place.init_from)).settings
    for name in ("backbone", "language_model"):
        if name in flags and name in stored and flags[name] != stored[name]:
            raise UserError(f"--init_from brings its own --{name}, {stored[name]!r}. Drop that flag.")
    shape = {name: stored[name] for name in stored if ABOUT[name].shape and name not in ("method", "num_classes")}
    if name := place.recipe or flags.get("method", ""):
        return resolve(flags, (read_recipe(name) if place.recipe or name in RECIPES else {}) | shape)
    kept = {name: value for name, value in stored.items() if ABOUT[name].group not in ("run", "data", "machine")}
    return resolve(flags, kept)


def train(settings: Settings) -> None:
    method_class(settings.method).check(settings)
    start_logging()
    devices = training_devices(settings)
    distributed.join(gpus_among(devices))
    with ExitStack() as locks:
        _train(settings, devices, locks)


def _train(settings: Settings, devices: list[torch.device], locks: ExitStack) -> None:
    checkpoints, logs = run_folders(settings)
    if not settings.image_dir and settings.generate_sample:
        settings.image_dir = str(checkpoints / "sample")
        with distributed.shared_errors():
            if distributed.is_writer() and not (checkpoints / "sample/reid_raw.json").exists():
                write_sample(checkpoints / "sample")
    annotations, made, scored_split = _checked_data(settings)
    config.dir_config(settings)
    with distributed.shared_errors():
        if distributed.is_writer():
            locks.enter_context(exclusive(checkpoints))
            if not settings.resume:
                refuse_to_replace(settings)
    config.log_config(settings, "train")
    _log_plan(settings, annotations, made)

    source = annotations.layout.source
    data = {
        "name": annotations.name,
        "source": source.name if source else "",
        "fingerprints": {split: annotations.fingerprint(split) for split in ("train", scored_split) if split},
        "identities": annotations.counts()["train"][0],
        "made_splits": json.dumps(made),
        "landmarks": sorted(annotations.landmarks())[:LANDMARKS],
        "started_from": settings.model_path,
    }
    checkpoint = _resumed(settings, data)
    trainer = _build(settings, annotations, scored_split, data, checkpoint, devices)
    image_root = annotations.image_root
    del annotations  # the data sets hold their own, compact copy

    if checkpoint:
        log.info("Resuming %s at epoch %d, step %d", checkpoint.path, trainer.epoch, trainer.step)
    del checkpoint
    with distributed.shared_errors():
        if distributed.is_writer():
            if settings.overwrite:
                remove_earlier_run(settings)
            write_text(logs / SETTINGS, recipe_text(settings))
            if made:
                write_json(made, logs / SPLITS)
    if trainer.epoch >= settings.num_epoches:
        log.info("The run is already finished. Raise --num_epoches to train on")
    trainer.run()
    if trainer.best and distributed.is_writer():
        best = trainer.best
        log.info("Best model: %s (epoch %d, %s)", checkpoints / BEST, best["epoch"], SELECTIONS[settings.select_on])
        write_report(
            logs / REPORT, settings.stored(), trainer.history.lines, best["evaluation"], image_root, best["epoch"]
        )
        log.info("Report: %s", logs / REPORT)


def _resumed(settings: Settings, data: dict[str, Any]) -> Checkpoint | None:
    with distributed.shared_errors():
        checkpoint = checkpoint_to_resume(settings) if settings.resume else None
        if checkpoint:
            check_resumable(checkpoint, settings, data)
    views = distributed.gather_objects((checkpoint and checkpoint.content.get("step", -1), data["fingerprints"]))
    if any(view != views[0] for view in views):
        raise UserError("The processes see different data or checkpoints. Give each machine the same, or share a disk.")
    if not checkpoint:
        if settings.resume:
            log.info("There is nothing to resume, so the run starts afresh")
        return None
    data["started_from"] = settings.model_path or checkpoint.data.get("started_from", "")
    settings.model_path = checkpoint.settings.get("model_path", "")  # in settings.toml it means pretrained weights
    if checkpoint.from_nafs:
        for name, value in checkpoint.settings.items():
            setattr(settings, name, value)
    return checkpoint


def _checked_data(settings: Settings) -> tuple[Annotations, MadeSplits, str]:
    """The data set with all its splits, the splits that had to be made, and the one to score after each epoch."""
    annotations = load_annotations(settings.image_dir, settings.anno_dir).sorted()
    made = make_splits(annotations, settings)
    annotations = apply_splits(annotations, made)
    scored_split = settings.select_on if settings.select_on != "last" else "val" * annotations.has("val")
    watched = [settings.plateau_metric] * (settings.scheduler == "plateau")
    watched += [settings.adapt_metric] * bool(settings.adapt_setting)
    if not scored_split and set(watched) - {"loss"}:
        raise UserError("With --select_on last this data set has no validation score for a plateau. Watch the loss.")
    paths = [record.path for split in ("train", scored_split) if split for record in annotations.split(split)]
    with distributed.shared_errors():
        raise_first(image_faults(annotations.image_root, paths) if distributed.is_writer() else [])
    identities = annotations.counts()["train"][0]
    if 0 < settings.num_classes < identities:
        raise UserError(f"--num_classes {settings.num_classes} is below the {identities} training identities. Drop it.")
    return annotations, made, scored_split


def _log_plan(settings: Settings, annotations: Annotations, made: MadeSplits) -> None:
    log.info("%s", annotations.describe())
    if "test" in made.values():
        log.info("The file has no splits, so they were made by identity (--split_seed). They are saved as %s", SPLITS)
    elif made:
        log.info(
            "There is no validation split, so %d training identities are held out as one. "
            "--select_on last trains on all of them",
            annotations.counts()["val"][0],
        )
    if settings.select_on == "test":
        log.warning("The best model will be %s", SELECTIONS["test"])
    if idle := settings.idle_flags():
        log.warning("With this method, losses and schedule, these flags have no effect: %s", ", ".join(idle))


def _build(
    settings: Settings,
    annotations: Annotations,
    scored_split: str,
    data: dict[str, Any],
    checkpoint: Checkpoint | None,
    devices: list[torch.device],
) -> Trainer:
    def loader(split: str, **options: Any) -> DataLoader:
        return config.data_config(
            *(settings.image_dir, settings.anno_dir, settings.batch_size, split, settings.max_length, None),
            *(settings.vocab_path, settings.min_word_count),
            num_workers=settings.num_workers,
            annotations=annotations,
            device=devices[0],
            **options,
        )

    per_identity = settings.pairs_per_identity if settings.sampler == "identity" else 0
    training = loader("train", seed=settings.seed, pairs_per_identity=per_identity, persistent=True)
    dataset = cast(CuhkPedes, training.dataset)
    dataset.shuffle_captions(settings.caption_noise, derive(settings.seed, "noise"))

    torch.manual_seed(settings.seed)
    sized = settings.model_copy(update={"num_classes": settings.num_classes or dataset.num_identities})
    network, optimizer = config.network_config(
        sized,
        "train",
        None,
        bool(checkpoint),
        settings.model_path,
        checkpoint=checkpoint,
        captions=dataset.captions,
        devices=devices,
    )
    settings.start_epoch, dataset.views = sized.start_epoch, network.module.inputs
    with distributed.shared_errors():
        if checkpoint and distributed.is_writer():
            bring_best(checkpoint, run_folders(settings)[0])
    trainer = Trainer(
        settings, network, optimizer, training, loader(scored_split) if scored_split else None, data, checkpoint
    )
    dtype = compute_dtype(trainer.stepper.precision, devices[0])
    log.info(
        "Training on %s in %s with %d process(es), %d steps an epoch",
        *(", ".join(map(str, devices)), dtype, distributed.world_size(), trainer.steps_per_epoch),
    )
    return trainer

"""Sets a run up, trains it, and reports on it."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from tbps.api.training_data import TrainingData, log_plan, read_training_data
from tbps.checkpoint import Checkpoint, DataRecord
from tbps.datasets.pedes import CuhkPedes
from tbps.datasets.sample import write_sample
from tbps.errors import UserError
from tbps.evaluation.results import SELECTIONS
from tbps.models.model import method_class
from tbps.reports.report import write_report
from tbps.results import EpochLine, StepLine
from tbps.run_folder import (
    BEST,
    REPORT,
    SETTINGS,
    SPLITS,
    make_run_folders,
    refuse_to_replace,
    remove_earlier_run,
    run_folders,
)
from tbps.settings import Settings
from tbps.settings.registry import ENTRIES, missing_plugin
from tbps.settings.resolved import given_values, recipe_text
from tbps.training.building import log_size, new_model, optimizer_for, pair_loader
from tbps.training.placement import gpus_among, place, training_devices
from tbps.training.resume import bring_best, check_resumable, checkpoint_to_resume
from tbps.training.trainer import Trainer
from tbps.utils import distributed
from tbps.utils.devices import compute_dtype
from tbps.utils.directory import exclusive, write_json, write_text
from tbps.utils.logs import log_file
from tbps.utils.seeds import derive

log = logging.getLogger(__name__)


def run_training(
    settings: Settings,
    on_step: Callable[[StepLine], object] | None = None,
    on_epoch: Callable[[EpochLine], object] | None = None,
) -> None:
    """Trains with resolved settings, or goes on with the run in their folder."""
    check_method(settings)
    devices = training_devices(settings)
    distributed.join(gpus_among(devices))
    checkpoints, logs = run_folders(settings)
    if not settings.image_dir and settings.generate_sample:
        settings = with_sample(settings, checkpoints / "sample")
    data = read_training_data(settings)
    make_run_folders(settings)
    with ExitStack() as stack:
        with distributed.shared_errors():
            if distributed.is_writer():
                stack.enter_context(exclusive(checkpoints))
                if not settings.resume:
                    refuse_to_replace(settings)
        stack.enter_context(log_file(logs / "train.log"))
        log_plan(settings, data)
        settings, checkpoint = _resumed(settings, data.record)
        trainer = build_trainer(settings, data, checkpoint, devices)
        trainer.on_step, trainer.on_epoch = on_step, on_epoch
        if checkpoint:
            log.info("Resuming %s at epoch %d, step %d", checkpoint.path, trainer.epoch, trainer.step)
        with distributed.shared_errors():
            if distributed.is_writer():
                if settings.overwrite:
                    remove_earlier_run(settings)
                write_text(logs / SETTINGS, recipe_text(settings))
                if data.made:
                    write_json(data.made, logs / SPLITS)
        image_root = data.annotations.image_root
        del data, checkpoint  # the trainer has its own copy of what it needs
        if trainer.epoch >= settings.num_epoches:
            log.info("The run is already finished. Raise --num_epoches to train on")
        trainer.run()
        with distributed.shared_errors():
            if (best := trainer.best) and distributed.is_writer():
                log.info(
                    "Best model: %s (epoch %d, %s)", checkpoints / BEST, best["epoch"], SELECTIONS[settings.select_on]
                )
                history = trainer.history.lines
                write_report(logs / REPORT, settings.stored(), history, best["evaluation"], image_root, best["epoch"])
                log.info("Report: %s", logs / REPORT)


def check_method(settings: Settings) -> None:
    """Refuses a method or losses that cannot train with these settings, before anything is downloaded."""
    method_class(settings.method).check(settings)
    for part in settings.plugin_parts():
        if part not in ENTRIES:
            raise missing_plugin(part)


def with_sample(settings: Settings, folder: Path) -> Settings:
    """The settings, with a drawn data set in `folder` as their data."""
    with distributed.shared_errors():
        if distributed.is_writer() and not (folder / "reid_raw.json").exists():
            write_sample(folder)
    return settings.replace(image_dir=str(folder))


def _resumed(settings: Settings, data: DataRecord) -> tuple[Settings, Checkpoint | None]:
    """The checkpoint that the run goes on from, if any, and the settings that it goes on with."""
    with distributed.shared_errors():
        checkpoint = checkpoint_to_resume(settings) if settings.resume else None
        if checkpoint:
            check_resumable(checkpoint, settings, data)
            if distributed.is_writer():
                bring_best(checkpoint, run_folders(settings)[0])
    place_in_run = checkpoint and (checkpoint.training.step if checkpoint.training else -1)
    views = distributed.gather_objects((place_in_run, data["fingerprints"]))
    if any(view != views[0] for view in views):
        raise UserError("The processes see different data or checkpoints. Give each machine the same, or share a disk.")
    if not checkpoint:
        if settings.resume:
            log.info("There is nothing to resume, so the run starts afresh")
        return settings, None
    data["started_from"] = settings.model_path or checkpoint.data.get("started_from", "")
    # With --resume, model_path named the checkpoint. In settings.toml it must again mean the pretrained weights.
    settings = settings.replace(model_path=checkpoint.settings.get("model_path", ""))
    return settings.replace(**checkpoint.settings) if checkpoint.imported else settings, checkpoint


def build_trainer(
    settings: Settings, data: TrainingData, checkpoint: Checkpoint | None, devices: list[torch.device]
) -> Trainer:
    """The loaders, the model and its optimizer, ready to train from the start or from `checkpoint`."""

    def split(name: str) -> CuhkPedes:
        return CuhkPedes(settings.image_dir, settings.anno_dir, name, settings.max_length, annotations=data.annotations)

    dataset = split("train")
    dataset.shuffle_captions(settings.caption_noise, derive(settings.seed, "noise"))
    training = pair_loader(
        dataset,
        settings.batch_size,
        settings.num_workers,
        seed=settings.seed,
        pairs_per_identity=settings.pairs_per_identity if settings.sampler == "identity" else 0,
        device=devices[0],
        persistent=True,
    )
    validation = None
    if data.scored_split:
        validation = pair_loader(split(data.scored_split), settings.batch_size, settings.num_workers, device=devices[0])

    torch.manual_seed(settings.seed)
    sized = settings.replace(num_classes=settings.num_classes or dataset.num_identities)
    model = (
        checkpoint.build_model(given_values(sized), scoring=False) if checkpoint else new_model(sized, dataset.captions)
    )
    log_size(model)
    dataset.views = model.inputs
    network = place(model.train(), devices)
    trainer = Trainer(
        settings, network, optimizer_for(model, checkpoint), training, validation, data.record, checkpoint
    )
    log.info(
        "Training on %s in %s with %d process(es), %d steps an epoch",
        ", ".join(map(str, devices)),
        compute_dtype(trainer.stepper.precision, devices[0]),
        distributed.world_size(),
        trainer.steps_per_epoch,
    )
    return trainer

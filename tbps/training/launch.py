"""Sets a run up, trains it, and reports on it."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Self, cast

import torch

from tbps.datasets.annotations import load_annotations
from tbps.datasets.paths import check_paths
from tbps.datasets.pedes import PairDataset
from tbps.datasets.sample import write_sample
from tbps.datasets.sampler import EpochSampler
from tbps.evaluation.evaluator import Evaluator
from tbps.evaluation.protocol import protocol_of
from tbps.evaluation.provenance import SplitContent
from tbps.evaluation.reports.report import write_report
from tbps.evaluation.results import SELECTIONS, position
from tbps.inference.pytorch import Encoder
from tbps.models.checkpoint import Checkpoint, DataRecord, logs_belong_to, open_checkpoint
from tbps.models.model import Model, method_class
from tbps.models.placement import gpus_among, place, training_devices
from tbps.models.pretrained import PartsRecord
from tbps.models.run_folder import (
    BEST,
    METRICS,
    REPORT,
    make_run_folders,
    read_steps,
    refuse_to_replace,
    run_folders,
)
from tbps.settings import Flags, Settings, read_recipe, validate
from tbps.settings.registry import ENTRIES, missing_plugin
from tbps.settings.resolved import given_values, resumed_settings
from tbps.training.building import log_size, new_model, optimizer_for, pair_loader
from tbps.training.data import TrainingData, add_digests, log_plan, read_training_data
from tbps.training.resume import bring_best, check_resumable, checkpoint_to_resume
from tbps.training.scored_features import teach
from tbps.training.step import count_chunks
from tbps.training.trainer import Callbacks, Trainer
from tbps.utils import distributed
from tbps.utils.devices import compute_dtype
from tbps.utils.directory import exclusive
from tbps.utils.errors import UserError
from tbps.utils.logs import log_file
from tbps.utils.process import describe_environment, environment
from tbps.utils.seeds import derive

log = logging.getLogger(__name__)


COUNTED_CAPTIONS = 2000  # a sample, to estimate how many training captions are cut


def run_training(settings: Settings, callbacks: Callbacks) -> None:
    """Trains with resolved settings, or goes on with the run in their folder."""
    check_method(settings)
    devices = training_devices(settings)
    distributed.join(gpus_among(devices))
    checkpoints, logs = run_folders(settings)
    with ExitStack() as stack:
        checkpoint = None
        if settings.resume:  # locked first, so that no other process replaces the checkpoint after it is read
            _claim_folders(settings, stack)
            with distributed.shared_errors():
                checkpoint = checkpoint_to_resume(settings)
        if checkpoint and checkpoint.training:
            check_method(settings := resumed_settings(settings, checkpoint.settings))
            devices = training_devices(settings)
        settings = with_sample(settings, checkpoints / "sample")
        data = read_training_data(settings, checkpoint)
        if not settings.resume:
            _claim_folders(settings, stack)
        if checkpoint:
            with distributed.shared_errors():
                _refuse_other_logs(settings, checkpoint)
        stack.enter_context(log_file(logs / "train.log"))
        log_plan(settings, data)
        settings = _resumed(settings, data.record, checkpoint)
        trainer = build_trainer(settings, data, checkpoint, devices, callbacks)
        if checkpoint:
            log.info("Resuming %s at epoch %d, step %d", checkpoint.path, trainer.epoch, trainer.step)
        elif trainer.model.needs_teacher:
            teach(trainer.model, cast(PairDataset, trainer.loader.dataset), settings)
        image_root = data.validation.image_root
        del data, checkpoint  # the trainer has its own copy of what it needs
        if trainer.epoch >= settings.num_epoches:
            log.info("The run is already finished. Raise --num_epoches to train on")
        trainer.run()
        with distributed.shared_errors():
            if distributed.is_writer():
                _report(trainer, image_root)


def _claim_folders(settings: Settings, stack: ExitStack) -> None:
    """Makes the run's folders, and keeps other runs out of them."""
    make_run_folders(settings)
    with distributed.shared_errors():
        if distributed.is_writer():
            for folder in sorted({folder.resolve() for folder in run_folders(settings)}):
                stack.enter_context(exclusive(folder))
            if not settings.resume:
                refuse_to_replace(settings)


def _refuse_other_logs(settings: Settings, checkpoint: Checkpoint) -> None:
    logs = run_folders(settings)[1]
    if not logs_belong_to(checkpoint, logs):
        raise UserError(f"{logs / METRICS} belongs to another run than {checkpoint.path}. Choose another --log_dir.")


def _report(trainer: Trainer, image_root: Path) -> None:
    if not (best := trainer.best):
        return
    settings, history = trainer.settings, trainer.history.lines
    checkpoints, logs = run_folders(settings)
    place_in_run = position(best["epoch"], best["step"], all(line["step"] != best["step"] for line in history))
    log.info("Best model: %s (%s, %s)", checkpoints / BEST, place_in_run, SELECTIONS[settings.select_on])
    if not best["step"]:
        log.warning("No epoch beat the model that the run started with, so that is still the best. Try a lower --lr")
    about = {"Run": str(checkpoints), "Recipe": settings.recipe or "none", "Trained on": trainer.data["name"]}
    write_report(
        logs / REPORT,
        settings.stored(),
        history,
        best["evaluation"],
        image_root,
        best["epoch"],
        about=about | {"Model": f"{place_in_run}, {SELECTIONS[settings.select_on]}"},
        step=best["step"],
        steps=read_steps(logs),
        group_names=trainer.state().group_names,
    )
    log.info("Report: %s", logs / REPORT)


def check_method(settings: Settings) -> None:
    """Refuses a method or losses that cannot train with these settings, before anything is downloaded."""
    method = method_class(settings.method)
    if method.needs_teacher and not settings.backbone:
        raise UserError("A student is made of a tower's blocks, and a CNN has none. Give --init_from a run of best.")
    method.check(settings)
    for part in settings.plugin_parts():
        if part not in ENTRIES:
            raise missing_plugin(part)


def with_sample(settings: Settings, folder: Path) -> Settings:
    """The settings, with a drawn data set in `folder` as their data if they ask for one."""
    if settings.image_dir or not settings.generate_sample:
        return settings
    with distributed.shared_errors():
        if distributed.is_writer() and not (folder / "reid_raw.json").exists():
            write_sample(folder)
    return settings.replace(image_dir=str(folder))


def _resumed(settings: Settings, data: DataRecord, checkpoint: Checkpoint | None) -> Settings:
    """Checks that the run may go on from `checkpoint`, and gives the settings that it goes on with."""
    with distributed.shared_errors():
        if checkpoint:
            check_resumable(checkpoint, settings, data)
            if distributed.is_writer():
                bring_best(checkpoint, run_folders(settings)[0])
    views = distributed.gather_objects((bool(checkpoint), checkpoint and checkpoint.step, data["fingerprints"]))
    if any(view != views[0] for view in views):
        raise UserError("The processes see different data or checkpoints. Give each machine the same, or share a disk.")
    if not checkpoint:
        if settings.resume:
            log.info("There is nothing to resume, so the run starts afresh")
        return settings
    data["started_from"] = settings.model_path or checkpoint.data.get("started_from", "")
    # With --resume, model_path named the checkpoint. In settings.toml it must again mean the pretrained weights.
    settings = settings.replace(model_path=checkpoint.settings.get("model_path", ""))
    return settings.replace(**checkpoint.settings) if checkpoint.imported else settings


def build_trainer(
    settings: Settings,
    data: TrainingData,
    checkpoint: Checkpoint | None,
    devices: list[torch.device],
    callbacks: Callbacks,
) -> Trainer:
    """The loaders, the model and its optimizer, ready to train from the start or from `checkpoint`."""
    dataset = PairDataset(settings.image_dir, None, "train", settings.max_length, annotations=data.annotations)
    dataset.skips_unreadable = settings.skip_unreadable > 0
    dataset.shuffle_captions(settings.caption_noise, derive(settings.seed, "noise"))
    training = pair_loader(
        dataset,
        settings.batch_size,
        settings.num_workers,
        seed=settings.seed,
        pairs_per_identity=settings.pairs_per_identity if settings.sampler != "random" else 0,
        balanced=settings.sampler == "balanced",
        device=devices[0],
        persistent=True,
    )
    seen = add_digests(settings, data, checkpoint)
    data.record["environment"] = environment(devices[0])

    torch.manual_seed(settings.seed)
    sized = settings.replace(num_classes=settings.num_classes or dataset.num_identities)
    model = (
        checkpoint.build_model(given_values(sized), scoring=False) if checkpoint else new_model(sized, dataset.captions)
    )
    log_size(model)
    settings = settings.replace(image_positions=model.settings.image_positions)  # `auto` has been decided
    dataset.views = model.inputs
    if model.needs_cameras:
        dataset.label_cameras()
    network = place(model, devices)
    evaluator = None
    if data.scored_split:
        protocol = protocol_of(data.validation, data.scored_split)
        content = SplitContent(protocol, data.images.scored, seen)
        evaluator = Evaluator(Encoder(model), protocol, settings.num_workers, content)
    model.train()
    trainer = Trainer(
        settings, network, optimizer_for(model, checkpoint), training, evaluator, data, checkpoint, callbacks
    )
    _log_cut_captions(model, dataset)
    for note in departures(settings, len(devices) * distributed.world_size()):
        log.info("%s", note)
    log.info("Versions: %s", describe_environment(data.record["environment"]))
    log.info(
        "Training on %s in %s with %d process(es), %d steps an epoch",
        ", ".join(map(str, devices)),
        compute_dtype(trainer.stepper.precision, devices[0]),
        distributed.world_size(),
        trainer.steps_per_epoch,
    )
    return trainer


def _log_cut_captions(model: Model, dataset: PairDataset) -> None:
    pairs = range(0, len(dataset), len(dataset) // COUNTED_CAPTIONS + 1)
    if cut := sum(model.inputs.cuts(dataset.captions[pair]) for pair in pairs):
        log.warning(
            "About %.1f%% of the training captions are longer than the %d tokens that the model reads, and are cut",
            100 * cut / len(pairs),
            model.inputs.length,
        )


# Each recipe that describes a published run, with that run's number of GPUs where its code says.
PUBLISHED_GPUS = {"nafs": None, "clip": 1, "irra": 1, "rde": 1, "tbps_clip": 4, "tbps_clip_simplified": 4}


def departures(settings: Settings, devices: int) -> list[str]:
    """A sentence for a batch size, and one for a number of devices, that is not the published one."""
    implied = "" if settings.method == "nafs" else settings.method  # NAFS with no recipe runs on its flags' defaults
    name = settings.recipe or implied
    if name not in PUBLISHED_GPUS:
        return []
    notes, batch_size, gpus = [], read_recipe(name)["batch_size"], PUBLISHED_GPUS[name]
    if settings.batch_size != batch_size:
        notes.append(
            f"The published {name} run has a batch of {batch_size}, and this one {settings.batch_size}. That changes "
            "the number of negatives, so scores may differ. --micro_batch_size saves memory and keeps the batch"
        )
    if gpus and devices != gpus:
        notes.append(
            f"The published {name} run used {gpus} GPU(s), and this one uses {devices} device(s). "
            "The losses still see the whole batch"
        )
    return notes


# The settings that `read_training_data` looks at.
DATA_SETTINGS = {
    "image_dir",
    "anno_dir",
    "columns",
    "also_train_on",
    "validate_on",
    "skip_unreadable",
    "select_on",
    "holdout",
    "split_seed",
    "group_repeats",
    "num_classes",
    "scheduler",
    "plateau_metric",
    "adapt_setting",
    "adapt_metric",
    "eval_steps",
}


class Preflight:
    """Checks one run's settings after another. Runs that follow each other with the same data read it once."""

    def __enter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory()
        self._data: dict[str, tuple[TrainingData, PairDataset]] = {}
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def check(self, settings: Settings, test: Flags) -> None:
        """Raises the `UserError` that training, or testing with these options, would start with."""
        check_method(settings)
        settings = with_sample(settings, Path(self._scratch.name, "sample"))
        check_paths(settings.image_dir, settings.anno_dir)
        key = settings.model_dump_json(include=DATA_SETTINGS)
        if key not in self._data:
            data = read_training_data(settings)
            self._data = {key: (data, PairDataset(settings.image_dir, None, "train", 0, annotations=data.annotations))}
        data, pairs = self._data[key]
        if "image_dir" not in test:
            data.annotations.table_of(test.get("split", "test"))
        else:
            place = validate({name: test[name] for name in ("image_dir", "anno_dir", "columns") if name in test})
            if not (other := load_annotations(place.image_dir, place.anno_dir, columns=place.columns)).has(""):
                other.table_of(test.get("split", "test"))
        EpochSampler(
            pairs.labels, settings.batch_size, 0, settings.pairs_per_identity if settings.sampler != "random" else 0
        )
        has_source = settings.init_from and Path(settings.init_from).exists()
        # Given a record of its parts, even an empty one, a model fetches only its configuration and its tokenizer.
        parts = (open_checkpoint(settings.init_from).parts if has_source else None) or PartsRecord()
        count_chunks(Model(settings.replace(num_classes=1), parts=parts, captions=pairs.captions), settings, 0)

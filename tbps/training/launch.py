"""One training run from start to end. `run_training` is the outline, and the loop itself is in `trainer`."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from tbps.datasets.loaders import MOST_COMPARED_PAIRS, EpochSampler, HardNegatives
from tbps.datasets.pedes import PairDataset
from tbps.datasets.sample import write_sample
from tbps.evaluation.report import write_report
from tbps.evaluation.results import SELECTIONS, position
from tbps.evaluation.split import SplitContent, eval_split
from tbps.models.checkpoint import Checkpoint, logs_belong_to, open_checkpoint
from tbps.models.inputs import Inputs, unknown_words_warning
from tbps.models.model import Model, method_class
from tbps.models.pretrained import PartsRecord
from tbps.models.run_folder import BEST, METRICS, REPORT, make_run_folders, read_steps, refuse_to_replace, run_folders
from tbps.settings import ENTRIES, Settings, given_values, listed, missing_plugin, resumed_settings
from tbps.training.api import OnEpoch, OnStep
from tbps.training.data import PreparedRun, read_training_data
from tbps.training.plan import departures, log_cut_captions, log_plan, log_size
from tbps.training.resume import checkpoint_to_resume, take_over_run
from tbps.training.saving import describe_data
from tbps.training.scored_features import starting_features
from tbps.training.step import count_chunks, place, training_devices
from tbps.training.trainer import Trainer
from tbps.utils import UserError, distributed, exclusive, log, log_file
from tbps.utils.devices import compute_dtype
from tbps.utils.seeds import derive


def run_training(settings: Settings, on_step: OnStep = None, on_epoch: OnEpoch = None) -> None:
    """Trains with resolved settings, or goes on with the run in their folder."""
    devices = start_processes(settings)
    logs = run_folders(settings)[1]
    with ExitStack() as stack:
        resumed = None
        if settings.resume:  # locked first, so that no other process replaces the checkpoint after it is read
            _claim_folders(settings, stack)
            with distributed.shared_errors():
                resumed = checkpoint_to_resume(settings)
                if resumed and not logs_belong_to(resumed, logs):
                    raise UserError(
                        f"{logs / METRICS} belongs to another run than {resumed.path}. Choose another --log_dir."
                    )
        run = prepare_run(settings, resumed)
        if not settings.resume:  # locked only now, so that bad data leaves no folders
            _claim_folders(settings, stack)
        if resumed:
            devices = training_devices(run.settings)  # its batch size may be the stored one
        stack.enter_context(log_file(logs / "train.log"))
        log_plan(run.settings, run.data)
        take_over_run(resumed, run.settings, run.data.fingerprints)

        trainer = build_trainer(run, devices)
        if resumed:
            log.info("Resuming %s at epoch %d, step %d", resumed.path, trainer.epoch, trainer.step)
        else:
            trainer.model.start_run(partial(starting_features, run.pairs, run.settings, devices[0]))
        image_root = run.data.validation.report_root
        del run, resumed  # they are large, and the trainer has its own copy of what it needs
        trainer.run(on_step, on_epoch)
        distributed.on_writer(lambda: _report(trainer, image_root))


def start_processes(settings: Settings) -> list[torch.device]:
    """Chooses this process's devices, and joins the other processes. A wrong method is refused before that."""
    _check_method(settings)
    devices = training_devices(settings)
    distributed.join(devices[0])
    return devices


def prepare_run(settings: Settings, resumed: Checkpoint | None = None) -> PreparedRun:
    """Makes the settings final, and reads and checks the data. Training, a dry run and a sweep's check all start here.

    It loads no weights.
    """
    started_from = settings.model_path or (resumed.data.get("started_from", "") if resumed else "")
    if resumed:
        settings = _settings_to_go_on_with(settings, resumed)
    _check_method(settings)
    if settings.generate_sample and not settings.image_dir:
        sample = run_folders(settings)[0] / "sample"
        if not distributed.on_writer((sample / "reid_raw.json").exists):
            distributed.on_writer(partial(write_sample, sample))
        settings = settings.replace(image_dir=str(sample))
    data = read_training_data(settings, resumed)
    pairs = PairDataset(settings.image_dir, None, "train", settings.max_length, annotations=data.annotations)
    pairs.skips_unreadable = settings.skip_unreadable > 0
    pairs.shuffle_captions(settings.caption_noise, derive(settings.seed, "noise"))
    per_identity = 0 if settings.sampler == "random" else settings.pairs_per_identity
    balanced = settings.sampler == "balanced"
    count = settings.hard_negatives if settings.sampler == "identity" and len(pairs) <= MOST_COMPARED_PAIRS else 0
    negatives = HardNegatives(pairs.captions.take(pairs.caption_of_pair), pairs.labels, count) if count else None
    sampler = EpochSampler(
        pairs.labels, settings.batch_size, settings.seed, per_identity, balanced, settings.epoch_steps, negatives
    )
    return PreparedRun(settings, data, pairs, sampler, resumed, started_from)


def build_trainer(run: PreparedRun, devices: list[torch.device]) -> Trainer:
    """Builds the model and its trainer, ready to train from the start or from the checkpoint."""
    record, seen = describe_data(run.settings, run.data, run.resumed, run.started_from, devices[0])
    torch.manual_seed(run.settings.seed)
    sized = run.settings.replace(num_classes=run.settings.num_classes or run.pairs.num_identities)
    if run.resumed:
        model = run.resumed.build_model(given_values(sized), scoring=False)
    else:
        model = new_model(sized, run.pairs.captions)
    log_size(model)
    model.prepare_dataset(run.pairs)
    network = place(model, devices)
    validation = None
    if run.data.scored_split:
        split = eval_split(run.data.validation, run.data.scored_split)
        validation = split, SplitContent(split, run.data.images.scored, seen)
    trainer = Trainer(run, network, validation, record)

    log_cut_captions(model, run.pairs)
    if warning := unknown_words_warning(model.inputs.tokenizer, run.data.validation.records):
        log.warning("%s", warning)
    for note in departures(run.settings, len(devices) * distributed.world_size()):
        log.info("%s", note)
    log.info("Versions: %s", listed(record["environment"]))
    log.info(
        "Training on %s in %s with %d process(es), %d steps an epoch",
        ", ".join(map(str, devices)),
        compute_dtype(trainer.stepper.precision, devices[0]),
        distributed.world_size(),
        trainer.steps_per_epoch,
    )
    return trainer


def check_model(run: PreparedRun) -> None:
    """Raises the `UserError` that building the run's model would, without loading any weights."""
    settings = run.settings
    has_source = settings.init_from and Path(settings.init_from).exists()
    # Given a record of its parts, even an empty one, a model fetches only its configuration and its tokenizer.
    parts = (open_checkpoint(settings.init_from).parts if has_source else None) or PartsRecord()
    count_chunks(Model(settings.replace(num_classes=1), parts=parts, captions=run.pairs.captions), settings, 0)


def _claim_folders(settings: Settings, stack: ExitStack) -> None:
    """Makes the run's folders, and keeps other runs out of them."""
    make_run_folders(settings)
    with distributed.shared_errors():
        if distributed.is_writer():
            for folder in sorted({folder.resolve() for folder in run_folders(settings)}):
                stack.enter_context(exclusive(folder))
            if not settings.resume:
                refuse_to_replace(settings)


def _settings_to_go_on_with(settings: Settings, resumed: Checkpoint) -> Settings:
    if resumed.training:
        settings = resumed_settings(settings, resumed.settings)
    elif resumed.from_nafs:
        settings = settings.replace(**resumed.settings)
    # With --resume, model_path named the checkpoint. In settings.toml it must again mean the pretrained weights.
    return settings.replace(model_path=resumed.settings.get("model_path", ""))


def _check_method(settings: Settings) -> None:
    """Refuses a method or losses that cannot train with these settings, before anything is downloaded."""
    method_class(settings.method).check(settings)
    for part in settings.plugin_parts():
        if part not in ENTRIES:
            raise missing_plugin(part)


def new_model(settings: Settings, captions: Sequence[str] | None) -> Model:
    """Builds the model of a new run: from pretrained parts, or from the checkpoint in `--init_from`."""
    if not settings.init_from:
        return Model(settings, captions=captions)
    source = open_checkpoint(settings.init_from)
    if source.parts:
        source.parts.pop("word_ids", None)  # the new run's captions have words of their own
        source.parts.pop("verdict_limits", None)  # they hold only for the weights that they were fitted to
        # TBPS-CLIP's weights are used to its preprocessing, so a method that has none of its own goes on with that.
        earlier = source.parts.pop("preprocessing_of", source.settings["method"])
        if earlier == "tbps_clip" and method_class(settings.method).inputs_class is Inputs:
            source.parts["preprocessing_of"] = earlier
    model = Model(settings.replace(pretrained=False, model_path=""), parts=source.parts, captions=captions)
    source.initialise(model)
    return model


def _report(trainer: Trainer, image_root: Path | None) -> None:
    """Names the best model in the log, and writes report.html."""
    if not (best := trainer.best):
        return
    settings = trainer.settings
    checkpoints, logs = run_folders(settings)
    place_in_run = position(best["epoch"], best["step"], all(line["step"] != best["step"] for line in trainer.history))
    log.info("Best model: %s (%s, %s)", checkpoints / BEST, place_in_run, SELECTIONS[settings.select_on])
    if not best["step"]:
        log.warning("No epoch beat the model that the run started with, so that is still the best. Try a lower --lr")
    elif trainer.model.refit_images and (state := open_checkpoint(checkpoints / BEST).training) and not state.refitted:
        log.warning("Only the last epoch fits the heads, so the best model lacks that fit. Try a lower --num_epoches")
    about = {"Run": str(checkpoints), "Recipe": settings.recipe or "none", "Trained on": trainer.record["name"]}
    write_report(
        logs / REPORT,
        settings.stored(),
        trainer.history,
        best["evaluation"],
        image_root,
        about=about | {"Model": f"{place_in_run}, {SELECTIONS[settings.select_on]}"},
        step=best["step"],
        steps=read_steps(logs),
        group_names=trainer.group_names,
    )
    log.info("Report: %s", logs / REPORT)

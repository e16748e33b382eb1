"""Scores saved or untuned models on a split, with the builders."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

from tbps import config
from tbps.checkpoint import Checkpoint, open_checkpoint
from tbps.datasets.annotations import Annotations, load_annotations, raise_first
from tbps.datasets.images import image_faults
from tbps.datasets.splits import apply_splits
from tbps.errors import UserError
from tbps.evaluation.evaluator import evaluate
from tbps.evaluation.results import describe
from tbps.recipe import NAFS_TRAINING_FLAGS, scoring_settings
from tbps.reports.report import write_report
from tbps.run_folder import BEST, METRICS, REPORT, numbered_checkpoints, read_metrics
from tbps.utils import distributed
from tbps.utils.devices import choose_devices
from tbps.utils.directory import write_json
from tbps.utils.logs import start_logging

log = logging.getLogger(__name__)


def test(options: Namespace, flags: dict[str, Any]) -> None:
    ignored = [f"--{name}" for name in flags if name in NAFS_TRAINING_FLAGS]
    flags = {name: value for name, value in flags.items() if name not in NAFS_TRAINING_FLAGS}
    annotations = load_annotations(flags["image_dir"], flags.get("anno_dir", ""))
    start_logging()
    if ignored:
        log.info("These flags are for training, and change no score: %s", ", ".join(ignored))
    paths = _models(flags.get("model_path") or flags.get("checkpoint_dir"), options)
    results = [_score(open_checkpoint(path) if path else None, annotations, options, flags) for path in paths]
    if options.json and distributed.is_writer():
        write_json(results[0] if len(results) == 1 else results, options.json)


def _models(model_path: str | None, options: Namespace) -> list[Path | None]:
    if not model_path or options.epoch_start is None or not Path(model_path).is_dir():
        return [Path(model_path) if model_path else None]
    numbered = [path for epoch, path in numbered_checkpoints(Path(model_path)).items() if epoch >= options.epoch_start]
    if not numbered:
        raise UserError(
            f"{model_path} has no <epoch>.pth.tar from --epoch_start {options.epoch_start} on. "
            "Train with --save_every, or drop the flag to score the best checkpoint."
        )
    if len(numbered) > 1 and (options.save_scores or options.report is not None):
        raise UserError("--save_scores and --report are for one checkpoint. Drop --epoch_start, and name the file.")
    return list(numbered)


def _with_splits(annotations: Annotations, checkpoint: Checkpoint | None, split: str) -> Annotations:
    """Applies the splits that the model's run made, if this is the data set that it made them for."""
    if annotations.has(split):
        return annotations
    if checkpoint and checkpoint.made_splits and not annotations.landmarks().isdisjoint(checkpoint.data["landmarks"]):
        log.info("The model was trained on this data set, so the splits that its run made are used")
        return apply_splits(annotations, checkpoint.made_splits)
    if annotations.has(""):
        log.info("The file has no splits and is new to the model, so all of it is scored")
    return apply_splits(annotations, {}, split)


def _score(
    checkpoint: Checkpoint | None, annotations: Annotations, options: Namespace, flags: dict[str, Any]
) -> dict[str, Any]:
    settings = scoring_settings(flags, checkpoint.settings if checkpoint else None)
    if settings.log_dir:
        config.log_config(settings, "test")
    annotations = _with_splits(annotations, checkpoint, options.split)
    raise_first(image_faults(annotations.image_root, [record.path for record in annotations.split(options.split)]))
    log.info("%s", annotations.describe())
    loader = config.data_config(
        *(settings.image_dir, settings.anno_dir, settings.batch_size, options.split, settings.max_length, None),
        num_workers=settings.num_workers,
        annotations=annotations,
        device=(devices := choose_devices(settings.device, settings.gpus))[0],
    )
    network, _ = config.network_config(
        settings, "test", resume=bool(checkpoint), checkpoint=checkpoint, devices=devices
    )
    evaluation = evaluate(network.module, loader, settings)
    result = evaluation.result
    result |= {"tested_on": annotations.name, "trained_on": None, "selected_on": "untuned", "model": settings.backbone}
    if checkpoint:
        result |= {"trained_on": checkpoint.data.get("name"), "model": str(checkpoint.path), "epoch": checkpoint.epoch}
        result["selected_on"] = _selection(checkpoint)
        result["training_loss"] = next((line["loss"] for line in checkpoint.content.get("history", [])[::-1]), None)
        log.info("Checkpoint %s, epoch %d", checkpoint.path, checkpoint.epoch)
    log.info("%s", describe(result))
    if options.save_scores and distributed.is_writer():
        evaluation.save_scores(Path(options.save_scores))
    if options.report is not None and distributed.is_writer():
        folder = checkpoint.path.parent if checkpoint else Path()
        folder = folder.parent if folder.name == BEST.parent.name else folder
        folder = Path(settings.log_dir or folder)
        history = checkpoint.content.get("history", []) if checkpoint else []
        if history and (folder / METRICS).is_file():  # goes on past the checkpoint's epoch
            history = read_metrics(folder)
        path = Path(options.report or folder / REPORT)
        shown = checkpoint.settings if checkpoint else {"backbone": settings.backbone}
        write_report(path, shown, history, evaluation.summary(), annotations.image_root, result.get("epoch"))
        log.info("Report: %s", path)
    return result


def _selection(checkpoint: Checkpoint) -> str:
    if checkpoint.from_nafs:
        return "nafs"
    select_on, best = checkpoint.settings["select_on"], checkpoint.path.parent / BEST
    outdone = best.is_file() and open_checkpoint(best).epoch != checkpoint.epoch
    return select_on if (checkpoint.was_best and not outdone) or select_on == "test" else "none"

"""Scores saved or untuned models on a split, and writes what was asked for."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from tbps.checkpoint import Checkpoint, open_checkpoint
from tbps.datasets.annotations import Annotations, load_annotations, raise_first
from tbps.datasets.images import image_faults
from tbps.datasets.pedes import CuhkPedes
from tbps.datasets.splits import apply_splits
from tbps.encoder import make_encoder
from tbps.evaluation.evaluator import Evaluator, ScoredSplit
from tbps.evaluation.results import describe
from tbps.reports.report import write_report
from tbps.results import Result
from tbps.run_folder import BEST, METRICS, REPORT, read_metrics
from tbps.settings import Settings, scoring_settings
from tbps.settings.resolved import describe_settings
from tbps.training.placement import gpus_among
from tbps.utils import distributed
from tbps.utils.directory import PathLike, makedir, write_json
from tbps.utils.logs import log_file

log = logging.getLogger(__name__)


class Outputs(NamedTuple):
    """The files to write, besides returning the result."""

    json: PathLike | None
    scores: PathLike | None
    report: PathLike | bool | None


def score_models(
    models: list[Path | None], split: str, flags: dict[str, Any], outputs: Outputs
) -> Result | list[Result]:
    """Scores each checkpoint in turn. None stands for the untuned backbone that `flags` name."""
    annotations = load_annotations(str(flags["image_dir"]), str(flags.get("anno_dir", "")))
    with ExitStack() as stack:
        if flags.get("log_dir"):
            makedir(flags["log_dir"])
            stack.enter_context(log_file(Path(flags["log_dir"], "test.log")))
        results = [
            _score(open_checkpoint(path) if path else None, annotations, split, flags, outputs) for path in models
        ]
    found = results[0] if len(results) == 1 else results
    if outputs.json and distributed.is_writer():
        write_json(found, outputs.json)
    return found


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
    checkpoint: Checkpoint | None, annotations: Annotations, split: str, flags: dict[str, Any], outputs: Outputs
) -> Result:
    settings = scoring_settings(flags, checkpoint.settings if checkpoint else None)
    if settings.log_dir:
        log.info("Settings: %s", describe_settings(settings))
    annotations = _with_splits(annotations, checkpoint, split)
    raise_first(image_faults(annotations.image_root, [record.path for record in annotations.split(split)]))
    log.info("%s", annotations.describe())
    dataset = CuhkPedes(settings.image_dir, settings.anno_dir, split, settings.max_length, annotations=annotations)
    encoder = make_encoder(checkpoint, settings)
    distributed.join(gpus_among([encoder.device]))
    with closing(Evaluator(encoder, dataset, settings.num_workers)) as evaluator:
        evaluation = evaluator.evaluate(settings.rerank_weight if settings.reranking else None)
    result = evaluation.result
    result.update(
        {"tested_on": annotations.name, "trained_on": None, "selected_on": "untuned", "model": settings.backbone}
    )
    if checkpoint:
        history = checkpoint.training.history if checkpoint.training else []
        result.update(
            {"trained_on": checkpoint.data.get("name"), "model": str(checkpoint.path), "epoch": checkpoint.epoch}
        )
        result["selected_on"] = _selection(checkpoint)
        result["training_loss"] = history[-1]["loss"] if history else None
        log.info("Checkpoint %s, epoch %d", checkpoint.path, checkpoint.epoch)
    log.info("%s", describe(result))
    if outputs.scores and distributed.is_writer():
        evaluation.save_scores(Path(outputs.scores))
    if outputs.report and distributed.is_writer():
        _report(evaluation, checkpoint, settings, None if outputs.report is True else Path(outputs.report))
    return result


def _report(evaluation: ScoredSplit, checkpoint: Checkpoint | None, settings: Settings, path: Path | None) -> None:
    folder = checkpoint.path.parent if checkpoint else Path()
    folder = folder.parent if folder.name == BEST.parent.name else folder
    folder = Path(settings.log_dir or folder)
    history = checkpoint.training.history if checkpoint and checkpoint.training else []
    if history and (folder / METRICS).is_file():  # goes on past the checkpoint's epoch
        history = read_metrics(folder)
    path = path or folder / REPORT
    shown = checkpoint.settings if checkpoint else {"backbone": settings.backbone}
    write_report(
        path, shown, history, evaluation.summary(), evaluation.dataset.image_root, evaluation.result.get("epoch")
    )
    log.info("Report: %s", path)


def _selection(checkpoint: Checkpoint) -> str:
    if checkpoint.from_nafs:
        return "nafs"
    select_on, best = checkpoint.settings["select_on"], checkpoint.path.parent / BEST
    outdone = best.is_file() and open_checkpoint(best).epoch != checkpoint.epoch
    return select_on if (checkpoint.was_best and not outdone) or select_on == "test" else "none"

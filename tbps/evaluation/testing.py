"""Scores saved or untuned models, or a ready matrix, on a split, and writes what was asked for."""

import json
import logging
import re
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from tbps.datasets.annotations import Annotations, log_annotations, raise_first
from tbps.datasets.digests import SeenImages, content_digests
from tbps.datasets.images import image_faults
from tbps.datasets.splits import MadeSplits, apply_splits
from tbps.evaluation.evaluator import Evaluator, evaluate_export
from tbps.evaluation.protocol import Protocol, protocol_of
from tbps.evaluation.provenance import SplitContent
from tbps.evaluation.reading import add_reading
from tbps.evaluation.reports.report import write_report
from tbps.evaluation.results import SELECTIONS, describe, position
from tbps.evaluation.scored import ScoredSplit, score_matrix
from tbps.inference.onnx import OnnxModel, open_onnx
from tbps.inference.pytorch import make_encoder
from tbps.models.checkpoint import Checkpoint, open_checkpoint, selection
from tbps.models.placement import gpus_among
from tbps.models.run_folder import BEST, METRICS, REPORT, read_metrics, read_steps
from tbps.settings import scoring_settings, validate
from tbps.settings.resolved import describe_settings
from tbps.training.resume import logs_belong_to
from tbps.utils import distributed
from tbps.utils.aliases import Flags
from tbps.utils.devices import CPU
from tbps.utils.directory import PathLike, makedir, write_text
from tbps.utils.environment import environment
from tbps.utils.logs import log_file
from tbps.utils.results import Result

log = logging.getLogger(__name__)


MATRIX_SETTINGS = ("image_dir", "anno_dir", "columns", "log_dir", "plugin")  # these do not concern the model
RERANKING = ("reranking", "rerank_weight")


class Job(NamedTuple):
    """What to score on, and which files to write."""

    annotations: Annotations
    split: str
    flags: Flags
    json: PathLike | None
    save_scores: PathLike | None
    report: PathLike | bool | None


def score_all(models: list[Path | None], matrix: Path | None, job: Job) -> Result | list[Result]:
    """Scores the `matrix`, or else each of the models in turn."""
    results = []
    with ExitStack() as stack:
        if job.flags.get("log_dir"):
            makedir(job.flags["log_dir"])
            stack.enter_context(log_file(Path(job.flags["log_dir"], "test.log")))
        for path in models:
            scored, checkpoint = (score_file(matrix, job), None) if matrix else score_model(path, job)
            log.info("%s", describe(scored.result))
            results.append(scored.result)
            if not distributed.is_writer():
                continue
            if job.json:  # first, so that no later failure loses it
                write_text(job.json, result_json(results if len(models) > 1 else results[0]))
            if job.save_scores:
                scored.save_scores(Path(job.save_scores))
            if job.report:
                report_on(scored, checkpoint, job)
    return results if len(models) > 1 else results[0]


def result_json(found: Result | list[Result]) -> str:
    """Indented JSON, with each list of numbers on one line."""
    text = json.dumps(found, indent=2)
    return re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text) + "\n"


def score_model(path: Path | None, job: Job) -> tuple[ScoredSplit, Checkpoint | None]:
    """Scores a checkpoint, or with None the untuned backbone that the flags name."""
    model_flags = {
        name: value for name, value in job.flags.items() if name not in (*MATRIX_SETTINGS, *RERANKING, "checkpoint_dir")
    }
    if exported := open_onnx(path, model_flags):
        return _score_export(exported, job), None
    checkpoint = open_checkpoint(path) if path else None
    settings = scoring_settings(job.flags, checkpoint.settings if checkpoint else None)
    if settings.log_dir:
        log.info("Settings: %s", describe_settings(settings))
    annotations = _with_splits(job.annotations, checkpoint, job.split)
    protocol, content = _split(annotations, job.split, _seen(checkpoint, annotations))
    encoder = make_encoder(checkpoint, settings)
    distributed.join(gpus_among([encoder.device]))
    with closing(Evaluator(encoder, protocol, settings.num_workers, content)) as evaluator:
        scored = evaluator.evaluate(settings.rerank_weight if settings.reranking else None)
    add_reading(scored, encoder)
    result = scored.result
    result["tested_on"] = annotations.title(job.split)
    result.update({"trained_on": None, "selected_on": "untuned", "model": settings.backbone})
    if checkpoint:
        add_origin(result, checkpoint)
    return scored, checkpoint


def _score_export(model: OnnxModel, job: Job) -> ScoredSplit:
    facts = Checkpoint.of_export(model.folder, model.description)
    annotations = _with_splits(job.annotations, facts, job.split)
    reranking = validate(
        {name: (facts.settings | job.flags)[name] for name in RERANKING if name in facts.settings | job.flags}
    )
    weight = reranking.rerank_weight if reranking.reranking else None
    scored = evaluate_export(model, *_split(annotations, job.split, facts.seen_images), weight)
    add_reading(scored, model)
    scored.result["tested_on"] = annotations.title(job.split)
    add_origin(scored.result, facts)
    return scored


def score_file(path: Path, job: Job) -> ScoredSplit:
    """Scores anyone's matrix."""
    annotations = _with_splits(job.annotations, None, job.split)
    scored = score_matrix(path, *_split(annotations, job.split, SeenImages.none(complete=False)))
    scored.result["tested_on"] = annotations.title(job.split)
    scored.result.update({"trained_on": None, "selected_on": "unknown", "model": str(path)})
    scored.result["environment"] = environment(CPU)
    return scored


def _split(annotations: Annotations, split: str, seen: SeenImages) -> tuple[Protocol, SplitContent]:
    protocol = protocol_of(annotations, split)
    raise_first(image_faults(protocol.image_root, [*protocol.paths, *protocol.distractors]))
    log_annotations(annotations)
    return protocol, SplitContent(protocol, content_digests(protocol.image_root, protocol.paths), seen)


def _with_splits(annotations: Annotations, checkpoint: Checkpoint | None, split: str) -> Annotations:
    """Applies the splits that the model's run made, if this is the data set that it made them for."""
    if annotations.has(split):
        return annotations
    made = _made_splits(annotations, checkpoint) if checkpoint else {}
    if made and (divided := apply_splits(annotations, made)).has(split):
        log.info("The model was trained on this data set, so the splits that its run made are used")
        return divided
    if annotations.has(""):
        log.info("The file has no splits, so all of it is scored")
    return apply_splits(annotations, {}, split)


def _made_splits(annotations: Annotations, checkpoint: Checkpoint) -> MadeSplits:
    if not (images := checkpoint.images) or not checkpoint.data.get("made"):
        known = checkpoint.made_splits and not annotations.landmarks().isdisjoint(checkpoint.data["landmarks"])
        return checkpoint.made_splits if known else {}
    paths = annotations.table.where(annotations.table.is_in("", "train")).paths
    splits = images.splits_of(annotations.image_root, paths)
    made = {path: split for path, split in zip(paths, splits, strict=True) if split}
    # A few shared images do not make it the same data set.
    return made if 2 * len(made) > min(len(paths), len(images.content)) else {}


def _seen(checkpoint: Checkpoint | None, annotations: Annotations) -> SeenImages:
    if not checkpoint:
        return SeenImages.none()
    if not checkpoint.made_splits:
        return checkpoint.seen_images
    # Format 1 has no digests, but where its run made all the splits, it names the training images.
    made = _made_splits(annotations, checkpoint)
    trained = [record.path for record in annotations.records if made.get(record.path) == "train"]
    return SeenImages(
        content_digests(annotations.image_root, trained), bool(trained) and not checkpoint.settings["init_from"]
    )


def add_origin(result: Result, checkpoint: Checkpoint) -> None:
    """Notes in the result which model it is of, and how that was chosen."""
    result.update({"trained_on": checkpoint.data.get("name"), "model": str(checkpoint.path), "epoch": checkpoint.epoch})
    result["selected_on"], result["training_loss"] = selection(checkpoint), None
    result["written_by"] = checkpoint.written_by
    if state := checkpoint.training:
        result["step"], result["within_epoch"] = state.step, bool(state.current.batches_done)
        result["training_loss"] = state.history[-1]["loss"] if state.history else None
        if result["within_epoch"]:
            result["epoch"] += 1
    if "run_id" in checkpoint.data:
        result["run_id"] = checkpoint.data["run_id"]
    log.info("Checkpoint %s: %s", checkpoint.path, _place_in_run(result))


def _place_in_run(result: Result) -> str:
    if result["epoch"] < 0 and "step" not in result:
        return "epoch unknown"
    return position(result["epoch"], result.get("step"), result.get("within_epoch", False))


def report_on(scored: ScoredSplit, checkpoint: Checkpoint | None, job: Job) -> None:
    """Writes the report. Its curves are those of the checkpoint's own run, whatever else lies in the folder."""
    result, state = scored.result, checkpoint.training if checkpoint else None
    folder = checkpoint.path.parent if checkpoint else Path()
    folder = Path(job.flags.get("log_dir") or (folder.parent if folder.name == BEST.parent.name else folder))
    history, steps = state.history if state else [], []
    own_logs = checkpoint and (folder / METRICS).is_file() and logs_belong_to(checkpoint, folder)
    if own_logs:  # they go on past the checkpoint
        history, steps = read_metrics(folder), read_steps(folder)
    path = folder / REPORT
    if job.report and job.report is not True:
        path = Path(job.report)
    elif path.exists() and (folder / METRICS).exists() and not (own_logs and _is_own_data(checkpoint, job.annotations)):
        path = path.with_stem(re.sub(r"[^\w-]+", "_", f"report_{job.annotations.name}_{job.split}"))
    about = {"Model": result["model"]}
    if checkpoint:
        about = {"Run": str(folder), "Checkpoint": result["model"], "Trained on": result["trained_on"] or "unknown"}
        about["Model"] = f"{_place_in_run(result)}, {SELECTIONS[result['selected_on']]}"
    write_report(
        path,
        checkpoint.settings if checkpoint else {},
        history,
        scored.summary(),
        scored.protocol.image_root,
        result.get("epoch"),
        about=about,
        step=result.get("step"),
        steps=steps,
        group_names=state.group_names if state else [],
    )
    log.info("Report: %s", path)


def _is_own_data(checkpoint: Checkpoint | None, annotations: Annotations) -> bool:
    if not checkpoint:
        return False
    if checkpoint.data.get("made") or checkpoint.made_splits:
        return bool(_made_splits(annotations, checkpoint))
    trained_on = checkpoint.data.get("fingerprints", {}).get("train")
    return annotations.has("train") and annotations.sorted().fingerprint("train") == trained_on

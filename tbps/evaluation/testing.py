"""Scores saved or untuned models, or a ready matrix, and writes what was asked for."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from tbps.datasets.annotations import Annotations, log_annotations
from tbps.datasets.frames import Frames
from tbps.datasets.scan import checked_digests, content_digests
from tbps.datasets.seen import SeenImages
from tbps.datasets.splits import MadeSplits, apply_splits
from tbps.evaluation.api import DATA_SETTINGS
from tbps.evaluation.evaluator import ScoredSplit, cost, evaluate, evaluate_matrix
from tbps.evaluation.figures import find_queries, write_figure
from tbps.evaluation.frames import evaluate_frames
from tbps.evaluation.reading import add_reading
from tbps.evaluation.report import write_report
from tbps.evaluation.results import SELECTIONS, describe, position
from tbps.evaluation.runs import run_folder_of
from tbps.evaluation.split import SplitContent, eval_split
from tbps.footage.detection import Detector
from tbps.footage.detectors import load_detection
from tbps.inference.api import open_model
from tbps.inference.encoder import BaseEncoder
from tbps.inference.pytorch import TorchEncoder
from tbps.models.checkpoint import Checkpoint, logs_belong_to, open_checkpoint, selection
from tbps.models.export_format import ExportInfo, find_export
from tbps.models.run_folder import LAST, METRICS, REPORT, read_metrics, read_steps
from tbps.settings import Flags, Settings, describe_settings, overlay, scoring_settings, validate
from tbps.utils import PathLike, Result, UserError, digest, distributed, log, log_file, write_json

UNSAFE_IN_NAMES = re.compile(r"[^\w-]+")
NOT_FOR_THE_MODEL = (*DATA_SETTINGS, "checkpoint_dir", "reranking", "rerank_weight")


class ScoringJob(NamedTuple):
    """The options of `tbps test`, once they have been checked."""

    split: str
    flags: Flags
    matrix: PathLike | None
    detector: Detector | PathLike | None
    detection_threshold: float | None
    files: dict[str, Any]  # what to write, by the flags' names; `report` may be True
    queries: Sequence[str | int]
    words: Sequence[str]
    beside: PathLike | None


def score_all(models: list[Path | None], data: Annotations | Frames, job: ScoringJob) -> Result | list[Result]:
    """Scores each of the models in turn. None stands for the job's matrix, or for the backbone that its flags name."""
    results = []
    with log_file(Path(log_dir, "test.log")) if (log_dir := job.flags.get("log_dir")) else nullcontext():
        for path in models:
            checkpoint = _read_checkpoint(path) if path else None
            if isinstance(data, Frames):
                result = _score_frames(checkpoint, data, job)
            else:
                scored = _score_crops(checkpoint, data, job)
                result = scored.result
            _add_origin(result, checkpoint, job)
            log.info("%s", describe(result))
            results.append(result)
            if not distributed.is_writer():
                continue
            if file := job.files["json"]:  # first, so that no later failure loses it
                write_json(results if len(models) > 1 else result, file)
            if checkpoint and checkpoint.training:
                _keep(result, checkpoint, job)
            if file := job.files["save_scores"]:
                scored.save_scores(Path(file))
            if file := job.files["save_features"]:
                scored.save_features(Path(file))
            if job.files["report"] and isinstance(data, Annotations):
                _report_on(scored, None if _is_onnx(checkpoint) else checkpoint, data, job)
        if job.files["figure"] and isinstance(data, Annotations):
            _draw(scored, models[0], data, job)
    return results if len(models) > 1 else results[0]


def _read_checkpoint(path: Path) -> Checkpoint:
    """Opens a model's checkpoint. An ONNX export's has no weights, but still says what it was trained on."""
    folder = find_export(path)
    if folder and (info := ExportInfo.read(folder)).format == "onnx":
        return Checkpoint.of_export(folder, info)
    return open_checkpoint(folder or path)


def _is_onnx(checkpoint: Checkpoint | None) -> bool:
    return bool(checkpoint and checkpoint.exported and checkpoint.exported.format == "onnx")


def _open_encoder(checkpoint: Checkpoint | None, job: ScoringJob) -> BaseEncoder:
    flags = {name: value for name, value in job.flags.items() if name not in NOT_FOR_THE_MODEL}
    return open_model(checkpoint.path if checkpoint else None, flags, checkpoint=checkpoint)


def _score_frames(checkpoint: Checkpoint | None, frames: Frames, job: ScoringJob) -> Result:
    digests = checked_digests(frames.image_root, frames.paths)
    log.info("%s", "\n  ".join([f"Data set {frames.name}, of whole frames under {frames.image_root}", *frames.notes]))
    encoder = _open_encoder(checkpoint, job)
    detector = load_detection(job.detector, job.detection_threshold, None, job.flags).detector
    seen = checkpoint.seen_images if checkpoint else SeenImages.none()
    result = evaluate_frames(frames, digests, encoder, detector, seen)
    return result | {"split": job.split, "tested_on": f"{frames.name} (whole frames)"}


def _score_crops(checkpoint: Checkpoint | None, annotations: Annotations, job: ScoringJob) -> ScoredSplit:
    annotations = _with_splits(annotations, checkpoint, job.split)
    settings = None if job.matrix else _settings(checkpoint, job.flags)
    split = eval_split(annotations, job.split)
    find_queries(split.captions, job.queries, job.words)  # neither a wrong query nor a wrong flag waits for the images
    digests = checked_digests(split.image_root, [*split.paths, *split.distractors])
    log_annotations(annotations)
    seen = SeenImages.none(complete=False) if job.matrix else _seen_images(checkpoint, annotations)
    content = SplitContent(split, digests[: len(split.paths)], seen)
    if settings is None:
        scored = evaluate_matrix(Path(job.matrix or ""), split, content)
    else:
        encoder = _open_encoder(checkpoint, job)
        if isinstance(encoder, TorchEncoder):
            distributed.join(encoder.device)
        scored = evaluate(encoder, split, content, settings.rerank_weight if settings.reranking else None)
        add_reading(scored, encoder)
        if isinstance(encoder, TorchEncoder):
            scored.result["cost"] = cost(encoder)
    scored.result["tested_on"] = annotations.title(job.split)
    return scored


def _settings(checkpoint: Checkpoint | None, flags: Flags) -> Settings:
    stored = checkpoint.settings if checkpoint else None
    if stored and _is_onnx(checkpoint):  # its other settings are built into its graphs
        return validate(overlay({name: stored[name] for name in stored.keys() & {"rerank_weight"}}, flags))
    settings = scoring_settings(flags, stored)
    if settings.log_dir:
        log.info("Settings: %s", describe_settings(settings))
    return settings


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
    """Gives the split that the model's run put each image into, or nothing if it had another data set."""
    if not (images := checkpoint.images) or not checkpoint.data.get("made"):
        known = checkpoint.made_splits and not annotations.landmarks().isdisjoint(checkpoint.data["landmarks"])
        return checkpoint.made_splits if known else {}
    paths = annotations.records.where(annotations.records.is_in("", "train")).paths
    splits = images.splits_of(annotations.image_root, paths, checkpoint.data.get("skipped", []))
    made = {path: split for path, split in zip(paths, splits, strict=True) if split}
    # A few shared images do not make it the same data set.
    return made if 2 * len(made) > min(len(paths), len(images.content)) else {}


def _seen_images(checkpoint: Checkpoint | None, annotations: Annotations) -> SeenImages:
    """Gives what the model was trained on."""
    if not checkpoint:
        return SeenImages.none()
    if not checkpoint.made_splits:
        return checkpoint.seen_images
    # Format 1 has no digests, but where its run made all the splits, it names the training images.
    made = _made_splits(annotations, checkpoint)
    trained = [record.path for record in annotations.records if made.get(record.path) == "train"]
    is_complete = bool(trained) and not checkpoint.settings["init_from"]
    return SeenImages(content_digests(annotations.image_root, trained), is_complete)


def _add_origin(result: Result, checkpoint: Checkpoint | None, job: ScoringJob) -> None:
    """Notes in the result which model it is of, and how that was chosen."""
    if not checkpoint:
        model = str(Path(job.matrix) if job.matrix else job.flags["backbone"])
        result |= {"trained_on": None, "selected_on": "unknown" if job.matrix else "untuned", "model": model}
        return
    result |= {
        "trained_on": checkpoint.data.get("name"),
        "selected_on": selection(checkpoint),
        "model": str(checkpoint.path),
        "epoch": checkpoint.epoch,
        "training_loss": None,
        "written_by": checkpoint.written_by,
    }
    if state := checkpoint.training:
        result["step"] = state.step
        result["within_epoch"] = bool(state.current.batches_done)
        result["epoch"] += result["within_epoch"]  # a checkpoint counts only the finished ones
        result["training_loss"] = state.history[-1]["loss"] if state.history else None
    if "run_id" in checkpoint.data:
        result["run_id"] = checkpoint.data["run_id"]
    place = position(result["epoch"], result.get("step"), result.get("within_epoch"))
    log.info("Checkpoint %s: %s", checkpoint.path, place)


def _own_logs(checkpoint: Checkpoint, job: ScoringJob) -> Path | None:
    """Finds the log folder of the checkpoint's run."""
    folders = map(Path, filter(None, [job.flags.get("log_dir"), run_folder_of(checkpoint.path)]))
    return next((one for one in folders if (one / METRICS).is_file() and logs_belong_to(checkpoint, one)), None)


def _keep(result: Result, checkpoint: Checkpoint, job: ScoringJob) -> None:
    """Saves the result in its run's folder, for `compare`. It replaces only an earlier result of the same test."""
    folder = _own_logs(checkpoint, job) or run_folder_of(checkpoint.path)
    is_run = (folder / METRICS).is_file() or (folder / LAST).is_file()
    if is_run and not (job.files["json"] and Path(job.files["json"]).parent.samefile(folder)):
        test = digest(repr((checkpoint.path.name, result["data_digest"], result["scored_with"])).encode()) % 16**8
        path = folder / f"{job.split}_{UNSAFE_IN_NAMES.sub('_', result['tested_on'])[:50]}_{test:08x}.json"
        try:
            write_json(result, path)
            log.info("Result: %s", path)
        except UserError:  # as in someone else's run
            log.warning("%s cannot be written, so the result is not kept there. --json saves it elsewhere", folder)


def _draw(scored: ScoredSplit, model: Path | None, annotations: Annotations, job: ScoringJob) -> None:
    """Writes the figure, once any second model has been scored."""
    path = Path(model or scored.result["model"])
    models = {path.name: scored}
    if job.beside:
        flags = {name: value for name, value in job.flags.items() if name != "backbone"}
        other = _score_crops(_read_checkpoint(Path(job.beside)), annotations, job._replace(flags=flags, matrix=None))
        if other.result["data_digest"] != scored.result["data_digest"]:
            raise UserError(f"--beside {job.beside} held out other people. Use a data set with splits of its own.")
        # The rows are named by the last parts in which the paths differ, as `irra` in runs/irra/seed_0.
        parts = zip(reversed(path.absolute().parts), reversed(Path(job.beside).absolute().parts), strict=False)
        name, other_name = next((pair for pair in parts if pair[0] != pair[1]), (path.name, path.name))
        models = {name: scored, other_name: other}
    queries = find_queries(scored.split.captions, job.queries, job.words)
    distributed.on_writer(lambda: write_figure(Path(job.files["figure"]), models, queries, job.words))


def _report_on(scored: ScoredSplit, checkpoint: Checkpoint | None, data: Annotations, job: ScoringJob) -> None:
    """Writes the report. Its curves are those of the checkpoint's own run, whatever else lies in the folder."""
    result = scored.result
    state = checkpoint.training if checkpoint else None
    folder = Path(job.flags.get("log_dir") or (run_folder_of(checkpoint.path) if checkpoint else ""))
    own_logs = checkpoint and _own_logs(checkpoint, job)  # they go on past the checkpoint
    path = folder / REPORT if job.files["report"] is True else Path(job.files["report"])
    if job.files["report"] is True and (folder / METRICS).is_file():  # that name is for training's report
        path = path.with_stem(f"report_{UNSAFE_IN_NAMES.sub('_', data.name)}_{job.split}")
    about = {"Model": result["model"]}
    if checkpoint:
        about = {"Run": str(folder), "Checkpoint": result["model"], "Trained on": result["trained_on"] or "unknown"}
        place = position(result["epoch"], result.get("step"), result.get("within_epoch"))
        about["Model"] = f"{place}, {SELECTIONS[result['selected_on']]}"
    write_report(
        path,
        checkpoint.settings if checkpoint else {},
        read_metrics(own_logs) if own_logs else (state.history if state else []),
        scored.summary(),
        data.report_root,
        about=about,
        step=result.get("step"),
        steps=read_steps(own_logs) if own_logs else [],
        group_names=state.group_names if state else [],
    )
    log.info("Report: %s", path)

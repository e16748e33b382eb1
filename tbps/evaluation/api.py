"""`tbps.test`. It checks what it can before PyTorch is imported, so that a mistake is reported at once."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from tbps.datasets import check_paths
from tbps.models.run_folder import numbered_checkpoints
from tbps.settings.scopes import NAFS_TRAINING_FLAGS, TEST, check_keywords
from tbps.utils import FIGURE_FORMATS, PathLike, Result, UserError, check_writable, log

if TYPE_CHECKING:
    from tbps.footage.detection import Detector


DATA_SETTINGS = ("image_dir", "anno_dir", "columns", "log_dir")  # these do not concern the model


@overload
def test(path: PathLike | None = None, /, *, epoch_start: None = None, **options: Any) -> Result: ...
@overload
def test(path: PathLike | None = None, /, *, epoch_start: int, **options: Any) -> Result | list[Result]: ...
def test(
    path: PathLike | None = None,
    /,
    *,
    epoch_start: int | None = None,
    split: str = "test",
    scores: PathLike | None = None,
    json: PathLike | None = None,
    save_scores: PathLike | None = None,
    save_features: PathLike | None = None,
    report: PathLike | bool | None = None,
    figure: PathLike | None = None,
    query: Sequence[str | int] = (),
    word: Sequence[str] = (),
    beside: PathLike | None = None,
    detect: bool = False,
    detector: "Detector | PathLike | None" = None,
    detection_threshold: float | None = None,
    **keywords: Any,
) -> Result | list[Result]:
    """Scores a checkpoint, a run's folder or an untuned `backbone=` on one split, as `tbps test` does.

    Any of that command's flags is a keyword. The result is what `--json` writes: a list if `epoch_start` selects
    several checkpoints. `report=True` writes the report into the run's folder. With `scores`, a .npy file of captions
    by images is scored in place of a model. With `detect`, the images are whole frames, annotated with boxes.
    """
    model_path = keywords.pop("model_path", path)
    settings = {name: value for name, value in keywords.items() if value is not None}
    given = check_keywords("test", settings, TEST)
    check_paths(given.image_dir, given.anno_dir)
    if split not in ("val", "test"):
        raise UserError(f"--split is {split!r}. Give val or test.")
    if ignored := [f"--{name}" for name in settings if name in NAFS_TRAINING_FLAGS]:
        log.info("These flags are for training, and change no score: %s", ", ".join(ignored))
    flags = {name: value for name, value in settings.items() if name not in NAFS_TRAINING_FLAGS}
    models = _models(model_path or given.checkpoint_dir, epoch_start)
    files = {"save_scores": save_scores, "save_features": save_features, "report": report, "figure": figure}
    for name, file in (files | {"json": json}).items():
        if file and file is not True:
            check_writable(file, f"--{name}", FIGURE_FORMATS if name == "figure" else ())
    if isinstance(query, str | int) or isinstance(word, str):
        raise UserError("`query` and `word` are lists. Put each in brackets.")
    if bool(figure) != bool(query) or ((word or beside) and not figure):
        raise UserError("A figure needs both --figure FILE.pdf and at least one --query.")
    if len(models) > 1:
        _refuse(files, "--epoch_start")
    if scores:
        _refuse({"model_path": model_path, "word": word} | files | {"report": None, "figure": None}, "--scores")
        _refuse({name: name not in (*DATA_SETTINGS, "plugin") for name in flags}, "--scores")
    if detect:
        asked = {"scores": scores, "epoch_start": len(models) > 1, "reranking": given.reranking}
        _refuse(files | asked | {"log_dir": given.log_dir}, "--detect")
    elif detector or detection_threshold is not None:
        raise UserError("--detector and --detection_threshold are for whole frames. Add --detect.")

    from tbps.datasets.annotations import load_annotations
    from tbps.datasets.frames import read_frames

    data = (
        read_frames(given.image_dir, given.anno_dir, split, given.columns)
        if detect
        else load_annotations(given.image_dir, given.anno_dir, columns=given.columns)
    )

    from tbps.evaluation.testing import ScoringJob, score_all

    job = ScoringJob(split, flags, scores, detector, detection_threshold, files | {"json": json}, query, word, beside)
    return score_all(models, data, job)


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would run it, wherever a test imports it


def _refuse(options: Mapping[str, object], other: str) -> None:
    """Refuses the first of these options that is given, since it cannot go with the `other` flag."""
    if given := [name for name, value in options.items() if value]:
        raise UserError(f"--{given[0]} does not apply with {other}. Drop one of the two.")


def _models(model_path: PathLike | None, epoch_start: int | None) -> list[Path | None]:
    """Lists the checkpoints to score. None stands for an untuned backbone."""
    if not model_path or epoch_start is None or not Path(model_path).is_dir():
        return [Path(model_path) if model_path else None]
    numbered = [path for epoch, path in numbered_checkpoints(Path(model_path)).items() if epoch >= epoch_start]
    if not numbered:  # NAFS's test.sh always has this flag, and its run.sh does not ask for those files
        log.warning("%s has no <epoch>.pth.tar from %d on, so its best model is scored", model_path, epoch_start)
    return [*numbered] or [Path(model_path)]

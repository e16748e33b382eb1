"""Which checkpoint `--resume` means, and whether the run may go on from it."""

import logging
import shutil
from pathlib import Path
from typing import Any

from tbps.checkpoint import Checkpoint, NotACheckpoint, open_checkpoint
from tbps.errors import UserError
from tbps.run_folder import BEST, LAST, earlier_run, refuse_to_replace, run_folders
from tbps.settings import ABOUT, Settings
from tbps.utils import distributed
from tbps.utils.directory import atomic_file

log = logging.getLogger(__name__)


def checkpoint_to_resume(settings: Settings) -> Checkpoint | None:
    """None where the run starts afresh."""
    folder, named = run_folders(settings)[0], Path(settings.model_path)
    last = open_checkpoint(folder / LAST) if (folder / LAST).is_file() else None
    # A requeued command still names what the run started from, but the run has moved on since.
    if last and settings.model_path in ("", last.settings.get("model_path")):
        return last
    if settings.model_path and (named.exists() or named.suffix == ".tar"):
        try:
            checkpoint = open_checkpoint(named / LAST if (named / LAST).is_file() else named)
        except NotACheckpoint:  # pretrained weights
            return last
        if not checkpoint.path.resolve().is_relative_to(folder.resolve()):
            refuse_to_replace(settings)
        return checkpoint
    others = [path for path in earlier_run(settings) if path.suffix == ".tar"]
    if last or not others:
        return last
    if (checkpoint := open_checkpoint(others[0])).epoch > 0:
        raise UserError(f"{folder} has no {LAST}. Resume from {others[0]} with --model_path, or move it away.")
    return checkpoint  # the run was killed between its first epoch's saves


def check_resumable(checkpoint: Checkpoint, settings: Settings, data: dict[str, Any]) -> None:
    if checkpoint.from_nafs:
        return
    before, now = checkpoint.settings_with({}).stored(), settings.stored()
    longer = now["num_epoches"] > before["num_epoches"]

    def may_differ(name: str) -> bool:
        if name in ("backbone", "language_model") and before[name] not in ("", "bilstm"):  # a folder may have moved
            old, new = Path(before[name]), Path(now[name])
            return old.name == new.name or (bool(now[name]) and new.is_dir() and not old.exists())
        if name == "num_epoches":
            return longer
        return ABOUT[name].free or (longer and ABOUT[name].stretches and not settings.given(name))

    differences = [
        f"  --{name}: was {before[name]}, is now {value}"
        for name, value in now.items()
        if value != before[name] and not may_differ(name)
    ]
    saved_splits = checkpoint.data["fingerprints"]
    differences += [
        f"  the data's {split} split: was {saved_splits.get(split)}, is now {fingerprint}"
        for split, fingerprint in data["fingerprints"].items()
        if fingerprint != saved_splits.get(split)
    ]
    if differences:
        fix = "Give the same ones (its settings.toml works as --recipe), or start a new run from it with --init_from."
        raise UserError("\n".join([f"Cannot resume {checkpoint.path} with other settings or data:", *differences, fix]))
    if longer:
        log.info(
            "The run grows from %d to %d epochs, and follows the new length's schedule from here",
            *(before["num_epoches"], now["num_epoches"]),
        )


def bring_best(checkpoint: Checkpoint, folder: Path) -> None:
    """A run that goes on in another folder takes its best model along, or else forgets its best score."""
    best = checkpoint.content.get("best")
    if not best or distributed.gather_objects((folder / BEST).is_file())[0]:
        return
    is_best = checkpoint.epoch == best["epoch"] and not checkpoint.content["current"]["batches_done"]
    source = checkpoint.path if is_best else checkpoint.path.parent / BEST
    if source.is_file() and open_checkpoint(source).epoch == best["epoch"]:
        if distributed.is_writer():
            with source.open("rb") as original, atomic_file(folder / BEST) as copy:
                shutil.copyfileobj(original, copy)
    else:
        log.warning("The best model so far, of epoch %d, is gone: selection starts again", best["epoch"])
        checkpoint.content["best"] = None

"""Which checkpoint `--resume` means, and whether the run may go on from it."""

import logging
import shutil
from pathlib import Path

from tbps.checkpoint import Checkpoint, DataRecord, NotACheckpoint, open_checkpoint
from tbps.errors import UserError
from tbps.run_folder import BEST, LAST, earlier_run, refuse_to_replace, run_folders
from tbps.settings import ABOUT, Settings
from tbps.settings.resolved import at_length
from tbps.utils.directory import atomic_file

log = logging.getLogger(__name__)


def checkpoint_to_resume(settings: Settings) -> Checkpoint | None:
    """None where the run starts afresh."""
    folder, named = run_folders(settings)[0], Path(settings.model_path)
    last = open_checkpoint(folder / LAST, mapped=False) if (folder / LAST).is_file() else None
    # A requeued command still names what the run started from, but the run has moved on since.
    if last and settings.model_path in ("", last.data.get("started_from")):
        return last
    if settings.model_path and (named.exists() or named.suffix == ".tar" or settings.backbone):
        try:
            checkpoint = open_checkpoint(named / LAST if (named / LAST).is_file() else named, mapped=False)
        except NotACheckpoint:  # a CNN's pretrained weights
            if settings.backbone:
                raise
        else:
            if not checkpoint.path.resolve().is_relative_to(folder.resolve()):
                refuse_to_replace(settings)
            return checkpoint
    if last or not (others := earlier_run(settings)):
        return last
    if others[0].suffix == ".tar" and (checkpoint := open_checkpoint(others[0], mapped=False)).epoch == 0:
        return checkpoint  # the run was killed between its first epoch's saves
    raise UserError(
        f"{folder} has no {LAST} to resume, and starting afresh would replace {others[0]}. "
        "Name a checkpoint with --model_path, or choose other folders."
    )


def check_resumable(checkpoint: Checkpoint, settings: Settings, data: DataRecord) -> None:
    """Refuses settings or data that differ from the run's, and lists the differences."""
    if not checkpoint.training:
        return
    before = checkpoint.settings_with({}).stored()
    longer = settings.num_epoches > before["num_epoches"]
    now = (at_length(settings, before["num_epoches"]) if longer else settings).stored()

    def may_differ(name: str) -> bool:
        if name in ("backbone", "language_model") and before[name] not in ("", "bilstm"):  # a folder may have moved
            old, new = Path(before[name]), Path(now[name])
            return old.name == new.name or (bool(now[name]) and new.is_dir() and not old.exists())
        return name in ABOUT and ABOUT[name].free and name != "num_epoches"

    differences = [
        f"  --{name}: was {before.get(name)}, is now {value}"
        for name, value in now.items()
        if value != before.get(name) and not may_differ(name)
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
            before["num_epoches"],
            settings.num_epoches,
        )


def bring_best(checkpoint: Checkpoint, folder: Path) -> None:
    """Makes the best model in `folder` the one that `checkpoint` remembers.

    They can differ when a run goes on in another folder, or from an earlier checkpoint. A different best model is
    renamed, not deleted. If the remembered one cannot be found, selection starts again.
    """
    state = checkpoint.training
    if not state or not (best := state.best) or checkpoint.path.resolve() == (folder / LAST).resolve():
        return
    if (folder / BEST).is_file():
        if (epoch := open_checkpoint(folder / BEST).epoch) == best["epoch"]:
            return
        kept = (folder / BEST).rename(folder / BEST.with_name(f"earlier_best_{epoch}.pth.tar"))
        log.warning("The best model of the abandoned epochs is now %s", kept)
    source = checkpoint.path if checkpoint.was_best else checkpoint.path.parent / BEST
    if source.is_file() and open_checkpoint(source).epoch == best["epoch"]:
        with source.open("rb") as original, atomic_file(folder / BEST) as copy:
            shutil.copyfileobj(original, copy)
    else:
        log.warning("The best model so far, of epoch %d, is gone: selection starts again", best["epoch"])
        state.best = None

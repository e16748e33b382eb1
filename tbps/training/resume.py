"""Which checkpoint `--resume` means, and whether the run may go on from it."""

from itertools import count
from pathlib import Path

from tbps.models.checkpoint import Checkpoint, NotACheckpoint, open_checkpoint
from tbps.models.run_folder import BEST, LAST, earlier_run, refuse_to_replace, run_folders
from tbps.settings import Settings, changed_settings
from tbps.utils import UserError, copy_file, distributed, log


def checkpoint_to_resume(settings: Settings) -> Checkpoint | None:
    """Opens the checkpoint that the run goes on from, or gives None if it starts afresh."""
    folder = run_folders(settings)[0]
    named = Path(settings.model_path)
    last = open_checkpoint(folder / LAST, mapped=False) if (folder / LAST).is_file() else None
    # A requeued command still names what the run started from, but the run has moved on since.
    if last and settings.model_path in ("", last.data.get("started_from")):
        return last
    is_new_name = last and settings.model_path != last.settings.get("model_path")
    if settings.model_path and (named.exists() or named.suffix == ".tar" or settings.backbone or is_new_name):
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
    if others[0].suffix == ".tar" and (checkpoint := open_checkpoint(others[0], mapped=False)).epoch <= 0:
        return checkpoint  # the run was killed between the files of its first save
    raise UserError(
        f"{folder} has no {LAST} to resume, and starting afresh would replace {others[0]}. "
        "Name a checkpoint with --model_path, or choose other folders."
    )


def take_over_run(checkpoint: Checkpoint | None, settings: Settings, fingerprints: dict[str, str]) -> None:
    """Checks on every process that the run may go on from the checkpoint, and brings its best model along."""
    with distributed.shared_errors():
        if checkpoint:
            _check_resumable(checkpoint, settings, fingerprints)
            if distributed.is_writer():
                _bring_best(checkpoint, run_folders(settings)[0])
    views = distributed.gather_objects((bool(checkpoint), checkpoint and checkpoint.step, fingerprints))
    if any(view != views[0] for view in views):
        raise UserError("The processes see different data or checkpoints. Give each machine the same, or share a disk.")
    if settings.resume and not checkpoint:
        log.info("There is nothing to resume, so the run starts afresh")


def _check_resumable(checkpoint: Checkpoint, settings: Settings, found: dict[str, str]) -> None:
    """Refuses settings or data that differ from the run's, and lists the differences."""
    if not checkpoint.training:
        if checkpoint.from_nafs:
            return
        raise UserError(
            f"{checkpoint.path} holds no run that tbps can resume. Start a new one from it with --init_from."
        )
    before = checkpoint.settings_with({})
    differences = [f"  {line}" for line in changed_settings(before, settings)]
    saved = checkpoint.data["fingerprints"]
    differences += [
        f"  the data's {split} split: was {saved.get(split)}, is now {found.get(split)}"
        for split in saved | found
        if found.get(split) != saved.get(split)
    ]
    if differences:
        fix = "Resume with the same settings and data (its settings.toml works as --recipe), or start with --init_from."
        raise UserError("\n".join([f"Cannot resume {checkpoint.path} with other settings or data:", *differences, fix]))
    if settings.num_epoches > before.num_epoches:
        log.info(
            "The run grows from %d to %d epochs, and follows the new length's schedule from here",
            before.num_epoches,
            settings.num_epoches,
        )


def _bring_best(checkpoint: Checkpoint, folder: Path) -> None:
    """Makes the best model in `folder` the one that `checkpoint` remembers.

    They can differ when a run goes on in another folder, or from an earlier checkpoint. A different best model is
    renamed, not deleted. If the remembered one cannot be found, selection starts again.
    """
    state = checkpoint.training
    if not state or not (best := state.best) or checkpoint.path.resolve() == (folder / LAST).resolve():
        return
    if (folder / BEST).is_file():
        present = open_checkpoint(folder / BEST, mapped=False)
        if present.step == best["step"]:
            return
        names = (f"earlier_best_{present.epoch}{f'_{n}' if n else ''}.pth.tar" for n in count())
        kept = next(path for name in names if not (path := folder / BEST.with_name(name)).exists())
        (folder / BEST).rename(kept)
        log.warning("The best model of the abandoned epochs is now %s", kept)
    files = filter(Path.is_file, (checkpoint.path, checkpoint.path.parent / BEST))  # their run may still be training
    if source := next((file for file in files if open_checkpoint(file).step == best["step"]), None):
        copy_file(source, folder / BEST)
    else:
        log.warning("The best model so far, of epoch %d, is gone: selection starts again", best["epoch"])
        state.best = None

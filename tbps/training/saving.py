"""Writes a run's curves, description and checkpoints. Nothing is deleted before its replacement exists."""

import json
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from tbps.datasets.market import sighting_digests
from tbps.datasets.records import SPLIT_CODES, RecordTable
from tbps.datasets.scan import MANY_IMAGES, perceptual_hashes
from tbps.datasets.seen import SeenImages
from tbps.models import legacy, run_folder
from tbps.models.checkpoint import Best, Checkpoint, DataRecord, TrainingState, open_checkpoint, write_checkpoint
from tbps.models.model import Model
from tbps.models.run_folder import BEST, DATA_PLACE, METRICS, RECORD, SETTINGS, SPLITS, STEPS, TENSORBOARD
from tbps.settings import COPIES, Settings, recipe_text
from tbps.training.data import TrainingData
from tbps.utils import (
    EpochLine,
    RunRecord,
    StepLine,
    UserError,
    atomic_file,
    copy_file,
    digest,
    distributed,
    log,
    write_bytes,
    write_text,
)
from tbps.utils.devices import environment

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

NEXT = Path(".next.pth.tar")  # a whole checkpoint, on its way to its name
START = Path(".start.pth.tar")  # the model that the run started with, which is the best until another beats it


class RunWriter:
    """Writes a run's checkpoints, the files that describe it, and its curves.

    The checkpoint holds the epochs' `history`. metrics.jsonl is written anew from it, so no line is torn or doubled.

    With `--overwrite`, the earlier run stays as it is until the new one has a checkpoint. It then waits in `replaced/`
    until the new one has a best model.
    """

    def __init__(
        self, settings: Settings, data: DataRecord, made_splits: RecordTable, history: list[EpochLine], first_step: int
    ) -> None:
        self.settings = settings
        self.data = data
        self.made_splits = made_splits
        self.checkpoints, self.logs = run_folder.run_folders(settings)
        self.replacing = settings.overwrite and bool(run_folder.earlier_run(settings))
        self._has_start = False
        self._first_step = first_step  # where the run starts or resumes
        self._history = history  # the trainer adds to it
        self._on_board = len(history)  # how many of those lines TensorBoard has
        self._groups: list[str] = []  # TensorBoard's name for each parameter group
        self._steps: list[StepLine] = []  # not yet written
        self._board: SummaryWriter | None = None

    def start(self, best: Best | None, groups: list[str]) -> None:
        """Writes what describes the run, unless that would replace an earlier run's files. `groups` name its rates."""
        self._groups = [f"{name} #{n}" if groups.count(name) > 1 else name for n, name in enumerate(groups)]
        if self.replacing:
            return
        write_text(self.logs / SETTINGS, recipe_text(self.settings))
        for path, code in self.settings._code.items():
            write_bytes(self.logs / COPIES / path, code)
        places = {"image_dir": self.settings.image_dir, "anno_dir": self.settings.anno_dir}
        absolute = {name: place and str(Path(place).absolute()) for name, place in places.items()}
        write_text(self.checkpoints / DATA_PLACE, json.dumps(absolute))
        if self.made_splits and not (self._first_step and (self.logs / SPLITS).exists()):
            self._write_splits()
        # The steps that an earlier process took after its last checkpoint are taken again.
        kept = [line for line in run_folder.read_steps(self.logs) if line["step"] <= self._first_step]
        write_text(self.logs / STEPS, _json_lines(kept))
        if self.settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            purged = self._first_step + 1 if self._first_step else None
            self._board = SummaryWriter(self.logs / TENSORBOARD, purge_step=purged)
        self._write_progress(best)

    def _write_splits(self) -> None:
        """Writes a JSON object of path to split, line by line, since it may have millions."""
        rows = zip(self.made_splits.paths, self.made_splits.splits.tolist(), strict=True)
        with atomic_file(self.logs / SPLITS) as file:
            for number, (path, split) in enumerate(rows):
                file.write(f'{"," if number else "{"}\n  {json.dumps(path)}: "{SPLIT_CODES[split]}"'.encode())
            file.write(b"\n}\n")

    def keep_start(self, model: Model, state: TrainingState) -> None:
        """Writes the starting model. It becomes the best with the first save, so an earlier run stays until then."""
        write_checkpoint(self.checkpoints / START, model, self.settings, self.data, state)
        self._has_start = True

    def save(self, files: Sequence[Path], model: Model, state: TrainingState) -> None:
        """Writes one checkpoint under each of these names, in their order."""
        _refuse_broken_weights(model, state.step)
        staged = self.checkpoints / NEXT
        try:
            write_checkpoint(staged, model, self.settings, self.data, state)
            if self.replacing:
                run_folder.set_earlier_run_aside(self.settings)
            if self._has_start:
                (self.checkpoints / START).replace(self.checkpoints / BEST)
                self._has_start = False
            for file in files[:-1]:
                copy_file(staged, self.checkpoints / file)
            staged.replace(self.checkpoints / files[-1])
        finally:
            staged.unlink(missing_ok=True)
        if self.replacing:
            self.replacing = False
            self.start(state.best, state.group_names)
        else:
            self._write_progress(state.best)
        if BEST in files or (state.history and state.best):
            run_folder.delete_replaced_run(self.settings)

    def close(self) -> None:
        """Deletes what never got its name, and closes TensorBoard's file."""
        (self.checkpoints / START).unlink(missing_ok=True)
        if self._board:
            self._board.close()

    def _write_progress(self, best: Best | None) -> None:
        evaluation = best and best["evaluation"]
        record = RunRecord(
            format_version=run_folder.RECORD_VERSION,
            run_id=self.data["run_id"],
            trained_on=self.data["name"],
            training_digest=self.data["training_digest"],
            environment=self.data["environment"],
            selected=evaluation["result"] if evaluation else None,
            selected_step=best["step"] if best else None,
        )
        write_text(self.logs / RECORD, json.dumps(record) + "\n")
        self._write_steps()
        if self._history:
            write_text(self.logs / METRICS, _json_lines(self._history))
        for line in self._history[self._on_board :]:
            self._plot("lr", dict(zip(self._groups, line["lr"], strict=True)), line["step"])
            self._plot("loss", line["loss"], line["step"])
            for validated in (*line.get("val_steps", []), line):
                if result := validated["val"]:
                    self._plot(result["split"], result["t2i"], validated["step"])
        self._on_board = len(self._history)
        if self._board:
            self._board.flush()

    def add_step(self, line: StepLine) -> None:
        """Records one step in steps.jsonl, as soon as that file is this run's."""
        self._steps.append(line)
        if not self.replacing:
            self._write_steps()

    def _write_steps(self) -> None:
        try:
            with (self.logs / STEPS).open("a") as file:
                file.write(_json_lines(self._steps))
        except OSError:  # a full disk must not cost the steps since the last checkpoint; saving will report it
            return
        for line in self._steps:
            self._plot("step_lr", dict(zip(self._groups, line["lr"], strict=True)), line["step"])
            self._plot("step_loss", line["loss"], line["step"])
            others = {"gradient_norm": line["gradient_norm"], "pairs_per_second": line["pairs_per_second"]}
            self._plot("step", others, line["step"])
        self._steps.clear()

    def _plot(self, title: str, values: Mapping[str, float | None], step: int) -> None:
        for name, value in values.items():
            if self._board and value is not None:
                self._board.add_scalar(f"{title}/{name}", value, step)


def _json_lines(lines: Iterable[object]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def _refuse_broken_weights(model: Model, step: int) -> None:
    weights = model.state_dict()
    finite = torch.stack([tensor.sum().isfinite() for tensor in weights.values()]).tolist()
    if broken := [name for name, is_finite in zip(weights, finite, strict=True) if not is_finite]:
        raise UserError(
            f"The weights ({broken[0]}) are not finite at step {step}, so they were not saved. "
            "Any last.pth.tar is from before. Start a new run with a lower --lr, or with --precision fp32."
        )


# What the checkpoints say of the data


def describe_data(
    settings: Settings, data: TrainingData, resumed: Checkpoint | None, started_from: str, device: torch.device
) -> tuple[DataRecord, SeenImages]:
    """Makes the checkpoints' record of the data, and lists all the images that the model will have been trained on.

    Training adds only what it alone finds out: the score `before_training`, and the images that prove `unreadable`.
    """
    images = data.images.table
    with distributed.shared_errors():
        if resumed:
            before = legacy.seen_by_resumed(resumed)
        else:
            before = open_checkpoint(settings.init_from).seen_images if settings.init_from else SeenImages.none()
    sightings = sighting_digests(data.annotations.table_of("train").paths)
    before = before.including(sightings[sightings != 0])
    seen = before.including(images.trained, _new_hashes(data, before))
    if resumed and resumed.images and (changed := len(np.setdiff1d(images.content, resumed.images.content))):
        log.warning("%s of the run's images have changed since it was last saved", f"{changed:,}")

    earlier = resumed.data if resumed else DataRecord()
    contents = digest(images.trained.tobytes() + data.images.scored.tobytes())
    if earlier.get("images_digest", contents) != contents and not settings.skip_unreadable:
        raise UserError("Cannot resume with changed images. Restore them, or start a new run with --init_from.")
    source = data.annotations.layout.source
    annotated = "".join(text for split, text in data.fingerprints.items() if split.startswith("train"))
    record = DataRecord(
        name=data.name,
        source=source.name if source else "",
        identities=data.annotations.counts()["train"][0],
        fingerprints=data.fingerprints,
        images_digest=contents,
        made=data.made_splits,
        started_from=started_from,
        run_id=earlier.get("run_id") or distributed.gather_objects(uuid.uuid4().hex)[0],
        skipped=torch.from_numpy(data.images.skipped),
        unreadable=earlier.get("unreadable", []),
        images={name: torch.from_numpy(column) for name, column in vars(images).items()},
        seen_before=torch.from_numpy(before.without(images.trained)),
        seen_completely=before.complete,
        seen_looks=torch.from_numpy(seen.perceptual_hashes.copy()),
        training_digest=f"{digest(annotated.encode() + images.trained.tobytes()) % 2**64:016x}",
        environment=environment(device) | _commits(settings),
    )
    if "before_training" in earlier:
        record["before_training"] = earlier["before_training"]
    return record, seen


def _commits(settings: Settings) -> dict[str, str]:
    """Asks git at which commit tbps and each plug-in are. It adds "-dirty" if files have changed since."""
    found = {}
    plugins = [getattr(sys.modules.get(name), "__file__", None) or name for name in settings.plugin]
    for path in (Path(__file__).parents[1], *map(Path, plugins)):
        if shutil.which("git") and "site-packages" not in path.parts:
            git = ["git", "-C", str(path.parent), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            found[f"commit of {path.name}"] = subprocess.run(git, capture_output=True, text=True).stdout.strip()
    return {name: commit for name, commit in found.items() if commit}


def _new_hashes(data: TrainingData, before: SeenImages) -> np.ndarray | None:
    """Computes the perceptual hashes of the training images that are new to the model, on one process for all."""
    paths = data.annotations.table_of("train").paths
    contents = data.images.table.trained
    hashed = before.digests if len(before.perceptual_hashes) else contents[:0]
    rows = np.flatnonzero(~np.isin(contents, hashed))
    if len(rows) > MANY_IMAGES:
        log.warning("So many images are known only by their bytes, so no result can rule out that it has a copy of one")
        return None
    return distributed.on_writer(lambda: perceptual_hashes(data.annotations.image_root, paths.take(rows)))

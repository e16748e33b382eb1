"""`--dry_run`: takes a few real steps, and estimates the whole run from them."""

import shutil
import statistics
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import islice
from pathlib import Path
from timeit import timeit
from typing import NoReturn

import numpy as np
import torch

from tbps.evaluation.evaluator import evaluate
from tbps.evaluation.split import eval_split
from tbps.inference.pytorch import TorchEncoder
from tbps.models.run_folder import LAST, earlier_run, run_folders
from tbps.settings import Settings
from tbps.training.data import TrainingData
from tbps.training.launch import build_trainer, prepare_run, start_processes
from tbps.training.plan import departures, log_plan
from tbps.training.scored_features import images_for_refitting, scored_features
from tbps.training.trainer import LONG_EPOCH_SECONDS, Trainer
from tbps.utils import distributed
from tbps.utils.devices import gpus_among

WARM_UP_STEPS = 2
LEAST_STEPS = 3  # that are timed
MOST_STEPS = 20
STEP_SECONDS = 15  # after the least number of steps, timing stops once it has taken this long
VALIDATED_IMAGES = 256  # at most


@dataclass(frozen=True)
class Plan:
    """What a run would do, and what it would need. Printing it gives a summary."""

    folder: Path
    epochs: int
    steps_per_epoch: int
    step_seconds: float
    validation_seconds: float
    seconds: float  # of the whole run
    memory_bytes: int | None  # the peak of this process, without loader workers; None on Windows
    gpu_memory_bytes: int | None  # the peak of the fullest GPU
    disk_bytes: int  # at the peak, while a checkpoint is written
    notes: list[str]

    def __str__(self) -> str:
        sizes = {
            "Peak memory": self.memory_bytes,
            "Peak GPU memory": self.gpu_memory_bytes,
            "Disk needed": self.disk_bytes,
        }
        return "\n".join(
            [
                f"Plan: {self.epochs} epochs of {self.steps_per_epoch:,} steps, into {self.folder}",
                f"Expected time: {timedelta(seconds=round(self.seconds))} "
                f"({self.step_seconds:.2f} s a step, {self.validation_seconds:.1f} s a validation)",
                *(f"{title}: {size / 1e9:.2f} GB" for title, size in sizes.items() if size),
                *(f"Note: {note}." for note in self.notes),
                "This was a dry run: nothing was saved.",
            ]
        )


def dry_run(settings: Settings, started: float) -> Plan:
    """Checks the data, and times some steps, a validation and a save. `started` is the command's start."""
    devices = start_processes(settings)
    folder = run_folders(settings)[0]
    nearest = next(place for place in (folder.absolute(), *folder.absolute().parents) if place.is_dir())
    notes = departures(settings, len(devices) * distributed.world_size())
    if earlier_run(settings):
        notes.append(f"{folder} holds an earlier run. These figures are for a whole new one")
    with tempfile.TemporaryDirectory(prefix=".dry_run_", dir=nearest) as scratch:  # on the run's own disk
        trial = settings.replace(checkpoint_dir=scratch, log_dir=scratch, tensorboard=False, overwrite=False)
        if settings.resume and (settings.model_path.endswith(".tar") or Path(settings.model_path, LAST).is_file()):
            trial = trial.replace(model_path="")  # it names a checkpoint, and not pretrained weights
        run = prepare_run(trial)
        log_plan(run.settings, run.data)
        with closing(build_trainer(run, devices)) as trainer:
            start_up = time.perf_counter() - started
            first, step = _time_steps(trainer)
            epoch = step * trainer.steps_per_epoch + _time_pair_weights(trainer)
            validation = _time_validation(trainer, run.data)
            refitting = _time_refitting(trainer)
            save = timeit(lambda: trainer.writer.save([LAST], trainer.model, trainer.state()), number=1)
        size = Path(scratch, LAST).stat().st_size

    epochs = settings.num_epoches
    steps = epochs * trainer.steps_per_epoch
    validations = trainer.validates_its_start + epochs + (steps // settings.eval_steps if settings.eval_steps else 0)
    kept = epochs // settings.save_every if settings.save_every else 0
    # Each epoch writes last.pth.tar, about half of the validations a new best model, and a long epoch one more file.
    saves = epochs * (2 if epoch > LONG_EPOCH_SECONDS else 1) + validations / 2 + kept + steps // settings.ckpt_steps
    disk = size * (4 + kept)  # the last and the best, and the successor of each while it is written
    if disk > (free := shutil.disk_usage(nearest).free):
        notes.append(f"Only {free / 1e9:.2f} GB of that disk are free")
    return Plan(
        folder=folder,
        epochs=epochs,
        steps_per_epoch=trainer.steps_per_epoch,
        step_seconds=step,
        validation_seconds=validation,
        seconds=start_up + first + epochs * epoch + validations * validation + refitting + saves * save,
        memory_bytes=_peak_memory(),
        gpu_memory_bytes=max(map(torch.cuda.max_memory_reserved, gpus_among(devices)), default=None),
        disk_bytes=disk,
        notes=notes,
    )


def _time_steps(trainer: Trainer) -> tuple[float, float]:
    """Measures what the first steps take beyond the others, and then the time of one step."""
    times: list[float] = []
    while True:  # an epoch may have fewer steps than are timed
        trainer.sampler.set_epoch(len(times))
        since = time.perf_counter()
        for batch in trainer.batches():
            trainer.take_step(batch, since)
            times.append(time.perf_counter() - since)
            timed = times[WARM_UP_STEPS:]
            enough = len(timed) == MOST_STEPS or (len(timed) >= LEAST_STEPS and sum(timed) > STEP_SECONDS)
            if distributed.largest(enough)[0]:
                return max(0, sum(times) - len(times) * statistics.mean(timed)), statistics.mean(timed)
            since = time.perf_counter()


class _PassTimed(Exception):
    """Ends a method's `pair_weights` as soon as it asks for its pass over the pairs. It carries that pass's seconds."""


def _time_pair_weights(trainer: Trainer) -> float:
    """Estimates from one batch how long a method such as RDE takes to see every pair before each epoch."""

    def timed_pass(*, images_only: bool = False) -> NoReturn:
        trainer.sampler.set_epoch(0)
        trainer.model.eval()
        batch = next(trainer.batches())
        seconds = timeit(lambda: trainer.stepper.features(batch, images_only=images_only)["image"].cpu(), number=1)
        raise _PassTimed(len(trainer.pairs) / trainer.settings.batch_size * seconds)

    try:
        trainer.model.pair_weights(timed_pass, 0, trainer.record["source"])
    except _PassTimed as timed:
        return timed.args[0]
    return 0.0


def _time_refitting(trainer: Trainer) -> float:
    """Estimates the refit from one batch of its images. The fit itself takes little time beside them."""
    if not len(images := images_for_refitting(trainer.model, trainer.pairs, trainer.settings.seed)):
        return 0.0
    encoder = TorchEncoder(trainer.model)
    some = images[: encoder.batch_size * distributed.world_size()]
    batches = scored_features(encoder, trainer.pairs, some, "Timing the refit", mirrored=False)
    return timeit(lambda: list(batches), number=1) * len(images) / len(some)


def _time_validation(trainer: Trainer, data: TrainingData) -> float:
    """Estimates a validation from a part of the split. Encoding grows with its size, and scoring with the square."""
    if not trainer.validation:
        return 0.0
    records = data.validation.table_of(data.scored_split)
    encoder = TorchEncoder(trainer.model)
    part = replace(data.validation, records=records.take(np.arange(min(len(records), VALIDATED_IMAGES))))
    protocol = eval_split(part, data.scored_split)
    started = time.perf_counter()
    table = evaluate(encoder, protocol).table
    whole = time.perf_counter() - started
    texts = encoder.text_batch(list(islice(protocol.captions, 32)))
    each = timeit(lambda: encoder.score(texts, table.images), number=1) / len(texts["embedding"])
    scoring = min(whole, each * len(protocol.captions) / distributed.world_size())
    growth = len(records) / len(part.records)
    return (whole - scoring) * growth + scoring * growth**2


def _peak_memory() -> int | None:
    if sys.platform == "win32":
        return None
    if (status := Path("/proc/self/status")).exists():  # unlike ru_maxrss, this forgets the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024

    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts bytes

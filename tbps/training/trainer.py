"""The one training loop."""

import logging
import math
import signal
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, cast

import torch
from torch.utils.data import DataLoader

from tbps.checkpoint import Checkpoint, DataRecord, EpochState, TrainingState, write_checkpoint
from tbps.datasets.loading import batches_of, stop_workers
from tbps.datasets.pedes import CuhkPedes
from tbps.datasets.sampler import EpochSampler
from tbps.encoder import Encoder
from tbps.errors import Interrupted, UnreadableImage, UserError
from tbps.evaluation.evaluator import Evaluator, ScoredSplit
from tbps.evaluation.results import describe, selection_score
from tbps.features import Features
from tbps.models.model import Model
from tbps.results import EpochLine, StepLine, Summary
from tbps.run_folder import BEST, LAST, run_folders
from tbps.settings import PER_STEP, Settings
from tbps.training.building import scheduler_for
from tbps.training.history import History
from tbps.training.optimizer import WeightAverage
from tbps.training.plateau import RateOnPlateau, SettingOnPlateau
from tbps.training.step import Stepper
from tbps.utils import distributed
from tbps.utils.logs import in_notebook, progress
from tbps.utils.signals import deferred_signals

log = logging.getLogger(__name__)

LOG_STEPS = 100
LONG_EPOCH_SECONDS = 300


class Trainer:
    """Trains, validates after each epoch, and saves checkpoints."""

    def __init__(
        self,
        settings: Settings,
        network: Any,
        optimizer: torch.optim.Optimizer,
        loader: DataLoader,
        validation: DataLoader | None,
        data: DataRecord,
        checkpoint: Checkpoint | None,
    ) -> None:
        """`data` describes the data set, for the checkpoints. With `checkpoint`, the run goes on from there."""
        self.settings, self.optimizer, self.data = settings, optimizer, data
        self.loader, self.validation = loader, validation
        self.on_step: Callable[[StepLine], object] | None = None
        self.on_epoch: Callable[[EpochLine], object] | None = None
        self.model: Model = network.module
        self.evaluator = None
        if validation is not None:
            self.evaluator = Evaluator(Encoder(self.model), cast(CuhkPedes, validation.dataset), validation.num_workers)
        self.sampler = cast(EpochSampler, loader.batch_sampler)
        self.stepper = Stepper(network, optimizer, settings)
        self.average = WeightAverage(self.model, settings.ema_decay)
        self.adapted = SettingOnPlateau(settings) if settings.adapt_setting else None
        self.folder, log_folder = run_folders(settings)
        self.steps_per_epoch = len(self.sampler)
        self.signals: list[int] = []
        self.waited = 0.0  # seconds, for data

        saved = checkpoint.training if checkpoint else None
        self.epoch = checkpoint.epoch + 1 if checkpoint else settings.start_epoch
        self.step = saved.step if saved else self.epoch * self.steps_per_epoch
        self.current, self.best = (saved.current, saved.best) if saved else (EpochState(), None)
        self.history = History(log_folder, saved.history if saved else [], settings.tensorboard)
        self.scheduler = scheduler_for(optimizer, settings, self.steps_per_epoch, self.epoch, self.step)
        if saved:
            self.average.load_state_dict(saved.average)
            if saved.scaler:
                self.stepper.scaler.load_state_dict(saved.scaler)
            if self.adapted and saved.adapted:
                self.adapted.load_state_dict(saved.adapted)
            if isinstance(self.scheduler, RateOnPlateau):  # the other schedules keep no state of their own
                self.scheduler.load_state_dict(saved.scheduler)

    def run(self) -> None:
        """Trains to the last epoch. A stop signal saves the run and raises `Interrupted`."""
        with deferred_signals() as self.signals, closing(self.history), self._workers():
            with distributed.shared_errors():
                self.history.write()
            while self.epoch < self.settings.num_epoches:
                started, self.waited = time.perf_counter(), 0.0
                self._train_epoch()
                seconds = time.perf_counter() - started
                log.info(
                    "Epoch %d: %s; %.0f s, %.1f%% of it waiting for data",
                    self.epoch,
                    _named(self.current.losses),
                    seconds,
                    100 * self.waited / seconds,
                )
                # Validation cannot be interrupted, and a cluster may kill the job before it ends. So a long epoch is
                # saved first.
                if distributed.largest(int(seconds))[0] > LONG_EPOCH_SECONDS:
                    self._save(LAST)
                self._finish_epoch(self._validate())

    @contextmanager
    def _workers(self) -> Iterator[None]:
        try:
            yield
        finally:
            stop_workers(self.loader)
            if self.evaluator:
                self.evaluator.close()

    def _train_epoch(self) -> None:
        settings = self.settings
        if not self.current.batches_done:
            weights = self.model.pair_weights(self._features_of_all_pairs, self.epoch, self.data["source"])
            self.current = EpochState(rates=self._rates(), pair_weights=weights)
        if self.adapted:
            settings = settings.replace(**{settings.adapt_setting: self.adapted.value})
        current = self.current
        self.sampler.set_epoch(self.epoch, current.batches_done)
        self.stepper.network.train()
        bar = progress(
            None,
            f"Epoch {self.epoch}",
            total=len(self.sampler.batches),
            initial=current.batches_done,
            leave=in_notebook(),
        )
        with bar, closing(self._batches()) as batches:
            for batch in batches:
                weights = current.pair_weights
                batch["weight"] = torch.ones(len(batch["index"])) if weights is None else weights[batch["index"]]
                losses = self.stepper.gradients(batch, self.step, self.step / self.steps_per_epoch, settings)
                rates = self._rates()
                self.stepper.update()
                self.average.update(self.step)
                if settings.scheduler in PER_STEP:
                    self._step_scheduler()
                self.step += 1
                current.batches_done += 1
                current.loss_sums = {name: current.loss_sums.get(name, 0) + value for name, value in losses.items()}
                bar.set_postfix(loss=f"{current.losses['total']:.3f}", refresh=False)
                bar.update()
                if current.batches_done % LOG_STEPS == 0:
                    log.info("Epoch %d, step %d: %s", self.epoch, self.step, _named(current.losses))
                if self.step % settings.ckpt_steps == 0:
                    self._save(LAST)
                if self.on_step and distributed.is_writer():
                    norm = self.stepper.gradient_norm if math.isfinite(self.stepper.gradient_norm) else None
                    self.on_step(StepLine(epoch=self.epoch, step=self.step, lr=rates, loss=losses, gradient_norm=norm))

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _step_scheduler(self) -> None:
        # PyTorch warns if the optimizer has not stepped yet. That is as it should be when a run resumes at an epoch's
        # end, or when fp16's first update overflows.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self.scheduler.step()

    def _features_of_all_pairs(self) -> Iterator[Features]:
        self.sampler.set_epoch(self.epoch, survey=True)
        self.model.eval()
        with closing(self._batches()) as batches:
            yield from map(
                self.stepper.features, progress(batches, "Scoring the training pairs", total=len(self.sampler))
            )

    def _batches(self) -> Generator[Features, None, None]:
        """The loader's batches. A run can be saved only between two, so signals and bad images stop it here."""
        with closing(batches_of(self.loader)) as batches:
            while True:
                started, batch, fault = time.perf_counter(), None, ""
                try:
                    batch = next(batches, None)
                except UserError as error:
                    fault = str(error)
                self.waited += time.perf_counter() - started
                signal_number, failed = distributed.largest(self.signals[0] if self.signals else 0, len(fault))
                if failed:
                    raise UserError(f"{max(distributed.gather_objects(fault))} {self._pause()}")
                if signal_number:
                    raise Interrupted(
                        f"Stopped by {signal.Signals(signal_number).name}. {self._pause()}", signal_number
                    )
                if batch is None:
                    return
                yield batch

    def _pause(self) -> str:
        self._save(LAST)
        return f"The run is saved at step {self.step}: the same command with --resume goes on from there."

    def _validate(self) -> ScoredSplit | None:
        if self.evaluator is None:
            return None
        distributed.share_buffers(self.model)
        try:
            with self.average.applied():
                evaluation = self.evaluator.evaluate(self.settings.rerank_weight if self.settings.reranking else None)
        except UnreadableImage as error:
            raise UserError(f"{error} {self._pause()}") from None
        evaluation.result["selected_on"] = self.settings.select_on
        log.info("%s", describe(evaluation.result))
        return evaluation

    def _finish_epoch(self, evaluation: ScoredSplit | None) -> None:
        settings, losses = self.settings, self.current.losses
        result = evaluation.result if evaluation else None
        line = EpochLine(epoch=self.epoch, step=self.step, lr=self.current.rates, loss=losses, val=result)
        watched = {"loss": losses["total"], **(evaluation.result["t2i"] if evaluation else {})}
        if self.adapted:
            cast(dict[str, Any], line)[settings.adapt_setting] = self.adapted.value
            self.adapted.step(watched[settings.adapt_metric])
            log.info("%s is now %g", settings.adapt_setting, self.adapted.value)
        if isinstance(self.scheduler, RateOnPlateau):
            self.scheduler.step(watched[settings.plateau_metric])
        elif settings.scheduler not in PER_STEP:
            self._step_scheduler()

        score = selection_score(settings, line)
        files = []
        if settings.save_every and (self.epoch + 1) % settings.save_every == 0:
            files.append(Path(f"{self.epoch}.pth.tar"))
        if self.best is None or score > self.best["score"]:
            self.best = {
                "score": score,
                "epoch": self.epoch,
                "evaluation": self._summary(evaluation) if evaluation else None,
            }
            files.append(BEST)
        self.history.lines.append(line)
        self.epoch, self.current = self.epoch + 1, EpochState()
        # last.pth.tar is written after the others. If the run is killed in between, it resumes from the earlier
        # last.pth.tar, and writes the others again.
        self._save(*files, LAST)
        if self.on_epoch and distributed.is_writer():
            self.on_epoch(deepcopy(line))

    def _summary(self, evaluation: ScoredSplit) -> Summary:
        with self.average.applied():
            return evaluation.summary()

    def _save(self, *files: Path) -> None:
        with distributed.shared_errors():
            if not distributed.is_writer():
                return
            weights = self.model.state_dict()
            finite = torch.stack([tensor.sum().isfinite() for tensor in weights.values()]).tolist()
            if broken := [name for name, is_finite in zip(weights, finite, strict=True) if not is_finite]:
                raise UserError(
                    f"The weights ({broken[0]}) are not finite at step {self.step}, so they were not saved. "
                    "Any last.pth.tar is from before. Lower --lr, or try --precision fp32."
                )
            state = TrainingState(
                epoch=self.epoch - 1,
                step=self.step,
                current=self.current,
                best=self.best,
                history=self.history.lines,
                average=self.average.state_dict(),
                optimizer=self.optimizer.state_dict(),
                scheduler=self.scheduler.state_dict(),
                adapted=self.adapted.state_dict() if self.adapted else None,
                scaler=self.stepper.scaler.state_dict(),
            )
            write_checkpoint([self.folder / file for file in files], self.model, self.settings, self.data, state)
            self.history.write()


def _named(losses: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in losses.items())

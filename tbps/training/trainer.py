"""The one training loop."""

import logging
import signal
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from tbps import config
from tbps.checkpoint import FORMAT_VERSION, Checkpoint
from tbps.datasets.loading import batches_of, stop_workers
from tbps.datasets.pedes import CuhkPedes
from tbps.datasets.sampler import EpochSampler
from tbps.encoder import Encoder
from tbps.errors import Interrupted, UnreadableImage, UserError
from tbps.evaluation.evaluator import Evaluator, ScoredSplit
from tbps.evaluation.results import describe, selection_score
from tbps.models.model import Model
from tbps.run_folder import BEST, LAST, run_folders
from tbps.settings import PER_STEP, Settings
from tbps.training.history import History
from tbps.training.optimizer import WeightAverage
from tbps.training.plateau import RateOnPlateau, SettingOnPlateau
from tbps.training.step import Stepper
from tbps.utils import distributed
from tbps.utils.devices import Features
from tbps.utils.logs import progress
from tbps.utils.signals import deferred_signals
from tbps.utils.tensor_files import write_tensor_file

log = logging.getLogger(__name__)

LOG_STEPS = 100
LONG_EPOCH_SECONDS = 300


@dataclass
class EpochState:
    batches_done: int = 0
    rates: list[float] = field(default_factory=list)  # at its start
    loss_sums: dict[str, float] = field(default_factory=dict)
    pair_weights: Tensor | None = None

    @property
    def losses(self) -> dict[str, float]:
        return {name: total / self.batches_done for name, total in self.loss_sums.items()}


class Trainer:
    def __init__(
        self,
        settings: Settings,
        network: Any,
        optimizer: torch.optim.Optimizer,
        loader: DataLoader,
        validation: DataLoader | None,
        data: dict[str, Any],
        checkpoint: Checkpoint | None,
    ) -> None:
        """`data` describes the data set, for the checkpoints. With `checkpoint`, the run goes on from there."""
        self.settings, self.optimizer, self.data = settings, optimizer, data
        self.loader, self.validation = loader, validation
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

        saved = checkpoint.content if checkpoint and not checkpoint.from_nafs else {}
        self.epoch = settings.start_epoch
        self.step: int = saved.get("step", self.epoch * self.steps_per_epoch)
        self.current = EpochState(**saved.get("current", {}))
        self.best: dict[str, Any] | None = saved.get("best")
        self.history = History(log_folder, saved.get("history", []), settings.tensorboard)
        self.scheduler = config.lr_scheduler(optimizer, settings, steps_per_epoch=self.steps_per_epoch, step=self.step)
        if saved:
            self.average.load_state_dict(saved["average"])
            if saved["scaler"]:
                self.stepper.scaler.load_state_dict(saved["scaler"])
            if self.adapted:
                self.adapted.load_state_dict(saved["adapted"])
            if isinstance(self.scheduler, RateOnPlateau):  # the others follow from the epoch, the step and the length
                self.scheduler.load_state_dict(saved["scheduler"])

    def run(self) -> None:
        # That is as it should be after resuming at an epoch's end, or when the loss scaler skips the first update.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
        with deferred_signals() as self.signals, closing(self.history), self._workers():
            with distributed.shared_errors():
                self.history.write()
            while self.epoch < self.settings.num_epoches:
                started, self.waited = time.perf_counter(), 0.0
                self._train_epoch()
                seconds = time.perf_counter() - started
                log.info(
                    "Epoch %d: %s; %.0f s, %.1f%% of it waiting for data",
                    *(self.epoch, _named(self.current.losses), seconds, 100 * self.waited / seconds),
                )
                # A scheduler that has sent its signal may not wait for a long validation.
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
            rates = [float(group["lr"]) for group in self.optimizer.param_groups]
            weights = self.model.pair_weights(self._survey, self.epoch, self.data["source"])
            self.current = EpochState(rates=rates, pair_weights=weights)
        if self.adapted:
            settings = settings.model_copy(update={settings.adapt_setting: self.adapted.value})
        current = self.current
        self.sampler.set_epoch(self.epoch, current.batches_done)
        self.stepper.network.train()
        bar = progress(None, f"Epoch {self.epoch}", total=len(self.sampler.batches), initial=current.batches_done)
        with bar, closing(self._batches()) as batches:
            for batch in batches:
                weights = current.pair_weights
                batch["weight"] = torch.ones(len(batch["index"])) if weights is None else weights[batch["index"]]
                losses = self.stepper.gradients(batch, self.step, self.step / self.steps_per_epoch, settings)
                self.stepper.update()
                self.average.update(self.step)
                if settings.scheduler in PER_STEP:
                    self.scheduler.step()
                self.step += 1
                current.batches_done += 1
                current.loss_sums = {name: current.loss_sums.get(name, 0) + value for name, value in losses.items()}
                bar.set_postfix(loss=f"{current.losses['total']:.3f}", refresh=False)
                bar.update()
                if current.batches_done % LOG_STEPS == 0:
                    log.info("Epoch %d, step %d: %s", self.epoch, self.step, _named(current.losses))
                if self.step % settings.ckpt_steps == 0:
                    self._save(LAST)

    def _survey(self) -> Iterator[Features]:
        self.sampler.set_epoch(self.epoch, survey=True)
        self.model.eval()
        with closing(self._batches()) as batches:
            yield from map(self.stepper.features, progress(batches, "Surveying pairs", total=len(self.sampler)))

    def _batches(self) -> Generator[Features, None, None]:
        """Between batches the run's state is whole: here a signal or a bad image, on any process, stops it."""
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
        line = {"epoch": self.epoch, "step": self.step, "lr": self.current.rates, "loss": losses}
        line["val"] = evaluation.result if evaluation else None
        watched = {"loss": losses["total"], **(evaluation.result["t2i"] if evaluation else {})}
        if self.adapted:
            line[settings.adapt_setting] = self.adapted.value
            self.adapted.step(watched[settings.adapt_metric])
            log.info("%s is now %g", settings.adapt_setting, self.adapted.value)
        if isinstance(self.scheduler, RateOnPlateau):
            self.scheduler.step(watched[settings.plateau_metric])
        elif settings.scheduler not in PER_STEP:
            self.scheduler.step()

        score = selection_score(settings, line)
        files = []
        if settings.save_every and (self.epoch + 1) % settings.save_every == 0:
            files.append(Path(f"{self.epoch}.pth.tar"))
        if self.best is None or score > self.best["score"]:
            self.best = {"score": score, "epoch": self.epoch, "evaluation": evaluation and self._summary(evaluation)}
            files.append(BEST)
        self.history.lines.append(line)
        self.epoch, self.current = self.epoch + 1, EpochState()
        self._save(*files, LAST)  # last of all: until it is replaced, a resumed run repeats this and writes the same

    def _summary(self, evaluation: ScoredSplit) -> dict[str, Any]:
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
            content = {
                "format_version": FORMAT_VERSION,
                "network": weights,
                "optimizer": self.optimizer.state_dict(),
                "epoch": self.epoch - 1,
                "settings": self.settings.stored(),
                "parts": self.model.parts,
                "data": self.data,
                "average": self.average.state_dict(),
                "scheduler": self.scheduler.state_dict(),
                "adapted": self.adapted and self.adapted.state_dict(),
                "scaler": self.stepper.scaler.state_dict(),
                "step": self.step,
                "current": vars(self.current),
                "best": self.best,
                "history": self.history.lines,
            }
            for file in files:
                write_tensor_file(content, self.folder / file)
            self.history.write()


def _named(losses: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in losses.items())

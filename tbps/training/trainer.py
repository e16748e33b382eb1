"""The one training loop: `Trainer.run` goes through the epochs, and `take_step` makes one update."""

import math
import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, cast

import torch

from tbps.datasets.loaders import make_loader, start_worker, stop_workers
from tbps.evaluation.calibration import fitted_limits
from tbps.evaluation.evaluator import ScoredSplit, evaluate
from tbps.evaluation.results import HEADERS, describe, selection_score
from tbps.evaluation.split import EvalSplit, SplitContent
from tbps.inference.pytorch import TorchEncoder
from tbps.models.checkpoint import DataRecord, EpochState, TrainingState
from tbps.models.model import Model
from tbps.models.run_folder import BEST, LAST
from tbps.settings import PER_STEP
from tbps.training.api import OnEpoch, OnStep
from tbps.training.data import PreparedRun, UnreadableImages
from tbps.training.optimizer import WeightAverage, group_names, optimizer_for
from tbps.training.saving import RunWriter
from tbps.training.schedules import RateOnPlateau, SettingOnPlateau, scheduler_for
from tbps.training.scored_features import refitted_heads
from tbps.training.step import Network, Stepper
from tbps.utils import (
    EpochLine,
    Interrupted,
    Progress,
    Result,
    StepLine,
    UnreadableImage,
    UserError,
    deferred_signals,
    distributed,
    in_notebook,
    is_lost_worker,
    is_out_of_memory,
    log,
    progress,
)
from tbps.utils.devices import device_of
from tbps.utils.tensors import Features

CURVE_POINTS = 100  # steps.jsonl gets about this many lines an epoch, or one for each step
LONG_EPOCH_SECONDS = 300

Validation = tuple[EvalSplit, SplitContent]  # the split that a run is scored on


class Trainer:
    """Trains, validates after each epoch, and saves checkpoints."""

    def __init__(self, run: PreparedRun, network: Network, validation: Validation | None, record: DataRecord) -> None:
        """Stands at the run's first step, or at the one that it was saved at."""
        self.model: Model = network.module
        # The run stores what `auto` meant.
        self.settings = settings = run.settings.replace(image_positions=self.model.settings.image_positions)
        self.signals: list[int] = []  # those that ask the run to stop
        self._updating = False  # the weights and the counters disagree, so the run cannot be saved

        # The data
        self.pairs = run.pairs
        self.sampler = run.sampler
        self.loader = make_loader(
            run.pairs, settings.num_workers, device=device_of(self.model), persistent=True, batch_sampler=run.sampler
        )
        self.loader.worker_init_fn = start_worker
        self.steps_per_epoch = len(self.sampler)
        self.record = record
        self.unreadable = UnreadableImages(self.pairs, settings.skip_unreadable, record)
        self.waited = 0.0  # seconds of this epoch, for data

        # How far the run has come
        saved = run.resumed.training if run.resumed else None
        self.epoch = run.resumed.epoch + 1 if run.resumed else 0
        self.step = saved.step if saved else self.epoch * self.steps_per_epoch
        self.current = saved.current if saved else EpochState()
        self.best = saved.best if saved else None
        self.history = saved.history if saved else []
        self.writer = RunWriter(settings, record, run.data.made, self.history, self.step)

        # What an update changes
        self.optimizer = optimizer_for(self.model, run.resumed)
        self.group_names = group_names(self.model, self.optimizer)
        self.stepper = Stepper(network, self.optimizer, settings)
        self.scheduler = scheduler_for(self.optimizer, settings, self.steps_per_epoch, self.epoch, self.step)
        # The weights that are validated and selected: a moving average, a mix with the initial ones, or both.
        self.average = WeightAverage(self.model, settings.ema_decay, settings.initial_share if settings.backbone else 0)
        self.adapted = SettingOnPlateau(settings) if settings.adapt_setting else None
        if saved:
            self._restore(saved)

        # Validation
        self.validation = validation
        self.validated_on = run.data.validation.title(run.data.scored_split) if settings.validate_on else ""
        is_pretrained = settings.init_from or (self.model.scores_untrained and settings.pretrained)
        self.validates_its_start = bool(is_pretrained and validation and settings.select_on != "last")

    def run(self, on_step: OnStep = None, on_epoch: OnEpoch = None) -> None:
        """Trains to the last epoch. A stop signal saves the run and raises `Interrupted`."""
        if self.epoch >= self.settings.num_epoches:
            log.info("The run is already finished. Raise --num_epoches to train on")
        with deferred_signals() as self.signals, closing(self), self._saved_on_failure():
            distributed.on_writer(lambda: self.writer.start(self.best, self.group_names))
            if self.validates_its_start and not self.step and not self.best:
                self._validate_start()
            while self.epoch < self.settings.num_epoches:
                seconds = self._train_epoch(on_step)
                # Refitting and validation cannot be interrupted, and a cluster may kill the job before they end. So a
                # long epoch is saved first.
                if distributed.largest(int(seconds))[0] > LONG_EPOCH_SECONDS:
                    self._save(LAST)
                # Heads with a closed form, such as the phrase head, are fitted after the last epoch alone.
                if self.model.refit_images and self.epoch + 1 == self.settings.num_epoches:
                    with self.average.applied():
                        heads = refitted_heads(self.model, self.pairs, self.settings)
                    self.average.set_refitted(heads)
                self._finish_epoch(self._validate() if self.validation else None)
                if on_epoch and distributed.is_writer():
                    on_epoch(deepcopy(self.history[-1]))

    def close(self) -> None:
        """Ends the loader's workers, and closes the run's files."""
        stop_workers(self.loader)
        if distributed.is_writer():
            self.writer.close()

    @contextmanager
    def _saved_on_failure(self) -> Iterator[None]:
        """Saves the run when memory runs out. That strikes one process alone, so it does not wait for the others."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if is_lost_worker(error):
                cause = "A loader's worker was killed, probably for lack of memory"
                fix = "Lower --num_workers"
            elif is_out_of_memory(error):
                cause = "The run is out of memory"
                fix = "Add or lower --micro_batch_size, or add --activation_checkpointing"
            else:
                raise
            saved = "Any last.pth.tar is from before"
            if self.step and not self._updating and distributed.is_writer():
                self.optimizer.zero_grad()
                self.writer.save([LAST], self.model, self.state())
                saved = f"It is saved at step {self.step}"
            raise UserError(f"{cause}. {saved}. {fix}, and go on with --resume.") from None

    def _train_epoch(self, on_step: OnStep) -> float:
        """Takes the epoch's remaining steps, and returns how many seconds that took."""
        started = time.perf_counter()
        self.waited = 0.0
        if not self.current.batches_done:
            weights = self.model.pair_weights(self._feature_pass, self.epoch, self.record["source"])
            self.current = EpochState(rates=self._rates(), pair_weights=weights)
        current = self.current
        if (groups := self.model.identity_groups()) is not None:
            self.sampler.regroup(groups.cpu().numpy())
        self.sampler.set_epoch(self.epoch, current.batches_done)
        self.stepper.network.train()
        total = len(self.sampler.batches)
        first = current.batches_done
        bar = progress(None, f"Epoch {self.epoch}", total=total, initial=first, unit="steps", leave=in_notebook())
        with bar:
            since = time.perf_counter()
            for batch in self.batches():
                if self._validation_is_due():
                    self._validate_within_epoch()
                    since = time.perf_counter()
                line = self.take_step(batch, since)
                bar.details = self._details(line, (time.perf_counter() - started) / (current.batches_done - first))
                bar.set_postfix(loss=f"{current.losses['total']:.3f}", refresh=False)
                bar.update()
                self._after_step(line, on_step)
                since = time.perf_counter()
        seconds = time.perf_counter() - started
        took = f"{seconds:.0f} s, {self.waited / seconds:.1%} of it waiting for data"
        if skipped := self.unreadable.total:
            took += f"; {skipped:,} unreadable images skipped"
        log.info("Epoch %d: %s; learning rate %.3g; %s", self.epoch, _named(current.losses), current.rates[0], took)
        return seconds

    def _details(self, line: StepLine, seconds_a_step: float) -> str:
        """Gives the rest of a line of progress: the epoch's mean losses so far, the learning rate and the speed."""
        steps_left = max(0, self.settings.num_epoches * self.steps_per_epoch - self.step)
        return (
            f" ({Progress.format_interval(steps_left * seconds_a_step)} left in the run); "
            f"{_named(self.current.losses)}; learning rate {line['lr'][0]:.3g}; "
            f"{self.settings.batch_size / seconds_a_step:,.1f} pairs a second"
        )

    def take_step(self, batch: Features, since: float) -> StepLine:
        """Makes one update. `since` is when the wait for this batch began, by `time.perf_counter`."""
        settings = self.settings
        current = self.current
        rates = self._rates()
        if self.adapted:
            settings = settings.replace(**{settings.adapt_setting: self.adapted.value})
        weights = current.pair_weights
        batch["weight"] = torch.ones(len(batch["index"])) if weights is None else weights[batch["index"]]
        losses = self.stepper.gradients(batch, self.step, self.step / self.steps_per_epoch, settings)
        self._updating = True
        self.stepper.update()
        self.average.update(self.step)
        if settings.scheduler in PER_STEP:
            self._step_scheduler()
        self.step += 1
        current.batches_done += 1
        current.loss_sums = {name: current.loss_sums.get(name, 0) + value for name, value in losses.items()}
        self._updating = False
        return StepLine(
            epoch=self.epoch,
            step=self.step,
            lr=rates,
            loss=losses,
            gradient_norm=self.stepper.gradient_norm if math.isfinite(self.stepper.gradient_norm) else None,
            pairs_per_second=round(settings.batch_size / (time.perf_counter() - since), 2),
        )

    def _after_step(self, line: StepLine, on_step: OnStep) -> None:
        """Records, logs and saves, as often as each is due."""
        if self.step % max(1, self.steps_per_epoch // CURVE_POINTS) == 0 and distributed.is_writer():
            self.writer.add_step(line)
        if self.step % self.settings.ckpt_steps == 0:
            self._save(LAST)
        if on_step and distributed.is_writer():
            on_step(deepcopy(line))

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _step_scheduler(self, *metric: Any) -> None:
        # PyTorch warns if the optimizer has not stepped yet. That is as it should be when a run resumes at an epoch's
        # end, or when fp16's first update overflows.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self.scheduler.step(*metric)

    def _feature_pass(self, *, images_only: bool = False) -> Iterator[Features]:
        """Yields the features of every training pair, for `Model.pair_weights`."""
        self.sampler.set_epoch(self.epoch, feature_pass=True)
        self.model.eval()
        for batch in progress(self.batches(), "Scoring the training pairs", total=len(self.sampler)):
            yield self.stepper.features(batch, images_only=images_only)

    def batches(self) -> Iterator[Features]:
        """Yields the loader's batches. A run can be saved only between two, so signals and bad images stop it here."""
        batches = iter(self.loader)
        while True:
            started = time.perf_counter()
            batch = None
            fault = ""
            try:
                batch = next(batches, None)
            except UserError as error:  # a worker wraps the message in its traceback
                fault = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
            self.waited += time.perf_counter() - started
            signal_number, failed = distributed.largest(self.signals[0] if self.signals else 0, len(fault))
            if failed:
                raise UserError(f"{max(distributed.gather_objects(fault))} {self._pause(for_repairs=True)}")
            if signal_number:
                raise Interrupted(f"Stopped by {signal.Signals(signal_number).name}. {self._pause()}", signal_number)
            if batch is None:
                return
            if too_many := self.unreadable.count(batch):
                raise UserError(f"{too_many} {self._pause(for_repairs=True)}")
            yield batch

    def _pause(self, *, for_repairs: bool = False) -> str:
        """Saves the run, and gives the sentence that says how to go on. `for_repairs` lets its images be replaced."""
        if for_repairs:
            del self.record["images_digest"]
        if self.writer.replacing and not self.step:
            return "Nothing was trained yet, so the earlier run is still in its folder."
        self._save(LAST)
        flag = "--resume in place of --overwrite" if self.settings.overwrite else "--resume"
        return f"The run is saved at step {self.step}: the same command with {flag} goes on from there."

    def _validate(self) -> ScoredSplit:
        assert self.validation
        encoder = TorchEncoder(self.model)
        rerank_weight = self.settings.rerank_weight if self.settings.reranking else None
        distributed.share_buffers(self.model)
        try:
            with self.average.applied():
                evaluation = evaluate(encoder, *self.validation, rerank_weight)
                if evaluation.split.name == "val":  # each checkpoint is saved with the limits for its own weights
                    self.model.parts["verdict_limits"] = fitted_limits(evaluation, encoder)._asdict()
        except UnreadableImage as error:
            raise UserError(f"{error} {self._pause(for_repairs=True)}") from None
        evaluation.result["selected_on"] = self.settings.select_on
        if self.validated_on:
            evaluation.result["validated_on"] = self.validated_on
        log.info("%s", describe(evaluation.result))
        return evaluation

    def _validate_start(self) -> None:
        """Lets the starting model compete for the best, since training can harm a model that is good already."""
        log.info("Before training:")
        evaluation = self._validate()
        self._select(evaluation)
        self.record["before_training"] = evaluation.result
        distributed.on_writer(lambda: self.writer.keep_start(self.model, self.state()))

    def _validation_is_due(self) -> bool:
        """Whether `--eval_steps` is due. Asked before a step, it is the same in a resumed run as in an unbroken one."""
        every = self.settings.eval_steps
        done = any(validation["step"] == self.step for validation in self.current.validations[-1:])
        return bool(every and self.current.batches_done and self.step % every == 0 and not done)

    def _validate_within_epoch(self) -> None:
        log.info("Epoch %d, step %d:", self.epoch, self.step)
        evaluation = self._validate()
        self.current.validations.append({"step": self.step, "val": _brief(evaluation.result)})
        if self.settings.select_on != "last" and self._select(evaluation):
            self._save(BEST, LAST)
        self.stepper.network.train()

    def _select(self, evaluation: ScoredSplit | None) -> bool:
        """Makes the present model the best one, if it beats that."""
        score = selection_score(self.settings, self.epoch, evaluation.result if evaluation else None)
        if self.best and score <= self.best["score"]:
            return False
        with self.average.applied():
            summary = evaluation.summary() if evaluation else None
        self.best = {"score": score, "epoch": self.epoch, "step": self.step, "evaluation": summary}
        return True

    def _finish_epoch(self, evaluation: ScoredSplit | None) -> None:
        """Records the epoch, selects, steps the schedules that move once an epoch, and saves."""
        settings = self.settings
        losses = self.current.losses
        result = _brief(evaluation.result) if evaluation else None
        line = EpochLine(epoch=self.epoch, step=self.step, lr=self.current.rates, loss=losses, val=result)
        if skipped := self.unreadable.total:
            line["skipped_images"] = skipped
        if self.current.validations:
            line["val_steps"] = self.current.validations
        self._updating = True
        files = [BEST] if self._select(evaluation) else []
        if self.best and result and settings.select_on != "last":
            score = f"{HEADERS[settings.select_metric]} {self.best['score'][0]:.2f}"
            where = f"in epoch {self.best['epoch']}" if self.best["step"] else "before training"
            log.info("Best so far: %s, %s", score, where)
        if settings.save_every and (self.epoch + 1) % settings.save_every == 0:
            files.append(Path(f"{self.epoch}.pth.tar"))

        watched = {"loss": losses["total"], **(result["t2i"] if result else {})}
        if self.adapted:
            cast(dict[str, object], line)[settings.adapt_setting] = self.adapted.value
            self.adapted.step(watched[settings.adapt_metric])
            log.info("%s is now %g", settings.adapt_setting, self.adapted.value)
        if isinstance(self.scheduler, RateOnPlateau):
            self._step_scheduler(watched[settings.plateau_metric])
        elif settings.scheduler not in PER_STEP:
            self._step_scheduler()
        self.history.append(line)
        self.epoch += 1
        self.current = EpochState()
        # last.pth.tar is written after the others. If the run is killed in between, it resumes from the earlier
        # last.pth.tar, and writes the others again.
        self._save(*files, LAST)
        self._updating = False

    def state(self) -> TrainingState:
        """Collects everything but the weights that the run needs in order to go on from here."""
        return TrainingState(
            epoch=self.epoch - 1,
            step=self.step,
            current=self.current,
            best=self.best,
            history=self.history,
            average=self.average.state_dict(),
            initial=self.average.initial,
            refitted=self.average.refitted,
            optimizer=self.optimizer.state_dict(),
            scheduler=self.scheduler.state_dict(),
            adapted=self.adapted.state_dict() if self.adapted else None,
            scaler=self.stepper.scaler.state_dict(),
            group_names=self.group_names,
        )

    def _restore(self, saved: TrainingState) -> None:
        self.average.load_state_dict(saved.average, saved.initial)
        self.average.set_refitted(saved.refitted)
        if saved.scaler:
            self.stepper.scaler.load_state_dict(saved.scaler)
        if self.adapted and saved.adapted:
            self.adapted.load_state_dict(saved.adapted)
        if isinstance(self.scheduler, RateOnPlateau):  # the other schedules keep no state of their own
            self.scheduler.load_state_dict(saved.scheduler)

    def _save(self, *files: Path) -> None:
        distributed.on_writer(lambda: self.writer.save(files, self.model, self.state()))


def _brief(result: Result) -> Result:
    """Copies a result without the long lists that only a comparison needs."""
    return cast(Result, {name: value for name, value in result.items() if name != "per_identity"})


def _named(losses: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in losses.items())

"""The schedules of the rate, and that of a loss setting. docs/schedules.md has their formulas."""

import math
import operator
import warnings

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, MultiStepLR, StepLR
from torch.optim.optimizer import StateDict

from tbps.settings import ABSOLUTE_WARMUP, PER_STEP, Settings
from tbps.utils import UserError

CHANGES = {"reduce": operator.sub, "add": operator.add, "multi": operator.mul, "div": operator.truediv}


def ramp(settings: Settings, time: float, length: float) -> float:
    """The factor of the rate at this `time` of a warm-up of this `length`."""
    if time >= length:
        return 1.0
    start = settings.warmup_factor
    return start if settings.warmup_type == "constant" else start + (1 - start) * time / length


def _half_cosine(share: float) -> float:
    return (1 + math.cos(math.pi * min(share, 1))) / 2


def _annealed(settings: Settings, time: int, warmup: float, total: int, floor: float) -> float:
    if time < warmup:
        return ramp(settings, time, warmup)
    return floor + (1 - floor) * _half_cosine((time - warmup) / max(total - warmup, 1))


def _decayed(settings: Settings, epoch: int) -> float:
    decay = settings.epoches_decay
    ratio = settings.lr_decay_ratio
    if settings.lr_decay_type == "fixed":
        return 1.0
    if settings.scheduler == "cosine":
        return _half_cosine(epoch / settings.num_epoches)
    if settings.scheduler == "single_step" or (settings.scheduler == "step" and len(decay) == 1):
        return ratio ** (epoch // (decay[-1] if decay[-1] > 0 else settings.num_epoches))
    return ratio ** sum(milestone <= epoch for milestone in decay)


def _factor_at_epoch(settings: Settings, epoch: int, base_rate: float, floor: float) -> float:
    warmup = int(settings.warmup_epochs)
    if settings.scheduler == "annealed_cosine":
        return _annealed(settings, epoch, warmup, settings.num_epoches, floor)
    if settings.scheduler not in ABSOLUTE_WARMUP:
        return max(ramp(settings, epoch, warmup) * _decayed(settings, epoch), floor if epoch >= warmup else 0)
    if epoch < warmup:
        is_absolute = settings.warmup_type == "constant" or epoch == 0
        return settings.warmup_lr / (base_rate or 1) if is_absolute else epoch / warmup
    if settings.warmup_recount:
        return max(_decayed(settings, epoch - warmup), floor)
    return max(_decayed(settings, epoch) / (_decayed(settings, warmup) or 1), floor)


def _factor_at_step(settings: Settings, step: int, steps_per_epoch: int, floor: float) -> float:
    total = settings.max_iters or steps_per_epoch * settings.num_epoches
    warmup = settings.warmup_iters or steps_per_epoch * settings.warmup_epochs
    if settings.scheduler == "constant_lr":
        return 1.0
    if settings.scheduler == "annealed_cosine_lr":
        return _annealed(settings, step, warmup, total, floor)

    since_warmup = max(0, min(step, total) - warmup)
    if settings.scheduler == "warmup_cosine_lr":
        shape = _half_cosine(step / total)
    elif settings.scheduler == "warmup_exp_decay_lr":
        shape = settings.lr_decay_ratio ** (since_warmup // max(1, int(settings.cycle_epochs * steps_per_epoch)))
    else:
        shape = 1 - (since_warmup // steps_per_epoch) / max(1, (total - warmup) // steps_per_epoch)
    return max(ramp(settings, step, warmup) * shape, floor if step > warmup else 0)


def scheduler_for(optimizer: Optimizer, settings: Settings, steps_per_epoch: int, epoch: int, step: int) -> LRScheduler:
    """Builds the rate's scheduler, as it stands at this epoch and step."""
    for group in optimizer.param_groups:  # a restored optimizer has left its base rates
        group["lr"] = group.setdefault("initial_lr", group["lr"])
    if settings.scheduler == "plateau":
        return RateOnPlateau(optimizer, settings)
    base_rates = [group["lr"] for group in optimizer.param_groups]
    floor = settings.end_lr / (base_rates[0] or 1)
    if settings.scheduler in PER_STEP:
        if not steps_per_epoch:
            raise UserError(f"--scheduler {settings.scheduler} moves each step: give lr_scheduler steps_per_epoch.")
        return LambdaLR(optimizer, lambda now: _factor_at_step(settings, now, steps_per_epoch, floor), step - 1)
    if settings.scheduler != "step" or settings.lr_decay_type == "fixed" or settings.warmup_epochs or floor:
        curves = [lambda now, rate=rate: _factor_at_epoch(settings, now, rate, floor) for rate in base_rates]
        return LambdaLR(optimizer, curves, epoch - 1)  # type: ignore[arg-type]
    decay = settings.epoches_decay
    ratio = settings.lr_decay_ratio
    scheduler = StepLR(optimizer, decay[0], ratio) if len(decay) == 1 else MultiStepLR(optimizer, decay, ratio)
    with warnings.catch_warnings(action="ignore"):  # of stepping before the optimizer has
        for _ in range(epoch):
            scheduler.step()
    return scheduler


# The schedules that answer to a metric


def _gain(metric_name: str, value: float, reference: float) -> float:
    return reference - value if metric_name == "loss" else value - reference


class RateOnPlateau(LRScheduler):
    """Lowers the rate when the metric stalls, by Paddle's rule. Unlike PyTorch's, it ignores it while cooling down."""

    def __init__(self, optimizer: Optimizer, settings: Settings) -> None:
        self.settings = settings
        self.best: float | None = None
        self.scale = 1.0
        self.bad_epochs = self.cooling = 0
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        factor = self.scale * ramp(self.settings, self.last_epoch, self.settings.warmup_epochs)
        return [rate * factor for rate in self.base_lrs]

    def step(self, metric: float | None = None) -> None:
        if metric is not None and self.last_epoch >= self.settings.warmup_epochs:
            self._watch(metric)
        super().step()

    def _watch(self, metric: float) -> None:
        settings = self.settings
        if self.cooling:
            self.cooling -= 1
            return
        margin = settings.plateau_threshold * (abs(self.best or 0) if settings.plateau_threshold_mode == "rel" else 1)
        if self.best is None or _gain(settings.plateau_metric, metric, self.best) > margin:
            self.best = metric
            self.bad_epochs = 0
        else:
            self.bad_epochs += 1
        if self.bad_epochs > settings.plateau_patience:
            self.bad_epochs = 0
            self.cooling = settings.plateau_cooldown
            base = float(self.base_lrs[0])
            lower = max(self.scale * settings.lr_decay_ratio, settings.end_lr / base)
            if (self.scale - lower) * base > 1e-8:
                self.scale = lower

    def state_dict(self) -> StateDict:
        return {name: value for name, value in super().state_dict().items() if name != "settings"}

    def load_state_dict(self, state_dict: StateDict) -> None:
        super().load_state_dict(state_dict)
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate


class SettingOnPlateau:
    """Moves a loss setting when the metric stalls.

    By DI-engine's rule, each epoch is compared with the one before, and a run starts in cool-down.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.value: float = getattr(settings, settings.adapt_setting)
        self.previous: float | None = None
        self.bad_epochs = 0
        self.cooling = settings.adapt_cooldown

    def step(self, metric: float) -> None:
        """Takes an epoch's metric, and may change `value`."""
        settings = self.settings
        better = self.previous is None or _gain(settings.adapt_metric, metric, self.previous) > settings.adapt_threshold
        self.previous = metric
        self.bad_epochs = 0 if better or self.cooling else self.bad_epochs + 1
        self.cooling = max(0, self.cooling - 1)
        if self.bad_epochs > settings.adapt_patience:
            self.bad_epochs = 0
            self.cooling = settings.adapt_cooldown
            low, high = settings.adapt_range
            # No loss setting makes sense below 0, whatever the range.
            self.value = min(max(CHANGES[settings.adapt_change](self.value, settings.adapt_factor), low, 0.0), high)

    def state_dict(self) -> dict[str, float | None]:
        """The value and the counters, for a checkpoint."""
        return {name: value for name, value in vars(self).items() if name != "settings"}

    def load_state_dict(self, state_dict: dict[str, float | None]) -> None:
        """Restores the value and the counters."""
        vars(self).update(state_dict)

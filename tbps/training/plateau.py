"""The schedules that answer to a metric: the rate's, and a loss setting's."""

import operator

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tbps.settings import Settings
from tbps.training.schedules import ramp, rewind
from tbps.utils.aliases import Plain

CHANGES = {"reduce": operator.sub, "add": operator.add, "multi": operator.mul, "div": operator.truediv}


def _gain(metric_name: str, value: float, reference: float) -> float:
    return reference - value if metric_name == "loss" else value - reference


class RateOnPlateau(LRScheduler):
    """Paddle's rule. Unlike PyTorch's, it ignores the metric while it cools down."""

    def __init__(self, optimizer: Optimizer, settings: Settings) -> None:
        self.settings = settings
        self.best: float | None = None
        self.scale, self.bad_epochs, self.cooling = 1.0, 0, 0
        rewind(optimizer)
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
            self.best, self.bad_epochs = metric, 0
        else:
            self.bad_epochs += 1
        if self.bad_epochs > settings.plateau_patience:
            self.bad_epochs, self.cooling = 0, settings.plateau_cooldown
            base = float(self.base_lrs[0])
            lower = max(self.scale * settings.lr_decay_ratio, settings.end_lr / base)
            if (self.scale - lower) * base > 1e-8:
                self.scale = lower

    def state_dict(self) -> Plain:
        return {name: value for name, value in super().state_dict().items() if name != "settings"}

    def load_state_dict(self, state_dict: Plain) -> None:
        super().load_state_dict(state_dict)
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate


class SettingOnPlateau:
    """DI-engine's rule: each epoch is compared with the one before, and a run starts in cool-down."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.value: float = getattr(settings, settings.adapt_setting)
        self.previous: float | None = None
        self.bad_epochs, self.cooling = 0, settings.adapt_cooldown

    def step(self, metric: float) -> None:
        """Takes an epoch's metric, and may change `value`."""
        settings = self.settings
        better = self.previous is None or _gain(settings.adapt_metric, metric, self.previous) > settings.adapt_threshold
        self.previous, self.bad_epochs = metric, 0 if better or self.cooling else self.bad_epochs + 1
        self.cooling = max(0, self.cooling - 1)
        if self.bad_epochs > settings.adapt_patience:
            self.bad_epochs, self.cooling = 0, settings.adapt_cooldown
            low, high = settings.adapt_range
            # No loss setting makes sense below 0, whatever the range.
            self.value = min(max(CHANGES[settings.adapt_change](self.value, settings.adapt_factor), low, 0.0), high)

    def state_dict(self) -> Plain:
        """The value and the counters, for a checkpoint."""
        return {name: value for name, value in vars(self).items() if name != "settings"}

    def load_state_dict(self, state_dict: Plain) -> None:
        """Restores them."""
        vars(self).update(state_dict)

"""The schedules that are functions of the epoch or the step. docs/schedules.md has their formulas."""

import math
import warnings
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, MultiStepLR, StepLR

from tbps.settings import ABSOLUTE_WARMUP, PER_STEP, Settings
from tbps.utils.errors import UserError

Curve = Callable[[int], float]  # from the epoch or step to a factor of the base rate


def ramp(settings: Settings, time: float, length: float) -> float:
    """The warm-up's factor."""
    if time >= length:
        return 1.0
    start = settings.warmup_factor
    return start if settings.warmup_type == "constant" else start + (1 - start) * time / length


def _half_cosine(share: float) -> float:
    return (1 + math.cos(math.pi * min(share, 1))) / 2


def _annealed(settings: Settings, warmup: float, total: int, floor: float) -> Curve:
    def curve(time: int) -> float:
        if time < warmup:
            return ramp(settings, time, warmup)
        return floor + (1 - floor) * _half_cosine((time - warmup) / max(total - warmup, 1))

    return curve


def _epoch_shape(settings: Settings) -> Curve:
    decay, ratio = settings.epoches_decay, settings.lr_decay_ratio
    if settings.lr_decay_type == "fixed":
        return lambda epoch: 1.0
    if settings.scheduler == "cosine":
        return lambda epoch: _half_cosine(epoch / settings.num_epoches)
    if settings.scheduler == "single_step" or (settings.scheduler == "step" and len(decay) == 1):
        return lambda epoch: ratio ** (epoch // (decay[-1] if decay[-1] > 0 else settings.num_epoches))
    return lambda epoch: ratio ** sum(milestone <= epoch for milestone in decay)


def _per_epoch(settings: Settings, base_rate: float, floor: float) -> Curve:
    warmup, shape = int(settings.warmup_epochs), _epoch_shape(settings)
    if settings.scheduler == "annealed_cosine":
        return _annealed(settings, warmup, settings.num_epoches, floor)
    if settings.scheduler not in ABSOLUTE_WARMUP:
        return lambda epoch: max(ramp(settings, epoch, warmup) * shape(epoch), floor if epoch >= warmup else 0)

    def curve(epoch: int) -> float:
        if epoch >= warmup:
            factor = shape(epoch - warmup) if settings.warmup_recount else shape(epoch) / (shape(warmup) or 1)
            return max(factor, floor)
        if settings.warmup_type == "constant" or epoch == 0:
            return settings.warmup_lr / (base_rate or 1)
        return epoch / warmup

    return curve


def _per_step(settings: Settings, steps_per_epoch: int, floor: float) -> Curve:
    total = settings.max_iters or steps_per_epoch * settings.num_epoches
    warmup = settings.warmup_iters or steps_per_epoch * settings.warmup_epochs
    if settings.scheduler == "constant_lr":
        return lambda step: 1.0
    if settings.scheduler == "annealed_cosine_lr":
        return _annealed(settings, warmup, total, floor)

    def milestones(step: int, spacing: int) -> int:
        return max(0, int((min(step, total) - warmup) // spacing))

    def shape(step: int) -> float:
        if settings.scheduler == "warmup_cosine_lr":
            return _half_cosine(step / total)
        if settings.scheduler == "warmup_exp_decay_lr":
            return settings.lr_decay_ratio ** milestones(step, max(1, int(settings.cycle_epochs * steps_per_epoch)))
        return 1 - milestones(step, steps_per_epoch) / max(1, milestones(total, steps_per_epoch))

    return lambda step: max(ramp(settings, step, warmup) * shape(step), floor if step > warmup else 0)


def rewind(optimizer: Optimizer) -> list[float]:
    """Puts each group back to its base rate, which a restored optimizer has left, and returns those rates."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"])
    return [group["lr"] for group in optimizer.param_groups]


def build_schedule(
    optimizer: Optimizer, settings: Settings, steps_per_epoch: int, epoch: int, step: int
) -> LRScheduler:
    """The scheduler as it stands at this epoch or step."""
    base_rates = rewind(optimizer)
    floor = settings.end_lr / (base_rates[0] or 1)
    if settings.scheduler in PER_STEP:
        if not steps_per_epoch:
            raise UserError(f"--scheduler {settings.scheduler} moves each step: give lr_scheduler steps_per_epoch.")
        return LambdaLR(optimizer, _per_step(settings, steps_per_epoch, floor), step - 1)
    if settings.scheduler != "step" or settings.lr_decay_type == "fixed" or settings.warmup_epochs or floor:
        return LambdaLR(optimizer, [_per_epoch(settings, rate, floor) for rate in base_rates], epoch - 1)
    decay, ratio = settings.epoches_decay, settings.lr_decay_ratio
    scheduler = StepLR(optimizer, decay[0], ratio) if len(decay) == 1 else MultiStepLR(optimizer, decay, ratio)
    with warnings.catch_warnings(action="ignore"):  # of stepping before the optimizer has
        for _ in range(epoch):
            scheduler.step()
    return scheduler

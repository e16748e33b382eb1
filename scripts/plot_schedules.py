"""Draws the manual's picture of the schedules: python scripts/plot_schedules.py docs/images/schedules.png"""

import sys
from typing import Any

import torch
from matplotlib.figure import Figure

from tbps.config import lr_scheduler
from tbps.settings import PER_STEP, resolve
from tbps.training.schedules import RateOnPlateau, SettingOnPlateau

EPOCHS, STEPS = 30, 10
LOSSES = [max(1.0, 3 - epoch / 4) for epoch in range(EPOCHS)]  # flat from epoch 8
WARM = {"warmup_epochs": 4}
FAMILIES: dict[str, dict[str, dict[str, Any]]] = {
    "1. --epoches_decay": {
        "8": {"epoches_decay": "8", "lr_decay_ratio": 0.5},
        "12_22": {"epoches_decay": "12_22", "lr_decay_ratio": 0.3},
        "18, with a warm-up": {"epoches_decay": "18", **WARM},
    },
    "2. Per epoch": {
        "single_step": {"scheduler": "single_step", "epoches_decay": "8", "lr_decay_ratio": 0.5, **WARM},
        "multi_step, constant warm-up": {
            "scheduler": "multi_step",
            "epoches_decay": "12_22",
            "warmup_type": "constant",
            **WARM,
        },
        "cosine": {"scheduler": "cosine", **WARM},
        "annealed_cosine": {"scheduler": "annealed_cosine", **WARM},
    },
    "3. Per step, --end_lr 0.1": {
        kind: {"scheduler": kind, "end_lr": 0.1, "cycle_epochs": 5, "lr_decay_ratio": 0.5, **WARM} for kind in PER_STEP
    },
    "4 and 5. The loss is flat from epoch 8": {
        "plateau": {"scheduler": "plateau", "plateau_metric": "loss", "plateau_patience": 4, "lr_decay_ratio": 0.5},
        "lambda_cont": {"adapt_setting": "lambda_cont", "lambda_cont": 0.8, "adapt_patience": 2, "adapt_factor": 0.1},
    },
}


def curve(flags: dict[str, Any]) -> list[float]:
    settings = resolve({"lr": 1, "num_epoches": EPOCHS} | flags)
    optimizer = torch.optim.SGD([torch.zeros(1)], settings.lr)
    scheduler = lr_scheduler(optimizer, settings, steps_per_epoch=STEPS)
    adapted = SettingOnPlateau(settings) if settings.adapt_setting else None
    values = []
    for step in range(EPOCHS * STEPS):
        values.append(adapted.value if adapted else optimizer.param_groups[0]["lr"])
        optimizer.step()
        ends_epoch, watcher = step % STEPS == STEPS - 1, scheduler if isinstance(scheduler, RateOnPlateau) else adapted
        if watcher and ends_epoch:
            watcher.step(LOSSES[step // STEPS])
        elif ends_epoch or settings.scheduler in PER_STEP:
            scheduler.step()
    return values


if __name__ == "__main__":
    figure = Figure((11, 6.5), layout="constrained")
    for axes, (title, cases) in zip(figure.subplots(2, 2).flat, FAMILIES.items(), strict=True):
        for label, flags in cases.items():
            axes.plot([step / STEPS for step in range(EPOCHS * STEPS)], curve(flags), label=label)
        axes.set(title=title, xlabel="epoch", ylabel="rate, with --lr 1")
        axes.legend(fontsize="small")
    figure.savefig(sys.argv[1], dpi=80)

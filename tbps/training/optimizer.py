"""The optimizer, and the moving average of the weights."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn, optim

from tbps.settings import Settings


def build_optimizer(groups: list[dict[str, Any]], settings: Settings) -> optim.Optimizer:
    """The optimizer that `--optimizer` names."""
    if settings.optimizer in ("adam", "adamw"):
        adam = optim.AdamW if settings.optimizer == "adamw" else optim.Adam
        return adam(groups, settings.lr, (settings.adam_alpha, settings.adam_beta), settings.epsilon, fused=True)
    if settings.optimizer == "sgd":
        return optim.SGD(groups, settings.lr, momentum=settings.adam_alpha)
    others: dict[str, Any] = {"rmsprop": optim.RMSprop, "adadelta": optim.Adadelta, "adagrad": optim.Adagrad}
    return others[settings.optimizer](groups, settings.lr, eps=settings.epsilon)


class WeightAverage:
    """An exponential moving average of the trainable parameters. With a decay of 0 it holds nothing."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.decay = decay
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad and decay}
        self.values = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Moves the average toward the weights, after an update."""
        decay = min(self.decay, (1 + step) / (10 + step))  # a young average forgets the initial weights fast
        for name, parameter in self.parameters.items():
            self.values[name].lerp_(parameter, 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Meanwhile, the model has the averaged weights."""
        trained = {name: parameter.data for name, parameter in self.parameters.items()}
        for name, parameter in self.parameters.items():
            parameter.data = self.values[name]
        try:
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = trained[name]

    def state_dict(self) -> dict[str, Tensor]:
        """The averaged parameters, by name."""
        return self.values

    def load_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        """Restores them."""
        for name, value in self.values.items():
            value.copy_(state_dict[name])


def group_names(model: nn.Module, optimizer: optim.Optimizer) -> list[str]:
    """What each parameter group holds, such as "image + text, block 11", for the report."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    words = {"image_model": "image", "language_model": "text"}
    described = []
    for group in optimizer.param_groups:
        members = [names.get(parameter, "") for parameter in group["params"]]
        text = " + ".join(dict.fromkeys(words.get(name.partition(".")[0], "heads") for name in members))
        blocks = {match[1] if (match := re.search(r"_model\.layers\.(\d+)\.", name)) else "" for name in members}
        if len(blocks) == 1 and "" not in blocks:
            text += f", block {blocks.pop()}"
        described.append(f"{text}, biases" if all(name.endswith("bias") for name in members) else text)
    return described

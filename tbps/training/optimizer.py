"""The optimizer, and the average of the weights that is scored."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn, optim

from tbps.models.checkpoint import Checkpoint
from tbps.models.model import TOWERS, Model
from tbps.settings import Settings
from tbps.utils import log, refusing


def optimizer_for(model: Model, resumed: Checkpoint | None = None, extra: Iterable[Tensor] = ()) -> optim.Optimizer:
    """Builds the model's optimizer, with the state it had in `resumed`. `extra` parameters join the first group."""
    groups = model.parameter_groups()
    groups[0]["params"] += extra
    optimizer = _named_optimizer([dict(group) for group in groups], model.settings)
    if resumed and resumed.training:
        fix = "Use the losses, `param` and `param2` that it was saved with."
        with refusing(f"The optimizer in {resumed.path} is for other parameters", fix, ValueError):
            optimizer.load_state_dict(resumed.training.optimizer)
    elif resumed:
        log.warning(
            "%s wrote %s: its weights and epoch are taken, with a fresh optimizer", resumed.written_by, resumed.path
        )
    return optimizer


def _named_optimizer(groups: list[dict[str, object]], settings: Settings) -> optim.Optimizer:
    if settings.optimizer in ("adam", "adamw"):
        adam = optim.AdamW if settings.optimizer == "adamw" else optim.Adam
        return adam(groups, settings.lr, (settings.adam_alpha, settings.adam_beta), settings.epsilon, fused=True)
    if settings.optimizer == "sgd":
        return optim.SGD(groups, settings.lr, momentum=settings.adam_alpha)
    others = {"rmsprop": optim.RMSprop, "adadelta": optim.Adadelta, "adagrad": optim.Adagrad}
    return others[settings.optimizer](groups, settings.lr, eps=settings.epsilon)


class WeightAverage:
    """The trainable parameters as they are scored. If `decay` and `initial_share` are both 0, it holds nothing.

    `decay` makes it an exponential moving average. `initial_share` mixes in the weights that the towers started with,
    which keeps what they knew of other cameras and other wordings (WiSE-FT: Wortsman et al., 2022).
    """

    def __init__(self, model: nn.Module, decay: float, initial_share: float = 0.0) -> None:
        self.model = model
        self.decay = decay
        self.initial_share = initial_share
        self.refitted: dict[str, Tensor] = {}  # tensors that were fitted to the average, and hold until it moves
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.initial = {
            name: parameter.detach().clone()
            for name, parameter in trainable.items()
            if initial_share and name.startswith(TOWERS)  # a head starts at random
        }
        self.parameters = {name: parameter for name, parameter in trainable.items() if decay or name in self.initial}
        # Without a decay, the average follows from the present weights. It is then made only to be scored or saved.
        self.moving = {name: parameter.detach().clone() for name, parameter in self.parameters.items() if decay}

    def _mixed(self, name: str) -> Tensor:
        weight = self.parameters[name].detach()
        return weight.lerp(self.initial[name], self.initial_share) if name in self.initial else weight

    def update(self, step: int) -> None:
        """Moves the average toward the weights, after an update."""
        self.refitted = {}
        decay = min(self.decay, (1 + step) / (10 + step))  # a young average forgets the initial weights fast
        for name, average in self.moving.items():
            average.lerp_(self._mixed(name), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Gives the model the scored weights until the block ends."""
        scored = (self.moving or {name: self._mixed(name) for name in self.parameters}) | self.refitted
        own = self.model.state_dict(keep_vars=True)
        trained = {name: own[name].data for name in scored}
        for name, value in scored.items():
            own[name].data = value
        try:
            yield
        finally:
            for name, value in trained.items():
                own[name].data = value

    def set_refitted(self, tensors: dict[str, Tensor]) -> None:
        """Takes tensors that are scored in place of the model's own until the next update. Training never sees them."""
        own = self.model.state_dict()
        self.refitted = {name: torch.empty_like(own[name]).copy_(value) for name, value in tensors.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """Gives the averaged parameters by name. New ones go to the CPU, since a run also saves when a GPU is full."""
        return self.moving or {name: self._mixed(name).cpu() for name in self.parameters}

    def load_state_dict(self, state_dict: dict[str, Tensor], initial: dict[str, Tensor]) -> None:
        """Restores the average, and the `initial` weights of the run."""
        for name, value in self.moving.items():
            value.copy_(state_dict[name])
        for name, value in initial.items():
            self.initial[name].copy_(value)


def group_names(model: nn.Module, optimizer: optim.Optimizer) -> list[str]:
    """Says what each parameter group holds, such as "image + text, block 11", for the report."""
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

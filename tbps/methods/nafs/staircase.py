"""NAFS's image branch: a ResNet with two further branches that see shuffled horizontal stripes."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from tbps.models.cnn import Cnn
from tbps.settings import Settings
from tbps.utils.errors import UserError


def stripes(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """height // count rows each, the last taking the remainder."""
    rows = x.shape[2] // count
    return x.split([rows] * (count - 1) + [x.shape[2] - rows * (count - 1)], dim=2)


def pool(x: Tensor) -> Tensor:
    """Global average pooling, from [B, C, H, W] to [B, C]."""
    return x.permute(0, 2, 3, 1).mean((1, 2))  # in this order, the gradient stays channels-last


class Staircase(Cnn):
    """The ResNet's last two stages are its steps. The patch branch copies both, and the region branch the last."""

    def __init__(self, settings: Settings, *, branches: bool) -> None:
        if settings.image_model == "mobilenet_v2":
            raise UserError("--method nafs needs a ResNet. --image_model mobilenet_v2 works with --method cmpm.")
        super().__init__(settings, settings.staircase_stages)
        *self.trunk, self.middle, self.top = self.stages
        if self.top == "layer4":  # stride 1, so that the last map has a row for every 16 pixels, as layer3's has
            for module in self.get_submodule("layer4").modules():
                if isinstance(module, nn.Conv2d):
                    module.stride = (1, 1)
        self.parts = (settings.part2, settings.part3) if branches else ()
        if branches:
            if max(self.parts) > (rows := -(-settings.training_size[0] // 16)):
                raise UserError(
                    f"A training image has {rows} rows to cut at this size: lower --part2 and --part3 to that."
                )
            for branch, stage in (("branch2", self.middle), ("branch2", self.top), ("branch3", self.top)):
                self.add_module(f"{branch}_{stage}", deepcopy(self.get_submodule(stage)))

    def forward(self, images: Tensor, seed: int = 0) -> Tensor:
        """Pooled features [B, units, width]: global, patch stripes, region stripes. `seed` draws the permutations."""
        low = self.run(images, *self.trunk)
        middle = self.run(low, self.middle)
        units = [pool(self.run(middle, self.top))]
        if self.parts:
            generator = torch.Generator().manual_seed(seed)
            units += self._branch(low, self.parts[0], generator, f"branch2_{self.middle}", f"branch2_{self.top}")
            units += self._branch(middle, self.parts[1], generator, f"branch3_{self.top}")
        return torch.stack(units, dim=1)

    def _branch(self, x: Tensor, count: int, generator: torch.Generator, *stages: str) -> list[Tensor]:
        order = torch.randperm(count, generator=generator).tolist() if self.training else list(range(count))
        if order != sorted(order):
            cut = stripes(x, count)
            x = torch.cat([cut[stripe] for stripe in order], dim=2)
        pooled = [pool(stripe) for stripe in stripes(self.run(x, *stages), count)]
        return [pooled[order.index(stripe)] for stripe in range(count)]

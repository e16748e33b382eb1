"""NAFS's image branch: a ResNet with two further branches that see shuffled horizontal stripes."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from tbps.errors import UserError
from tbps.models.cnn import Cnn
from tbps.settings import Settings


def stripes(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """height // count rows each, the last taking the remainder."""
    rows = x.shape[2] // count
    return x.split([rows] * (count - 1) + [x.shape[2] - rows * (count - 1)], dim=2)


def pool(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).mean((1, 2))  # in this order, the gradient stays channels-last


class Staircase(Cnn):
    layer3: nn.Sequential
    layer4: nn.Sequential

    def __init__(self, settings: Settings, *, branches: bool) -> None:
        if settings.image_model == "mobilenet_v2":
            raise UserError("--method nafs needs a ResNet. --image_model mobilenet_v2 works with --method cmpm.")
        super().__init__(settings)
        for module in self.layer4.modules():
            if isinstance(module, nn.Conv2d):
                module.stride = (1, 1)
        self.parts = (settings.part2, settings.part3) if branches else ()
        if branches:
            if max(self.parts) > (rows := -(-settings.image_size[0] // 16)):
                raise UserError(
                    f"At this --image_size there are {rows} rows to cut: lower --part2 and --part3 to that."
                )
            self.branch2_layer3, self.branch2_layer4 = deepcopy(self.layer3), deepcopy(self.layer4)
            self.branch3_layer4 = deepcopy(self.layer4)

    def forward(self, images: Tensor, seed: int = 0) -> Tensor:
        """Pooled features [B, units, width]: global, patch stripes, region stripes. `seed` draws the permutations."""
        x2 = self.run(images, "conv1", "bn1", "relu", "maxpool", "layer1", "layer2")
        x3 = self.run(x2, "layer3")
        units = [pool(self.run(x3, "layer4"))]
        if self.parts:
            generator = torch.Generator().manual_seed(seed)
            units += self._branch(x2, self.parts[0], generator, "branch2_layer3", "branch2_layer4")
            units += self._branch(x3, self.parts[1], generator, "branch3_layer4")
        return torch.stack(units, dim=1)

    def _branch(self, x: Tensor, count: int, generator: torch.Generator, *stages: str) -> list[Tensor]:
        order = torch.randperm(count, generator=generator).tolist() if self.training else list(range(count))
        if order != sorted(order):
            cut = stripes(x, count)
            x = torch.cat([cut[stripe] for stripe in order], dim=2)
        pooled = [pool(stripe) for stripe in stripes(self.run(x, *stages), count)]
        return [pooled[order.index(stripe)] for stripe in range(count)]

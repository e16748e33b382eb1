"""LoRA (Hu et al., 2022) as a plug-in: the towers stay as they are, and two small matrices change each attention.

tbps train --plugin examples/lora.py --recipe best --method lora --frozen_text_layers 0 --lr 5e-4 --image_dir DATA
"""

import torch
from torch import Tensor, nn

import tbps
from tbps.methods.phrases import PhraseModel
from tbps.models.pretrained import PretrainedParts


class LoraOptions(tbps.Options):
    lora_rank: int = tbps.setting(8, "rank of each change to a weight", ge=1, shape=True)


class LowRankChange(nn.Module):
    """Adds up @ down to a layer's weight. It starts at zero."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(rank, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.down.T @ self.up.T


def add_change(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + layer.get_submodule("lora")(inputs[0])


@tbps.register_method("lora", options=LoraOptions)
class Lora(PhraseModel):
    """Only the changes are trained. They are saved with the towers."""

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        blocks = [*self.image_model.blocks(), *self.language_model.blocks()]
        adapted = [block for block in blocks if block.self_attn.q_proj.weight.requires_grad]  # those not frozen
        self.requires_grad_(False)
        for layer in (layer for block in adapted for layer in (block.self_attn.q_proj, block.self_attn.v_proj)):
            layer.lora = LowRankChange(layer, self.settings.lora_rank)
            layer.register_forward_hook(add_change)

"""The towers of a model that is published for open_clip, behind the interface of those in `towers`."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from tbps.models.kernels import band_means
from tbps.models.towers import TowerOutput
from tbps.utils import Plain, UserError, refusing, require

if TYPE_CHECKING:
    from open_clip import CustomTextCLIP

KIND = "open_clip"
CONFIG = "open_clip_config.json"
WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
CLEANING = {"canonicalize": "canonical", "lower": "lower", "whitespace": "whitespace"}  # its names, and ours
TIMM_TRANSFORMERS = ("vit_", "eva")  # these have to be told that the size of an image may vary


def described(config: Plain, name: str) -> Plain:
    """Adds the keys that a transformers model has to the content of `CONFIG`. Refuses what cannot be built."""
    model = config["model_cfg"]
    text = model.get("text_cfg", {})
    followed = {"clean", "strip_sep_token"} if text.get("hf_tokenizer_name") else set()
    unsupported = {
        "it is not just an image tower and a text tower": "multimodal_cfg" in model or "vision_cfg" not in model,
        "its text tower is another model of the hub": "hf_model_name" in text,
        "its tokenizer is of another kind": bool(text.get("tokenizer_type") or text.get("tokenizer_mode")),
        "its tokenizer has other options": bool(text.get("tokenizer_kwargs", {}).keys() - followed),
    }
    if reason := next((reason for reason, is_so in unsupported.items() if is_so), ""):
        raise UserError(f"tbps cannot use open_clip's {name}: {reason}. Choose another --backbone.")
    sizes = {"max_position_embeddings": text.get("context_length", 77), "vocab_size": text.get("vocab_size", 49408)}
    return {"model_type": KIND, "model_cfg": model, "preprocess_cfg": config.get("preprocess_cfg", {}), **sizes}


def build_open_clip(config: Plain, weights: Path | None) -> "CustomTextCLIP":
    """Builds the model, with its text tower as one module."""
    require("A backbone of open_clip", "open_clip")
    import open_clip

    options = {name: value for name, value in deepcopy(config["model_cfg"]).items() if name != "custom_text"}
    vision = options["vision_cfg"] | {"timm_model_pretrained": False, "patch_dropout": 0.0}
    if (vision.get("timm_model_name") or "").startswith(TIMM_TRANSFORMERS):
        any_size = {"dynamic_img_size": True, "dynamic_img_pad": True}
        vision["timm_model_kwargs"] = (vision.get("timm_model_kwargs") or {}) | any_size
    model = open_clip.CustomTextCLIP(**options | {"vision_cfg": vision})
    if weights:
        open_clip.load_checkpoint(model, str(weights), strict=True, weights_only=True)
    return model


def clip_vocabulary() -> tuple[dict[str, int], list[tuple[str, str]]]:
    """The tokens and merges of the tokenizer that open_clip ships, under the names that transformers knows."""
    require("A backbone of open_clip", "open_clip")
    import open_clip

    own = open_clip.SimpleTokenizer()
    renamed = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    return {renamed.get(token, token): number for token, number in own.encoder.items()}, list(own.bpe_ranks)


class _Tower(nn.Module):
    def __init__(self, network: Any, recompute: bool) -> None:
        super().__init__()
        self.network = network
        network.set_grad_checkpointing(recompute)
        groups = [members for _, members in network.layer_groups()]
        levels = {
            parameter: level
            for level, members in enumerate(groups)
            for member in members
            for parameter in ([member] if isinstance(member, Tensor) else member.parameters())
        }
        self.top = len(groups) - 1
        self._levels = {name: levels.get(parameter, self.top) for name, parameter in self.named_parameters()}

    def level(self, name: str) -> int:
        """How deep a parameter lies among open_clip's groups, from the embeddings at 0 to the output at `top`."""
        return self._levels.get(name, self.top)

    def blocks(self) -> list[nn.Module]:
        return [self.network]

    def train(self, mode: bool = True) -> Self:
        """Sets the mode. BatchNorm keeps its pretrained statistics, so it does not matter how a batch is divided."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                module.eval()
        return self


class OpenClipImageTower(_Tower):
    """Encodes images. A transformer's positions are interpolated."""

    kind = KIND
    patch = 16

    def __init__(self, model: "CustomTextCLIP", recompute: bool, native_side: int) -> None:
        super().__init__(model.visual, recompute)
        self.native_side = native_side

    @property
    @torch.no_grad()
    def token_width(self) -> int:
        """The width of a token, measured on a blank image, since each kind of tower states it in its own way."""
        return self.train(self.training)(torch.zeros(1, 3, self.native_side, self.native_side), True).tokens.shape[2]

    @torch.no_grad()
    def check_sizes(self, *sizes: Sequence[int]) -> None:
        """Refuses a size that the network cannot take. Each kind has rules of its own, so a blank image finds out."""
        fix = f"Use a larger --image_size, or its own, {self.native_side}, with no --training_scale."
        for height, width in {tuple(size) for size in sizes} - {(self.native_side,) * 2}:
            with refusing(f"This backbone cannot take {height}x{width}", fix, RuntimeError, AssertionError):
                self.eval()(torch.zeros(1, 3, height, width))
        self.train()

    def _fitted_positions(self, size: Sequence[int]) -> dict[str, Tensor]:
        """Resizes the positions of open_clip's own transformer and ResNet. timm's towers do this themselves."""
        from timm.layers import resample_abs_pos_embed

        network = self.network
        found = {}
        for name, owner in (("network", network), ("network.attnpool", getattr(network, "attnpool", None))):
            if (table := getattr(owner, "positional_embedding", None)) is not None:
                grid = [int(side) // getattr(network, "patch_size", [32])[0] for side in size]
                found[f"{name}.positional_embedding"] = resample_abs_pos_embed(table[None], grid)[0]
        return found

    def forward(self, images: Tensor, details: bool = False, *, is_fitted: bool = False) -> TowerOutput:
        if not is_fitted and (positions := self._fitted_positions(images.shape[2:])):
            return torch.func.functional_call(self, positions, (images, details), {"is_fitted": True})
        if not details:
            return TowerOutput(self.network(images))
        found = self.network.forward_intermediates(images, indices=1, output_fmt="NCHW")
        return TowerOutput(found["image_features"], found["image_intermediates"][0].flatten(2).mT)

    def stripes(self, output: TowerOutput, size: Sequence[int], count: int) -> Tensor:
        """Averages the tokens of each horizontal band, from the top, as [B, count, token_width]."""
        return band_means(output.tokens, count)


class OpenClipTextTower(_Tower):
    """Encodes captions, padded to the length that it was trained with."""

    def __init__(self, model: "CustomTextCLIP", recompute: bool) -> None:
        super().__init__(model.text, recompute)
        self.width = model.text.output_dim
        self.token_width = model.text.width
        self.pad_id = 0

    def forward(self, tokens: Tensor, lengths: Tensor, details: bool = False) -> TowerOutput:
        tokens = nn.functional.pad(tokens, (0, self.network.context_length - tokens.shape[1]), value=self.pad_id)
        if not details:
            return TowerOutput(self.network(tokens))
        found = self.network.forward_intermediates(tokens, indices=1)
        return TowerOutput(found["text_features"], found["text_intermediates"][0])

"""What the methods with a CNN and a separate text model share: the base class, the CNNs, and the text models."""

from pathlib import Path

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, ResNet

from tbps.models.kernels import Dropout, attention, dropout, real_positions, run_block
from tbps.models.model import Model, ParameterGroup
from tbps.models.pretrained import PretrainedParts
from tbps.settings import Settings
from tbps.utils import UserError, fetching, log, split_revision
from tbps.utils.devices import send
from tbps.utils.tensors import read_tensor_file

BRANCH_PREFIXES = ("", "branch2_", "branch3_")
BERT_KINDS = ("bert", "distilbert", "electra", "roberta", "xlm-roberta")


class TwoBranch(Model):
    """A CNN from `--image_model`, and a text model from `--language_model`."""

    default_recipe = "cmpm"  # for a method that subclasses it directly; see `method_recipe`

    @classmethod
    def check(cls, settings: Settings) -> None:
        if settings.backbone:
            raise UserError(
                f"--method {settings.method} takes --image_model and --language_model, not --backbone. "
                "For a CLIP or SigLIP model, use --method clip or --recipe best."
            )
        if not settings.image_size:
            raise UserError(f"--method {settings.method} has no native --image_size. Give one, such as 384x128.")
        super().check(settings)

    def load_pretrained(self, parts: PretrainedParts) -> None:
        self.image_model.load_pretrained(parts)

    def drop(self, pooled: Tensor) -> Tensor:
        """Applies dropout to pooled image features."""
        return dropout(pooled, 1 - self.settings.cnn_dropout_keep) if self.training else pooled

    def parameter_groups(self) -> list[ParameterGroup]:
        """Makes NAFS's three groups: the heads with the losses' parameters, the CNN, the text model."""
        groups: dict[str, list[Tensor]] = {"heads": [], "image_model": [], "language_model": []}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                groups.get(name.split(".")[0], groups["heads"]).append(parameter)
        branch_rate = self.settings.lr * self.settings.branch_lr_factor
        return [
            {"params": groups["heads"], "lr": self.settings.lr, "weight_decay": 0.0},
            {"params": groups["image_model"], "lr": branch_rate, "weight_decay": self.settings.wd},
            {"params": groups["language_model"], "lr": branch_rate * self.settings.text_lr_factor, "weight_decay": 0.0},
        ]


# The image branch


def _tiny_resnet() -> tuple[ResNet, int]:
    """Builds a ResNet for the demo and for tests: one block a stage, at a quarter of ResNet-18's width."""
    network = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=1)  # its random draws decide a seed's weights, so it stays
    network.conv1 = nn.Conv2d(3, 16, 7, 2, 3, bias=False)
    network.bn1 = nn.BatchNorm2d(16)
    network.inplanes = 16
    for stage, width in enumerate((16, 32, 64, 128), 1):
        setattr(network, f"layer{stage}", network._make_layer(BasicBlock, width, 1, stride=min(stage, 2)))
    return network, 128


class Cnn(nn.Module):
    """A torchvision network without its classifier, under torchvision's key names. Gives a map [B, width, h, w]."""

    def __init__(self, settings: Settings, resnet_stages: int = 4) -> None:
        super().__init__()
        self.recompute = settings.activation_checkpointing
        if settings.image_model == "resnet_tiny":
            network, self.width = _tiny_resnet()
        else:
            network = torchvision.models.get_model(settings.image_model)
            self.width = network.last_channel if settings.image_model == "mobilenet_v2" else network.fc.in_features
        self.stages = [name for name, _ in network.named_children() if name not in ("avgpool", "fc", "classifier")]
        if isinstance(network, ResNet):
            del self.stages[self.stages.index(f"layer{resnet_stages}") + 1 :]
            self.width //= 2 ** (4 - resnet_stages)  # each stage doubles the width
        self.token_width = self.width
        for name in self.stages:
            self.add_module(name, getattr(network, name))

    def run(self, x: Tensor, *stages: str) -> Tensor:
        for stage in map(self.get_submodule, stages):
            for block in stage if isinstance(stage, nn.Sequential) else [stage]:
                x = run_block(block, self.recompute and block is not stage)(x)  # the stem's layers are not repeated
        return x

    def forward(self, images: Tensor) -> Tensor:
        return self.run(images, *self.stages)

    def blocks(self) -> list[nn.Module]:
        return [block for stage in self.children() if isinstance(stage, nn.Sequential) for block in stage]

    def load_pretrained(self, parts: PretrainedParts) -> None:
        """Loads ImageNet's weights, or `--model_path`."""
        settings = parts.settings
        if not settings.model_path and (not settings.pretrained or settings.image_model == "resnet_tiny"):
            return
        name, weights = _read_weights(parts)
        own = self.state_dict()
        tensors = {str(key).removeprefix("module."): one for key, one in weights.items() if isinstance(one, Tensor)}
        # A plain network's tensor fills its namesake in every branch.
        filled = {prefix + key: tensors[key] for key in tensors for prefix in BRANCH_PREFIXES if prefix + key in own}
        if not filled:
            hint = "--resume or --init_from" if "network" in weights else f"weights of {settings.image_model}"
            raise UserError(f"--model_path {name} fills no tensor of {settings.image_model}. Give it {hint}.")
        if unfit := [key for key, tensor in filled.items() if tensor.shape != own[key].shape]:
            raise UserError(
                f"--model_path {name} is not a {settings.image_model}: {unfit[0]} has another shape. "
                "Name its architecture with --image_model."
            )
        self.load_state_dict(filled, strict=False)
        log.info("Filled %d of the CNN's %d tensors from %s", len(filled), len(own), name)
        if missing := [key for key in own if key not in filled and not key.endswith("num_batches_tracked")]:
            log.warning("That file lacks %s (%d tensors in all), which stay random", missing[0], len(missing))


def _read_weights(parts: PretrainedParts) -> tuple[str, dict[str, Tensor]]:
    """Gives the name of the CNN's starting weights, and their content."""
    settings = parts.settings
    fix = "Check the connection, give --model_path a weights file, or start from random weights with --no_pretrained."
    if not settings.model_path and settings.image_model == "mobilenet_v2":
        url = torchvision.models.MobileNet_V2_Weights.DEFAULT.url
        with fetching(url, fix):
            weights = torch.hub.load_state_dict_from_url(url, check_hash=True, weights_only=True)
        return "torchvision's MobileNetV2", weights
    name = settings.model_path or f"timm/{settings.image_model}.{settings.imagenet_weights}_in1k"
    path = Path(name)
    is_file_name = path.suffix in (".pth", ".pt", ".tar", ".bin", ".safetensors")
    if not path.exists() and (is_file_name or split_revision(name)[0].count("/") != 1):
        raise UserError(f"--model_path {name} does not exist. Give a weights file or a hub id.")
    with fetching(name, fix):
        file = path if path.is_file() else parts.file("model.safetensors", name)
    weights = read_tensor_file(file or path / "model.safetensors")
    return name, weights.get("state_dict", weights)


# The text branches. Each gives an output for every position, [B, L, width].


class BiLstm(nn.Module):
    """Word vectors, read by one LSTM in each direction."""

    def __init__(self, words: int, size: int) -> None:
        super().__init__()
        self.width = self.token_width = 2 * size
        self.embedding = nn.Embedding(words, size, padding_idx=0)
        self.forwards, self.backwards = (nn.LSTM(size, size, batch_first=True) for _ in range(2))

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        # Each caption is reversed within its own length. Packed sequences would miss the CPU's fused kernel.
        places = torch.arange(tokens.shape[1], device=tokens.device)
        mirror = torch.where(real_positions(lengths, tokens.shape[1]), lengths[:, None] - 1 - places, places)
        with torch.autocast(tokens.device.type, enabled=False):  # rounding would build up along the caption
            ahead, _ = self.forwards(self.embedding(tokens))
            behind, _ = self.backwards(self.embedding(tokens.gather(1, mirror)))
        return torch.cat([ahead, behind.gather(1, mirror[..., None].expand_as(behind))], dim=-1)

    def blocks(self) -> list[nn.Module]:
        return []


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float = 0.0, **_: object
) -> tuple[Tensor, None]:
    """`kernels.attention`, in the form that transformers calls."""
    return attention(query, key, value, mask, dropout), None


class Bert(nn.Module):
    """A BERT-like encoder from transformers, without its pooler."""

    def __init__(self, parts: PretrainedParts) -> None:
        super().__init__()
        self.encoder = parts.transformer(BERT_KINDS)
        self.encoder.pooler = None
        self.width = self.token_width = self.encoder.config.hidden_size
        self.first_position = parts.first_position()

        from transformers import AttentionInterface

        AttentionInterface.register("tbps", _attend)
        self.encoder.set_attn_implementation("tbps")
        for owner in list(self.encoder.modules()):
            for name, child in owner.named_children():
                if isinstance(child, nn.Dropout):
                    setattr(owner, name, Dropout(child.p))
        if parts.settings.activation_checkpointing:
            self.encoder.activation_checkpointing_enable()

    def _run(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        mask = mask[:, None].expand(-1, 1, tokens.shape[1], -1)  # [B, 1, queries, keys]
        return self.encoder(tokens, attention_mask=mask, position_ids=positions + self.first_position)[0]

    def _positions(self, lengths: Tensor, size: int) -> Tensor:
        positions = torch.arange(size, device=lengths.device).expand(lengths.shape[0], -1)
        # RoBERTa gives all its padding the position before the first.
        return positions.where(real_positions(lengths, size), -1) if self.first_position else positions

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        positions = self._positions(lengths, tokens.shape[1])
        return self._run(tokens, positions, real_positions(lengths, tokens.shape[1])[:, None])

    def with_sentences(
        self, tokens: Tensor, lengths: Tensor, sentences: Tensor, sentence_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Encodes the captions, and also gives the start token's output for each of `sentences` [N, L], as [N, width].

        The sentences lose their padding and share a few more rows of the same pass, each attending only to itself.
        """
        size = tokens.shape[1]
        sentence_lengths = sentence_lengths.cpu()  # the packing is planned on the host
        starts = torch.tensor(_pack(sentence_lengths.tolist(), size))
        sentence, position = real_positions(sentence_lengths, size).nonzero(as_tuple=True)
        packed = tokens.new_zeros(3, (int(starts.max()) // size + 1) * size)
        starts, sentence, position = (send(planned, tokens.device) for planned in (starts, sentence, position))
        packed[:, starts[sentence] + position] = torch.stack([sentences[sentence, position], position, sentence + 1])
        packed_tokens, packed_positions, owner = packed.view(3, -1, size)
        caption_mask = real_positions(lengths, size)[:, None].expand(-1, size, -1)
        sentence_mask = owner[..., None] == owner[:, None]
        hidden = self._run(
            torch.cat([tokens, packed_tokens]),
            torch.cat([self._positions(lengths, size), packed_positions]),
            torch.cat([caption_mask, sentence_mask]),
        )
        return hidden[: len(tokens)], hidden[len(tokens) :].flatten(0, 1)[starts]

    def blocks(self) -> list[nn.Module]:
        return list(next(module for module in self.encoder.modules() if isinstance(module, nn.ModuleList)))


def _pack(lengths: list[int], size: int) -> list[int]:
    """Packs lengths into rows of `size`, the longest first. Gives where each starts, counted through all rows."""
    starts = [0] * len(lengths)
    used = [0] * len(lengths)
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        row = next(row for row, taken in enumerate(used) if taken + lengths[item] <= size)
        starts[item] = row * size + used[row]
        used[row] += lengths[item]
    return starts

"""The image and text towers of CLIP, SigLIP and SigLIP 2, with the weights and layers of transformers."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tbps.models.kernels import TanhGelu, attention, run_block, without_padding
from tbps.utils import chunks
from tbps.utils.devices import send

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.models.clip.modeling_clip import CLIPEncoderLayer

KINDS = ("clip", "siglip", "siglip2")
REMEMBERED_BYTES = 2**30
SENTENCES_AT_ONCE = 8  # through the frozen blocks
LONG_EMBEDDING = 1.2  # times the median length; see `find_registers`
LONG_TOKEN = 2.5


class TowerOutput(NamedTuple):
    """What a tower gives. `tokens` and `attention` are filled only with `details=True`."""

    pooled: Tensor  # [B, width]
    tokens: Tensor = torch.empty(0)  # [B, L, width], in the joint space
    attention: Tensor = torch.empty(0)  # [B, L]: what the pooled token gives each one, averaged over heads
    places: Tensor | None = None  # [B, L]: where each token stood, if some patches were dropped


def native_side(kind: str, config: Mapping[str, int]) -> int:
    """The side of the square images that a model of this kind, with this `vision_config`, was trained on."""
    return int(config["num_patches"] ** 0.5) * config["patch_size"] if kind == "siglip2" else config["image_size"]


def _at(x: Tensor, places: Tensor) -> Tensor:
    """Takes one token of each sequence: [B, L, width] and [B] give [B, 1, width]."""
    # Here and below, `len(x)` would fix the batch size in an ONNX export.
    return x[torch.arange(x.shape[0], device=x.device), places][:, None]


class Block(nn.Module):
    """One encoder layer. With `only` [B], it computes just the output at that place, which pooling reads."""

    def __init__(self, layer: "CLIPEncoderLayer") -> None:
        super().__init__()
        self.layer_norm1 = layer.layer_norm1
        self.self_attn = layer.self_attn
        self.layer_norm2 = layer.layer_norm2
        self.mlp = layer.mlp
        if layer.mlp.config.hidden_act == "gelu_pytorch_tanh":
            self.mlp.activation_fn = TanhGelu()
        self.dropout = layer.self_attn.dropout

    def _project(self, projection: nn.Module, x: Tensor) -> Tensor:
        return projection(x).unflatten(-1, (self.self_attn.num_heads, -1)).transpose(1, 2)

    def _normed(self, x: Tensor) -> Tensor:
        normed = self.layer_norm1(x)
        device = x.device.type
        # Cast once here, or autocast makes and keeps a copy for each of the three projections.
        return normed.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else normed

    def forward(self, x: Tensor, causal: bool, only: Tensor | None = None) -> Tensor:
        normed = self._normed(x)
        key = self._project(self.self_attn.k_proj, normed)
        value = self._project(self.self_attn.v_proj, normed)
        mask = None
        if only is not None:
            if causal:
                mask = torch.arange(x.shape[1], device=x.device) <= only[:, None, None, None]
            x = _at(x, only)
            normed = _at(normed, only)
        query = self._project(self.self_attn.q_proj, normed)
        rate = self.dropout if self.training else 0.0
        x = x + self.self_attn.out_proj(attention(query, key, value, mask, rate, causal=causal and only is None))
        return x + self.mlp(self.layer_norm2(x))

    @torch.no_grad()
    def attention_row(self, x: Tensor, causal: bool, places: Tensor) -> Tensor:
        """How much the token at `places` attends to each token, [B, L], averaged over the heads."""
        normed = self._normed(x)
        query = self._project(self.self_attn.q_proj, _at(normed, places))
        logits = (query @ self._project(self.self_attn.k_proj, normed).mT)[:, :, 0].float() * query.shape[-1] ** -0.5
        if causal:
            logits = logits.masked_fill(torch.arange(x.shape[1], device=x.device) > places[:, None, None], -torch.inf)
        return logits.softmax(-1).mean(1)


class Tower(nn.Module):
    """The embeddings and blocks that both towers have."""

    def __init__(self, model: "PreTrainedModel", recompute: bool) -> None:
        super().__init__()
        self.recompute = recompute
        self.embeddings = model.embeddings
        self.layers = nn.ModuleList(Block(layer) for layer in model.encoder.layers)

    def blocks(self) -> list[Any]:
        return list(self.layers)

    @property
    def top(self) -> int:
        """The `level` of the output layers."""
        return len(self.layers) + 1

    def level(self, name: str) -> int:
        """How deep the parameter of this name lies: 0 for the embeddings, then one for each block."""
        part, *rest = name.split(".")
        if part == "layers":
            return int(rest[0]) + 1
        return 0 if part in ("embeddings", "first_norm") else self.top

    def _lower(self, x: Tensor, causal: bool, hidden: list[Tensor] | None, first: int = 0) -> Tensor:
        """Runs the blocks from `first` on, except the last. `hidden` gains the input of each of them."""
        for block in self.blocks()[first:-1]:
            if hidden is not None:
                hidden.append(x)
            x = run_block(block, self.recompute)(x, causal)
        return x

    def _pool_at(self, x: Tensor, places: Tensor, causal: bool, head: nn.Module, details: bool) -> TowerOutput:
        """Runs the last block and the head, and pools the token at `places`."""
        last = self.blocks()[-1]
        if not details:
            return TowerOutput(head(last(x, causal, places))[:, 0])
        tokens = head(run_block(last, self.recompute)(x, causal))
        return TowerOutput(_at(tokens, places)[:, 0], tokens, last.attention_row(x, causal, places))


class ImageTower(Tower):
    """Encodes images. CLIP's tower pools at its class token, and SigLIP's with an attention head."""

    def __init__(self, model: "PreTrainedModel", recompute: bool, *, grid: Sequence[int] | None = None) -> None:
        """`grid` gives the rows and columns of CLIP's positions, if they are not the square that its model has."""
        vision = model.vision_model
        config = model.config.vision_config
        super().__init__(vision, recompute)
        self.kind = model.config.model_type
        self.patch = config.patch_size
        self.native_side = native_side(self.kind, config.to_dict())
        self.grid = grid
        self.token_width = model.config.projection_dim if self.kind == "clip" else config.hidden_size
        self.registers: tuple[int, ...] | None = None  # with these, positions are selected instead of interpolated
        self.patch_dropout = 0.0
        if grid:
            self.embeddings.position_embedding = nn.Embedding(1 + grid[0] * grid[1], config.hidden_size)
        self.first_patch = int(self.kind == "clip")  # after the class token
        if self.kind == "clip":
            self.first_norm = vision.pre_layrnorm
            self.head = nn.Sequential(vision.post_layernorm, model.visual_projection)
        else:
            self.last_norm = vision.post_layernorm
            self.pooling = vision.head

    @property
    def has_own_positions(self) -> bool:
        """Whether the positions differ from those that transformers would give its model."""
        return bool(self.grid) or self.registers is not None

    def grid_positions(self, size: Sequence[int]) -> Tensor:
        """The patches' positions [1, width, rows, columns] for images of this size, if it `has_own_positions`."""
        table = self._patch_positions()
        wanted = [side // self.patch for side in size]
        if not self.grid:
            return table[send(torch.tensor(self._selected(size)), table.device)].T.reshape(1, -1, *wanted)
        positions = table.T.reshape(1, -1, *self.grid)  # these are resized as IRRA's code does it
        return positions if wanted == list(self.grid) else nn.functional.interpolate(positions, wanted, mode="bilinear")

    def _patch_positions(self) -> Tensor:
        return self.embeddings.position_embedding.weight[self.first_patch :]

    def _selected(self, size: Sequence[int]) -> tuple[int, ...]:
        rows, columns = (int(side) // self.patch for side in size)
        return select_positions(self.native_side // self.patch, rows, columns, self.registers)

    @torch.no_grad()
    def find_registers(self) -> list[int]:
        """Finds the positions that the pretrained weights use as registers. Two pictures of noise show them."""
        noise = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)) * 2 - 1
        x = self._embed(nn.functional.interpolate(noise, (self.native_side,) * 2, mode="bilinear"))
        outputs = []
        for block in self.blocks():
            x = block(x, False)
            outputs.append(x[:, self.first_patch :])
        return find_registers(self._patch_positions(), outputs)

    def _embed(self, images: Tensor) -> Tensor:
        """Turns images into the first block's input."""
        embeddings = self.embeddings
        if self.kind == "siglip2":
            return self._embed_flat_patches(images)
        if not self.has_own_positions:
            x = embeddings(images, interpolate_pos_encoding=True)
        else:
            x = (embeddings.patch_embedding(images) + self.grid_positions(images.shape[2:])).flatten(2).mT
            if self.kind == "clip":
                first = embeddings.class_embedding + embeddings.position_embedding.weight[0]
                x = torch.cat([first.expand(images.shape[0], 1, -1), x], dim=1)
        return self.first_norm(x) if self.kind == "clip" else x

    def _embed_flat_patches(self, images: Tensor) -> Tensor:
        """Embeds for the variable-resolution SigLIP 2, which takes flat patches, each as rows x columns x colours."""
        patches = images.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch).permute(0, 2, 3, 4, 5, 1)
        embeddings = self.embeddings
        if self.has_own_positions:
            positions = self.grid_positions(images.shape[2:])
        else:  # as transformers resizes the positions, but once for the batch, and with no grid to copy to the device
            side = embeddings.position_embedding_size
            square = embeddings.position_embedding.weight.T.reshape(1, -1, side, side).float()
            positions = nn.functional.interpolate(square, patches.shape[1:3], mode="bilinear", antialias=True)
        return embeddings.patch_embedding(patches.flatten(3).flatten(1, 2)) + positions.flatten(2).mT

    def _whole_image_tokens(self, size: Sequence[int]) -> list[int]:
        """The places of the class token and the registers, which describe no patch of their own."""
        places = list(range(self.first_patch))
        if registers := self.registers:
            places += [cell for cell, p in enumerate(self._selected(size), self.first_patch) if p in registers]
        return places

    def _kept_places(self, x: Tensor, size: Sequence[int]) -> Tensor:
        """Leaves out a random share of each image's patches (Li et al., 2023), but never a register."""
        needed = self._whole_image_tokens(size)
        optional = x.shape[1] - len(needed)
        draws = torch.rand(x.shape[:2], device=x.device)
        draws.index_fill_(1, send(torch.tensor(needed, dtype=torch.long), x.device), -1)
        return draws.argsort(dim=1, stable=True)[:, : len(needed) + max(1, round(optional * (1 - self.patch_dropout)))]

    def stripes(self, output: TowerOutput, size: Sequence[int], count: int) -> Tensor:
        """Averages the tokens of each horizontal band, from the top, as [B, count, token_width]."""
        rows, columns = (int(side) // self.patch for side in size)
        bands = [-1] * self.first_patch + [row * count // rows for row in range(rows) for _ in range(columns)]
        for place in self._whole_image_tokens(size):
            bands[place] = -1
        is_in = send((torch.tensor(bands)[:, None] == torch.arange(count)).float(), output.tokens.device)  # [L, count]
        weights = is_in if output.places is None else is_in[output.places]
        return (weights / weights.sum(-2, keepdim=True).clamp_min(1)).mT @ output.tokens

    def project_patches(self, x: Tensor) -> Tensor:
        """Projects each patch of a block's output into the joint space, as if the tower pooled that patch alone."""
        if self.kind == "clip":
            return self.head(x[:, 1:])
        attention = self.pooling.attention
        weight = attention.in_proj_weight.chunk(3)[2]  # of query, key and value, the last
        bias = attention.in_proj_bias.chunk(3)[2]
        values = attention.out_proj(nn.functional.linear(self.last_norm(x), weight, bias))
        return values + self.pooling.mlp(self.pooling.layernorm(values))

    def forward(self, images: Tensor, details: bool = False, *, hidden: list[Tensor] | None = None) -> TowerOutput:
        """Encodes normalised images. The list `hidden` gains the input of each block but the last."""
        x = self._embed(images)
        places = None
        if self.training and self.patch_dropout:
            places = self._kept_places(x, images.shape[2:])
            x = x.gather(1, places[..., None].expand(-1, -1, x.shape[2]))
        x = self._lower(x, False, hidden)
        if self.kind == "clip":
            class_token = torch.zeros(x.shape[0], dtype=torch.long, device=x.device)
            return self._pool_at(x, class_token, False, self.head, details)._replace(places=places)
        tokens = self.last_norm(run_block(self.layers[-1], self.recompute)(x, False))
        pooling = self.pooling
        # The layer puts the length first. Unless that is contiguous, it copies its weights once for each token.
        keys = tokens.transpose(0, 1).contiguous().transpose(0, 1)
        pooled, weights = pooling.attention(pooling.probe.expand(x.shape[0], -1, -1), keys, keys)
        pooled = pooled + pooling.mlp(pooling.layernorm(pooled))
        return TowerOutput(pooled[:, 0], tokens, weights[:, 0].detach(), places)


class TextTower(Tower):
    """Encodes captions. CLIP is causal and pools at the end token. SigLIP reads its padding, and pools at the end."""

    def __init__(self, model: "PreTrainedModel", recompute: bool) -> None:
        text = model.text_model
        super().__init__(text, recompute)
        self.causal = model.config.model_type == "clip"
        self.positions = model.config.text_config.max_position_embeddings
        self.pad_id = 0
        self.remembered_blocks = 0  # frozen ones, whose output for a training sentence is computed only once
        self._remembered: dict[bytes, Tensor] = {}
        projection = model.text_projection if self.causal else text.head
        self.head = nn.Sequential(text.final_layer_norm, projection)
        self.width = self.token_width = projection.out_features

    def forward(
        self, tokens: Tensor, lengths: Tensor, details: bool = False, *, hidden: list[Tensor] | None = None
    ) -> TowerOutput:
        """Encodes token ids. `lengths` may be on the CPU, which spares a wait. `hidden` is as for the image tower."""
        if not self.causal:  # a shorter --max_length cuts words, but SigLIP still needs every position
            tokens = nn.functional.pad(tokens, (0, self.positions - tokens.shape[1]), value=self.pad_id)
        if self.training and tokens.is_cpu and not details and hidden is None and self._can_remember():
            return self._each_sentence_once(tokens, lengths)
        if self.causal and not details:
            tokens = without_padding(tokens, lengths)
        x = self._lower(self.embeddings(input_ids=tokens), self.causal, hidden)
        return self._pooled(x, send(lengths, tokens.device), details)

    def _pooled(self, x: Tensor, lengths: Tensor, details: bool) -> TowerOutput:
        places = lengths - 1 if self.causal else torch.full_like(lengths, self.positions - 1)
        return self._pool_at(x, places, self.causal, self.head, details)

    def _each_sentence_once(self, tokens: Tensor, lengths: Tensor) -> TowerOutput:
        """Encodes each distinct sentence of the batch once, from the remembered output of the frozen blocks."""
        distinct, inverse = torch.cat([tokens, lengths[:, None]], dim=1).unique(dim=0, return_inverse=True)
        lengths = distinct[:, -1]
        x = self._frozen_outputs(distinct[:, :-1])
        x = self._lower(without_padding(x, lengths) if self.causal else x, self.causal, None, self.remembered_blocks)
        return TowerOutput(self._pooled(x, lengths, False).pooled.index_select(0, inverse))

    def _can_remember(self) -> bool:
        """Whether the lower blocks are all frozen. A plug-in may have put adapters into them."""
        lower = nn.ModuleList([self.embeddings, *self.blocks()[: self.remembered_blocks]])
        return bool(self.remembered_blocks) and not any(parameter.requires_grad for parameter in lower.parameters())

    def _frozen_outputs(self, sentences: Tensor) -> Tensor:
        """Runs the frozen blocks on the sentences that are new, and recalls their output for the others."""
        keys = [sentence.numpy().tobytes() for sentence in sentences]
        outputs = {key: self._remembered[key] for key in keys if key in self._remembered}
        new = [row for row, key in enumerate(keys) if key not in outputs]
        for rows in chunks(new, SENTENCES_AT_ONCE):
            # A short group is filled up, since the rounding depends on the shape, and a resumed run has other groups.
            x = self.embeddings(input_ids=sentences[np.resize(rows, SENTENCES_AT_ONCE)])
            for block in self.blocks()[: self.remembered_blocks]:
                x = block(x, self.causal)
            for row, output in zip(rows, x, strict=False):
                outputs[keys[row]] = output
                if len(self._remembered) * output.nbytes < REMEMBERED_BYTES:
                    self._remembered[keys[row]] = output.clone()
        return torch.stack([outputs[key] for key in keys])


# Selected positions
#
# A pretrained ViT keeps what it knows of the whole image in the tokens at a few fixed positions, its registers (Darcet
# et al., 2024). Interpolation blurs those embeddings into their neighbours, and the tower then works far worse. So the
# square of position embeddings is fitted to another grid by choosing among them, without blending.


def find_registers(embeddings: Tensor, tokens: Iterable[Tensor]) -> list[int]:
    """Finds the positions with an unusually long embedding [N, width], or with such a token for every image.

    `tokens` gives each block's output for a few images, [images, N, width].
    """
    found = _relative_lengths(embeddings) > LONG_EMBEDDING
    for output in tokens:
        found |= (_relative_lengths(output) > LONG_TOKEN).all(0)
    registers = found.nonzero().flatten().tolist()
    return registers if len(registers) <= len(embeddings) // 10 else []  # so many are no exception


def _relative_lengths(vectors: Tensor) -> Tensor:
    lengths = vectors.norm(dim=-1)
    return lengths / lengths.median(-1, keepdim=True).values


@lru_cache(maxsize=16)
def select_positions(side: int, rows: int, columns: int, registers: tuple[int, ...]) -> tuple[int, ...]:
    """Chooses for each cell of the grid, row by row, a position of the square with this `side`.

    Each register takes the nearest free cell, and each other cell takes the nearest position that is no register.
    """
    distances = np.square(_centres(rows, columns)[:, None] - _centres(side, side)).sum(-1).round(9)  # [cells, N]
    is_register = np.isin(np.arange(side * side), registers)
    chosen = np.where(is_register, np.inf, distances).argmin(1)
    for register in registers[: rows * columns // 2]:  # a tiny grid keeps half of its cells for the picture
        cell = distances[:, register].argmin()
        chosen[cell] = register
        distances[cell] = np.inf
    return tuple(chosen.tolist())


def _centres(rows: int, columns: int) -> np.ndarray:
    """The cells' centres [rows * columns, 2], as shares of the image's height and width."""
    return (np.indices((rows, columns)).reshape(2, -1).T + 0.5) / (rows, columns)

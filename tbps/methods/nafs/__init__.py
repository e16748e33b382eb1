"""NAFS (Gao et al., arXiv 2101.03036): a global score, plus a local one between stripes and words.

The global losses are the shared `cmpm` and `cmpc`. The local loss, which `--losses` calls `cont`, is `Nafs.local_loss`,
and `Nafs.local_score` computes its scores. `Staircase` is the image branch.
"""

import math
import re
from collections import Counter
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps import losses
from tbps.datasets.transforms import IMAGENET
from tbps.methods.nafs import importer
from tbps.methods.nafs.local_scoring import attention_weights, local_score, products_with
from tbps.models.inputs import Inputs
from tbps.models.kernels import without_padding
from tbps.models.model import ImportedModel
from tbps.models.objective import Batch
from tbps.models.pretrained import PretrainedParts
from tbps.models.two_branch import Bert, Cnn, TwoBranch
from tbps.settings import Settings, register_method
from tbps.utils import Plain, UserError
from tbps.utils.devices import on_host
from tbps.utils.tensors import Features

LEADING_UNITS = ("(caption)", "(sub-sentence 1)", "(sub-sentence 2)")  # the text units before the words


class NafsInputs(Inputs):
    """Adds the caption's first two sub-sentences."""

    keeps_end_token = False

    def text(self, caption: str) -> Features:
        """Tokenises the caption and its first two sub-sentences. A missing second one is a padding token, attended."""
        sentences = [self.tokenizer.encode(piece) for piece in re.split(r"[;,!?.]", caption)[:2]]
        first, second = map(self.frame, [*sentences, [self.tokenizer.pad_id]][:2])
        return self.frame(self.tokenizer.encode(caption)) | {
            "sentences": torch.stack([first["tokens"], second["tokens"]]),
            "sentence_lengths": torch.stack([first["length"], second["length"]]),
        }


def _global_head(inputs: int, width: int) -> nn.Sequential:
    norm = nn.BatchNorm1d(width)
    norm.bias.requires_grad_(False)
    return nn.Sequential(nn.Linear(inputs, width), norm)


@register_method("nafs")
class Nafs(TwoBranch):
    """Matches an image and a caption as wholes and unit by unit. Without the loss `cont`, it matches only wholes."""

    own_losses = ("cont",)
    host_inputs = ("length", "sentence_lengths")
    inputs_class = NafsInputs

    @classmethod
    def check(cls, settings: Settings) -> None:
        if settings.language_model == "bilstm":
            raise UserError("--method nafs needs a BERT-like model. --language_model bilstm works with --method cmpm.")
        super().check(settings)

    @classmethod
    def import_checkpoint(cls, content: Plain) -> ImportedModel | None:
        return importer.convert(content)

    def build(self, parts: PretrainedParts) -> None:
        settings = self.settings
        self.local = "cont" in settings.losses
        self.image_model = Staircase(settings, branches=self.local)
        self.language_model = Bert(parts)
        length = parts.text_length()
        self.inputs = self.inputs_class(settings, parts.tokenizer(), length, IMAGENET)
        self.width = width = settings.feature_size
        self.image_head = _global_head(self.image_model.width, width)
        self.text_head = _global_head(self.language_model.width, width)
        if self.local:
            count = settings.part2 + settings.part3
            self.stripe_heads = nn.ModuleList(nn.Linear(self.image_model.width, width) for _ in range(count))
            self.image_queries, self.image_values = (
                nn.ModuleList(nn.Linear(width, width) for _ in range(1 + count)) for _ in range(2)
            )
            self.text_keys, self.text_values = (
                nn.Sequential(nn.Linear(self.language_model.width, width), nn.LayerNorm([length + 1, width]))
                for _ in range(2)
            )

    def image_features(self, images: Tensor, seed: int = 0) -> Features:
        means, tokens = self.image_model(images, seed)
        whole, *pooled = self.drop(means).unbind(1)
        features = self.image_outputs(self.image_head(whole), tokens)
        if not self.local:
            return features
        units = [features["image"], *(head(stripe) for head, stripe in zip(self.stripe_heads, pooled, strict=True))]
        query, value = (
            torch.stack([head(unit) for head, unit in zip(heads, units, strict=True)], dim=1)  # [B, R, D]
            for heads in (self.image_queries, self.image_values)
        )
        return features | {"image_query": query, "image_value": value}

    def text_features(self, text: Features) -> Features:
        tokens = text["tokens"]
        lengths = text["length"]
        if not self.local:
            hidden = self.language_model(without_padding(tokens, on_host(text, "length")), lengths)
            return self.text_outputs(self.text_head(hidden[:, 0]), hidden, lengths)
        # The caption keeps its padding: the LayerNorms below take their statistics over all units, padded or not.
        hidden, sentences = self.language_model.with_sentences(
            tokens, lengths, text["sentences"].flatten(0, 1), on_host(text, "sentence_lengths").flatten()
        )
        whole = self.text_head(hidden[:, 0])
        # The first unit is the global feature, or the start token's output if their widths differ.
        caption_unit = whole if whole.shape[-1] == hidden.shape[-1] else hidden[:, 0]
        units = torch.cat([caption_unit[:, None], sentences.unflatten(0, (-1, 2)), hidden[:, 1:-1]], dim=1)
        return self.text_outputs(whole, hidden, lengths) | {
            "text_key": self.text_keys(units),  # [B, L + 1, D]
            "text_value": self.text_values(units),
            # As in NAFS's code, although `lengths` also counts the start token, which is no unit.
            "text_length": (lengths + len(LEADING_UNITS)).clamp_max(units.shape[1]),
        }

    def local_score(self, units: Features) -> Tensor:
        """Gives the local scores [captions, images], for the loss and for scoring. See `plain_local_score`."""
        images = units["image_query"], units["image_value"]
        texts = units["text_key"], units["text_value"], units["text_length"]
        return local_score(*images, *texts, self.settings.lambda_softmax, self.settings.focal_type)

    def loss(self, name: str, batch: Batch) -> Tensor:
        return self.local_loss(batch) if name == "cont" else super().loss(name, batch)

    def local_loss(self, batch: Batch) -> Tensor:
        """Computes the loss `cont`: by the local score, each image should pick the captions of its own person."""
        logits = batch.settings.lambda_softmax * self.local_score(batch.features).T  # [images, captions]
        return batch.settings.lambda_cont * losses.projection_matching(logits, batch.labels)

    def index_image(self, features: Features) -> Features:
        return super().index_image(features) | {n: x for n, x in features.items() if n not in ("image", "image_tokens")}

    def index_text(self, features: Features) -> Features:
        kept = super().index_text(features)
        if self.local:
            lengths = kept["text_length"] = features["text_length"]
            kept |= {name: features[name][:, : int(lengths.max())].clone() for name in ("text_key", "text_value")}
        return kept

    def score(self, texts: Features, images: Features) -> Tensor:
        scores = super().score(texts, images)
        return scores + self.local_score(texts | images) if self.local else scores

    @property
    def rescores(self) -> bool:
        return self.local or type(self).score is not Nafs.score

    def explain(self, caption: str, text: Features, image: Features) -> dict[str, list[tuple[str, float]]]:
        if not self.local:
            return {}
        settings = self.settings
        key = F.normalize(text["text_key"], dim=-1)
        cosines = products_with(image["image_query"])(key)
        weights = attention_weights(cosines, text["text_length"], settings.lambda_softmax, settings.focal_type)
        words = [*LEADING_UNITS, *_numbered(self.inputs.tokenizer.pieces(caption)), *["(end)"] * key.shape[1]]
        explained = {}
        for part, shares in zip(self.explained_bands(), F.normalize(weights[0, :, :, 0].T, p=1).tolist(), strict=True):
            totals: Counter[str] = Counter()
            for word, share in zip(words, shares, strict=False):
                totals[word] += share
            explained[part] = [(word, float(share)) for word, share in totals.most_common(5) if share > 0]
        return explained

    def explained_bands(self) -> dict[str, tuple[float, float]]:
        bands = {"whole image": (0.0, 1.0)}
        rows = math.ceil(self.settings.image_size[0] / 16)
        for kind, count in zip(("patch", "region"), self.image_model.stripe_counts, strict=False):
            edges = [number * (rows // count) / rows for number in range(count)] + [1.0]
            bands |= {f"{kind} stripe {n + 1} of {count}": (edges[n], edges[n + 1]) for n in range(count)}
        return bands

    def scoring_options(self) -> dict[str, object]:
        local = self.settings.model_dump(include={"focal_type", "lambda_softmax"}) if self.local else {}
        return super().scoring_options() | {"local_score": self.local} | local


def _numbered(words: list[str]) -> list[str]:
    """Numbers each word that occurs more than once, as in `black #2`."""
    return [f"{word} #{words[: i + 1].count(word)}" if words.count(word) > 1 else word for i, word in enumerate(words)]


def stripes(x: Tensor, count: int) -> tuple[Tensor, ...]:
    """Cuts a map into horizontal stripes of height // count rows. The last takes the remainder."""
    rows = x.shape[2] // count
    return x.split([rows] * (count - 1) + [x.shape[2] - rows * (count - 1)], dim=2)


def pool(x: Tensor) -> Tensor:
    """Global average pooling, from [B, C, H, W] to [B, C]."""
    return x.permute(0, 2, 3, 1).mean((1, 2))  # in this order, the gradient stays channels-last


class Staircase(Cnn):
    """NAFS's image branch: a ResNet with two further branches that see shuffled horizontal stripes.

    The ResNet's last two stages are its steps. The patch branch copies both, and the region branch the last.
    """

    def __init__(self, settings: Settings, *, branches: bool) -> None:
        if settings.image_model == "mobilenet_v2":
            raise UserError("--method nafs needs a ResNet. --image_model mobilenet_v2 works with --method cmpm.")
        super().__init__(settings, settings.staircase_stages)
        *self.trunk, self.middle, self.top = self.stages
        if self.top == "layer4":  # stride 1, so that the last map has a row for every 16 pixels, as layer3's has
            for module in self.get_submodule("layer4").modules():
                if isinstance(module, nn.Conv2d):
                    module.stride = (1, 1)
        self.stripe_counts = (settings.part2, settings.part3) if branches else ()
        if branches:
            if max(self.stripe_counts) > (rows := math.ceil(settings.training_size[0] / 16)):
                raise UserError(
                    f"A training image has {rows} rows to cut at this size: lower --part2 and --part3 to that."
                )
            for branch, stage in (("branch2", self.middle), ("branch2", self.top), ("branch3", self.top)):
                self.add_module(f"{branch}_{stage}", deepcopy(self.get_submodule(stage)))

    def forward(self, images: Tensor, seed: int = 0) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Gives the whole, the patch and the region stripes as [B, units, width], and the last map as tokens."""
        low = self.run(images, *self.trunk)
        middle = self.run(low, self.middle)
        top = self.run(middle, self.top)
        units = [pool(top)]
        if self.stripe_counts:
            generator = torch.Generator().manual_seed(seed)  # it draws the stripes' order
            patches, regions = self.stripe_counts
            units += self._branch(low, patches, generator, f"branch2_{self.middle}", f"branch2_{self.top}")
            units += self._branch(middle, regions, generator, f"branch3_{self.top}")
        return torch.stack(units, dim=1), top.flatten(2).mT

    def _branch(self, x: Tensor, count: int, generator: torch.Generator, *stages: str) -> list[Tensor]:
        order = torch.randperm(count, generator=generator).tolist() if self.training else list(range(count))
        if order != sorted(order):
            cut = stripes(x, count)
            x = torch.cat([cut[stripe] for stripe in order], dim=2)
        pooled = [pool(stripe) for stripe in stripes(self.run(x, *stages), count)]
        return [pooled[order.index(stripe)] for stripe in range(count)]

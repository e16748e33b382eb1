"""The work as the original code bases do it, written from the formulas. The tests use these as slow references."""

from copy import deepcopy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbps import losses
from tbps.models.pretrained import PretrainedParts
from tbps.models.towers import KINDS, ImageTower, TextTower
from tbps.utils.tensors import Features


def local_score(
    image_query: Tensor,
    image_value: Tensor,
    text_key: Tensor,
    text_value: Tensor,
    lengths: Tensor,
    sharpness: float = 20.0,
    focal_type: str = "none",
) -> Tensor:
    """[captions, images]: one caption at a time, repeated for each image, with the D-wide weighted sum."""
    rows = []
    for keys, values, length in zip(text_key, text_value, lengths.tolist(), strict=True):
        keys, values = (units[:length].repeat(len(image_query), 1, 1) for units in (keys, values))
        cosines = F.leaky_relu(torch.bmm(F.normalize(keys, dim=2), F.normalize(image_query, dim=2).mT), 0.1)
        cosines = cosines / (cosines.norm(dim=2, keepdim=True) + 1e-8)
        a = (sharpness * cosines.mT).softmax(2)  # [images, R, words]
        if focal_type == "equal":
            a = F.normalize(a * (a > a.mean(2, keepdim=True)), p=1, dim=2)
        elif focal_type == "prob":
            a = F.normalize(a * (((a[..., None] - a[:, :, None]) * a[:, :, None].sqrt()).sum(3) > 0), p=1, dim=2)
        rows.append(F.cosine_similarity(image_value, torch.bmm(a, values), dim=2).mean(1))
    return torch.stack(rows)


def metrics(scores: Tensor, query_ids: Tensor, gallery_ids: Tensor) -> dict[str, float]:
    """One argsort of the whole matrix, then cumulative sums over it. Every query needs a match."""
    matches = gallery_ids[scores.argsort(dim=1, descending=True)] == query_ids[:, None]
    found = matches.cumsum(1)
    ranks = torch.arange(1, scores.shape[1] + 1, device=scores.device)
    relevant = found[:, -1]
    values = {f"rank{k}": (found[:, min(k, len(ranks)) - 1] > 0).float() for k in (1, 5, 10)}
    values["mAP"] = (found / ranks * matches).sum(1) / relevant
    values["mINP"] = relevant / ((found < relevant[:, None]).sum(1) + 1)
    return {name: 100 * value.mean().item() for name, value in values.items()}


def _normalised(pixels: Tensor, model: Any) -> Tensor:
    return ((pixels - model.pixel_mean) / model.pixel_std).contiguous()


class Nafs(nn.Module):
    """A copy of a NAFS model's weights, run in the default memory format, with unfused attention, three text passes
    at full length, and the loop over captions."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = deepcopy(model).to(memory_format=torch.contiguous_format)
        self.bert = self.model.language_model.encoder
        self.bert.set_attn_implementation("eager")
        self.bert.activation_checkpointing_disable()
        for module in self.bert.modules():
            if isinstance(module, nn.Dropout):
                module.__class__ = nn.Dropout

    def _stripes(self, x: Tensor, count: int, layers: list[nn.Module]) -> list[Tensor]:
        def cut(x: Tensor) -> list[Tensor]:
            rows = x.shape[2] // count
            return [x[:, :, i * rows : (i + 1) * rows if i < count - 1 else None] for i in range(count)]

        order = torch.randperm(count).tolist() if self.training else list(range(count))
        x = torch.cat([cut(x)[i] for i in order], dim=2)
        for layer in layers:
            x = layer(x)
        return [cut(x)[order.index(i)].mean((2, 3)) for i in range(count)]

    def _text(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        mask = torch.arange(tokens.shape[1], device=tokens.device) < lengths[:, None]
        return self.bert(tokens, attention_mask=mask.long()).last_hidden_state

    def forward(self, batch: Features) -> Tensor:
        model, cnn, settings = self.model, self.model.image_model, self.model.settings
        x2 = cnn.layer2(cnn.layer1(cnn.maxpool(cnn.relu(cnn.bn1(cnn.conv1(_normalised(batch["pixels"], model)))))))
        x3 = cnn.layer3(x2)
        image = model.image_head(cnn.layer4(x3).mean((2, 3)))
        stripes = self._stripes(x2, settings.part2, [cnn.branch2_layer3, cnn.branch2_layer4])
        stripes += self._stripes(x3, settings.part3, [cnn.branch3_layer4])
        units = [image] + [head(stripe) for head, stripe in zip(model.stripe_heads, stripes, strict=True)]
        query = torch.stack([head(unit) for head, unit in zip(model.image_queries, units, strict=True)], dim=1)
        value = torch.stack([head(unit) for head, unit in zip(model.image_values, units, strict=True)], dim=1)

        hidden = self._text(batch["tokens"], batch["length"])
        sentences = [self._text(batch["sentences"][:, i], batch["sentence_lengths"][:, i])[:, :1] for i in range(2)]
        text = model.text_head(hidden[:, 0])
        words = torch.cat([text[:, None], *sentences, hidden[:, 1:-1]], dim=1)
        lengths = (batch["length"] + 3).clamp_max(words.shape[1])
        local = local_score(query, value, model.text_keys(words), model.text_values(words), lengths)

        labels = batch["label"]
        cont = settings.lambda_cont * losses.projection_matching(settings.lambda_softmax * local.T, labels)
        return losses.cmpm(image, text, labels) + losses.cmpc(image, text, labels, model.objective.W) + cont


def _backbone_copy(model: Any) -> Any:
    """A transformers model with the weights of ours."""
    backbone = PretrainedParts(model.settings, model.parts).transformer(KINDS)
    # Towers share their modules with the model that they are made from, so loading them fills it.
    ImageTower(backbone, False).load_state_dict(model.image_model.state_dict())
    TextTower(backbone, False).load_state_dict(model.language_model.state_dict())
    return backbone


class Dual(nn.Module):
    """A copy of a SigLIP model's weights, as transformers runs them, with InfoNCE."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone, self.temperature = _backbone_copy(model), model.settings.temperature
        self.pixel_mean, self.pixel_std = model.pixel_mean, model.pixel_std

    def forward(self, batch: Features) -> Tensor:
        output = self.backbone(batch["tokens"], _normalised(batch["pixels"], self), interpolate_pos_encoding=True)
        return losses.infonce(output.image_embeds @ output.text_embeds.T / self.temperature)


class Irra(nn.Module):
    """A copy of an IRRA model's weights. The caption passes the text tower twice, and every position gets a logit for
    each word of the tokenizer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone, self.temperature = _backbone_copy(model), model.settings.temperature
        self.pixel_mean, self.pixel_std = model.pixel_mean, model.pixel_std
        self.reasoning, self.word_head, self.objective = deepcopy((model.reasoning, model.word_head, model.objective))
        ours = self.word_head[-1]
        whole = self.word_head[-1] = nn.Linear(ours.in_features, self.backbone.config.text_config.vocab_size)
        with torch.no_grad():  # words that our head lacks get no probability, so that both compute one loss
            whole.bias.fill_(-30)
            whole.weight[: ours.out_features], whole.bias[: ours.out_features] = ours.weight, ours.bias

    def _words(self, tokens: Tensor) -> Tensor:
        return self.backbone.text_projection(self.backbone.text_model(tokens).last_hidden_state)

    def forward(self, batch: Features) -> Tensor:
        vision, labels = self.backbone.vision_model, batch["label"]
        hidden = vision(_normalised(batch["pixels"], self), interpolate_pos_encoding=True).last_hidden_state
        patches = self.backbone.visual_projection(vision.post_layernorm(hidden))
        image = patches[:, 0]
        text = self._words(batch["masked_tokens"])[torch.arange(len(labels)), batch["length"] - 1]
        logits = self.word_head(self.reasoning(self._words(batch["masked_tokens"]), patches))
        identity = sum(F.cross_entropy(self.objective.classifier(x), labels) for x in (image, text)) / 2
        words = F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())
        return losses.sdm(losses.cosines(image, text) / self.temperature, labels) + identity + words

"""The CMPM/CMPC baseline (Zhang and Lu, ECCV 2018): one pooled feature and one projection a branch."""

import torch
from torch import Tensor, nn

from tbps.datasets.transforms import IMAGENET
from tbps.models.kernels import band_means, real_positions, without_padding
from tbps.models.pretrained import PretrainedParts
from tbps.models.two_branch import Bert, BiLstm, Cnn, TwoBranch
from tbps.settings import register_method
from tbps.utils.devices import on_host
from tbps.utils.tensors import Features


@register_method("cmpm")
class Cmpm(TwoBranch):
    """Pools each branch, and projects it linearly."""

    def build(self, parts: PretrainedParts) -> None:
        settings = self.settings
        self.image_model = Cnn(settings, settings.cnn_stages)
        if settings.language_model == "bilstm":
            self.language_model = BiLstm(parts.tokenizer().size, settings.lstm_size)
        else:
            self.language_model = Bert(parts)
        self.inputs = self.inputs_class(settings, parts.tokenizer(), parts.text_length(), IMAGENET)
        self.width = settings.feature_size
        self.image_projection = nn.Linear(self.image_model.width * settings.pool_stripes, self.width)
        self.text_projection = nn.Linear(self.language_model.width, self.width)

    def image_features(self, images: Tensor, seed: int = 0) -> Features:
        maps = self.image_model(images).permute(0, 2, 3, 1)  # [B, rows, columns, width]
        pooled = band_means(maps, self.settings.pool_stripes).mT.flatten(1)
        return self.image_outputs(self.image_projection(self.drop(pooled)), maps.flatten(1, 2))

    def text_features(self, text: Features) -> Features:
        tokens = without_padding(text["tokens"], on_host(text, "length"))
        hidden = self.language_model(tokens, text["length"])
        padding = ~real_positions(text["length"], tokens.shape[1])[..., None]
        if self.settings.text_pooling == "mean":
            pooled = hidden.masked_fill(padding, 0).sum(1) / text["length"][:, None]
        else:
            pooled = hidden.masked_fill(padding, -torch.inf).amax(1)
        return self.text_outputs(self.text_projection(pooled), hidden, text["length"])

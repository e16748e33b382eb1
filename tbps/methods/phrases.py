"""Two towers, and a head that predicts from a picture's stripes which phrases people would use for that person.

A phrase is a word, or two words in a row once filler words are left out: "red", "red shirt", "shirt black". The towers'
single vectors blur which colour is on which garment, and lose the details of a long description. Phrases keep both.

The head takes no part in training. After the last epoch it is fitted in closed form, as a ridge regression from a
picture to the mean TF-IDF vector of all its person's captions. Its output joins the embedding, so that

    score = the towers' score + phrase_weight * (the sentence's phrases . the picture's predicted phrases)

up to a factor for each sentence. The product in brackets has a deviation of 1 on the training set.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import default_collate

from tbps.datasets.pedes import PairDataset
from tbps.models.dual_encoder import DualEncoder
from tbps.models.identity_head import STRIPES, features_with_parts
from tbps.models.pretrained import PretrainedParts
from tbps.settings import register_method
from tbps.utils.tensors import Features

FILLERS = "a an the is and with of his her has on in wearing also pair he she . , -"
MOST_FILLERS = 64  # token ids
PHRASES = 4096  # the commonest are kept
LEAST_CAPTIONS = 5  # that a phrase has to occur in
WIDTH = 256  # of the head's part of an embedding
RIDGE = 1.0
WHITENING = 0.25  # each principal component is divided by this power of its singular value
PAIR = 2**24  # the id of two tokens is (first + 1) * PAIR + second
NONE = -1  # in place of an id
CHUNK = 256  # captions


def phrase_ids(tokens: Tensor, fillers: Tensor) -> Tensor:
    """Gives the ids [B, 2 L] of each word, and of each word with the one before it. A filler's places hold `NONE`."""
    is_word = ~(tokens[..., None] == fillers).any(2)
    places = torch.arange(tokens.shape[1], device=tokens.device)
    previous = places.where(is_word[:, None] & (places < places[:, None]), NONE).amax(2)
    pairs = (tokens.gather(1, previous.clamp_min(0)) + 1) * PAIR + tokens
    return torch.cat([tokens.where(is_word, NONE), pairs.where(is_word & (previous != NONE), NONE)], dim=1)


def tf_idf(ids: Tensor, phrases: Tensor, rarity: Tensor) -> Tensor:
    """Gives each sentence a unit vector [B, PHRASES] that holds the `rarity` of those `phrases` that it has."""
    return F.normalize((ids[..., None] == phrases).any(1) * rarity, dim=1)


class PhraseHead(nn.Module):
    """Maps sentences and pictures to the principal components of the phrases. Until it is fitted, it gives zeros."""

    fillers: Tensor
    phrases: Tensor
    rarity: Tensor

    def __init__(self, parts: int) -> None:
        super().__init__()
        self.register_buffer("fillers", torch.full((MOST_FILLERS,), NONE))
        self.register_buffer("phrases", torch.full((PHRASES,), NONE))
        self.register_buffer("rarity", torch.zeros(PHRASES))
        self.from_text = nn.Linear(PHRASES, WIDTH)
        self.from_image = nn.Linear(parts, WIDTH)
        for parameter in self.parameters():
            nn.init.zeros_(parameter.requires_grad_(False))

    def image(self, parts: Tensor) -> Tensor:
        """Predicts each picture's phrases, as a unit vector."""
        return F.normalize(self.from_image(parts), dim=1)

    def text(self, tokens: Tensor) -> Tensor:
        """Projects each sentence's phrases. One that has no known phrase gets zeros."""
        vectors = tf_idf(phrase_ids(tokens, self.fillers), self.phrases, self.rarity)
        return self.from_text(vectors) * vectors.norm(dim=1, keepdim=True)

    @staticmethod
    def fitted(parts: Tensor, image_people: Tensor, tokens: Tensor, text_people: Tensor, fillers: Tensor) -> Features:
        """Fits every tensor of the head to pictures and captions, whose people are numbered from 0."""
        ids = torch.cat([phrase_ids(chunk, fillers) for chunk in tokens.split(CHUNK)])
        phrases, rarity = _commonest_phrases(ids)

        # Each person's mean caption, and the principal components of those means
        means = torch.zeros(int(text_people.max()) + 1, PHRASES)
        for chunk, people in zip(ids.split(CHUNK), text_people.split(CHUNK), strict=True):
            means.index_add_(0, people, tf_idf(chunk, phrases, rarity))
        means /= text_people.bincount()[:, None]
        centre = means.mean(0)
        _, strengths, components = torch.linalg.svd(means - centre, full_matrices=False)
        count = int((strengths[:WIDTH] > 1e-4).sum())
        if not count:  # the captions say the same of everyone
            return {}
        from_text = F.pad(components[:count] / strengths[:count, None] ** WHITENING, (0, 0, 0, WIDTH - count))

        weight, bias = _ridge_regression(parts, ((means - centre) @ from_text.T)[image_people])

        step = len(ids) // (4 * CHUNK) + 1  # a sample is enough for the deviation
        texts = torch.cat([tf_idf(chunk, phrases, rarity) - centre for chunk in ids[::step].split(CHUNK)]) @ from_text.T
        from_text /= (texts @ F.normalize(F.linear(parts, weight, bias), dim=1).T).std().clamp_min(1e-3)
        return {
            "fillers": fillers,
            "phrases": phrases,
            "rarity": rarity,
            "from_text.weight": from_text,
            "from_text.bias": -from_text @ centre,
            "from_image.weight": weight,
            "from_image.bias": bias,
        }


def _commonest_phrases(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the phrases that most captions have, and the inverse document frequency of each. Spare places have 0."""
    phrases, counts = torch.cat([caption.unique() for caption in ids]).unique(return_counts=True)
    counts[(phrases == NONE) | (counts < LEAST_CAPTIONS)] = 0
    kept = counts.argsort(descending=True, stable=True)[: min(PHRASES, int(counts.count_nonzero()))]
    rarity = 1 + ((1 + len(ids)) / (1 + counts[kept])).log()
    return _padded(phrases[kept], PHRASES, NONE), _padded(rarity, PHRASES, 0)


def _ridge_regression(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Gives a linear layer's weight and bias. The penalty applies to standardised inputs of about unit length."""
    mean = inputs.mean(0)
    scale = (inputs.std(0, correction=0) + 1e-5) * inputs.shape[1] ** 0.5
    x = (inputs - mean).div_(scale)
    weight = torch.linalg.solve(x.T @ x + RIDGE * torch.eye(x.shape[1]), x.T @ targets).T / scale
    return weight, -weight @ mean


def _padded(values: Tensor, length: int, filling: int) -> Tensor:
    return F.pad(values, (0, length - len(values)), value=filling)


@register_method("phrases")
class PhraseModel(DualEncoder):
    """Trains as `DualEncoder` does. With a `--phrase_weight` of 0 it has no head, and also scores so."""

    extends_embeddings = True
    head_weights = ("phrase_weight",)

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        inputs = self.width + STRIPES * self.image_model.token_width
        self.phrase_head = PhraseHead(inputs) if self.settings.phrase_weight else None

    def prepare_dataset(self, dataset: PairDataset) -> None:
        super().prepare_dataset(dataset)
        self._pairs = dataset

    def image_features(self, images: Tensor, seed: int = 0) -> Features:
        needs_parts = self.phrase_head and not self.training
        return features_with_parts(self, images) if needs_parts else super().image_features(images, seed)

    def text_features(self, text: Features) -> Features:
        return super().text_features(text) | {"token_ids": text["tokens"]}

    @property
    def refit_images(self) -> int:
        return self.settings.refit_images if self.phrase_head else 0

    def refitted(self, features: Features) -> dict[str, Tensor]:
        people, image_people = features["label"].unique(return_inverse=True)
        pairs = np.flatnonzero(np.isin(self._pairs.labels, people))
        text_people = torch.searchsorted(people, torch.from_numpy(self._pairs.labels[pairs]))
        captions = [self._pairs.captions[pair] for pair in self._pairs.caption_of_pair[pairs]]
        tokens = default_collate([self.inputs.text(caption)["tokens"] for caption in captions])
        fitted = PhraseHead.fitted(features["parts"], image_people, tokens, text_people, self._filler_ids())
        return {f"phrase_head.{name}": tensor for name, tensor in fitted.items()}

    def _filler_ids(self) -> Tensor:
        tokenizer = self.inputs.tokenizer
        ids = {tokenizer.pad_id, *tokenizer.prefix, *tokenizer.suffix}
        for word in FILLERS.split():
            if len(twice := tokenizer.encode(f"{word} {word}")) == 2:  # a token differs with a space before it
                ids.update(twice)
        return _padded(torch.tensor(sorted(ids)), MOST_FILLERS, NONE)

    def index_image(self, features: Features) -> Features:
        indexed = super().index_image(features)
        return _joined(indexed, self.phrase_head.image(features["parts"])) if self.phrase_head else indexed

    def index_text(self, features: Features) -> Features:
        indexed = super().index_text(features)
        if not self.phrase_head:
            return indexed
        return _joined(indexed, self.settings.phrase_weight * self.phrase_head.text(features["token_ids"]))


def _joined(indexed: Features, phrases: Tensor) -> Features:
    return {"embedding": F.normalize(torch.cat([indexed["embedding"], phrases], dim=1), dim=1)}

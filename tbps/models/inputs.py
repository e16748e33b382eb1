"""What a method makes of an image and a caption. This runs in the loader's workers, so it holds no weights."""

import random

import torch
from PIL import Image

from tbps.datasets.claims import with_colours_swapped
from tbps.datasets.pedes import Fields
from tbps.datasets.records import RecordTable
from tbps.datasets.transforms import Statistics, augment_caption, training_transform
from tbps.datasets.words import words_with_letters
from tbps.models.tokenizer import Tokenizer, clean_caption
from tbps.settings import Settings
from tbps.utils.tensors import Features

SWAPPED = "swapped_"  # starts the names of a swapped caption's inputs
SWAPPED_ON_HOST = ("is_swapped", SWAPPED + "length")  # they decide shapes, so they also stay on the CPU
SWAP_CHANCE = 0.5


class Inputs:
    """Prepares one sample. A method with other inputs subclasses this. Every tensor must have a fixed shape."""

    resample = Image.Resampling.BILINEAR  # of images that are scored
    # An export repeats `text` without PyTorch, from these two:
    keeps_end_token = True  # when a caption is cut
    drops_punctuation = False

    def __init__(self, settings: Settings, tokenizer: Tokenizer, length: int, statistics: Statistics) -> None:
        self.settings = settings
        self.tokenizer = tokenizer
        self.length = length  # in tokens
        self.statistics = statistics
        self.augment = training_transform(settings, statistics)

    def text(self, caption: str) -> Features:
        """Prepares a caption for scoring, as at least `tokens` and `length`."""
        return self.frame(self.tokenizer.encode(clean_caption(caption) if self.drops_punctuation else caption))

    def frame(self, ids: list[int]) -> Features:
        """Adds the start and end tokens and the padding to token ids."""
        tokens, length = self.tokenizer.padded(ids, self.length, keep_end=self.keeps_end_token)
        return {"tokens": torch.tensor(tokens), "length": torch.tensor(length)}

    def word_mask(self, lengths: torch.Tensor, size: int) -> torch.Tensor:
        """Marks the positions [B, size] that hold neither a start or end token nor padding."""
        places = torch.arange(size, device=lengths.device)
        return (places >= len(self.tokenizer.prefix)) & (places < lengths[:, None] - len(self.tokenizer.suffix))

    def training_images(self, image: Image.Image) -> Features:
        """Prepares an image for training: the augmented `pixels`, and any further views."""
        return {"pixels": self.augment(image)}

    def training_text(self, caption: str) -> Features:
        """Prepares a caption for training."""
        return self.text(caption)

    def training_fields(self, fields: Fields) -> Features:
        """Makes further inputs of the pair's `--fields`."""
        return {}

    def __call__(
        self, image: Image.Image, caption: str, paraphrase: str = "", fields: Fields | None = None
    ) -> Features:
        caption = augment_caption(caption, paraphrase, self.settings.back_translation, self.settings.word_dropout)
        sample = self.training_images(image) | self.training_text(caption) | self.training_fields(fields or Fields())
        return sample | self._swapped(caption) if "binding" in self.settings.losses else sample

    def _swapped(self, caption: str) -> Features:
        """Repeats some captions with their colours on the wrong garments, for the loss `binding`."""
        swapped = with_colours_swapped(caption) if random.random() < SWAP_CHANCE else None
        text = self.text(swapped or caption)
        is_swapped = not torch.equal(text["tokens"], self.text(caption)["tokens"])  # the model may not know the colours
        return {SWAPPED + name: one for name, one in text.items()} | {"is_swapped": torch.tensor(is_swapped)}


def unknown_words_warning(tokenizer: Tokenizer, records: RecordTable) -> str:
    """Says so if most words are unknown. It samples held-out captions, as a vocabulary may come from the others."""
    captions = records.where(~records.is_in("train")).captions or records.captions
    text = " ".join(captions[pair] for pair in range(0, len(captions), len(captions) // 200 + 1))
    unknown = set(tokenizer.unknown_words(text))
    words = words_with_letters(text)
    is_so = 2 * sum(word in unknown for word in words) > len(words)
    return "Most of the captions' words are unknown to the model. Choose one for their language." if is_so else ""

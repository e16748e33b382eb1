"""One split of any data set, as (image, caption, label) pairs."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from tbps.datasets.annotations import Annotations, load_annotations
from tbps.datasets.images import load_image
from tbps.datasets.records import identity_order
from tbps.datasets.splits import apply_splits, make_splits
from tbps.datasets.transforms import resize
from tbps.datasets.vocabulary import build_vocabulary, read_vocabulary
from tbps.settings import Settings
from tbps.utils.directory import PathLike
from tbps.utils.seeds import seeded

# From an image as it is on disk, its caption and the caption's paraphrase, to a method's training inputs.
Views = Callable[[Image.Image, str, str], dict[str, torch.Tensor]]


class PackedStrings(Sequence[str]):
    """Strings in one buffer. Reading a list's items writes their reference counts, so each worker would copy them."""

    def __init__(self, strings: Iterable[str]) -> None:
        encoded = [string.encode(errors="surrogatepass") for string in strings]
        self._buffer = b"".join(encoded)
        self._offsets = np.cumsum([0, *map(len, encoded)])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        return self._buffer[self._offsets[index] : self._offsets[index + 1]].decode(errors="surrogatepass")


class CuhkPedes(Dataset):
    """Pairs in annotation order. Training labels are 0 to C - 1; other splits keep whole-number ids as they are.

    The image is resized to `image_size` before `transform`. With `views`, a sample is the dict that it returns,
    with `label` and `index` added. An index may come with a seed, as `(index, seed)`, for its random draws.
    """

    def __init__(
        self,
        image_root: PathLike,
        anno_root: PathLike | None,
        split: str,
        max_length: int,
        transform: Callable[[Image.Image], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        cap_transform: Callable[[str], str] | None = None,
        vocab_path: str = "",
        min_word_count: int = 0,
        *,
        image_size: Sequence[int] = (384, 128),
        annotations: Annotations | None = None,
        views: Views | None = None,
    ) -> None:
        self._place = (str(image_root), str(anno_root or ""))
        annotations = annotations or self._read()
        self.split, self.max_length, self.image_size, self.views = split.lower(), max_length, image_size, views
        self.transform, self.target_transform, self.cap_transform = transform, target_transform, cap_transform
        self.vocab_path, self.min_word_count = vocab_path, min_word_count
        self.name, self.image_root = annotations.name, annotations.image_root

        records = annotations.split(self.split)
        identities = sorted({record.identity for record in records}, key=identity_order)
        keep = self.split != "train" and all(
            name.isdecimal() and len(name) < 19 and str(int(name)) == name for name in identities
        )
        label_of = {name: int(name) if keep else label for label, name in enumerate(identities)}
        self.num_identities = len(identities)
        self.paths = PackedStrings(record.path for record in records)
        self.image_labels = np.array([label_of[record.identity] for record in records])
        self.captions = PackedStrings(caption for record in records for caption in record.captions)
        self.paraphrases = PackedStrings(text for r in records for text in r.paraphrases or [""] * len(r.captions))
        self.image_of_pair = np.repeat(np.arange(len(records)), [len(record.captions) for record in records])
        self.caption_of_pair = np.arange(len(self.captions))
        self.labels = self.image_labels[self.image_of_pair]

    def _read(self) -> Annotations:
        annotations = load_annotations(*self._place)
        return apply_splits(annotations, make_splits(annotations, Settings())) if annotations.has("") else annotations

    @cached_property
    def unique(self) -> list[int]:
        """For each pair, 1 at its image's first appearance, else 0."""
        return np.diff(self.image_of_pair, prepend=-1).tolist()

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """Word to index, from `vocab_path` or else from the training split, whichever split this is."""
        if self.vocab_path:
            return read_vocabulary(self.vocab_path)
        if self.split == "train":
            return build_vocabulary(self.captions, self.min_word_count)
        return build_vocabulary((text for r in self._read().split("train") for text in r.captions), self.min_word_count)

    def shuffle_captions(self, share: float, seed: int) -> None:
        """RDE's noise: permutes the captions of this share of the pairs among them."""
        generator = np.random.default_rng(seed)
        chosen = generator.choice(len(self), int(share * len(self)), replace=False)
        self.caption_of_pair[chosen] = generator.permutation(chosen)

    def load(self, image_index: int) -> Image.Image:
        return load_image(self.image_root / self.paths[image_index])

    def __len__(self) -> int:
        return len(self.captions)

    def __getitem__(self, key: int | tuple[int, int]) -> Any:
        index, seed = key if isinstance(key, tuple) else (key, None)
        image, label = self.load(self.image_of_pair[index]), int(self.labels[index])
        caption = self.captions[self.caption_of_pair[index]]
        with nullcontext() if seed is None else seeded(seed):
            if self.cap_transform:
                caption = self.cap_transform(caption)
            if self.target_transform:
                label = self.target_transform(label)
            if self.views:
                views = self.views(image, caption, self.paraphrases[self.caption_of_pair[index]])
                return {**views, "label": label, "index": index}
            image = resize(image, self.image_size)
            return self.transform(image) if self.transform else image, caption, label

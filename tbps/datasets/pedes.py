"""One split of any data set, as (image, caption, label) pairs."""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from tbps.datasets.annotations import Annotations, load_annotations
from tbps.datasets.images import load_image
from tbps.datasets.splits import hold_out
from tbps.datasets.transforms import resize
from tbps.datasets.vocabulary import build_vocabulary, read_vocabulary
from tbps.datasets.words import numbered
from tbps.settings import Settings
from tbps.utils import PathLike, UnreadableImage, UserError
from tbps.utils.seeds import seeded

STAND_INS = 100  # pairs that are tried in place of one whose image cannot be read

# From an image as it is on disk, its caption, the caption's paraphrase and any `Fields`, to a method's training inputs.
Views = Callable[..., dict[str, Any]]


class Fields(dict[str, Any]):
    """The annotations' further fields, by name: of one pair, or of a batch."""

    def __missing__(self, name: str) -> Any:
        if name.lower() in self:  # as `--fields` spells it
            return self[name.lower()]
        raise UserError(f"This run does not keep the field {name!r}. Add it to --fields.")


class PairDataset(Dataset):
    """Serves the pairs of one split, in the annotations' order.

    A sample is `(image, caption, label)`, with the image resized to `image_size` before `transform`. With `views`, it
    is the dict that this function returns, with `label`, `index`, and any `attributes` or `fields` added. Training
    labels are 0 to C - 1; other splits keep whole-number ids as they are.

    An index may come with a seed for its random draws, as `(index, seed)`. If the data set `skips_unreadable`, a later
    pair stands in for one whose image cannot be read. The sample's `unreadable` is that image's number, or else -1.
    """

    def __init__(
        self,
        image_root: PathLike,
        anno_root: PathLike | None,
        split: str,
        max_length: int,
        transform: Callable[[Image.Image], object] | None = None,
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
        self.image_root = annotations.image_root
        self.split = split.lower()
        self.max_length = max_length
        self.transform = transform
        self.target_transform = target_transform
        self.cap_transform = cap_transform
        self.vocab_path = vocab_path
        self.min_word_count = min_word_count
        self.image_size = image_size
        self.views = views
        self.skips_unreadable = False
        self.cameras: np.ndarray | None = None  # of each label, once `label_cameras` has been called

        # For each image
        records = annotations.table_of(self.split)
        is_present = records.has_identity()
        self._names = names = records.names.take(np.flatnonzero(is_present))
        self.num_identities = len(names)
        self.paths = records.paths
        self.image_labels = (np.cumsum(is_present) - 1)[records.identities]
        if self.split != "train" and all(n.isdecimal() and len(n) < 19 and str(int(n)) == n for n in names):
            self.image_labels = np.array([int(name) for name in names])[self.image_labels]
        self.attributes = None  # [images, attributes], as `numbered` gives them
        if (labels := annotations.market) and all(name in labels.attributes for name in names):  # no set was added
            people = records.names.take(records.identities)
            self.attributes = torch.tensor([numbered(labels.attributes[person]) for person in people])

        # For each pair
        self.captions = records.captions
        self.paraphrases = records.paraphrases
        self.fields = records.fields
        self.image_of_pair = np.repeat(np.arange(len(records)), records.caption_counts)
        self.caption_of_pair = np.arange(len(self.captions))
        self.labels = self.image_labels[self.image_of_pair]

    def _read(self) -> Annotations:
        annotations = load_annotations(*self._place)
        return hold_out(annotations, Settings())[0] if annotations.has("") else annotations

    @cached_property
    def unique(self) -> list[int]:
        """For each pair, 1 at its image's first appearance, else 0."""
        return np.diff(self.image_of_pair, prepend=-1).tolist()

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """Word to index, from `vocab_path` or else from the training split, whichever split this is."""
        if self.vocab_path:
            return read_vocabulary(self.vocab_path)
        captions = self.captions if self.split == "train" else self._read().table_of("train").captions
        return build_vocabulary(captions, self.min_word_count)

    def label_cameras(self) -> None:
        """Gives each sample a `camera`. An id such as gate/17 names its camera before its last slash."""
        self.cameras = np.unique([name.rpartition("/")[0] for name in self._names], return_inverse=True)[1]

    def shuffle_captions(self, share: float, seed: int) -> None:
        """Permutes the captions of this share of the pairs among them, which is RDE's noise."""
        generator = np.random.default_rng(seed)
        chosen = generator.choice(len(self), int(share * len(self)), replace=False)
        self.caption_of_pair[chosen] = generator.permutation(chosen)

    def load(self, image_index: int) -> Image.Image:
        """Decodes one of the split's images."""
        return load_image(self.image_root / self.paths[image_index])

    def _readable_pair(self, index: int) -> tuple[int, Image.Image]:
        """Loads the pair itself, or its stand-in. The choice depends only on the files, so resuming stays exact."""
        for attempt in range(STAND_INS if self.skips_unreadable else 0):
            pair = (index + attempt * (len(self) // STAND_INS + 1)) % len(self)
            with suppress(UnreadableImage):
                return pair, self.load(self.image_of_pair[pair])
        return index, self.load(self.image_of_pair[index])

    def __len__(self) -> int:
        return len(self.captions)

    def __getitem__(self, key: int | tuple[int, int]) -> Any:
        index, seed = key if isinstance(key, tuple) else (key, None)
        pair, image = self._readable_pair(index)
        caption = self.captions[own := self.caption_of_pair[pair]]
        label = int(self.labels[pair])
        with nullcontext() if seed is None else seeded(seed):
            if self.cap_transform:
                caption = self.cap_transform(caption)
            if self.target_transform:
                label = self.target_transform(label)
            if self.views:
                if self.fields[pair]:
                    fields = Fields(json.loads(self.fields[pair])[0] | json.loads(self.fields[own])[1])
                    views = {"fields": json.dumps(fields)} | self.views(image, caption, self.paraphrases[own], fields)
                else:
                    views = self.views(image, caption, self.paraphrases[own])
                if self.skips_unreadable:
                    views["unreadable"] = torch.tensor(-1 if pair == index else self.image_of_pair[index])
                if self.attributes is not None:
                    views["attributes"] = self.attributes[self.image_of_pair[pair]]
                if self.cameras is not None:
                    views["camera"] = torch.tensor(self.cameras[self.labels[pair]])
                return {**views, "label": label, "index": index}
            image = resize(image, self.image_size)
            return self.transform(image) if self.transform else image, caption, label


CuhkPedes = PairDataset  # as NAFS calls it

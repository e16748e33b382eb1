"""What a model for use can do, whether PyTorch or ONNX Runtime runs it. This file needs neither."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from tbps.datasets.images import as_seen, load_image
from tbps.models.tokenizer import Tokenizer
from tbps.utils import PathLike, Plain, UnreadableImage, UserError, chunks

Arrays = dict[str, np.ndarray]  # fp32 features by name, one row a sample; `embedding` holds unit vectors
Array = TypeVar("Array", bound=ArrayLike)  # a NumPy array or a tensor
T = TypeVar("T")


class EmbeddedFiles(NamedTuple):
    """One batch of image files."""

    numbers: list[int]  # the places, among all the names, of the files that could be read
    features: Arrays  # one row for each of those
    errors: list[str]  # a message for each of the others


@dataclass(frozen=True)
class ModelRecord:
    """What an index notes of its model."""

    origin: dict[str, str]  # where it was loaded from: its `model_path` or its `backbone`
    fingerprint: str  # changes with anything that changes an image's features
    tokenizer: str | None  # changes with the tokens that a sentence becomes. The first release did not note it
    shapes: dict[str, list[int]]  # of each of one image's features
    settings: dict[str, object]  # the keywords with which `load_model` gives the same features and scores again

    def is_same_as(self, later: "ModelRecord") -> bool:
        """Tells whether the two give the same features."""
        return self.fingerprint == later.fingerprint and self.tokenizer in (later.tokenizer, None)


class BaseEncoder(ABC, Generic[Array]):
    """Encodes images and sentences, and scores them against each other.

    Features are dicts of fp32 arrays, with one row for each input. Their `embedding` holds unit vectors. `encode_*` and
    `score` give the backend's own arrays, on the CPU. `embed_*` and `rescore` give NumPy's, as an index stores them.
    """

    origin: dict[str, str]  # where it was opened from: its `model_path` or its `backbone`
    batch_size: int
    decoders: int  # the threads that read image files
    image_size: tuple[int, ...]  # height and width
    resample: Image.Resampling
    tokenizer: Tokenizer
    max_length: int  # of a sentence, in tokens
    rescores = False  # whether `score` is more than the embeddings' dot product
    shortlist = 0  # how many images that should be applied to; 0 leaves it to the caller
    unstored: tuple[str, ...] = ()  # the features of an image that are too large for an index, but that `score` can use
    look_alikes: bool  # whether the best matches are ranked `with_look_alikes`
    verdict_limits: Plain  # the `Limits` that its training fitted, by name. Empty if there are none
    checks_outfits: bool  # whether a search marks down the people who wear the described colours the other way round

    def encode_images(self, images: Sequence[Image.Image | PathLike]) -> dict[str, Array]:
        """Gives the features of any number of image files or PIL images."""
        batches = self._batches([images] if isinstance(images, str | Path | Image.Image) else images)
        return self._collect(self.image_batch(np.stack([self.pixels(image) for image in batch])) for batch in batches)

    def encode_texts(self, texts: Sequence[str]) -> dict[str, Array]:
        """Gives the features of any number of sentences."""
        return self._collect(map(self.text_batch, self._batches([texts] if isinstance(texts, str) else texts)))

    def embed_images(self, images: Sequence[Image.Image]) -> Arrays:
        """Gives `encode_images` as NumPy arrays."""
        return as_arrays(self.encode_images(images))

    def embed_texts(self, texts: Sequence[str]) -> Arrays:
        """Gives `encode_texts` as NumPy arrays."""
        return as_arrays(self.encode_texts(texts))

    def embed_files(self, folder: Path, names: Sequence[str]) -> Generator[EmbeddedFiles, None, None]:
        """Encodes image files in batches. A file that cannot be read stops nothing."""
        for numbers, pixels, errors in self.read_files(folder, names, chunks(range(len(names)), self.batch_size)):
            yield EmbeddedFiles(numbers, as_arrays(self.image_batch(pixels)) if numbers else {}, errors)

    def read_files(
        self, folder: Path, names: Sequence[str], batches: Iterable[Sequence[int]]
    ) -> Iterator[tuple[list[int], np.ndarray, list[str]]]:
        """Decodes the files at these places among the `names`, a batch ahead of the caller.

        Each batch gives the places of its readable files, their pixels, and a message for each of the others.
        """

        def decode(number: int) -> tuple[int, np.ndarray | str]:
            try:
                return number, self.pixels(folder / names[number])
            except UnreadableImage as error:
                return number, str(error)

        with ThreadPoolExecutor(self.decoders) as pool:
            for batch, _ in pairwise(pool.map(decode, numbers) for numbers in [*batches, []]):
                decoded = dict(batch)
                errors = [error for error in decoded.values() if isinstance(error, str)]
                readable = {number: pixels for number, pixels in decoded.items() if not isinstance(pixels, str)}
                yield list(readable), np.stack(list(readable.values())) if readable else np.empty(0), errors

    def rescore(self, text: Mapping[str, ArrayLike], images: Mapping[str, ArrayLike]) -> np.ndarray:
        """Gives one sentence's `score` against each of the images."""
        return as_array(self.score(text, images))[0]

    def pixels(self, image: Image.Image | PathLike) -> np.ndarray:
        """Stretches one image to the model's input size, [3, H, W] uint8."""
        opened = as_seen(image) if isinstance(image, Image.Image) else load_image(Path(image))
        height, width = self.image_size
        return np.array(opened.resize((width, height), self.resample)).transpose(2, 0, 1)

    def _batches(self, items: Sequence[T]) -> list[Sequence[T]]:
        if not len(items):
            raise UserError("There is nothing to encode. Give at least one image or text.")
        return chunks(items, self.batch_size)

    # What each backend defines

    @abstractmethod
    def image_batch(self, pixels: ArrayLike) -> dict[str, Array]:
        """Encodes one batch of `pixels`. The features stay on the model's device."""

    @abstractmethod
    def text_batch(self, texts: Sequence[str]) -> dict[str, Array]:
        """Encodes one batch of sentences. The features stay on the model's device."""

    @abstractmethod
    def _collect(self, batches: Iterable[dict[str, Array]]) -> dict[str, Array]:
        """Joins batches of features, on the CPU."""

    @abstractmethod
    def score(self, texts: Mapping[str, ArrayLike], images: Mapping[str, ArrayLike]) -> Array:
        """Scores every text against every image, [texts, images]. Higher is a better match."""

    @abstractmethod
    def scored_with(self) -> dict[str, object]:
        """Gives the settings that change the model's scores, as a result records them."""

    @abstractmethod
    def record(self) -> ModelRecord:
        """Gives what an index notes of the model. This may read all of its weights."""

    @abstractmethod
    def save(self, folder: Path, record: ModelRecord) -> None:
        """Fills an empty folder with all that `load_model` needs to open the model again. `record` is its own."""


def as_array(rows: ArrayLike) -> np.ndarray:
    """Converts an array, or a tensor on any device, to NumPy."""
    return rows.cpu().numpy() if hasattr(rows, "cpu") else np.asarray(rows)


def as_arrays(features: Mapping[str, ArrayLike]) -> Arrays:
    """Converts each of the features to NumPy."""
    return {name: as_array(rows) for name, rows in features.items()}

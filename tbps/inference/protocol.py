"""What indexing and search ask of a model."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from tbps.utils.aliases import Flags

Arrays = dict[str, np.ndarray]  # fp32 features by name, one row a sample; `embedding` holds unit vectors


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
    settings: Flags  # the keywords with which `load_model` gives the same features and scores again

    def is_same_as(self, later: "ModelRecord") -> bool:
        """Whether the two give the same features."""
        return self.fingerprint == later.fingerprint and self.tokenizer in (later.tokenizer, None)


@dataclass(frozen=True)
class Candidates:
    """A sentence, and the images that one dot product ranks highest for it."""

    sentence: str  # without its negations, which the search applies itself
    text: Arrays  # the sentence's features by the index's model, with one row
    images: Arrays  # the images' features, as the index holds them
    pictures: Iterable[Image.Image]  # each is read from its file only when it is taken


def cut_message(length: int) -> str:
    """The warning for a query that is longer than a model reads."""
    return f"The model reads {length} tokens, so the query's end was cut off."


class TextEncoder(Protocol):
    """Reads sentences."""

    def embed_texts(self, texts: Sequence[str]) -> Arrays:
        """The features of these sentences."""

    def cut_warning(self, text: str) -> str | None:
        """A message if the sentence is longer than the model reads."""

    def unknown_words(self, text: str) -> list[str]:
        """The sentence's words that mean nothing to the model."""


class ImageEncoder(Protocol):
    """Looks at crops of people."""

    def embed_images(self, images: Sequence[Image.Image]) -> Arrays:
        """The features of these images."""

    def embed_files(self, folder: Path, names: Sequence[str]) -> Generator[EmbeddedFiles, None, None]:
        """The features of these image files, in batches."""


@runtime_checkable
class Reranker(Protocol):
    """The second stage of a search."""

    @property
    def shortlist(self) -> int:
        """How many candidates it wants."""

    def rerank(self, candidates: Candidates) -> np.ndarray:
        """A score for each candidate. Higher is better."""


class Embedder(TextEncoder, ImageEncoder, Protocol):
    """A whole model. `tbps.load_model` gives one."""

    rescores: bool  # whether `rescore` is more than the embeddings' dot product
    shortlist: int  # how many images that should be applied to; 0 leaves it to the index
    unstored: tuple[str, ...]  # the features of an image that are too large for an index, but that `rescore` can use
    look_alikes: bool  # whether the best matches are ranked `with_look_alikes`
    is_student: bool  # whether its image tower only imitates another
    checks_outfits: bool  # whether a search marks down the people who wear the described colours the other way round

    def rescore(self, text: Arrays, images: Arrays) -> np.ndarray:
        """One sentence's final score against each of the images."""

    def look_again(self, images: Sequence[Image.Image]) -> Arrays:
        """The `unstored` features of these images."""

    def record(self) -> ModelRecord:
        """What an index notes of it. This reads all of its weights."""

    def save(self, folder: Path, record: ModelRecord) -> None:
        """Fills an empty folder with all that `load_model` needs to open it again. `record` is its own."""

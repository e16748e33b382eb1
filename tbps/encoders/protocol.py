"""What indexing and search ask of a model."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

Arrays = dict[str, np.ndarray]  # fp32 features by name, one row a sample; `embedding` holds unit vectors


class EmbeddedFiles(NamedTuple):
    """One batch of image files."""

    numbers: list[int]  # the places, among all the names, of the files that could be read
    features: Arrays  # one row for each of those
    errors: list[str]  # a message for each of the others


def cut_message(length: int) -> str:
    """The warning for a query that is longer than a model reads."""
    return f"The model reads {length} tokens, so the query's end was cut off."


class Embedder(Protocol):
    """A model as search sees it. `tbps.load_model` gives one."""

    origin: dict[str, str]  # where it was loaded from: its `model_path` or its `backbone`
    shortlist: int  # how many images its second stage should rescore; 0 leaves that to the index

    @property
    def rescores(self) -> bool:
        """Whether the final score is more than the embeddings' dot product."""

    @property
    def stamp(self) -> str:
        """Identifies the unchanged file that it was loaded from, which spares a search the `fingerprint`. May be ""."""

    def fingerprint(self) -> str:
        """Changes with anything that changes the features."""

    def tokenizer_digest(self) -> str:
        """Changes with the tokens that a sentence becomes."""

    def recorded_settings(self) -> dict[str, Any]:
        """The keywords with which `load_model` gives the same features and scores again."""

    def image_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of one image's features."""

    def embed_files(self, folder: Path, names: Sequence[str]) -> Generator[EmbeddedFiles, None, None]:
        """The features of these image files, in batches."""

    def embed_images(self, images: Sequence[Image.Image]) -> Arrays:
        """The features of these images."""

    def embed_text(self, text: str) -> Arrays:
        """The features of one sentence, with one row."""

    def rescore(self, text: Arrays, images: Arrays) -> np.ndarray:
        """One sentence's final score against each of the images."""

    def cut_warning(self, text: str) -> str | None:
        """A message if the sentence is longer than the model reads."""

    def unknown_words(self, text: str) -> list[str]:
        """The sentence's words that mean nothing to the model."""
